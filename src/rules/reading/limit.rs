//! Reads a limit as it is written under `rate_limit` or `rate_limits`.

use std::sync::Arc;

use jiff::tz::TimeZone;

use crate::algorithm::Algorithm;
use crate::rules::diagnosing::problem::{Diagnostic, Diagnostics, Location};
use crate::rules::diagnosing::suggest;
use crate::rules::reading::fields::Section;
use crate::rules::reading::pools::{PoolSpec, Priority};
use crate::rules::reading::reader::{Counting, Fields, amount};
use crate::rules::{Charging, Size, Unit};
use crate::time::Micros;

/// From this many calls a window, the estimate of a sliding window is within a tenth of the rate.
const FAIR_SLIDING_WINDOW: u64 = 10;

/// The fields of a limit that the reference lacks, and that an overlay can set.
#[derive(Clone, Default, PartialEq)]
pub struct LimitOptions {
    pub algorithm: Option<Algorithm>,
    pub unit_multiplier: Option<u32>,
    pub burst: Option<u64>,
    pub hits_multiplier: Option<u32>,
    pub calendar: Option<TimeZone>,
    pub charge: Option<Charging>,
    pub max: Option<u64>,
    pub aligns_to_first_call: bool,
    pub lockout: Option<Micros>,
    pub dry_run: Option<bool>,
    pub ledger: Option<LedgerSpec>,
    pub overage: Option<Size>,
    pub renamed_from: Option<Arc<str>>,
    pub pool: Option<Arc<str>>,
    pub weight: Option<u16>,
    pub priority: Option<Priority>,
    pub sync: Option<Counting>,
}

#[derive(Clone, PartialEq)]
pub struct LedgerSpec {
    pub keep: u8,
    pub log_at: Box<[u32]>,
}

impl LedgerSpec {
    fn read(limit: &Fields, diagnostics: &mut Diagnostics) -> Option<Self> {
        let fields = Fields::read(limit.node("ledger")?, Section::Ledger, diagnostics)?;
        let mut log_at = fields.counts("log_at");
        log_at.sort_unstable();
        log_at.dedup();
        Some(Self {
            keep: fields.count("keep").unwrap_or(1),
            log_at: log_at.into(),
        })
    }
}

impl LimitOptions {
    pub fn read(fields: &Fields, diagnostics: &mut Diagnostics) -> Option<Self> {
        let algorithm = diagnostics.ok_or_report(fields.choice("algorithm", &Algorithm::ALL));
        let charge = diagnostics.ok_or_report(fields.choice(
            "charge",
            &[Charging::Always, Charging::IfAllowed, Charging::Reported],
        ));
        let calendar = fields
            .text("calendar")
            .map(|name| zone(name, fields.location("calendar")));
        let align = diagnostics.ok_or_report(fields.choice("align", &[()]));
        let lockout = diagnostics.ok_or_report(fields.duration("lockout"));
        Some(Self {
            ledger: LedgerSpec::read(fields, diagnostics),
            pool: fields.text("pool").map(Arc::from),
            weight: fields.count("weight"),
            priority: diagnostics.ok_or_report(fields.choice("priority", &Priority::ALL))?,
            sync: diagnostics.ok_or_report(fields.sync())?,
            overage: fields.node("overage").and_then(amount),
            renamed_from: fields.text("renamed_from").map(Arc::from),
            calendar: diagnostics.ok_or_report(calendar.transpose())?,
            algorithm: algorithm?,
            unit_multiplier: fields.count("unit_multiplier"),
            burst: fields.count("burst"),
            hits_multiplier: fields.count("hits_multiplier"),
            charge: charge?,
            max: fields.count("max"),
            aligns_to_first_call: align?.is_some(),
            lockout: lockout?,
            dry_run: fields.node("dry_run").map(|_| fields.flag("dry_run")),
        })
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Returns these options, with each absent one taken from `base`.
    pub fn with_defaults(&self, base: &Self) -> Self {
        Self {
            algorithm: self.algorithm.or(base.algorithm),
            unit_multiplier: self.unit_multiplier.or(base.unit_multiplier),
            burst: self.burst.or(base.burst),
            hits_multiplier: self.hits_multiplier.or(base.hits_multiplier),
            calendar: self.calendar.clone().or_else(|| base.calendar.clone()),
            charge: self.charge.or(base.charge),
            max: self.max.or(base.max),
            aligns_to_first_call: self.aligns_to_first_call || base.aligns_to_first_call,
            lockout: self.lockout.or(base.lockout),
            dry_run: self.dry_run.or(base.dry_run),
            overage: self.overage.or(base.overage),
            pool: self.pool.clone().or_else(|| base.pool.clone()),
            weight: self.weight.or(base.weight),
            priority: self.priority.or(base.priority),
            sync: self.sync.or(base.sync),
            renamed_from: self
                .renamed_from
                .clone()
                .or_else(|| base.renamed_from.clone()),
            ledger: self.ledger.clone().or_else(|| base.ledger.clone()),
        }
    }
}

fn zone(name: &str, at: Location) -> Result<TimeZone, Diagnostic> {
    if let Ok(zone) = TimeZone::get(name)
        && !zone.is_unknown()
    {
        return Ok(zone);
    }
    let zones: Vec<_> = jiff::tz::db().available().collect();
    let fix = match suggest::nearest(name, zones.iter().map(|zone| zone.as_str())) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None => "use an IANA name, such as Europe/Paris or UTC".into(),
    };
    Err(at.diagnostic(format!("`{name}` is not a time zone"), fix))
}

