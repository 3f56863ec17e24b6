//! Lists a ledger, and reports the counts that cross its thresholds.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use smallvec::smallvec;

use super::active::ActiveRules;
use super::call::StandIn;
use super::naming::entries_of_row;
use super::plan::{MatchedLimit, Plan, Purpose};
use super::{Api, Call, Descriptor, Error, Limiter};
use crate::algorithm::{Alignment, Limit};
use crate::clients::unknown;
use crate::rules::{Ledger, Masked, show_descriptor};
use crate::store::{LedgerCursor, LedgerId, LedgerPeriod, LedgerRow, Reading};
use crate::telemetry::Metrics;
use crate::time::Micros;

const DEFAULT_PAGE: usize = 1000;
const MAX_PAGE: usize = 10_000;
/// Rows are read this many at a time, so that a listing holds little memory and gives way to other work.
const ROWS_PER_READ: usize = 1000;
/// A page ends after this many rows have been read or this much text has been found, even if it is not full.
const MAX_ROWS_READ: usize = 100_000;
const MAX_PAGE_BYTES: usize = 1 << 20;
/// What a line takes in an answer, apart from its name.
const BYTES_PER_LINE: usize = 100;

#[derive(Clone, Debug, Default)]
pub struct LedgerQuery {
    pub domain: String,
    pub limit: String,
    pub periods_ago: u32,
    /// Only the clients that have used at least this much of their size are listed.
    pub min_percent: f64,
    /// Zero stands for the default.
    pub page_size: usize,
    pub page_token: String,
}

#[derive(Debug, Default)]
pub struct LedgerListing {
    pub lines: Vec<LedgerLine>,
    /// It is empty on the last page.
    pub next_page_token: String,
    pub incomplete: bool,
}

#[derive(Debug)]
pub struct LedgerLine {
    pub entries: Vec<(Vec<u8>, Vec<u8>)>,
    pub period: LedgerPeriod,
}

impl Limiter {
    pub async fn ledger(&self, query: &LedgerQuery) -> Result<LedgerListing, Error> {
        let active = self.active()?;
        let (limit, ledger) = find(&active, query)?;
        let records = active.records(&query.domain).ok_or(Error::NoRules)?;
        records.first_read(None).await?;
        let mut cursor = parse_token(&query.page_token)?;
        let page_size = if query.page_size == 0 {
            DEFAULT_PAGE
        } else {
            query.page_size.min(MAX_PAGE)
        };
        let (id, now) = (LedgerId(ledger.id), self.store.now());

        let mut listing = LedgerListing::default();
        let (mut start, mut end) = usual_period(limit, query.periods_ago, now);
        let (mut rows_read, mut bytes, mut last_loss) = (0, 0, 0);
        let next = 'reading: loop {
            let page = self
                .store
                .read_ledger(id, limit.window, cursor, ROWS_PER_READ.min(page_size))
                .await?;
            last_loss = last_loss.max(page.last_loss);
            for (place, row) in page.rows {
                rows_read += 1;
                if let Some(line) = self.line(&active, &row, limit, query, now) {
                    if listing.lines.len() == page_size || bytes > MAX_PAGE_BYTES {
                        break 'reading Some(cursor);
                    }
                    (start, end) = (start.min(line.period.start), end.max(line.period.end));
                    bytes += BYTES_PER_LINE + row.name.len();
                    listing.lines.push(line);
                }
                cursor = place;
            }
            match page.next {
                Some(next) if rows_read < MAX_ROWS_READ && listing.lines.len() < page_size => {
                    cursor = next
                }
                next => break next,
            }
            tokio::task::yield_now().await;
        };
        let gaps = records.gaps().await?;
        listing.incomplete =
            last_loss > start || gaps.iter().any(|gap| gap.start < end && gap.end >= start);
        listing.next_page_token = next.map(token).unwrap_or_default();
        Ok(listing)
    }

    fn line(
        &self,
        active: &ActiveRules,
        row: &LedgerRow,
        usual: &Limit,
        query: &LedgerQuery,
        now: Micros,
    ) -> Option<LedgerLine> {
        let entries = entries_of_row(&row.name);
        let own = self.limit_of_row(&entries, query);
        let mut period = row.period(own.as_ref().unwrap_or(usual), query.periods_ago, now)?;
        if let Some(own) = own
            && query.periods_ago == 0
        {
            period.size = own.capacity;
        }
        if period.used == 0
            || (period.used as f64) * 100.0 < query.min_percent * f64::from(period.size)
        {
            return None;
        }
        // A key may have become secret since the row was written.
        let settings = active.client_settings(query.domain.as_bytes())?;
        let shown = |(key, value): (&[u8], &[u8])| {
            let descriptor = Descriptor {
                stand_in: Some(StandIn::NOTHING),
                ..Descriptor::new([(key, value)], 0)
            };
            let value = if settings.is_secret_key(key) {
                descriptor.id_of(settings, (key, value)).to_string().into()
            } else {
                value.to_vec()
            };
            (key.to_vec(), value)
        };
        Some(LedgerLine {
            entries: entries.into_iter().map(shown).collect(),
            period,
        })
    }

    /// The limit as it now is for the row's client, with its size and its billing day.
    fn limit_of_row(&self, entries: &[(&[u8], &[u8])], query: &LedgerQuery) -> Option<Limit> {
        let descriptor = Descriptor {
            stand_in: Some(StandIn::NOTHING),
            ..Descriptor::new(entries.iter().copied(), 0)
        };
        let call = Call {
            api: Api::Direct,
            domain: query.domain.as_bytes(),
            descriptors: smallvec![descriptor],
        };
        let mut limits = Plan::new(self, &call, Purpose::Usage)
            .ok()?
            .limits
            .into_iter();
        let keeps_ledger = |limit: &MatchedLimit| {
            limit
                .ledger
                .as_ref()
                .is_some_and(|ledger| *ledger.name == query.limit)
        };
        limits.find(keeps_ledger).map(|limit| limit.check.limit)
    }
}

