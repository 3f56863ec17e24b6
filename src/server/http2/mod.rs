//! Filters a gRPC connection's bytes before `h2` reads them.
//!
//! [`Admission`] reads a turn's bytes, and the `scanner` goes through their frames once. It mends `:authority`,
//! and sheds calls that are already too late.

mod admission;
mod authority;
mod frame;
mod header_block;
mod hpack;

mod scanner;
mod shedding;

pub use self::admission::{Admission, Turns};

#[cfg(test)]
mod tests;
