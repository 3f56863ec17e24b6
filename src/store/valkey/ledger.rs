//! Reads a ledger. A row is stored under its counter's hash tag, so reading visits every tag in turn.

use std::sync::LazyLock;

use bytes::{Buf, Bytes};
use futures_util::future::try_join_all;

use super::connection::{into_bytes, slot_of};
use super::control::WhenSplit;
use super::keys::{KeyWriter, tag_text};
use super::script::Script;
use super::{Reach, Valkey};
use crate::store::key::TAG_BITS;
use crate::store::{Cause, Failure, LedgerCursor, LedgerId, LedgerPage, LedgerRow};

static SCRIPT: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("lua/ledger_rows.lua")));

/// Every tag with its Cluster slot, in the order of the slots. A cursor's group is a position in this list.
static TAGS: LazyLock<Vec<(u16, u32)>> = LazyLock::new(|| {
    let mut tags: Vec<_> = (0..1 << TAG_BITS)
        .map(|tag| (slot_of(&tag_text(tag)), tag))
        .collect();
    tags.sort_unstable();
    tags
});

/// The most tags that are read at once. Reading starts with fewer, in case they hold many rows.
const MAX_TAGS: usize = 512;
const MIN_TAGS: usize = 32;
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
    /// Returns at least `count` rows, unless the ledger ends first.
    pub async fn read_ledger(
        &self,
        ledger: LedgerId,
        cursor: LedgerCursor,
        count: usize,
    ) -> Result<LedgerPage, Failure> {
        let mut page = LedgerPage::default();
        let (mut first, mut width) = (cursor.group as usize, MIN_TAGS);
        while first < TAGS.len() && page.rows.len() < count {
            let end = TAGS.len().min(first + width);
            let runs = self
                .runs(first, end)
                .map(|(first, end)| self.read_tags(ledger, first, end));
            let mut fields: Vec<_> = try_join_all(runs).await?.into_iter().flatten().collect();
            if fields.len() < MAX_TAGS / 2 {
                width = MAX_TAGS.min(2 * width);
            }
            fields.sort_by(|one, other| (one.group, &one.name).cmp(&(other.group, &other.name)));
            for of_client in fields.chunk_by(Field::is_of_same_client) {
                add_to_page(of_client, cursor, &mut page);
            }
            first = end;
        }
        if first < TAGS.len() {
            page.next = Some(LedgerCursor {
                group: first as u32,
                ..LedgerCursor::default()
            });
        }
        Ok(page)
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
        ledger: LedgerId,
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
                .map(|&(_, tag)| writer.ledger_key(ledger, tag))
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
            first += decode(into_bytes(reply), first, &mut fields)
                .ok_or_else(|| Cause::Rejected.because("the reply is not the script's"))?;
        }
        Ok(fields)
    }
}

/// Adds a row with its count, if it lies after `cursor`, or else the time of a loss.
fn add_to_page(fields: &[Field], cursor: LedgerCursor, page: &mut LedgerPage) {
    let [Field { group, name, value }, counts @ ..] = fields else {
        return;
    };
    if name == LOSS {
        let time = value.clone().try_get_f64_le().unwrap_or_default();
        page.last_loss = page.last_loss.max(time as u64);
    } else if name.len() == ROW_FIELD
        && let Some(mut row) = LedgerRow::decode(value.clone())
    {
        for count in counts {
            row.apply_count(&count.name[ROW_FIELD..], count.value.clone());
        }
        let mut place = LedgerCursor {
            group: *group as u32,
            ..LedgerCursor::default()
        };
        place.after[..ROW_FIELD].copy_from_slice(name);
        if place > cursor {
            page.rows.push((place, row));
        }
    }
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
