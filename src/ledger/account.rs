//! Says whose row a call is billed to.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::LedgerId;
use crate::algorithm::Limit;
use crate::rules::{ClientId, DescriptorEntry};
use crate::store::billing::{NO_NUMBER, RowId};
use crate::store::{CounterKey, Subject};

/// This is added to the length of a value that is an ID.
const IS_ID: u16 = 1 << 15;

/// One client's place in one ledger, with its terms at the time of a call.
#[derive(Clone, Debug)]
pub struct Account {
    pub ledger: LedgerId,
    pub subject: Subject,
    pub name: RowName,
    /// The quota, with the rule's periods and the client's size.
    pub limit: Limit,
    pub plan: Bytes,
    /// The quota's counter, unless an override counts the call in another.
    pub counter: Option<CounterKey>,
    pub has_thresholds: bool,
}

/// A client's entries as a row has them. Stored: each key and value after its length (2 bytes).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RowName(pub Bytes);

impl Account {
    /// What a row says of its client: the subject (16 bytes) and the name.
    pub fn header(&self) -> Bytes {
        [&self.subject.bits().to_be_bytes()[..], &self.name.0]
            .concat()
            .into()
    }

    pub fn stored_size(&self) -> u64 {
        if self.limit.is_unlimited {
            NO_NUMBER
        } else {
            self.limit.capacity
        }
    }
}

impl RowName {
    /// Each entry comes with whether its value is an ID, as a secret or a long one is.
    pub fn new<V: AsRef<[u8]>>(
        entries: impl IntoIterator<Item = (impl AsRef<[u8]>, V, bool)>,
    ) -> Self {
        let mut name = BytesMut::with_capacity(64);
        for (key, value, is_id) in entries {
            for (part, flag) in [
                (key.as_ref(), 0),
                (value.as_ref(), if is_id { IS_ID } else { 0 }),
            ] {
                name.put_u16_le(part.len() as u16 | flag);
                name.put_slice(part);
            }
        }
        Self(name.freeze())
    }

    /// The name in a row's header, and the subject unless the row does not know it.
    pub fn in_header(header: &Bytes) -> (Self, Option<Subject>) {
        let mut name = header.clone();
        let bits = name.try_get_u128().ok().filter(|&bits| bits != 0);
        (Self(name), bits.map(Subject::from_bits))
    }

    pub fn entries(&self) -> impl Iterator<Item = DescriptorEntry<'_>> + Clone {
        self.parts().map(|(entry, _)| entry)
    }

    /// The ID of each entry.
    pub fn ids(&self) -> impl Iterator<Item = ClientId> {
        self.parts().map(|((key, value), is_id)| {
            ClientId::parse(value)
                .filter(|_| is_id)
                .unwrap_or_else(|| ClientId::of(key, value))
        })
    }

    /// It depends on the entries' IDs alone, so a row stays the same when its key becomes secret.
    pub fn row_id(&self) -> RowId {
        let mut hasher = blake3::Hasher::new();
        for id in self.ids() {
            hasher.update(&id.0);
        }
        let mut id = RowId::default();
        hasher.finalize_xof().fill(&mut id);
        id
    }

    /// The same name, with the ID of each value whose key `is_secret`.
    pub fn masked(&self, is_secret: impl Fn(&[u8]) -> bool) -> Self {
        Self::new(
            self.parts()
                .zip(self.ids())
                .map(|(((key, value), is_id), id)| {
                    if is_secret(key) {
                        (key, id.to_string().into_bytes(), true)
                    } else {
                        (key, value.to_vec(), is_id)
                    }
                }),
        )
    }

    fn parts(&self) -> impl Iterator<Item = (DescriptorEntry<'_>, bool)> + Clone {
        let mut rest = &self.0[..];
        let mut next = move || {
            let length = rest.try_get_u16_le().ok()?;
            Some((
                rest.split_off(..usize::from(length & !IS_ID))?,
                length & IS_ID != 0,
            ))
        };
        std::iter::from_fn(move || {
            let ((key, _), (value, is_id)) = (next()?, next()?);
            Some(((key, value), is_id))
        })
    }
}
