//! A compiled rule, as the limiter sees it.

use std::fmt;
use std::sync::Arc;

use ipnet::IpNet;

use crate::algorithm::{
    Algorithm, Alignment, BillingDay, Calendar, Limit, Membership, NO_CEILING, Period,
};
use crate::time::{Micros, SECOND};

pub const DEFAULT_RESERVATION_TIMEOUT: Micros = 300 * SECOND;

/// A rule's position in [`super::RuleSet::rules`].
pub type RuleId = usize;

/// One node of a domain's tree.
#[derive(Debug)]
pub struct Rule {
    pub id: RuleId,
    pub parent: Option<RuleId>,
    pub domain: Arc<str>,
    pub key: Box<str>,
    pub selector: Selector,
    pub effect: Effect,
    /// The names of limits that are skipped when this rule matches in the same call.
    pub replaces: Box<[Box<str>]>,
    pub metadata: Option<Box<serde_json::Map<String, serde_json::Value>>>,
    pub shadow_mode: bool,
    pub quota_mode: bool,
    pub share_threshold: bool,
    pub detailed_metric: bool,
    pub value_to_metric: bool,
    /// Values are counted in lower case, with no space round them.
    pub fold: bool,
    /// IPv6 addresses are counted by the network of this length.
    pub ipv6_prefix: Option<u8>,
    pub reservation_timeout: Micros,
    /// This rule or one above it has `share_threshold`.
    pub shares_on_path: bool,
    /// This rule or one above it has `fold` or `ipv6_prefix`.
    pub respells_on_path: bool,
    /// The rule uses a field that the reference lacks, or has a `cidr`, `regex`, `fold` or `ipv6_prefix` ancestor.
    pub extended: bool,
    pub origin: Origin,
}

/// Says which values of its key a rule matches.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Selector {
    Any,
    Exact(Box<str>),
    Cidr(IpNet),
    Wildcard(Box<str>),
    Regex(Box<str>),
}

/// What a rule does to a descriptor that ends on it.
#[derive(Debug)]
pub enum Effect {
    Nothing,
    Unlimited,
    Deny,
    /// There is at least one limit, and no two of them share a counter.
    Limits(Box<[RuleLimit]>),
}

/// One limit of a rule, with the way in which calls are charged to it.
#[derive(Clone, Debug)]
pub struct RuleLimit {
    pub name: Option<Arc<str>>,
    pub limit: Limit,
    pub unit: Unit,
    /// The multiplier as it was written. `limit.window` already includes it.
    pub unit_multiplier: Option<u32>,
    pub hits_multiplier: u32,
    pub charge: Charging,
    pub ledger: Option<Arc<Ledger>>,
    /// How long a client stays refused once it has spent the limit.
    pub lockout: Option<Micros>,
    /// The limit has a counter of its own, and refuses nothing.
    pub dry_run: bool,
    /// The name that it had before, under which it may have a ledger, sizes, grants and credit.
    pub renamed_from: Option<Arc<str>>,
    /// The pool that each of its clients is a member of.
    pub pool: Option<Arc<str>>,
}

/// What a limit's `ledger` asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ledger {
    pub domain: Arc<str>,
    /// The limit's name, or else the path of its rule.
    pub name: Arc<str>,
    /// How many earlier periods are kept.
    pub keep: u8,
    /// The percentages of the size at which a count is logged.
    pub log_at: Box<[u32]>,
    /// A digest of the domain and the name. Users have rows stored under it, so it must not change.
    pub id: [u8; 9],
}

impl Ledger {
    pub fn new(domain: Arc<str>, name: Arc<str>, keep: u8, log_at: Box<[u32]>) -> Self {
        Self {
            id: Self::id_of(&domain, &name),
            domain,
            name,
            keep,
            log_at,
        }
    }

    pub fn id_of(domain: &str, name: &str) -> [u8; 9] {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&(domain.len() as u32).to_be_bytes());
        hasher.update(domain.as_bytes()).update(name.as_bytes());
        let mut id = [0; 9];
        hasher.finalize_xof().fill(&mut id);
        id
    }
}

/// Says whether a limit is charged for a call that ends up refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Charging {
    /// The default for a fixed window under `rate_limit`. As in the reference, refused calls are
    /// charged too, unless `STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT` is set.
    AsTheReference,
    Always,
    IfAllowed,
    /// Each cost is usage that has already happened, so it is always charged and billed.
    Reported,
    /// The default for all other limits. It is `IfAllowed`, except for what turns out to be a report.
    Unstated,
}

/// The unit of time in which a limit's window is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Year,
}

impl Unit {
    pub const ALL: [Self; 7] = [
        Self::Second,
        Self::Minute,
        Self::Hour,
        Self::Day,
        Self::Week,
        Self::Month,
        Self::Year,
    ];

    pub fn name(self) -> &'static str {
        ["second", "minute", "hour", "day", "week", "month", "year"][self as usize]
    }

    pub fn length(self) -> Micros {
        [1, 60, 3600, 86_400, 7 * 86_400, 30 * 86_400, 365 * 86_400][self as usize] * SECOND
    }
}

impl Rule {
    pub(super) fn label(&self) -> String {
        label(&self.key, &self.selector)
    }

