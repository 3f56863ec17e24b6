//! A call's checks for one primary, on their way there and back.

use std::sync::Arc;

use ahash::AHashMap;
use bytes::Bytes;
use tokio::sync::oneshot;

use super::address::Endpoint;
use super::keys::KeyWriter;
use crate::store::backend::Timing;
use crate::store::{Action, Check, CounterKey, Failure, Readings};

pub struct Job {
    pub checks: Arc<[Check]>,
    pub timing: Timing,
    pub route: Route,
    pub answer: oneshot::Sender<JobResult>,
}

pub type JobResult = Result<Readings, JobError>;

/// What earlier redirects have shown about how a job must be sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    /// The job's keys must be declared, so that a Cluster node can say where they are.
    pub declared: bool,
    /// The primary is importing the job's slot.
    pub asking: bool,
    /// The job must share its script with no other.
    pub alone: bool,
}

#[derive(Clone, Debug)]
pub enum JobError {
    /// The job certainly did not run, so it can be sent again.
    Redirect(Redirect),
    Failed(Failure),
}

#[derive(Clone, Debug)]
pub enum Redirect {
    /// Another primary has the slot. The node may not know its address.
    Moved(Option<Endpoint>),
    /// The slot is moving, and the keys are already on this other primary.
    Ask(Option<Endpoint>),
    /// The slot is moving, and only some of the script's keys have moved.
    TryAgain,
    /// A script that spans slots could not reach one of the job's keys.
    NotLocal,
    /// One script cannot reach all of the job's keys on this store.
    Split,
}

impl Job {
    pub fn finish(self, result: JobResult) {
        // Sending fails only if the caller has stopped waiting.
        if let Err(Ok(readings)) = self.answer.send(result) {
            self.timing.note_unclaimed(&self.checks, readings);
        }
    }

    /// Whether the job need not be sent, because its caller has gone. A settle must free its slot all the same.
    pub fn is_abandoned(&self) -> bool {
        let is_unwanted = self.answer.is_closed() || self.timing.is_abandoned();
        is_unwanted
            && !self
                .checks
                .iter()
                .all(|check| check.action == Action::Settle)
    }
}

/// The distinct keys of some jobs, so that each is read and written once.
pub struct Keys {
    /// The counters come first, and then the hashes that hold their ledgers' rows.
    pub names: Vec<Bytes>,
    pub counters: usize,
    /// For each check of the jobs in turn, the position of its key in `names`.
    pub of_checks: Vec<usize>,
    /// The same for the key that holds the row, for each check that has a ledger.
    pub of_ledgers: Vec<usize>,
}

impl Keys {
    pub fn of(jobs: &[Job], prefix: &str) -> Self {
        let checks = jobs.iter().map(|job| job.checks.len()).sum();
        let mut writer = KeyWriter::new(prefix, checks);
        let mut own_keys = AHashMap::<CounterKey, usize>::with_capacity(checks);
        // Two descriptors can spell one key of the reference's, so those are compared by name.
        let mut named_keys = AHashMap::<Bytes, usize>::new();
        // The scripts' two other arguments are added to the names.
        let mut names = Vec::with_capacity(checks + 2);
        let mut of_checks = Vec::with_capacity(checks);
        for job in jobs {
            for check in job.checks.iter() {
                let next = names.len();
                let position = if check.envoy_key.is_some() {
                    *named_keys
                        .entry(writer.key(check, job.timing.now))
                        .or_insert(next)
                } else {
                    *own_keys.entry(check.key).or_insert(next)
                };
                if position == next {
                    names.push(writer.key(check, job.timing.now));
                }
                of_checks.push(position);
            }
        }
        let mut keys = Self {
            counters: names.len(),
            names,
            of_checks,
            of_ledgers: Vec::new(),
        };
        let checks = jobs.iter().flat_map(|job| job.checks.iter());
        if checks.clone().any(|check| check.ledger.is_some()) {
            keys.add_ledgers(checks, prefix);
        }
        keys
    }

    /// A counter has one ledger in a batch. Two counters seldom share a hash, and it is then named twice.
    fn add_ledgers<'a>(&mut self, checks: impl Iterator<Item = &'a Check>, prefix: &str) {
        // A ledger's key is up to twice as long as a counter's.
        let mut writer = KeyWriter::new(prefix, 2 * self.counters);
        let mut of_counters = vec![None; self.counters];
        self.names.reserve(self.counters + 2);
        self.of_ledgers.reserve(self.of_checks.len());
        for (check, &counter) in checks.zip(&self.of_checks) {
            let Some(entry) = &check.ledger else { continue };
            let position = of_counters[counter].get_or_insert_with(|| {
                self.names
                    .push(writer.ledger_key(entry.ledger, check.key.tag()));
                self.names.len() - 1
            });
            self.of_ledgers.push(*position);
        }
    }

    /// Each job with the positions of its checks' keys.
    pub fn by_job<'a>(&'a self, jobs: &'a [Job]) -> impl Iterator<Item = (&'a Job, &'a [usize])> {
        let mut rest = &self.of_checks[..];
        jobs.iter()
            .map(move |job| (job, rest.split_off(..job.checks.len()).unwrap_or_default()))
    }
}
