//! What callers are told, and who may call.

use std::path::PathBuf;

use crate::cli::value::{self, Networks};
use crate::limiter::{self, KeyFormat};
use crate::memory_limit::MemoryLimit;
use crate::policy::FailurePolicy;
use crate::server::{AccessSettings, ApiSettings, RefusalBody};

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Answers")]
pub struct Args {
    /// Count and report, but refuse nothing
    #[arg(long, env = "SHADOW_MODE")]
    shadow_mode: bool,
    /// Refuse a call only when all of its descriptors are over their limits
    #[arg(long, env = "QUOTA_MODE")]
    quota_mode: bool,
    /// When a plain fixed window refuses a call, charge only the windows that refuse it
    #[arg(long, env = "STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT")]
    stop_cache_key_increment_when_overlimit: bool,
    /// Add dynamic metadata to answers for Envoy
    #[arg(long, env = "RESPONSE_DYNAMIC_METADATA")]
    response_dynamic_metadata: bool,
    /// Ask Envoy to add the three headers below to its response
    #[arg(long, env = "LIMIT_RESPONSE_HEADERS_ENABLED")]
    limit_response_headers_enabled: bool,
    /// The header for the limit
    #[arg(
        long,
        env = "LIMIT_LIMIT_HEADER",
        value_name = "NAME",
        default_value = "RateLimit-Limit"
    )]
    #[arg(value_parser = header_name)]
    limit_limit_header: String,
    /// The header for what is left
    #[arg(
        long,
        env = "LIMIT_REMAINING_HEADER",
        value_name = "NAME",
        default_value = "RateLimit-Remaining"
    )]
    #[arg(value_parser = header_name)]
    limit_remaining_header: String,
    /// The header for the seconds until reset
    #[arg(
        long,
        env = "LIMIT_RESET_HEADER",
        value_name = "NAME",
        default_value = "RateLimit-Reset"
    )]
    #[arg(value_parser = header_name)]
    limit_reset_header: String,
    /// Ask Envoy to add a limit and a remaining header for each unit of time
    #[arg(long, env = "LIMIT_PER_UNIT_HEADERS_ENABLED")]
    limit_per_unit_headers_enabled: bool,
    /// Ask Envoy to add the three headers below to the request that it forwards
    #[arg(long, env = "LIMIT_REQUEST_HEADERS_ENABLED")]
    limit_request_headers_enabled: bool,
    /// The header for the limit
    #[arg(
        long,
        env = "LIMIT_REQUEST_LIMIT_HEADER",
        value_name = "NAME",
        default_value = "RateLimit-Limit"
    )]
    #[arg(value_parser = header_name)]
    limit_request_limit_header: String,
    /// The header for what is left
    #[arg(
        long,
        env = "LIMIT_REQUEST_REMAINING_HEADER",
        value_name = "NAME",
        default_value = "RateLimit-Remaining"
    )]
    #[arg(value_parser = header_name)]
    limit_request_remaining_header: String,
    /// The header for the seconds until reset
    #[arg(
        long,
        env = "LIMIT_REQUEST_RESET_HEADER",
        value_name = "NAME",
        default_value = "RateLimit-Reset"
    )]
    #[arg(value_parser = header_name)]
    limit_request_reset_header: String,
    /// Give Envoy a JSON body for each refusal, which names the limit and the wait
    #[arg(long, env = "HEADGATE_REFUSAL_BODY")]
    refusal_body: bool,
    /// The same as application/problem+json, and at the gate too
    #[arg(long, env = "HEADGATE_PROBLEM_DETAILS")]
    problem_details: bool,
    /// Send the IETF's RateLimit and RateLimit-Policy fields
    #[arg(long, env = "HEADGATE_RATELIMIT_FIELDS")]
    ratelimit_fields: bool,
    /// Name the limit that refused a call in dynamic metadata, for Envoy's access log
    #[arg(long, env = "HEADGATE_REFUSAL_METADATA")]
    refusal_metadata: bool,
    /// Keep each client's refusals in the store for a day, for `headgate why`
    #[arg(long, env = "HEADGATE_REFUSAL_HISTORY")]
    refusal_history: bool,
    /// Post each event to this URL, signed as Standard Webhooks says
    #[arg(
        long,
        env = "HEADGATE_WEBHOOK_URL",
        value_name = "URL",
        hide_env_values = true,
        requires = "webhook_secret_file"
    )]
    #[arg(value_parser = value::http_url)]
    webhook_url: Option<url::Url>,
    /// A file with the webhook's secret: `whsec_`, and then base64
    #[arg(
        long,
        env = "HEADGATE_WEBHOOK_SECRET_FILE",
        value_name = "PATH",
        requires = "webhook_url"
    )]
    webhook_secret_file: Option<PathBuf>,
    /// Networks whose forwarding headers the gate believes, between commas, or `none`
    #[arg(long, env = "HEADGATE_TRUSTED_PROXIES", value_name = "NETWORKS", default_value = value::LOOPBACK)]
    #[arg(value_parser = value::networks)]
    trusted_proxies: Networks,
    /// Names that the console answers to, besides localhost and IP addresses
    #[arg(
        long,
        env = "HEADGATE_CONSOLE_HOSTS",
        value_name = "NAME,...",
        value_delimiter = ','
    )]
    console_hosts: Vec<String>,
    /// A file that says who may do what, reloaded on change; without it, anyone may ask for decisions
    #[arg(long, env = "HEADGATE_CALLERS_FILE", value_name = "PATH")]
    callers_file: Option<PathBuf>,
    /// A file with a token that may read and manage every domain
    #[arg(long, env = "HEADGATE_ADMIN_TOKEN_FILE", value_name = "PATH")]
    admin_token_file: Option<PathBuf>,
    /// Report unhealthy while no domain is loaded
    #[arg(long, env = "HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED")]
    healthy_with_at_least_one_config_loaded: bool,
    /// Report unhealthy while the store is away
    #[arg(long, env = "REDIS_HEALTH_CHECK_ACTIVE_CONNECTION")]
    redis_health_check_active_connection: bool,
}

