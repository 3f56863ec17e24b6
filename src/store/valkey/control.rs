//! Runs scripts that no decision waits for. They have connections of their own, so a long reply delays no call.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::address::Endpoint;
use super::connection::{Asking, CommandError, Connection, Value, into_bytes, slot_of};
use super::keys::domain_key;
use super::script::Script;
use super::{Reach, Valkey};
use crate::store::{Cause, Failure};

/// A script gets this long, or the store's timeout if that is longer.
const TIME_LIMIT: Duration = Duration::from_secs(2);
/// The pause before a script is sent again because its slot is moving.
const PAUSE: Duration = Duration::from_millis(10);

/// One connection for each primary that has been needed. The inner lock lets only one task dial.
#[derive(Default)]
pub struct ControlConnections(Mutex<HashMap<Endpoint, Arc<Dialled>>>);

type Dialled = tokio::sync::Mutex<Option<Arc<Connection>>>;

/// What to do while a slot is moving, if only some of a script's keys are there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhenSplit {
    Wait,
    /// The script returns [`Value::Null`] without having run.
    GiveUp,
}

impl Valkey {
    /// Runs a script that returns a list of texts, on the keys that have these `names` in one `group`.
    pub(super) async fn run_on_group(
        &self,
        script: &Script,
        group: &str,
        names: &[&str],
        arguments: Vec<Bytes>,
    ) -> Result<Vec<Bytes>, Failure> {
        let prefix = &self.context.settings.key_prefix;
        let keys = names
            .iter()
            .map(|name| domain_key(prefix, group, name))
            .collect();
        let reply = self
            .run_script(script, keys, arguments, WhenSplit::Wait)
            .await?;
        Ok(reply.into_array().into_iter().map(into_bytes).collect())
    }

    /// Like [`Valkey::run_on_primary`], for data that needs a store which keeps a hash tag's keys together.
    pub(super) async fn run_script(
        &self,
        script: &Script,
        keys: Vec<Bytes>,
        arguments: impl IntoIterator<Item = Bytes>,
        when_split: WhenSplit,
    ) -> Result<Value, Failure> {
        if self
            .context
            .capabilities()
            .is_some_and(|found| found.reach() == Reach::OneKey)
        {
            return Err(Cause::Rejected.because(CommandError::needs_hash_tags()));
        }
        self.run_on_primary(script, keys, arguments, when_split)
            .await
    }

    /// Runs a script on the primary that has its `keys`, which must share a slot. It is sent again only
    /// if it certainly did not run.
    pub(super) async fn run_on_primary(
        &self,
        script: &Script,
        keys: Vec<Bytes>,
        arguments: impl IntoIterator<Item = Bytes>,
        when_split: WhenSplit,
    ) -> Result<Value, Failure> {
        let slot = match keys.first() {
            Some(key) if self.context.is_cluster() => slot_of(key),
            _ => 0,
        };
        let declared = keys.len();
        let arguments: Vec<_> = keys.into_iter().chain(arguments).collect();
        let mut endpoint = self.topology.endpoint_of(slot)?;
        let time_limit = TIME_LIMIT.max(self.context.timeout);

        let attempts = async {
            let mut asking = Asking::No;
            loop {
                let connection = self.control_connection(&endpoint).await?;
                let reply = tokio::select! {
                    biased;
                    reply = script.run(&connection, declared, &arguments, asking) => reply,
                    () = connection.closed() => Err(CommandError::closed()),
                };
                let error = match reply {
                    Err(error) if error.is_redirect() && self.context.is_cluster() => error,
                    reply => return reply,
                };
                asking = if error.code() == "ASK" {
                    Asking::Yes
                } else {
                    Asking::No
                };
                if error.code() == "MOVED" {
                    self.topology.refresh();
                } else if error.code() == "TRYAGAIN" && when_split == WhenSplit::GiveUp {
                    return Ok(Value::Null);
                }
                match error.redirect_target(&endpoint) {
                    Some(target) => endpoint = target,
                    None => sleep(PAUSE).await,
                }
            }
        };
        // The box keeps the futures of the library's callers small.
        let reply = timeout(time_limit, Box::pin(attempts)).await;
        reply
            .unwrap_or(Err(CommandError::late(time_limit)))
            .map_err(|error| {
                if !error.is_fatal() {
                    return Cause::Rejected.because(format_args!("{endpoint}: {error}"));
                }
                self.control.0.lock().remove(&endpoint);
                Cause::Down.because(format_args!("{endpoint}: {error}"))
            })
    }

    /// One section of a primary's `INFO`, or `None` if it will not give that.
    pub(super) async fn info(
        &self,
        endpoint: &Endpoint,
        section: &'static str,
    ) -> Result<Option<String>, Failure> {
        let asked = async {
            self.control_connection(endpoint)
                .await?
                .info_on(section)
                .await
        };
        match timeout(TIME_LIMIT, asked)
            .await
            .unwrap_or(Err(CommandError::late(TIME_LIMIT)))
        {
            Err(error) if error.is_fatal() => {
                self.control.0.lock().remove(endpoint);
                Err(Cause::Down.because(format_args!("{endpoint}: {error}")))
            }
            reply => Ok(reply.ok().flatten()),
        }
    }

    async fn control_connection(
        &self,
        endpoint: &Endpoint,
    ) -> Result<Arc<Connection>, CommandError> {
        let dialled = self
            .control
            .0
            .lock()
            .entry(endpoint.clone())
            .or_default()
            .clone();
        let mut dialled = dialled.lock().await;
        if let Some(connection) = dialled.as_ref().filter(|connection| connection.is_open()) {
            return Ok(connection.clone());
        }
        let connection = Arc::new(self.context.dialer.dial(endpoint).await?);
        Ok(dialled.insert(connection).clone())
    }
}

pub(super) fn malformed_reply() -> Failure {
    Cause::Rejected.because("the reply is not the script's")
}
