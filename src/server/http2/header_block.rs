//! Finds a header block among the frames that carry it.

use std::ops::Range;

use smallvec::SmallVec;

use super::frame::{
    CONTINUATION, END_HEADERS, FRAME_HEADER_LEN, FrameHeader, HEADERS, PADDED, PRIORITY,
};

/// A header block with more bytes or frames than these is passed on unread, which bounds the memory
/// that a connection can hold.
pub const MAX_BLOCK: usize = 64 << 10;
const MAX_FRAMES: usize = 16;
/// The sizes of the optional fields that precede the header block in a HEADERS frame.
const PAD_LENGTH_LEN: usize = 1;
const PRIORITY_LEN: usize = 5;

/// The byte ranges of a header block's fragments, or the reason why they are not known.
pub enum HeaderBlock {
    /// Its frames take `length` bytes.
    Whole {
        fragments: SmallVec<[Range<usize>; 2]>,
        length: usize,
    },
    Incomplete,
    Unreadable,
}

/// Finds the pieces of the header block that begins with the HEADERS frame at the start of `bytes`.
pub fn fragments(bytes: &[u8]) -> HeaderBlock {
    let mut fragments = SmallVec::new();
    let mut at = 0;
    while fragments.len() < MAX_FRAMES {
        let Some(header) = FrameHeader::read(&bytes[at..]) else {
            return HeaderBlock::Incomplete;
        };
        let mut fragment = at + FRAME_HEADER_LEN..at + FRAME_HEADER_LEN + header.length;
        at = fragment.end;
        if at > MAX_BLOCK || (!fragments.is_empty() && header.kind != CONTINUATION) {
            break;
        }
        let Some(payload) = bytes.get(fragment.clone()) else {
            return HeaderBlock::Incomplete;
        };
        if header.kind == HEADERS {
            let padded = header.flags & PADDED != 0;
            let mut before = 0;
            if padded {
                before += PAD_LENGTH_LEN;
            }
            if header.flags & PRIORITY != 0 {
                before += PRIORITY_LEN;
            }
            let after = match payload.first() {
                Some(&padding) if padded => usize::from(padding),
                _ => 0,
            };
            if before + after > payload.len() {
                break;
            }
            fragment = fragment.start + before..fragment.end - after;
        }
        fragments.push(fragment);
        if header.flags & END_HEADERS != 0 {
            return HeaderBlock::Whole {
                fragments,
                length: at,
            };
        }
    }
    HeaderBlock::Unreadable
}
