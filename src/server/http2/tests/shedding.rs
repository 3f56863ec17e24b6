use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use futures_util::FutureExt;
use tokio::io::AsyncWriteExt;

use crate::server::fuzzing;
use crate::server::http2::frame::*;
use crate::server::http2::scanner::{Scanned, Scanner};
use crate::server::http2::shedding::MAX_RUNS;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const SETTINGS: u8 = 0x4;
const END_STREAM: u8 = 0x1;

/// These headers leave the dynamic table unchanged, as Envoy's do after its first few calls.
const SETTLED: &[u8] = b"\x83\x86\x04\x02/x\xbe";
const ADDS_TO_TABLE: &[u8] = b"\x83\x86\x41\x01h";

/// A message with one descriptor.
const DECISION: &[u8] = b"\0\0\0\0\x02\x12\0";

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    FrameHeader {
        length: payload.len(),
        kind,
        flags,
        stream,
    }
    .write(&mut bytes);
    [&bytes, payload].concat()
}

fn call(stream: u32, block: &[u8]) -> Vec<u8> {
    [
        frame(HEADERS, END_HEADERS, stream, block),
        frame(DATA, END_STREAM, stream, DECISION),
    ]
    .concat()
}

fn past_preface() -> Scanner {
    let mut scanner = Scanner::new();
    scanner.scan(PREFACE, false, &mut Scanned::default());
    scanner
}

impl Scanner {
    /// Returns how many calls it shed.
    fn filter(&mut self, input: &[u8], is_late: bool, output: &mut Scanned) -> u64 {
        self.scan(input, is_late, output);
        std::mem::take(&mut output.shed_calls)
    }
}

#[test]
fn a_late_call_is_reset_and_its_bytes_are_returned_to_the_window() {
    let (mut scanner, mut output) = (past_preface(), Scanned::default());
    assert_eq!(
        scanner.filter(
            &[call(1, ADDS_TO_TABLE), call(3, SETTLED)].concat(),
            true,
            &mut output
        ),
        1
    );
    let cancel = frame(RST_STREAM, 0, 3, &8_u32.to_be_bytes());
    assert_eq!(
        scanner.filter(&[cancel, call(5, SETTLED)].concat(), false, &mut output),
        0
    );
    assert_eq!(
        output.passed,
        [call(1, ADDS_TO_TABLE), call(5, SETTLED)].concat()
    );
    let replies = [
        frame(RST_STREAM, 0, 3, &[0, 0, 0, 0xb]),
        frame(WINDOW_UPDATE, 0, 0, &[0, 0, 0, 7]),
    ];
    assert_eq!(output.replies, replies.concat());
}

#[test]
fn a_settle_and_a_report_are_never_shed() {
    let settle_by_text = b"\x0a\x04text\x10\x07";
    let settle_of_envoy = b"\x12\x16\x0a\x14\x0a\x0fheadgate_settle\x12\x011";
    let (own_cost, cost_of_call) = (b"\x12\x04\x1a\x02\x08\x07", b"\x12\0\x18\x07");
    let ask_at_no_cost = b"\x12\x02\x1a\0";
    for (message, shed) in [
        (&settle_by_text[..], 0),
        (settle_of_envoy, 0),
        (own_cost, 0),
        (cost_of_call, 0),
        (ask_at_no_cost, 1),
    ] {
        let body = [&[0, 0, 0, 0, message.len() as u8], message].concat();
        let call = [
            frame(HEADERS, END_HEADERS, 1, SETTLED),
            frame(DATA, END_STREAM, 1, &body),
        ]
        .concat();
        assert_eq!(
            past_preface().filter(&call, true, &mut Scanned::default()),
            shed,
            "{message:?}"
        );
    }
}

