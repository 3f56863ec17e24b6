//! Sends the jobs that leave for a primary together, in as few requests as the store allows.

use bytes::Bytes;
use futures_util::future::join_all;

use super::address::Endpoint;
use super::capabilities::{Capabilities, Reach, Scripts, TimeSource};
use super::connection::{Asking, CommandError, Connection, into_bytes};
use super::counting::CountingScript;
use super::job::{Job, JobError, JobResult, Keys, Redirect, Route};
use super::probe::EXPIRY_MARGIN;
use super::script::{Header, Unusable};
use super::{Context, commands};
use crate::clock::Clock;
use crate::store::Cause;
use crate::store::backend::Partition;

/// What a batch needs to know of its connection.
#[derive(Clone, Copy)]
pub struct Sender<'a> {
    pub context: &'a Context,
    pub endpoint: &'a Endpoint,
    pub connection: &'a Connection,
    pub capabilities: Capabilities,
}

/// Jobs that are sent in one script or one run of plain commands, and what became of each.
pub struct Reply {
    pub jobs: Vec<Job>,
    pub results: Vec<JobResult>,
    /// An error after which the connection is of no more use.
    pub fatal: Option<CommandError>,
}

/// Jobs share a request only if they have the same method and route.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Method {
    PlainCommands,
    /// A script that declares its keys, which are all in this partition.
    Script(Partition),
    /// A script for any of a Cluster primary's slots.
    CrossSlotScript,
}

