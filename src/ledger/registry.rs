//! The list of all ledgers, by which one can be read and tidied after its rule is gone.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message;

use super::RowName;
use crate::algorithm::{Limit, StoredLimit};
use crate::rules::{Ledger, RuleSet};
use crate::store::billing::{Row, RowId};
use crate::store::{
    Action, Charge, Check, Companion, CounterKey, Failure, MeterId, Retention, Role, Store,
};
use crate::time::Micros;

/// The table that has each ledger's [`Book`] under its ID.
pub const TABLE: &str = "ledgers";
/// A ledger's rows are spread over this many tables.
pub const PARTITIONS: usize = 64;
/// The value of [`Book::carried_over_at`] until that has been done.
pub const NOT_YET: Micros = Micros::MAX;

/// A digest of a domain and the name of one of its limits.
pub type LedgerId = [u8; 9];

/// All that is known of a ledger, apart from its rows. Its protobuf encoding is the stored form.
#[derive(Clone, PartialEq, Message)]
pub struct Book {
    #[prost(string, tag = "1")]
    pub domain: String,
    #[prost(string, tag = "2")]
    pub name: String,
    /// The name that its rows are stored under, which is the one that it had first.
    #[prost(string, tag = "3")]
    pub first_name: String,
    #[prost(uint32, tag = "4")]
    pub keep: u32,
    #[prost(uint32, repeated, tag = "5")]
    pub log_at: Vec<u32>,
    #[prost(message, required, tag = "6")]
    pub limit: StoredLimit,
    /// How long after a period's end its reservations can still be settled.
    #[prost(uint64, tag = "7")]
    pub reservation_timeout: Micros,
    #[prost(string, repeated, tag = "8")]
    pub secret_keys: Vec<String>,
    #[prost(uint64, tag = "9")]
    pub began: Micros,
    /// For each partition, a time at which it had been written. One that shows an earlier time has lost writes.
    #[prost(uint64, repeated, tag = "10")]
    pub marks: Vec<Micros>,
    /// When its rows in the form `l1` had all been carried over, or 0 if it had none.
    #[prost(uint64, tag = "11")]
    pub carried_over_at: Micros,
    #[prost(bool, tag = "12")]
    pub is_dry_run: bool,
}

impl Book {
    /// The ledgers of a rule set, as they would be if they began `now`.
    pub fn all_in(rules: &RuleSet, now: Micros) -> Vec<Self> {
        let mut books = Vec::<Self>::new();
        for rule in rules.rules() {
            for (limit, ledger) in rule
                .limits()
                .iter()
                .filter_map(|limit| Some((limit, limit.ledger.as_deref()?)))
            {
                let settings = rules.clients_or_secrets(rule.domain.as_bytes());
                books.push(Self {
                    domain: rule.domain.to_string(),
                    name: ledger.name.to_string(),
                    first_name: limit.renamed_from.as_deref().unwrap_or(&ledger.name).into(),
                    keep: ledger.keep.into(),
                    log_at: ledger.log_at.to_vec(),
                    limit: (&limit.limit).into(),
                    reservation_timeout: rule.reservation_timeout,
                    secret_keys: settings
                        .secret_keys
                        .iter()
                        .map(|key| key.to_string())
                        .collect(),
                    began: now,
                    marks: vec![0; PARTITIONS],
                    carried_over_at: NOT_YET,
                    is_dry_run: limit.dry_run,
                });
            }
        }
        // Rules can share a ledger, which then waits for the longest of their reservations.
        books.sort_by(|one, other| {
            (&one.domain, &one.name, other.reservation_timeout).cmp(&(
                &other.domain,
                &other.name,
                one.reservation_timeout,
            ))
        });
        books.dedup_by(|one, other| one.id() == other.id());
        books
    }

    pub fn id(&self) -> LedgerId {
        Ledger::id_of(&self.domain, &self.name)
    }

    /// The ID under which its rows and its gaps are stored.
    pub fn storage_id(&self) -> LedgerId {
        Ledger::id_of(&self.domain, &self.first_name)
    }

    pub fn table(&self, partition: usize) -> String {
        format!(
            "rows {partition} {} {}{}",
            self.domain.len(),
            self.domain,
            self.first_name
        )
    }

