//! Posts each event at least once, signed as <https://www.standardwebhooks.com> says.
//!
//! A domain's events go in their order. The store has how far they have come, and which replica is posting them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::StatusCode;
use ring::hmac;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::WebhookSettings;
use super::clients::shown_event;
use crate::events::{self, Event};
use crate::limiter::{Limiter, mask_event};
use crate::secret;
use crate::store::{Failure, signals};
use crate::telemetry::Throttle;
use crate::time::{Micros, SECOND};
use crate::tls::ClientTls;

const INTERVAL: Duration = Duration::from_millis(500);
const POST_TIMEOUT: Duration = Duration::from_secs(10);
/// One domain's events are posted for this long, and then the next domain's.
const TURN: Duration = Duration::from_secs(1);
/// Another replica takes over if the one that is posting has said nothing for this long.
const LEASE: Micros = 15 * SECOND;
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// An event that the receiver has called malformed this often is left out, so that those behind it can go.
const MAX_REJECTIONS: u32 = 10;
/// The field of a domain's events that has the [`Progress`].
const PROGRESS: &str = "webhook";

/// Its JSON is the stored form.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Progress {
    /// The number of the next event to post.
    next: u64,
    /// Events from before the first replica had a webhook are not posted.
    since: Micros,
    /// A replica is posting until this time.
    leased_until: Micros,
}

pub struct Poster {
    settings: WebhookSettings,
    limiter: Arc<Limiter>,
    client: reqwest::Client,
    started: Micros,
    warnings: Throttle,
}

/// A domain that may have events to post.
#[derive(Default)]
struct Backlog {
    events: u64,
    /// How often in a row a post has failed, and when the next may be made.
    failures: u32,
    paused_until: Option<Instant>,
}

impl Poster {
    pub fn new(settings: WebhookSettings, limiter: Arc<Limiter>) -> anyhow::Result<Self> {
        read_key(&settings)?;
        // Plain HTTP needs no authorities, and so works on a machine that has none.
        let client = if settings.url.scheme() == "http" {
            reqwest::Client::builder().tls_certs_only([])
        } else {
            reqwest::Client::builder().tls_backend_preconfigured(ClientTls::default().config()?)
        };
        let client = client
            .redirect(reqwest::redirect::Policy::none())
            .timeout(POST_TIMEOUT);
        Ok(Self {
            settings,
            client: client.build()?,
            started: limiter.store.now(),
            limiter,
            warnings: Throttle::new(Duration::from_secs(10)),
        })
    }

    pub async fn run(self) {
        let (mut watcher, mut backlogs) = (
            signals::Watcher::default(),
            BTreeMap::<String, Backlog>::new(),
        );
        loop {
            for domain in watcher
                .news(&self.limiter.store, events::TOPIC)
                .await
                .unwrap_or_default()
            {
                backlogs.entry(domain).or_default();
            }
            let mut finished = Vec::new();
            for (domain, backlog) in &mut backlogs {
                // While the store is away, the domain stays on the list.
                if self.take_turn(domain, backlog).await.is_ok() && backlog.events == 0 {
                    finished.push(domain.clone());
                }
            }
            backlogs.retain(|domain, _| !finished.contains(domain));
            self.limiter
                .observers
                .metrics
                .webhook_backlog
                .set(backlogs.values().map(|backlog| backlog.events as i64).sum());
            sleep(INTERVAL).await;
        }
    }

    async fn take_turn(&self, domain: &str, backlog: &mut Backlog) -> Result<(), Failure> {
        let (store, events) = (&self.limiter.store, &self.limiter.events);
        let stored = store
            .tables
            .get_one(&events::table_of(domain), PROGRESS)
            .await?;
        let span = events.span(domain).await?;
        let known = serde_json::from_slice(&stored).unwrap_or(Progress {
            next: span.first,
            since: self.started,
            leased_until: 0,
        });
        let mut progress = Progress {
            next: known.next.max(span.first),
            leased_until: store.now() + LEASE,
            ..known
        };
        backlog.events = span.next.saturating_sub(progress.next);
        if backlog.events == 0
            || known.leased_until > store.now()
            || backlog.paused_until > Some(Instant::now())
        {
            return Ok(());
        }
        let Some(leased) = self.write(domain, stored, progress).await? else {
            return Ok(());
        };
        self.limiter
            .observers
            .metrics
            .events_dropped
            .inc_by(progress.next - known.next);

        let (end_of_turn, (page, after_page)) = (
            Instant::now() + TURN,
            events.read(domain, progress.next, span).await?,
        );
        progress.next = after_page;
        for (number, event) in page
            .into_iter()
            .filter(|(_, event)| event.time >= known.since && !event.is_restored)
        {
            if Instant::now() > end_of_turn || !self.deliver(domain, number, event, backlog).await {
                progress.next = number;
                break;
            }
        }
        backlog.events = span.next - progress.next;
        self.write(
            domain,
            leased,
            Progress {
                leased_until: 0,
                ..progress
            },
        )
        .await
        .map(drop)
    }