    pub fn flags(&self) -> Vec<&'static str> {
        let flags = [
            ("shadow", self.shadow_mode),
            ("quota", self.quota_mode),
            ("deny", matches!(self.effect, Effect::Deny)),
            ("unlimited", matches!(self.effect, Effect::Unlimited)),
            ("shared", self.shares_on_path),
        ];
        flags
            .into_iter()
            .filter(|(_, is_set)| *is_set)
            .map(|(flag, _)| flag)
            .collect()
    }

    pub fn limits(&self) -> &[RuleLimit] {
        match &self.effect {
            Effect::Limits(limits) => limits,
            Effect::Nothing | Effect::Unlimited | Effect::Deny => &[],
        }
    }
}

impl RuleLimit {
    /// Makes a fixed window of one month follow the calendar in UTC, unless it has a calendar already.
    pub fn follow_calendar_months(&mut self) {
        let limit = &mut self.limit;
        if self.unit == Unit::Month
            && limit.window == Unit::Month.length()
            && limit.algorithm == Algorithm::FixedWindow
            && limit.alignment == Alignment::Epoch
        {
            let calendar = Calendar::new(jiff::tz::TimeZone::UTC, Period::Month);
            limit.alignment = Alignment::Calendar(Arc::new(calendar));
        }
    }

    /// Lets a calendar month or year start on a client's own day.
    pub fn set_billing_day(&mut self, day: BillingDay) {
        if let Alignment::Calendar(calendar) = &mut self.limit.alignment
            && matches!(calendar.period, Period::Month | Period::Year)
        {
            // A year that is under way always runs on to the day, however long ago that was set.
            let changed = day
                .changed
                .or((calendar.period == Period::Year && day.day > 1).then_some(0));
            Arc::make_mut(calendar).billing = Some(BillingDay { changed, ..day });
        }
    }

    /// Its name, the one that it was renamed from, and its pool's.
    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.name
            .as_deref()
            .into_iter()
            .chain(self.renamed_from.as_deref())
            .chain(self.pool.as_deref())
    }

    pub fn is_in_flight(&self) -> bool {
        self.limit.algorithm == Algorithm::InFlight
    }

    /// Two limits of a rule count together if this is the same for both.
    pub(super) fn counter(&self) -> impl Eq + std::hash::Hash + use<> {
        let window = if self.is_in_flight() {
            0
        } else {
            self.limit.window
        };
        let zone = self
            .limit
            .calendar()
            .map(|calendar| calendar.zone_name().to_owned());
        (
            self.limit.algorithm,
            window,
            zone,
            self.dry_run,
            self.pool.clone(),
        )
    }
}

/// Shows the value, network or pattern as written, and nothing for a rule with only a key.
impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any => Ok(()),
            Self::Cidr(network) => network.fmt(out),
            Self::Exact(text) | Self::Wildcard(text) | Self::Regex(text) => out.write_str(text),
        }
    }
}

/// Shows a summary such as `plan: 10 per 15 minutes, token_bucket, burst 50`.
impl fmt::Display for RuleLimit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Limit {
            algorithm,
            rate,
            capacity,
            alignment,
            ..
        } = &self.limit;
        if let Some(name) = &self.name {
            write!(out, "{name}: ")?;
        }
        match self.unit_multiplier {
            _ if self.is_in_flight() => write!(out, "{rate} at once")?,
            None | Some(1) => write!(out, "{rate} per {}", self.unit.name())?,
            Some(units) => write!(out, "{rate} per {units} {}s", self.unit.name())?,
        }
        write!(out, ", {}", algorithm.name())?;
        if capacity != rate {
            write!(out, ", burst {capacity}")?;
        }
        match alignment {
            Alignment::Epoch => {}
            Alignment::FirstCall => write!(out, ", from the first call")?,
            Alignment::Calendar(calendar) => write!(out, ", calendar {}", calendar.zone_name())?,
        }
        if let Some(lockout) = self.lockout {
            write!(
                out,
                ", lockout {:#}",
                jiff::SignedDuration::from_micros(lockout as i64)
            )?;
        }
        if let Some(pool) = &self.pool {
            let Membership { weight, rank } = self.limit.membership;
            write!(
                out,
                ", weight {weight} in {pool}{}",
                ["", ", below one priority", ", below two priorities"][usize::from(rank)]
            )?;
        }
        if let Some(interval) = self.limit.sync {
            write!(out, ", sync {}ms", interval / 1000)?;
        }
        if self.ledger.is_some() {
            write!(out, ", ledger")?;
        }
        if self.dry_run {
            write!(out, ", dry run")?;
        }
        if self.hits_multiplier != 1 {
            write!(out, ", a hit costs {}", self.hits_multiplier)?;
        }
        match self.limit.overage {
            0 => {}
            NO_CEILING => write!(out, ", unlimited overage")?,
            hits => write!(out, ", overage {hits}")?,
        }
        match self.charge {
            Charging::Always => write!(out, ", charge always")?,
            Charging::Reported => write!(out, ", charge reported")?,
            _ => {}
        }
        Ok(())
    }
}

/// Where a rule was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub(super) file: Arc<str>,
    pub(super) line: u32,
}

impl fmt::Display for Origin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.file, self.line)
    }
}

/// Formats one part of a rule's path: `key=value`, or the key alone.
pub(super) fn label(key: &str, selector: &Selector) -> String {
    if *selector == Selector::Any {
        key.into()
    } else {
        format!("{key}={selector}")
    }
}