    pub fn partition_of(row: &RowId) -> usize {
        usize::from(row[0]) % PARTITIONS
    }

    pub fn is_secret_key(&self, key: &[u8]) -> bool {
        self.secret_keys.iter().any(|known| known.as_bytes() == key)
    }

    /// The quota as its rule has it.
    pub fn quota(&self) -> Option<Limit> {
        self.limit.limit()
    }

    /// A check that only reads the quota's counter for a row, if the row says whose that is.
    pub fn counter_of(&self, row: &Row) -> Option<Check> {
        let (limit, subject) = (self.quota()?, RowName::in_header(&row.header).1?);
        let meter = MeterId::of(&limit);
        let key = CounterKey::new(
            subject,
            if self.is_dry_run {
                meter.companion(Companion::DryRun)
            } else {
                meter
            },
        );
        Some(Check {
            retention: Retention::Quota,
            ..Check::new(key, limit, Action::Take(Charge::Never), 0, Role::Advisory)
        })
    }

    /// How long a row is kept after its last period. Months are longer than their unit, and can run on.
    pub fn retention(&self) -> Micros {
        let window = self.quota().map_or(0, |limit| limit.window);
        (u64::from(self.keep) + 2)
            .saturating_mul(window + window / 16)
            .min(1 << 51)
            + self.reservation_timeout
    }

    /// Takes in the history that another copy knows, and keeps its own settings.
    pub fn learn(&mut self, other: &Self) {
        self.first_name.clone_from(&other.first_name);
        self.began = self.began.min(other.began);
        self.carried_over_at = self.carried_over_at.min(other.carried_over_at);
        for (mark, other) in self.marks.iter_mut().zip(&other.marks) {
            *mark = (*mark).max(*other);
        }
    }

    pub fn from_stored(stored: &Bytes) -> Option<Self> {
        Self::decode(&stored[..])
            .ok()
            .filter(|book| book.marks.len() == PARTITIONS)
    }

    pub async fn read(store: &Store, id: LedgerId) -> Result<Option<Self>, Failure> {
        Ok(Self::from_stored(
            &store.tables.get_one(TABLE, id.to_vec()).await?,
        ))
    }

    /// Every ledger, apart from those that have been renamed, whose rows go by the new name.
    pub async fn read_current(store: &Store) -> Result<Vec<Self>, Failure> {
        let mut books = Self::read_all(store).await?;
        let former: Vec<_> = books
            .iter()
            .filter(|book| book.name != book.first_name)
            .map(Self::storage_id)
            .collect();
        books.retain(|book| !former.contains(&book.id()));
        Ok(books)
    }

    pub async fn read_all(store: &Store) -> Result<Vec<Self>, Failure> {
        let mut books = Vec::new();
        store
            .tables
            .visit(TABLE, |(_, stored)| {
                books.extend(Self::from_stored(&stored))
            })
            .await?;
        books.sort_by_key(Self::id);
        books.dedup_by_key(|book| book.id());
        Ok(books)
    }
}

/// Brings these books and the store's copies of them up to date with each other. Returns false if another replica
/// was doing the same, and so the store's were not written.
pub async fn exchange(store: &Store, books: &mut [&mut Arc<Book>]) -> Result<bool, Failure> {
    // A ledger that is new under its name goes on from the one that it was renamed from.
    let fields = books
        .iter()
        .flat_map(|book| [book.id(), book.storage_id()])
        .map(|id| id.to_vec().into());
    let stored = store.tables.get(TABLE, fields.collect()).await?;
    let (mut expected, mut changes) = (Vec::new(), Vec::new());
    for (book, [own, former]) in books.iter_mut().zip(stored.as_chunks().0) {
        if let Some(known) = Book::from_stored(own).or_else(|| Book::from_stored(former)) {
            Arc::make_mut(book).learn(&known);
        }
        let (field, new) = (
            Bytes::from(book.id().to_vec()),
            Bytes::from(book.encode_to_vec()),
        );
        if new != own {
            expected.push((field.clone(), own.clone()));
            changes.push((field, new));
        }
    }
    Ok(changes.is_empty() || store.tables.write(TABLE, expected, changes).await?)
}
