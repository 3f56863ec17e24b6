//! `headgate client grant` and `credit`.

use std::io::Write;
use std::process::ExitCode;

use super::record_args::{ClientArgs, DomainArgs};
use super::{entries, print_json};
use crate::wire::headgate::v1::{CreditRequest, CreditResponse, GrantRequest, GrantResponse};

#[derive(clap::Args)]
pub struct GrantArgs {
    #[command(flatten)]
    target: ClientArgs,
    /// The name of a fixed window
    #[arg(long, value_name = "NAME")]
    limit: String,
    /// The hits to add
    #[arg(long, value_name = "N", required_unless_present = "revoke")]
    hits: Option<u64>,
    /// A name for this grant, such as the order's number. A repeat with the same one changes nothing
    #[arg(long, value_name = "ID")]
    id: String,
    /// Take back the grant that has this --id
    #[arg(long)]
    revoke: bool,
}

#[derive(clap::Args)]
pub struct CreditArgs {
    #[command(flatten)]
    target: ClientArgs,
    /// The name of a limit that has `ledger`
    #[arg(long, value_name = "NAME")]
    limit: String,
    /// The hits to add. A negative amount takes back what is unspent
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    amount: i64,
    /// A name for this top-up, such as the order's number. A repeat with the same one changes nothing
    #[arg(long, value_name = "ID")]
    id: String,
}

pub fn grant(args: GrantArgs) -> anyhow::Result<ExitCode> {
    let DomainArgs {
        server,
        json,
        domain,
    } = args.target.place;
    let request = GrantRequest {
        domain,
        entries: entries(&args.target.client)?,
        limit: args.limit,
        hits: args.hits.unwrap_or(0),
        id: args.id,
        revoke: args.revoke,
    };
    let answer: GrantResponse = server.connect()?.post("clients/grant", &request)?;
    if json {
        print_json(&answer)?;
    } else {
        let grant = answer.grant.unwrap_or_default();
        let verb = match (answer.created, grant.revoked) {
            (true, false) => "granted",
            (true, true) => "revoked",
            (false, false) => "this ID has already granted",
            (false, true) => "this ID has been revoked. It had granted",
        };
        writeln!(
            std::io::stdout(),
            "{verb} {} of {} until {}",
            grant.hits,
            grant.limit,
            grant.until
        )?;
    }
    Ok(ExitCode::SUCCESS)
}

pub fn credit(args: CreditArgs) -> anyhow::Result<ExitCode> {
    let DomainArgs {
        server,
        json,
        domain,
    } = args.target.place;
    let request = CreditRequest {
        domain,
        entries: entries(&args.target.client)?,
        limit: args.limit,
        amount: args.amount,
        id: args.id,
    };
    let answer: CreditResponse = server.connect()?.post("clients/credit", &request)?;
    if json {
        print_json(&answer)?;
    } else {
        let repeat = if answer.created {
            ""
        } else {
            "this ID has been used already; "
        };
        writeln!(
            std::io::stdout(),
            "{repeat}the balance of {} is {}",
            request.limit,
            answer.balance
        )?;
    }
    Ok(ExitCode::SUCCESS)
}
