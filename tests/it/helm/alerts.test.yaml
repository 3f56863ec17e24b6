# Cases for `promtool test rules`. The release is `headgate` in the namespace `limits`, and a sample is a minute.
rule_files: [rules.json]
group_eval_order: [headgate-in-time, headgate]
tests:
  - name: a healthy release is quiet, whatever another one does
    interval: 1m
    input_series:
      - {series: 'headgate_build_info{namespace="limits", job="headgate"}', values: 1x20}
      - {series: 'headgate_rules_last_load_ok{namespace="limits", job="headgate"}', values: 1x20}
      - {series: 'headgate_client_records_lost{namespace="limits", job="headgate", domain="shop"}', values: 0x20}
      - {series: 'headgate_access_refused_total{namespace="limits", job="headgate", caller="envoy"}', values: 7x20}
      - {series: 'headgate_degraded_decisions_total{namespace="limits", job="headgate", policy="error"}', values: 7x20}
      - {series: 'headgate_decision_duration_seconds_bucket{namespace="limits", job="headgate", le="0.01"}', values: 0+995x20}
      - {series: 'headgate_decision_duration_seconds_bucket{namespace="limits", job="headgate", le="0.02"}', values: 0+1000x20}
      - {series: 'headgate_decision_duration_seconds_bucket{namespace="limits", job="headgate", le="+Inf"}', values: 0+1000x20}
      - {series: 'headgate_rules_last_load_ok{namespace="other", job="headgate"}', values: 0x20}
      - {series: 'headgate_rule_file_held_back{namespace="limits", job="other", file="a.yaml"}', values: 1x20}
      - {series: 'headgate_ledger_gaps_total{namespace="limits", job="headgate", cause="overflow"}', values: 0x20}
      - {series: 'headgate_ledger_gaps_total{namespace="limits", job="headgate", cause="began"}', values: 0 1x19}
      - {series: 'headgate_ledger_gaps_total{namespace="other", job="headgate", cause="overflow"}', values: 0+1x20}
      - {series: 'headgate_ledger_gaps_total{namespace="other", job="headgate", cause="store_lost"}', values: 0+1x20}
      - {series: 'headgate_rules_info{namespace="limits", job="headgate", pod="a", digest="1"}', values: 1x20}
      - {series: 'headgate_rules_info{namespace="limits", job="headgate", pod="b", digest="1"}', values: 1x20}
      - {series: 'headgate_rules_info{namespace="limits", job="other", digest="2"}', values: 1x20}
      - {series: 'headgate_decision_duration_seconds_count{namespace="limits", job="headgate"}', values: 0+1000x20}
      - {series: 'headgate_turned_away_total{namespace="limits", job="headgate", cause="memory"}', values: 0x20}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS[20m])', eval_time: 20m, exp_samples: []}

  - name: every replica goes away
    interval: 1m
    input_series:
      - {series: 'headgate_build_info{namespace="limits", job="headgate"}', values: 1x4 stale}
      - {series: 'headgate_build_info{namespace="other", job="headgate"}', values: 1x20}
    alert_rule_test:
      - {alertname: HeadgateDown, eval_time: 6m}
      - alertname: HeadgateDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, severity: critical}
            exp_annotations: {summary: No replica of Headgate answers Prometheus.}

  - name: two replicas refuse Envoy, which makes one alert
    interval: 1m
    input_series:
      - series: 'headgate_access_refused_total{namespace="limits", job="headgate", pod="a", caller="envoy", cause="domain"}'
        values: 0+60x5 300x15
      - series: 'headgate_access_refused_total{namespace="limits", job="headgate", pod="b", caller="envoy", cause="domain"}'
        values: 0+60x5 300x15
    alert_rule_test:
      - alertname: HeadgateAccessRefused
        eval_time: 2m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, caller: envoy, cause: domain, severity: critical}
            exp_annotations: {summary: Headgate refuses access to envoy. A proxy that is refused may be limiting nothing.}
      - {alertname: HeadgateAccessRefused, eval_time: 15m}

  - name: only the older replica knows that records were lost
    interval: 1m
    input_series:
      - {series: 'headgate_client_records_lost{namespace="limits", job="headgate", pod="a", domain="shop"}', values: 0 1 1 0}
      - {series: 'headgate_client_records_lost{namespace="limits", job="headgate", pod="b", domain="shop"}', values: 0x3}
    alert_rule_test:
      - {alertname: HeadgateClientRecordsLost, eval_time: 1m}
      - alertname: HeadgateClientRecordsLost
        eval_time: 2m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, domain: shop, severity: critical}
            exp_annotations: {summary: 'The store has lost the client records of shop, and they could not be written back. Restart no replica.'}
      - {alertname: HeadgateClientRecordsLost, eval_time: 3m}

  - name: the store fails for a minute
    interval: 1m
    input_series:
      - {series: 'headgate_degraded_decisions_total{namespace="limits", job="headgate", policy="local"}', values: 0 0 50x10}
    alert_rule_test:
      - alertname: HeadgateDegraded
        eval_time: 2m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, policy: local, severity: warning}
            exp_annotations: {summary: 'The failure policy local is answering calls, so limits are not exact.'}
      - {alertname: HeadgateDegraded, eval_time: 10m}

  - name: one replica cannot load the rules
    interval: 1m
    input_series:
      - {series: 'headgate_rules_last_load_ok{namespace="limits", job="headgate", pod="a"}', values: 1 0x5}
      - {series: 'headgate_rules_last_load_ok{namespace="limits", job="headgate", pod="b"}', values: 1x6}
    alert_rule_test:
      - {alertname: HeadgateRulesRefused, eval_time: 2m}
      - alertname: HeadgateRulesRefused
        eval_time: 3m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, severity: warning}
            exp_annotations: {summary: A change to the rules was refused. The log says why.}

  - name: a team's file is held back until it is mended
    interval: 1m
    input_series:
      - {series: 'headgate_rule_file_held_back{namespace="limits", job="headgate", pod="a", file="shop.yaml"}', values: _ 1x4 stale}
    alert_rule_test:
      - alertname: HeadgateRuleFilesHeldBack
        eval_time: 3m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, file: shop.yaml, severity: warning}
            exp_annotations: {summary: The rule file shop.yaml has a mistake and is held back.}
      - {alertname: HeadgateRuleFilesHeldBack, eval_time: 6m}

  - name: one decision in twenty is slow
    interval: 1m
    input_series:
      - {series: 'headgate_decision_duration_seconds_bucket{namespace="limits", job="headgate", le="0.01"}', values: 0+950x10}
      - {series: 'headgate_decision_duration_seconds_bucket{namespace="limits", job="headgate", le="0.02"}', values: 0+1000x10}
      - {series: 'headgate_decision_duration_seconds_bucket{namespace="limits", job="headgate", le="+Inf"}', values: 0+1000x10}
    alert_rule_test:
      - {alertname: HeadgateSlow, eval_time: 4m}
      - alertname: HeadgateSlow
        eval_time: 7m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, severity: warning}
            exp_annotations: {summary: 'Over 1% of decisions take more than 15 ms. By default, Envoy lets a request through after 20 ms.'}

  - name: a proxy misspells its domain, while one stray call raises nothing
    interval: 1m
    input_series:
      - {series: 'headgate_unknown_domain_calls_total{namespace="limits", job="headgate"}', values: 0 1x19 61+60x20 1261x10}
    alert_rule_test:
      - {alertname: HeadgateUnknownDomain, eval_time: 11m}
      - {alertname: HeadgateUnknownDomain, eval_time: 25m}
      - alertname: HeadgateUnknownDomain
        eval_time: 35m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, severity: warning}
            exp_annotations: {summary: "Calls name a domain that has no rules, so nothing limits them."}
      - {alertname: HeadgateUnknownDomain, eval_time: 50m}

  - name: one domain matches a tenth of its descriptors, and another most
    interval: 1m
    input_series:
      - {series: 'headgate_descriptors_total{namespace="limits", job="headgate", domain="shop", matched="no"}', values: 0+900x20}
      - {series: 'headgate_descriptors_total{namespace="limits", job="headgate", domain="shop", matched="yes"}', values: 0+100x20}
      - {series: 'headgate_descriptors_total{namespace="limits", job="headgate", domain="api", matched="no"}', values: 0+400x20}
      - {series: 'headgate_descriptors_total{namespace="limits", job="headgate", domain="api", matched="yes"}', values: 0+600x20}
    alert_rule_test:
      - {alertname: HeadgateDescriptorsUnmatched, eval_time: 10m}
      - alertname: HeadgateDescriptorsUnmatched
        eval_time: 18m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, domain: shop, severity: warning}
            exp_annotations: {summary: "Most descriptors of shop match no rule, so nothing limits them."}

  - name: one replica misses a change of the rules for 20 minutes
    interval: 1m
    input_series:
      - {series: 'headgate_rules_info{namespace="limits", job="headgate", pod="a", digest="new"}', values: 1x30}
      - {series: 'headgate_rules_info{namespace="limits", job="headgate", pod="b", digest="old"}', values: 1x19 stale}
      - {series: 'headgate_rules_info{namespace="limits", job="headgate", pod="b", digest="new"}', values: _x20 1x10}
    alert_rule_test:
      - {alertname: HeadgateRulesDiffer, eval_time: 14m}
      - alertname: HeadgateRulesDiffer
        eval_time: 16m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, severity: warning}
            exp_annotations: {summary: "Replicas have been running different rules for 15 minutes."}
      - {alertname: HeadgateRulesDiffer, eval_time: 21m}

  - name: usage overflows
    interval: 1m
    input_series:
      - {series: 'headgate_ledger_gaps_total{namespace="limits", job="headgate", cause="overflow"}', values: 0x20 3x20}
    alert_rule_test:
      - {alertname: HeadgateLedgerOverflow, eval_time: 20m}
      - alertname: HeadgateLedgerOverflow
        eval_time: 22m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, cause: overflow, severity: critical}
            exp_annotations: {summary: "A replica had no room for usage, which will not be billed."}
      - {alertname: HeadgateLedgerOverflow, eval_time: 40m}

  - name: a replica finds a gap before it is first scraped
    interval: 1m
    input_series:
      - {series: 'headgate_ledger_gaps_total{namespace="limits", job="headgate", cause="store_lost"}', values: _x5 1x20}
    alert_rule_test:
      - {alertname: HeadgateLedgerGap, eval_time: 4m}
      - alertname: HeadgateLedgerGap
        eval_time: 5m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, cause: store_lost, severity: warning}
            exp_annotations: {summary: "A ledger has a store_lost gap, so it may bill less than was allowed."}
      - {alertname: HeadgateLedgerGap, eval_time: 22m}

  - name: usage piles up in an outage
    interval: 1m
    input_series:
      - {series: 'headgate_ledger_pending_bytes{namespace="limits", job="headgate"}', values: 0+10000000x6 0}
    alert_rule_test:
      - {alertname: HeadgateLedgerBacklog, eval_time: 5m}
      - alertname: HeadgateLedgerBacklog
        eval_time: 6m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, severity: warning}
            exp_annotations: {summary: "A replica holds over 32 MiB of usage that the store does not have yet."}
      - {alertname: HeadgateLedgerBacklog, eval_time: 7m}

  - name: the store evicts
    interval: 1m
    input_series:
      - {series: 'headgate_store_evictions_total{namespace="limits", job="headgate"}', values: 0 0 40x20}
    alert_rule_test:
      - {alertname: HeadgateStoreEvicting, eval_time: 1m}
      - alertname: HeadgateStoreEvicting
        eval_time: 2m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, severity: critical}
            exp_annotations: {summary: "The store is evicting keys, so counts are being lost."}
      - {alertname: HeadgateStoreEvicting, eval_time: 20m}

  - name: records heal
    interval: 1m
    input_series:
      - {series: 'headgate_client_records_healed_total{namespace="limits", job="headgate"}', values: 0 0 9x20}
    alert_rule_test:
      - {alertname: HeadgateClientRecordsHealed, eval_time: 1m}
      - alertname: HeadgateClientRecordsHealed
        eval_time: 2m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, severity: warning}
            exp_annotations: {summary: "The store lost client records, and replicas wrote them back."}
      - {alertname: HeadgateClientRecordsHealed, eval_time: 20m}

  - name: a plan is renamed under twelve clients
    interval: 1m
    input_series:
      - {series: 'headgate_client_records_stranded{namespace="limits", job="headgate", pod="a", domain="shop"}', values: 0 12x6 0}
      - {series: 'headgate_client_records_stranded{namespace="limits", job="headgate", pod="b", domain="shop"}', values: 0 12x6 0}
    alert_rule_test:
      - {alertname: HeadgateClientRecordsStranded, eval_time: 5m}
      - alertname: HeadgateClientRecordsStranded
        eval_time: 6m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, domain: shop, severity: warning}
            exp_annotations: {summary: "12 records of shop name a plan or a limit that the rules lack."}
      - {alertname: HeadgateClientRecordsStranded, eval_time: 8m}

  - name: the disk is full for a minute
    interval: 1m
    input_series:
      - {series: 'headgate_data_file_failures_total{namespace="limits", job="headgate"}', values: 0 0 60x10}
    alert_rule_test:
      - {alertname: HeadgateDataFileFailing, eval_time: 1m}
      - alertname: HeadgateDataFileFailing
        eval_time: 2m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, severity: critical}
            exp_annotations: {summary: "The data file cannot be written, so a restart would lose counts and usage."}
      - {alertname: HeadgateDataFileFailing, eval_time: 10m}

  - name: the webhook's receiver is down
    interval: 1m
    input_series:
      - {series: 'headgate_webhook_backlog{namespace="limits", job="headgate", pod="a"}', values: 0+5x12 0}
      - {series: 'headgate_webhook_backlog{namespace="limits", job="headgate", pod="b"}', values: 0x13}
    alert_rule_test:
      - {alertname: HeadgateWebhookBacklog, eval_time: 10m}
      - alertname: HeadgateWebhookBacklog
        eval_time: 11m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, severity: warning}
            exp_annotations: {summary: "Events have been waiting for the webhook for 10 minutes."}
      - {alertname: HeadgateWebhookBacklog, eval_time: 13m}

  - name: an event is dropped
    interval: 1m
    input_series:
      - {series: 'headgate_events_dropped_total{namespace="limits", job="headgate"}', values: 0 0 1x20}
    alert_rule_test:
      - {alertname: HeadgateEventsDropped, eval_time: 1m}
      - alertname: HeadgateEventsDropped
        eval_time: 2m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, severity: warning}
            exp_annotations: {summary: "Events were dropped before the store or the webhook had them."}
      - {alertname: HeadgateEventsDropped, eval_time: 20m}

  - name: members flood a pool that an idle replica takes for full
    interval: 1m
    input_series:
      - {series: 'headgate_pool_level_ratio{namespace="limits", job="headgate", pod="a", domain="shop", pool="search"}', values: 0.2x65 1x10}
      - {series: 'headgate_pool_level_ratio{namespace="limits", job="headgate", pod="b", domain="shop", pool="search"}', values: 1x75}
    alert_rule_test:
      - {alertname: HeadgatePoolLow, eval_time: 59m}
      - alertname: HeadgatePoolLow
        eval_time: 61m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, domain: shop, pool: search, severity: info}
            exp_annotations: {summary: "The pool search of shop has been under half full for an hour."}
      - {alertname: HeadgatePoolLow, eval_time: 72m}

  - name: after six good hours, the failure policy answers a tenth of the calls for 20 minutes
    interval: 1m
    input_series:
      - {series: 'headgate_decision_duration_seconds_count{namespace="limits", job="headgate"}', values: 0+1000x430}
      - {series: 'headgate_decision_duration_seconds_bucket{namespace="limits", job="headgate", le="0.02"}', values: 0+1000x430}
      - {series: 'headgate_turned_away_total{namespace="limits", job="headgate", cause="memory"}', values: 0x430}
      - {series: 'headgate_degraded_decisions_total{namespace="limits", job="headgate", policy="allow"}', values: 0x360 100+100x19 2000x50}
    alert_rule_test:
      - {alertname: HeadgateLateFastBurn, eval_time: 364m}
      - alertname: HeadgateLateFastBurn
        eval_time: 378m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, severity: critical}
            exp_annotations: {summary: "So many calls are not decided in time that a month's budget would last under five days."}
      - {alertname: HeadgateLateFastBurn, eval_time: 390m}

  - name: for half an hour, two calls in a thousand are slow and two are turned away
    interval: 1m
    input_series:
      - {series: 'headgate_decision_duration_seconds_count{namespace="limits", job="headgate"}', values: 0+998x60}
      - {series: 'headgate_decision_duration_seconds_bucket{namespace="limits", job="headgate", le="0.02"}', values: 0+996x30 30878+998x29}
      - {series: 'headgate_turned_away_total{namespace="limits", job="headgate", cause="overload"}', values: 0+2x30 60x30}
    alert_rule_test:
      - {alertname: HeadgateLateSlowBurn, eval_time: 10m}
      - alertname: HeadgateLateSlowBurn
        eval_time: 25m
        exp_alerts:
          - exp_labels: {namespace: limits, job: headgate, severity: warning}
            exp_annotations: {summary: "So many calls are not decided in time that a month's budget would last under ten days."}
      - {alertname: HeadgateLateSlowBurn, eval_time: 60m}
      - {alertname: HeadgateLateFastBurn, eval_time: 25m}
