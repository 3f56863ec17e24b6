//! The names of counters' keys, and the Cluster slots that they fall in.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bytes::{BufMut, Bytes, BytesMut};

use super::connection::slot_of;
use crate::store::{Check, CounterKey};
use crate::time::{Micros, SECOND};

/// The version of the stored format, which is part of every key.
pub const VERSION: &str = "hg1:";

/// Characters of the hash in a key, which hold 96 bits. With more, a bucket outgrows the 64 bytes that
/// Valkey gives a small key.
const HASH_LENGTH: usize = 16;
/// The first characters of the hash are the key's hash tag.
const TAG_LENGTH: usize = 3;

/// Writes keys into a shared buffer, so that a batch needs few allocations.
pub struct KeyWriter<'a> {
    prefix: &'a str,
    buffer: BytesMut,
}

impl<'a> KeyWriter<'a> {
    /// `expected` is about how many keys will be written.
    pub fn new(prefix: &'a str, expected: usize) -> Self {
        let usual_length = prefix.len() + VERSION.len() + HASH_LENGTH + "{}".len();
        Self {
            prefix,
            buffer: BytesMut::with_capacity(expected * usual_length),
        }
    }

    /// The key of a check that was made at `now`, by the replica's clock.
    pub fn key(&mut self, check: &Check, now: Micros) -> Bytes {
        let Some(envoy_key) = &check.envoy_key else {
            return self.own_key(check.key);
        };
        let window_start = check.limit.window_start(now) / SECOND;
        self.join(&[envoy_key, window_start.to_string().as_bytes()])
    }

    pub fn own_key(&mut self, key: CounterKey) -> Bytes {
        let hash = base64_of(&key);
        self.join(&[
            VERSION.as_bytes(),
            b"{",
            &hash[..TAG_LENGTH],
            b"}",
            &hash[TAG_LENGTH..HASH_LENGTH],
        ])
    }

    /// The prefix, followed by these parts.
    pub fn join(&mut self, parts: &[&[u8]]) -> Bytes {
        self.buffer.put_slice(self.prefix.as_bytes());
        for part in parts {
            self.buffer.put_slice(part);
        }
        self.buffer.split().freeze()
    }
}

/// A hash tag as keys spell it.
pub fn tag_text(tag: u32) -> [u8; TAG_LENGTH] {
    let alphabet = base64::alphabet::STANDARD.as_str().as_bytes();
    [12, 6, 0].map(|shift| alphabet[(tag >> shift) as usize % alphabet.len()])
}

/// A key for data that belongs to a whole domain. All of a domain's keys are in one Cluster slot.
pub fn domain_key(prefix: &str, domain: &str, name: impl std::fmt::Display) -> Bytes {
    let tag = STANDARD_NO_PAD.encode(&blake3::hash(domain.as_bytes()).as_bytes()[..9]);
    format!("{prefix}{VERSION}{{{tag}}}{name}").into()
}

/// The Cluster slot of a check's key.
pub fn slot(prefix: &str, check: &Check, now: Micros) -> u16 {
    match check.envoy_key {
        None => slot_of_key(check.key),
        Some(_) => slot_of(&KeyWriter::new(prefix, 4).key(check, now)),
    }
}

pub fn slot_of_key(key: CounterKey) -> u16 {
    slot_of(&base64_of(&key)[..TAG_LENGTH])
}

/// This alphabet has no `_`, which all of the reference's keys have, so the two kinds cannot collide.
fn base64_of(key: &CounterKey) -> [u8; 20] {
    let mut text = [0; 20];
    let written = STANDARD_NO_PAD.encode_slice(key.bytes(), &mut text);
    debug_assert_eq!(written, Ok(text.len()));
    text
}
