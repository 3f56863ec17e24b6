//! `headgate client`: sets, shows and removes clients' records.

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, bail};
use http::StatusCode;
use jiff::Timestamp;

use super::server::{AdminArgs, Rejection};
use super::{entries, exit_code, print_json, transfer};
use crate::cli::{table, value};
use crate::rules::show_descriptor;
use crate::wire::headgate::v1::{
    Client, ClientRequest, ClientSize, DeleteClientResponse, Entry, GetClientResponse,
    GrantRequest, GrantResponse, SetClientsRequest, SetClientsResponse,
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
    Grant(GrantArgs),
    /// Print every record of a domain, as one line of JSON each
    Export(transfer::ExportArgs),
    /// Set the records of a file that has one line of JSON for each
    Import(transfer::ImportArgs),
}

#[derive(clap::Args)]
pub struct DomainArgs {
    #[command(flatten)]
    server: AdminArgs,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The domain of the records
    domain: String,
}

#[derive(clap::Args)]
pub struct ClientArgs {
    #[command(flatten)]
    place: DomainArgs,
    /// The client, as key=value. Its ID can stand in for the value
    client: String,
}

#[derive(clap::Args)]
pub struct SetArgs {
    #[command(flatten)]
    target: ClientArgs,
    /// A name under the domain's `plans`
    #[arg(long, value_name = "NAME")]
    plan: Option<String>,
    /// A size for this client alone, such as calls=5000 or calls=unlimited; may be repeated
    #[arg(long = "size", value_name = "LIMIT=SIZE", value_parser = size)]
    sizes: Vec<(String, Option<u32>)>,
    /// When these sizes end: a time such as 2030-01-31T12:00:00Z, or a duration such as 48h
    #[arg(long, value_name = "TIME", requires = "sizes", value_parser = time)]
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
    /// Short free text, for people
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
    /// A field to remove, such as plan, blocked or sizes.calls; may be repeated
    #[arg(long, value_name = "FIELD")]
    clear: Vec<String>,
}

#[derive(clap::Args)]
pub struct GrantArgs {
    #[command(flatten)]
    target: ClientArgs,
    /// The name of a fixed window
    #[arg(long, value_name = "NAME")]
    limit: String,
    /// The hits to add
    #[arg(long, value_name = "N")]
    hits: u32,
    /// A name for this grant, such as the order's number. A repeat with the same one changes nothing
    #[arg(long, value_name = "ID")]
    id: String,
}

pub fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Set(args) => set(args),
        Command::Get(args) => get(args),
        Command::List(args) => list(args),
        Command::Delete(args) => delete(args),
        Command::Grant(args) => grant(args),
        Command::Export(args) => transfer::export(args),
        Command::Import(args) => transfer::import(args),
    }
}

fn set(args: SetArgs) -> anyhow::Result<ExitCode> {
    let ClientRequest {
        domain, key, value, ..
    } = args.target.request()?;
    let own_size = |(limit, size): (String, Option<u32>)| {
        let until = args.until.map(|until| until.to_string());
        (
            limit,
            ClientSize {
                size,
                unlimited: size.is_none(),
                until,
                ..ClientSize::default()
            },
        )
    };
    let client = Client {
        key,
        value,
        plan: args.plan,
        sizes: args.sizes.into_iter().map(own_size).collect(),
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

fn grant(
    GrantArgs {
        target,
        limit,
        hits,
        id,
    }: GrantArgs,
) -> anyhow::Result<ExitCode> {
    let DomainArgs {
        server,
        json,
        domain,
    } = target.place;
    let request = GrantRequest {
        domain,
        entries: entries(&target.client)?,
        limit,
        hits,
        id,
    };
    let answer: GrantResponse = server.connect()?.post("clients/grant", &request)?;
    if json {
        print_json(&answer)?;
    } else {
        let grant = answer.grant.unwrap_or_default();
        let verb = if answer.created {
            "granted"
        } else {
            "this ID has already granted"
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
    let shown = |size: Option<u32>| size.map_or("unlimited".to_owned(), |size| size.to_string());
    let mut terms = Vec::new();
    if client.blocked == Some(true) {
        terms.push(format!("blocked{}", until(&client.blocked_until)));
    }
    for (limit, own) in &client.sizes {
        let mut text = format!("{limit}={}{}", shown(own.size), until(&own.until));
        for later in &own.then {
            text += &format!(", then {} until {}", shown(later.size), later.until);
        }
        if let Some(lasting) = own.afterwards {
            text += &format!(", then {}", shown(lasting.size));
        }
        terms.push(text);
    }
    terms.extend(client.billing_day.map(|day| format!("billing day {day}")));
    for grant in &client.grants {
        terms.push(format!(
            "{} more {} until {}",
            grant.hits, grant.limit, grant.until
        ));
    }
    terms
}

/// An unlimited size has no number.
fn size(text: &str) -> anyhow::Result<(String, Option<u32>)> {
    const FORM: &str = "expected a limit's name and a size, such as calls=5000 or calls=unlimited";
    match text.rsplit_once('=').context(FORM)? {
        (limit, "unlimited") => Ok((limit.into(), None)),
        (limit, size) => Ok((limit.into(), Some(size.parse().ok().context(FORM)?))),
    }
}

fn time(text: &str) -> anyhow::Result<Timestamp> {
    match value::duration(text) {
        Ok(duration) => Ok(Timestamp::now().checked_add(duration)?),
        Err(_) => text
            .parse()
            .ok()
            .context("expected a time such as 2030-01-31T12:00:00Z, or a duration such as 48h"),
    }
}
