//! The gRPC methods that Headgate frames itself.

use super::framing::{TooMany, count_clients, count_entries, count_lines, count_objects};

/// Room for the longest reservation, and a cost for each of its descriptors.
const MAX_SETTLE_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    ShouldRateLimit,
    Check,
    Usage,
    Reset,
    Settle,
    Renew,
    Why,
    Top,
    SetClients,
    GetClient,
    DeleteClient,
    ListClients,
    Grant,
    Ledger,
    Credit,
    Erase,
    Events,
    Backup,
    Restore,
    Outline,
}

impl Method {
    pub const ALL: [Self; 20] = [
        Self::ShouldRateLimit,
        Self::Check,
        Self::Usage,
        Self::Reset,
        Self::Settle,
        Self::Renew,
        Self::Why,
        Self::Top,
        Self::SetClients,
        Self::GetClient,
        Self::DeleteClient,
        Self::ListClients,
        Self::Grant,
        Self::Ledger,
        Self::Credit,
        Self::Erase,
        Self::Events,
        Self::Backup,
        Self::Restore,
        Self::Outline,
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
            Self::Top => "headgate.v1.Limiter/Top",
            Self::SetClients => "headgate.v1.Clients/Set",
            Self::GetClient => "headgate.v1.Clients/Get",
            Self::DeleteClient => "headgate.v1.Clients/Delete",
            Self::ListClients => "headgate.v1.Clients/List",
            Self::Grant => "headgate.v1.Clients/Grant",
            Self::Ledger => "headgate.v1.Clients/Ledger",
            Self::Credit => "headgate.v1.Clients/Credit",
            Self::Erase => "headgate.v1.Clients/Erase",
            Self::Events => "headgate.v1.Clients/Events",
            Self::Backup => "headgate.v1.Clients/Backup",
            Self::Restore => "headgate.v1.Clients/Restore",
            Self::Outline => "headgate.v1.Clients/Outline",
        }
    }

    /// Counts the items in a request's lists before it is decoded, and refuses a list that is too long.
    pub fn count_items(self, message: &[u8]) -> Result<usize, TooMany> {
        match self {
            Self::ShouldRateLimit | Self::Check | Self::Usage | Self::Reset => {
                count_objects(message)
            }
            Self::Why | Self::Grant | Self::Credit => count_entries(message, 2),
            Self::Ledger => count_entries(message, 7),
            Self::SetClients => count_clients(message),
            // Each cost takes a byte or more, and eight once it is decoded.
            Self::Settle if message.len() > MAX_SETTLE_BYTES => Err(TooMany::Descriptors),
            Self::Settle
            | Self::Renew
            | Self::Top
            | Self::GetClient
            | Self::DeleteClient
            | Self::ListClients
            | Self::Erase
            | Self::Backup
            | Self::Outline
            | Self::Events => Ok(0),
            Self::Restore => count_lines(message),
        }
    }

    /// Whether a small request can ask for much work.
    pub fn is_listing(self) -> bool {
        matches!(
            self,
            Self::Top
                | Self::ListClients
                | Self::Ledger
                | Self::Erase
                | Self::Events
                | Self::Backup
                | Self::Restore
                | Self::Outline
        )
    }

    /// The name without its service, as metrics show it.
    pub fn name(self) -> &'static str {
        self.full_name().rsplit('/').next().unwrap_or_default()
    }
}
