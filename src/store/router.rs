//! Sends a call's checks to the backends, in as few atomic parts as those allow.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use futures_util::future::join_all;
use smallvec::SmallVec;

use super::backend::{Backend, MAX_STEP_WEIGHT, Partition, Timing, Unanswered, weight};
use super::key::KEY_BUCKETS;
use super::{Action, Charge, Check, CounterKey, Failure, Reading, Role, refuses};
use crate::algorithm::Algorithm;
use crate::time::{Micros, SECOND};

/// For each check of a call, its reading or the reason that it has none.
pub type Answers = SmallVec<[Result<Reading, Failure>; 1]>;

/// The positions in a call of checks that are applied together.
type Part = SmallVec<[usize; 4]>;

/// A call has at most this much in flight, so that the calls queued behind it wait for only a few steps.
const MAX_WEIGHT_IN_FLIGHT: usize = 4 * MAX_STEP_WEIGHT;

pub struct Router<B> {
    backends: Vec<B>,
    /// For each bucket of keys, the last second in which one of its counters was over.
    last_over: Box<[AtomicU32]>,
}

impl<B: Backend> Router<B> {
    /// The first backend is the main one. A second takes the limits whose window is one second.
    pub fn new(backends: Vec<B>) -> Self {
        let last_over = (0..KEY_BUCKETS).map(|_| AtomicU32::new(0)).collect();
        Self {
            backends,
            last_over,
        }
    }

    pub fn backends(&self) -> &[B] {
        &self.backends
    }

    /// Whether every call is applied as one step, so that no take is ever tentative.
    pub fn is_one_partition(&self) -> bool {
        matches!(&self.backends[..], [only] if only.is_one_partition())
    }

    /// A call that needs several parts takes from each without knowing the verdicts of the others.
    /// [`super::undo::Undos`] works out what it must then give back.
    pub async fn apply(&self, checks: &Arc<[Check]>, timing: &Timing) -> Answers {
        if let Some(answers) = self.apply_whole(checks, timing).await {
            return answers;
        }
        // The box keeps this larger future out of every call's.
        let answers = Box::pin(self.apply_in_parts(checks, timing)).await;
        self.note_refusals(checks, &answers, timing.now);
        answers
    }

    /// Applies a call as one step. If it needs several, this applies nothing and returns `None`.
    pub async fn apply_whole(&self, checks: &Arc<[Check]>, timing: &Timing) -> Option<Answers> {
        if !self.is_one_part(checks, timing.now) {
            return None;
        }
        let answers = match self
            .backend(&checks[0])
            .apply(None, checks.clone(), timing)
            .await
        {
            Ok(readings) => readings.into_iter().map(Ok).collect(),
            Err(Unanswered::Failed(failure)) => {
                checks.iter().map(|_| Err(failure.clone())).collect()
            }
            Err(Unanswered::Split | Unanswered::Conflict(_)) => return None,
        };
        self.note_refusals(checks, &answers, timing.now);
        Some(answers)
    }

    fn note_refusals(&self, checks: &[Check], answers: &Answers, now: Micros) {
        for (check, answer) in checks.iter().zip(answers) {
            if answer.as_ref().is_ok_and(|reading| reading.over) {
                self.last_over[check.key.bucket()].store((now / SECOND) as u32, Relaxed);
            }
        }
    }

