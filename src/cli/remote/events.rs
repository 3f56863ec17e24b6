//! `headgate events`: prints what was changed, by whom, and the thresholds that were crossed.

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use http::StatusCode;
use prost_types::Struct;

use super::entries;
use super::server::{AdminArgs, Rejection};
use crate::wire::headgate::v1::{Entry, Event, EventsRequest, EventsResponse};
use crate::wire::json::object;

const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(after_help = "Example: headgate events shop tenant=acme")]
pub struct Args {
    #[command(flatten)]
    server: AdminArgs,
    /// Start after the event that has this ID
    #[arg(long, value_name = "ID")]
    after: Option<String>,
    /// Keep printing events as they come
    #[arg(long, short)]
    follow: bool,
    /// Print one line of JSON for each event
    #[arg(long)]
    json: bool,
    /// The domain of the events
    domain: String,
    /// Only this client's, as key=value. Its ID can stand in for the value
    client: Option<String>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Entry { key, value } = match &args
        .client
        .as_deref()
        .map(entries)
        .transpose()?
        .unwrap_or_default()[..]
    {
        [] => Entry::default(),
        [only] => only.clone(),
        _ => bail!("a client is one key=value; write \\, for a comma in its value"),
    };
    let mut request = EventsRequest {
        domain: args.domain,
        key,
        value,
        after: args.after.unwrap_or_default(),
        page_size: 1000,
    };
    let (server, mut out) = (args.server.connect()?, std::io::stdout().lock());
    let mut page: EventsResponse = server.post("events", &request)?;
    loop {
        for event in page.events {
            let line = if args.json {
                serde_json::to_string(&event)?
            } else {
                in_words(&event)
            };
            writeln!(out, "{line}")?;
            request.after = event.id;
        }
        if !page.more && !args.follow {
            return Ok(ExitCode::SUCCESS);
        }
        if !page.more {
            std::thread::sleep(FOLLOW_INTERVAL);
        }
        page = match server.post("events", &request) {
            Ok(page) => page,
            Err(error) if args.follow && may_pass(&error) => {
                writeln!(std::io::stderr(), "headgate: {error:#}")?;
                EventsResponse::default()
            }
            Err(error) => return Err(error),
        };
    }
}

/// Whether the error is one that a restart of the server or of its store gives.
fn may_pass(error: &anyhow::Error) -> bool {
    error
        .downcast_ref()
        .is_none_or(|rejection: &Rejection| rejection.status == StatusCode::SERVICE_UNAVAILABLE)
}

fn in_words(event: &Event) -> String {
    let json = |state: &Option<Struct>| {
        object::serialize(state, serde_json::value::Serializer).unwrap_or_default()
    };
    let mut parts = vec![
        event.time.clone(),
        event.id.clone(),
        event.r#type.clone(),
        event.client.clone(),
    ];
    for (label, text) in [
        ("by", &event.caller),
        ("limit", &event.limit),
        ("order", &event.order),
    ] {
        if !text.is_empty() {
            parts.push(format!("{label} {text}"));
        }
    }
    if let (Some(percent), Some(used), Some(size)) = (event.percent, event.used, event.size) {
        parts.push(format!("reached {percent}%, with {used} of {size}"));
    }
    if event.before.is_some() || event.after.is_some() {
        parts.push(format!(
            "from {} to {}",
            json(&event.before),
            json(&event.after)
        ));
    }
    parts.join("  ").replace(char::is_control, " ")
}
