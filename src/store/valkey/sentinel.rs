//! Follows a failover as it happens, from the events that sentinels publish.
//!
//! In a planned failover the old primary goes on taking writes, which are all lost, for a second or
//! more before the sentinels name the new one. They do announce their choice before they promote it. So
//! that replica is watched, and calls move to it the moment that it becomes a primary.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::PATIENCE;
use super::address::Endpoint;
use super::connection::{CommandError, Dialer, ServerRole};

/// The leading sentinel has chosen a replica to promote.
const SELECTED: &str = "+selected-slave";
/// A sentinel now names the new primary.
const SWITCHED: &str = "+switch-master";
/// How often the chosen replica is asked for its role. It is short because writes that reach the old
/// primary between the promotion and the next question are lost.
const ROLE_INTERVAL: Duration = Duration::from_millis(1);
/// A promotion that takes longer than this is found by asking the sentinels.
const PROMOTION_TIMEOUT: Duration = Duration::from_secs(10);
const RESUBSCRIBE_PAUSE: Duration = Duration::from_secs(2);

pub struct SentinelEvents {
    pub sentinel: Endpoint,
    /// What the sentinels call the primary.
    pub name: String,
    pub sentinel_dialer: Dialer,
    pub data_dialer: Dialer,
    /// Called after each event, with the promotion if the event was one.
    pub on_event: Box<dyn Fn(Option<Promotion>) + Send + Sync>,
}

/// A replica that is about to replace its primary.
#[derive(Debug, PartialEq, Eq)]
pub struct Promotion {
    pub old: Endpoint,
    pub new: Endpoint,
}

impl SentinelEvents {
    /// Runs until it is cancelled. Without these events a failover is still found, only later.
    pub async fn follow(self) {
        loop {
            if let Err(error) = self.listen().await {
                tracing::debug!(sentinel = %self.sentinel, cause = %error, "cannot follow a sentinel's events");
            }
            sleep(RESUBSCRIBE_PAUSE).await;
        }
    }

    async fn listen(&self) -> Result<(), CommandError> {
        let subscribe = async {
            let connection = self.sentinel_dialer.dial(&self.sentinel).await?;
            let events = connection.subscribe(&[SELECTED, SWITCHED]).await?;
            Ok((connection, events))
        };
        let (connection, mut events) = timeout(PATIENCE, subscribe)
            .await
            .unwrap_or(Err(CommandError::late(PATIENCE)))?;
        loop {
            let event = tokio::select! {
                event = events.next() => event,
                () = connection.closed() => None,
            };
            let (channel, text) = event.ok_or_else(CommandError::closed)?;
            let promotion = if channel == SELECTED {
                parse_selection(&text, &self.name, &self.sentinel)
            } else {
                None
            };
            let mut confirmed = None;
            if let Some(promotion) = promotion
                && let Ok(Ok(())) =
                    timeout(PROMOTION_TIMEOUT, self.wait_until_primary(&promotion.new)).await
            {
                confirmed = Some(promotion);
            }
            (self.on_event)(confirmed);
        }
    }

    async fn wait_until_primary(&self, replica: &Endpoint) -> Result<(), CommandError> {
        let mut connection = self.data_dialer.dial(replica).await?;
        loop {
            match connection.role().await {
                Ok(ServerRole::Primary) => return Ok(()),
                Ok(ServerRole::Replica) => sleep(ROLE_INTERVAL).await,
                Ok(ServerRole::Unknown) => {
                    return Err(CommandError::Reply("it does not answer ROLE".into()));
                }
                // A sentinel disconnects a replica's clients as it promotes it.
                Err(_) => connection = self.data_dialer.dial(replica).await?,
            }
        }
    }
}

/// Reads `slave NAME HOST PORT @ PRIMARY_NAME HOST PORT`, if it is about the primary called `name`.
fn parse_selection(text: &str, name: &str, sentinel: &Endpoint) -> Option<Promotion> {
    let words: Vec<_> = text.split(' ').collect();
    let [
        _,
        _,
        new_host,
        new_port,
        "@",
        primary_name,
        old_host,
        old_port,
    ] = words[..]
    else {
        return None;
    };
    if primary_name != name {
        return None;
    }
    Some(Promotion {
        old: Endpoint::announced(old_host, old_port.parse().ok()?, sentinel)?,
        new: Endpoint::announced(new_host, new_port.parse().ok()?, sentinel)?,
    })
}
