//! Checks and charges one call as one step. `valkey/lua/count.lua` makes the same changes inside Valkey,
//! and this then works out the readings from what was stored before.

use smallvec::SmallVec;

use super::check::{Action, Charge, Check, Outcome, Reading, Readings, Role};
use crate::algorithm::{Algorithm, Counter, Limit, Meter};
use crate::time::Micros;

/// A counter that one call has to itself, brought up to the call's time.
pub struct OpenCounter<'a> {
    pub counter: Counter,
    /// The check that last changed the counter, if any did.
    pub changed_by: Option<&'a Check>,
    /// One of the call's checks on this counter is over.
    pub was_over: bool,
    used_at_start: u64,
    /// What is used if the call's checks so far go through.
    projected: u64,
    /// The hits of the call's enforced takes that were over and not charged. A repeat needs room for them too.
    left_out: u64,
    /// The part of what is used that no refund can lower.
    floor: u64,
}

impl OpenCounter<'_> {
    pub fn new(mut counter: Counter, limit: &Limit, now: Micros) -> Self {
        let meter = counter.meter();
        let used = meter.used(limit, now);
        let floor = used - meter.refundable(limit, now);
        Self {
            counter,
            changed_by: None,
            was_over: false,
            used_at_start: used,
            projected: used,
            left_out: 0,
            floor,
        }
    }

    /// Finds whether a check is over, and changes nothing. In the reading, `after` is what the check
    /// would bring the counter to.
    fn project(&mut self, check: &Check, now: Micros) -> Reading {
        let ceiling = self.counter.meter().ceiling(&check.limit);
        let wanted = self.projected + check.hits;
        let over = matches!(check.action, Action::Take(_)) && wanted > ceiling;
        match check.action {
            Action::Take(Charge::IfAllowed | Charge::WithTheCall | Charge::Never) if over => {}
            Action::Take(_) => self.projected = wanted,
            Action::Refund => {
                self.projected = self.projected.saturating_sub(check.hits).max(self.floor)
            }
            _ => {}
        }
        Reading {
            over,
            over_at_start: over && self.used_at_start + check.hits > ceiling,
            ceiling,
            after: wanted,
            capacity: check.limit.capacity,
            at: now,
            ..Reading::default()
        }
    }

    /// Sets the reset and the wait of a take that has been carried out. `wanted` is what the take would
    /// have brought the counter to. Returns the room that a repeat needs.
    fn note_times(
        &mut self,
        check: &Check,
        wanted: u64,
        reading: &mut Reading,
        now: Micros,
    ) -> u64 {
        // A repeat of the call also needs room for its earlier hits on this counter.
        let base = if reading.charged {
            self.used_at_start
        } else {
            reading.before
        };
        let needed = wanted.saturating_sub(base).max(check.hits);
        let refused_hits = if reading.charged { check.hits } else { needed };
        let meter = self.counter.meter();
        reading.reset = meter.reset(&check.limit, now, reading.over.then_some(refused_hits));
        if reading.after + needed + self.left_out > reading.ceiling {
            reading.wait = meter.reset(&check.limit, now, Some(needed + self.left_out));
        }
        let is_left_out = matches!(
            check.action,
            Action::Take(Charge::IfAllowed | Charge::WithTheCall | Charge::Never)
        );
        if reading.over
            && is_left_out
            && check.role == Role::Enforced
            && check.limit.algorithm != Algorithm::InFlight
        {
            self.left_out += check.hits;
        }
        needed
    }
}

/// Applies `checks` in order. Several checks may name one counter, so `counter_of` gives the position
/// in `counters` for each check's position.
pub fn evaluate<'a>(
    checks: &'a [impl AsRef<Check>],
    counter_of: impl Fn(usize) -> usize,
    counters: &mut [OpenCounter<'a>],
    now: Micros,
) -> Readings {
    // Whether a take is charged depends on the whole call, so every check is measured first.
    let mut readings: Readings = Readings::with_capacity(checks.len());
    for (position, check) in checks.iter().enumerate() {
        let (check, open) = (check.as_ref(), &mut counters[counter_of(position)]);
        let pool = position
            .checked_sub(1)
            .filter(|&before| check.is_share_of(checks[before].as_ref()));
        if let Counter::Share(share) = &mut open.counter {
            share.pool_spent =
                pool.map_or(0, |pool| readings[pool].after - checks[pool].as_ref().hits);
        }
        let reading = open.project(check, now);
        // What a member may not have stays in its pool, in shadow mode too.
        if let Some(pool) = pool {
            readings[pool].over |= reading.over;
        }
        readings.push(reading);
    }
    let outcome = Outcome::of(checks, &readings);
    let mut quotas = Vec::new();

    for (position, (check, reading)) in checks.iter().zip(&mut readings).enumerate() {
        let check = check.as_ref();
        let open = &mut counters[counter_of(position)];
        let wanted = reading.after;
        if let Action::Take(charge) = check.action {
            outcome.decide_charge(charge, reading);
        }
        reading.before = open.counter.meter().used(&check.limit, now);
        reading.after = reading.before;
        // The reference does report a limit that it left uncharged, if the call has already overspent its counter.
        reading.over |=
            check.action == Action::Take(Charge::StopIncrement) && reading.before > reading.ceiling;
        let window = open.counter.window();
        (reading.from_credit, reading.credit_spent) = (window.from_credit, window.credit_spent);
        let timed_out = match &open.counter {
            Counter::InFlight(slots) => slots.timed_out,
            _ => 0,
        };
        if change(&mut open.counter, check, reading.charged, now) {
            open.changed_by = Some(check);
            reading.timed_out = timed_out;
            if let Counter::InFlight(slots) = &mut open.counter {
                slots.timed_out = 0;
            }
            reading.after = open.counter.meter().used(&check.limit, now);
        }
        if matches!(check.action, Action::Take(_)) {
            let needed = open.note_times(check, wanted, reading, now);
            if matches!(check.role, Role::Quota(_)) {
                quotas.push((position, needed));
            }
        } else {
            reading.reset = open.counter.meter().reset(&check.limit, now, None);
        }
        open.was_over |= reading.over;
    }

    // One quota with room lets a call pass, so its wait must allow for the call's later hits on its counter.
    for (position, needed) in quotas {
        let (limit, meter) = (
            &checks[position].as_ref().limit,
            counters[counter_of(position)].counter.meter(),
        );
        let used = meter.used(limit, now);
        if used > readings[position].after
            && used + needed > readings[position].ceiling
            && limit.algorithm != Algorithm::InFlight
        {
            readings[position].wait = meter.reset(limit, now, Some(needed));
        }
    }
    readings
}

/// Carries out a check, and says whether there was anything to do.
fn change(counter: &mut Counter, check: &Check, charged: bool, now: Micros) -> bool {
    let Check {
        limit,
        hits,
        action,
        ..
    } = check;
    match *action {
        Action::Clear => {}
        Action::Raise {
            from_credit,
            credit_spent,
        } => {
            if let Counter::FixedWindow(window) = counter {
                window.raise(*hits, from_credit, credit_spent);
            }
        }
        _ if *hits == 0 => return false,
        Action::Take(_) if !charged => return false,
        Action::Take(_) => {
            counter.meter().take(limit, now, *hits);
            return true;
        }
        Action::Refund => counter.meter().refund(limit, now, *hits),
        Action::Undo { taken_at } => counter.meter().undo(limit, now, *hits, taken_at),
        Action::Add { taken_at } => {
            if let Counter::FixedWindow(window) = counter
                && window.holds(limit, now, taken_at)
            {
                window.take(limit, now, *hits);
            }
        }
        Action::SpendCredit => {
            if let Counter::FixedWindow(window) = counter {
                window.spend_credit(limit, *hits);
            }
        }
        Action::ReturnCredit => {
            if let Counter::FixedWindow(window) = counter {
                window.return_credit(*hits);
            }
        }
    }
    // An empty counter is not stored, so it must start afresh for the call's next check too.
    if *action == Action::Clear || counter.meter().used(limit, now) == 0 {
        counter.clear(limit, now);
    }
    true
}

/// Evaluates a call on some of `counters`, which are up to date, and leaves them as they are after it.
/// `positions` has the counter of each check.
pub fn evaluate_among(
    checks: &[Check],
    positions: &[usize],
    counters: &mut [Counter],
    now: Micros,
) -> Readings {
    let mut distinct = SmallVec::<[usize; 4]>::new();
    let mut counter_of = SmallVec::<[usize; 4]>::new();
    let mut opened = SmallVec::<[OpenCounter; 4]>::new();
    for (check, &position) in checks.iter().zip(positions) {
        let known = distinct.iter().position(|&known| known == position);
        counter_of.push(known.unwrap_or(distinct.len()));
        if known.is_none() {
            distinct.push(position);
            let counter = std::mem::replace(
                &mut counters[position],
                Counter::unspent(Algorithm::FixedWindow),
            );
            opened.push(OpenCounter::new(counter, &check.limit, now));
        }
    }
    let readings = evaluate(checks, |check| counter_of[check], &mut opened, now);
    for (position, open) in distinct.into_iter().zip(opened) {
        counters[position] = open.counter;
    }
    readings
}
