//! The state of one connection: whether calls may use it, and whether it can count.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::address::Endpoint;
use super::connection::CommandError;
use super::job::{Job, JobError, JobResult};
use super::{Context, PATIENCE};
use crate::store::{Cause, Failure};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// The first attempt to connect has not ended. Calls wait for it.
    Connecting,
    Up,
    /// The server answers, but a counter cannot be written in time. Calls are still sent, since some
    /// need only read, and the server may recover at any moment.
    Failing(Failure),
    /// The breaker is open, so calls fail at once.
    Down(Failure),
}

pub struct Breaker {
    endpoint: Endpoint,
    context: Arc<Context>,
    state: ArcSwap<State>,
    traffic: Mutex<Traffic>,
    opened: Notify,
}

/// What the latest calls have shown of the connection.
#[derive(Clone, Default)]
pub struct Traffic {
    pub last_answer_in_time: Option<Instant>,
    pub last_write_in_time: Option<Instant>,
    pub last_late_answer: Option<Instant>,
    pub last_rejection: Option<(Instant, Failure)>,
}

impl Traffic {
    pub fn note(&mut self, job: &Job, result: &JobResult, now: Instant) {
        match result {
            Ok(_) if now > job.timing.deadline => self.last_late_answer = Some(now),
            Ok(readings) => {
                self.last_answer_in_time = Some(now);
                if readings
                    .iter()
                    .any(|reading| reading.after > reading.before)
                {
                    self.last_write_in_time = Some(now);
                }
            }
            Err(JobError::Failed(failure)) => self.last_rejection = Some((now, failure.clone())),
            Err(JobError::Redirect(_) | JobError::Conflict(_)) => {}
        }
    }
}

impl Breaker {
    pub fn new(endpoint: Endpoint, context: Arc<Context>) -> Self {
        Self {
            endpoint,
            context,
            state: ArcSwap::from_pointee(State::Connecting),
            traffic: Mutex::default(),
            opened: Notify::new(),
        }
    }

    pub fn state(&self) -> State {
        State::clone(&self.state.load())
    }

    /// Why the breaker is open, if it is.
    pub fn failure(&self) -> Option<Failure> {
        match &**self.state.load() {
            State::Down(failure) => Some(failure.clone()),
            _ => None,
        }
    }

    pub fn traffic(&self) -> MutexGuard<'_, Traffic> {
        self.traffic.lock()
    }

    /// A change of state also refreshes the topology, since it may mean that a failover has happened.
    pub fn set(&self, state: State) {
        if **self.state.load() != state {
            self.state.store(Arc::new(state));
            self.context.refresh_topology.notify_one();
        }
    }

    pub fn open(&self, error: &CommandError) {
        self.set(State::Down(self.describe(Cause::Down, error)));
        self.opened.notify_one();
    }

    pub async fn wait_until_opened(&self) {
        self.opened.notified().await;
    }

    pub fn describe(&self, cause: Cause, reason: impl std::fmt::Display) -> Failure {
        cause.because(format_args!("{}: {reason}", self.endpoint))
    }

    /// Runs `work`, and opens the breaker if it is overdue. The work then gets some more time before it fails,
    /// since reconnecting to a slow server makes it no faster.
    pub async fn watch<T>(
        &self,
        work: impl Future<Output = Result<T, CommandError>>,
    ) -> Result<T, CommandError> {
        self.watch_for(self.context.timeout, work).await
    }

    pub async fn watch_for<T>(
        &self,
        allowed: Duration,
        work: impl Future<Output = Result<T, CommandError>>,
    ) -> Result<T, CommandError> {
        let mut work = pin!(work);
        if let Ok(done) = timeout(allowed, &mut work).await {
            return done;
        }
        let stall = CommandError::late(allowed);
        if self.failure().is_none() {
            self.open(&stall);
        }
        timeout(PATIENCE, work).await.unwrap_or(Err(stall))
    }
}
