# Traefik on :8080 asks Driftgate on :8429 about each request, then proxies to the application on :3000.

global:
  checkNewVersion: false
  sendAnonymousUsage: false

entryPoints:
  web:
    address: 127.0.0.1:8080

providers:
  file:
    filename: routes.yaml
