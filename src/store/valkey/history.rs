//! The refusal history in Valkey. `lua/history.lua` has the arguments and the stored form.

use std::sync::LazyLock;

use bytes::Bytes;

use super::Valkey;
use super::script::Script;
use crate::store::history::{
    HistoryKey, HistoryShards, KEPT_MS, MAX_SHARD_BYTES, MAX_SHARD_CLIENTS, Saved, ShardReading,
    Update,
};
use crate::store::{Answer, Failure};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/history.lua")));

/// The names of a shard's keys, which start with the version of the stored form.
const KEYS: [&str; 2] = ["h1:values", "h1:ranks"];

impl HistoryShards for Valkey {
    fn read<'a>(&'a self, shard: usize, keys: &'a [HistoryKey]) -> Answer<'a, ShardReading> {
        let arguments = ["read".into()]
            .into_iter()
            .chain(keys.iter().copied().map(id))
            .collect();
        Box::pin(async move { run(self, shard, arguments).await.map(reading) })
    }

    fn highest(&self, shard: usize, count: usize) -> Answer<'_, ShardReading> {
        let arguments = vec!["highest".into(), number(count as u64)];
        Box::pin(async move { run(self, shard, arguments).await.map(reading) })
    }

    fn all(&self, shard: usize) -> Answer<'_, Vec<(HistoryKey, Saved)>> {
        let pair = |[id, value]: &[Bytes; 2]| {
            Some((
                HistoryKey(u128::from_be_bytes(id[..].try_into().ok()?)),
                Saved(value.clone()),
            ))
        };
        Box::pin(async move {
            Ok(run(self, shard, vec!["all".into()])
                .await?
                .as_chunks()
                .0
                .iter()
                .filter_map(pair)
                .collect())
        })
    }

    fn write<'a>(
        &'a self,
        shard: usize,
        updates: &'a [Update],
        dropped_at_ms: u64,
        now_ms: u64,
    ) -> Answer<'a, Vec<bool>> {
        let mut arguments = vec!["write".into()];
        arguments.extend(
            [
                now_ms,
                dropped_at_ms,
                KEPT_MS,
                MAX_SHARD_CLIENTS as u64,
                MAX_SHARD_BYTES as u64,
            ]
            .map(number),
        );
        for update in updates {
            let replaces = update.replaces.as_ref().map_or(&[][..], Saved::revision);
            arguments.extend([
                id(update.key),
                Bytes::copy_from_slice(replaces),
                update.value.0.clone(),
                number(update.rank),
            ]);
        }
        Box::pin(async move {
            let written = run(self, shard, arguments).await?;
            Ok(written.iter().map(|flag| flag == "1").collect())
        })
    }
}

async fn run(valkey: &Valkey, shard: usize, arguments: Vec<Bytes>) -> Result<Vec<Bytes>, Failure> {
    valkey
        .run_on_group(&SCRIPT, &format!("history {shard}"), &KEYS, arguments)
        .await
}

fn reading(reply: Vec<Bytes>) -> ShardReading {
    let mut items = reply.into_iter();
    let until = items
        .next()
        .and_then(|text| str::from_utf8(&text).ok()?.parse().ok());
    ShardReading {
        incomplete_until_ms: until.unwrap_or(0),
        values: items
            .map(|value| (!value.is_empty()).then_some(Saved(value)))
            .collect(),
    }
}

fn id(key: HistoryKey) -> Bytes {
    Bytes::copy_from_slice(&key.0.to_be_bytes())
}

fn number(number: u64) -> Bytes {
    number.to_string().into()
}
