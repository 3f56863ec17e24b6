//! One connection to one server. This is the only file that knows fred.
//!
//! fred is set never to reconnect or to send anything twice, because a script whose reply was lost may
//! have run.

use std::time::Duration;

use bytes::Bytes;
use fred::clients::Client;
use fred::error::{Error, ErrorKind};
use fred::interfaces::{ClientLike, EventInterface, PubsubInterface};
use fred::socket2::TcpKeepalive;
pub use fred::types::Value;
use fred::types::config::{Config, ConnectionConfig, Server, ServerConfig, TcpConfig};
use fred::types::{ClusterHash, CustomCommand, Message};
pub use fred::util::redis_keyslot as slot_of;
use tokio::sync::broadcast;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::address::{Endpoint, Layout, Login, LoginFile};
use super::{Settings, greeting};
use crate::tls::ClientTls;

/// All that it takes to connect, apart from the endpoint.
#[derive(Clone, Debug, Default)]
pub struct Dialer {
    login: Login,
    /// It is read at each connect.
    login_file: Option<LoginFile>,
    database: Option<u8>,
    tls: Option<ClientTls>,
    client_name: String,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum CommandError {
    /// The server's own error. The connection is still good.
    #[error("{0}")]
    Reply(String),
    /// The connection is of no use, and the command may or may not have run.
    #[error("{0}")]
    Broken(String),
}

/// Whether a command is for a Cluster slot that the server is still importing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Asking {
    Yes,
    No,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerRole {
    Primary,
    Replica,
    /// The server will not say, or answers for several servers, as a proxy does.
    Unknown,
}

pub struct Connection {
    client: Client,
    closed: CancellationToken,
    /// The server hangs up on any command that is not about a key, as twemproxy does.
    keys_only: bool,
    _tasks: Vec<AbortOnDropHandle<()>>,
}

impl Dialer {
    pub fn for_data(settings: &Settings) -> Self {
        let mut tls = settings.tls.clone();
        if let Layout::Standalone(Endpoint::Tcp { host, .. }) = &settings.address.layout {
            // Connections go to the addresses that the name resolves to, but the certificate has the name.
            tls.server_name.get_or_insert_with(|| host.clone());
        }
        Self {
            login: settings.address.login.clone(),
            login_file: settings.login_file.clone(),
            database: settings.address.database,
            tls: settings.address.tls.then_some(tls),
            client_name: settings.client_name.clone(),
        }
    }

    /// Sentinels have a login of their own, and never get the data password.
    pub fn for_discovery(settings: &Settings) -> Self {
        let for_data = Self::for_data(settings);
        match settings.address.layout {
            Layout::Sentinel { .. } => Self {
                login: settings.sentinel_login.clone(),
                login_file: None,
                database: None,
                ..for_data
            },
            _ => for_data,
        }
    }

    /// The caller sets the time limit.
    pub async fn dial(&self, endpoint: &Endpoint) -> Result<Connection, CommandError> {
        let connection = self.open(endpoint.clone()).await?;
        // Proxies and narrow ACLs refuse this, and the name is only a courtesy.
        let named = connection
            .call("CLIENT", vec!["SETNAME".into(), (&self.client_name).into()])
            .await;
        match named {
            Err(CommandError::Broken(_)) if self.tls.is_none() => {
                self.dial_without_greeting(endpoint).await
            }
            Err(CommandError::Broken(cause)) => Err(CommandError::Broken(cause)),
            _ => Ok(connection),
        }
    }

    async fn dial_without_greeting(&self, endpoint: &Endpoint) -> Result<Connection, CommandError> {
        let (local, relay) = greeting::relay_to(endpoint)
            .await
            .map_err(|error| CommandError::Broken(error.to_string()))?;
        let mut connection = self.open(local).await?;
        connection.keys_only = true;
        connection._tasks.push(relay);
        Ok(connection)
    }

