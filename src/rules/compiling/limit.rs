//! Checks that the fields of a limit fit together, and turns it into a [`RuleLimit`].

use std::sync::Arc;

use crate::algorithm::{
    Algorithm, Alignment, Calendar, Limit, MAX_IN_FLIGHT, MAX_LOG_LIMIT, MAX_WINDOW, Membership,
    Period,
};
use crate::rules::diagnosing::problem::Diagnostic;
use crate::rules::reading::limit::LimitSpec;
use crate::rules::reading::reader::Counting;
use crate::rules::{Allowance, Charging, NamedLimit, RuleLimit, Size, Unit};
use crate::time::Micros;

/// Compiles the limits of one rule, or returns every error in them. `uses_limit_list` says that
/// they were written under `rate_limits`. What depends on the rule or its domain is left to `tree`.
pub fn compile(
    specs: &[LimitSpec],
    uses_limit_list: bool,
) -> Result<Box<[RuleLimit]>, Vec<Diagnostic>> {
    let mut limits = Vec::with_capacity(specs.len());
    let mut errors = Vec::new();
    let mut counters = ahash::AHashMap::new();
    for spec in specs {
        match compile_one(spec, uses_limit_list) {
            Ok(compiled) => {
                if uses_limit_list && let Some(first) = counters.insert(compiled.counter(), spec.at)
                {
                    let message =
                        "two limits with the same algorithm and window would share a counter";
                    errors.push(
                        spec.at
                            .diagnostic(message, "keep the stricter one")
                            .conflicts_with(first),
                    );
                }
                limits.push(compiled);
            }
            Err(diagnostic) => errors.push(diagnostic),
        }
    }
    if errors.is_empty() {
        Ok(limits.into())
    } else {
        Err(errors)
    }
}

fn compile_one(spec: &LimitSpec, uses_limit_list: bool) -> Result<RuleLimit, Diagnostic> {
    let LimitSpec {
        at,
        rate,
        unit,
        ref options,
        ..
    } = *spec;
    let algorithm = spec.algorithm();
    check_fields_of_algorithm(spec)?;
    let (rate, unit, unit_multiplier) = match spec.pool {
        Some((pool, _)) => (pool.rate, pool.unit, pool.unit_multiplier),
        None => (options.max.unwrap_or(rate), unit, options.unit_multiplier),
    };
    let window = unit
        .length()
        .saturating_mul(unit_multiplier.unwrap_or(1).into());
    let weight = options.weight.unwrap_or(1);
    let sync = match options.sync {
        Some(Counting::Synced(interval)) => Some(interval),
        Some(Counting::Exact) | None => None,
    };
    if let Some(cause) = sync.and_then(|interval| obstacle_to_sync(spec, interval)) {
        return Err(at.diagnostic(
            format!("this limit cannot have `sync`, because {cause}"),
            "remove one of them",
        ));
    }
    if window > MAX_WINDOW {
        let years = MAX_WINDOW / Unit::Year.length();
        return Err(at.diagnostic(
            format!("the window is longer than {years} years"),
            "lower `unit_multiplier`",
        ));
    } else if options.burst.is_some() && algorithm != Algorithm::TokenBucket {
        return Err(at.diagnostic(
            "only a token bucket has `burst`",
            "add `algorithm: token_bucket`, or remove `burst`",
        ));
    } else if options.burst.is_some() && rate == 0 {
        return Err(at.diagnostic(
            "a bucket with `burst` and a rate of 0 never refills",
            "set `requests_per_unit`",
        ));
    } else if algorithm == Algorithm::SlidingLog && rate > MAX_LOG_LIMIT {
        let message = format!("a sliding log allows at most {MAX_LOG_LIMIT} requests a window");
        return Err(at.diagnostic(message, "use `sliding_window` or `token_bucket`"));
    }
    if rate > u32::MAX.into() && !uses_limit_list && options.is_empty() {
        return Err(at.diagnostic(
            format!(
                "a limit with only the reference's fields may be at most {}",
                u32::MAX
            ),
            "for a larger one, add `algorithm: fixed_window` or `ledger`",
        ));
    }
    let allowance = Allowance {
        size: Some(Size::Hits(if algorithm == Algorithm::Share {
            weight.into()
        } else {
            rate
        })),
        overage: options.overage,
    };
    if let Err(message) = allowance.check(NamedLimit {
        algorithm,
        is_quota: options.ledger.is_some(),
    }) {
        return Err(at.diagnostic(
            message,
            "lower the number, or use a fixed window with `ledger`",
        ));
    }
    let fixed = algorithm == Algorithm::FixedWindow;
    let mut alignment = if options.aligns_to_first_call {
        Alignment::FirstCall
    } else {
        Alignment::Epoch
    };
    if let Some(zone) = options.calendar.clone() {
        match period(unit) {
            Some(period) if fixed && window == unit.length() => {
                alignment = Alignment::Calendar(Arc::new(Calendar::new(zone, period)));
            }
            _ => {
                let message = "`calendar` needs a fixed window of one day, week, month or year";
                return Err(at.diagnostic(message, "remove `calendar`, or change the window"));
            }
        }
    }
    let capacity = spec
        .pool
        .map(|(pool, _)| pool.burst)
        .or(options.burst)
        .unwrap_or(rate);
    let counts_allowed_calls =
        options.ledger.is_some() || options.lockout.is_some() || options.aligns_to_first_call;
    let default_charge = if fixed && !uses_limit_list && !counts_allowed_calls {
        Charging::AsTheReference
    } else {
        Charging::Unstated
    };
    Ok(RuleLimit {
        name: spec.name.clone(),
        limit: Limit {
            capacity,
            alignment,
            sync,
            membership: spec
                .pool
                .map(|(_, rank)| Membership { weight, rank })
                .unwrap_or_default(),
            overage: options.overage.map_or(0, Size::as_overage),
            ..Limit::new(algorithm, rate, window)
        },
        ledger: None,
        renamed_from: options.renamed_from.clone(),
        lockout: options.lockout,
        dry_run: options.dry_run == Some(true),
        unit,
        unit_multiplier,
        pool: options.pool.clone(),
        hits_multiplier: options.hits_multiplier.unwrap_or(1),
        charge: options.charge.unwrap_or(default_charge),
    })
}

