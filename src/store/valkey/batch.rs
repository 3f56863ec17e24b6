//! Sends the jobs that leave for a primary together, in as few requests as the store allows.

use futures_util::future::join_all;

use super::address::Endpoint;
use super::capabilities::{Capabilities, Scripts, TimeSource};
use super::connection::{Asking, CommandError, Connection, into_bytes, slot_of};
use super::counting::{self, Header};
use super::job::{Job, JobError, JobResult, Keys, Redirect, Route};
use super::probe::EXPIRY_MARGIN;
use super::replay::{self, Problem};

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
        let partition = match &job.swap {
            Some(swap) => capabilities.partition_of_key(swap.key),
            None => capabilities.partition(&job.checks[0]),
        };
        if job
            .checks
            .iter()
            .any(|check| capabilities.partition(check) != partition)
        {
            return None;
        }
        if job.swap.is_none()
            && job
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
        let (script, arguments) = counting::encode(&jobs, &keys, self.header(scripts));
        let key_count = keys.names.len();
        let declared = if method == Method::CrossSlotScript {
            0
        } else {
            key_count
        };
        keys.names.extend(arguments);
        let reply = script
            .run(
                self.connection,
                declared,
                &keys.names,
                asking(jobs[0].route),
            )
            .await;
        keys.names.truncate(key_count);

        let decoded = match reply {
            Ok(reply) => replay::decode(
                &jobs,
                &keys,
                reply.into_array().into_iter().map(into_bytes).collect(),
            ),
            Err(error) => return self.fail(jobs, error),
        };
        let Some(decoded) = decoded else {
            return self.fail(
                jobs,
                CommandError::Broken("the reply is not the script's".into()),
            );
        };
        let results = decoded
            .into_iter()
            .map(|result| result.map_err(|problem| self.describe(problem, &keys)));
        Reply {
            results: results.collect(),
            jobs,
            fatal: None,
        }
    }

    fn header(&self, scripts: Scripts) -> Header {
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

    fn describe(&self, problem: Problem, keys: &Keys) -> JobError {
        let cause = match problem {
            Problem::NotLocal => return JobError::Redirect(Redirect::NotLocal),
            Problem::Conflict(found) => return JobError::Conflict(found),
            Problem::Full(error) => error,
            // The reference's keys hold clients' values, which may be secret.
            Problem::Malformed(position) if self.context.settings.envoy_keys => format!(
                "a key in slot {} does not hold a counter; delete it",
                slot_of(&keys.names[position])
            ),
            Problem::Malformed(position) => format!(
                "the key {} does not hold a counter; delete it",
                keys.names[position].escape_ascii()
            ),
        };
        JobError::Failed(Cause::Rejected.because(format_args!("{}: {cause}", self.endpoint)))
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
