//! Headgate in the place of envoyproxy/ratelimit.

mod conformance;
mod differential;
mod drop_in;
