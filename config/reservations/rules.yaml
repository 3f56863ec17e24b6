# The rules behind envoy.yaml in this folder.
domain: app
descriptors:
  - key: reports
    # Keep this above the longest request that Envoy allows.
    reservation_timeout: 2m
    rate_limit: {name: reports, algorithm: in_flight, max: 5}

  - key: chat
    reservation_timeout: 2m
    rate_limit: {name: tokens, requests_per_unit: 1000, unit: hour, align: first_call}

  - key: login
    # Ada, ADA and " ada" are one account, so they share their tries.
    fold: true
    rate_limit: {name: logins, requests_per_unit: 5, unit: minute, unit_multiplier: 15, align: first_call, lockout: 1h}
