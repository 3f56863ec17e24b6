//! Reads and writes gRPC's framing of one message, and parses its timeout header.

use std::io::Read;
use std::time::Duration;

use bytes::BufMut;
use flate2::bufread::GzDecoder;
use prost::Message;

use crate::bounds::{MAX_CHANGES, MAX_DESCRIPTORS, MAX_ENTRIES, MAX_ITEMS, MAX_RECORD_ITEMS};
use crate::server::protobuf::embedded_messages;

/// A message starts with a flag for compression and its length.
pub const PREFIX: usize = 5;

/// A list in a request that is longer than the limits on input allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TooMany {
    Descriptors,
    Entries,
    Clients,
    /// The sizes, grants or fields to clear of one client, or of all together.
    RecordItems,
}

/// The length of the message that `body` starts with, including its prefix.
pub fn framed_length(body: &[u8]) -> Option<usize> {
    let length = u32::from_be_bytes(*body.get(1..)?.first_chunk()?);
    Some(PREFIX + length as usize)
}

pub fn frame(message: &impl Message) -> Vec<u8> {
    let length = message.encoded_len();
    let mut framed = Vec::with_capacity(PREFIX + length);
    framed.put_u8(0);
    framed.put_u32(length as u32);
    message.encode_raw(&mut framed);
    framed
}

/// The unpacked length, which gzip states in its last four bytes. Only [`gunzip`] checks that it is true.
pub fn gunzipped_length(message: &[u8]) -> usize {
    message
        .last_chunk()
        .map_or(0, |length| u32::from_le_bytes(*length) as usize)
}

/// Unpacks no more than the message states, and fails if it holds more.
pub fn gunzip(message: &[u8]) -> Option<Vec<u8>> {
    let length = gunzipped_length(message);
    let mut unpacked = Vec::new();
    GzDecoder::new(message)
        .take(length as u64 + 1)
        .read_to_end(&mut unpacked)
        .ok()?;
    (unpacked.len() == length).then_some(unpacked)
}

/// Counts a request's descriptors and entries before it is decoded, since two bytes on the wire can
/// decode to a hundred. In every request that has them, descriptors are field 2 and their entries are field 1.
pub fn count_objects(message: &[u8]) -> Result<usize, TooMany> {
    let mut objects = 0;
    for (index, descriptor) in embedded_messages(message, 2).enumerate() {
        if index == MAX_DESCRIPTORS {
            return Err(TooMany::Descriptors);
        }
        let entries = embedded_messages(descriptor, 1)
            .take(MAX_ENTRIES + 1)
            .count();
        if entries > MAX_ENTRIES {
            return Err(TooMany::Entries);
        }
        objects += 1 + entries;
    }
    Ok(objects)
}

/// As [`count_objects`], for a request whose `field` is a list of entries.
pub fn count_entries(message: &[u8], field: u32) -> Result<usize, TooMany> {
    at_most(MAX_ENTRIES, embedded_messages(message, field)).ok_or(TooMany::Entries)
}

/// As [`count_objects`], for a step of a restore.
pub fn count_lines(message: &[u8]) -> Result<usize, TooMany> {
    at_most(MAX_DESCRIPTORS, embedded_messages(message, 1)).ok_or(TooMany::Descriptors)
}

/// As [`count_objects`], for a request to set clients.
pub fn count_clients(message: &[u8]) -> Result<usize, TooMany> {
    const SIZES: u32 = 5;
    const CLEAR: u32 = 10;
    const GRANTS: u32 = 12;
    // A size is the value of an entry of a map, and has a list of its own.
    const VALUE: u32 = 2;
    const THEN: u32 = 5;
    let mut items = at_most(MAX_CHANGES, embedded_messages(message, 2)).ok_or(TooMany::Clients)?;
    for client in embedded_messages(message, 2) {
        let sizes = embedded_messages(client, SIZES);
        let later_sizes = embedded_messages(client, SIZES)
            .flat_map(|entry| embedded_messages(entry, VALUE))
            .flat_map(|size| embedded_messages(size, THEN));
        for count in [
            at_most(MAX_RECORD_ITEMS, sizes.chain(later_sizes)),
            at_most(MAX_RECORD_ITEMS, embedded_messages(client, GRANTS)),
            at_most(MAX_ENTRIES, embedded_messages(client, CLEAR)),
        ] {
            items += count.ok_or(TooMany::RecordItems)?;
        }
    }
    if items > MAX_ITEMS {
        return Err(TooMany::RecordItems);
    }
    Ok(items)
}

/// The length of a list, unless it is longer than `most`.
fn at_most(most: usize, list: impl Iterator) -> Option<usize> {
    Some(list.take(most + 1).count()).filter(|&count| count <= most)
}

