//! The store of one node: counters in memory, and all that must last in one SQLite file.
//!
//! A call only notes which counters it has changed. Those are written a few times a second, on the file's own thread.

mod file;
mod tables;

use std::future::ready;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use dashmap::DashMap;
use tokio::time::Instant;

use self::tables::SqliteTables;
use super::local::LocalTables;
use super::memory::Memory;
use super::{
    Action, Answer, Check, CounterKey, Counters, Failure, Health, Readings, Retention, Swap,
    Swapped,
};
use crate::algorithm::Algorithm;
use crate::policy::FailurePolicy;
use crate::telemetry::{Metrics, Throttle};
use crate::time::{Micros, SECOND};

const SAVE_INTERVAL: Duration = Duration::from_millis(400);
/// The counts of windows of this length or more are saved.
const SHORTEST_SAVED_WINDOW: Micros = 3600 * SECOND;
/// The table that has each saved counter under its key.
const COUNTERS: &str = "counters";
/// Each save also looks at this many saved counters, and at as many as it wrote, for those that memory has dropped.
const SWEPT_PER_SAVE: usize = 200;

pub struct DataFile {
    path: PathBuf,
    memory: Arc<Memory>,
    pub(super) tables: SqliteTables,
    is_open: AtomicBool,
    /// The counters that the file has an older form of, each with its algorithm. A swap's value has none.
    changed: DashMap<CounterKey, Option<Algorithm>, ahash::RandomState>,
    /// Where the sweep goes on. Whoever holds this is saving.
    swept_to: tokio::sync::Mutex<Bytes>,
    metrics: Arc<Metrics>,
    failures: Throttle,
}

impl DataFile {
    /// The disk is not touched until [`DataFile::open`].
    pub(super) fn new(
        path: PathBuf,
        memory: Arc<Memory>,
        metrics: Arc<Metrics>,
    ) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            path,
            memory,
            tables: SqliteTables::start(file::in_memory()?)?,
            is_open: AtomicBool::new(false),
            changed: DashMap::default(),
            swept_to: tokio::sync::Mutex::default(),
            metrics,
            failures: Throttle::new(Duration::from_secs(60)),
        }))
    }

    /// Opens the file and reads its counters, unless that has been done. It blocks.
    pub fn open(&self) -> anyhow::Result<()> {
        if self.is_open.load(Relaxed) {
            return Ok(());
        }
        let connection = file::open(&self.path)?;
        let read_counters = || {
            let mut select =
                connection.prepare("SELECT field, value FROM fields WHERE table_name = ?")?;
            let mut rows = select.query([COUNTERS])?;
            while let Some(row) = rows.next()? {
                let (key, stored) = (row.get_ref(0)?.as_blob()?, row.get_ref(1)?.as_blob()?);
                CounterKey::from_bytes(key)
                    .and_then(|key| self.memory.load(key, stored))
                    .context("a counter is damaged")?;
            }
            anyhow::Ok(())
        };
        read_counters().with_context(|| format!("cannot read {}", self.path.display()))?;
        self.tables.switch_to(connection);
        self.is_open.store(true, Relaxed);
        tracing::info!(path = %self.path.display(), "opened the data file");
        Ok(())
    }

    pub(super) async fn keep_saving(self: Arc<Self>) {
        let mut ticks = tokio::time::interval(SAVE_INTERVAL);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.flush().await;
        }
    }

    /// Saves what is left, and closes the file.
    pub async fn close(self: &Arc<Self>) {
        self.flush().await;
        self.tables.close().await;
    }

    async fn save(self: &Arc<Self>) -> Result<(), Failure> {
        let mut swept_to = self.swept_to.lock().await;
        let mut changed = Vec::with_capacity(self.changed.len());
        self.changed.retain(|&key, &mut algorithm| {
            changed.push((key, algorithm));
            false
        });
        changed.sort_unstable_by_key(|(key, _)| *key);
        let (changed, memory, first) = (Arc::new(changed), self.memory.clone(), swept_to.clone());
        let to_save = changed.clone();
        let saved = self.tables.run(move |tables| {
            for &(key, algorithm) in to_save.iter() {
                tables.put(COUNTERS, key.bytes(), &memory.save(key, algorithm))?;
            }
            let count = SWEPT_PER_SAVE + to_save.len() / 2;
            let swept = tables.range(COUNTERS, &first, count)?;
            for (field, _) in &swept {
                if CounterKey::from_bytes(field).is_none_or(|key| !memory.contains(key)) {
                    tables.put(COUNTERS, field, &[])?;
                }
            }
            Ok(swept
                .get(count - 1)
                .map(|(field, _)| field.clone())
                .unwrap_or_default())
        });
        *swept_to = saved.await.inspect_err(|_| {
            for &(key, algorithm) in changed.iter().filter(|(key, _)| self.memory.contains(*key)) {
                self.changed.insert(key, algorithm);
            }
        })?;
        Ok(())
    }

    fn note_changes(&self, checks: &[impl AsRef<Check>], readings: &Readings) {
        if !self.is_open.load(Relaxed) {
            return;
        }
        for (check, reading) in checks.iter().map(AsRef::as_ref).zip(readings) {
            let has_changed =
                reading.after != reading.before || !matches!(check.action, Action::Take(_));
            if has_changed
                && (check.limit.window >= SHORTEST_SAVED_WINDOW
                    || check.retention != Retention::Ordinary)
            {
                self.changed.insert(check.key, Some(check.limit.algorithm));
            }
        }
    }
}

impl Counters for Arc<DataFile> {
    fn apply(
        &self,
        checks: &[&Check],
        _: FailurePolicy,
        _: Option<Instant>,
    ) -> Answer<'_, Readings> {
        let readings = self.memory.count(checks);
        self.note_changes(checks, &readings);
        Box::pin(ready(Ok(readings)))
    }

    fn swap(&self, swap: Swap, checks: Vec<Check>) -> Answer<'_, Swapped> {
        let swapped = self.memory.swap_value(&swap, &checks);
        if let Swapped::Done(readings) = &swapped
            && swap.new != swap.expected
            && self.is_open.load(Relaxed)
        {
            self.note_changes(&checks, readings);
            self.changed.insert(swap.key, None);
        }
        Box::pin(ready(Ok(swapped)))
    }

    fn peek(&self, checks: Vec<Check>) -> Answer<'_, u64> {
        self.memory.peek(checks)
    }

    fn flush(&self) -> futures_util::future::BoxFuture<'_, ()> {
        Box::pin(async {
            if self.is_open.load(Relaxed)
                && let Err(failure) = self.save().await
            {
                self.metrics.data_file_failures.inc();
                if self.failures.admit().is_some() {
                    tracing::error!(cause = %failure, "cannot save counts, so a restart would lose the latest. Calls are still decided");
                }
            }
        })
    }

    fn health(&self) -> Health {
        let health = self.memory.health();
        Health {
            kind: if self.is_open.load(Relaxed) {
                "sqlite"
            } else {
                health.kind
            },
            ..health
        }
    }

    fn sweep(&self) {
        self.memory.sweep();
    }
}
