//! Every metric, under its Prometheus name and, where the reference has one, its statsd name.

use std::time::Duration;

use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry, TextEncoder,
};

use super::series::{SeriesTable, Stat};

/// Dense around Envoy's deadline of 20 ms.
const SECONDS: [f64; 14] = [
    0.0001, 0.00025, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.05, 0.1, 0.25, 1.0, 5.0,
];
const BATCH_CALLS: [f64; 9] = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0, 256.0];
/// Response times kept for statsd between two flushes.
const MAX_TIMINGS: usize = 1000;
const VALID: &str = "metrics have valid, distinct names";

#[derive(Clone, Debug)]
pub struct MetricsSettings {
    pub max_series: usize,
    pub near_limit_ratio: f32,
    /// The reference's `SANITIZE_DESCRIPTOR_METRIC_DOTS`.
    pub replace_dots: bool,
    /// The reference's `PROMETHEUS_RESPONSE_TIME_AS_MILLISECONDS`.
    pub response_time_in_milliseconds: bool,
    /// Keep single response times, for statsd's timers.
    pub keep_timings: bool,
    /// The names of the gRPC methods to count and time.
    pub grpc_methods: Vec<&'static str>,
}

impl Default for MetricsSettings {
    fn default() -> Self {
        Self {
            max_series: 5000,
            near_limit_ratio: 0.8,
            replace_dots: false,
            response_time_in_milliseconds: false,
            keep_timings: false,
            grpc_methods: Vec::new(),
        }
    }
}

pub struct Metrics {
    registry: Registry,
    pub series: SeriesTable,
    pub near_limit_ratio: f32,
    /// In the order of [`MetricsSettings::grpc_methods`].
    pub methods: Vec<MethodMetrics>,

    pub allowed: IntCounter,
    pub shadowed: IntCounter,
    pub refused: IntCounter,
    pub denied: IntCounter,
    pub failed: IntCounter,
    pub decision_duration: Histogram,
    pub global_shadow_mode: IntCounter,
    pub store_errors: IntCounter,
    pub service_errors: IntCounter,
    pub waiters: IntGauge,
    pub connections: IntGauge,
    pub connections_closed: IntCounter,
    pub call_bytes: IntGauge,
    pub turned_away_for_memory: IntCounter,
    pub turned_away_for_overload: IntCounter,
    pub access_refused: IntCounterVec,
    pub callers_last_load_ok: IntGauge,

    pub client_records: IntGaugeVec,
    pub client_records_lost: IntGaugeVec,
    pub client_records_healed: IntCounter,
    pub client_records_stranded: IntGaugeVec,
    pub ledger_gaps: IntCounterVec,
    pub ledger_pending_bytes: IntGauge,
    pub counters_mended: IntCounter,
    pub events_dropped: IntCounter,
    pub store_evictions: IntCounter,
    pub data_file_failures: IntCounter,
    pub webhook_backlog: IntGauge,
    pub webhook_failures: IntCounter,
    pub counts_carried: IntCounter,
    pub pool_level: prometheus::GaugeVec,
    pub rules_info: IntGaugeVec,
    pub ledger_thresholds: IntCounterVec,
    pub dry_run_refusals: IntCounterVec,
    pub limit_refusals: IntCounterVec,
    pub descriptors: IntCounterVec,
    pub unknown_domain_calls: IntCounter,
    pub reservations_opened: IntCounter,
    pub reservations_settled: IntCounter,
    pub reservations_timed_out: IntCounter,
    pub history_dropped: IntCounter,

    pub counters: IntGauge,
    pub counters_evicted: IntCounter,
    pub remembered_refusals: IntCounter,
    pub store_batch_calls: Histogram,
    pub store_duration: Histogram,
    pub store_failures: IntCounterVec,
    pub store_primary_up: IntGaugeVec,
    pub degraded: IntCounterVec,

    pub good_loads: IntCounter,
    pub bad_loads: IntCounter,
    pub rules: IntGauge,
    pub files_held_back: IntGauge,
    pub file_held_back: IntGaugeVec,
    pub last_load_ok: IntGauge,
    pub last_load_time: IntGauge,
}

/// The count and the response times of one gRPC method.
pub struct MethodMetrics {
    name: &'static str,
    units_a_second: f64,
    requests: IntCounter,
    response_time: Histogram,
    timings: Option<Mutex<Vec<Duration>>>,
}

