//! Starting, configuring, reloading, upgrading and stopping a server.

mod defaults;
mod drain;
mod isolation;
mod reload;
mod settings;
pub mod tls;
mod upgrade;
mod xds;
