//! What the console shows of all replicas: the most refused clients, and those nearest their quota.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::ledger::GapCause;
use crate::limiter::{ClientLog, Error, LedgerQuery, Limiter};
use crate::rules::show_whole_descriptor;
use crate::server::access::Permission;
use crate::server::app::{App, now_ms};

const MAX_ROWS: usize = 20;
/// A look at the ledgers ends after this many pages.
const MAX_PAGES: usize = 200;
const MIN_PAUSE: Duration = Duration::from_secs(2);
/// After a look, the next waits this many times as long as it took. So open pages cost the store little.
const PAUSE_FACTOR: u32 = 20;

/// The last looks at the store, which all open pages share. They are kept apart because the ledgers take far
/// longer to read, and their pause must not hold back new refusals.
#[derive(Default)]
pub struct Fleet {
    refused: LastLook<Result<Vec<ClientLog>, Error>>,
    quotas: LastLook<Quotas>,
}

/// What a look found, and when the next is due.
struct LastLook<T>(Mutex<Option<(Arc<T>, Instant)>>);

impl<T> Default for LastLook<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

#[derive(Default, Serialize)]
struct Quotas {
    #[serde(skip)]
    nearest: Vec<NearQuota>,
    /// When the look began.
    as_of_ms: u64,
    /// How many rows were read, and how many of those have used all of their size.
    rows: usize,
    spent: usize,
    /// Not every row of the ledgers was read.
    is_partial: bool,
    /// A ledger has lost calls in this period.
    has_gaps: bool,
    /// Why the ledgers could not be read.
    problem: Option<String>,
}

#[derive(Serialize)]
struct NearQuota {
    domain: String,
    descriptor: String,
    limit: String,
    used: u64,
    size: u64,
}

impl NearQuota {
    fn share(&self) -> f64 {
        self.used as f64 / self.size.max(1) as f64
    }
}

/// Whether the page has anything to ask [`Fleet::show`] for.
pub fn has_data(limiter: &Limiter) -> bool {
    has_ledger(limiter) || limiter.observers.history.is_some()
}

pub fn has_ledger(limiter: &Limiter) -> bool {
    limiter.active().is_ok_and(|active| {
        active
            .rules
            .domains()
            .any(|domain| !domain.clients.ledgers.is_empty())
    })
}

impl Fleet {
    pub async fn show(self: Arc<Self>, app: Arc<App>, permission: Permission) -> Value {
        let refused = self.refused.renewed(most_refused(&app.limiter)).await;
        let quotas = self.quotas.renewed(Quotas::read(&app.limiter)).await;
        let refused_clients: Vec<_> = refused
            .iter()
            .flatten()
            .filter(|log| permission.covers(log.domain.as_bytes()))
            .filter_map(refused_row)
            .collect();
        let nearest: Vec<_> = quotas
            .nearest
            .iter()
            .filter(|row| permission.covers(row.domain.as_bytes()))
            .collect();
        json!({
            "has_history": app.limiter.observers.history.is_some(),
            "refused_clients": refused_clients,
            "refused_problem": (*refused).as_ref().err().map(Error::to_string),
            "nearest": nearest,
            "quotas": *quotas,
        })
    }
}

impl<T> LastLook<T> {
    /// Runs `look` only if one is due.
    async fn renewed(&self, look: impl Future<Output = T>) -> Arc<T> {
        let mut last = self.0.lock().await;
        if let Some((found, next_due)) = &*last
            && Instant::now() < *next_due
        {
            return found.clone();
        }
        let started = Instant::now();
        let found = Arc::new(look.await);
        let next_due = Instant::now() + MIN_PAUSE.max(started.elapsed() * PAUSE_FACTOR);
        *last = Some((found.clone(), next_due));
        found
    }
}

async fn most_refused(limiter: &Limiter) -> Result<Vec<ClientLog>, Error> {
    let Some(history) = &limiter.observers.history else {
        return Ok(Vec::new());
    };
    Ok(history
        .most_refused(&limiter.store, &limiter.active()?.rules, MAX_ROWS)
        .await?)
}

impl Quotas {
    async fn read(limiter: &Limiter) -> Self {
        let mut quotas = Self {
            as_of_ms: now_ms(),
            ..Self::default()
        };
        quotas.problem = find_nearest(limiter, &mut quotas)
            .await
            .err()
            .map(|error| error.to_string());
        quotas
    }
}

async fn find_nearest(limiter: &Limiter, quotas: &mut Quotas) -> Result<(), Error> {
    let active = limiter.active()?;
    let mut pending = Vec::new();
    for domain in active.rules.domains() {
        for limit in domain.clients.ledgers.keys() {
            pending.push(LedgerQuery {
                domain: domain.name.to_string(),
                limit: limit.to_string(),
                ..LedgerQuery::default()
            });
        }
    }
    for _ in 0..MAX_PAGES {
        let Some(query) = pending.pop() else { break };
        let listing = limiter.admin("").ledger(&query).await?;
        quotas.has_gaps |= listing.gaps.iter().any(|gap| gap.cause != GapCause::Began);
        let lines: Vec<_> = listing
            .lines
            .into_iter()
            .filter(|line| !line.is_unlimited)
            .collect();
        quotas.rows += lines.len();
        quotas.spent += lines.iter().filter(|line| line.used >= line.size).count();
        let nearest = &mut quotas.nearest;
        nearest.extend(lines.into_iter().map(|line| NearQuota {
            domain: query.domain.clone(),
            descriptor: show_whole_descriptor(line.name.entries()),
            limit: query.limit.clone(),
            used: line.used,
            size: line.size,
        }));
        nearest.sort_by(|one, other| other.share().total_cmp(&one.share()));
        nearest.truncate(MAX_ROWS);
        if !listing.next_page_token.is_empty() {
            // The ledgers take turns, so that a large one does not hide the others.
            pending.insert(
                0,
                LedgerQuery {
                    page_token: listing.next_page_token,
                    ..query
                },
            );
        }
    }
    quotas.is_partial = !pending.is_empty();
    Ok(())
}

fn refused_row(log: &ClientLog) -> Option<Value> {
    let latest = log.groups.last()?;
    let mut causes = BTreeMap::<_, u64>::new();
    for group in &log.groups {
        *causes.entry(group.cause).or_default() += group.count;
    }
    Some(json!({
        "id": format!("{} {}", log.domain, log.client),
        "domain": log.domain,
        "descriptor": log.client,
        "is_cut": log.is_cut(),
        "rule": latest.limit,
        "causes": causes,
        "calls": log.own_count(),
        "last_ms": latest.last_ms,
    }))
}

#[cfg(test)]
mod tests {
    use tokio::time::{advance, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_look_at_the_ledgers_holds_back_only_the_next_of_its_own() {
        let fleet = Fleet::default();
        let slow_look = async |is_partial| {
            sleep(Duration::from_secs(5)).await;
            Quotas {
                is_partial,
                ..Quotas::default()
            }
        };
        assert!(
            fleet
                .refused
                .renewed(async { Err(Error::NoRules) })
                .await
                .is_err()
        );
        assert!(fleet.quotas.renewed(slow_look(true)).await.is_partial);

        assert!(
            fleet
                .refused
                .renewed(async { Ok(Vec::new()) })
                .await
                .is_ok()
        );
        advance(Duration::from_secs(99)).await;
        assert!(fleet.quotas.renewed(slow_look(false)).await.is_partial);
        advance(Duration::from_secs(1)).await;
        assert!(!fleet.quotas.renewed(slow_look(false)).await.is_partial);
    }
}
