//! A call's checks for one primary, on their way there and back.

use std::sync::Arc;

use ahash::AHashMap;
use bytes::Bytes;
use tokio::sync::oneshot;

use super::address::Endpoint;
use super::keys::KeyWriter;
use crate::store::backend::Timing;
use crate::store::{Check, CounterKey, Failure, Readings, Swap};

pub struct Job {
    pub swap: Option<Arc<Swap>>,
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
    /// Its swap found this value, so nothing ran.
    Conflict(Bytes),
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

    /// Whether the job need not be sent, because its caller has gone.
    pub fn is_abandoned(&self) -> bool {
        self.answer.is_closed() || self.timing.is_abandoned()
    }
}

/// The distinct keys of some jobs, so that each is read and written once.
pub struct Keys {
    pub names: Vec<Bytes>,
    /// For each check of the jobs in turn, the position of its key in `names`.
    pub of_checks: Vec<usize>,
    /// The same for each swap.
    of_swaps: Vec<usize>,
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
        let mut of_swaps = Vec::new();
        for job in jobs {
            if let Some(swap) = &job.swap {
                let position = *own_keys.entry(swap.key).or_insert(names.len());
                if position == names.len() {
                    names.push(writer.own_key(swap.key));
                }
                of_swaps.push(position);
            }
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
        Self {
            names,
            of_checks,
            of_swaps,
        }
    }

    /// Each job with the position of its swap's key, and those of its checks' keys.
    pub fn by_job<'a>(
        &'a self,
        jobs: &'a [Job],
    ) -> impl Iterator<Item = (&'a Job, Option<usize>, &'a [usize])> {
        let (mut of_swaps, mut of_checks) = (self.of_swaps.iter().copied(), &self.of_checks[..]);
        jobs.iter().map(move |job| {
            let swap = job.swap.as_ref().and_then(|_| of_swaps.next());
            (
                job,
                swap,
                of_checks.split_off(..job.checks.len()).unwrap_or_default(),
            )
        })
    }
}
