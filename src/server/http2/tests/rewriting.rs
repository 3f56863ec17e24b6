use fastrand::Rng;

use crate::server::fuzzing;
use crate::server::http2::authority::rewrite_huffman;
use crate::server::http2::frame::*;
use crate::server::http2::header_block::MAX_BLOCK;
use crate::server::http2::scanner::{Scanned, Scanner};

/// Scans `bytes` in pieces of random size. What is still held at the end follows what was passed.
fn read_through(mut bytes: &[u8], rng: &mut Rng) -> Vec<u8> {
    let most = rng.choice([1, 7, 100, 4096]).unwrap();
    let (mut scanner, mut output) = (Scanner::new(), Scanned::default());
    while !bytes.is_empty() {
        scanner.scan(
            bytes
                .split_off(..rng.usize(1..=most).min(bytes.len()))
                .unwrap(),
            false,
            &mut output,
        );
        assert!(scanner.held.len() <= MAX_BLOCK + FRAME_HEADER_LEN);
    }
    [output.passed, scanner.held].concat()
}

fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
    [
        &(payload.len() as u32).to_be_bytes()[1..],
        &[kind, flags, 0, 0, 0, 1],
        payload,
    ]
    .concat()
}

fn put_integer(block: &mut Vec<u8>, pattern: u8, bits: u8, value: usize) {
    let full = (1 << bits) - 1;
    block.push(pattern | value.min(full) as u8);
    if let Some(rest) = value.checked_sub(full) {
        prost::encoding::encode_varint(rest as u64, block);
    }
}

fn huffman(text: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    httlib_huffman::encode(text.as_bytes(), &mut bytes).unwrap();
    bytes
}

/// The expected replacement for `text`. It has the same length, and if it is Huffman-coded it starts with
/// just enough tildes for its code to have the same length too.
fn replacement(text: &str, coded: bool) -> String {
    let mut candidates =
        (0..=text.len()).map(|tildes| "~".repeat(tildes) + &"a".repeat(text.len() - tildes));
    let bytes = huffman(text).len();
    candidates
        .find(|candidate| {
            !coded || (5 * text.len()).div_ceil(8) + candidate.matches('~').count() == bytes
        })
        .unwrap()
}

/// With `replaced`, it writes what the scanner should make of the text.
fn put_string(block: &mut Vec<u8>, text: &str, replaced: bool, rng: &mut Rng) {
    let coded = rng.bool();
    let text = if replaced {
        replacement(text, coded)
    } else {
        text.to_owned()
    };
    let bytes = if coded {
        huffman(&text)
    } else {
        text.into_bytes()
    };
    put_integer(block, u8::from(coded) << 7, 7, bytes.len());
    block.extend(bytes);
}

fn put_field(
    block: &mut Vec<u8>,
    (index, name): (usize, &str),
    value: &str,
    replaced: bool,
    rng: &mut Rng,
) {
    let (pattern, bits) = rng.choice([(0x40, 6), (0x10, 4), (0, 4)]).unwrap();
    let spelt = rng.bool();
    put_integer(block, pattern, bits, if spelt { 0 } else { index });
    if spelt {
        put_string(block, name, false, rng);
    }
    put_string(block, value, replaced, rng);
}

fn header_block(replaced: bool, rng: &mut Rng) -> Vec<u8> {
    let mut block = Vec::new();
    let others = |block: &mut Vec<u8>, rng: &mut Rng| {
        for _ in 0..rng.u8(..4) {
            match rng.u8(..3) {
                0 => put_integer(block, 0x80, 7, rng.usize(1..300)),
                1 => put_integer(block, 0x20, 5, rng.usize(..5000)),
                _ => put_field(
                    block,
                    (rng.usize(2..90), "x-other"),
                    &"a|".repeat(rng.usize(..90)),
                    false,
                    rng,
                ),
            }
        }
    };
    others(&mut block, rng);
    let host: String = (0..rng.usize(..200)).map(|_| rng.alphanumeric()).collect();
    let (start, is_invalid) = rng
        .choice([
            ("outbound|8081||", true),
            ("default/ratelimit", true),
            ("default:ratelimit:8081", true),
            ("rate limit", true),
            ("tmp%2Frls.sock", true),
            ("/run/{rls}#", true),
            ("headgate.example.", false),
        ])
        .unwrap();
    put_field(
        &mut block,
        (1, ":authority"),
        &format!("{start}{host}"),
        replaced && is_invalid,
        rng,
    );
    others(&mut block, rng);
    block
}

