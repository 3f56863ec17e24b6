//! A conditional write of one value beside the counters. Reservations are kept with it.

use bytes::Bytes;

use super::{CounterKey, Readings, Retention};
use crate::time::Micros;

/// Replaces the value under `key` if it is still `expected`. An empty text stands for no value.
#[derive(Clone, Debug)]
pub struct Swap {
    pub key: CounterKey,
    pub expected: Bytes,
    pub new: Bytes,
    /// When the new value may be dropped.
    pub expires: Micros,
    pub retention: Retention,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Swapped {
    /// The value was replaced, and the checks that came with it were applied.
    Done(Readings),
    /// The store holds this value instead, so nothing was changed.
    Conflict(Bytes),
}

impl Swap {
    /// A swap that changes nothing. If there is a value, it comes back as the conflict.
    pub fn read(key: CounterKey) -> Self {
        Self {
            key,
            expected: Bytes::new(),
            new: Bytes::new(),
            expires: 0,
            retention: Retention::Ordinary,
        }
    }
}