    /// The parts go in up to three rounds, so that a call that will be refused takes as little as it can.
    /// Once one round has refused the call, the conditional limits of later rounds are only read.
    async fn apply_in_parts(&self, checks: &[Check], timing: &Timing) -> Answers {
        let mut call = SplitCall {
            checks,
            timing,
            answers: vec![None; checks.len()],
        };
        let has_conditional_take = checks.iter().any(Check::is_conditional);
        let (mut likely_to_refuse, mut ordinary, mut taken_last) =
            (Vec::new(), Vec::new(), Vec::new());
        let is_large = weight(checks) > MAX_STEP_WEIGHT;
        let mut parts = group_by(0..checks.len(), |position| {
            self.destination(&checks[position], timing.now)
        });
        if is_large {
            parts = parts
                .into_iter()
                .flat_map(|part| call.cut_into_steps(part))
                .collect();
        }
        for part in parts {
            if call
                .checks_of(&part)
                .any(|check| is_conditional_bucket(check) || (is_large && check.is_conditional()))
            {
                taken_last.push(part);
            } else if has_conditional_take
                && call
                    .checks_of(&part)
                    .any(|check| self.is_likely_to_refuse(check, timing.now))
            {
                likely_to_refuse.push(part);
            } else {
                ordinary.push(part);
            }
        }
        self.send_round(&mut call, likely_to_refuse, Vec::new())
            .await;

        // An undo cannot give a bucket back the refill that it would have had meanwhile, so a flood of
        // refused calls could drain it. A bucket is therefore taken from last, after a look at them all.
        // So is everything in a large call, whose takes would stay tentative for long.
        let (mut previewed, unpreviewed): (Vec<_>, Vec<_>) = taken_last
            .into_iter()
            .partition(|part| call.checks_of(part).all(Check::charges_only_allowed_calls));
        self.send_round(&mut call, ordinary, previewed.clone())
            .await;
        if call.is_refused() {
            previewed.clear();
        }
        // A part that gave no answer to the look is not waited for again.
        previewed.retain(|part| {
            part.iter()
                .all(|&position| matches!(call.answers[position], Some(Ok(_))))
        });
        self.send_round(&mut call, [previewed, unpreviewed].concat(), Vec::new())
            .await;
        call.answers.into_iter().flatten().collect()
    }

    /// Sends parts at the same time, and records their answers. Those in `to_read` charge nothing.
    async fn send_round(&self, call: &mut SplitCall<'_>, to_apply: Vec<Part>, to_read: Vec<Part>) {
        if to_apply.is_empty() && to_read.is_empty() {
            return;
        }
        let intent = if call.is_refused() {
            Intent::Read
        } else {
            Intent::Take
        };
        let to_read = to_read.into_iter().map(|part| (part, Intent::Read));
        let mut parts: Vec<_> = to_apply
            .into_iter()
            .map(|part| (part, intent))
            .chain(to_read)
            .collect();
        while !parts.is_empty() {
            let wave: Vec<_> = parts.drain(..call.wave_length(&parts)).collect();
            let sent = wave.iter().map(|(part, intent)| {
                self.backend(&call.checks[part[0]]).apply(
                    None,
                    call.as_sent(part, *intent),
                    call.timing,
                )
            });
            let results = join_all(sent).await;
            for ((part, intent), result) in wave.into_iter().zip(results) {
                match result {
                    Ok(readings) => call.record(&part, readings.into_iter().map(Ok)),
                    Err(Unanswered::Failed(failure)) => {
                        call.record(&part, std::iter::repeat(Err(failure)))
                    }
                    Err(Unanswered::Split | Unanswered::Conflict(_)) => {
                        let counters = group_by(part, |position| {
                            Partition::of_counter(&call.checks[position])
                        });
                        parts.extend(counters.into_iter().map(|counter| (counter, intent)));
                    }
                }
            }
        }
    }

    fn is_one_part(&self, checks: &[Check], now: Micros) -> bool {
        let [first, rest @ ..] = checks else {
            return true;
        };
        if rest.is_empty() {
            return true;
        }
        let destination = self.destination(first, now);
        weight(checks) <= MAX_STEP_WEIGHT
            && rest
                .iter()
                .all(|check| self.destination(check, now) == destination)
    }

    fn destination(&self, check: &Check, now: Micros) -> (usize, Partition) {
        (
            self.backend_index(check),
            self.backend(check).partition(check, now),
        )
    }

    fn backend(&self, check: &Check) -> &B {
        &self.backends[self.backend_index(check)]
    }

    fn backend_index(&self, check: &Check) -> usize {
        if check.limit.window == SECOND && check.limit.algorithm != Algorithm::InFlight {
            self.backends.len() - 1
        } else {
            0
        }
    }

    /// Whether one step on the main backend can reach both this key and the check's counter.
    pub fn is_beside(&self, key: CounterKey, check: &Check, now: Micros) -> bool {
        check.envoy_key.is_none()
            && self.destination(check, now) == (0, self.backends[0].partition_of_key(key))
    }

