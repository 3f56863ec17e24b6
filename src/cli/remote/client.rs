//! `headgate client`: sets, shows and removes clients' records.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, bail};
use http::StatusCode;
use jiff::Timestamp;

use super::record_args::{ClientArgs, DomainArgs};
use super::server::{LONG_TIMEOUT, Rejection};
use super::{entries, exit_code, print_json, purchases, time, transfer};
use crate::cli::table;
use crate::rules::show_descriptor;
use crate::wire::headgate::v1::{
    Client, ClientRequest, ClientSize, DeleteClientResponse, Entry, EraseClientResponse,
    GetClientResponse, SetClientsRequest, SetClientsResponse,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Set some fields of a client's record, and keep the others
    #[command(
        after_help = "Example: headgate client set shop tenant=acme --plan pro --billing-day 15"
    )]
    Set(SetArgs),
    /// Show a client's record; the exit code is 1 if it has none
    Get(ClientArgs),
    /// List a domain's records
    List(DomainArgs),
    /// Delete a client's record; the exit code is 1 if it had none
    Delete(ClientArgs),
    /// Add hits to one of a client's fixed windows, until its period ends
    #[command(
        after_help = "Example: headgate client grant shop tenant=acme --limit calls --hits 5000 --id order-17"
    )]
    Grant(purchases::GrantArgs),
    /// Add prepaid hits to a client's balance, which outlives periods
    #[command(
        after_help = "Example: headgate client credit shop tenant=acme --limit calls --amount 5000 --id order-18"
    )]
    Credit(purchases::CreditArgs),
    /// Remove a client's record, credit, ledger rows, refusals and events
    Erase(ClientArgs),
    /// Print every record of a domain, as one line of JSON each
    Export(transfer::ExportArgs),
    /// Set the records of a file that has one line of JSON for each
    Import(transfer::ImportArgs),
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("allowances").multiple(true))]
pub struct SetArgs {
    #[command(flatten)]
    target: ClientArgs,
    /// A name under the domain's `plans`
    #[arg(long, value_name = "NAME")]
    plan: Option<String>,
    /// A size for this client alone, such as calls=5000 or calls=unlimited; may be repeated
    #[arg(long = "size", value_name = "LIMIT=SIZE", value_parser = size, group = "allowances")]
    sizes: Vec<(String, Option<u64>)>,
    /// What a quota allows this client beyond its size and credit, such as calls=500 or calls=unlimited; may be repeated
    #[arg(long = "overage", value_name = "LIMIT=SIZE", value_parser = size, group = "allowances")]
    overages: Vec<(String, Option<u64>)>,
    /// When these sizes end: a time such as 2030-01-31T12:00:00Z, or a duration such as 48h
    #[arg(long, value_name = "TIME", requires = "allowances", value_parser = time)]
    until: Option<Timestamp>,
    /// Refuse all of the client's calls; `--clear blocked` ends that
    #[arg(long)]
    blocked: bool,
    /// Refuse them until this time, or for this duration; a longer block stays, unless `--clear blocked` is given too
    #[arg(long, value_name = "TIME", value_parser = time)]
    blocked_until: Option<Timestamp>,
    /// The day, from 1 to 31, on which its calendar months start
    #[arg(long, value_name = "DAY")]
    billing_day: Option<u32>,
    /// Start a full allowance at this time, or `now`, and count the client's months from it
    #[arg(long, value_name = "TIME", value_parser = time, conflicts_with = "billing_day")]
    period_start: Option<Timestamp>,
    /// Short free text, for people
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
    /// A field to remove, such as plan, blocked or sizes.calls; may be repeated
    #[arg(long, value_name = "FIELD")]
    clear: Vec<String>,
}

pub fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Set(args) => set(args),
        Command::Get(args) => get(args),
        Command::List(args) => list(args),
        Command::Delete(args) => delete(args),
        Command::Grant(args) => purchases::grant(args),
        Command::Credit(args) => purchases::credit(args),
        Command::Erase(args) => erase(args),
        Command::Export(args) => transfer::export(args),
        Command::Import(args) => transfer::import(args),
    }
}

