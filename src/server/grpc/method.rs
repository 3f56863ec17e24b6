//! The gRPC methods that Headgate frames itself.

use super::framing::{TooMany, count_clients, count_entries, count_objects};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    ShouldRateLimit,
    Check,
    Usage,
    Reset,
    Settle,
    Renew,
    Why,
    SetClients,
    GetClient,
    DeleteClient,
    ListClients,
    Grant,
    Ledger,
}

impl Method {
    pub const ALL: [Self; 13] = [
        Self::ShouldRateLimit,
        Self::Check,
        Self::Usage,
        Self::Reset,
        Self::Settle,
        Self::Renew,
        Self::Why,
        Self::SetClients,
        Self::GetClient,
        Self::DeleteClient,
        Self::ListClients,
        Self::Grant,
        Self::Ledger,
    ];

    pub fn from_path(path: &str) -> Option<Self> {
        let full_name = path.strip_prefix('/')?;
        Self::ALL
            .into_iter()
            .find(|method| method.full_name() == full_name)
    }

    pub fn full_name(self) -> &'static str {
        match self {
            Self::ShouldRateLimit => "envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit",
            Self::Check => "headgate.v1.Limiter/Check",
            Self::Usage => "headgate.v1.Limiter/Usage",
            Self::Reset => "headgate.v1.Limiter/Reset",
            Self::Settle => "headgate.v1.Limiter/Settle",
            Self::Renew => "headgate.v1.Limiter/Renew",
            Self::Why => "headgate.v1.Limiter/Why",
            Self::SetClients => "headgate.v1.Clients/Set",
            Self::GetClient => "headgate.v1.Clients/Get",
            Self::DeleteClient => "headgate.v1.Clients/Delete",
            Self::ListClients => "headgate.v1.Clients/List",
            Self::Grant => "headgate.v1.Clients/Grant",
            Self::Ledger => "headgate.v1.Clients/Ledger",
        }
    }

    /// Counts the items in a request's lists before it is decoded, and refuses a list that is too long.
    pub fn count_items(self, message: &[u8]) -> Result<usize, TooMany> {
        match self {
            Self::ShouldRateLimit | Self::Check | Self::Usage | Self::Reset => {
                count_objects(message)
            }
            Self::Why | Self::Grant => count_entries(message),
            Self::SetClients => count_clients(message),
            Self::Settle
            | Self::Renew
            | Self::GetClient
            | Self::DeleteClient
            | Self::ListClients
            | Self::Ledger => Ok(0),
        }
    }

    /// Whether a small request can ask for much work.
    pub fn is_listing(self) -> bool {
        matches!(self, Self::ListClients | Self::Ledger)
    }

    /// The name without its service, as metrics show it.
    pub fn name(self) -> &'static str {
        self.full_name().rsplit('/').next().unwrap_or_default()
    }
}
