//! Decides who may do what. Every route and RPC goes through here.
//!
//! The check has two steps, because a call's domain is in its body:
//!
//! 1. [`Access::admit`] sees only the head. It finds the caller, and checks the verb that `endpoint`
//!    lists for the route or RPC.
//! 2. [`Access::check`] sees the decoded request, and checks what `scope` says that it touches.

mod callers;
mod endpoint;
mod peer;
mod refusal;
mod scope;

use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;

use anyhow::Context;
use arc_swap::ArcSwap;
use futures_util::StreamExt;
use http::HeaderMap;
use tokio::sync::Notify;

use self::callers::Caller;
pub use self::callers::{Callers, Verb, check_name, token_sha256};
pub use self::endpoint::{Endpoint, GATE_TOKEN, Requirement};
use self::peer::Identity;
pub use self::peer::Peer;
pub use self::refusal::Refusal;
use self::refusal::RefusalLog;
pub use self::scope::Scoped;
use super::AccessSettings;
use crate::secret;
use crate::source::{file_versions, read_file};
use crate::telemetry::Metrics;

pub struct Access {
    /// The file that names the callers, and its last good version.
    callers: Option<(PathBuf, ArcSwap<Callers>)>,
    admin_token_file: Option<PathBuf>,
    admin: Arc<Caller>,
    pub refusals: RefusalLog,
    metrics: Arc<Metrics>,
}

/// Shows that a call passed the first step, and carries its caller to the second.
#[derive(Clone)]
pub struct Permission {
    endpoint: Endpoint,
    /// It is `None` if anyone may make the call.
    identity: Option<Arc<Identity>>,
    /// What an unknown caller sent as its token. Only a refund can need it.
    token: Option<Box<[u8]>>,
}

impl Permission {
    /// Records, ledgers and the refusal history are shown only on loopback, or to a known caller.
    pub fn may_see_clients(&self) -> bool {
        self.identity.is_some() || self.endpoint.requirement == Requirement::Open
    }

    /// The caller's name, as events and the log give it.
    pub fn caller(&self) -> &str {
        self.identity
            .as_ref()
            .map_or("anonymous", |identity| &identity.caller.name)
    }

    /// Logs a `manage` call that has succeeded.
    pub fn log_accepted(&self, domain: &str) {
        let address = self.identity.as_ref().and_then(|identity| identity.address);
        tracing::info!(target: "audit", caller = self.caller(), call = self.endpoint.name, domain = &*shown_domain(domain.as_bytes()), peer = address.map(tracing::field::display), "accepted a manage call");
    }

    /// Whether the caller's rights extend to every domain.
    pub fn covers_all(&self) -> bool {
        self.identity
            .as_ref()
            .is_none_or(|identity| identity.caller.has_every_domain())
    }

    /// Whether the caller's rights extend to this domain.
    pub fn covers(&self, domain: &[u8]) -> bool {
        self.identity
            .as_ref()
            .is_none_or(|identity| identity.caller.has_domain(domain))
    }
}

impl Access {
    pub fn new(settings: &AccessSettings, metrics: Arc<Metrics>) -> anyhow::Result<Self> {
        if let Some(file) = &settings.admin_token_file {
            secret::read(file).context("--admin-token-file")?;
        }
        let refusals = RefusalLog::new(metrics.clone());
        let mut callers = None;
        if let Some(file) = &settings.callers_file {
            let first = read_callers(file).context("--callers-file")?;
            first.names().for_each(|name| refusals.add_series(name));
            callers = Some((file.clone(), ArcSwap::from_pointee(first)));
        }
        Ok(Self {
            callers,
            admin_token_file: settings.admin_token_file.clone(),
            admin: Arc::new(Caller::admin()),
            refusals,
            metrics,
        })
    }

    /// Puts each new version of the callers file into force. A bad version leaves the last good one.
    /// It never returns.
    pub async fn keep_current(&self, reload: Arc<Notify>) {
        if let Some((file, in_force)) = &self.callers {
            let mut versions = pin!(file_versions(file.clone(), reload));
            while let Some(version) = versions.next().await {
                match version.and_then(|bytes| Callers::parse(file, &bytes)) {
                    Ok(callers) => {
                        let names = callers.names();
                        names.for_each(|name| self.refusals.add_series(name));
                        in_force.store(Arc::new(callers));
                        self.metrics.callers_last_load_ok.set(1);
                        tracing::info!("loaded callers");
                    }
                    Err(error) => {
                        self.metrics.callers_last_load_ok.set(0);
                        tracing::error!(
                            cause = format!("{error:#}"),
                            "refused new callers, and kept those in force"
                        );
                    }
                }
            }
        }
        std::future::pending().await
    }

