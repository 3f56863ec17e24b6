//! Says which late calls may be taken out of a connection's bytes, and remembers those that were.
//!
//! Parsing in `h2` is a third of the cost of a call, so refusing a call after that would save too little time for the
//! other calls.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use super::frame::{DATA, END_HEADERS, FRAME_HEADER_LEN, FrameHeader};
use super::hpack::keeps_table;
use crate::server::protobuf::only_asks;

/// The most runs of shed streams to remember. A stream older than that has long since seen its reset.
pub const MAX_RUNS: usize = 1024;

/// The streams of a connection that were shed. `h2` never saw them open, so it would take any frame of theirs for an
/// error, and close the connection.
#[derive(Default)]
pub struct ShedStreams {
    /// Each run of streams that were shed one after another, in rising order.
    pub(super) runs: VecDeque<RangeInclusive<u32>>,
    last_passed: u32,
}

impl ShedStreams {
    /// Whether the call may be shed whose HEADERS frame is at the start of `bytes`.
    ///
    /// Its headers must be one plain frame that leaves HPACK's dynamic table as it is, since `h2` needs that table to
    /// decode later calls. And its body must be here, to show that it carries no usage.
    pub fn can_shed(&self, header: FrameHeader, bytes: &[u8]) -> bool {
        let is_new =
            header.stream % 2 == 1 && header.stream > self.last_passed.max(self.last_shed());
        let (block, rest) = bytes[FRAME_HEADER_LEN..].split_at(header.length);
        is_new
            && header.flags == END_HEADERS
            && keeps_table(block)
            && first_data(header.stream, rest).is_some_and(is_plain_decision)
    }

    pub fn note_shed(&mut self, stream: u32) {
        if let Some(run) = self.runs.back_mut()
            && *run.end() > self.last_passed
        {
            *run = *run.start()..=stream;
        } else {
            if self.runs.len() == MAX_RUNS {
                self.runs.pop_front();
            }
            self.runs.push_back(stream..=stream);
        }
    }

    pub fn note_passed(&mut self, stream: u32) {
        self.last_passed = self.last_passed.max(stream);
    }

    pub fn contains(&self, stream: u32) -> bool {
        if stream > self.last_shed() {
            return false;
        }
        let position = self.runs.partition_point(|run| *run.end() < stream);
        self.runs
            .get(position)
            .is_some_and(|run| run.contains(&stream))
    }

    fn last_shed(&self) -> u32 {
        self.runs.back().map_or(0, |run| *run.end())
    }
}

/// The payload of a stream's first DATA frame, if all of it is among these frames.
fn first_data(stream: u32, mut frames: &[u8]) -> Option<&[u8]> {
    loop {
        let header = FrameHeader::read(frames)?;
        let payload = &frames.split_off(..FRAME_HEADER_LEN + header.length)?[FRAME_HEADER_LEN..];
        if header.kind == DATA && header.stream == stream {
            return Some(payload);
        }
    }
}

/// Whether this is one whole, uncompressed gRPC message that only asks for a decision.
fn is_plain_decision(body: &[u8]) -> bool {
    match body {
        [0, a, b, c, d, message @ ..] => {
            u32::from_be_bytes([*a, *b, *c, *d]) as usize == message.len() && only_asks(message)
        }
        _ => false,
    }
}
