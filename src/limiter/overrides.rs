//! What a caller's `limit` does to the limits of a descriptor.

use super::Override;
use crate::algorithm::{Algorithm, Alignment, Limit};
use crate::rules::{Charging, RuleLimit};

/// The override resizes the limit that has the same window, or the only limit over time. Otherwise it is one more
/// limit, which is charged as `charge` says. Returns the position of the limit that it set.
pub fn apply(given: Override, limits: &mut Vec<RuleLimit>, charge: Charging) -> usize {
    let position = target(given, limits).unwrap_or_else(|| {
        limits.push(fixed_window(given, charge));
        limits.len() - 1
    });
    resize(&mut limits[position], given);
    position
}

/// The position of the limit that an override resizes, if it resizes one.
pub fn target(given: Override, limits: &[RuleLimit]) -> Option<usize> {
    with_same_window(given, limits).or_else(|| {
        let first = resizable(limits).next();
        first.filter(|_| resizable(limits).count() == 1)
    })
}

/// The position of the limit whose counter the override keeps.
pub fn with_same_window(given: Override, limits: &[RuleLimit]) -> Option<usize> {
    resizable(limits).find(|&position| limits[position].limit.window == given.window())
}

fn resizable(limits: &[RuleLimit]) -> impl Iterator<Item = usize> {
    (0..limits.len()).filter(|&position| {
        !limits[position].is_in_flight()
            && !limits[position].dry_run
            && limits[position].pool.is_none()
    })
}

fn fixed_window(given: Override, charge: Charging) -> RuleLimit {
    RuleLimit {
        name: None,
        limit: Limit::new(
            Algorithm::FixedWindow,
            given.requests_per_unit,
            given.window(),
        ),
        unit: given.unit,
        unit_multiplier: given.unit_multiplier,
        hits_multiplier: 1,
        charge,
        ledger: None,
        lockout: None,
        dry_run: false,
        renamed_from: None,
        pool: None,
    }
}

fn resize(rule_limit: &mut RuleLimit, given: Override) {
    rule_limit.limit.resize(given.requests_per_unit);
    if rule_limit.limit.window != given.window() {
        rule_limit.limit.window = given.window();
        rule_limit
            .limit
            .sync
            .take_if(|interval| given.window() < 2 * *interval);
        if rule_limit.limit.calendar().is_some() {
            rule_limit.limit.alignment = Alignment::Epoch;
        }

        rule_limit.unit = given.unit;
        rule_limit.unit_multiplier = given.unit_multiplier;
    }
}
