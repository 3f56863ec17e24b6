# The rules behind config/envoy.yaml. Serve this folder with `headgate --rules config/rules`;
# edits apply without a restart, and keep what was spent.
domain: api

descriptors:
  # A key without a value gives every value its own counter.
  - key: user
    rate_limit:
      # Exact: at most 5 in any 60 seconds. It remembers each hit, so it suits small limits.
      algorithm: sliding_log
      requests_per_unit: 5
      unit: minute

  - key: remote_address
    rate_limit:
      # Two numbers a client, and no double burst where one minute meets the next.
      algorithm: sliding_window
      requests_per_unit: 600
      unit: minute

  # The longest matching network wins over the key alone.
  - key: remote_address
    cidr: 10.0.0.0/8
    rate_limit: {unlimited: true}

  # A token budget. Envoy checks it at no cost before a request, and reports the usage afterwards.
  - key: tokens
    rate_limit:
      algorithm: token_bucket
      requests_per_unit: 1000
      unit: hour
      # The tokens are already spent when they are reported, so they must count even if they do not fit.
      charge: always
