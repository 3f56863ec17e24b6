//! The arguments that name a domain's records, or one client's.

use super::server::AdminArgs;

#[derive(clap::Args)]
pub struct DomainArgs {
    #[command(flatten)]
    pub(super) server: AdminArgs,
    /// Print JSON
    #[arg(long)]
    pub(super) json: bool,
    /// The domain of the records
    pub(super) domain: String,
}

#[derive(clap::Args)]
pub struct ClientArgs {
    #[command(flatten)]
    pub(super) place: DomainArgs,
    /// The client, as key=value. Its ID can stand in for the value
    pub(super) client: String,
}
