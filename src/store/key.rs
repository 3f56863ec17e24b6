//! Counters' names. Users have counters stored under them, so they must not change.
//!
//! A name is 120 bits of BLAKE3 over length-prefixed parts: whatever bytes a client sends, it
//! cannot spell another client's counter, a long value costs nothing, and no value is stored.
//! A key in Valkey holds the first 96 of them.

use smallvec::SmallVec;

use crate::algorithm::{Algorithm, Limit};

const BYTES: usize = 15;
/// The leading bits, which depend on the descriptor alone. They are the Cluster hash tag, so one
/// script can reach all the limits of a descriptor.
pub const TAG_BITS: u32 = 18;

/// The number of values that [`CounterKey::bucket`] takes.
pub const KEY_BUCKETS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CounterKey([u8; BYTES]);

impl CounterKey {
    pub fn new(subject: Subject, meter: MeterId) -> Self {
        let mut key = [0; BYTES];
        key.copy_from_slice(&(subject.0 ^ (meter.0 >> TAG_BITS)).to_be_bytes()[..BYTES]);
        Self(key)
    }

    /// An index for tables of fixed size that keep a note for many counters together.
    pub fn bucket(&self) -> usize {
        let [.., high, low] = self.0;
        u16::from_be_bytes([high, low]).into()
    }

    /// The bits that become the key's hash tag.
    pub fn tag(&self) -> u32 {
        let [first, second, third, fourth, ..] = self.0;
        u32::from_be_bytes([first, second, third, fourth]) >> (u32::BITS - TAG_BITS)
    }

    pub fn bytes(&self) -> &[u8; BYTES] {
        &self.0
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }
}

/// Who is counted: a domain and a descriptor's entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subject(u128);

/// What stands for an entry's value in a [`Subject`].
#[derive(Clone)]
pub enum CountedValue<'a> {
    Own(&'a [u8]),
    /// The pattern of a rule whose values share a counter.
    Shared(&'a [u8]),
    /// The network of a rule whose addresses share a counter.
    Network(ipnet::IpNet),
    /// A client's own value in another spelling, such as its network for its address.
    Rewritten(Vec<u8>),
}

impl Subject {
    pub fn new<'a>(
        domain: &[u8],
        entries: impl Iterator<Item = (&'a [u8], CountedValue<'a>)>,
    ) -> Self {
        let mut text = SmallVec::<[u8; 256]>::new();
        let mut push = |kind: u8, part: &[u8]| {
            text.push(kind);
            text.extend_from_slice(&(part.len() as u32).to_be_bytes());
            text.extend_from_slice(part);
        };
        push(b'd', domain);
        for (key, value) in entries {
            push(b'k', key);
            match value {
                CountedValue::Own(value) => push(b'v', value),
                CountedValue::Rewritten(value) => push(b'v', &value),
                CountedValue::Shared(pattern) => push(b's', pattern),
                CountedValue::Network(network) => push(b'n', network.to_string().as_bytes()),
            }
        }
        Self(digest(&text))
    }

    pub fn of_pool(domain: &[u8], name: &str) -> Self {
        Self::new(
            domain,
            [(&b"pool"[..], CountedValue::Shared(name.as_bytes()))].into_iter(),
        )
    }

    pub fn bits(self) -> u128 {
        self.0
    }

    pub fn from_bits(bits: u128) -> Self {
        Self(bits)
    }
}

/// How they are counted: algorithm, window and zone, but not the limit's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MeterId(u128);

impl MeterId {
    pub fn of(limit: &Limit) -> Self {
        let mut text = SmallVec::<[u8; 64]>::from_slice(&[b'm', limit.algorithm as u8]);
        // Open reservations outlast a change of their timeout.
        if limit.algorithm != Algorithm::InFlight {
            text.extend_from_slice(&limit.window.to_be_bytes());
        }
        text.extend(
            limit
                .calendar()
                .iter()
                .flat_map(|calendar| calendar.zone_name().bytes()),
        );
        Self(digest(&text))
    }

    /// Names the place where one of a subject's reservations is kept.
    pub fn of_reservation(id: [u8; 12]) -> Self {
        Self(digest(&[&b"v1"[..], &id].concat()))
    }

    /// Names one member's use of a pool. Its subject is the pool's, so that one script can reach both.
    pub fn of_member(self, member: Subject) -> Self {
        Self(digest(
            &[&b"p"[..], &self.0.to_be_bytes(), &member.0.to_be_bytes()].concat(),
        ))
    }

    /// Names a further counter that belongs with this one.
    pub fn companion(self, companion: Companion) -> Self {
        let mut text = [b'c'; 18];
        text[1] = companion as u8;
        text[2..].copy_from_slice(&self.0.to_be_bytes());
        Self(digest(&text))
    }
}

/// The numbers are part of counters' names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Companion {
    DryRun = 1,
    /// Holds one hit for as long as a lockout lasts.
    Lock = 2,
    /// Counts the hits that are certainly spent, which alone can start a lockout.
    SpentHits = 3,
    /// Holds one hit from the start of a lockout until the allowance that was spent returns.
    LockedOnce = 4,
    /// Is in use while a gateway may report usage for a client that it has asked about.
    ReportsDue = 5,
    /// The slots of calls in flight.
    Slots = 6,
    /// Holds one hit for the rest of a window whose count has been carried over, or reset.
    Carried = 7,
    /// The bucket of a pool.
    Pool = 8,
}

fn digest(text: &[u8]) -> u128 {
    let mut first = [0; 16];
    first.copy_from_slice(&blake3::hash(text).as_bytes()[..16]);
    u128::from_be_bytes(first)
}