    /// Returns what it wrote, unless another replica has written since `stored` was read.
    async fn write(
        &self,
        domain: &str,
        stored: Bytes,
        progress: Progress,
    ) -> Result<Option<Bytes>, Failure> {
        let new = Bytes::from(serde_json::to_vec(&progress).unwrap_or_default());
        let (expected, changes) = (
            vec![(PROGRESS.into(), stored)],
            vec![(PROGRESS.into(), new.clone())],
        );
        Ok(self
            .limiter
            .store
            .tables
            .write(&events::table_of(domain), expected, changes)
            .await?
            .then_some(new))
    }

    /// Returns whether the next event may go.
    async fn deliver(
        &self,
        domain: &str,
        number: u64,
        event: Event,
        backlog: &mut Backlog,
    ) -> bool {
        let (metrics, id) = (&self.limiter.observers.metrics, event.id(number));
        let (cause, is_rejected) = match self.post(domain, number, event).await {
            Ok(status) if status.is_success() => {
                backlog.failures = 0;
                return true;
            }
            Ok(status) => (
                format!("it answered {status}"),
                [
                    StatusCode::BAD_REQUEST,
                    StatusCode::PAYLOAD_TOO_LARGE,
                    StatusCode::UNPROCESSABLE_ENTITY,
                ]
                .contains(&status),
            ),
            Err(error) => (format!("{error:#}"), false),
        };
        metrics.webhook_failures.inc();
        backlog.failures += 1;
        if is_rejected && backlog.failures >= MAX_REJECTIONS {
            tracing::error!(
                domain,
                event = id,
                cause,
                "gave up on posting an event. `headgate events` still lists it"
            );
            metrics.events_dropped.inc();
            backlog.failures = 0;
            return true;
        }
        backlog.paused_until = Some(
            Instant::now()
                + INTERVAL
                    .saturating_mul(2_u32.saturating_pow(backlog.failures))
                    .min(MAX_PAUSE),
        );
        if let Some(more) = self.warnings.admit() {
            tracing::warn!(
                domain,
                event = id,
                cause,
                more,
                "cannot post to the webhook, and will try again"
            );
        }
        false
    }

    async fn post(
        &self,
        domain: &str,
        number: u64,
        mut event: Event,
    ) -> anyhow::Result<StatusCode> {
        let active = self.limiter.active()?;
        let settings = active.rules.clients_or_secrets(domain.as_bytes());
        mask_event(&mut event, settings);
        let shown = shown_event(domain, number, &event, settings);
        let (body, timestamp) = (
            serde_json::to_string(&shown)?,
            self.limiter.store.now() / SECOND,
        );
        let signature = hmac::sign(
            &read_key(&self.settings)?,
            format!("{}.{timestamp}.{body}", shown.id).as_bytes(),
        );
        let request = self
            .client
            .post(self.settings.url.clone())
            .header("content-type", "application/json")
            .header("webhook-id", shown.id)
            .header("webhook-timestamp", timestamp)
            .header(
                "webhook-signature",
                format!("v1,{}", STANDARD.encode(signature)),
            );
        Ok(request
            .body(body)
            .send()
            .await
            .map_err(reqwest::Error::without_url)?
            .status())
    }
}

/// The file is read for each post, so the secret can change under a running server.
fn read_key(settings: &WebhookSettings) -> anyhow::Result<hmac::Key> {
    const FORM: &str = "--webhook-secret-file must hold `whsec_` and then at least 24 bytes in base64, as from `echo whsec_$(openssl rand -base64 32)`";
    let text = secret::read(&settings.secret_file).context("--webhook-secret-file")?;
    let key = STANDARD
        .decode(text.strip_prefix("whsec_").unwrap_or(&text))
        .ok()
        .context(FORM)?;
    ensure!(key.len() >= 24, FORM);
    Ok(hmac::Key::new(hmac::HMAC_SHA256, &key))
}
