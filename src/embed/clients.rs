//! Clients' records and the ledger in the library.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::{Error, Limiter};
use crate::clients::{Change, ClientRef, OwnSize, Record, WriteMode, end_of};
use crate::limiter::{self, CreditOrder, GrantOrder, LedgerLine};
use crate::time::Micros;

/// Some fields of one client's record. Setting them keeps the record's other fields.
#[derive(Clone, Debug)]
pub struct ClientChange(Change);

/// A client's record, as it applies now.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Client {
    /// One of the domain's `client_keys`.
    pub key: String,
    /// A secret value is not kept.
    pub value: Option<String>,
    /// A digest of the key and the value, which is accepted in the place of the value.
    pub id: String,
    /// A name under the domain's `plans`.
    pub plan: Option<String>,
    /// The client's own sizes, by the limit's name. `None` is unlimited.
    pub sizes: BTreeMap<String, Option<u64>>,
    /// All of its calls are refused.
    pub blocked: bool,
    /// When the block ends.
    pub blocked_until: Option<SystemTime>,
    /// The day on which its calendar months start.
    pub billing_day: Option<u32>,
    /// Free text, for people.
    pub note: Option<String>,
}

/// Which rows of a ledger to list.
#[derive(Clone, Debug)]
pub struct LedgerQuery(limiter::LedgerQuery);

/// What one client has used in one period.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LedgerRow {
    /// The keys and values of its descriptor. A secret value is given as its ID.
    pub entries: Vec<(Vec<u8>, Vec<u8>)>,
    /// The hits of its allowed calls.
    pub used: u64,
    /// The limit's size for this client.
    pub size: u64,
    /// When the period started.
    pub period_start: SystemTime,
    /// When it ends.
    pub period_end: SystemTime,
    /// The part of `used` that came from credit.
    pub from_credit: u64,
    /// The part of `used` that came from overage.
    pub overage: u64,
    /// The client's plan at its last call.
    pub plan: Option<String>,
    /// Nothing more will be billed to this row.
    pub is_final: bool,
}

/// One page of a listing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Page<T> {
    /// A page may be short or empty before the last.
    pub items: Vec<T>,
    /// The token of the next page, unless this is the last.
    pub next: Option<String>,
    /// The ledger may lack some calls of these periods.
    pub incomplete: bool,
}

impl ClientChange {
    /// A change to the client that is this entry, which sets nothing yet.
    pub fn new(key: &str, value: &str) -> Self {
        Self(Change {
            client: client_ref(key, value),
            ..Change::default()
        })
    }

    /// Puts the client on one of the domain's `plans`.
    pub fn plan(mut self, name: impl Into<String>) -> Self {
        self.0.plan = Some(name.into());
        self
    }

    /// Gives one limit a size for this client alone, for good or `until` a time. A `size` of `None` is unlimited.
    pub fn size(
        mut self,
        limit: impl Into<String>,
        size: Option<u64>,
        until: Option<SystemTime>,
    ) -> Self {
        self.0.sizes.push(OwnSize {
            limit: limit.into(),
            hits: size,
            until: until.map(micros),
            ..OwnSize::default()
        });
        self
    }

    /// Refuses all of the client's calls, for good or `until` a time.
    pub fn block(mut self, until: Option<SystemTime>) -> Self {
        (self.0.blocked, self.0.blocked_until) = (Some(true), until.map(micros));
        self
    }

    /// Starts the client's calendar months on this day, from 1 to 31.
    pub fn billing_day(mut self, day: u32) -> Self {
        self.0.billing_day = Some(day);
        self
    }

    /// Sets the record's free text.
    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.0.note = Some(note.into());
        self
    }

    /// Removes a field, such as `plan`, `blocked` or `sizes.calls`.
    pub fn clear(mut self, field: impl Into<String>) -> Self {
        self.0.clear.push(field.into());
        self
    }
}

impl LedgerQuery {
    /// All the rows of the current period, for the limit that has this name.
    pub fn new(domain: impl Into<String>, limit: impl Into<String>) -> Self {
        Self(limiter::LedgerQuery {
            domain: domain.into(),
            limit: limit.into(),
            ..Default::default()
        })
    }

    /// Counts each client's own periods, from 0 for the current one.
    pub fn periods_ago(mut self, periods: u32) -> Self {
        self.0.periods_ago = periods;
        self
    }

    /// Leaves out the clients that have used less of their size.
    pub fn min_percent(mut self, percent: f64) -> Self {
        self.0.min_percent = percent;
        self
    }
}

impl Limiter {
    /// Changes up to 1,000 records. It makes all the changes or none.
    pub async fn set_clients(
        &self,
        domain: &str,
        changes: impl IntoIterator<Item = ClientChange>,
    ) -> Result<(), Error> {
        let changes: Vec<_> = changes.into_iter().map(|change| change.0).collect();
        self.admin()
            .set_clients(domain, &changes, WriteMode::Write)
            .await
            .map(drop)
            .map_err(Error::of)
    }

