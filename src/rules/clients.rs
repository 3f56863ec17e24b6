//! What a domain's rules say about clients: which entries can have a record, which are secret, and the plans.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use ahash::AHashMap;
use smallvec::SmallVec;

use crate::algorithm::{Algorithm, Limit, MAX_AMOUNT, NO_CEILING};
use crate::rules::RuleId;
use crate::rules::descriptor::DescriptorEntry;
use crate::rules::spelling::Spelling;

/// A digest of one entry. Users have records stored under it, so it must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId(pub [u8; 16]);

/// How large a limit is for a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    /// This replaces the limit's `requests_per_unit`, or its `max`.
    Hits(u64),
    /// Calls are counted, and never refused.
    Unlimited,
}

/// What a plan or a record sets for one limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Allowance {
    pub size: Option<Size>,
    pub overage: Option<Size>,
}

/// What a plan sets for each limit that it names.
pub type PlanSizes = AHashMap<Box<str>, Allowance>;

/// What the limits with one name have in common.
#[derive(Clone, Copy, Debug)]
pub struct NamedLimit {
    /// The algorithm among them that allows the least size.
    pub algorithm: Algorithm,
    pub is_quota: bool,
}

impl From<Size> for Allowance {
    fn from(size: Size) -> Self {
        Self {
            size: Some(size),
            overage: None,
        }
    }
}

impl Allowance {
    /// Says why this limit cannot have it, if it cannot.
    pub fn check(self, limit: NamedLimit) -> Result<(), String> {
        if let Some(size) = self.size {
            size.check(limit.algorithm)?;
        }
        if self.overage.is_some() && !limit.is_quota {
            return Err(
                "only a quota, which is a fixed window with `ledger`, has `overage`".into(),
            );
        }
        let hits = |size| match size {
            Some(Size::Hits(hits)) => hits,
            _ => 0,
        };
        if hits(self.size).saturating_add(hits(self.overage)) > MAX_AMOUNT {
            return Err(format!(
                "a size and its overage may be at most {MAX_AMOUNT} together"
            ));
        }
        Ok(())
    }
}

#[derive(Debug, Default)]
pub struct ClientSettings {
    pub client_keys: Vec<Box<str>>,
    pub secret_keys: Vec<Box<str>>,
    pub plans: AHashMap<Box<str>, PlanSizes>,
    /// The plans that were renamed, by their earlier names.
    pub renamed_plans: AHashMap<Box<str>, Box<str>>,
    /// A limit that was renamed is here under both its names.
    pub named_limits: AHashMap<Arc<str>, NamedLimit>,
    /// For each ledger's name, a rule that keeps it and the position of the limit in that rule.
    pub ledgers: AHashMap<Arc<str>, (RuleId, usize)>,
    /// The keys that have `fold` or an IPv6 prefix.
    pub(super) spellings: AHashMap<Box<[u8]>, Spelling>,
}

/// A descriptor in which each secret value is replaced by its ID.
#[derive(Hash)]
pub struct Masked<'a>(SmallVec<[MaskedEntry<'a>; 4]>);

type MaskedEntry<'a> = (&'a [u8], Cow<'a, [u8]>);

impl ClientId {
    pub fn of(key: &[u8], value: &[u8]) -> Self {
        let mut text = SmallVec::<[u8; 128]>::new();
        text.extend_from_slice(&(key.len() as u32).to_be_bytes());
        text.extend_from_slice(key);
        text.extend_from_slice(value);
        let mut id = [0; 16];
        id.copy_from_slice(&blake3::hash(&text).as_bytes()[..16]);
        Self(id)
    }

    /// Reads the 32 hexadecimal digits that an ID is shown as.
    pub fn parse(text: &[u8]) -> Option<Self> {
        if text.len() != 32 || !text.iter().all(u8::is_ascii_hexdigit) {
            return None;
        }
        let number = u128::from_str_radix(str::from_utf8(text).ok()?, 16).ok()?;
        Some(Self(number.to_be_bytes()))
    }
}

impl fmt::Display for ClientId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl Size {
    pub fn apply_to(self, limit: &mut Limit) {
        match self {
            Self::Hits(hits) => limit.resize(hits),
            Self::Unlimited => limit.make_unlimited(),
        }
    }

