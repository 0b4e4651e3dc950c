# First make the secrets:
#   kubectl create secret generic driftgate \
#     --from-literal=cluster.key="$(driftgate keygen)" \
#     --from-literal=operator.token="$(driftgate keygen)" \
#     --from-literal=check.token="$(driftgate keygen)"

apiVersion: v1
kind: ConfigMap
metadata:
  name: driftgate
data:
  # Nodes pick up an edit by themselves, once the kubelet has delivered it.
  driftgate.toml: |
    [cluster]
    listen = "0.0.0.0:7946"
    seeds = ["driftgate-peers:7946"]
    secret_file = "/etc/driftgate/secrets/cluster.key"
    # As many as `replicas`, so that the first pod up does not take the whole limit.
    expected_nodes = 3

    [http]
    listen = "0.0.0.0:8429"

    [serve]
    operator_token_file = "/etc/driftgate/secrets/operator.token"
    check_token_file = "/etc/driftgate/secrets/check.token"
    # The time that the Service needs to stop sending connections to a pod that is ending.
    drain = "5s"

    [[policy]]
    name = "api"
    limit = "600/min"
    burst = 100
---
# Nodes find each other here. They must do so before they can be ready.
apiVersion: v1
kind: Service
metadata:
  name: driftgate-peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: driftgate }
  ports:
    - { name: peers, port: 7946, protocol: UDP }
---
apiVersion: v1
kind: Service
metadata:
  name: driftgate
spec:
  selector: { app.kubernetes.io/name: driftgate }
  # A reservation is ended on the node that made it.
  sessionAffinity: ClientIP
  ports:
    - { name: http, port: 8429 }
---
# A StatefulSet, so that a pod that comes back is the same member, whatever its address.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: driftgate
spec:
  replicas: 3
  serviceName: driftgate-peers
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: driftgate }
  template:
    metadata:
      labels: { app.kubernetes.io/name: driftgate }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8429" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: driftgate }
      containers:
        - name: driftgate
          # Build it from deploy/Dockerfile, and name your registry here.
          image: driftgate:0.1.0
          env:
            - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            - { name: DRIFTGATE_NODE_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: DRIFTGATE_CLUSTER_ADVERTISE, value: "$(POD_IP):7946" }
            - { name: DRIFTGATE_CONFIG, value: /etc/driftgate/config/driftgate.toml }
            - { name: DRIFTGATE_LOG_FORMAT, value: json }
          ports:
            - { name: peers, containerPort: 7946, protocol: UDP }
            - { name: http, containerPort: 8429 }
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: http }
          resources:
            requests: { cpu: 250m, memory: 256Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/driftgate/config, readOnly: true }
            - { name: secrets, mountPath: /etc/driftgate/secrets, readOnly: true }
      volumes:
        - { name: config, configMap: { name: driftgate } }
        - { name: secrets, secret: { secretName: driftgate } }
---
# What was spent lives in the nodes' memory, so they restart one at a time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: driftgate
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: driftgate }