    /// A guess, from what was over in the last second or two.
    fn is_likely_to_refuse(&self, check: &Check, now: Micros) -> bool {
        let last_over = u64::from(self.last_over[check.key.bucket()].load(Relaxed));
        let was_over = last_over + 1 >= now / SECOND;
        check.role == Role::Enforced
            && (was_over || check.hits > check.limit.ceiling() + check.limit.credit)
    }
}

/// A call on its way through several parts.
struct SplitCall<'a> {
    checks: &'a [Check],
    timing: &'a Timing,
    /// The latest answer to each check.
    answers: Vec<Option<Result<Reading, Failure>>>,
}

/// What a part does with the limits that charge only allowed calls.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Intent {
    Take,
    Read,
}

impl SplitCall<'_> {
    fn checks_of(&self, part: &Part) -> impl Iterator<Item = &Check> {
        part.iter().map(|&position| &self.checks[position])
    }

    fn weight_of(&self, part: &Part) -> usize {
        self.checks_of(part).map(Check::weight).sum()
    }

    /// Cuts a part into pieces that each hold the store only briefly. The checks of one counter stay together.
    fn cut_into_steps(&self, part: Part) -> Vec<Part> {
        let mut steps = Vec::new();
        let mut step = Part::new();
        let mut step_weight = 0;
        // A member's check stays with its pool's.
        let counter_of = |position: usize| {
            let pool = position
                .checked_sub(1)
                .filter(|&before| self.checks[position].is_share_of(&self.checks[before]));
            Partition::of_counter(&self.checks[pool.unwrap_or(position)])
        };
        for counter in group_by(part, counter_of) {
            let weight = self.weight_of(&counter);
            if step_weight + weight > MAX_STEP_WEIGHT && !step.is_empty() {
                steps.push(std::mem::take(&mut step));
                step_weight = 0;
            }
            step.extend(counter);
            step_weight += weight;
        }
        steps.push(step);
        steps
    }

    /// How many of these parts may be in flight together.
    fn wave_length(&self, parts: &[(Part, Intent)]) -> usize {
        let mut in_flight = 0;
        for (count, (part, _)) in parts.iter().enumerate() {
            if in_flight >= MAX_WEIGHT_IN_FLIGHT {
                return count;
            }
            in_flight += self.weight_of(part);
        }
        parts.len()
    }

    fn as_sent(&self, part: &Part, intent: Intent) -> Arc<[Check]> {
        let as_sent = |check: &Check| {
            let action = if intent == Intent::Read && check.charges_only_allowed_calls() {
                Action::Take(Charge::Never)
            } else {
                check.action
            };
            Check {
                role: check.role.on_its_own(),
                action,
                ..check.clone()
            }
        };
        self.checks_of(part).map(as_sent).collect()
    }

    fn record(&mut self, part: &Part, answers: impl Iterator<Item = Result<Reading, Failure>>) {
        for (&position, answer) in part.iter().zip(answers) {
            self.answers[position] = Some(answer);
        }
    }

    /// Whether the answers so far refuse the call, whatever the others will be.
    fn is_refused(&self) -> bool {
        let is_over = |answer: &Option<Result<Reading, Failure>>| matches!(answer, Some(Ok(reading)) if reading.over);
        refuses(
            self.checks
                .iter()
                .map(|check| check.role)
                .zip(self.answers.iter().map(is_over)),
        )
    }
}

fn is_conditional_bucket(check: &Check) -> bool {
    check.limit.algorithm == Algorithm::TokenBucket && check.is_conditional()
}

/// Groups positions by a key, and keeps their order within each group.
fn group_by<K: Ord>(
    positions: impl IntoIterator<Item = usize>,
    key: impl Fn(usize) -> K,
) -> Vec<Part> {
    let mut keyed: SmallVec<[(K, usize); 4]> = positions
        .into_iter()
        .map(|position| (key(position), position))
        .collect();
    keyed.sort_unstable();
    let groups = keyed.chunk_by(|(one, _), (other, _)| one == other);
    groups
        .map(|group| group.iter().map(|(_, position)| *position).collect())
        .collect()
}