    async fn open(&self, endpoint: Endpoint) -> Result<Connection, CommandError> {
        // Building the configuration reads files.
        let dialer = self.clone();
        let config = tokio::task::spawn_blocking(move || dialer.config(endpoint))
            .await
            .map_err(anyhow::Error::from);
        let config = config
            .flatten()
            .map_err(|error| CommandError::Broken(format!("{error:#}")))?;
        let tcp = TcpConfig {
            nodelay: Some(true),
            keepalive: Some(TcpKeepalive::new().with_time(Duration::from_secs(15))),
            ..TcpConfig::default()
        };
        let options = ConnectionConfig {
            max_command_attempts: 1,
            tcp,
            ..ConnectionConfig::default()
        };
        let client = Client::new(config, None, Some(options), None);

        // This subscribes before the router starts. fred's `init` does too, but it leaks when cancelled.
        let mut connected = std::pin::pin!(client.wait_for_connect());
        let _ = futures_util::poll!(&mut connected);
        let router = AbortOnDropHandle::new(client.connect());
        let closed = CancellationToken::new();
        let on_close = closed.clone();
        let watcher = AbortOnDropHandle::new(tokio::spawn(async move {
            let _ = router.await;
            on_close.cancel();
        }));
        tokio::select! {
            biased;
            connected = connected => connected?,
            () = closed.cancelled() => return Err(CommandError::closed()),
        }
        Ok(Connection {
            client: client.clone(),
            closed,
            keys_only: false,
            _tasks: vec![watcher],
        })
    }

    fn config(self, endpoint: Endpoint) -> anyhow::Result<Config> {
        let login = match &self.login_file {
            Some(file) => file.read_over(self.login)?,
            None => self.login,
        };
        let (username, password) = login.into_credentials();
        let server = match endpoint {
            Endpoint::Unix(path) => ServerConfig::Unix { path },
            Endpoint::Tcp { host, port } => {
                let tls_server_name = self
                    .tls
                    .as_ref()
                    .and_then(|tls| tls.server_name.as_deref())
                    .map(Into::into);
                ServerConfig::Centralized {
                    server: Server {
                        host: host.into(),
                        port,
                        tls_server_name,
                    },
                }
            }
        };
        let tls = self
            .tls
            .map(|tls| tls.config())
            .transpose()?
            .map(Into::into);
        Ok(Config {
            server,
            username,
            password,
            database: self.database,
            tls,
            ..Config::default()
        })
    }
}

impl Connection {
    /// Sends a command, and fails if the connection closes first.
    pub async fn call(
        &self,
        command: &'static str,
        arguments: Vec<Value>,
    ) -> Result<Value, CommandError> {
        tokio::select! {
            biased;
            reply = self.call_with(Asking::No, command, arguments) => reply,
            () = self.closed() => Err(CommandError::closed()),
        }
    }

    /// Commands that are first polled together leave in one write, in that order. On a connection that
    /// has closed this never returns, so the caller must also watch [`Connection::closed`].
    pub async fn call_with(
        &self,
        asking: Asking,
        command: &'static str,
        arguments: Vec<Value>,
    ) -> Result<Value, CommandError> {
        if asking == Asking::No {
            return Ok(self.client.custom(custom(command), arguments).await?);
        }
        // The box keeps this rare future out of every command's.
        Box::pin(async {
            let pipeline = self.client.pipeline();
            pipeline
                .custom::<(), Value>(custom("ASKING"), Vec::new())
                .await?;
            pipeline
                .custom::<(), Value>(custom(command), arguments)
                .await?;
            Ok(pipeline.last().await?)
        })
        .await
    }

    pub async fn role(&self) -> Result<ServerRole, CommandError> {
        let fields = self
            .ask_server("ROLE")
            .await?
            .map(Value::into_array)
            .unwrap_or_default();
        Ok(match fields.first().and_then(Value::as_str).as_deref() {
            Some("master") => ServerRole::Primary,
            Some("slave") => ServerRole::Replica,
            _ => ServerRole::Unknown,
        })
    }

    /// The text of `INFO`, if the server gives it.
    pub async fn info(&self) -> Result<Option<String>, CommandError> {
        Ok(self.ask_server("INFO").await?.and_then(Value::into_string))
    }

    /// One section of it. A proxy that takes only commands with keys is not asked, since it would close the connection.
    pub async fn info_on(&self, section: &'static str) -> Result<Option<String>, CommandError> {
        if self.keys_only {
            return Ok(None);
        }
        Ok(self.call("INFO", vec![section.into()]).await?.as_string())
    }

    /// Times a command that the documented ACL allows. An error serves as well as any other reply.
    pub async fn round_trip(&self) -> Result<Duration, CommandError> {
        let start = Instant::now();
        match self
            .call(if self.keys_only { "PING" } else { "ROLE" }, Vec::new())
            .await
        {
            Ok(_) | Err(CommandError::Reply(_)) => Ok(start.elapsed()),
            Err(broken) => Err(broken),
        }
    }

