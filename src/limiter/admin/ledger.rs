//! Lists a ledger.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use smallvec::smallvec;

use super::Admin;
use crate::algorithm::{Alignment, Limit, Period as CalendarPeriod, SHOWN_AS_UNLIMITED};
use crate::clients::unknown;
use crate::ledger::{Account, Book, Cursor, Gap, RowName, period_before, usual_period};
use crate::limiter::call::MaskedIdentity;
use crate::limiter::plan::{Plan, Purpose};
use crate::limiter::{ActiveRules, Api, Call, Descriptor, Error};
use crate::rules::{ClientId, Ledger};
use crate::store::billing::{NO_NUMBER, Period, Row};
use crate::time::Micros;

const DEFAULT_PAGE: usize = 1000;
const MAX_PAGE: usize = 10_000;
/// A page ends after this much text, even if it is not full.
const MAX_PAGE_BYTES: usize = 2 << 20;
/// What a line takes in an answer, apart from its entries.
const BYTES_PER_LINE: usize = 200;

#[derive(Clone, Debug, Default)]
pub struct LedgerQuery {
    pub domain: String,
    pub limit: String,
    pub periods_ago: u32,
    /// Only the clients that have used at least this much of their size are listed.
    pub min_percent: f64,
    /// Only this client is listed, with all its periods.
    pub entries: Vec<(String, String)>,
    /// With either of these, the periods that ended from the first and before the second are listed.
    pub ended_from: Option<Micros>,
    pub ended_to: Option<Micros>,
    /// Unless it is zero, only this many of the largest lines are listed.
    pub top: usize,
    /// Zero stands for the default.
    pub page_size: usize,
    pub page_token: String,
}

#[derive(Debug, Default)]
pub struct LedgerListing {
    pub lines: Vec<LedgerLine>,
    /// It is empty on the last page.
    pub next_page_token: String,
    /// The gaps that overlap a listed period.
    pub gaps: Vec<Gap>,
}

/// One client's bill for one period.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LedgerLine {
    pub name: RowName,
    pub start: Micros,
    pub end: Micros,
    pub used: u64,
    pub from_credit: u64,
    pub overage: u64,
    pub size: u64,
    pub is_unlimited: bool,
    pub plan: String,
    /// Nothing more will be billed to it.
    pub is_final: bool,
}

/// One listing under way.
struct Listing<'a> {
    admin: &'a Admin<'a>,
    active: Arc<ActiveRules>,
    query: &'a LedgerQuery,
    book: Book,
    quota: Limit,
    now: Micros,
    /// Every replica has reported up to this time.
    through: Micros,
}

impl LedgerQuery {
    fn has_range(&self) -> bool {
        self.ended_from.is_some() || self.ended_to.is_some()
    }

    fn check(&self, book: &Book) -> Result<(), Error> {
        let problem = if self.periods_ago > book.keep {
            format!(
                "`periods_ago` may be at most {}, which is this ledger's `keep`",
                book.keep
            )
        } else if !(0.0..f64::INFINITY).contains(&self.min_percent) {
            "`min_percent` must be a number from 0".into()
        } else if self.periods_ago > 0 && self.has_range() {
            "`periods_ago` cannot go with `ended_from` or `ended_to`".into()
        } else if self
            .ended_from
            .zip(self.ended_to)
            .is_some_and(|(from, to)| from >= to)
        {
            "`ended_from` must be before `ended_to`".into()
        } else if self.top > MAX_PAGE {
            format!("`top` may be at most {MAX_PAGE}")
        } else {
            return Ok(());
        };
        Err(Error::BadRequest(problem))
    }
}

impl Admin<'_> {
    pub async fn ledger(&self, query: &LedgerQuery) -> Result<LedgerListing, Error> {
        let (ledgers, active) = (&self.limiter.ledgers, self.limiter.active()?);
        let cursor = parse_token(&query.page_token)?;
        if let Some(records) = active.records(&query.domain) {
            records.first_read(None).await?;
        }
        if query.page_token.is_empty() {
            ledgers.catch_up().await?;
        }
        let book = ledgers
            .book(Ledger::id_of(&query.domain, &query.limit))
            .await?;
        let Some((quota, book)) = book.and_then(|book| Some((book.quota()?, book))) else {
            let names = active
                .settings_of(&query.domain)?
                .ledgers
                .keys()
                .map(|name| &**name);
            return Err(Error::BadRequest(format!(
                "`limit`: {}",
                unknown("ledger", &query.limit, names)
            )));
        };
        query.check(&book)?;
        let coverage = ledgers.coverage(&book).await?;
        let listing = Listing {
            admin: self,
            active,
            query,
            book,
            quota,
            now: self.limiter.store.now(),
            through: coverage.through,
        };
        let (lines, next) = if !query.entries.is_empty() {
            (listing.one_client().await?, None)
        } else if query.top > 0 {
            (listing.largest().await?, None)
        } else {
            listing.page(cursor).await?
        };
        let (start, end) = listing.span(&lines);
        let gaps = coverage
            .gaps
            .into_iter()
            .filter(|gap| gap.overlaps(start, end));
        Ok(LedgerListing {
            gaps: gaps
                .map(|gap| Gap {
                    from: if gap.from == 0 { start } else { gap.from },
                    ..gap
                })
                .collect(),
            lines,
            next_page_token: next.map(token).unwrap_or_default(),
        })
    }
}

