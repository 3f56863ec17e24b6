//! What a store allows, and so how calls are counted on it. `probe.rs` finds it out.

use std::fmt;

use crate::store::backend::Partition;
use crate::store::{Action, Charge, Check, CounterKey};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// It is `None` if the store runs no scripts for this user.
    pub scripts: Option<Scripts>,
    /// The reference's keys are counted with plain `INCRBY` and `EXPIRE`.
    pub plain_commands: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scripts {
    pub reach: Reach,
    pub time: TimeSource,
    /// `SET` takes an expiry time, as it does from Redis 6.2.
    pub has_pxat: bool,
}

/// Which keys one script can use together and still be exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// One server holds every key.
    AllKeys,
    /// A Cluster primary lets a script use all of its slots, and checks each key that it touches.
    CrossSlot,
    /// Keys with the same hash tag, as on any Cluster or behind a proxy that honours tags.
    OneTag,
    /// A proxy places each key by its whole name.
    OneKey,
}

/// Whose clock the scripts go by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeSource {
    Store,
    /// The store refuses `TIME` in a script.
    Replica,
}

impl Capabilities {
    /// Whether `INCRBY` and `EXPIRE` are the way to apply this check.
    pub fn uses_plain_commands(self, check: &Check) -> bool {
        if !self.plain_commands || check.envoy_key.is_none() {
            return false;
        }
        match check.action {
            Action::Take(Charge::Always | Charge::UnlessCached) => true,
            // Without scripts, a conditional take is made outright and undone if need be.
            Action::Take(_) | Action::Undo { .. } => self.scripts.is_none(),
            _ => false,
        }
    }

    pub fn reach(self) -> Reach {
        self.scripts.map_or(Reach::OneKey, |scripts| scripts.reach)
    }

    /// The same store, as far as it can be relied on when every key must be declared.
    pub fn with_declared_keys(self) -> Self {
        let narrow = |scripts: Scripts| match scripts.reach {
            Reach::CrossSlot => Scripts {
                reach: Reach::OneTag,
                ..scripts
            },
            _ => scripts,
        };
        Self {
            scripts: self.scripts.map(narrow),
            ..self
        }
    }

    /// The partition of a check, or `None` if it is all of the primary that has its key.
    pub fn partition(self, check: &Check) -> Option<Partition> {
        let is_envoy_key = check.envoy_key.is_some();
        match self.reach() {
            _ if !is_envoy_key => self.partition_of_key(check.key),
            Reach::AllKeys => Some(Partition::WholeStore),
            // Each plain command is redirected on its own, so such a job must have one key.
            Reach::CrossSlot if !self.plain_commands => None,
            _ => Some(Partition::of_counter(check)),
        }
    }

    /// The same for one of Headgate's own keys.
    pub fn partition_of_key(self, key: CounterKey) -> Option<Partition> {
        match self.reach() {
            Reach::AllKeys => Some(Partition::WholeStore),
            Reach::CrossSlot => None,
            Reach::OneTag => Some(Partition::Tag(key.tag())),
            Reach::OneKey => Some(Partition::Counter(key)),
        }
    }
}

impl Reach {
    pub const ALL: [Self; 4] = [Self::AllKeys, Self::CrossSlot, Self::OneTag, Self::OneKey];

    /// Its name as a value of `--store-scripts`.
    pub fn name(self) -> &'static str {
        match self {
            Self::AllKeys => "all-keys",
            Self::CrossSlot => "cross-slot",
            Self::OneTag => "one-tag",
            Self::OneKey => "one-key",
        }
    }
}

impl fmt::Display for Reach {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match self {
            Self::AllKeys => "one script counts a whole batch",
            Self::CrossSlot => "one script counts a batch for all of a primary's slots",
            Self::OneTag => "a script counts one descriptor",
            Self::OneKey => "a script counts one limit",
        };
        write!(out, "{} ({meaning})", self.name())
    }
}
