//! Headgate behind real proxies.

mod envoy;
mod istio;
mod nginx;
mod reports;
mod sharing;