fn set(args: SetArgs) -> anyhow::Result<ExitCode> {
    let ClientRequest {
        domain, key, value, ..
    } = args.target.request()?;
    let mut sizes = BTreeMap::<String, ClientSize>::new();
    for (limit, size) in args.sizes {
        let own = sizes.entry(limit).or_default();
        (own.size, own.unlimited) = (size, size.is_none());
    }
    for (limit, overage) in args.overages {
        let own = sizes.entry(limit).or_default();
        (own.overage, own.unlimited_overage) = (overage, overage.is_none());
    }
    for own in sizes.values_mut() {
        own.until = args.until.map(|until| until.to_string());
    }
    let client = Client {
        key,
        value,
        plan: args.plan,
        sizes,
        period_start: args.period_start.map(|start| start.to_string()),
        blocked: args.blocked.then_some(true),
        blocked_until: args.blocked_until.map(|until| until.to_string()),
        billing_day: args.billing_day,
        note: args.note,
        clear: args.clear,
        ..Client::default()
    };
    let request = SetClientsRequest {
        domain,
        clients: vec![client],
        ..Default::default()
    };
    let DomainArgs { server, json, .. } = args.target.place;
    let answer: SetClientsResponse = server.connect()?.post("clients/set", &request)?;
    if json {
        print_json(&answer)?;
    } else {
        print_records(&answer.clients)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn get(args: ClientArgs) -> anyhow::Result<ExitCode> {
    let request = args.request()?;
    let answer: GetClientResponse = match args.place.server.connect()?.post("clients/get", &request)
    {
        Ok(answer) => answer,
        Err(error) => match error.downcast_ref() {
            Some(Rejection {
                status: StatusCode::NOT_FOUND,
                message,
                ..
            }) => {
                writeln!(std::io::stderr(), "{message}")?;
                return Ok(ExitCode::FAILURE);
            }
            _ => return Err(error),
        },
    };
    if args.place.json {
        print_json(&answer)?;
    } else {
        print_records(answer.client.as_slice())?;
    }
    Ok(ExitCode::SUCCESS)
}

fn list(args: DomainArgs) -> anyhow::Result<ExitCode> {
    let (mut out, mut listed) = (std::io::stdout().lock(), 0);
    transfer::for_each_page(&args.server.connect()?, args.domain, |clients| {
        for client in clients.iter().filter(|_| args.json) {
            let before = if listed == 0 { "{\"clients\": [" } else { "," };
            write!(out, "{before}\n  {}", serde_json::to_string(client)?)?;
            listed += 1;
        }
        if !args.json {
            print_records(&clients)?;
            listed += clients.len();
        }
        Ok(())
    })?;
    match (args.json, listed) {
        (true, 0) => writeln!(out, "{{\"clients\": []}}")?,
        (true, _) => writeln!(out, "\n]}}")?,
        (false, 0) => writeln!(out, "No client has a record.")?,
        (false, _) => {}
    }
    Ok(ExitCode::SUCCESS)
}

fn delete(args: ClientArgs) -> anyhow::Result<ExitCode> {
    let request = args.request()?;
    let answer: DeleteClientResponse = args
        .place
        .server
        .connect()?
        .post("clients/delete", &request)?;
    if args.place.json {
        print_json(&answer)?;
    } else {
        writeln!(
            std::io::stdout(),
            "{}",
            if answer.deleted {
                "deleted"
            } else {
                "the client has no record"
            }
        )?;
    }
    Ok(exit_code(answer.deleted))
}

fn erase(args: ClientArgs) -> anyhow::Result<ExitCode> {
    let request = args.request()?;
    let answer: EraseClientResponse =
        args.place
            .server
            .connect()?
            .post_within("clients/erase", &request, LONG_TIMEOUT)?;
    if args.place.json {
        print_json(&answer)?;
    } else {
        writeln!(
            std::io::stdout(),
            "erased the client with the ID {}",
            answer.id
        )?;
    }
    Ok(ExitCode::SUCCESS)
}

impl ClientArgs {
    fn request(&self) -> anyhow::Result<ClientRequest> {
        let Ok([Entry { key, value }]) = <[_; 1]>::try_from(entries(&self.client)?) else {
            bail!("a client is one key=value; write \\, for a comma in its value");
        };
        Ok(ClientRequest {
            domain: self.place.domain.clone(),
            key,
            value: Some(value),
            id: String::new(),
        })
    }
}

fn print_records(clients: &[Client]) -> std::io::Result<()> {
    let row = |client: &Client| {
        let value = client.value.as_ref().unwrap_or(&client.id);
        let name = show_descriptor([(client.key.as_bytes(), value.as_bytes())].into_iter());
        let texts = [
            client.plan.clone().unwrap_or_default(),
            terms(client).join("; "),
            client.note.clone().unwrap_or_default(),
        ];
        let [plan, terms, note] = texts.map(|text| text.replace(char::is_control, " "));
        [name, plan, terms, note]
    };
    table::write(
        &mut std::io::stdout().lock(),
        ["CLIENT", "PLAN", "TERMS", "NOTE"],
        clients.iter().map(row).collect(),
    )
}

fn terms(client: &Client) -> Vec<String> {
    let until = |time: &Option<String>| {
        time.as_ref()
            .map(|time| format!(" until {time}"))
            .unwrap_or_default()
    };
    let mut terms = Vec::new();
    if client.blocked == Some(true) {
        terms.push(format!("blocked{}", until(&client.blocked_until)));
    }
    for (limit, own) in &client.sizes {
        let first = allowance(
            (own.size, own.unlimited),
            (own.overage, own.unlimited_overage),
        );
        let mut text = format!("{limit}={first}{}", until(&own.until));
        for later in &own.then {
            let next = allowance(
                (later.size, later.unlimited),
                (later.overage, later.unlimited_overage),
            );
            text += &format!(", then {next} until {}", later.until);
        }
        if let Some(lasting) = own.afterwards {
            let last = allowance(
                (lasting.size, lasting.unlimited),
                (lasting.overage, lasting.unlimited_overage),
            );
            text += &format!(", then {last}");
        }
        terms.push(text);
    }
    terms.extend(client.billing_day.map(|day| format!("billing day {day}")));
    terms.extend(
        client
            .period_start
            .iter()
            .map(|start| format!("periods from {start}")),
    );
    for grant in client.grants.iter().filter(|grant| !grant.revoked) {
        terms.push(format!(
            "{} more {} until {}",
            grant.hits, grant.limit, grant.until
        ));
    }
    terms
}

/// A size and an overage in words. Each is a number, or is marked as unlimited, or is not set.
fn allowance(size: (Option<u64>, bool), overage: (Option<u64>, bool)) -> String {
    let shown = |(hits, is_unlimited): (Option<u64>, bool)| {
        if is_unlimited {
            Some("unlimited".to_owned())
        } else {
            hits.map(|hits| hits.to_string())
        }
    };
    let size = shown(size).unwrap_or_else(|| "its usual size".into());
    match shown(overage) {
        Some(overage) => format!("{size} with overage {overage}"),
        None => size,
    }
}

/// An unlimited size has no number.
fn size(text: &str) -> anyhow::Result<(String, Option<u64>)> {
    const FORM: &str = "expected a limit's name and a size, such as calls=5000 or calls=unlimited";
    match text.rsplit_once('=').context(FORM)? {
        (limit, "unlimited") => Ok((limit.into(), None)),
        (limit, size) => Ok((limit.into(), Some(size.parse().ok().context(FORM)?))),
    }
}
