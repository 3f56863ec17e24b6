//! Workers that reserve on one replica and settle on another, while the faults go on.

use std::cell::RefCell;
use std::collections::BTreeMap;

use super::*;

/// The `max` of the rule `job`.
const MAX: u64 = 8;
const WORKERS: usize = 11;
/// A fault can leave slots taken, so the workers change to a new client after this many calls.
const CALLS_PER_CLIENT: usize = 150;

#[derive(Default)]
pub struct Slots {
    calls: Cell<usize>,
    clients: RefCell<BTreeMap<String, Held>>,
}

#[derive(Debug, Default)]
struct Held {
    now: u64,
    most: u64,
    /// The reserves and the settles that got no answer from the store. Each may have left a slot taken.
    unanswered: u64,
}

impl Slots {
    pub async fn work(&self, replicas: &[Grpc], round: u64, is_over: &Cell<bool>) {
        let worker = async |number: usize| {
            let (one, other) = (
                &replicas[number % replicas.len()],
                &replicas[(number + 1) % replicas.len()],
            );
            while !is_over.get() {
                let calls = self.calls.replace(self.calls.get() + 1);
                self.run_job(
                    one,
                    other,
                    &format!("job={round}-{}", calls / CALLS_PER_CLIENT),
                )
                .await;
            }
        };
        join_all((0..WORKERS).map(worker)).await;
    }

    async fn run_job(&self, reserver: &Grpc, settler: &Grpc, client: &str) {
        let note = |change: &dyn Fn(&mut Held)| {
            change(self.clients.borrow_mut().entry(client.into()).or_default())
        };
        let answer = reserver.check(check_request("test", &[client])).await;
        match &answer {
            Ok(answer) if answer.allowed => {
                note(&|held| (held.now, held.most) = (held.now + 1, held.most.max(held.now + 1)))
            }
            Ok(_) => {}
            Err(_) => note(&|held| held.unanswered += 1),
        }
        tokio::time::sleep(Duration::from_millis(30)).await;
        if let Ok(v1::CheckResponse {
            allowed: true,
            reservation,
            ..
        }) = answer
        {
            note(&|held| held.now -= 1);
            let settled = settler
                .limiter()
                .settle(v1::SettleRequest {
                    costs: Vec::new(),
                    reservation,
                    cost: None,
                })
                .await;
            if !settled.is_ok_and(|settled| !settled.get_ref().degraded) {
                note(&|held| held.unanswered += 1);
            }
        }
    }

    pub async fn check(self, replica: &Headgate, promise: &Promise) {
        let clients = self.clients.take();
        assert!(clients.values().any(|held| held.most > 0), "no job ran");
        for (client, held) in clients {
            let taken = used(replica, &[&client]).await[0];
            let context = format!("{client} has {taken} slots taken after {held:?}");
            assert!(
                held.unanswered == 0 || promise.may_fail_calls,
                "a call failed: {context}"
            );
            // A store that loses writes can lose a reserve, or a settle.
            if !promise.may_lose_writes {
                assert!(held.most <= MAX, "too many were in flight: {context}");
                assert!(taken <= held.unanswered, "a slot leaked: {context}");
            }
        }
    }
}
