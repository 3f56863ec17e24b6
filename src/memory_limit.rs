//! Divides the one setting for memory among everything that callers can make Headgate hold.

use std::num::NonZeroUsize;

const MEBIBYTE: usize = 1 << 20;
/// What is set aside for each counter. A counter takes up to twice its own size while others are dropped.
pub const BYTES_PER_COUNTER: usize = 112;
/// What an open connection takes, with its buffers.
const BYTES_PER_CONNECTION: usize = 24 << 10;

/// The memory that the process should stay within, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MemoryLimit(usize);

impl MemoryLimit {
    pub const DEFAULT: Self = Self(512 * MEBIBYTE);
    /// The program itself and its rules need about half of this.
    pub const MIN: Self = Self(64 * MEBIBYTE);

    pub fn at_least_min(bytes: usize) -> Self {
        Self(bytes).max(Self::MIN)
    }

    pub fn bytes(self) -> usize {
        self.0
    }

    /// Two million at the default, which take a little under half of it.
    pub fn counters(self) -> NonZeroUsize {
        let counters = self.0 / MEBIBYTE * 2_000_000 / (Self::DEFAULT.0 / MEBIBYTE);
        NonZeroUsize::new(counters).unwrap_or(NonZeroUsize::MIN)
    }

    /// The bytes of sliding logs' entries, beyond which long logs keep coarser times.
    pub fn log_bytes(self) -> usize {
        self.0 / 16
    }

    pub fn connections(self) -> usize {
        self.0 / 16 * 3 / BYTES_PER_CONNECTION
    }

    /// The bytes that gRPC connections may keep in buffers that have grown beyond their first size.
    pub fn grown_buffer_bytes(self) -> usize {
        self.0 / 16
    }

    /// The bytes that small calls may hold, from their first byte to the last of their answers.
    pub fn small_call_bytes(self) -> usize {
        self.0 / 32 * 3
    }

    /// The same for large calls. The two are kept apart so that large calls cannot crowd out small ones.
    pub fn large_call_bytes(self) -> usize {
        self.0 / 32 * 3
    }

    /// The bytes of usage that may wait for the store.
    pub fn pending_usage_bytes(self) -> usize {
        self.0 / 8
    }

    /// The bytes of written usage that are kept in case the store loses it.
    pub fn kept_batch_bytes(self) -> usize {
        self.0 / 16
    }

    /// The part of those bytes that calls may hold while they wait for a limit.
    pub fn waiting_bytes(self) -> usize {
        self.0 / 16
    }
}

impl Default for MemoryLimit {
    fn default() -> Self {
        Self::DEFAULT
    }
}