    /// The number for [`Limit::overage`].
    pub fn as_overage(self) -> u64 {
        match self {
            Self::Hits(hits) => hits,
            Self::Unlimited => NO_CEILING,
        }
    }

    /// Says why a limit of this algorithm cannot have this size, if it cannot.
    pub fn check(self, algorithm: Algorithm) -> Result<(), String> {
        let (name, most) = (algorithm.name(), algorithm.max_size());
        match self {
            Self::Unlimited if matches!(algorithm, Algorithm::SlidingLog | Algorithm::Share) => {
                Err(format!("a {name} limit cannot be unlimited"))
            }
            Self::Hits(hits) if hits > most => Err(format!(
                "the size of this {name} limit may be at most {most}"
            )),
            Self::Hits(_) | Self::Unlimited => Ok(()),
        }
    }
}

impl fmt::Display for Allowance {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.size {
            Some(size) => size.fmt(out)?,
            None => out.write_str("the rule's size")?,
        }
        self.overage
            .map_or(Ok(()), |overage| write!(out, " with overage {overage}"))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hits(hits) => hits.fmt(out),
            Self::Unlimited => out.write_str("unlimited"),
        }
    }
}

impl ClientSettings {
    pub fn is_client_key(&self, key: &[u8]) -> bool {
        self.client_keys.iter().any(|known| known.as_bytes() == key)
    }

    pub fn is_secret_key(&self, key: &[u8]) -> bool {
        self.secret_keys.iter().any(|known| known.as_bytes() == key)
    }

    /// Whether a key is secret, or is a secret one written with other capitals or punctuation.
    pub fn may_be_secret_key(&self, key: &[u8]) -> bool {
        fn letters(key: &[u8]) -> impl Iterator<Item = u8> {
            key.iter()
                .filter(|byte| byte.is_ascii_alphanumeric())
                .map(u8::to_ascii_lowercase)
        }
        self.secret_keys
            .iter()
            .any(|known| letters(known.as_bytes()).eq(letters(key)))
    }

    pub fn spelling(&self, key: &[u8]) -> Spelling {
        self.spellings.get(key).copied().unwrap_or_default()
    }

    /// The ID of the client that an entry names, however its value is spelt.
    pub fn id_of(&self, (key, value): DescriptorEntry<'_>) -> ClientId {
        ClientId::of(key, &self.spelling(key).canonical(value))
    }

    /// The plan that has this name, or had it before it was renamed, with the name that it has now.
    pub fn plan(&self, name: &str) -> Option<(&str, &PlanSizes)> {
        let found = self
            .plans
            .get_key_value(name)
            .or_else(|| self.plans.get_key_value(self.renamed_plans.get(name)?));
        found.map(|(name, sizes)| (&**name, sizes))
    }
}

impl<'a> Masked<'a> {
    /// Replaces each value for which `id_of` gives an ID.
    pub fn new(
        entries: impl Iterator<Item = DescriptorEntry<'a>>,
        id_of: impl Fn(DescriptorEntry<'a>) -> Option<ClientId>,
    ) -> Self {
        let mask = |(key, value)| match id_of((key, value)) {
            Some(id) => (key, id.to_string().into_bytes().into()),
            None => (key, Cow::Borrowed(value)),
        };
        Self(entries.map(mask).collect())
    }

    /// Entries whose secret values are IDs already.
    pub fn already(entries: impl Iterator<Item = DescriptorEntry<'a>>) -> Self {
        Self::new(entries, |_| None)
    }

    /// The same, with each value folded if its key has `fold`.
    pub fn folded(mut self, settings: Option<&ClientSettings>) -> Self {
        for (key, value) in &mut self.0 {
            if settings.is_some_and(|settings| settings.spelling(key).folds) {
                *value = crate::rules::fold(value).into_owned().into();
            }
        }
        self
    }

    pub fn entries(&self) -> impl Iterator<Item = DescriptorEntry<'_>> + Clone {
        self.0.iter().map(|(key, value)| (*key, &**value))
    }
}