    /// Finds who sent a request, and checks that they have the endpoint's verb.
    pub fn admit(
        &self,
        endpoint: Endpoint,
        peer: &Peer,
        headers: &HeaderMap,
    ) -> Result<Permission, Refusal> {
        let refuse = |caller: Option<&Caller>, refusal| {
            self.refusals
                .record(endpoint, caller, peer.address, refusal)
        };
        let identity = self
            .identify(endpoint, peer, headers)
            .map_err(|refusal| refuse(None, refusal))?;
        if let (Some(identity), Some(verb)) = (&identity, endpoint.requirement.verb())
            && !identity.caller.may(verb)
        {
            return Err(refuse(Some(&identity.caller), Refusal::Verb(verb)));
        }
        let token = endpoint
            .token(headers)
            .filter(|_| identity.is_none())
            .map(Box::from);
        Ok(Permission {
            endpoint,
            identity,
            token,
        })
    }

    /// Checks that the caller may touch what the request touches.
    pub fn check(&self, permission: &Permission, request: &impl Scoped) -> Result<(), Refusal> {
        let Permission {
            endpoint, identity, ..
        } = permission;
        let Some(identity) = identity else {
            return Ok(());
        };
        let (caller, address) = (&*identity.caller, identity.address);
        let domain = request.domain();
        let refusal = if !caller.has_domain(domain) {
            Some(Refusal::Domain(shown_domain(domain)))
        } else if !caller.may(Verb::Refund) && !request.refunds().is_empty() {
            Some(Refusal::Verb(Verb::Refund))
        } else if !caller.may(Verb::Override) && request.has_override() {
            Some(Refusal::Verb(Verb::Override))
        } else {
            None
        };
        if let Some(refusal) = refusal {
            return Err(self
                .refusals
                .record(*endpoint, Some(caller), address, refusal));
        }

        Ok(())
    }

    /// Checks a refund that would lower a bill or end a lockout. Without a callers file, it needs the admin token.
    pub fn check_guarded_refund(&self, permission: &Permission) -> Result<(), Refusal> {
        let is_admin = |token| self.is_admin_token(token) == Some(true);
        if permission.identity.is_some() || permission.token.as_deref().is_some_and(is_admin) {
            return Ok(());
        }
        Err(self
            .refusals
            .record(permission.endpoint, None, None, Refusal::GuardedRefund))
    }

    /// Returns the caller, or `None` if it does not matter who calls.
    fn identify(
        &self,
        endpoint: Endpoint,
        peer: &Peer,
        headers: &HeaderMap,
    ) -> Result<Option<Arc<Identity>>, Refusal> {
        if endpoint.requirement == Requirement::Open {
            return Ok(None);
        }
        let Some((_, callers)) = &self.callers else {
            return self.identify_without_callers(endpoint, peer, headers);
        };
        let token = endpoint.token(headers);
        if let Some(identity) = peer.identify(&callers.load(), token) {
            return Ok(Some(identity));
        }
        match token {
            Some(token) if self.is_admin_token(token) == Some(true) => {
                Ok(Some(peer.known_as(self.admin.clone())))
            }
            Some(_) => Err(Refusal::WrongToken(endpoint.token_header())),
            None => Err(Refusal::UnknownCaller(endpoint.token_header())),
        }
    }

    fn identify_without_callers(
        &self,
        endpoint: Endpoint,
        peer: &Peer,
        headers: &HeaderMap,
    ) -> Result<Option<Arc<Identity>>, Refusal> {
        if peer.lacks_certificate {
            return Err(Refusal::NoCertificate);
        }
        if !matches!(endpoint.requirement, Requirement::VerbOrAdminToken(_)) {
            return Ok(None);
        }
        match self.is_admin_token(endpoint.token(headers).unwrap_or_default()) {
            Some(true) => Ok(Some(peer.known_as(self.admin.clone()))),
            Some(false) => Err(Refusal::NeedsAdminToken),
            None => Err(Refusal::NoAdminToken),
        }
    }

    /// It is `None` if the server has no admin token. The file is read each time, so the token can
    /// change under a running server.
    fn is_admin_token(&self, given: &[u8]) -> Option<bool> {
        let token = secret::read(self.admin_token_file.as_deref()?).ok()?;
        // BLAKE3's hashes are compared in constant time, and hide the token's length.
        Some(blake3::hash(given) == blake3::hash(token.as_bytes()))
    }
}

fn read_callers(file: &Path) -> anyhow::Result<Callers> {
    Callers::parse(file, &read_file(file)?)
}

/// A caller chooses the domain, so only its start goes into a message.
fn shown_domain(domain: &[u8]) -> Box<str> {
    const MAX_BYTES: usize = 256;
    String::from_utf8_lossy(&domain[..domain.len().min(MAX_BYTES)]).into()
}
