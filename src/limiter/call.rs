//! What a caller asks, and the bounds on it.

use smallvec::SmallVec;

use crate::algorithm::{MAX_AMOUNT, MAX_WINDOW};
use crate::bounds::{
    MAX_CHANGES, MAX_DESCRIPTORS, MAX_ENTRIES, MAX_ITEMS, MAX_LIMITS, MAX_RECORD_ITEMS,
};
use crate::rules::{ClientId, ClientSettings, Masked, RuleSet, Unit};
use crate::store::{CounterKey, MeterId, Subject};
use crate::time::Micros;

/// The keys of [`Descriptor::quota_backend`].
pub const BACKEND_KEYS: [&str; 2] = ["backend_name", "model_name_override"];

pub const RESERVE_KEY: &[u8] = b"headgate_reserve";
pub const SETTLE_KEY: &[u8] = b"headgate_settle";

/// Keys and values are bytes, since Envoy forwards whatever a client sent.
pub type Entry<'a> = (&'a [u8], &'a [u8]);

/// One request for a decision, whichever API it came through.
#[derive(Clone, Debug)]
pub struct Call<'a> {
    pub api: Api,
    pub domain: &'a [u8],
    pub descriptors: SmallVec<[Descriptor<'a>; 1]>,
}

/// How a call came, where that changes its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    /// `ShouldRateLimit`, where the reference's own kind of rule keeps the reference's answers.
    Envoy,
    Gate,
    Direct,
}

/// One path down the rules, and what it costs.
#[derive(Clone, Debug)]
pub struct Descriptor<'a> {
    pub entries: SmallVec<[Entry<'a>; 2]>,
    pub cost: Cost,
    /// The cost was given for this descriptor alone, and not for its whole call.
    pub has_own_cost: bool,
    pub limit: Option<Override>,
    /// It is set if each secret value in `entries` is already replaced by its ID.
    pub masked_identity: Option<&'a MaskedIdentity>,
}

/// The counters and the rule of a descriptor whose secret values are missing, if those are known.
#[derive(Clone, Debug)]
pub struct MaskedIdentity {
    pub subject: Option<Subject>,
    pub rule_path: Option<String>,
}

impl MaskedIdentity {
    pub const NOTHING: &Self = &Self {
        subject: None,
        rule_path: None,
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cost {
    Hits(u64),
    Refund(u64),
    /// Takes a slot of each limit on calls in flight, and charges the estimate to the other limits.
    Reserve {
        id: ReservationId,
        estimate: u64,
    },
    /// Ends a reservation. Without a cost, its estimate stands.
    Settle {
        id: ReservationId,
        cost: Option<u64>,
    },
}

/// A digest that names one descriptor's reservation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReservationId(pub [u8; 12]);

impl ReservationId {
    pub fn of<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut text = SmallVec::<[u8; 256]>::new();
        for part in parts {
            text.extend_from_slice(&(part.len() as u32).to_be_bytes());
            text.extend_from_slice(part);
        }
        let mut id = [0; 12];
        id.copy_from_slice(&blake3::hash(&text).as_bytes()[..12]);
        Self(id)
    }

    /// Where the store keeps the reservation.
    pub fn key(self, subject: Subject) -> CounterKey {
        CounterKey::new(subject, MeterId::of_reservation(self.0))
    }
}

impl Cost {
    /// The hits of a call that asks to go ahead. No other kind of call is ever refused.
    pub fn asked_hits(self) -> Option<u64> {
        match self {
            Self::Hits(hits) | Self::Reserve { estimate: hits, .. } => Some(hits),
            Self::Refund(_) | Self::Settle { .. } => None,
        }
    }
}

/// A limit that the caller sets for one descriptor.
#[derive(Clone, Copy, Debug)]
pub struct Override {
    pub requests_per_unit: u64,
    pub unit: Unit,
    pub unit_multiplier: Option<u32>,
}

/// What is wrong with a call. The first two messages are the reference's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Invalid {
    #[error("rate limit domain must not be empty")]
    NoDomain,
    #[error("rate limit descriptor list must not be empty")]
    NoDescriptors,
    #[error("a call may have at most {MAX_DESCRIPTORS} descriptors")]
    TooManyDescriptors,
    #[error("a descriptor may have at most {MAX_ENTRIES} entries")]
    TooManyEntries,
    #[error("one request may set at most {MAX_CHANGES} clients")]
    TooManyClients,
    #[error(
        "a client may have at most {MAX_RECORD_ITEMS} sizes, as many grants, and {MAX_ENTRIES} fields to clear, and a request {MAX_ITEMS} of these in all"
    )]
    TooManyRecordItems,
    #[error("a call may meet at most {MAX_LIMITS} limits")]
    TooManyLimits,
    #[error("a limit override needs a unit, from SECOND to YEAR")]
    OverrideUnit,
    #[error("a limit override's unit times its unit_multiplier may be at most 50 years")]
    OverrideWindow,
    #[error("max_wait must not be negative")]
    NegativeWait,
    #[error("this is not a reservation that Headgate gave out, or it has been altered")]
    Reservation,
    #[error("a cost or a size may be at most {MAX_AMOUNT}")]
    AmountTooLarge,
    #[error("this reservation's descriptors had different costs, so give one for each in `costs`")]
    NeedsCosts,
    #[error(
        "`costs` must have one cost for each descriptor of the check, and cannot go with `cost`"
    )]
    WrongCosts,
    #[error("the descriptors of a reservation may take at most 48 KiB")]
    ReservationTooLarge,
    #[error("counters are named by a secret value itself, so its ID cannot stand in for it here")]
    SecretAsId,
}

