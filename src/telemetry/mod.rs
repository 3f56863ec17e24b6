//! Metrics, traces and logs.

pub mod logs;
mod metrics;
mod series;
pub mod statsd;
mod throttle;
pub mod traces;

pub use self::metrics::{Method, Metrics, MetricsSettings};
pub use self::series::{Naming, Series, Stat};
pub use self::throttle::Throttle;