#[test]
fn every_call_passes_whole_or_is_shed_whole_however_the_bytes_arrive() {
    let mut random = fastrand::Rng::with_seed(1);
    let streams: Vec<u32> = (0..400).map(|number| 2 * number + 1).collect();
    // Some clients send the headers of several calls before any of their bodies.
    let headers = |stream| frame(HEADERS, END_HEADERS, stream, SETTLED);
    let body = |stream| frame(DATA, END_STREAM, stream, DECISION);
    let bytes_of = |is_kept: &dyn Fn(u32) -> bool| -> Vec<u8> {
        let groups = streams
            .chunks(4)
            .map(|group| group.iter().copied().filter(|&stream| is_kept(stream)));
        groups
            .flat_map(|group| group.clone().flat_map(headers).chain(group.flat_map(body)))
            .collect()
    };
    let (mut scanner, mut output) = (past_preface(), Scanned::default());
    let sent = bytes_of(&|_| true);
    let mut rest = &sent[..];
    while !rest.is_empty() {
        let piece = rest
            .split_off(..random.usize(1..600).min(rest.len()))
            .unwrap();
        scanner.filter(piece, random.bool(), &mut output);
    }
    let replies = output
        .replies
        .chunks(13)
        .map(|reply| (FrameHeader::read(reply).unwrap(), usize::from(reply[12])));
    let (resets, updates): (Vec<_>, Vec<_>) =
        replies.partition(|(header, _)| header.kind == RST_STREAM);
    assert!((100..300).contains(&resets.len()));
    assert_eq!(
        output.passed,
        bytes_of(&|stream| resets.iter().all(|(header, _)| header.stream != stream))
    );
    assert_eq!(
        updates.iter().map(|(_, bytes)| bytes).sum::<usize>(),
        DECISION.len() * resets.len()
    );
}

#[test]
fn a_call_whose_body_has_not_come_is_not_shed() {
    let streams = || (1..).step_by(2).take(4000);
    let (mut scanner, mut output) = (past_preface(), Scanned::default());
    let heads = streams().flat_map(|stream| frame(HEADERS, END_HEADERS, stream, SETTLED));
    let bodies = streams().flat_map(|stream| frame(DATA, END_STREAM, stream, DECISION));
    let sent: Vec<u8> = heads.chain(bodies).collect();
    for piece in sent.chunks(4096) {
        assert_eq!(scanner.filter(piece, true, &mut output), 0);
    }
    assert_eq!(output.passed, sent);
}

#[test]
fn the_record_of_shed_streams_is_bounded() {
    let (mut scanner, mut output) = (past_preface(), Scanned::default());
    for number in 0..10_000 {
        scanner.filter(&call(2 * number + 1, SETTLED), number % 2 == 0, &mut output);
    }
    assert_eq!(scanner.shed.runs.len(), MAX_RUNS);
}

/// What a client that keeps to the protocol might send.
struct Conversation {
    bytes: Vec<u8>,
    /// The `:authority` of each stream, which it takes from the dynamic table.
    authorities: BTreeMap<u32, String>,
    cancelled: BTreeSet<u32>,
}

impl Conversation {
    fn random(random: &mut Rng) -> Self {
        let mut bytes = [PREFACE, &frame(SETTINGS, 0, 0, &[])].concat();
        let (mut authorities, mut cancelled) = (BTreeMap::new(), BTreeSet::new());
        let mut unfinished = Vec::new();
        let mut authority = String::new();
        for stream in (1..).step_by(2).take(random.usize(1..20)) {
            let mut block = SETTLED.to_vec();
            if stream == 1 || random.u8(..4) == 0 {
                authority = format!("host{stream}");
                block = [
                    b"\x83\x86\x04\x02/x\x41",
                    &[authority.len() as u8][..],
                    authority.as_bytes(),
                ]
                .concat();
            }
            if random.u8(..8) == 0 {
                let (first, second) = block.split_at(random.usize(..block.len()));
                bytes.extend(frame(HEADERS, 0, stream, first));
                bytes.extend(frame(CONTINUATION, END_HEADERS, stream, second));
            } else {
                bytes.extend(frame(HEADERS, END_HEADERS, stream, &block));
            }
            authorities.insert(stream, authority.clone());
            unfinished.push(stream);

            // Frames of earlier calls come between, also after their bodies have ended.
            for _ in 0..random.u8(..4) {
                let earlier = 2 * random.u32(..=stream / 2) + 1;
                if cancelled.contains(&earlier) {
                    continue;
                }
                if random.u8(..4) == 0 {
                    bytes.extend(frame(RST_STREAM, 0, earlier, &8_u32.to_be_bytes()));
                    cancelled.insert(earlier);
                    unfinished.retain(|&open| open != earlier);
                } else if unfinished.contains(&earlier) {
                    let is_last = random.bool();
                    let flags = if is_last { END_STREAM } else { 0 };
                    bytes.extend(frame(
                        DATA,
                        flags,
                        earlier,
                        &DECISION[..random.usize(6..=7)],
                    ));
                    unfinished.retain(|&open| open != earlier || !is_last);
                } else {
                    bytes.extend(frame(WINDOW_UPDATE, 0, earlier, &9_u32.to_be_bytes()));
                }
            }
        }
        Self {
            bytes,
            authorities,
            cancelled,
        }
    }
}

