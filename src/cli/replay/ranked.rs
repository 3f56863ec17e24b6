//! A client in one of the lists of a report.

use std::fmt;

use serde::Serialize;

use crate::ranking::Count;

/// Each rule ranks this many refused clients, which bounds the memory of a replay.
pub const MAX_RANKED_CLIENTS: usize = 8191;

#[derive(Serialize)]
pub struct Client {
    pub descriptor: String,
    pub calls: u64,
    /// When this is false, `calls` is a lower bound.
    pub exact: bool,
}

impl Client {
    pub fn new(descriptor: &str, count: &Count<()>) -> Self {
        Self {
            descriptor: descriptor.to_owned(),
            calls: count.seen,
            exact: count.error == 0,
        }
    }
}

impl fmt::Display for Client {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.exact { ' ' } else { '+' };
        write!(out, "{:>10}{mark} {}", self.calls, self.descriptor)
    }
}
