//! Asks a store what it allows and whether it can count, by trying things on keys of no importance.
//!
//! A version number or a product's name would not do: proxies and managed services report those of
//! the server behind them.

use std::ops::RangeInclusive;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;

use super::capabilities::{Capabilities, Reach, Scripts, TimeSource};
use super::connection::{Asking, CommandError, Connection, Value, slot_of};
use super::keys::VERSION;
use super::script::Script;
use super::{Layout, Settings};
use crate::clock::Clock;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/probe.lua")));

/// Keys written to see whether a proxy shards them. Two equal shards go unnoticed once in 2^63 tries,
/// and a shard with a tenth of the keys once in 800, until the next look.
const SPREAD_KEYS: usize = 64;
/// On the replica's clock, keys are kept this much longer, so that a slow clock does not drop them early.
pub const EXPIRY_MARGIN: Duration = Duration::from_secs(60);
/// A replica whose clock is further behind the store's than this does not count by it.
const MAX_SKEW: Duration = Duration::from_secs(30);

/// The slots that a primary serves. Outside a Cluster it has them all.
pub type Slots = Vec<RangeInclusive<u16>>;

pub struct Probe<'a> {
    pub connection: &'a Connection,
    pub settings: &'a Settings,
    pub slots: &'a Slots,
}