impl Sender<'_> {
    pub async fn send(self, jobs: Vec<Job>) -> Vec<Reply> {
        let requests = self
            .group(jobs)
            .into_iter()
            .map(|(method, jobs)| async move {
                self.context
                    .metrics
                    .store_batch_calls
                    .observe(jobs.len() as f64);
                let keys = Keys::of(&jobs, &self.context.settings.key_prefix);
                match (method, self.capabilities.scripts) {
                    _ if !keys.of_ledgers.is_empty()
                        && self.capabilities.reach() == Reach::OneKey =>
                    {
                        self.fail(jobs, CommandError::needs_hash_tags())
                    }
                    (Method::PlainCommands, _) => self.run_commands(jobs, keys).await,
                    (_, Some(scripts)) => self.run_script(jobs, keys, method, scripts).await,
                    (_, None) => self.fail(
                        jobs,
                        CommandError::Reply(
                            "this call needs a script, and the store runs none".into(),
                        ),
                    ),
                }
            });
        join_all(requests).await
    }

    /// Puts jobs that can share a request together. A job that no request can hold is sent back.
    fn group(&self, jobs: Vec<Job>) -> Vec<(Method, Vec<Job>)> {
        let mut sendable = Vec::with_capacity(jobs.len());
        for job in jobs {
            match self.method(&job) {
                Some(method) => sendable.push((method, job)),
                None => job.finish(Err(JobError::Redirect(Redirect::Split))),
            }
        }
        // The sort is stable, so the jobs of one counter keep their order.
        sendable.sort_by_key(|(method, job)| (*method, job.route));

        let mut groups: Vec<(Method, Vec<Job>)> = Vec::new();
        for (method, job) in sendable {
            match groups.last_mut() {
                Some((last, group))
                    if *last == method && group[0].route == job.route && !job.route.alone =>
                {
                    group.push(job)
                }
                _ => groups.push((method, vec![job])),
            }
        }
        groups
    }

    fn method(&self, job: &Job) -> Option<Method> {
        let capabilities = if job.route.declared {
            self.capabilities.with_declared_keys()
        } else {
            self.capabilities
        };
        let partition = capabilities.partition(&job.checks[0]);
        if job.checks[1..]
            .iter()
            .any(|check| capabilities.partition(check) != partition)
        {
            return None;
        }
        if job
            .checks
            .iter()
            .all(|check| capabilities.uses_plain_commands(check))
        {
            return Some(Method::PlainCommands);
        }
        Some(partition.map_or(Method::CrossSlotScript, Method::Script))
    }

    async fn run_commands(&self, jobs: Vec<Job>, keys: Keys) -> Reply {
        let results = commands::run(self.connection, &jobs, &keys, asking(jobs[0].route)).await;
        let fatal = results
            .iter()
            .filter_map(|result| result.as_ref().err())
            .find(|error| error.is_fatal())
            .cloned();
        let results = results
            .into_iter()
            .map(|result| result.map_err(|error| self.job_error(&error)))
            .collect();
        Reply {
            jobs,
            results,
            fatal,
        }
    }

    async fn run_script(
        &self,
        jobs: Vec<Job>,
        mut keys: Keys,
        method: Method,
        scripts: Scripts,
    ) -> Reply {
        let counting = CountingScript::cheapest_for(&jobs);
        let mut header = self.header(scripts, keys.counters).encode();
        let input = counting.encode(&jobs, &keys, &mut header);
        let key_count = keys.names.len();
        let declared = if method == Method::CrossSlotScript {
            0
        } else {
            key_count
        };
        keys.names.extend([header.freeze(), input]);
        let reply = counting
            .script()
            .run(
                self.connection,
                declared,
                &keys.names,
                asking(jobs[0].route),
            )
            .await;
        keys.names.truncate(key_count);

        let decoded = match reply {
            Ok(reply) => counting.decode(&jobs, &keys, into_bytes(reply)),
            Err(error) => return self.fail(jobs, error),
        };
        let Some(decoded) = decoded else {
            return self.fail(
                jobs,
                CommandError::Broken("the reply is not the script's".into()),
            );
        };
        let results = decoded.into_iter().map(|result| {
            result.map_err(|(position, reason)| self.unusable(&keys.names[position], reason))
        });
        Reply {
            results: results.collect(),
            jobs,
            fatal: None,
        }
    }

    fn header(&self, scripts: Scripts, counters: usize) -> Header {
        let clock = &self.context.clock;
        let (time, expiry_margin) = match (clock, scripts.time) {
            (Clock::System, TimeSource::Store) => (None, 0),
            (Clock::System, TimeSource::Replica) => {
                (Some(clock.now()), EXPIRY_MARGIN.as_micros() as u64)
            }
            (Clock::Simulated(time), _) => (Some(time.get()), 0),
        };
        Header {
            time,
            expiry_margin,
            has_pxat: scripts.has_pxat,
            counters,
        }
    }

    fn fail(&self, jobs: Vec<Job>, error: CommandError) -> Reply {
        let results = vec![Err(self.job_error(&error)); jobs.len()];
        Reply {
            jobs,
            results,
            fatal: error.is_fatal().then_some(error),
        }
    }

    fn unusable(&self, key: &Bytes, reason: Unusable) -> JobError {
        match reason {
            Unusable::NotLocal => JobError::Redirect(Redirect::NotLocal),
            Unusable::Refused => JobError::Failed(Cause::Rejected.because(format_args!(
                "{}: the store refuses a command that ledgers and reservations need; `headgate doctor` says which",
                self.endpoint
            ))),
            // The reference's keys hold clients' values, which may be secret.
Unusable::Malformed if  self.context.settings.envoy_keys => JobError::Failed(Cause::Rejected.because(format_args!(
"{}: a key in slot {} does not hold a counter; delete it", self.endpoint, super::connection::slot_of(key)))),
Unusable::Malformed => JobError::Failed(Cause::Rejected.because(format_args!(
                "{}: the key {} does not hold a counter; delete it",
                self.endpoint,
                key.escape_ascii()
            ))),
        }
    }

    fn job_error(&self, error: &CommandError) -> JobError {
        let target = || error.redirect_target(self.endpoint);
        match (self.context.is_cluster(), error.code()) {
            (true, "MOVED") => JobError::Redirect(Redirect::Moved(target())),
            (true, "ASK") => JobError::Redirect(Redirect::Ask(target())),
            (true, "TRYAGAIN") => JobError::Redirect(Redirect::TryAgain),
            _ => {
                let cause = if error.is_fatal() {
                    Cause::Down
                } else {
                    Cause::Rejected
                };
                JobError::Failed(cause.because(format_args!("{}: {error}", self.endpoint)))
            }
        }
    }
}

fn asking(route: Route) -> Asking {
    if route.asking {
        Asking::Yes
    } else {
        Asking::No
    }
}
