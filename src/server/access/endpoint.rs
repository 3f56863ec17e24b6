//! What each route and RPC asks of its caller.

use http::HeaderMap;

use self::Requirement::{Open, Verb as Needs, VerbOrAdminToken};
use super::Verb::{self, Check, Manage, Read};
use crate::server::Method;

const GATE: &str = "/v1/gate/{domain}";
/// The header that holds the token at the gate. Proxies forward the end user's `Authorization`, so the
/// gate must not read that.
pub const GATE_TOKEN: &str = "Headgate-Token";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Requirement {
    /// Anyone may call.
    Open,
    /// The caller needs this verb. Without a callers file, anyone may call.
    Verb(Verb),
    /// The caller needs this verb. Without a callers file, it needs the admin token.
    VerbOrAdminToken(Verb),
}

/// Every route of the HTTP port. A path that is not listed here is never served.
const ROUTES: &[(&str, Requirement)] = &[
    ("/json", Needs(Check)),
    ("/v1/check", Needs(Check)),
    ("/v1/settle", Needs(Check)),
    ("/v1/renew", Needs(Check)),
    (GATE, Needs(Check)),
    ("/v1/usage", Needs(Read)),
    ("/v1/reset", VerbOrAdminToken(Manage)),
    ("/v1/why", VerbOrAdminToken(Read)),
    ("/v1/top", VerbOrAdminToken(Read)),
    ("/v1/clients/set", VerbOrAdminToken(Manage)),
    ("/v1/clients/get", VerbOrAdminToken(Read)),
    ("/v1/clients/delete", VerbOrAdminToken(Manage)),
    ("/v1/clients/list", VerbOrAdminToken(Read)),
    ("/v1/clients/grant", VerbOrAdminToken(Manage)),
    ("/v1/ledger", VerbOrAdminToken(Read)),
    ("/v1/clients/credit", VerbOrAdminToken(Manage)),
    ("/v1/clients/erase", VerbOrAdminToken(Manage)),
    ("/v1/events", VerbOrAdminToken(Read)),
    ("/v1/backup", VerbOrAdminToken(Read)),
    ("/v1/restore", VerbOrAdminToken(Manage)),
    ("/v1/outline", VerbOrAdminToken(Read)),
    ("/metrics", Needs(Read)),
    ("/healthcheck", Open),
    ("/livez", Open),
    ("/openapi.json", Open),
];

/// The console's data that needs no token while there is no callers file.
const CONSOLE_ROUTES: &[&str] = &["/api/state", "/api/explain", "/rlconfig", "/stats"];

/// A route or an RPC.
#[derive(Clone, Copy, Debug)]
pub struct Endpoint {
    /// What the log calls it.
    pub name: &'static str,
    pub requirement: Requirement,
}

impl Requirement {
    pub fn verb(self) -> Option<Verb> {
        match self {
            Open => None,
            Needs(verb) | VerbOrAdminToken(verb) => Some(verb),
        }
    }
}

impl Endpoint {
    /// Health and reflection are not among the methods, and are open.
    pub fn of_rpc(method: Method) -> Self {
        let requirement = match method {
            Method::ShouldRateLimit | Method::Check | Method::Settle | Method::Renew => {
                Needs(Check)
            }
            Method::Usage => Needs(Read),
            Method::Why
            | Method::Top
            | Method::GetClient
            | Method::ListClients
            | Method::Ledger
            | Method::Backup
            | Method::Outline
            | Method::Events => VerbOrAdminToken(Read),
            Method::Reset
            | Method::SetClients
            | Method::DeleteClient
            | Method::Grant
            | Method::Credit
            | Method::Restore
            | Method::Erase => VerbOrAdminToken(Manage),
        };
        Self {
            name: method.full_name(),
            requirement,
        }
    }

    /// A route of the HTTP port.
    pub fn of_route(path: &str) -> Option<Self> {
        let route = if path.starts_with("/v1/gate/") {
            GATE
        } else {
            path
        };
        let &(name, requirement) = ROUTES.iter().find(|(name, _)| *name == route)?;
        Some(Self { name, requirement })
    }

    /// A route of a console that is not on loopback. Its page holds no data, so that is open.
    pub fn of_console(path: &str) -> Self {
        let requirement = if CONSOLE_ROUTES.contains(&path) {
            Needs(Read)
        } else if path.starts_with("/api/") {
            VerbOrAdminToken(Read)
        } else {
            Open
        };
        Self {
            name: "the console",
            requirement,
        }
    }

    /// A route of the metrics listener, or of a console on loopback.
    pub fn open() -> Self {
        Self {
            name: "an open listener",
            requirement: Open,
        }
    }

    pub(super) fn token_header(self) -> &'static str {
        if self.name == GATE {
            GATE_TOKEN
        } else {
            "Authorization"
        }
    }

    /// The token that a request presents, if it presents any. A malformed header gives an empty
    /// token, which is always wrong, so that it does not fall back to a certificate or a network.
    pub(super) fn token(self, headers: &HeaderMap) -> Option<&[u8]> {
        if self.name == GATE {
            let value = headers.get(GATE_TOKEN)?.as_bytes();
            Some(after_bearer(value).unwrap_or(value))
        } else {
            let value = headers.get(http::header::AUTHORIZATION)?.as_bytes();
            Some(after_bearer(value).unwrap_or_default())
        }
    }
}

fn after_bearer(value: &[u8]) -> Option<&[u8]> {
    let (scheme, token) = value.split_at_checked("Bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"Bearer ").then_some(token)
}