fn check_fields_of_algorithm(spec: &LimitSpec) -> Result<(), Diagnostic> {
    let (options, algorithm) = (&spec.options, spec.algorithm());
    let error = |message: &str, fix: &str| Err(spec.at.diagnostic(message, fix));
    if algorithm == Algorithm::InFlight {
        let is_set = [
            ("unit_multiplier", options.unit_multiplier.is_some()),
            ("hits_multiplier", options.hits_multiplier.is_some()),
            ("lockout", options.lockout.is_some()),
            (
                "charge: reported",
                options.charge == Some(Charging::Reported),
            ),
            ("charge: always", options.charge == Some(Charging::Always)),
        ];
        if let Some((name, _)) = is_set.iter().find(|(_, is_set)| *is_set) {
            return error(
                &format!("an `in_flight` limit cannot have `{name}`"),
                "remove it",
            );
        }
        if options.max.unwrap_or(spec.rate) > MAX_IN_FLIGHT {
            return error(&format!("`max` may be at most {MAX_IN_FLIGHT}"), "lower it");
        }
    } else if options.max.is_some() {
        return error(
            "only a limit on calls in flight has `max`",
            "add `algorithm: in_flight`, or use `requests_per_unit`",
        );
    }
    if algorithm == Algorithm::Share {
        let is_set = [
            ("algorithm", options.algorithm.is_some()),
            ("burst", options.burst.is_some()),
            ("unit_multiplier", options.unit_multiplier.is_some()),
            ("lockout", options.lockout.is_some()),
            ("charge: always", options.charge == Some(Charging::Always)),
        ];
        if let Some((name, _)) = is_set.iter().find(|(_, is_set)| *is_set) {
            return error(
                &format!("a member of a pool cannot have `{name}`"),
                "remove it. The pool's own rate and burst are under `pools`",
            );
        }
    } else if options.weight.is_some() || options.priority.is_some() {
        return error(
            "only a member of a pool has `weight` or `priority`",
            "add `pool`, or remove it",
        );
    }
    let is_fixed = algorithm == Algorithm::FixedWindow;
    if options.aligns_to_first_call && (!is_fixed || options.calendar.is_some()) {
        return error(
            "`align` needs a fixed window without `calendar`",
            "remove one of them",
        );
    }
    if options.ledger.is_some() && !is_fixed {
        return error(
            "`ledger` needs a fixed window",
            "remove `ledger` or `algorithm`",
        );
    }
    if options.ledger.is_some() && options.charge == Some(Charging::Always) {
        return error(
            "a ledger counts allowed calls, so its limit cannot have `charge: always`",
            "remove `charge`, or use `charge: reported` if costs are reported afterwards",
        );
    }
    Ok(())
}

/// Why replicas could not decide a limit by themselves, sharing their counts at this interval.
pub fn obstacle_to_sync(spec: &LimitSpec, interval: Micros) -> Option<&'static str> {
    let window = spec
        .unit
        .length()
        .saturating_mul(spec.options.unit_multiplier.unwrap_or(1).into());
    let obstacles = [
        (
            spec.algorithm() != Algorithm::FixedWindow,
            "only the counts of a fixed window can be added up afterwards",
        ),
        (
            spec.options.aligns_to_first_call,
            "under `align` the replicas would not agree when a window opened",
        ),
        (
            spec.options.lockout.is_some(),
            "a `lockout` needs an exact count",
        ),
        (
            window < 2 * interval,
            "its window would be over before the replicas had shared their counts",
        ),
    ];
    obstacles
        .into_iter()
        .find(|(is_there, _)| *is_there)
        .map(|(_, cause)| cause)
}

fn period(unit: Unit) -> Option<Period> {
    match unit {
        Unit::Second | Unit::Minute | Unit::Hour => None,
        Unit::Day => Some(Period::Day),
        Unit::Week => Some(Period::Week),
        Unit::Month => Some(Period::Month),
        Unit::Year => Some(Period::Year),
    }
}
