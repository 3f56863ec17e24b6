//! Looks into a request without decoding it.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use crate::limiter::SETTLE_KEY;

/// The embedded messages that have this field number, as far as the input is well formed.
pub fn embedded_messages(mut rest: &[u8], number: u32) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        while !rest.is_empty() {
            let (found, kind) = decode_key(&mut rest).ok()?;
            if found == number && kind == WireType::LengthDelimited {
                let length = usize::try_from(decode_varint(&mut rest).ok()?).ok()?;
                return rest.split_off(..length);
            }
            skip_field(kind, found, &mut rest, DecodeContext::default()).ok()?;
        }
        None
    })
}

/// Whether a request has descriptors, and carries no settle and nothing that may be a report of usage. Only such a
/// request can be turned away without changing a bill.
pub fn only_asks(request: &[u8]) -> bool {
    const DESCRIPTORS: u32 = 2;
    /// Envoy's request and its descriptors both have their cost in this field.
    const HITS_ADDEND: u32 = 3;
    let is_plain = |descriptor: &[u8]| {
        // A cost of 0 is an empty message.
        embedded_messages(descriptor, HITS_ADDEND).all(<[u8]>::is_empty)
            && memchr::memmem::find(descriptor, SETTLE_KEY).is_none()
    };
    let mut descriptors = embedded_messages(request, DESCRIPTORS).peekable();
    descriptors.peek().is_some()
        && descriptors.all(is_plain)
        && number_in(request, HITS_ADDEND).unwrap_or(0) <= 1
}

fn number_in(mut rest: &[u8], number: u32) -> Option<u64> {
    while !rest.is_empty() {
        let (found, kind) = decode_key(&mut rest).ok()?;
        if found == number && kind == WireType::Varint {
            return decode_varint(&mut rest).ok();
        }
        skip_field(kind, found, &mut rest, DecodeContext::default()).ok()?;
    }
    None
}
