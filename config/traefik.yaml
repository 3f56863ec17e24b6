# Traefik in front of a stand-in application, limited by config/rules/web.yaml. From the repository's root:
#
#   headgate --rules config/rules
#   traefik --configfile config/traefik.yaml
#   curl -i localhost:8100/
global:
  checkNewVersion: false
  sendAnonymousUsage: false

entryPoints:
  # Traefik drops a client's X-Forwarded-* headers. Behind a load balancer, see forwardedHeaders.trustedIPs.
  web:
    address: 127.0.0.1:8100

providers:
  file:
    filename: config/traefik-routes.yaml

# The stand-in: ping@internal answers 200.
ping:
  manualRouting: true
