//! What a store does for the state that must last: named tables of fields, which never expire.

use bytes::Bytes;

use super::Answer;
use super::billing::{Batch, OldLedgerPage, Receipt};

/// A field's name and its value. An empty value stands for no field.
pub type Field = (Bytes, Bytes);

#[derive(Debug, Default)]
pub struct Page {
    pub fields: Vec<Field>,
    /// Where to go on, unless this was the end.
    pub next: Option<Bytes>,
}

/// A table is in one place, so each of these is one atomic step.
pub trait Tables: Send + Sync {
    /// The value of each field.
    fn get(&self, table: &str, fields: Vec<Bytes>) -> Answer<'_, Vec<Bytes>>;

    /// Some fields from `cursor` on, which is empty at first. They have no order, and one may come twice.
    fn scan(&self, table: &str, cursor: Bytes) -> Answer<'_, Page>;

    /// Makes the `changes` if every field in `expected` has that value, and says whether it did.
    fn write(&self, table: &str, expected: Vec<Field>, changes: Vec<Field>) -> Answer<'_, bool>;

    /// Adds a batch to a partition of a ledger, if it has its writer's next number.
    fn bill(&self, table: &str, batch: Batch) -> Answer<'_, Receipt>;

    /// Overwrites what a file of this process still holds of the values that were removed.
    fn scrub(&self) -> Answer<'_, ()> {
        Box::pin(std::future::ready(Ok(())))
    }

    /// How many keys the store has evicted since it started, or `None` if it will not say.
    fn evictions(&self) -> Answer<'_, Option<u64>>;

    /// Some of the rows that a ledger has in the form `l1`, from `cursor` on. It is `None` if the domain has never
    /// had such rows in this store.
    fn read_old_ledger(
        &self,
        domain: &str,
        ledger: [u8; 9],
        cursor: usize,
    ) -> Answer<'_, Option<OldLedgerPage>>;
}

impl dyn Tables {
    pub async fn get_one(
        &self,
        table: &str,
        field: impl Into<Bytes>,
    ) -> Result<Bytes, super::Failure> {
        Ok(self
            .get(table, vec![field.into()])
            .await?
            .pop()
            .unwrap_or_default())
    }

    /// Calls `visit` with every field of a table.
    pub async fn visit(
        &self,
        table: &str,
        mut visit: impl FnMut(Field),
    ) -> Result<(), super::Failure> {
        let mut cursor = Some(Bytes::new());
        while let Some(from) = cursor {
            let page = self.scan(table, from).await?;
            page.fields.into_iter().for_each(&mut visit);
            cursor = page.next;
        }
        Ok(())
    }
}
