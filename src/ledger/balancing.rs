//! Makes a counter's credit agree with the ledger exactly, after a fault may have parted them.
//!
//! The store may charge a call whose answer is lost. And a counter that is mended while calls go on can miss the latest
//! of them. A count that is a little off ends with its period, but a balance lasts. So the two are compared again once
//! the client is quiet.

use std::sync::Arc;

use ahash::AHashMap;

use futures_util::future::join_all;

use super::{Book, Ledgers};
use crate::algorithm::{FixedWindow, Limit};
use crate::policy::FailurePolicy;
use crate::store::billing::{RowId, Total};
use crate::store::{Action, Charge, Check, CounterKey, Failure};
use crate::time::{Micros, SECOND};

const MAX_WATCHED: usize = 50_000;
const MAX_LOOKS_A_TURN: usize = 128;
/// A client that is never quiet is given up after this long.
const WATCHED_FOR: Micros = 86_400 * SECOND;

#[derive(Default)]
pub struct Balancing(AHashMap<CounterKey, Watched>);

struct Watched {
    book: Arc<Book>,
    row: RowId,
    limit: Limit,
    since: Micros,
    /// The counter at the last look, and the time of that look.
    seen: Option<FixedWindow>,
    seen_at: Micros,
}

impl Balancing {
    /// Watches a counter whose row has come to `total`, unless its client has never had credit.
    pub fn watch(
        &mut self,
        key: CounterKey,
        book: &Arc<Book>,
        row: RowId,
        limit: &Limit,
        total: &Total,
        now: Micros,
    ) {
        let has_credit = limit.credit > 0 || total.credit_spent > 0;
        if has_credit && self.0.len() < MAX_WATCHED {
            self.0.insert(
                key,
                Watched {
                    book: book.clone(),
                    row,
                    limit: limit.clone(),
                    since: now,
                    seen: None,
                    seen_at: 0,
                },
            );
        }
    }

    /// Every replica has written its usage up to `through`.
    pub async fn run(&mut self, ledgers: &Ledgers, through: Micros) {
        let now = ledgers.store.now();
        self.0
            .retain(|_, watched| now < watched.since + WATCHED_FOR);
        let mut due: Vec<_> = self
            .0
            .iter_mut()
            .filter(|(_, watched)| watched.seen_at < through)
            .collect();
        due.sort_unstable_by_key(|(_, watched)| watched.seen_at);
        due.truncate(MAX_LOOKS_A_TURN);
        let mut looks = Vec::new();
        for (&key, watched) in due {
            looks
                .push(async move { (watched.look(ledgers, key).await == Ok(true)).then_some(key) });
        }
        for key in join_all(looks).await.into_iter().flatten() {
            self.0.remove(&key);
        }
    }
}

impl Watched {
    /// If the counter has not changed since the last look, the row has all that it counted. Returns whether the two agree.
    async fn look(&mut self, ledgers: &Ledgers, key: CounterKey) -> Result<bool, Failure> {
        let store = &ledgers.store;
        let Some(row) = ledgers.row_with_id(&self.book, self.row).await? else {
            return Ok(true);
        };
        let read = Check::of_quota(key, self.limit.clone(), Action::Take(Charge::Never), 0);
        let counter = store
            .apply(std::slice::from_ref(&read), FailurePolicy::Error, None)
            .await?[0]
            .window_before();
        self.seen_at = store.now();
        if self.seen.replace(counter) != Some(counter) {
            return Ok(false);
        }
        let credit_spent = row.credit_spent.max(0) as u64;
        if credit_spent != counter.credit_spent {
            let check = Check {
                limit: Limit {
                    pinned_end: Some(counter.end),
                    ..read.limit.clone()
                },
                ..read
            };
            let from_credit = match row.periods.iter().find(|period| period.end == counter.end) {
                // A reset has emptied the window, and left the period's bill.
                Some(period) if period.reset_at > 0 => counter.from_credit.min(credit_spent),
                Some(period) => period.from_credit.max(0) as u64,
                None => 0,
            };
            let set = [
                check.then(Action::Clear, 0),
                check.then(Action::ReturnCredit, counter.credit_spent),
                check.then(
                    Action::Raise {
                        from_credit,
                        credit_spent,
                    },
                    counter.count - counter.from_credit + from_credit,
                ),
            ];
            store.apply(&set, FailurePolicy::Error, None).await?;
            // A call may have come between the look and this.
            return Ok(false);
        }
        Ok(true)
    }
}
