//! Reads ledgers in the form `l1`, so that they can be carried over. Nothing else knows that form.
//!
//! A ledger had a hash for each hash tag of its counters, so reading visits every tag in turn. A client had two fields.
//! Its row has how many periods (byte), and each from the newest: its start and end (7 bytes each), what was used (5)
//! and the size (4). Its count is named as the row, followed by the newest period's end. It has the figures that
//! replace that period's, and then the client's entries. The field `!` has the last time that a row was lost (double).

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bytes::{Buf, Bytes};
use futures_util::future::try_join_all;

use super::connection::{into_bytes, slot_of};
use super::control::{WhenSplit, malformed_reply};
use super::keys::{KeyWriter, VERSION, tag_text};
use super::script::Script;
use super::{Reach, Valkey};
use crate::store::Failure;
use crate::store::billing::{NO_NUMBER, OldLedgerPage, Period, Row};
use crate::store::key::TAG_BITS;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/old_ledger.lua")));

/// Every tag with its Cluster slot, in the order of the slots. A cursor is a position in this list.
static TAGS: LazyLock<Vec<(u16, u32)>> = LazyLock::new(|| {
    let mut tags: Vec<_> = (0..1 << TAG_BITS)
        .map(|tag| (slot_of(&tag_text(tag)), tag))
        .collect();
    tags.sort_unstable();
    tags
});

/// The tags that are read for one page.
const TAGS_A_PAGE: usize = 512;
/// The field that holds the time of the last loss.
const LOSS: &[u8] = b"!";
/// The length of the name of a row's field.
const ROW_FIELD: usize = 13;

/// A field of one of the ledger's hashes.
struct Field {
    group: usize,
    name: Bytes,
    value: Bytes,
}

impl Field {
    /// The name of a row's count starts with the row's.
    fn is_of_same_client(&self, other: &Self) -> bool {
        self.group == other.group && self.name.get(..ROW_FIELD) == other.name.get(..ROW_FIELD)
    }
}

impl Valkey {
    pub(super) async fn read_old_rows(
        &self,
        domain: String,
        ledger: [u8; 9],
        first: usize,
    ) -> Result<Option<OldLedgerPage>, Failure> {
        let end = TAGS.len().min(first + TAGS_A_PAGE);
        let mut page = OldLedgerPage {
            next: (end < TAGS.len()).then_some(end),
            ..OldLedgerPage::default()
        };
        if first == 0 {
            let Some(gaps) = self.old_gaps(&domain).await? else {
                return Ok(None);
            };
            let gap = |mut times: &[u8]| (times.get_uint_le(7), times.get_uint_le(7));
            page.gaps.extend(gaps.chunks_exact(14).map(gap));
        }
        let id = STANDARD_NO_PAD.encode(ledger);
        let runs = self
            .runs(first, end)
            .map(|(first, end)| self.read_tags(&id, first, end));
        let mut fields: Vec<_> = try_join_all(runs).await?.into_iter().flatten().collect();
        fields.sort_by(|one, other| (one.group, &one.name).cmp(&(other.group, &other.name)));
        for of_client in fields.chunk_by(Field::is_of_same_client) {
            add_to_page(of_client, &mut page);
        }
        Ok(Some(page))
    }

    /// Cuts a range of [`TAGS`] into those that one script can read together.
    fn runs(&self, first: usize, end: usize) -> impl Iterator<Item = (usize, usize)> {
        let is_one_server = self
            .context
            .capabilities()
            .is_some_and(|found| found.reach() == Reach::AllKeys);
        let is_cluster = self.context.is_cluster();
        let runs = TAGS[first..end]
            .chunk_by(move |one, other| is_one_server || (is_cluster && one.0 == other.0));
        runs.scan(first, |next, run| {
            *next += run.len();
            Some((*next - run.len(), *next))
        })
    }

    async fn read_tags(
        &self,
        id: &str,
        mut first: usize,
        end: usize,
    ) -> Result<Vec<Field>, Failure> {
        let mut writer = KeyWriter::new(&self.context.settings.key_prefix, end - first);
        let mut fields = Vec::new();
        let mut width = end - first;
        while first < end {
            let tags = &TAGS[first..end.min(first + width)];
            let keys = tags
                .iter()
                .map(|&(_, tag)| {
                    writer.join(&[
                        VERSION.as_bytes(),
                        b"{",
                        &tag_text(tag),
                        b"}l1:",
                        id.as_bytes(),
                    ])
                })
                .collect();
            let when_split = if width == 1 {
                WhenSplit::Wait
            } else {
                WhenSplit::GiveUp
            };
            let reply = self.run_script(&SCRIPT, keys, [], when_split).await?;
            if reply.is_null() {
                width = 1;
                continue;
            }
            first += decode(into_bytes(reply), first, &mut fields).ok_or_else(malformed_reply)?;
        }
        Ok(fields)
    }
}

/// Adds a row with its count, or else the time of a loss.
fn add_to_page(fields: &[Field], page: &mut OldLedgerPage) {
    let [Field { name, value, .. }, counts @ ..] = fields else {
        return;
    };
    if name == LOSS {
        let time = value.clone().try_get_f64_le().unwrap_or_default() as u64;
        page.gaps.push((time, time));
    } else if name.len() == ROW_FIELD {
        page.rows.extend(decode_row(value.clone(), counts));
    }
}

fn decode_row(mut stored: Bytes, counts: &[Field]) -> Option<Row> {
    let figures = |bytes: &mut Bytes| {
        let (used, size) = (bytes.try_get_uint_le(5).ok()?, bytes.try_get_u32_le().ok()?);
        Some((
            used,
            if size == u32::MAX {
                NO_NUMBER
            } else {
                size.into()
            },
        ))
    };
    let mut periods = Vec::new();
    for _ in 0..stored.try_get_u8().ok()? {
        let (start, end) = (
            stored.try_get_uint_le(7).ok()?,
            stored.try_get_uint_le(7).ok()?,
        );
        let (carried, size) = figures(&mut stored)?;
        periods.push(Period {
            start,
            end,
            carried,
            size,
            first_count: NO_NUMBER,
            ..Period::default()
        });
    }
    let newest = periods.first_mut()?;
    if let Some(count) = counts
        .iter()
        .find(|count| count.name[ROW_FIELD..] == newest.end.to_le_bytes()[..7])
    {
        stored = count.value.clone();
        (newest.carried, newest.size) = figures(&mut stored)?;
    }
    Some(Row {
        credit_spent: 0,
        header: stored,
        periods,
    })
}

/// Adds the fields of a reply, and returns how many tags the script read.
fn decode(mut reply: Bytes, first: usize, fields: &mut Vec<Field>) -> Option<usize> {
    let read = reply.try_get_u16_le().ok().filter(|&read| read > 0)?;
    while !reply.is_empty() {
        let [key, name, value] = [(); 3].map(|()| reply.try_get_u16_le().ok().map(usize::from));
        if reply.len() < name? + value? {
            return None;
        }
        fields.push(Field {
            group: first + key?,
            name: reply.split_to(name?),
            value: reply.split_to(value?),
        });
    }
    Some(read.into())
}
