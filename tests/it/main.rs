//! Black-box tests: the real binary, driven through its ports, beside real stores and proxies.
//!
//! They share one test binary so that it links once. `scripts/test` installs the programs they run.

mod connections;
mod drain;
mod helm;
mod istio;
mod logs;
mod metrics;
mod statsd;
mod check;
mod explain;
mod support;
mod tls;
mod traces;
mod xds;
mod api;
mod bad_input;
mod conformance;
mod console;
mod envoy;
mod exactness;
mod gate;
mod http_errors;
mod library;
mod nginx;
mod reload;
mod waiting;
mod store;
mod settings;
mod rule_tests;
mod replay;
mod remote;
