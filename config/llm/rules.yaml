domain: llm
client_keys: [org, team, key]
plans:
  # Money is in millionths of a dollar, so this plan includes 10 cents a month.
  starter: {spend: 100000, team_spend: unlimited, key_tokens: 1000000, model_spend: unlimited}
descriptors:
  - key: org    # an organisation with no plan can spend nothing
    rate_limit: {name: spend, requests_per_unit: 0, unit: month, calendar: UTC, ledger: {keep: 12, log_at: [80, 100]}}
    descriptors:
      - key: team
        rate_limit: {name: team_spend, requests_per_unit: 0, unit: month, calendar: UTC, ledger: {keep: 12}}
      - key: key
        rate_limit: {name: key_tokens, requests_per_unit: 0, unit: day, calendar: UTC}
      - key: model    # it gives the invoice a line for each model
        rate_limit: {name: model_spend, requests_per_unit: 0, unit: month, calendar: UTC, ledger: {keep: 12}}