/// A limit as it was written, before its fields are checked against each other.
#[derive(Clone)]
pub struct LimitSpec {
    pub at: Location,
    pub name: Option<Arc<str>>,
    pub rate: u64,
    pub unit: Unit,
    pub options: LimitOptions,
    /// The pool that `options` names, and how many of its priorities are above this one. `shorthand` fills it in.
    pub pool: Option<(PoolSpec, u8)>,
}

impl LimitSpec {
    /// Reads a limit that is not `unlimited`.
    pub fn read(fields: &Fields, diagnostics: &mut Diagnostics) -> Option<Self> {
        let options = LimitOptions::read(fields, diagnostics);
        let unit = diagnostics.ok_or_report(fields.choice("unit", &Unit::ALL))?;
        if !fields.valid {
            return None;
        }
        if let Some(options) = options
            .clone()
            .filter(|options| options.algorithm == Some(Algorithm::InFlight))
        {
            return diagnostics.ok_or_report(Self::of_calls_in_flight(fields, options));
        }
        if fields.node("pool").is_some() {
            for name in ["requests_per_unit", "unit"]
                .into_iter()
                .filter(|name| fields.node(name).is_some())
            {
                diagnostics.error(fields.location(name).diagnostic(
                    format!("a member of a pool has no `{name}`"),
                    "set it under `pools`, or list a second limit under `rate_limits`",
                ));
            }
            return Some(Self {
                at: fields.at,
                name: fields.text("name").map(Arc::from),
                rate: 1,
                unit: Unit::Second,
                options: options?,
                pool: None,
            });
        }
        let Some(unit) = unit else {
            let fix = "add one, such as `unit: minute`, or `unlimited: true`";
            diagnostics.error(fields.at.diagnostic("a limit needs `unit`", fix));
            return None;
        };
        let rate = fields.count("requests_per_unit");
        if rate.is_none() {
            let message = "`requests_per_unit` is missing, so this limit refuses every call";
            diagnostics.warn(
                fields
                    .at
                    .diagnostic(message, "set it, to 0 if that is meant"),
            );
        }
        Some(Self {
            at: fields.at,
            name: fields.text("name").map(Arc::from),
            rate: rate.unwrap_or(0),
            unit,
            options: options?,
            pool: None,
        })
    }

    fn of_calls_in_flight(fields: &Fields, options: LimitOptions) -> Result<Self, Diagnostic> {
        for name in ["requests_per_unit", "unit"] {
            if fields.node(name).is_some() {
                let message = format!("an `in_flight` limit has no `{name}`");
                return Err(fields
                    .location(name)
                    .diagnostic(message, "give its size as `max`"));
            }
        }
        let fix = "add how many calls may be under way at once, such as `max: 5`";
        let rate = options.max.ok_or_else(|| {
            fields
                .at
                .diagnostic("an `in_flight` limit needs `max`", fix)
        })?;
        Ok(Self {
            at: fields.at,
            name: fields.text("name").map(Arc::from),
            rate,
            unit: Unit::Second,
            options,
            pool: None,
        })
    }

    pub fn algorithm(&self) -> Algorithm {
        if self.options.pool.is_some() {
            Algorithm::Share
        } else {
            self.options.algorithm.unwrap_or_default()
        }
    }

    /// A sliding window rounds its estimate up, which can cost a steady client one call of each window.
    pub fn is_small_sliding_window(&self) -> bool {
        let calls = self.rate / u64::from(self.options.hits_multiplier.unwrap_or(1));
        self.options.algorithm == Some(Algorithm::SlidingWindow)
            && (1..FAIR_SLIDING_WINDOW).contains(&calls)
    }

    /// Returns whether the capacity is above zero but below the cost of one hit.
    pub fn is_smaller_than_one_hit(&self) -> bool {
        let capacity = self
            .pool
            .map(|(pool, _)| pool.burst)
            .or(self.options.burst)
            .unwrap_or(self.rate);
        let hit_cost = self.options.hits_multiplier.unwrap_or(1);
        capacity > 0 && capacity < hit_cost.into()
    }
}

/// Checks a limit that has `unlimited: true`. As in the reference, a `unit` that is not a known
/// unit is ignored.
pub fn check_unlimited(fields: &Fields, diagnostics: &mut Diagnostics) {
    let mut conflicting = Vec::new();
    if matches!(fields.choice("unit", &Unit::ALL), Ok(Some(_))) {
        conflicting.push("unit");
    }
    for field in Section::OverlayLimit.fields() {
        if fields.node(field.name).is_some() {
            conflicting.push(field.name);
        }
    }
    for name in conflicting {
        diagnostics.error(fields.location(name).diagnostic(
            format!("an unlimited rule cannot have `{name}`"),
            "remove one of them",
        ));
    }
    if fields
        .count::<u64>("requests_per_unit")
        .is_some_and(|rate| rate > 0)
    {
        let message = "`requests_per_unit` is ignored, because the rule is unlimited";
        diagnostics.warn(
            fields
                .location("requests_per_unit")
                .diagnostic(message, "remove one of them"),
        );
    }
}