impl Probe<'_> {
    /// Finds the cheapest way to count that is exact here. The error says why there is none.
    pub async fn capabilities(&self) -> Result<Capabilities, CommandError> {
        let plain_commands = self.settings.envoy_keys
            && self.settings.reach.is_none()
            && self.allows_plain_commands().await?;
        let scripts = match self.scripts().await {
            Ok(scripts) => Some(scripts),
            // An ACL for the reference's keys alone leaves nothing to try, so the least is assumed.
            Err(error) if self.settings.envoy_keys && error.denies_key() => Some(Scripts {
                reach: self.settings.reach.unwrap_or(Reach::OneKey),
                time: TimeSource::Replica,
                has_pxat: false,
            }),
            Err(error) if plain_commands && error.denies_command() => None,
            Err(error) => return Err(error),
        };
        Ok(Capabilities {
            scripts,
            plain_commands,
        })
    }

    /// Writes a key as a counter would be written, and removes it again.
    pub async fn write(&self, key: &Bytes, capabilities: Capabilities) -> Result<(), CommandError> {
        if capabilities.scripts.is_some() {
            self.ask("write", std::slice::from_ref(key), &[])
                .await
                .map(drop)
        } else {
            self.write_with_plain_commands(key).await
        }
    }

    /// The commands that sliding logs and refunds need and that this user may not run.
    pub async fn refused_commands(&self) -> Result<Vec<String>, CommandError> {
        self.refused_among("log_commands").await
    }

    /// The commands that records, ledgers and reservations need, and that the user may not run.
    pub async fn refused_hash_commands(&self) -> Result<Vec<String>, CommandError> {
        self.refused_among("hash_commands").await
    }

    async fn refused_among(&self, question: &'static str) -> Result<Vec<String>, CommandError> {
        let refused = self
            .ask(question, &[self.own_key()], &[])
            .await?
            .into_array();
        Ok(refused.iter().filter_map(Value::as_string).collect())
    }

    /// A new key that this primary serves.
    pub fn own_key(&self) -> Bytes {
        self.key(random_tag(|slot| self.serves(slot)).unwrap_or_default(), 0)
    }

    async fn allows_plain_commands(&self) -> Result<bool, CommandError> {
        let key = self.own_key();
        let written = async {
            // EXPIRE is tried first, so that no key is left for ever if only INCRBY is allowed.
            match self.expire_now(&key).await {
                Err(error) if !error.denies_key() => Err(error),
                _ => self.write_with_plain_commands(&key).await,
            }
        };
        match written.await {
            Ok(()) => Ok(true),
            // The server checks the command before the key.
            Err(error) if error.denies_key() => Ok(true),
            Err(error) if error.denies_command() => Ok(false),
            Err(error) => Err(error),
        }
    }

    async fn write_with_plain_commands(&self, key: &Bytes) -> Result<(), CommandError> {
        let add = self
            .connection
            .call("INCRBY", vec![Value::Bytes(key.clone()), 1.into()]);
        let (added, expired) = futures_util::future::join(add, self.expire_now(key)).await;
        added.and(expired).map(drop)
    }

    async fn expire_now(&self, key: &Bytes) -> Result<Value, CommandError> {
        self.connection
            .call("EXPIRE", vec![Value::Bytes(key.clone()), 0.into()])
            .await
    }

    async fn scripts(&self) -> Result<Scripts, CommandError> {
        let latest_store_time = Clock::System.now() / 1000 + MAX_SKEW.as_millis() as u64;
        let features = self
            .ask(
                "features",
                &[self.own_key()],
                &[latest_store_time.to_string().into()],
            )
            .await?;
        let features: Vec<_> = features
            .into_array()
            .iter()
            .map(|flag| flag.as_i64() == Some(1))
            .collect();
        let [has_time, has_pxat, skew_is_small] = features[..] else {
            return Err(CommandError::Reply(
                "its reply to a script is not that script's".into(),
            ));
        };
        if !has_time && !skew_is_small {
            return Err(CommandError::Broken(format!(
                "it refuses TIME in scripts, and this replica's clock is over {MAX_SKEW:?} behind its own, so \
                 counters would expire early: allow TIME, or set the clocks"
            )));
        }
        let reach = match (self.settings.reach, &self.settings.address.layout) {
            (Some(reach), _) => reach,
            (None, Layout::Cluster(_)) => self.reach_in_cluster().await?,
            (None, _) => self.reach_at_one_address().await?,
        };
        let time = if has_time {
            TimeSource::Store
        } else {
            TimeSource::Replica
        };
        Ok(Scripts {
            reach,
            time,
            has_pxat,
        })
    }

    /// Some servers let a script touch another shard's key and report nothing. So scripts span slots
    /// only on a server that has refused a key of another primary.
    async fn reach_in_cluster(&self) -> Result<Reach, CommandError> {
        let Some(foreign_tag) = random_tag(|slot| !self.serves(slot)) else {
            return Ok(Reach::OneTag);
        };
        if self.corrupts_cross_slot_writes().await {
            return Ok(Reach::OneTag);
        }
        match self
            .ask(
                "cross_slot",
                &[],
                &[self.own_key(), self.own_key(), self.key(foreign_tag, 0)],
            )
            .await
        {
            Ok(reply) if reply.as_i64() == Some(1) => Ok(Reach::CrossSlot),
            Ok(_) | Err(CommandError::Reply(_)) => Ok(Reach::OneTag),
            Err(broken) => Err(broken),
        }
    }

    /// Valkey 9.0.0 and 9.0.1 damage data when they load an AOF with a transaction that spans slots
    /// (valkey-io/valkey issue 2995). No trial can show that, so here the version has to do.
    async fn corrupts_cross_slot_writes(&self) -> bool {
        let info = self.connection.call("INFO", vec!["server".into()]).await;
        info.ok()
            .and_then(|info| info.as_string())
            .is_some_and(|info| has_cross_slot_fault(&info))
    }

    /// The address may be one server, a server that wants one slot a script, or a sharding proxy.
    async fn reach_at_one_address(&self) -> Result<Reach, CommandError> {
        let with_any_tag: Vec<_> = (0..SPREAD_KEYS).map(|_| self.own_key()).collect();
        if self.are_together(&with_any_tag).await? {
            return Ok(Reach::AllKeys);
        }
        let tag = fastrand::u64(..);
        let with_one_tag: Vec<_> = (0..SPREAD_KEYS)
            .map(|number| self.key(tag, number))
            .collect();
        if self.are_together(&with_one_tag).await? {
            return Ok(Reach::OneTag);
        }
        // A proxy that takes its servers in turn sometimes finds a key by luck, so one try is not enough.
        let alone = with_any_tag
            .iter()
            .map(|key| self.are_together(std::slice::from_ref(key)));
        if !join_all(alone)
            .await
            .into_iter()
            .any(|found| matches!(found, Ok(false)))
        {
            return Ok(Reach::OneKey);
        }
        Err(CommandError::Broken(
            "a key that one script wrote was not there for the next, so counts would not be exact: name one \
             server, or a proxy that sends each key to one server"
                .into(),
        ))
    }

    /// Writes the keys in one script, and says whether each is then found by a script of its own.
    async fn are_together(&self, keys: &[Bytes]) -> Result<bool, CommandError> {
        match self.ask("spread", keys, &[]).await {
            Err(CommandError::Reply(_)) if keys.len() > 1 => return Ok(false),
            written => written?,
        };
        let mut together = true;
        for found in join_all(keys.chunks(1).map(|key| self.ask("find", key, &[]))).await {
            match found {
                Ok(deleted) => together &= deleted.as_i64() == Some(1),
                // The key leads to a shard that is down, which is not the one that took the write.
                Err(CommandError::Reply(_)) if keys.len() > 1 => together = false,
                Err(error) => return Err(error),
            }
        }
        Ok(together)
    }

    async fn ask(
        &self,
        question: &'static str,
        keys: &[Bytes],
        more: &[Bytes],
    ) -> Result<Value, CommandError> {
        let arguments = [keys, &[question.into()], more].concat();
        tokio::select! {
            biased;
            reply = SCRIPT.run(self.connection, keys.len(), &arguments, Asking::No) => reply,
            () = self.connection.closed() => Err(CommandError::closed()),
        }
    }

    fn serves(&self, slot: u16) -> bool {
        self.slots.iter().any(|range| range.contains(&slot))
    }

    /// It fits the ACL's pattern for counters, and no counter has a tag of this length.
    fn key(&self, tag: u64, number: usize) -> Bytes {
        format!(
            "{}{VERSION}{{{tag:016x}}}probe{number}",
            self.settings.key_prefix
        )
        .into()
    }
}

/// A hash tag whose slot is one that `is_wanted`, unless there is no such slot.
fn random_tag(is_wanted: impl Fn(u16) -> bool) -> Option<u64> {
    if !(0..super::discovery::SLOTS).any(&is_wanted) {
        return None;
    }
    std::iter::repeat_with(|| fastrand::u64(..))
        .find(|tag| is_wanted(slot_of(format!("{tag:016x}").as_bytes())))
}

fn has_cross_slot_fault(info: &str) -> bool {
    info.lines()
        .any(|line| matches!(line, "valkey_version:9.0.0" | "valkey_version:9.0.1"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_two_releases_have_the_cross_slot_fault() {
        let has_fault = |version| {
            has_cross_slot_fault(&format!(
                "redis_version:7.2.4\r\nvalkey_version:{version}\r\n"
            ))
        };
        assert_eq!(
            ["8.1.4", "9.0.0", "9.0.1", "9.0.2", "9.0.10"].map(has_fault),
            [false, true, true, false, false]
        );
    }
}
