//! Moves refusals from the workers' tallies to the store, off the path of calls.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, MissedTickBehavior, interval};

use super::log::{ClientLog, RefusalGroup};
use super::{History, decode};
use crate::rules::{ClientId, parse_descriptor_bytes};
use crate::store::history::{HistoryKey, MAX_BATCH, SHARDS, Saved, Update};
use crate::store::{Cause, Failure, Store};

/// Short turns of work keep the store and the processor free for calls in between.
const INTERVAL: Duration = Duration::from_millis(250);
/// The tallies are taken on every fourth turn, so a client that is refused all the time is written once a second.
const TURNS_A_GATHERING: u64 = 4;
const MAX_LOGS_A_TURN: usize = 256;

type Batch = Vec<(HistoryKey, ClientLog)>;

impl History {
    /// It never returns.
    pub async fn keep_writing(&self, store: &Store) {
        let mut ticks = interval(INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        for turn in 0.. {
            ticks.tick().await;
            if turn % TURNS_A_GATHERING == 0 {
                self.gather();
            }
            if let Err(failure) = self.write_some(store).await
                && let Some(more) = self.warnings.admit()
            {
                tracing::warn!(cause = %failure, more, "cannot write the refusal history");
            }
        }
    }

    /// Writes all that this replica holds, unless the store fails.
    pub async fn flush(&self, store: &Store) -> Result<(), Failure> {
        self.gather();
        loop {
            self.write_some(store).await?;
            if self.backlog.lock().is_empty() {
                return Ok(());
            }
        }
    }

    pub(super) fn gather(&self) {
        let (tallies, dropped) = self.tallies.take();
        let (now, now_ms) = (Instant::now(), self.now_ms());
        let time_ms =
            |instant| now_ms.saturating_sub(now.duration_since(instant).as_millis() as u64);
        if dropped > 0 {
            self.dropped.inc_by(dropped);
            // Nothing is known of whose they were, so every shard must say that it may lack some.
            self.backlog.lock().dropped_at_ms.fill(now_ms);
        }
        for tally in tallies {
            let refused = tally.refused;
            let group = RefusalGroup {
                descriptor: refused.descriptor,
                cause: refused.cause,
                limit: refused.limit,
                first_ms: time_ms(tally.first),
                last_ms: time_ms(tally.last),
                count: tally.count,
            };
            for (key, client) in refused.logs {
                let mut log = ClientLog::new(refused.domain.clone(), client);
                log.secret_keys = Some(refused.secret_keys.clone());
                log.add(group.clone());
                self.queue(key, log);
            }
        }
    }

    fn queue(&self, key: HistoryKey, log: ClientLog) {
        let count = log.own_count();
        let has_room = self.backlog.lock().add(key, log);
        if !has_room {
            self.note_dropped(key.shard(), count);
        }
    }

    fn note_dropped(&self, shard: usize, count: u64) {
        self.dropped.inc_by(count);
        self.backlog.lock().dropped_at_ms[shard] = self.now_ms();
    }

    /// Shards are written side by side, so that a distant store or a dead primary does not hold up the rest.
    async fn write_some(&self, store: &Store) -> Result<(), Failure> {
        let by_shard = self.backlog.lock().take(MAX_LOGS_A_TURN);
        let shards = by_shard.into_iter().enumerate();
        let writes = shards.map(|(shard, logs)| self.write_shard(store, shard, logs));
        join_all(writes).await.into_iter().collect()
    }

    async fn write_shard(
        &self,
        store: &Store,
        shard: usize,
        mut logs: Batch,
    ) -> Result<(), Failure> {
        while !logs.is_empty() || self.backlog.lock().dropped_at_ms[shard] > 0 {
            let batch = logs.split_off(logs.len().saturating_sub(MAX_BATCH));
            let written = self.write_batch(store, shard, batch).await;
            if written.is_err() || logs.is_empty() {
                self.queue_again(logs);
                return written;
            }
        }
        Ok(())
    }

    async fn write_batch(&self, store: &Store, shard: usize, batch: Batch) -> Result<(), Failure> {
        let keys: Vec<_> = batch.iter().map(|(key, _)| *key).collect();
        let stored = match store.history.read(shard, &keys).await {
            Ok(reading) => reading.values,
            Err(failure) => {
                self.queue_again(batch);
                return Err(failure);
            }
        };
        let now_ms = self.now_ms();
        let updates: Vec<_> = batch
            .iter()
            .zip(stored)
            .map(|((key, new), stored)| update(*key, new, stored, now_ms))
            .collect();
        let dropped_at_ms = std::mem::take(&mut self.backlog.lock().dropped_at_ms[shard]);
        match store
            .history
            .write(shard, &updates, dropped_at_ms, now_ms)
            .await
        {
            Ok(written) => {
                // Another replica wrote these first, so they are read again on a later turn.
                let overtaken = batch
                    .into_iter()
                    .zip(written)
                    .filter(|(_, written)| !written);
                self.queue_again(overtaken.map(|(log, _)| log).collect());
                Ok(())
            }
            // The store may have written them. Sending them again could count them twice.
            Err(failure) => {
                self.note_dropped(shard, batch.iter().map(|(_, log)| log.own_count()).sum());
                Err(failure)
            }
        }
    }

    fn queue_again(&self, logs: Batch) {
        for (key, log) in logs {
            self.queue(key, log);
        }
    }
}

fn update(key: HistoryKey, new: &ClientLog, stored: Option<Saved>, now_ms: u64) -> Update {
    let mut log = new.clone();
    if let Some(mut earlier) = stored.as_ref().and_then(decode) {
        earlier.forget_expired(now_ms);
        earlier.merge(new);
        log = earlier;
    }
    let json = serde_json::to_vec(&log).expect("a log has only texts and numbers");
    Update {
        key,
        replaces: stored,
        value: Saved::new(&json),
        rank: log.rank(),
    }
}

impl History {
    /// Removes the refusals of every descriptor that has an entry whose ID `is_erased`.
    pub async fn erase(
        &self,
        store: &Store,
        domain: &str,
        is_erased: impl Fn(ClientId) -> bool,
    ) -> Result<(), Failure> {
        self.flush(store).await?;
        let names_erased = |text: &str| {
            let entries = parse_descriptor_bytes(text).unwrap_or_default();
            entries.iter().any(|(key, value)| {
                is_erased(ClientId::of(key, value))
                    || ClientId::parse(value).is_some_and(&is_erased)
            })
        };
        let now_ms = self.now_ms();
        for shard in 0..SHARDS {
            let mut updates = Vec::new();
            for (key, saved) in store.history.all(shard).await? {
                let Some(mut log) = decode(&saved).filter(|log| log.domain == domain) else {
                    continue;
                };
                let groups = log.groups.len();
                let is_erased = names_erased(&log.client);
                log.groups
                    .retain(|group| !is_erased && !names_erased(&group.descriptor));
                if log.groups.len() < groups || is_erased {
                    // An empty log has the lowest rank, and so is removed as soon as it is written.
                    if log.groups.is_empty() {
                        log.client.clear();
                    }
                    updates.push(Update {
                        replaces: Some(saved),
                        ..update(key, &log, None, now_ms)
                    });
                }
            }
            for step in updates.chunks(MAX_BATCH) {
                if store
                    .history
                    .write(shard, step, 0, now_ms)
                    .await?
                    .contains(&false)
                {
                    return Err(Cause::Overloaded.because(
                        "the client is still being refused, so its history keeps changing",
                    ));
                }
            }
        }
        Ok(())
    }
}
