# A Prometheus rule file. The chart adds the labels of its release to empty braces, and after a trailing comma.
groups:
  - name: headgate
    rules:
      - alert: HeadgateDown
        expr: |-
          absent(headgate_build_info{})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of Headgate answers Prometheus.
      - alert: HeadgateAccessRefused
        expr: |-
          sum by (namespace, job, caller, cause) (rate(headgate_access_refused_total{}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Headgate refuses access to {{ $labels.caller }}. A proxy that is refused may be limiting nothing.
      - alert: HeadgateClientRecordsLost
        expr: |-
          max by (namespace, job, domain) (headgate_client_records_lost{}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The store has lost the client records of {{ $labels.domain }}, and they could not be written back. Restart no replica.
      - alert: HeadgateDegraded
        expr: |-
          sum by (namespace, job, policy) (rate(headgate_degraded_decisions_total{}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The failure policy {{ $labels.policy }} is answering calls, so limits are not exact.
      - alert: HeadgateRulesRefused
        expr: |-
          min by (namespace, job) (headgate_rules_last_load_ok{}) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A change to the rules was refused. The log says why.
      - alert: HeadgateRuleFilesHeldBack
        expr: |-
          max by (namespace, job, file) (headgate_rule_file_held_back{}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The rule file {{ $labels.file }} has a mistake and is held back.
      - alert: HeadgateSlow
        expr: |-
          histogram_quantile(0.99, sum by (namespace, job, le) (rate(headgate_decision_duration_seconds_bucket{}[5m]))) > 0.015
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of decisions take more than 15 ms. By default, Envoy lets a request through after 20 ms.
      - alert: HeadgateUnknownDomain
        expr: |-
          sum by (namespace, job) (rate(headgate_unknown_domain_calls_total{}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Calls name a domain that has no rules, so nothing limits them.
      - alert: HeadgateDescriptorsUnmatched
        expr: |-
          sum by (namespace, job, domain) (rate(headgate_descriptors_total{matched="no",}[5m]))
            > 0.5 * sum by (namespace, job, domain) (rate(headgate_descriptors_total{}[5m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most descriptors of {{ $labels.domain }} match no rule, so nothing limits them.
      - alert: HeadgateRulesDiffer
        expr: |-
          count by (namespace, job) (count by (namespace, job, digest) (headgate_rules_info{})) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Replicas have been running different rules for 15 minutes.
      # A replica can find a gap before it is first scraped, and `increase` does not see that one.
      - alert: HeadgateLedgerOverflow
        expr: |-
          sum by (namespace, job, cause) (
            increase(headgate_ledger_gaps_total{cause="overflow",}[15m]) > 0
            or (headgate_ledger_gaps_total{cause="overflow",} > 0 unless headgate_ledger_gaps_total{cause="overflow",} offset 15m)
          )
        labels: {severity: critical}
        annotations:
          summary: A replica had no room for usage, which will not be billed.
      - alert: HeadgateLedgerGap
        expr: |-
          sum by (namespace, job, cause) (
            increase(headgate_ledger_gaps_total{cause=~"replica_lost|store_lost",}[15m]) > 0
            or (headgate_ledger_gaps_total{cause=~"replica_lost|store_lost",} > 0 unless headgate_ledger_gaps_total{cause=~"replica_lost|store_lost",} offset 15m)
          )
        labels: {severity: warning}
        annotations:
          summary: A ledger has a {{ $labels.cause }} gap, so it may bill less than was allowed.
      # Half of what a replica may hold under the default --max-memory.
      - alert: HeadgateLedgerBacklog
        expr: |-
          max by (namespace, job) (headgate_ledger_pending_bytes{}) > 32 * 1024 * 1024
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A replica holds over 32 MiB of usage that the store does not have yet.
      - alert: HeadgateStoreEvicting
        expr: |-
          sum by (namespace, job) (increase(headgate_store_evictions_total{}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: The store is evicting keys, so counts are being lost.
      - alert: HeadgateClientRecordsHealed
        expr: |-
          sum by (namespace, job) (increase(headgate_client_records_healed_total{}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The store lost client records, and replicas wrote them back.
      - alert: HeadgateClientRecordsStranded
        expr: |-
          max by (namespace, job, domain) (headgate_client_records_stranded{}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} records of {{ $labels.domain }} name a plan or a limit that the rules lack.'
      - alert: HeadgateDataFileFailing
        expr: |-
          sum by (namespace, job) (rate(headgate_data_file_failures_total{}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: The data file cannot be written, so a restart would lose counts and usage.
      - alert: HeadgateWebhookBacklog
        expr: |-
          max by (namespace, job) (headgate_webhook_backlog{}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Events have been waiting for the webhook for 10 minutes.
      - alert: HeadgateEventsDropped
        expr: |-
          sum by (namespace, job) (increase(headgate_events_dropped_total{}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Events were dropped before the store or the webhook had them.
      - alert: HeadgatePoolLow
        expr: |-
          min by (namespace, job, domain, pool) (avg_over_time(headgate_pool_level_ratio{}[5m])) < 0.5
        for: 1h
        labels: {severity: info}
        annotations:
          summary: The pool {{ $labels.pool }} of {{ $labels.domain }} has been under half full for an hour.
      # The budget is 0.1% of calls in 30 days. A long window shows that it is going, and a short one that it still is.
      - alert: HeadgateLateFastBurn
        expr: |-
          (
            sum by (namespace, job) (sum_over_time(headgate:late_calls:rate5m{}[1h]))
              > 14.4 * 0.001 * sum by (namespace, job) (sum_over_time(headgate:calls:rate5m{}[1h]))
            and
            sum by (namespace, job) (headgate:late_calls:rate5m{})
              > 14.4 * 0.001 * sum by (namespace, job) (headgate:calls:rate5m{})
          ) or (
            sum by (namespace, job) (sum_over_time(headgate:late_calls:rate5m{}[6h]))
              > 6 * 0.001 * sum by (namespace, job) (sum_over_time(headgate:calls:rate5m{}[6h]))
            and
            sum by (namespace, job) (sum_over_time(headgate:late_calls:rate5m{}[30m]))
              > 6 * 0.001 * sum by (namespace, job) (sum_over_time(headgate:calls:rate5m{}[30m]))
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: So many calls are not decided in time that a month's budget would last under five days.
      - alert: HeadgateLateSlowBurn
        expr: |-
          sum by (namespace, job) (sum_over_time(headgate:late_calls:rate5m{}[1d]))
            > 3 * 0.001 * sum by (namespace, job) (sum_over_time(headgate:calls:rate5m{}[1d]))
          and
          sum by (namespace, job) (sum_over_time(headgate:late_calls:rate5m{}[2h]))
            > 3 * 0.001 * sum by (namespace, job) (sum_over_time(headgate:calls:rate5m{}[2h]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: So many calls are not decided in time that a month's budget would last under ten days.
  # These keep each replica's labels, so that the chart's selector finds them too.
  - name: headgate-in-time
    rules:
      - record: headgate:calls:rate5m
        expr: |-
          rate(headgate_decision_duration_seconds_count{}[5m])
            + sum without (cause) (rate(headgate_turned_away_total{}[5m]))
      # Headgate leaves a call to the failure policy just before its deadline, so a slow store shows in that count.
      - record: headgate:late_calls:rate5m
        expr: |-
          rate(headgate_decision_duration_seconds_count{}[5m])
            + sum without (cause) (rate(headgate_turned_away_total{}[5m]))
            - sum without (le) (rate(headgate_decision_duration_seconds_bucket{le="0.02",}[5m]))
            + (
              sum without (policy) (rate(headgate_degraded_decisions_total{}[5m]))
              or 0 * headgate_decision_duration_seconds_count{}
            )