/// A client's bytes, framed in a random legal way. Padding and other frames hold `|`, to catch a rewrite in
/// the wrong place. With `replaced`, the bytes are those that h2 should get.
fn connection(seed: u64, replaced: bool) -> Vec<u8> {
    let rng = &mut Rng::with_seed(seed);
    let mut bytes = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
    for _ in 0..rng.u8(1..4) {
        let block = header_block(replaced, rng);
        let (mut rest, frames) = (&block[..], rng.u8(1..5));
        for n in 1..=frames {
            let (length, end) = if n == frames {
                (rest.len(), END_HEADERS)
            } else {
                (rng.usize(..=rest.len()), 0)
            };
            let fragment = rest.split_off(..length).unwrap();
            if n > 1 {
                bytes.extend(frame(CONTINUATION, end, fragment));
                continue;
            }
            let (flags, padding) = (rng.u8(..) & (PADDED | PRIORITY), rng.u8(..));
            let (before, after) = if flags & PADDED != 0 {
                (vec![padding], padding)
            } else {
                (vec![], 0)
            };
            let priority = vec![b'|'; if flags & PRIORITY != 0 { 5 } else { 0 }];
            let payload = [&before, &priority, fragment, &vec![b'|'; after.into()]].concat();
            bytes.extend(frame(HEADERS, flags | end, &payload));
        }
        let lookalike = frame(HEADERS, END_HEADERS, b"\x41\x01|").repeat(rng.usize(..9));
        bytes.extend(frame(
            rng.choice([0, 4, 6, 0xfa]).unwrap(),
            rng.u8(..),
            &lookalike,
        ));
    }
    bytes
}

#[test]
fn fuzz_only_an_invalid_authority_changes() {
    for seed in fuzzing::seeds(3000) {
        let rewritten = read_through(&connection(seed, false), &mut Rng::with_seed(seed));
        assert!(rewritten == connection(seed, true), "seed {seed}");
    }
}

#[test]
fn fuzz_damaged_input_keeps_its_length_however_it_is_split() {
    for seed in fuzzing::seeds(6000) {
        let (mut bytes, rng) = (connection(seed, false), &mut Rng::with_seed(!seed));
        fuzzing::damage(&mut bytes, rng);
        let rewritten = read_through(&bytes, rng);
        assert_eq!(rewritten.len(), bytes.len(), "seed {seed}");
        assert!(rewritten == read_through(&bytes, rng), "seed {seed}");
    }
}

#[test]
fn fuzz_any_huffman_input_is_safe() {
    for seed in fuzzing::seeds(50_000) {
        let rng = &mut Rng::with_seed(seed);
        let before: Vec<u8> = (0..rng.u8(..12))
            .map(|_| if rng.bool() { 0xff } else { rng.u8(..) })
            .collect();
        let mut after = before.clone();
        assert_eq!(
            rewrite_huffman(&mut after).is_some(),
            after != before,
            "{before:x?}"
        );
    }
}

#[test]
fn endless_header_blocks_are_not_held() {
    let start = [&[0; PREFACE_LEN][..], &frame(HEADERS, 0, b"\x41\x01|")].concat();
    for rest in [
        frame(CONTINUATION, 0, &[]).repeat(20_000),
        frame(CONTINUATION, 0, &[0; 16_384]).repeat(12),
    ] {
        let bytes = [&start[..], &rest].concat();
        assert!(read_through(&bytes, &mut Rng::with_seed(1)) == bytes);
    }
}
