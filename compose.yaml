# Envoy, Headgate and Valkey, with the examples in config/:
#
#   docker compose up --build
#   curl -i -H 'x-user-id: alice' localhost:10000/
#
# The console is at http://localhost:6070.
services:
  headgate:
    build: .
    entrypoint: [/bin/headgate, serve]
    environment:
      HEADGATE_RULES: /etc/headgate/rules
      HEADGATE_STORE: valkey://valkey:6379
      # A published port does not reach the container's loopback.
      DEBUG_HOST: 0.0.0.0
      LOG_LEVEL: info
    volumes:
      - ./config/rules:/etc/headgate/rules:ro
    ports:
      - 127.0.0.1:10000:10000 # Envoy, which shares this container's network
      - 127.0.0.1:8080:8080
      - 127.0.0.1:8081:8081
      - 127.0.0.1:6070:6070
    read_only: true
    # The drain takes 15 s at most.
    stop_grace_period: 20s
    depends_on: [valkey]

  envoy:
    image: envoyproxy/envoy:v1.40.2
    # So config/envoy.yaml finds Headgate on loopback, as it does outside a container.
    network_mode: service:headgate
    # A published port does not reach loopback, so that one listener moves to every address.
    command:
      - sh
      - -c
      - exec envoy --config-yaml "$$(sed '/port_value. 10000/s/127.0.0.1/0.0.0.0/' /etc/envoy/envoy.yaml)"
    user: envoy
    volumes:
      - ./config/envoy.yaml:/etc/envoy/envoy.yaml:ro

  valkey:
    image: valkey/valkey:9
    # Counts and client records outlive a restart, until `docker compose down --volumes`.
    command: [valkey-server, --save, "", --appendonly, "yes"]
    volumes:
      - valkey:/data

volumes:
  valkey:
