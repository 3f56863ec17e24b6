//! Works out each job's readings from the counting script's reply, which is what was stored before the batch.
//!
//! The jobs are evaluated again here, in the script's order and at its time, so they come to the same verdicts.

use bytes::{Buf, Bytes};

use super::job::{Job, Keys};
use crate::algorithm::{
    Algorithm, Counter, FixedWindow, MAX_COUNT, Share, SlidingWindow, Slots, TokenBucket,
};
use crate::store::check::Outcome;
use crate::store::evaluate::evaluate_among;
use crate::store::{Action, Check, Readings};
use crate::time::Micros;

const LOG_READING_BYTES: usize = 33;

/// Why a job has no readings.
#[derive(Clone, Debug)]
pub enum Problem {
    /// The key at this position holds something else than a counter.
    Malformed(usize),
    /// The slot of one of its keys has left this primary, or is leaving it.
    NotLocal,
    /// Its swap found this value.
    Conflict(Bytes),
    /// It had to write, and the store is full. This is the store's own error.
    Full(String),
}

/// Why the script would not use a key. The numbers are those of `lua/batch.lua`.
const MALFORMED: u8 = 1;
const NOT_LOCAL: u8 = 2;

struct Replay {
    now: Micros,
    /// These go by a key's position. A counter is opened by the first check that names it.
    values: Vec<Bytes>,
    counters: Vec<Counter>,
    is_open: Vec<bool>,
    unusable: Vec<(usize, u8)>,
    log_readings: Bytes,
}

/// The result of each job, or `None` if the reply is not the script's.
pub fn decode(
    jobs: &[Job],
    keys: &Keys,
    mut values: Vec<Bytes>,
) -> Option<Vec<Result<Readings, Problem>>> {
    let [mut time, reasons, log_readings, full] = values
        .split_off(keys.names.len().min(values.len()))
        .try_into()
        .ok()?;
    let reason = |&[low, high, reason]: &[u8; 3]| {
        (
            usize::from(u16::from_le_bytes([low, high])).wrapping_sub(1),
            reason,
        )
    };
    let mut replay = Replay {
        now: time.try_get_f64_le().ok()? as Micros,
        counters: values
            .iter()
            .map(|_| Counter::unspent(Algorithm::FixedWindow))
            .collect(),
        is_open: vec![false; values.len()],
        unusable: reasons.as_chunks().0.iter().map(reason).collect(),
        values,
        log_readings,
    };
    if full.is_empty() {
        return keys
            .by_job(jobs)
            .map(|(job, swap, positions)| replay.job(job, swap, positions))
            .collect();
    }
    let full = String::from_utf8_lossy(&full);
    let stored = replay.values.clone();
    let unwritten = |(job, swap, positions): (&Job, Option<usize>, &[usize])| {
        let result = replay.job(job, swap, positions)?;
        // Nothing was written, so the next job starts from what is stored too.
        for &position in positions.iter().chain(&swap) {
            (replay.is_open[position], replay.values[position]) = (false, stored[position].clone());
        }
        Some(result.and_then(|readings| {
            without_writes(job, readings).ok_or_else(|| Problem::Full(full.to_string()))
        }))
    };
    keys.by_job(jobs).map(unwritten).collect()
}

/// The readings of a job that a full store can still answer: one that is refused, or that changes nothing.
fn without_writes(job: &Job, mut readings: Readings) -> Option<Readings> {
    let only_takes = job
        .checks
        .iter()
        .all(|check| matches!(check.action, Action::Take(_)));
    let is_refused = Outcome::of(&job.checks, &readings).refused;
    let only_reads = readings
        .iter()
        .all(|reading| reading.after == reading.before);
    let swaps = job
        .swap
        .as_ref()
        .is_some_and(|swap| swap.new != swap.expected);
    for reading in &mut readings {
        (reading.charged, reading.after) = (false, reading.before);
    }
    (only_takes && !swaps && (is_refused || only_reads)).then_some(readings)
}

