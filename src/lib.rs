//! Headgate decides whether a call may go ahead. This crate is its server, and the same limiter as a library.
//!
//! ```
//! use headgate::{Limiter, Request, Rules};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), headgate::Error> {
//! let rules = Rules::parse(
//!     "domain: mail
//! descriptors:
//!   - key: user
//!     rate_limit: {algorithm: sliding_log, requests_per_unit: 1, unit: hour}",
//! )?;
//! let limiter = Limiter::in_memory(rules);
//! let request = Request::new("mail").descriptor([("user", "42")]);
//!
//! assert!(limiter.check(&request).await?.allowed);
//! let second = limiter.check(&request).await?;
//! assert!(!second.allowed && second.retry_after.is_some());
//! # Ok(())
//! # }
//! ```
//!
//! [`Limiter::connect`] counts in Valkey or Redis instead, sharing counters with every Headgate that uses it.

// The server uses more of the shared modules than the library does.
#![cfg_attr(not(feature = "server"), allow(dead_code, unused_imports))]

mod algorithm;
mod bounds;
#[cfg(feature = "server")]
mod cli;
mod clients;
mod clock;
mod embed;
mod events;
#[cfg(feature = "server")]
mod gate;
mod ledger;
mod limiter;
mod memory_limit;
mod policy;
mod ranking;
mod rules;
mod secret;
#[cfg(feature = "server")]
mod server;
mod source;
mod store;
mod tasks;
mod telemetry;
mod time;
mod tls;
#[cfg(feature = "server")]
mod wire;
mod workers;

/// The binary's entry point. It is not part of the library's API.
#[cfg(feature = "server")]
#[doc(hidden)]
pub use self::cli::main;
pub use self::embed::{
    Client, ClientChange, Decision, Error, LedgerQuery, LedgerRow, Limit, Limiter, Page,
    RateLimitLayer, RateLimited, Request, Reservation, Rules,
};
pub use self::limiter::SizeSource;
pub use self::policy::FailurePolicy;
