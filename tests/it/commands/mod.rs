//! The commands that work on rules and logs, and those that ask a server.

pub mod check;
mod check_envoy;
mod choosing;
mod explain;
mod manifests;
mod remote;
mod replay;
mod rule_tests;