impl Replay {
    fn job(
        &mut self,
        job: &Job,
        swap_position: Option<usize>,
        positions: &[usize],
    ) -> Option<Result<Readings, Problem>> {
        for (check, &position) in job.checks.iter().zip(positions) {
            if !std::mem::replace(&mut self.is_open[position], true) {
                self.counters[position] =
                    open(&self.values[position], check, job.timing.now, self.now)?;
            }
        }
        let named = |(position, _): &&(usize, u8)| {
            positions.contains(position) || swap_position == Some(*position)
        };
        let unusable = self
            .unusable
            .iter()
            .filter(named)
            .min_by_key(|(_, reason)| *reason)
            .copied();
        match unusable {
            Some((position, MALFORMED)) => return Some(Err(Problem::Malformed(position))),
            Some((_, NOT_LOCAL)) => return Some(Err(Problem::NotLocal)),
            _ => {}
        }
        if let Some((swap, position)) = job.swap.as_ref().zip(swap_position) {
            if self.values[position] != swap.expected {
                return Some(Err(Problem::Conflict(self.values[position].clone())));
            }
            self.values[position] = swap.new.clone();
        }
        let readings = self.evaluate(job, positions)?;
        // A log's entries are read only when needed, so a job may have run before one was found damaged.
        Some(unusable.map_or(Ok(readings), |(position, _)| {
            Err(Problem::Malformed(position))
        }))
    }

    /// A sliding log is too long to be sent, so the script gives its readings. Here a count takes its place, which
    /// is enough to find the call's verdict.
    fn evaluate(&mut self, job: &Job, positions: &[usize]) -> Option<Readings> {
        let is_log = |index: &usize| job.checks[*index].limit.algorithm == Algorithm::SlidingLog;
        let logs = (0..positions.len()).filter(is_log);
        let mut of_logs = Vec::new();
        for index in logs {
            if self.log_readings.len() < LOG_READING_BYTES {
                return None;
            }
            let over = self.log_readings.get_u8() != 0;
            of_logs.push((
                index,
                over,
                [(); 4].map(|()| self.log_readings.get_f64_le() as u64),
            ));
        }
        // The first reading of each log has what it held before the call.
        for &(index, _, [before, ..]) in of_logs.iter().rev() {
            self.counters[positions[index]] =
                Counter::FixedWindow(FixedWindow::new(Micros::MAX, before.min(MAX_COUNT)));
        }
        let mut readings = if job.checks.iter().any(|check| check.envoy_key.is_some()) {
            let checks: Vec<_> = job.checks.iter().map(as_on_the_references_key).collect();
            evaluate_among(&checks, positions, &mut self.counters, self.now)
        } else {
            evaluate_among(&job.checks, positions, &mut self.counters, self.now)
        };
        for (index, over, [before, after, reset, wait]) in of_logs {
            let reading = &mut readings[index];
            (reading.over, reading.before, reading.after) = (over, before, after);
            (reading.reset, reading.wait) = (reset, wait);
        }
        Some(readings)
    }
}

/// The reference's key names its window, so an undo needs no time.
fn as_on_the_references_key(check: &Check) -> Check {
    match check.action {
        Action::Undo { .. } if check.envoy_key.is_some() => Check {
            action: Action::Refund,
            ..check.clone()
        },
        _ => check.clone(),
    }
}

/// The counter that `stored` holds, at the store's time `now`. Each meter in `lua/` describes its form.
pub fn open(
    mut stored: &[u8],
    check: &Check,
    replicas_time: Micros,
    now: Micros,
) -> Option<Counter> {
    if check.envoy_key.is_some() {
        let count = if stored.is_empty() {
            0.0
        } else {
            str::from_utf8(stored).ok()?.parse::<f64>().ok()?
        };
        let time_left = check.limit.window_end(replicas_time) - replicas_time;
        return Some(Counter::FixedWindow(FixedWindow::new(
            now + time_left,
            (count as u64).min(MAX_COUNT),
        )));
    }
    // What a value lacks is zero.
    let mut next = |bytes| stored.try_get_uint_le(bytes).unwrap_or(0);
    let mut counter = match check.limit.algorithm {
        Algorithm::FixedWindow => {
            let (end, count) = (next(7), next(5));
            let from_credit = next(5).min(count);
            Counter::FixedWindow(FixedWindow {
                end,
                count,
                from_credit,
                credit_spent: next(7).max(from_credit),
            })
        }
        Algorithm::SlidingWindow => Counter::SlidingWindow(SlidingWindow {
            start: next(7),
            current: next(5),
            previous: next(5),
        }),
        Algorithm::TokenBucket => Counter::TokenBucket(TokenBucket {
            at: next(7),
            spent: next(5),
            progress: next(7),
        }),
        Algorithm::Share => Counter::Share(Share::new(next(7), next(5))),
        Algorithm::SlidingLog => Counter::unspent(Algorithm::FixedWindow),
        Algorithm::InFlight => {
            let (mut slots, _taken) = (Box::<Slots>::default(), next(3));
            while let deadline @ 1.. = next(7) {
                slots.add(deadline, next(3));
            }
            Counter::InFlight(slots)
        }
    };
    counter.meter().advance(&check.limit, now);
    Some(counter)
}
