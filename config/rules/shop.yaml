# Plans and costs, for services that call Headgate themselves:
#
#   curl localhost:8080/v1/check -H 'content-type: application/json' \
#     -d '{"domain": "shop", "descriptors": [{"entries": [{"key": "user", "value": "alice"}]}]}'
domain: shop

# While Valkey is out of reach, each replica counts in its own memory.
on_store_failure: local

# For /v1/gate/shop: count by user, and callers without one by address. The header must come from
# your own authentication, never from the client.
gate:
  descriptors:
    - [{key: user, from: "header:x-user-id", otherwise: {key: anonymous, from: client_ip}}]

descriptors:
  # Every limit in the list must pass, and a refused call is charged to none of them.
  - key: user
    rate_limits:
      # Up to 50 at once, then 10 a second.
      - {name: burst, algorithm: token_bucket, requests_per_unit: 10, unit: second, burst: 50}
      # Resets at midnight in Paris on the first of the month. Without `calendar`, a month is 30 days.
      - {name: plan, requests_per_unit: 100000, unit: month, calendar: Europe/Paris}

  # An exact value wins over the key alone.
  - key: user
    value: warehouse
    rate_limit: {unlimited: true}

  # With no `algorithm`, a fixed window, as in envoyproxy/ratelimit.
  - key: anonymous
    rate_limit: {requests_per_unit: 60, unit: minute}

  # Each entry of a descriptor goes one level down: tenant=acme, then action=export.
  - key: tenant
    descriptors:
      - key: action
        value: export
        rate_limit:
          name: credits
          requests_per_unit: 1000
          unit: day
          hits_multiplier: 25 # an export costs 25 credits
          charge: if_allowed # a fixed window under `rate_limit` otherwise counts refused calls too
