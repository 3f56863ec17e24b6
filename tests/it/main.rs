//! Black-box tests: the real binary, driven through its ports, beside real stores and proxies.
//!
//! They share one test binary so that it links once. `scripts/test` installs the programs they run.

mod access;
mod calls;
mod commands;
mod console;
mod helm;
mod manual;
mod operating;
mod proxies;
mod quotas;
mod reference;
mod reservations;
mod store;
mod support;
mod telemetry;
