//! Tables in Valkey. Each is one hash with no expiry, and `lua/tables.lua` works on it.

use std::sync::LazyLock;

use bytes::Bytes;
use futures_util::future::try_join_all;

use super::Valkey;
use super::connection::{Value, into_bytes};
use super::control::{WhenSplit, malformed_reply};
use super::keys::domain_key;
use super::script::Script;
use crate::store::billing::{Batch, MAX_ROWS, OldLedgerPage, Receipt, field_of};
use crate::store::{Answer, Failure, Field, Page, Tables};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/tables.lua")));

/// The version of the stored form, which is part of each key.
const VERSION: &str = "t1:";

impl Valkey {
    /// The key has a digest of the table's name, and its first word, which says what it holds.
    fn run_on_table(
        &self,
        table: &str,
        arguments: Vec<Bytes>,
    ) -> impl Future<Output = Result<Value, Failure>> + use<'_> {
        let kind = table.split(' ').next().unwrap_or_default();
        let key = domain_key(
            &self.context.settings.key_prefix,
            table,
            format_args!("{VERSION}{kind}"),
        );
        self.run_on_primary(&SCRIPT, vec![key], arguments, WhenSplit::Wait)
    }
}

impl Tables for Valkey {
    fn get(&self, table: &str, fields: Vec<Bytes>) -> Answer<'_, Vec<Bytes>> {
        let reply = self.run_on_table(table, [vec!["get".into()], fields].concat());
        Box::pin(async {
            Ok(reply
                .await?
                .into_array()
                .into_iter()
                .map(into_bytes)
                .collect())
        })
    }

    fn scan(&self, table: &str, cursor: Bytes) -> Answer<'_, Page> {
        let cursor = if cursor.is_empty() {
            "0".into()
        } else {
            cursor
        };
        let reply = self.run_on_table(table, vec!["scan".into(), cursor]);
        Box::pin(async {
            let mut items = reply.await?.into_array().into_iter().map(into_bytes);
            let next = items.next().ok_or_else(malformed_reply)?;
            Ok(Page {
                fields: std::iter::from_fn(|| Some((items.next()?, items.next()?))).collect(),
                next: Some(next).filter(|next| next != "0"),
            })
        })
    }

    fn write(&self, table: &str, expected: Vec<Field>, changes: Vec<Field>) -> Answer<'_, bool> {
        let mut arguments = vec!["write".into(), expected.len().to_string().into()];
        arguments.extend(
            expected
                .into_iter()
                .chain(changes)
                .flat_map(<[Bytes; 2]>::from),
        );
        let reply = self.run_on_table(table, arguments);
        Box::pin(async { Ok(reply.await?.as_i64() == Some(1)) })
    }

    fn bill(&self, table: &str, batch: Batch) -> Answer<'_, Receipt> {
        let arguments = vec![
            "bill".into(),
            Bytes::copy_from_slice(&batch.writer),
            field_of(&[batch.number, batch.time]),
            MAX_ROWS.to_string().into(),
            batch.entries,
        ];
        let reply = self.run_on_table(table, arguments);
        Box::pin(async { Receipt::decode(into_bytes(reply.await?)).ok_or_else(malformed_reply) })
    }

    fn evictions(&self) -> Answer<'_, Option<u64>> {
        let evicted = |stats: Option<String>| {
            stats?
                .lines()
                .find_map(|line| line.strip_prefix("evicted_keys:")?.parse::<u64>().ok())
        };
        Box::pin(async move {
            let primaries = self.topology.endpoints();
            let stats =
                try_join_all(primaries.iter().map(|primary| self.info(primary, "stats"))).await?;
            Ok(stats.into_iter().map(evicted).sum())
        })
    }

    fn read_old_ledger(
        &self,
        domain: &str,
        ledger: [u8; 9],
        cursor: usize,
    ) -> Answer<'_, Option<OldLedgerPage>> {
        Box::pin(self.read_old_rows(domain.to_owned(), ledger, cursor))
    }
}
