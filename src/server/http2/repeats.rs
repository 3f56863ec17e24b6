//! Spares `h2` from decoding the same headers for every call, which is a sixth of a call's cost.
//!
//! Once HPACK's dynamic table is filled, Envoy sends the same header block with each call. A block that
//! leaves the table as it is means the same each time. So once the connection has decoded one, each repeat
//! is replaced by a stand-in with no headers, and the connection uses those that it already has.

use std::ops::Range;

use crate::server::http2::frame::{END_HEADERS, FRAME_HEADER_LEN, FrameHeader, PADDED};
use crate::server::http2::hpack::keeps_table;

/// `POST`, `http` and `/` from HPACK's static table, which is the least that `h2` takes for a request.
const STAND_IN: [u8; 3] = [0x83, 0x86, 0x84];
/// The stand-in is padded to the length of the block, and one byte gives the length of the padding.
const SHORTEST: usize = 1 + STAND_IN.len();
const LONGEST: usize = SHORTEST + u8::MAX as usize;
/// The position of the flags in a frame.
const FLAGS: usize = 4;

/// What the scanner and the connection's task share. The task must take calls in the order of their streams.
#[derive(Default)]
pub struct Repeats {
    /// The header block of every stream from `first_stream` on. It is empty if the last block cannot be replaced.
    block: Vec<u8>,
    first_stream: u32,
    last_stream: u32,
    /// The connection has the headers of `block`.
    is_decoded: bool,
    /// The streams that have a stand-in for the headers that the connection has.
    replaced: Range<u32>,
}

impl Repeats {
    /// Whether this stream's real headers are those that the connection last kept.
    pub fn was_replaced(&self, stream: u32) -> bool {
        self.replaced.contains(&stream)
    }

    /// Offers to keep the headers of a stream that was not replaced. If this returns true, the connection must
    /// keep them in place of those that it had.
    pub fn offer(&mut self, stream: u32) -> bool {
        if self.is_decoded || self.block.is_empty() || stream < self.first_stream {
            return false;
        }
        self.is_decoded = true;
        self.replaced = 0..0;
        true
    }

    /// Takes note of the whole HEADERS frame at the start of `frame`, and says whether it put a stand-in there.
    pub(super) fn replace(&mut self, header: FrameHeader, frame: &mut [u8]) -> bool {
        let is_plain = header.flags == END_HEADERS && (SHORTEST..=LONGEST).contains(&header.length);
        if !is_plain || header.stream <= self.last_stream {
            self.forget(header.stream);
            return false;
        }
        let block = &mut frame[FRAME_HEADER_LEN..][..header.length];
        if *block != *self.block {
            self.forget(header.stream);
            if keeps_table(block) {
                self.block.extend_from_slice(block);
                self.first_stream = header.stream;
            }
            return false;
        }
        self.last_stream = header.stream;
        if !self.is_decoded {
            return false;
        }

        block.fill(0);
        block[0] = (header.length - SHORTEST) as u8;
        block[1..SHORTEST].copy_from_slice(&STAND_IN);
        frame[FLAGS] |= PADDED;
        if self.replaced.is_empty() {
            self.replaced.start = header.stream;
        }
        self.replaced.end = header.stream + 1;
        true
    }

    /// Takes note of headers that are no repeat, and that may have changed the table.
    pub(super) fn forget(&mut self, stream: u32) {
        self.block.clear();
        self.is_decoded = false;
        self.last_stream = self.last_stream.max(stream);
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::server::fuzzing;
    use crate::server::http2::frame::HEADERS;

    /// Two blocks that leave the table alone, and one that adds a field to it.
    const BLOCKS: [&[u8]; 3] = [
        b"\x83\x86\xbe\xbf\xc0",
        b"\x83\x86\xbe\xbf\xc1",
        b"\x83\x86\x44\x01/",
    ];

    /// Returns whether the block was replaced.
    fn send(repeats: &mut Repeats, stream: u32, block: &[u8]) -> bool {
        let header = FrameHeader {
            length: block.len(),
            kind: HEADERS,
            flags: END_HEADERS,
            stream,
        };
        let mut frame = Vec::new();
        header.write(&mut frame);
        frame.extend(block);
        let is_replaced = repeats.replace(header, &mut frame);
        let (header, payload) = (
            FrameHeader::read(&frame).unwrap(),
            &frame[FRAME_HEADER_LEN..],
        );
        assert_eq!(
            header.flags & PADDED != 0 && payload[1..SHORTEST] == STAND_IN,
            is_replaced
        );
        assert_eq!(payload == block, !is_replaced);
        is_replaced
    }

    #[test]
    fn a_block_is_replaced_once_it_has_been_decoded_and_until_another_comes() {
        let repeats = &mut Repeats::default();
        assert!(!send(repeats, 1, BLOCKS[0]) && !send(repeats, 3, BLOCKS[0]));
        assert!(repeats.offer(1) && !repeats.offer(3));
        assert!(send(repeats, 5, BLOCKS[0]) && send(repeats, 7, BLOCKS[0]));
        assert!(!send(repeats, 9, BLOCKS[2]) && !send(repeats, 11, BLOCKS[0]));
        assert_eq!(
            [3, 5, 7, 9, 11].map(|stream| repeats.was_replaced(stream)),
            [false, true, true, false, false]
        );
    }

    /// A call's meaning is its block together with the number of changes that the table has had.
    #[test]
    fn every_call_gets_its_own_headers_whichever_calls_are_lost() {
        let mut replaced = 0;
        for seed in fuzzing::seeds(300) {
            let (mut random, mut repeats) = (Rng::with_seed(seed), Repeats::default());
            let (mut waiting, mut kept, mut kind, mut changes) = (Vec::new(), None, 0, 0);
            for stream in (1..400).step_by(2) {
                if random.u8(..5) == 0 {
                    kind = random.usize(..BLOCKS.len());
                }
                let is_replaced = send(&mut repeats, stream, BLOCKS[kind]);
                changes += usize::from(kind == 2);
                // A call that is shed, reset or malformed never reaches the connection's task.
                if random.u8(..4) > 0 {
                    waiting.push((stream, (kind, changes), is_replaced));
                }
                let taken = random.usize(..=waiting.len());
                for (stream, meaning, is_replaced) in waiting.drain(..taken) {
                    assert_eq!(repeats.was_replaced(stream), is_replaced, "seed {seed}");
                    if is_replaced {
                        assert_eq!(kept, Some(meaning), "seed {seed}");
                        replaced += 1;
                    } else if repeats.offer(stream) {
                        kept = Some(meaning);
                    }
                }
            }
        }
        assert!(replaced > 0);
    }
}