    /// The client's record, if it has one.
    pub async fn client(
        &self,
        domain: &str,
        key: &str,
        value: &str,
    ) -> Result<Option<Client>, Error> {
        match self.admin().client(domain, &client_ref(key, value)).await {
            Ok(record) => Ok(Some(Client::of(record))),
            Err(limiter::Error::NotFound(_)) => Ok(None),
            Err(error) => Err(Error::of(error)),
        }
    }

    /// Returns whether the client had a record.
    pub async fn delete_client(&self, domain: &str, key: &str, value: &str) -> Result<bool, Error> {
        self.admin()
            .delete_client(domain, &client_ref(key, value))
            .await
            .map_err(Error::of)
    }

    /// A page of the domain's records. `page` is `None` for the first.
    pub async fn list_clients(
        &self,
        domain: &str,
        page: Option<&str>,
    ) -> Result<Page<Client>, Error> {
        let listed = self
            .admin()
            .list_clients(domain, usize::MAX, page.unwrap_or_default())
            .await;
        let (records, next) = listed.map_err(Error::of)?;
        Ok(Page::new(
            records.into_iter().map(Client::of).collect(),
            next,
            false,
        ))
    }

    /// Adds `hits` to one fixed window of these entries until its period ends. Returns false, and changes
    /// nothing, if a grant with this `id` was made in this period or the one before.
    pub async fn grant(
        &self,
        domain: &str,
        entries: &[(&str, &str)],
        limit: &str,
        hits: u64,
        id: &str,
    ) -> Result<bool, Error> {
        let entries = entries
            .iter()
            .map(|&(key, value)| (key.into(), value.into()))
            .collect();
        let order = GrantOrder {
            domain: domain.into(),
            entries,
            limit: limit.into(),
            hits,
            id: id.into(),
            revoke: false,
        };
        let (_, is_new) = self.admin().grant(&order).await.map_err(Error::of)?;
        Ok(is_new)
    }

    /// Adds `amount` to a quota's balance, or takes that much back if it is negative, and returns the balance.
    /// A repeat with the same `id` changes nothing.
    pub async fn credit(
        &self,
        domain: &str,
        entries: &[(&str, &str)],
        limit: &str,
        amount: i64,
        id: &str,
    ) -> Result<i64, Error> {
        let entries = entries
            .iter()
            .map(|&(key, value)| (key.into(), value.into()))
            .collect();
        let order = CreditOrder {
            domain: domain.into(),
            entries,
            limit: limit.into(),
            amount,
            id: id.into(),
        };
        Ok(self.admin().credit(&order).await.map_err(Error::of)?.0)
    }

    /// Removes a client's record and every trace of its value.
    pub async fn erase_client(&self, domain: &str, key: &str, value: &str) -> Result<(), Error> {
        self.admin()
            .erase_client(domain, &client_ref(key, value))
            .await
            .map(drop)
            .map_err(Error::of)
    }

    /// A page of a ledger. `page` is `None` for the first.
    pub async fn ledger(
        &self,
        query: &LedgerQuery,
        page: Option<&str>,
    ) -> Result<Page<LedgerRow>, Error> {
        let query = limiter::LedgerQuery {
            page_token: page.unwrap_or_default().into(),
            ..query.0.clone()
        };
        let listing = self.admin().ledger(&query).await.map_err(Error::of)?;
        let row = |line: LedgerLine| LedgerRow {
            entries: line
                .name
                .entries()
                .map(|(key, value)| (key.into(), value.into()))
                .collect(),
            used: line.used,
            size: line.size,
            period_start: system_time(line.start),
            period_end: system_time(line.end),
            from_credit: line.from_credit,
            overage: line.overage,
            plan: Some(line.plan).filter(|plan| !plan.is_empty()),
            is_final: line.is_final,
        };
        Ok(Page::new(
            listing.lines.into_iter().map(row).collect(),
            listing.next_page_token,
            !listing.gaps.is_empty(),
        ))
    }
}

impl<T> Page<T> {
    fn new(items: Vec<T>, next: String, incomplete: bool) -> Self {
        Self {
            items,
            next: (!next.is_empty()).then_some(next),
            incomplete,
        }
    }
}

impl Client {
    fn of(Record { id, name, terms }: Record) -> Self {
        // The size in force comes last, so that it replaces a limit's others in the map.
        let mut sizes: Vec<_> = terms
            .sizes
            .iter()
            .filter(|size| !size.has_no_size)
            .collect();
        sizes.sort_by_key(|size| std::cmp::Reverse(end_of(size.until)));
        Self {
            key: name.key,
            value: name.value,
            id: id.to_string(),
            plan: terms.plan.clone(),
            sizes: sizes
                .into_iter()
                .map(|size| (size.limit.clone(), size.hits))
                .collect(),
            blocked: terms.blocked,
            blocked_until: terms.blocked_until.map(system_time),
            billing_day: terms.billing_day,
            note: terms.note.clone(),
        }
    }
}

fn client_ref(key: &str, value: &str) -> ClientRef {
    ClientRef {
        key: key.into(),
        value: Some(value.into()),
        id: None,
    }
}

fn micros(time: SystemTime) -> Micros {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_micros().try_into().unwrap_or(Micros::MAX)
}

fn system_time(time: Micros) -> SystemTime {
    UNIX_EPOCH + Duration::from_micros(time)
}