impl Call<'_> {
    pub fn validate(&self) -> Result<(), Invalid> {
        if self.domain.is_empty() {
            return Err(Invalid::NoDomain);
        }
        if self.descriptors.is_empty() {
            return Err(Invalid::NoDescriptors);
        }
        if self.descriptors.len() > MAX_DESCRIPTORS {
            return Err(Invalid::TooManyDescriptors);
        }
        if self
            .descriptors
            .iter()
            .any(|descriptor| descriptor.entries.len() > MAX_ENTRIES)
        {
            return Err(Invalid::TooManyEntries);
        }
        let mut overrides = self
            .descriptors
            .iter()
            .filter_map(|descriptor| descriptor.limit);
        if overrides.clone().any(|limit| limit.window() > MAX_WINDOW) {
            return Err(Invalid::OverrideWindow);
        }
        // Envoy lets a call through after an error. So there a larger cost is over every limit, as in the reference.
        let is_too_costly = |descriptor: &Descriptor<'_>| {
            self.api != Api::Envoy && descriptor.cost.asked_hits() > Some(MAX_AMOUNT)
        };
        if overrides.any(|limit| limit.requests_per_unit > MAX_AMOUNT)
            || self.descriptors.iter().any(is_too_costly)
        {
            return Err(Invalid::AmountTooLarge);
        }
        Ok(())
    }
}

impl<'a> Descriptor<'a> {
    pub fn new<K, V>(entries: impl IntoIterator<Item = (&'a K, &'a V)>, hits: u64) -> Self
    where
        K: AsRef<[u8]> + ?Sized + 'a,
        V: AsRef<[u8]> + ?Sized + 'a,
    {
        let entries = entries
            .into_iter()
            .map(|(key, value)| (key.as_ref(), value.as_ref()))
            .collect();
        Self {
            entries,
            cost: Cost::Hits(hits),
            limit: None,
            has_own_cost: false,
            masked_identity: None,
        }
    }

    /// Turns a last entry `headgate_reserve=ID` or `headgate_settle=ID` into the descriptor's cost. Only `own_cost`,
    /// which was given for this descriptor alone, is the cost of a settle.
    pub fn read_reservation_entry(&mut self, own_cost: Option<u64>) {
        let Some(&(key @ (RESERVE_KEY | SETTLE_KEY), given)) = self.entries.last() else {
            return;
        };
        self.entries.pop();
        let id = ReservationId::of(self.entries().flat_map(<[_; 2]>::from).chain([given]));
        let settle = |cost| Cost::Settle { id, cost };
        match (key, self.cost) {
            (RESERVE_KEY, Cost::Hits(estimate)) => self.cost = Cost::Reserve { id, estimate },
            (SETTLE_KEY, Cost::Hits(_)) => self.cost = settle(own_cost),
            (SETTLE_KEY, _) => self.cost = settle(None),
            _ => {}
        }
    }

    /// The entries as they may be shown or stored.
    pub fn masked(&self, rules: &RuleSet, domain: &[u8]) -> Masked<'a> {
        match self.masked_identity {
            Some(_) => Masked::already(self.entries()),
            None => rules.masked(domain, self.entries()),
        }
    }

    /// The ID of one of the descriptor's entries.
    pub fn id_of(&self, settings: &ClientSettings, (key, value): Entry<'_>) -> ClientId {
        if self.masked_identity.is_some()
            && settings.is_secret_key(key)
            && let Some(id) = ClientId::parse(value)
        {
            return id;
        }
        settings.id_of((key, value))
    }

    /// The value of the last entry that has this key.
    pub fn value_of(&self, key: &str) -> Option<&'a [u8]> {
        self.entries
            .iter()
            .rfind(|(given, _)| *given == key.as_bytes())
            .map(|(_, value)| *value)
    }

    /// The backend and the model that Envoy AI Gateway names, if it names either. Their quotas form a group.
    pub fn quota_backend(&self) -> Option<[&'a [u8]; 2]> {
        let backend = BACKEND_KEYS.map(|key| self.value_of(key).unwrap_or_default());
        backend
            .iter()
            .any(|value| !value.is_empty())
            .then_some(backend)
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'a>> + Clone {
        self.entries.iter().copied()
    }
}

impl Override {
    pub(super) fn window(self) -> Micros {
        self.unit
            .length()
            .saturating_mul(self.unit_multiplier.unwrap_or(1).max(1).into())
    }
}