impl MethodMetrics {
    pub fn answered(&self, elapsed: Duration) {
        self.requests.inc();
        self.response_time
            .observe(elapsed.as_secs_f64() * self.units_a_second);
        // A timing is skipped rather than waited for, since statsd gets only a sample anyway.
        if let Some(mut timings) = self.timings.as_ref().and_then(Mutex::try_lock) {
            if timings.len() < MAX_TIMINGS {
                timings.push(elapsed);
            } else {
                timings[fastrand::usize(..MAX_TIMINGS)] = elapsed;
            }
        }
    }
}

impl Default for Metrics {
    fn default() -> Self {
        Self::new(&MetricsSettings::default())
    }
}

impl Metrics {
    pub fn new(settings: &MetricsSettings) -> Self {
        let registry = Registry::new();
        let counter = |name: &str, help: &str| register(&registry, IntCounter::new(name, help));
        let gauge = |name: &str, help: &str| register(&registry, IntGauge::new(name, help));
        let counters = |name: &str, label, help: &str| {
            register(
                &registry,
                IntCounterVec::new(Opts::new(name, help), &[label]),
            )
        };
        let gauges = |name: &str, label, help: &str| {
            register(&registry, IntGaugeVec::new(Opts::new(name, help), &[label]))
        };
        let histogram = |name: &str, buckets: &[f64], help: &str| {
            register(
                &registry,
                Histogram::with_opts(HistogramOpts::new(name, help).buckets(buckets.into())),
            )
        };

        let build = gauges(
            "headgate_build_info",
            "version",
            "Always 1, with the version as a label.",
        );
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        #[cfg(all(feature = "server", target_os = "linux"))]
        registry
            .register(Box::new(
                prometheus::process_collector::ProcessCollector::for_self(),
            ))
            .expect(VALID);
        let last_load_ok = gauge(
            "headgate_rules_last_load_ok",
            "0 if the last rule set was refused.",
        );
        last_load_ok.set(1);
        let callers_last_load_ok = gauge(
            "headgate_callers_last_load_ok",
            "0 if the last version of the callers file was refused.",
        );
        callers_last_load_ok.set(1);
        let counters_by = |name: &str, labels: &[&str], help: &str| {
            register(&registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let ledger_gaps = counters(
            "headgate_ledger_gaps_total",
            "cause",
            "Times that this replica found usage lost.",
        );

        let reservations = counters(
            "headgate_reservations_total",
            "event",
            "Reservations that were opened, settled, or found timed out.",
        );
        let verdicts = counters(
            "headgate_decisions_total",
            "verdict",
            "Decisions, over every API.",
        );
        let errors = counters(
            "ratelimit_service_should_rate_limit_error",
            "err_type",
            "Calls that got no decision.",
        );
        let requests = counters(
            "ratelimit_service_total_requests",
            "grpc_method",
            "gRPC calls.",
        );
        let turned_away = counters(
            "headgate_turned_away_total",
            "cause",
            "Calls that were not decided, to protect others.",
        );
        let units_a_second = if settings.response_time_in_milliseconds {
            1000.0
        } else {
            1.0
        };
        let times = HistogramOpts::new(
            "ratelimit_service_response_time_seconds",
            "Time to answer a gRPC call.",
        );
        let times = times.buckets(SECONDS.map(|bound| bound * units_a_second).into());
        let times = register(&registry, HistogramVec::new(times, &["grpc_method"]));

        Self {
            series: SeriesTable::new(settings.max_series).replacing_dots(settings.replace_dots),
            near_limit_ratio: settings.near_limit_ratio,
            methods: settings
                .grpc_methods
                .iter()
                .map(|&name| MethodMetrics {
                    name,
                    units_a_second,
                    requests: requests.with_label_values(&[name]),
                    response_time: times.with_label_values(&[name]),
                    timings: settings.keep_timings.then(Mutex::default),
                })
                .collect(),

            allowed: verdicts.with_label_values(&["allowed"]),
            shadowed: verdicts.with_label_values(&["shadowed"]),
            refused: verdicts.with_label_values(&["refused"]),
            denied: verdicts.with_label_values(&["denied"]),
            failed: verdicts.with_label_values(&["failed"]),
            decision_duration: histogram(
                "headgate_decision_duration_seconds",
                &SECONDS,
                "Time to decide a call.",
            ),
            global_shadow_mode: counter(
                "ratelimit_service_global_shadow_mode",
                "Calls let through by SHADOW_MODE.",
            ),
            store_errors: errors.with_label_values(&["redis_error"]),
            service_errors: errors.with_label_values(&["service_error"]),
            waiters: gauge("headgate_waiters", "Calls held by max_wait."),
            connections: gauge(
                "headgate_connections",
                "Open connections, on every listener.",
            ),
            connections_closed: counter(
                "headgate_connections_closed_total",
                "Connections closed to keep within the bounds.",
            ),
            call_bytes: gauge(
                "headgate_call_bytes",
                "Memory counted for open calls and unread answers.",
            ),
            turned_away_for_memory: turned_away.with_label_values(&["memory"]),
            turned_away_for_overload: turned_away.with_label_values(&["overload"]),
            access_refused: counters_by(
                "headgate_access_refused_total",
                &["caller", "cause"],
                "Calls and TLS connections that were refused access.",
            ),
            client_records: gauges(
                "headgate_client_records",
                "domain",
                "Clients' records in this replica's memory.",
            ),
            client_records_lost: gauges(
                "headgate_client_records_lost",
                "domain",
                "Records that this replica holds and the store has lost.",
            ),
            client_records_healed: counter(
                "headgate_client_records_healed_total",
                "Records that the store had lost, and this replica wrote back.",
            ),
            client_records_stranded: gauges(
                "headgate_client_records_stranded",
                "domain",
                "Records that name a plan or a limit which the rules lack.",
            ),
            ledger_gaps,
            ledger_pending_bytes: gauge(
                "headgate_ledger_pending_bytes",
                "Memory held by usage that the store does not have yet.",
            ),
            counters_mended: counter(
                "headgate_counters_mended_total",
                "Quotas' counters that were raised to what was billed.",
            ),
            events_dropped: counter(
                "headgate_events_dropped_total",
                "Events that were lost before the store or the webhook had them.",
            ),
            data_file_failures: counter(
                "headgate_data_file_failures_total",
                "Times that counts could not be saved to the data file.",
            ),
            webhook_backlog: gauge(
                "headgate_webhook_backlog",
                "Events that the fleet has yet to post.",
            ),
            webhook_failures: counter(
                "headgate_webhook_failures_total",
                "Posts that the webhook's receiver did not accept.",
            ),
            counts_carried: counter(
                "headgate_counts_carried_total",
                "Counts that were taken over from the reference's keys, or from before an edit.",
            ),
            pool_level: register(
                &registry,
                prometheus::GaugeVec::new(
                    Opts::new(
                        "headgate_pool_level_ratio",
                        "The share of a pool's burst that is left, as this replica last saw it.",
                    ),
                    &["domain", "pool"],
                ),
            ),
            rules_info: gauges(
                "headgate_rules_info",
                "digest",
                "It is 1, with a digest of the rules in force.",
            ),
            store_evictions: counter(
                "headgate_store_evictions_total",
                "Keys that the store has evicted.",
            ),
            ledger_thresholds: counters_by(
                "headgate_ledger_thresholds_total",
                &["domain", "limit", "percent"],
                "Counts that crossed a percentage of log_at.",
            ),
            limit_refusals: counters_by(
                "headgate_limit_refusals_total",
                &["domain", "limit"],
                "Refusals, by the limit that refused.",
            ),
            descriptors: counters_by(
                "headgate_descriptors_total",
                &["domain", "matched"],
                "Descriptors, by whether a rule matched them.",
            ),
            unknown_domain_calls: counter(
                "headgate_unknown_domain_calls_total",
                "Calls that named a domain with no rules.",
            ),
            file_held_back: gauges(
                "headgate_rule_file_held_back",
                "file",
                "It is 1 for each rule file that is held back.",
            ),
            dry_run_refusals: counters_by(
                "headgate_dry_run_refusals_total",
                &["domain", "limit"],
                "Calls that a dry_run limit would have refused.",
            ),
            reservations_opened: reservations.with_label_values(&["opened"]),
            reservations_settled: reservations.with_label_values(&["settled"]),
            reservations_timed_out: reservations.with_label_values(&["timed_out"]),
            history_dropped: counter(
                "headgate_refusal_history_dropped_total",
                "Refusals for which the history had no room.",
            ),
            callers_last_load_ok,

            counters: gauge("headgate_counters", "Counters in this process's memory."),
            counters_evicted: counter(
                "headgate_counters_evicted_total",
                "Live counters dropped at --max-counters.",
            ),
            remembered_refusals: counter(
                "headgate_remembered_refusals_total",
                "Refusals that spared the store.",
            ),
            store_batch_calls: histogram(
                "headgate_store_batch_calls",
                &BATCH_CALLS,
                "Calls sent in one script.",
            ),
            store_duration: histogram(
                "headgate_store_duration_seconds",
                &SECONDS,
                "Round trip of one script.",
            ),
            store_failures: counters(
                "headgate_store_failures_total",
                "cause",
                "Calls that the store did not answer.",
            ),
            store_primary_up: gauges(
                "headgate_store_primary_up",
                "primary",
                "Whether a primary is answering.",
            ),
            degraded: counters(
                "headgate_degraded_decisions_total",
                "policy",
                "Calls left to the failure policy.",
            ),

            good_loads: counter("ratelimit_service_config_load_success", "Rule sets loaded."),
            bad_loads: counter("ratelimit_service_config_load_error", "Rule sets refused."),
            rules: gauge("headgate_rules", "Rules in force."),
            files_held_back: gauge(
                "headgate_rule_files_held_back",
                "Rule files that are not in force, because their domain has a mistake.",
            ),
            last_load_ok,
            last_load_time: gauge(
                "headgate_rules_last_load_timestamp_seconds",
                "When the rules in force were loaded.",
            ),
            registry,
        }
    }

    /// Prometheus' text format. Rules are labelled by their first two levels, and deeper ones are summed.
    pub fn render(&self) -> String {
        let by_stat = Stat::ALL.map(|stat| {
            let labels = if stat == Stat::DomainNotFound {
                &["domain"][..]
            } else {
                &["domain", "key1", "key2"]
            };
            let options = Opts::new(
                format!("ratelimit_service_rate_limit_{}", stat.name()),
                stat.help(),
            );
            (
                IntCounterVec::new(options, labels).expect(VALID),
                labels.len(),
            )
        });
        for (name, stat, value) in self.series.values() {
            let (counters, width) = &by_stat[stat as usize];
            let labels: Vec<_> = (0..*width)
                .map(|level| name.get(level).map_or("", String::as_str))
                .collect();
            counters.with_label_values(&labels).inc_by(value);
        }
        let mut families = self.registry.gather();
        families.extend(by_stat.iter().flat_map(|(counters, _)| counters.collect()));
        families.retain(|family| !family.get_metric().is_empty());
        TextEncoder::new().encode_to_string(&families).expect(VALID)
    }

    /// Cumulative counters, by statsd name.
    pub fn stats(&self) -> Vec<(String, u64)> {
        let service = [
            ("config_load_success", &self.good_loads),
            ("config_load_error", &self.bad_loads),
            ("global_shadow_mode", &self.global_shadow_mode),
            ("call.should_rate_limit.redis_error", &self.store_errors),
            ("call.should_rate_limit.service_error", &self.service_errors),
        ];
        let service =
            service.map(|(name, counter)| (format!("ratelimit.service.{name}"), counter.get()));
        let requests = self.methods.iter().map(|method| {
            (
                format!("ratelimit_server.{}.total_requests", method.name),
                method.requests.get(),
            )
        });
        let rules = self.series.values().into_iter().map(|(name, stat, value)| {
            (
                format!(
                    "ratelimit.service.rate_limit.{}.{}",
                    name.join("."),
                    stat.name()
                ),
                value,
            )
        });
        service.into_iter().chain(requests).chain(rules).collect()
    }

    /// A sample of the response times since the last call, by statsd name.
    pub fn take_timings(&self) -> Vec<(String, Vec<Duration>)> {
        let take = |method: &MethodMetrics| {
            let timings = std::mem::take(&mut *method.timings.as_ref()?.lock());
            Some((
                format!("ratelimit_server.{}.response_time", method.name),
                timings,
            ))
        };
        self.methods.iter().filter_map(take).collect()
    }
}

fn register<M: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<M>,
) -> M {
    let metric = metric.expect(VALID);
    registry.register(Box::new(metric.clone())).expect(VALID);
    metric
}
