//! Everything that the server can be told.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

use crate::limiter;
use crate::source::{self, Source};
use crate::store::{Capacity, SharedSettings};
use crate::telemetry::{MetricsSettings, statsd, traces};
use crate::tls::ServerTls;

pub struct Settings {
    pub threads: NonZeroUsize,
    pub grpc: GrpcSettings,
    pub http: HostAndPort,
    pub http_tls: Option<ServerTls>,
    pub debug: HostAndPort,
    /// One more listener, for metrics alone, and their path on it.
    pub prometheus: Option<(HostAndPort, String)>,
    /// How long to keep serving, reported unhealthy, before GOAWAY. `None` is 5 s on SIGTERM and none on Ctrl-C.
    pub drain_delay: Option<Duration>,
    /// How long calls under way may take after that.
    pub drain_timeout: Duration,

    pub source: Source,
    pub source_options: source::Options,
    /// Listen before the first rules arrive.
    pub start_without_rules: bool,

    pub store: StoreChoice,
    /// Where events are posted.
    pub webhook: Option<WebhookSettings>,
    pub capacity: Capacity,
    pub limiter: limiter::Settings,
    pub api: ApiSettings,
    pub access: AccessSettings,

    pub metrics: MetricsSettings,
    pub statsd: Option<statsd::Settings>,
    pub traces: Option<traces::Settings>,
}

/// The host is a name or an address, without brackets. Empty means every interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostAndPort {
    pub host: String,
    pub port: u16,
}

#[derive(Clone, Debug)]
pub struct GrpcSettings {
    pub address: HostAndPort,
    /// Replaces `address`.
    pub unix_socket: Option<PathBuf>,
    pub tls: Option<ServerTls>,
    /// GOAWAY comes after this, give or take a tenth. Zero is never.
    pub max_connection_age: Duration,
    /// The connection is closed this long after that. Zero is never.
    pub max_connection_age_grace: Duration,
}

/// Who may call.
#[derive(Clone, Debug)]
pub struct AccessSettings {
    pub callers_file: Option<PathBuf>,
    pub admin_token_file: Option<PathBuf>,
}

/// What shapes answers.
#[derive(Clone, Debug)]
pub struct ApiSettings {
    /// The names of the limit, remaining and reset headers that `ShouldRateLimit` asks Envoy to add, as written.
    pub response_headers: Option<[String; 3]>,
    /// The same for the request that Envoy forwards.
    pub request_headers: Option<[String; 3]>,
    pub per_unit_headers: bool,
    /// Send the IETF's `RateLimit` and `RateLimit-Policy` fields.
    pub ratelimit_fields: bool,
    pub refusal_body: Option<RefusalBody>,
    pub refusal_metadata: bool,
    pub dynamic_metadata: bool,
    pub trusted_proxies: Vec<IpNet>,
    /// The names that the console answers to, besides `localhost` and addresses.
    pub console_hosts: Vec<String>,
    /// `/healthcheck` fails while no domain is loaded.
    pub health_needs_rules: bool,
    /// `/healthcheck` fails while the store is away.
    pub health_needs_store: bool,
}

/// The form of the body that a refused client gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalBody {
    Json,
    /// Problem details, by RFC 9457.
    Problem,
}

#[derive(Clone, Debug)]
pub enum StoreChoice {
    Memory,
    /// One node, with this file.
    File(PathBuf),
    /// The same, but the file is opened only once rules have records or a ledger.
    FileIfNeeded(PathBuf),
    Shared(Box<SharedSettings>),
}

#[derive(Clone)]
pub struct WebhookSettings {
    /// It may hold a credential.
    pub url: url::Url,
    pub secret_file: PathBuf,
}