/// Reads the value of `grpc-timeout`, such as `20m` for 20 ms.
pub fn parse_timeout(text: &[u8]) -> Option<Duration> {
    let (unit, digits) = text.split_last()?;
    let count: u32 = str::from_utf8(digits).ok()?.parse().ok()?;
    let unit = match unit {
        b'H' => Duration::from_secs(3600),
        b'M' => Duration::from_secs(60),
        b'S' => Duration::from_secs(1),
        b'm' => Duration::from_millis(1),
        b'u' => Duration::from_micros(1),
        b'n' => Duration::from_nanos(1),
        _ => return None,
    };
    Some(unit * count)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use fastrand::Rng;
    use flate2::Compression;
    use flate2::write::GzEncoder;
    use prost::encoding::{encode_key, encode_varint};

    use prost::encoding::WireType;

    use super::*;
    use crate::server::fuzzing;
    use crate::wire::envoy::service::ratelimit::v3::RateLimitRequest;
    use crate::wire::headgate::v1::CheckRequest;

    fn put_field(number: u32, value: &[u8], message: &mut Vec<u8>) {
        encode_key(number, WireType::LengthDelimited, message);
        encode_varint(value.len() as u64, message);
        message.extend(value);
    }

    /// Sometimes adds a field that no request has. A group holds what looks like a descriptor.
    fn put_unknown_field(message: &mut Vec<u8>, random: &mut Rng) {
        match random.u8(..8) {
            0 => put_field(99, b"\x12\x00", message),
            1 => {
                encode_key(99, WireType::StartGroup, message);
                put_field(2, b"", message);
                encode_key(99, WireType::EndGroup, message);
            }
            _ => {}
        }
    }

    fn request(random: &mut Rng) -> Vec<u8> {
        let mut message = Vec::new();
        put_field(1, b"shop", &mut message);
        for _ in 0..random.u8(..5) {
            let mut descriptor = Vec::new();
            let is_near_limit = random.u8(..16) == 0;
            let entries = if is_near_limit {
                MAX_ENTRIES + random.usize(..2)
            } else {
                random.usize(..4)
            };
            for _ in 0..entries {
                put_field(1, b"\x0a\x04user\x12\x0242", &mut descriptor);
                put_unknown_field(&mut descriptor, random);
            }
            put_field(2, &descriptor, &mut message);
            put_unknown_field(&mut message, random);
        }
        message
    }

    /// What [`count_objects`] should say of descriptors with these numbers of entries.
    fn expected_count(entries: Vec<usize>) -> Result<usize, TooMany> {
        if entries.iter().any(|&count| count > MAX_ENTRIES) {
            return Err(TooMany::Entries);
        }
        Ok(entries.len() + entries.iter().sum::<usize>())
    }

    #[test]
    fn fuzz_a_request_never_decodes_to_more_than_was_counted() {
        let mut decoded = 0;
        for seed in fuzzing::seeds(10_000) {
            let random = &mut Rng::with_seed(seed);
            let mut message = request(random);
            if random.u8(..4) > 0 {
                fuzzing::damage(&mut message, random);
            }
            let counted = count_objects(&message);
            if let Ok(request) = RateLimitRequest::decode(&message[..]) {
                let entries = request
                    .descriptors
                    .iter()
                    .map(|descriptor| descriptor.entries.len());
                assert_eq!(counted, expected_count(entries.collect()), "seed {seed}");
                let framed = frame(&request);
                assert_eq!(framed_length(&framed), Some(framed.len()), "seed {seed}");
                decoded += 1;
            }
            if let Ok(request) = CheckRequest::decode(&message[..]) {
                let entries = request
                    .descriptors
                    .iter()
                    .map(|descriptor| descriptor.entries.len());
                assert_eq!(counted, expected_count(entries.collect()), "seed {seed}");
            }
        }
        assert!(decoded > 0);
    }

    #[test]
    fn fuzz_damaged_gzip_is_refused_or_unpacks_to_what_was_sent() {
        for seed in fuzzing::seeds(300) {
            let random = &mut Rng::with_seed(seed);
            let message = request(random);
            let mut encoder = GzEncoder::new(Vec::new(), Compression::new(random.u32(..10)));
            encoder.write_all(&message).unwrap();
            let packed = encoder.finish().unwrap();
            assert_eq!(gunzip(&packed).as_ref(), Some(&message), "seed {seed}");
            for _ in 0..10 {
                let mut damaged = packed.clone();
                fuzzing::damage(&mut damaged, random);
                if let Some(unpacked) = gunzip(&damaged) {
                    assert_eq!(unpacked, message, "seed {seed}");
                }
            }
        }
    }

    #[test]
    fn fuzz_any_timeout_that_is_read_can_be_added_to_the_clock() {
        let now = std::time::Instant::now();
        for seed in fuzzing::seeds(10_000) {
            let random = &mut Rng::with_seed(seed);
            let unit = random.choice(['H', 'M', 'S', 'm', 'u', 'n']).unwrap();
            let mut text = format!("{}{unit}", random.u64(..) >> random.u8(..64)).into_bytes();
            if random.bool() {
                fuzzing::damage(&mut text, random);
            }
            if let Some(timeout) = parse_timeout(&text) {
                assert!(now.checked_add(timeout).is_some(), "seed {seed}");
            }
        }
    }
}
