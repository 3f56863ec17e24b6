//! Counts the reference's keys as the reference does, with `INCRBY` and `EXPIRE` and no script.
//!
//! Each key gets one `INCRBY` with the sum of a batch's hits. The count before it follows from the
//! reply, and the readings are worked out from that.

use futures_util::future::{join, join_all};

use super::connection::{Asking, CommandError, Connection, Value};
use super::job::{Job, Keys};
use crate::algorithm::{Counter, FixedWindow, MAX_COUNT};
use crate::store::check::Outcome;
use crate::store::evaluate::evaluate_among;
use crate::store::{Action, Charge, Check, Readings};
use crate::time::SECOND;

/// What a batch does to one key.
#[derive(Clone, Copy, Default)]
struct Change {
    hits: i64,
    lifetime_seconds: u64,
    window_end: u64,
}

/// A key's count before the batch.
enum Counted {
    Added(u64),
    /// The store is full, and gave this error.
    Unwritten(u64, CommandError),
}

/// Returns the result of each job. A job fails if any of its keys does.
pub async fn run(
    connection: &Connection,
    jobs: &[Job],
    keys: &Keys,
    asking: Asking,
) -> Vec<Result<Readings, CommandError>> {
    let mut changes = vec![Change::default(); keys.names.len()];
    for (job, _, positions) in keys.by_job(jobs) {
        for (check, &position) in job.checks.iter().zip(positions) {
            let window_end = check.limit.window_end(job.timing.now);
            // A calendar month can outlast the 30 days of its unit.
            let lifetime = check.limit.window.max(window_end - job.timing.now);
            changes[position] = Change {
                hits: changes[position].hits + signed_hits(check),
                lifetime_seconds: lifetime.div_ceil(SECOND),
                window_end,
            };
        }
    }
    let counts = keys
        .names
        .iter()
        .zip(&changes)
        .map(|(name, change)| add(connection, Value::Bytes(name.clone()), change, asking));
    let counts = join_all(counts).await;

    let window = |(change, count): (&Change, &Result<Counted, _>)| {
        Counter::FixedWindow(FixedWindow::new(
            change.window_end,
            match count {
                Ok(Counted::Added(before) | Counted::Unwritten(before, _)) => *before,
                Err(_) => 0,
            },
        ))
    };
    let mut windows: Vec<_> = changes.iter().zip(&counts).map(window).collect();
    let mut results = Vec::with_capacity(jobs.len());
    for (job, _, positions) in keys.by_job(jobs) {
        let checks: Vec<_> = job.checks.iter().map(as_applied).collect();
        let readings = evaluate_among(&checks, positions, &mut windows, job.timing.now);
        // A full store can still say who is over a limit.
        let is_refused = Outcome::of(&checks, &readings).refused;
        let error = positions
            .iter()
            .find_map(|&position| match &counts[position] {
                Ok(Counted::Unwritten(_, error)) if !is_refused => Some(error.clone()),
                Ok(_) => None,
                Err(error) => Some(error.clone()),
            });
        results.push(error.map_or(Ok(readings), Err));
    }
    results
}

/// Applies a change, and returns the count as it was before.
async fn add(
    connection: &Connection,
    key: Value,
    change: &Change,
    asking: Asking,
) -> Result<Counted, CommandError> {
    let incrby = connection.call_with(asking, "INCRBY", vec![key.clone(), change.hits.into()]);
    let expire = connection.call_with(
        asking,
        "EXPIRE",
        vec![key.clone(), (change.lifetime_seconds as i64).into()],
    );
    // The hits are counted even if EXPIRE fails, and the key's next call sets its expiry again.
    match join(incrby, expire).await.0 {
        Ok(count) => {
            let count = count.as_i64().ok_or_else(|| {
                CommandError::Broken("the reply to INCRBY is not a number".into())
            })?;
            Ok(Counted::Added(
                count.saturating_sub(change.hits).clamp(0, MAX_COUNT as i64) as u64,
            ))
        }
        // A client that has driven its count this high must still be refused.
        Err(CommandError::Reply(text)) if text.contains("would overflow") => {
            Ok(Counted::Added(MAX_COUNT))
        }
        Err(error) if error.code() == "OOM" => {
            match connection.call_with(asking, "MGET", vec![key]).await {
                Ok(stored) => {
                    let count = stored
                        .into_array()
                        .first()
                        .and_then(Value::as_u64)
                        .unwrap_or(0);
                    Ok(Counted::Unwritten(count.min(MAX_COUNT), error))
                }
                Err(_) => Err(error),
            }
        }
        Err(error) => Err(error),
    }
}

fn signed_hits(check: &Check) -> i64 {
    match check.action {
        Action::Take(Charge::Never) => 0,
        Action::Undo { .. } => -(check.hits as i64),
        _ => check.hits as i64,
    }
}

/// `INCRBY` charges a conditional take too. Its reading says so, and the caller undoes it if need be.
fn as_applied(check: &Check) -> Check {
    match check.action {
        Action::Take(Charge::IfAllowed | Charge::WithTheCall | Charge::StopIncrement) => Check {
            action: Action::Take(Charge::Always),
            ..check.clone()
        },
        _ => check.clone(),
    }
}
