//! Logs, metrics and traces.

mod logs;
mod metrics;
mod statsd;
mod traces;