/// Filters `bytes` in pieces of random size, of which about half are late.
fn filter_in_pieces(mut bytes: &[u8], random: &mut Rng) -> Scanned {
    let (mut scanner, mut output) = (Scanner::new(), Scanned::default());
    let longest = random.choice([3, 50, 4096]).unwrap();
    while !bytes.is_empty() {
        let piece = bytes
            .split_off(..random.usize(1..longest).min(bytes.len()))
            .unwrap();
        scanner.filter(piece, random.bool(), &mut output);
    }
    output.passed.extend(scanner.held);
    output
}

/// The frames whose headers are whole, each with as much of its payload as there is.
fn frames(mut bytes: &[u8]) -> Vec<(FrameHeader, &[u8])> {
    let mut frames = Vec::new();
    while let Some(header) = FrameHeader::read(bytes) {
        let end = (FRAME_HEADER_LEN + header.length).min(bytes.len());
        frames.push((header, &bytes[FRAME_HEADER_LEN..end]));
        bytes = &bytes[end..];
    }
    frames
}

fn reset_streams(replies: &[u8]) -> BTreeSet<u32> {
    frames(replies)
        .into_iter()
        .filter(|(header, _)| header.kind == RST_STREAM)
        .map(|(header, _)| header.stream)
        .collect()
}

/// The `:authority` of each call that a real `h2` server finds in these bytes.
fn accepted_by_h2(bytes: &[u8]) -> Result<BTreeMap<u32, String>, h2::Error> {
    let (mut client, server) = tokio::io::duplex(1 << 16);
    client.write_all(bytes).now_or_never().unwrap().unwrap();
    let mut connection = h2::server::handshake(server).now_or_never().unwrap()?;
    // The calls are kept, since dropping one would reset its stream.
    let mut calls = Vec::new();
    while let Some(accepted) = connection.accept().now_or_never() {
        calls.push(accepted.expect("the connection closed")?);
    }
    Ok(calls
        .iter()
        .map(|(request, respond)| {
            (
                respond.stream_id().as_u32(),
                request.uri().host().unwrap().to_owned(),
            )
        })
        .collect())
}

#[test]
fn fuzz_h2_accepts_every_call_that_is_not_shed() {
    let mut shed_calls = 0;
    for seed in fuzzing::seeds(1000) {
        let random = &mut Rng::with_seed(seed);
        let sent = Conversation::random(random);
        let output = filter_in_pieces(&sent.bytes, random);
        let shed = reset_streams(&output.replies);
        let accepted =
            accepted_by_h2(&output.passed).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        for (stream, authority) in &sent.authorities {
            if shed.contains(stream) {
                assert_eq!(accepted.get(stream), None, "seed {seed}");
            } else if !sent.cancelled.contains(stream) {
                assert_eq!(accepted.get(stream), Some(authority), "seed {seed}");
            }
        }
        shed_calls += shed.len();
    }
    assert!(shed_calls > 0);
}

#[test]
fn fuzz_damaged_input_loses_only_whole_frames_and_no_room_in_the_window() {
    for seed in fuzzing::seeds(3000) {
        let random = &mut Rng::with_seed(seed);
        let mut body = Conversation::random(random).bytes.split_off(PREFACE_LEN);
        fuzzing::damage(&mut body, random);
        let output = filter_in_pieces(&[PREFACE, &body].concat(), random);
        let shed = reset_streams(&output.replies);

        let mut passed = frames(&output.passed[PREFACE_LEN..]).into_iter().peekable();
        let mut dropped_body_bytes = 0;
        for (header, payload) in frames(&body) {
            // A damaged `:authority` is rewritten.
            if passed
                .next_if(|next| next.0 == header && (next.1 == payload || header.kind != DATA))
                .is_some()
            {
                continue;
            }
            let is_among_shed = shed.first().is_some_and(|first| *first <= header.stream)
                && shed.last().is_some_and(|last| header.stream <= *last);
            assert!(is_among_shed, "seed {seed}: {header:?} was dropped");
            if header.kind == DATA {
                dropped_body_bytes += header.length;
            }
        }
        assert_eq!(passed.next(), None, "seed {seed}");

        let returned_bytes: usize = frames(&output.replies)
            .into_iter()
            .filter(|(header, _)| header.kind == WINDOW_UPDATE)
            .map(|(_, payload)| u32::from_be_bytes(payload.try_into().unwrap()) as usize)
            .sum();
        assert_eq!(returned_bytes, dropped_body_bytes, "seed {seed}");
    }
}
