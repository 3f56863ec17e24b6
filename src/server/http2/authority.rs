//! Lets any name through as `:authority`.
//!
//! Envoy sends its cluster's name there, such as `outbound|8081||host` or `default/ratelimit`, and h2
//! resets a call whose authority is not valid in a URI. Headgate never reads the authority, so an
//! invalid one is replaced. The replacement is as long, both as text and in HPACK's Huffman code, so
//! the header tables of both ends stay consistent.

use std::ops::Range;

use httlib_huffman::DecoderSpeed;
use http::uri::Authority;

use crate::server::http2::hpack::{Fields, Name};

/// The index of `:authority` in HPACK's static table, and its Huffman code.
const AUTHORITY_INDEX: usize = 1;
const AUTHORITY_HUFFMAN: &[u8] = b"\xb8\x3b\x53\x39\xec\x32\x7d\x7f";

/// Rewrites the header block whose pieces are at these places in `bytes`.
pub fn rewrite(bytes: &mut [u8], fragments: &[Range<usize>]) {
    if let [only] = fragments {
        rewrite_block(&mut bytes[only.clone()]);
        return;
    }
    // A field can span two frames, so the block is joined, rewritten and copied back.
    let positions = || fragments.iter().cloned().flatten();
    let mut block: Vec<u8> = positions().map(|at| bytes[at]).collect();
    rewrite_block(&mut block);
    for (at, byte) in positions().zip(block) {
        bytes[at] = byte;
    }
}

/// Scans the fields (RFC 7541, section 6) and rewrites the first `:authority`.
/// The name is recognised as a literal or as an index into the static table, which
/// encoders prefer to the dynamic one.
fn rewrite_block(block: &mut [u8]) {
    let is_authority = |name: &Name| match name {
        Name::Indexed(index) => *index == AUTHORITY_INDEX,
        Name::Literal(name) if name.is_huffman => block[name.range.clone()] == *AUTHORITY_HUFFMAN,
        Name::Literal(name) => block[name.range.clone()] == *b":authority",
    };
    let Some((_, value)) = Fields::of(block)
        .filter_map(|field| field.literal)
        .find(|(name, _)| is_authority(name))
    else {
        return;
    };
    if value.is_huffman {
        rewrite_huffman(&mut block[value.range]);
    } else if !is_valid(&block[value.range.clone()]) {
        block[value.range].fill(b'a');
    }
}

/// Rewrites a Huffman-coded value, or returns `None` if it leaves the value unchanged.
pub(super) fn rewrite_huffman(value: &mut [u8]) -> Option<()> {
    let mut text = Vec::new();
    httlib_huffman::decode(value, &mut text, DecoderSpeed::FourBits).ok()?;
    if is_valid(&text) {
        return None;
    }
    // The code of `a` has 5 bits, which is the fewest, and that of `~` has exactly one byte more.
    let missing_bytes = value.len().checked_sub((5 * text.len()).div_ceil(8))?;
    text.fill(b'a');
    text.get_mut(..missing_bytes)?.fill(b'~');
    let mut code = Vec::new();
    httlib_huffman::encode(&text, &mut code).ok()?;
    if code.len() != value.len() {
        return None;
    }
    value.copy_from_slice(&code);
    Some(())
}

fn is_valid(authority: &[u8]) -> bool {
    authority.is_empty() || Authority::try_from(authority).is_ok()
}
