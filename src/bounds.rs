//! The limits on a call's size, which both the decoders and the limiter enforce.

pub const MAX_DESCRIPTORS: usize = 1024;
/// The most entries in one descriptor.
pub const MAX_ENTRIES: usize = 64;
/// The most limits that one call may meet. It bounds the work that a call gives the store.
pub const MAX_LIMITS: usize = 4096;
/// The most clients that one request may set.
pub const MAX_CHANGES: usize = 1000;
/// The most sizes, or the most grants, that a request may give one client. More would not fit its record.
pub const MAX_RECORD_ITEMS: usize = 1024;
/// The most items in all the lists of one request together.
pub const MAX_ITEMS: usize = MAX_DESCRIPTORS * (1 + MAX_ENTRIES);
