//! Why a caller was refused access, and the count and the log of that.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use parking_lot::Mutex;

use super::callers::{Caller, UNKNOWN};
use super::{Endpoint, Verb};
use crate::telemetry::{Metrics, Throttle};

const LOG_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, thiserror::Error)]
pub enum Refusal {
    /// It holds the name of the header that a token belongs in.
    #[error(
        "the caller is unknown: it sent no token in `{0}`, and neither its certificate nor its network is listed"
    )]
    UnknownCaller(&'static str),
    #[error("the token in `{0}` is malformed, or belongs to no caller")]
    WrongToken(&'static str),
    #[error("this call needs a client certificate")]
    NoCertificate,
    #[error("this call needs the admin token, as `Authorization: Bearer TOKEN`")]
    NeedsAdminToken,
    #[error(
        "this call is off: the server has no --callers-file and no readable --admin-token-file"
    )]
    NoAdminToken,
    #[error(
        "a refund on a limit with `ledger` or `lockout` needs the admin token, or a caller with the verb `refund`"
    )]
    GuardedRefund,
    #[error("the caller lacks the verb `{0}`")]
    Verb(Verb),
    #[error("the caller has no rights in the domain {0:?}")]
    Domain(Box<str>),
}

impl Refusal {
    /// Whether other credentials are needed, which is 401. Otherwise more rights are, which is 403.
    pub fn is_unauthenticated(&self) -> bool {
        !matches!(self, Self::NoAdminToken | Self::Verb(_) | Self::Domain(_))
    }

    /// The label in `headgate_access_refused_total`.
    fn cause(&self) -> &'static str {
        match self {
            Self::UnknownCaller(_)
            | Self::NoCertificate
            | Self::NoAdminToken
            | Self::GuardedRefund => "unknown_caller",
            Self::WrongToken(_) | Self::NeedsAdminToken => "wrong_token",
            Self::Verb(_) => "verb",
            Self::Domain(_) => "domain",
        }
    }
}

pub struct RefusalLog {
    metrics: Arc<Metrics>,
    /// There is one for each caller and cause, so that a flood from one caller does not hide another.
    throttles: Mutex<AHashMap<(Arc<str>, &'static str), Throttle>>,
}

impl RefusalLog {
    pub(super) fn new(metrics: Arc<Metrics>) -> Self {
        for cause in ["unknown_caller", "wrong_token", "tls"] {
            metrics.access_refused.with_label_values(&[UNKNOWN, cause]);
        }
        Self {
            metrics,
            throttles: Mutex::default(),
        }
    }

    /// A series must exist before it grows, or an alert on its rate misses the first refusal.
    pub(super) fn add_series(&self, caller: &str) {
        for cause in ["verb", "domain"] {
            let refused = &self.metrics.access_refused;
            refused.with_label_values(&[caller, cause]);
        }
    }

    /// Counts a connection that failed its TLS handshake.
    pub fn count_handshake(&self) {
        let refused = &self.metrics.access_refused;
        refused.with_label_values(&[UNKNOWN, "tls"]).inc();
    }

    /// Counts and logs a refusal, and hands it back.
    pub(super) fn record(
        &self,
        endpoint: Endpoint,
        caller: Option<&Caller>,
        address: Option<IpAddr>,
        refusal: Refusal,
    ) -> Refusal {
        let name = caller.map_or_else(|| UNKNOWN.into(), |caller| caller.name.clone());
        let refused = &self.metrics.access_refused;
        refused.with_label_values(&[&*name, refusal.cause()]).inc();
        let admitted = self
            .throttles
            .lock()
            .entry((name.clone(), refusal.cause()))
            .or_insert_with(|| Throttle::new(LOG_INTERVAL))
            .admit();
        if let Some(more) = admitted {
            tracing::warn!(
                caller = &*name,
                call = endpoint.name,
                peer = address.map(tracing::field::display),
                cause = %refusal,
                more,
                "refused access"
            );
        }
        refusal
    }
}