impl Args {
    pub fn limiter(
        &self,
        on_store_failure: FailurePolicy,
        key_format: KeyFormat,
        memory: MemoryLimit,
    ) -> limiter::Settings {
        limiter::Settings {
            shadow_mode: self.shadow_mode,
            quota_mode: self.quota_mode,
            stop_increment: self.stop_cache_key_increment_when_overlimit,
            on_store_failure,
            key_format,
            memory,
            refusal_history: self.refusal_history,
            ..limiter::Settings::default()
        }
    }

    pub fn webhook(&self) -> Option<crate::server::WebhookSettings> {
        let (url, secret_file) = self
            .webhook_url
            .clone()
            .zip(self.webhook_secret_file.clone())?;
        Some(crate::server::WebhookSettings { url, secret_file })
    }

    pub fn access(&self) -> AccessSettings {
        AccessSettings {
            callers_file: self.callers_file.clone(),
            admin_token_file: self.admin_token_file.clone(),
        }
    }

    pub fn api(self) -> ApiSettings {
        let headers = [
            self.limit_limit_header,
            self.limit_remaining_header,
            self.limit_reset_header,
        ];
        let request_headers = [
            self.limit_request_limit_header,
            self.limit_request_remaining_header,
            self.limit_request_reset_header,
        ];
        ApiSettings {
            request_headers: self
                .limit_request_headers_enabled
                .then_some(request_headers),
            per_unit_headers: self.limit_per_unit_headers_enabled,
            ratelimit_fields: self.ratelimit_fields,
            refusal_body: if self.problem_details {
                Some(RefusalBody::Problem)
            } else {
                self.refusal_body.then_some(RefusalBody::Json)
            },
            refusal_metadata: self.refusal_metadata,
            response_headers: self.limit_response_headers_enabled.then_some(headers),
            dynamic_metadata: self.response_dynamic_metadata,
            trusted_proxies: self.trusted_proxies,
            console_hosts: self.console_hosts,
            health_needs_rules: self.healthy_with_at_least_one_config_loaded,
            health_needs_store: self.redis_health_check_active_connection,
        }
    }
}

fn header_name(name: &str) -> Result<String, http::header::InvalidHeaderName> {
    name.parse::<http::HeaderName>().map(|_| name.to_owned())
}
