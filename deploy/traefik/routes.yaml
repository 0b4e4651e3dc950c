http:
  middlewares:
    driftgate:
      chain:
        middlewares:
          # With a check token: - driftgate-add-token
          - driftgate-check
          # With a check token: - driftgate-remove-token
    driftgate-add-token:
      headers:
        customRequestHeaders: { Driftgate-Token: TOKEN }
    driftgate-remove-token:
      headers:
        customRequestHeaders: { Driftgate-Token: "" }
    driftgate-check:
      forwardAuth:
        address: http://127.0.0.1:8429/v1/forward-auth
        # Traefik writes X-Forwarded-For, -Method, -Host and -Uri itself, whatever the client sent.
        trustForwardHeader: false
        maxResponseBodySize: 65536
        authResponseHeaders:
          - Driftgate-Stamp

  routers:
    application:
      rule: PathPrefix(`/`)
      middlewares:
        - driftgate
      service: application

  services:
    application:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000
