# The rules behind config/nginx.conf and config/traefik.yaml, which ask /v1/gate/web.
domain: web

# How the gate turns an HTTP request into descriptors. One whose source is missing is left out.
gate:
  descriptors:
    - [{key: remote_address, from: client_ip}]
    - [{key: remote_address, from: client_ip}, {key: route, from: path}]
    - [{key: user_agent, from: "header:user-agent"}]

descriptors:
  - key: remote_address
    rate_limit: {algorithm: sliding_log, requests_per_unit: 20, unit: minute}
    descriptors:
      # Five attempts in any quarter of an hour, from each address.
      - key: route
        value: /login
        rate_limit: {algorithm: sliding_log, requests_per_unit: 5, unit: minute, unit_multiplier: 15}

      # A dry run: the metrics and the console show who would be refused, and nobody is.
      - key: route
        value: /search*
        share_threshold: true # one counter for every path that matches
        shadow_mode: true
        rate_limit: {requests_per_unit: 60, unit: hour}

  # 403 rather than 429: no retry will pass. A regex must match the whole value.
  - key: user_agent
    regex: "(?i)scraper/.*"
    deny: true
