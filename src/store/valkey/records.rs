//! Clients' records in Valkey. `lua/records.lua` has the stored form.

use std::sync::LazyLock;

use bytes::{Buf, Bytes};

use super::Valkey;
use super::connection::{Value, into_bytes};
use super::control::{WhenSplit, malformed_reply};
use super::keys::domain_key;
use super::script::Script;
use crate::store::records::{
    Bucket, Changes, LogPosition, RecordId, RecordWrite, Records, Written, bucket_of,
};
use crate::store::{Answer, Failure};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/records.lua")));

/// The version of the stored form, which is part of each key.
const VERSION: &str = "r1:";
const BUCKETS_PER_SCAN: usize = 128;

impl Records for Valkey {
    fn changes<'a>(&'a self, domain: &'a str, since: &'a LogPosition) -> Answer<'a, Changes> {
        let arguments = vec![
            since.epoch.clone(),
            since.write.to_string().into(),
            since.token.clone(),
        ];
        Box::pin(async move {
            let mut reply = self
                .run_on_records(domain, "changes", &[], arguments)
                .await?;
            let position = LogPosition {
                epoch: reply.bytes()?,
                write: reply.number()?,
                token: reply.bytes()?,
            };
            let ids = reply.bytes().ok().map(|ids| ids.as_chunks().0.to_vec());
            let has_more = reply.number().is_ok_and(|writes_left| writes_left > 0);
            Ok(Changes {
                position,
                ids,
                has_more,
            })
        })
    }

    fn read<'a>(&'a self, domain: &'a str, ids: &'a [RecordId]) -> Answer<'a, Vec<Bytes>> {
        let arguments = ids.iter().map(|id| Bytes::copy_from_slice(id)).collect();
        let buckets: Vec<_> = ids.iter().map(bucket_of).collect();
        Box::pin(async move {
            let mut reply = self
                .run_on_records(domain, "read", &buckets, arguments)
                .await?;
            ids.iter().map(|_| reply.bytes()).collect()
        })
    }

    fn scan<'a>(&'a self, domain: &'a str, buckets: &'a [usize]) -> Answer<'a, Vec<Bucket>> {
        Box::pin(async move {
            let first_few = &buckets[..buckets.len().min(BUCKETS_PER_SCAN)];
            let reply = self
                .run_on_records(domain, "scan", first_few, Vec::new())
                .await?;
            let buckets: Option<Vec<_>> = reply
                .0
                .map(|text| decode_bucket(into_bytes(text)))
                .collect();
            buckets
                .filter(|buckets| !buckets.is_empty())
                .ok_or_else(malformed_reply)
        })
    }

    fn lengths<'a>(&'a self, domain: &'a str, buckets: &'a [usize]) -> Answer<'a, Vec<usize>> {
        Box::pin(async move {
            let mut reply = self
                .run_on_records(domain, "lengths", buckets, Vec::new())
                .await?;
            buckets
                .iter()
                .map(|_| Ok(reply.number()? as usize))
                .collect()
        })
    }

    fn write<'a>(
        &'a self,
        domain: &'a str,
        writes: &'a [RecordWrite],
    ) -> Answer<'a, Option<Written>> {
        let token = Bytes::copy_from_slice(&fastrand::u64(..).to_le_bytes());
        let mut arguments = vec![token.clone()];
        for write in writes {
            arguments.extend([
                Bytes::copy_from_slice(&write.id),
                write.old.clone(),
                write.new.clone(),
            ]);
        }
        let buckets: Vec<_> = writes.iter().map(|write| bucket_of(&write.id)).collect();
        Box::pin(async move {
            let mut reply = self
                .run_on_records(domain, "write", &buckets, arguments)
                .await?;
            let Ok(epoch) = reply.bytes() else {
                return Ok(None);
            };
            let after = LogPosition {
                epoch,
                write: reply.number()?,
                token,
            };
            let before = LogPosition {
                epoch: after.epoch.clone(),
                write: after.write.saturating_sub(1),
                token: reply.bytes()?,
            };
            Ok(Some(Written { before, after }))
        })
    }
}

impl Valkey {
    /// The gaps of the domain's ledgers in the form `l1`, or `None` if it has never had any such ledger here.
    pub(super) async fn old_gaps(&self, domain: &str) -> Result<Option<Bytes>, Failure> {
        // Such ledgers could not be kept on a store that ignores hash tags.
        if self
            .context
            .capabilities()
            .is_some_and(|found| found.reach() == super::Reach::OneKey)
        {
            return Ok(None);
        }
        Ok(self
            .run_on_records(domain, "old_gaps", &[], Vec::new())
            .await?
            .bytes()
            .ok())
    }

    async fn run_on_records(
        &self,
        domain: &str,
        operation: &'static str,
        buckets: &[usize],
        arguments: Vec<Bytes>,
    ) -> Result<Reply, Failure> {
        let prefix = domain_key(&self.context.settings.key_prefix, domain, VERSION);
        let names = ["state".to_owned(), "log".to_owned()]
            .into_iter()
            .chain(buckets.iter().map(usize::to_string));
        let keys = names
            .map(|name| [&prefix[..], name.as_bytes()].concat().into())
            .collect();
        let arguments = [vec![operation.into()], arguments].concat();
        let reply = self
            .run_script(&SCRIPT, keys, arguments, WhenSplit::Wait)
            .await?;
        Ok(Reply(reply.into_array().into_iter()))
    }
}

/// The items of a script's reply.
struct Reply(std::vec::IntoIter<Value>);

impl Reply {
    fn bytes(&mut self) -> Result<Bytes, Failure> {
        self.0.next().map(into_bytes).ok_or_else(malformed_reply)
    }

    fn number(&mut self) -> Result<u64, Failure> {
        self.0
            .next()
            .and_then(|item| item.as_u64())
            .ok_or_else(malformed_reply)
    }
}

fn decode_bucket(mut text: Bytes) -> Option<Bucket> {
    let mut records = Vec::new();
    while !text.is_empty() {
        let mut id = RecordId::default();
        text.try_copy_to_slice(&mut id).ok()?;
        let length = text
            .try_get_u16_le()
            .ok()
            .map(usize::from)
            .filter(|&length| length <= text.len())?;
        records.push((id, text.split_to(length)));
    }
    Some(records)
}
