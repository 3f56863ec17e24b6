# What the rules in config/rules are meant to do. Run it with `headgate test config/rules.test.yaml`.
rules: rules

tests:
  - name: a user gets five calls in any minute
    domain: api
    calls:
      - {descriptors: [user=ada], times: 5, every: 10s, expect: allowed, remaining: 0}
      - {descriptors: [user=ada], expect: refused, retry_after: 20s}
      - {descriptors: [user=bob], expect: allowed, remaining: 4}
      - {descriptors: [user=ada], after: 20s, expect: allowed, remaining: 0}

  - name: the private network is not limited
    domain: api
    calls:
      - {descriptors: [remote_address=10.1.2.3], times: 601, expect: allowed}
      - {descriptors: [remote_address=192.0.2.1], times: 600, expect: allowed}
      - {descriptors: [remote_address=192.0.2.1], expect: refused}

  - name: reported usage closes a token budget, and a refund reopens it
    domain: api
    calls:
      - {descriptors: [tokens=ada], cost: 0, expect: allowed}
      - {descriptors: [tokens=ada], cost: 1200, expect: refused}
      - {descriptors: [tokens=ada], cost: 0, expect: refused}
      - {descriptors: [tokens=ada], refund: 500, expect: allowed, remaining: 300}

  - name: a burst of fifty, then ten a second
    domain: shop
    calls:
      - {descriptors: [user=ada], times: 50, expect: allowed}
      - {descriptors: [user=ada], expect: refused, retry_after: 100ms}
      - {descriptors: [user=ada], after: 100ms, times: 100, every: 100ms, expect: allowed}

  - name: the plan resets at midnight in Paris
    domain: shop
    calls:
      - {descriptors: [user=ada], at: 2025-01-01T00:00:00+01:00, cost: 50, times: 2000, every: 5s, expect: allowed}
      - {descriptors: [user=ada], at: 2025-01-31T23:59:00+01:00, expect: refused, retry_after: 1m}
      - {descriptors: [user=ada], after: 1m, expect: allowed}

  - name: a tenant has forty exports a day, and other actions are free
    domain: shop
    calls:
      - {descriptors: ["tenant=acme,action=export"], times: 40, expect: allowed}
      - {descriptors: ["tenant=acme,action=export"], expect: refused, retry_after: 24h}
      - {descriptors: ["tenant=acme,action=view"], expect: unmatched}

  - name: the limit on searches is a dry run
    domain: web
    calls:
      - {descriptors: ["remote_address=192.0.2.1,route=/search"], times: 60, expect: allowed}
      - {descriptors: ["remote_address=192.0.2.1,route=/search/images"], expect: shadowed}

  - name: a scraper is denied, and spends nothing
    domain: web
    calls:
      - {descriptors: [remote_address=192.0.2.1, user_agent=Scraper/2.0], expect: denied}
      - {descriptors: [remote_address=192.0.2.1, user_agent=curl/8], expect: allowed, remaining: 19}