fn find<'a>(
    active: &'a ActiveRules,
    query: &LedgerQuery,
) -> Result<(&'a Limit, &'a Ledger), Error> {
    let ledgers = &active.settings_of(&query.domain)?.ledgers;
    let found = ledgers.get(&*query.limit).and_then(|&(rule, position)| {
        let limit = active.rule(rule).limits().get(position)?;
        Some((&limit.limit, limit.ledger.as_deref()?))
    });
    let names = ledgers.keys().map(|name| &**name);
    let (limit, ledger) = found.ok_or_else(|| {
        Error::BadRequest(format!(
            "`limit`: {}",
            unknown("ledger", &query.limit, names)
        ))
    })?;
    if query.periods_ago > ledger.keep.into() {
        return Err(Error::BadRequest(format!(
            "`periods_ago` may be at most {}, which is this ledger's `keep`",
            ledger.keep
        )));
    }
    if !(0.0..f64::INFINITY).contains(&query.min_percent) {
        return Err(Error::BadRequest(
            "`min_percent` must be a number from 0".into(),
        ));
    }
    Ok((limit, ledger))
}

/// The start and the end of a period, for a client without a billing day.
fn usual_period(limit: &Limit, ago: u32, now: Micros) -> (Micros, Micros) {
    if limit.alignment == Alignment::FirstCall {
        return (
            now.saturating_sub((u64::from(ago) + 1) * limit.window),
            Micros::MAX,
        );
    }
    let time = (0..ago).fold(now, |time, _| limit.window_start(time).saturating_sub(1));
    (limit.window_start(time), limit.window_end(time))
}

fn token(cursor: LedgerCursor) -> String {
    URL_SAFE_NO_PAD.encode([&cursor.group.to_be_bytes()[..], &cursor.after].concat())
}

fn parse_token(token: &str) -> Result<LedgerCursor, Error> {
    if token.is_empty() {
        return Ok(LedgerCursor::default());
    }
    let bytes = URL_SAFE_NO_PAD.decode(token).unwrap_or_default();
    let cursor = bytes.split_first_chunk().and_then(|(group, after)| {
        Some(LedgerCursor {
            group: u32::from_be_bytes(*group),
            after: after.try_into().ok()?,
        })
    });
    cursor.ok_or_else(|| Error::BadRequest("`page_token` is not one that an answer gave".into()))
}

/// Reports each `log_at` percentage that this reading's charge crossed.
pub(super) fn log_thresholds(
    metrics: &Metrics,
    active: &ActiveRules,
    limit: &MatchedLimit,
    reading: &Reading,
) {
    let (Some(ledger), Some(row)) = (&limit.ledger, &limit.check.ledger) else {
        return;
    };
    for &percent in &ledger.log_at {
        let threshold = (u64::from(reading.capacity) * u64::from(percent)).div_ceil(100);
        if reading.before < threshold
            && threshold <= reading.after
            && !limit.check.limit.is_unlimited
        {
            let labels = [&*ledger.domain, &*ledger.name, &percent.to_string()];
            metrics.ledger_thresholds.with_label_values(&labels).inc();
            let settings = active.client_settings(ledger.domain.as_bytes());
            // A row has a secret value as its ID already.
            let client = Masked::new(entries_of_row(&row.name).into_iter(), |entry| {
                settings
                    .filter(|settings| !settings.is_secret_key(entry.0))
                    .map(|settings| settings.id_of(entry))
            });
            tracing::warn!(
                domain = &*ledger.domain,
                limit = &*ledger.name,
                client = show_descriptor(client.entries()),
                percent,
                used = reading.after,
                size = reading.capacity,
                "a client has reached a percentage of its quota"
            );
        }
    }
}

/// Notes that the store missed a charge to this limit, if it keeps a ledger.
pub(super) fn note_missed(active: &ActiveRules, limit: &MatchedLimit, now: Micros) {
    if let Some(ledger) = &limit.ledger
        && let Some(records) = active.records(&ledger.domain)
    {
        records.note_gap(now, now);
    }
}
