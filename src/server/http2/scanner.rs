//! The one pass over a connection's frames. Every frame that goes on keeps its size, and malformed input goes on
//! unchanged, for `h2` to refuse.

use super::authority;
use super::frame::{
    CONTINUATION, DATA, END_HEADERS, FRAME_HEADER_LEN, FrameHeader, HEADERS, PREFACE_LEN,
    RST_STREAM, WINDOW_UPDATE,
};
use super::header_block::{HeaderBlock, fragments};
use super::shedding::ShedStreams;

/// The error code that gRPC reports as RESOURCE_EXHAUSTED. REFUSED_STREAM would bring an instant retry.
const ENHANCE_YOUR_CALM: u32 = 0xb;

pub struct Scanner {
    /// The bytes left of the frame that is being read, and whether it goes on to `h2`.
    remaining: usize,
    is_passing: bool,
    /// The start of a frame's header or of a header block, with which the last input ended.
    pub(super) held: Vec<u8>,
    /// `h2` has the start of a header block that was too long to hold.
    in_header_block: bool,
    pub(super) shed: ShedStreams,
}

/// What a [`Scanner`] has made of its input.
#[derive(Default)]
pub struct Scanned {
    /// The bytes for `h2`.
    pub passed: Vec<u8>,
    /// Whole frames for the peer.
    pub replies: Vec<u8>,
    pub shed_calls: u64,
    /// The input took the connection past the end of a head.
    pub is_past_a_head: bool,
}

impl Scanner {
    pub fn new() -> Self {
        Self {
            remaining: PREFACE_LEN,
            is_passing: true,
            held: Vec::new(),
            in_header_block: false,
            shed: ShedStreams::default(),
        }
    }

    /// Adds to `output`. New calls are shed only if `is_late`.
    pub fn scan(&mut self, input: &[u8], is_late: bool, output: &mut Scanned) {
        let mut held = std::mem::take(&mut self.held);
        if !held.is_empty() {
            held.extend_from_slice(input);
        }
        let bytes = if held.is_empty() { input } else { &held };
        let rest = self.scan_frames(bytes, is_late, output);
        output.is_past_a_head = rest.len() < bytes.len() && !self.in_header_block;
        self.held = if rest.len() == held.len() && !held.is_empty() {
            held
        } else {
            rest.to_vec()
        };
    }

    /// Returns the bytes that must wait for more.
    fn scan_frames<'a>(
        &mut self,
        mut bytes: &'a [u8],
        is_late: bool,
        output: &mut Scanned,
    ) -> &'a [u8] {
        let mut shed_body_bytes = 0;
        loop {
            let part = bytes
                .split_off(..self.remaining.min(bytes.len()))
                .unwrap_or_default();
            self.remaining -= part.len();
            if self.is_passing {
                output.passed.extend_from_slice(part);
            }
            let Some(header) = FrameHeader::read(bytes) else {
                break;
            };
            let is_head = matches!(header.kind, HEADERS | CONTINUATION);
            if header.kind == HEADERS && !self.in_header_block {
                match fragments(bytes) {
                    HeaderBlock::Incomplete => break,
                    HeaderBlock::Whole { fragments, length } => {
                        if is_late && self.shed.can_shed(header, bytes) {
                            self.shed.note_shed(header.stream);
                            write_frame(
                                RST_STREAM,
                                header.stream,
                                ENHANCE_YOUR_CALM,
                                &mut output.replies,
                            );
                            output.shed_calls += 1;
                        } else {
                            self.shed.note_passed(header.stream);
                            let start = output.passed.len();
                            output.passed.extend_from_slice(&bytes[..length]);
                            authority::rewrite(&mut output.passed[start..], &fragments);
                        }
                        bytes = &bytes[length..];
                        continue;
                    }
                    HeaderBlock::Unreadable => self.shed.note_passed(header.stream),
                }
            }
            self.remaining = FRAME_HEADER_LEN + header.length;
            self.is_passing = is_head || !self.shed.contains(header.stream);
            if self.is_passing {
                self.in_header_block = is_head && header.flags & END_HEADERS == 0;
            } else if header.kind == DATA {
                shed_body_bytes += header.length;
            }
        }
        if shed_body_bytes > 0 {
            // `h2` never sees these bytes, so it would never give their room in the window back.
            write_frame(
                WINDOW_UPDATE,
                0,
                shed_body_bytes as u32,
                &mut output.replies,
            );
        }
        bytes
    }
}

fn write_frame(kind: u8, stream: u32, payload: u32, output: &mut Vec<u8>) {
    FrameHeader {
        length: size_of::<u32>(),
        kind,
        flags: 0,
        stream,
    }
    .write(output);
    output.extend_from_slice(&payload.to_be_bytes());
}
