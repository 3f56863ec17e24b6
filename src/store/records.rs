//! What a store does for clients' records. It does not look into a record.

use bytes::Bytes;

use super::Answer;

/// Records are spread over this many buckets, so that one can be read without holding the store for long.
pub const BUCKETS: usize = 1024;

pub type RecordId = [u8; 16];
pub type Bucket = Vec<(RecordId, Bytes)>;

/// The buckets are in the order of their IDs.
pub fn bucket_of(id: &RecordId) -> usize {
    usize::from(u16::from_be_bytes([id[0], id[1]])) * BUCKETS / (1 << u16::BITS)
}

/// A place in a domain's log of writes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogPosition {
    /// It is empty until the first write, and changes when the store loses everything.
    pub epoch: Bytes,
    pub write: u64,
    /// The random token of that write. A failover can put another write in its place.
    pub token: Bytes,
}

#[derive(Default)]
pub struct Changes {
    pub position: LogPosition,
    /// The IDs that changed up to `position`, or `None` if the log does not lead there.
    pub ids: Option<Vec<RecordId>>,
    pub has_more: bool,
}

/// Replaces a record if it is still `old`. An empty text stands for no record.
#[derive(Clone)]
pub struct RecordWrite {
    pub id: RecordId,
    pub old: Bytes,
    pub new: Bytes,
}

/// Where the log was before a write, and where it is after it.
#[derive(Default)]
pub struct Written {
    pub before: LogPosition,
    pub after: LogPosition,
}

pub trait Records: Send + Sync {
    fn changes<'a>(&'a self, domain: &'a str, since: &'a LogPosition) -> Answer<'a, Changes>;

    /// Each ID's record, or an empty text.
    fn read<'a>(&'a self, domain: &'a str, ids: &'a [RecordId]) -> Answer<'a, Vec<Bytes>>;

    /// The records of the first few of these buckets, and of at least one.
    fn scan<'a>(&'a self, domain: &'a str, buckets: &'a [usize]) -> Answer<'a, Vec<Bucket>>;

    /// How many records each of these buckets has.
    fn lengths<'a>(&'a self, domain: &'a str, buckets: &'a [usize]) -> Answer<'a, Vec<usize>>;

    /// Makes all the writes, or none if one of the records has changed meanwhile.
    fn write<'a>(
        &'a self,
        domain: &'a str,
        writes: &'a [RecordWrite],
    ) -> Answer<'a, Option<Written>>;
}