impl Listing<'_> {
    async fn page(&self, cursor: Cursor) -> Result<(Vec<LedgerLine>, Option<Cursor>), Error> {
        let page_size = if self.query.page_size == 0 {
            DEFAULT_PAGE
        } else {
            self.query.page_size.min(MAX_PAGE)
        };
        let pick = |row| Some(self.lines(row)).filter(|lines| !lines.is_empty());
        let rows = self
            .admin
            .limiter
            .ledgers
            .rows(&self.book, cursor, page_size + 1, pick)
            .await?;
        let (mut lines, mut bytes, mut last) = (Vec::new(), 0, cursor);
        for (place, of_row) in rows {
            if !lines.is_empty()
                && (lines.len() + of_row.len() > page_size || bytes > MAX_PAGE_BYTES)
            {
                return Ok((lines, Some(last)));
            }
            bytes += of_row.len() * (BYTES_PER_LINE + of_row[0].name.0.len());
            lines.extend(of_row);
            last = place;
        }
        Ok((lines, None))
    }

    async fn largest(&self) -> Result<Vec<LedgerLine>, Error> {
        let mut largest = BTreeMap::new();
        self.admin
            .limiter
            .ledgers
            .visit_rows(&self.book, |id, row| {
                for line in self.lines(row) {
                    largest.insert((Reverse(line.used), id, line.start), line);
                    if largest.len() > self.query.top {
                        largest.pop_last();
                    }
                }
            })
            .await?;
        Ok(largest.into_values().collect())
    }

    /// The entries may be as a call has them, or as a row shows them.
    async fn one_client(&self) -> Result<Vec<LedgerLine>, Error> {
        let entries = || {
            self.query
                .entries
                .iter()
                .map(|(key, value)| (key.as_bytes(), value.as_bytes()))
        };
        let of_call = self
            .account(Descriptor::new(entries(), 0), None)
            .map(|account| account.name);
        let as_shown = RowName::new(
            entries().map(|(key, value)| (key, value, ClientId::parse(value).is_some())),
        );
        for name in of_call.into_iter().chain([
            RowName::new(entries().map(|(key, value)| (key, value, false))),
            as_shown,
        ]) {
            if let Some(row) = self.admin.limiter.ledgers.row(&self.book, &name).await? {
                return Ok(self.lines(row));
            }
        }
        Ok(Vec::new())
    }

    /// The row's periods that the query asks for.
    fn lines(&self, mut row: Row) -> Vec<LedgerLine> {
        let (query, now) = (self.query, self.now);
        // A key may have become secret since the row was written.
        let name = RowName::in_header(&row.header)
            .0
            .masked(|key| self.book.is_secret_key(key));
        row.end_overlaps();
        let changed = self.last_change(&name);
        let account_at = |time| {
            self.account(
                Descriptor {
                    masked_identity: Some(MaskedIdentity::NOTHING),
                    ..Descriptor::new(name.entries(), 0)
                },
                Some(time),
            )
        };
        let own = changed.and_then(|_| account_at(now));
        let limit = own.as_ref().map_or(&self.quota, |account| &account.limit);
        if let Some(newest) = row.periods.first_mut()
            && let Some(changed) = changed
        {
            follow_new_billing(newest, limit, now);
            if (newest.stamp..newest.end).contains(&changed)
                && let Some(account) = account_at(changed)
            {
                (newest.size, newest.plan) = (account.stored_size(), account.plan);
            }
        }
        let mut periods: Vec<_> = row
            .periods
            .iter()
            .filter(|period| period.end + self.book.retention() > now)
            .collect();
        if query.has_range() {
            periods.retain(|period| {
                (query.ended_from.unwrap_or(0)..query.ended_to.unwrap_or(now + 1))
                    .contains(&period.end)
            });
        } else if query.entries.is_empty() || query.periods_ago > 0 {
            periods = period_before(&row.periods, limit, query.periods_ago, now)
                .into_iter()
                .collect();
        }
        let is_listed = |line: &LedgerLine| {
            line.used > 0 && (line.used as f64) * 100.0 >= query.min_percent * line.size as f64
        };
        periods
            .into_iter()
            .map(|period| self.line(&name, period))
            .filter(is_listed)
            .collect()
    }

    fn line(&self, name: &RowName, period: &Period) -> LedgerLine {
        let is_unlimited = period.size == NO_NUMBER;
        LedgerLine {
            name: name.clone(),
            start: period.start,
            end: period.end,
            used: period.billed(),
            from_credit: period.from_credit.max(0) as u64,
            overage: self.overage(period),
            size: if is_unlimited {
                SHOWN_AS_UNLIMITED
            } else {
                period.size
            },
            is_unlimited,
            plan: String::from_utf8_lossy(&period.plan).into(),
            is_final: period.end + self.book.reservation_timeout < self.through,
        }
    }

    /// A grant or an upgrade makes room for hits that were overage when they came, and they are not billed twice.
    fn overage(&self, period: &Period) -> u64 {
        let beyond = period
            .billed()
            .saturating_sub(period.size + period.from_credit.max(0) as u64);
        // Under `sync`, no replica knew which of its calls were beyond the size.
        if self.quota.sync.is_some() {
            beyond
        } else {
            beyond.min(period.overage.max(0) as u64)
        }
    }

    /// When the record of one of the entries was last changed, if any has a record.
    fn last_change(&self, name: &RowName) -> Option<Micros> {
        let records = self.active.records(&self.query.domain)?;
        name.ids()
            .filter_map(|id| records.item(id))
            .map(|item| item.changed)
            .max()
    }

    /// The account that a call with this descriptor has in the ledger, by its records as of `time`.
    fn account<'a>(&'a self, descriptor: Descriptor<'a>, time: Option<Micros>) -> Option<Account> {
        let limiter = self.admin.limiter;
        let call = Call {
            api: Api::Direct,
            domain: self.query.domain.as_bytes(),
            descriptors: smallvec![descriptor],
        };
        let plan = Plan::new(
            self.active.clone(),
            &limiter.settings,
            &limiter.store,
            &call,
            Purpose::Usage,
            time,
        )
        .ok()?;
        let mut accounts = plan.limits.into_iter().filter_map(|limit| limit.account);
        let id = self.book.id();
        accounts
            .find(|account| account.ledger == id)
            .map(Arc::unwrap_or_clone)
    }

    fn has_own_periods(&self) -> bool {
        let is_billable = self.quota.calendar().is_some_and(|calendar| {
            matches!(
                calendar.period,
                CalendarPeriod::Month | CalendarPeriod::Year
            )
        });
        self.quota.alignment == Alignment::FirstCall
            || (is_billable
                && self
                    .active
                    .records(&self.query.domain)
                    .is_some_and(|records| records.has_billing_days()))
    }

    /// The time that the listing is about. A gap there may hide a client that has no line at all.
    fn span(&self, lines: &[LedgerLine]) -> (Micros, Micros) {
        let query = self.query;
        let asked = if query.has_range() {
            let (from, to) = (
                query.ended_from.unwrap_or(0),
                query.ended_to.unwrap_or(self.now + 1).min(self.now + 1),
            );
            let first_start = if query.ended_from.is_some() {
                usual_period(&self.quota, 0, from.saturating_sub(1)).0
            } else {
                0
            };
            if self.has_own_periods() {
                // A client's own period may have ended at any time in the range. A calendar's is up to a tenth longer than its window.
                Some((from.saturating_sub(self.quota.window / 10 * 11), to)).filter(|_| from < to)
            } else {
                Some((first_start, self.quota.window_start(to - 1)))
                    .filter(|(start, end)| start < end)
            }
        } else {
            Some(usual_period(&self.quota, query.periods_ago, self.now))
                .filter(|_| query.entries.is_empty() || lines.is_empty())
        };
        let spans = lines.iter().map(|line| (line.start, line.end)).chain(asked);
        spans
            .reduce(|one, other| (one.0.min(other.0), one.1.max(other.1)))
            .unwrap_or_default()
    }
}

/// A period may have run on to a new billing day, or been cut short, without a call to note that in the row.
fn follow_new_billing(period: &mut Period, limit: &Limit, now: Micros) {
    let billing = limit.calendar().and_then(|calendar| calendar.billing);
    match billing.map(|billing| (billing.anchor, billing.changed)) {
        Some((Some(anchor), _)) if period.start < anchor => period.end = period.end.min(anchor),
        Some((None, Some(changed))) if (period.start..period.end).contains(&changed) => {
            period.end = limit.spent_window_end(period.end, now.min(period.end - 1))
        }
        _ => {}
    }
}

fn token(cursor: Cursor) -> String {
    URL_SAFE_NO_PAD.encode([&[cursor.partition][..], &cursor.after].concat())
}

fn parse_token(token: &str) -> Result<Cursor, Error> {
    if token.is_empty() {
        return Ok(Cursor::default());
    }
    let bytes = URL_SAFE_NO_PAD.decode(token).unwrap_or_default();
    let cursor = bytes.split_first().and_then(|(&partition, after)| {
        Some(Cursor {
            partition,
            after: after.try_into().ok()?,
        })
    });
    cursor.ok_or_else(|| Error::BadRequest("`page_token` is not one that an answer gave".into()))
}
