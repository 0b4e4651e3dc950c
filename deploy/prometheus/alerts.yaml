groups:
  - name: driftgate
    rules:
      - alert: DriftgateDown
        expr: up{job="driftgate"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer."
      - alert: DriftgateNotReady
        expr: driftgate_ready == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has not joined its cluster."
      - alert: DriftgateDegraded
        expr: driftgate_degraded{code!="reload_failed"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is degraded ({{ $labels.code }}); `driftgate status` gives the cause."
      - alert: DriftgateMajorityLost
        expr: driftgate_members{state="silent"} > ignoring (state) driftgate_members{state="live"}
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} hears from fewer than half of the members."
      - alert: DriftgateConfigRejected
        expr: driftgate_degraded{code="reload_failed"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} rejected its changed configuration, and would not start with it."
      - alert: DriftgatePoliciesDiffer
        expr: driftgate_members_with_other_policies > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} and some of its peers enforce different policies."
      - alert: DriftgateKeyTableFilling
        expr: driftgate_keys / driftgate_max_keys > 0.9
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is near `max_keys`, past which it forgets what keys have spent."
      - alert: DriftgateChecksWaiting
        expr: >-
          sum without (policy) (rate(driftgate_wait_seconds_count[5m]))
          / sum without (policy, outcome) (rate(driftgate_decisions_total[5m])) > 0.1
          and sum without (policy) (rate(driftgate_wait_seconds_count[5m])) > 10
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Over a tenth of the checks on {{ $labels.instance }} wait for a loan; a larger overshoot shortens that."
      - alert: DriftgateTurningCallersAway
        expr: rate(driftgate_requests_rejected_total{reason=~"connections|reservations"}[5m]) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is at its limit of {{ $labels.reason }}."
