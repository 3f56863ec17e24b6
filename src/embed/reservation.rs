//! Reservations in the library.

use super::{Decision, Error, Limiter, Request};
use crate::limiter::{self, Costs};

/// The verdict on a request, and the slots and the estimate that it holds if it was allowed.
///
/// Call [`Reservation::settle`] when the work ends. Dropping it settles too, and leaves the estimate standing.
#[must_use = "dropping a reservation frees its slots"]
pub struct Reservation {
    decision: Decision,
    /// It is `None` for a refusal, and once it is settled.
    open: Option<limiter::Reservation>,
    limiter: Limiter,
}

impl Limiter {
    /// Takes a slot of each `in_flight` limit, and charges the request's cost to the other limits as an estimate.
    ///
    /// ```
    /// use headgate::{Limiter, Request, Rules};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), headgate::Error> {
    /// let rules = "{domain: jobs, descriptors: [{key: user, rate_limit: {algorithm: in_flight, max: 1}}]}";
    /// let limiter = Limiter::in_memory(Rules::parse(rules)?);
    /// let request = Request::new("jobs").descriptor([("user", "42")]);
    ///
    /// let job = limiter.reserve(&request).await?;
    /// assert!(job.decision().allowed);
    /// assert!(!limiter.reserve(&request).await?.decision().allowed);
    /// job.settle(None).await?;
    /// assert!(limiter.reserve(&request).await?.decision().allowed);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn reserve(&self, request: &Request) -> Result<Reservation, Error> {
        let checked = self
            .0
            .check(&mut request.call(), true, request.max_wait, None)
            .await;
        let (decision, open) = checked.map_err(Error::of)?;
        Ok(Reservation {
            decision: Decision::of(&decision),
            open,
            limiter: self.clone(),
        })
    }
}

impl Reservation {
    /// Whether the work may go ahead, and where its limits stand.
    pub fn decision(&self) -> &Decision {
        &self.decision
    }

    /// Frees the slots, and corrects the estimate to `cost` if there is one. For a refusal it does nothing.
    ///
    /// If the store gives no answer, this fails with [`Error::Unavailable`] and the settle is tried again in the background.
    pub async fn settle(self, cost: Option<u64>) -> Result<(), Error> {
        self.settle_at(cost.into()).await
    }

    /// Like [`Reservation::settle`], with a cost for each descriptor of the request.
    pub async fn settle_each(self, costs: impl Into<Vec<u64>>) -> Result<(), Error> {
        self.settle_at(Costs::OfDescriptors(costs.into())).await
    }

    async fn settle_at(mut self, costs: Costs) -> Result<(), Error> {
        let Some(open) = &self.open else {
            return Ok(());
        };
        let settled = self.limiter.0.settle(open, costs, true, None).await;
        // After a wrong cost, dropping the reservation still frees its slots.
        self.open.take_if(|_| settled.is_ok());
        if settled.map_err(Error::of)?.degraded {
            return Err(Error::Unavailable(
                "the store gave no answer to the settle".into(),
            ));
        }
        Ok(())
    }

    /// Starts the timeout again, for work that takes longer. It fails with [`Error::NotFound`] once that has passed.
    pub async fn renew(&self) -> Result<(), Error> {
        let open = self
            .open
            .as_ref()
            .ok_or_else(|| Error::NotFound("the reservation was refused".into()))?;
        self.limiter.0.renew(open, None).await.map_err(Error::of)
    }
}

/// This is a fallback for work that was cancelled or that panicked.
impl Drop for Reservation {
    fn drop(&mut self) {
        let Some(open) = self.open.take() else {
            return;
        };
        let limiter = self.limiter.0.clone();
        let settle = async move { limiter.settle(&open, Costs::AsEstimated, true, None).await };
        drop(self.limiter.0.store.tasks.finish(None, settle));
    }
}