    /// The messages of these channels, from now on.
    pub async fn subscribe(&self, channels: &[&str]) -> Result<Subscription, CommandError> {
        let messages = self.client.message_rx();
        self.client.subscribe(channels.to_vec()).await?;
        Ok(Subscription(messages))
    }

    pub fn is_open(&self) -> bool {
        !self.closed.is_cancelled()
    }

    /// Returns once the server has hung up.
    pub async fn closed(&self) {
        self.closed.cancelled().await;
    }

    /// Sends a command that is about the server itself, which a proxy or an ACL may refuse.
    async fn ask_server(&self, command: &'static str) -> Result<Option<Value>, CommandError> {
        if self.keys_only {
            return Ok(None);
        }
        match self.call(command, Vec::new()).await {
            Ok(reply) => Ok(Some(reply)),
            Err(CommandError::Reply(_)) => Ok(None),
            Err(broken) => Err(broken),
        }
    }
}

pub struct Subscription(broadcast::Receiver<Message>);

impl Subscription {
    /// The channel and the text of the next message, or `None` if some may have been missed.
    pub async fn next(&mut self) -> Option<(String, String)> {
        let message = self.0.recv().await.ok()?;
        Some((
            message.channel.to_string(),
            message.value.into_string().unwrap_or_default(),
        ))
    }
}

impl CommandError {
    pub fn late(waited: Duration) -> Self {
        Self::Broken(format!("no reply within {waited:?}"))
    }

    pub fn closed() -> Self {
        Self::Broken("the connection was closed".into())
    }

    pub fn replica() -> Self {
        Self::Reply("READONLY it is a replica".into())
    }

    pub fn needs_hash_tags() -> Self {
        Self::Reply(
            "records and ledgers need a store that runs scripts and honours hash tags".into(),
        )
    }

    /// The first word of the server's error.
    pub fn code(&self) -> &str {
        match self {
            Self::Reply(text) => text.split(' ').next().unwrap_or_default(),
            Self::Broken(_) => "",
        }
    }

    /// Whether only a new connection can help. fred itself hangs up on CLUSTERDOWN.
    pub fn is_fatal(&self) -> bool {
        match self {
            // Old servers put the code of an error inside a script after words of their own.
            Self::Reply(text) => {
                text.contains("READONLY") || matches!(self.code(), "NOAUTH" | "CLUSTERDOWN")
            }
            Self::Broken(_) => true,
        }
    }

    /// The node that a redirect from `sender` names.
    pub fn redirect_target(&self, sender: &Endpoint) -> Option<Endpoint> {
        let text = self.to_string();
        let (host, port) = text.rsplit(' ').next()?.rsplit_once(':')?;
        Endpoint::announced(host, port.parse().ok()?, sender)
    }

    pub fn is_redirect(&self) -> bool {
        matches!(self.code(), "MOVED" | "ASK" | "TRYAGAIN")
    }

    /// Whether the ACL's key pattern is what refused the command.
    pub fn denies_key(&self) -> bool {
        self.code() == "NOPERM" && self.to_string().contains("to access")
    }

    /// Whether this user may not run the command, or the server does not have it.
    pub fn denies_command(&self) -> bool {
        let Self::Reply(text) = self else {
            return false;
        };
        let is_missing = ["unknown command", "unsupported command", "disabled"]
            .iter()
            .any(|words| text.contains(words));
        is_missing || (self.code() == "NOPERM" && !self.denies_key())
    }
}

impl From<Error> for CommandError {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::IO => Self::Broken(io_cause(error.details()).into()),
            ErrorKind::Canceled | ErrorKind::Timeout | ErrorKind::Protocol | ErrorKind::Routing => {
                Self::Broken(error.to_string())
            }
            _ => Self::Reply(error.details().to_owned()),
        }
    }
}

/// fred keeps nothing of an I/O error but its `Debug` text, whose last field is the cause.
fn io_cause(debug_text: &str) -> &str {
    let last_field = debug_text
        .split_once(", message: ")
        .or_else(|| debug_text.split_once(", error: "));
    let cause = last_field.and_then(|(_, cause)| cause.strip_suffix(" }"));
    cause.unwrap_or(debug_text).trim_matches('"')
}

pub fn into_bytes(value: Value) -> Bytes {
    value.into_bytes().unwrap_or_default()
}

fn custom(command: &'static str) -> CustomCommand {
    CustomCommand::new_static(command, ClusterHash::Random, false)
}
