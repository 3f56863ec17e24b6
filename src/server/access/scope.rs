//! What each kind of request touches.

use crate::limiter::Descriptor;
use crate::server::v1::Presented;
use crate::wire::envoy::service::ratelimit::v3::RateLimitRequest;
use crate::wire::headgate::v1;

/// A request that acts in one domain. Both listeners decode only types that implement this, so a new
/// route or RPC cannot skip the check.
pub trait Scoped {
    fn domain(&self) -> &[u8];

    /// The descriptors that give hits back.
    fn refunds(&self) -> Vec<Descriptor<'_>> {
        Vec::new()
    }

    /// Whether it asks for a decision under a limit of its own.
    fn has_override(&self) -> bool {
        false
    }
}

/// The gate's domain, which comes from its path.
impl Scoped for String {
    fn domain(&self) -> &[u8] {
        self.as_bytes()
    }
}

impl Scoped for RateLimitRequest {
    fn domain(&self) -> &[u8] {
        &self.domain
    }

    fn refunds(&self) -> Vec<Descriptor<'_>> {
        let refunds = self.descriptors.iter().filter(|it| it.is_negative_hits);
        refunds
            .map(|it| Descriptor::new(it.entries.iter().map(|entry| (&entry.key, &entry.value)), 0))
            .collect()
    }

    fn has_override(&self) -> bool {
        self.descriptors.iter().any(|it| it.limit.is_some())
    }
}

impl Scoped for v1::CheckRequest {
    fn domain(&self) -> &[u8] {
        self.domain.as_bytes()
    }

    fn has_override(&self) -> bool {
        self.descriptors.iter().any(|it| it.limit.is_some())
    }
}

impl Scoped for Presented {
    fn domain(&self) -> &[u8] {
        self.reservation.domain()
    }

    fn has_override(&self) -> bool {
        self.reservation.has_override()
    }
}

/// In these requests a `limit` only says which counter is meant, so it needs no verb.
macro_rules! scoped_by_domain {
    ($($request:ty),* $(,)?) => {$(
        impl Scoped for $request {
            fn domain(&self) -> &[u8] {
                self.domain.as_bytes()
            }
        }
    )*};
}

scoped_by_domain!(
    v1::UsageRequest,
    v1::ResetRequest,
    v1::WhyRequest,
    v1::TopRequest,
    v1::SetClientsRequest,
    v1::ClientRequest,
    v1::ListClientsRequest,
    v1::GrantRequest,
    v1::LedgerRequest,
    v1::CreditRequest,
    v1::EventsRequest
);

/// Only a caller with every domain has the one named `*`.
macro_rules! scoped_by_every_domain {
    ($($request:ty),*) => {$(
        impl Scoped for $request {
            fn domain(&self) -> &[u8] {
                b"*"
            }
        }
    )*};
}

scoped_by_every_domain!(v1::BackupRequest, v1::RestoreRequest, v1::OutlineRequest);
