//! `headgate why`: one client's rule, record, usage and recent refusals.

use std::io::Write;
use std::process::ExitCode;

use super::decisions::write_limits;
use super::server::AdminArgs;
use super::{entries, print_json};
use crate::cli::table;
use crate::wire::headgate::v1::{Refusals, WhyRequest, WhyResponse};

#[derive(clap::Args)]
#[command(
    after_help = "Example: headgate why shop tenant=acme\n\nExit code: 0 if the server answers, 2 if it does not."
)]
pub struct Args {
    #[command(flatten)]
    server: AdminArgs,
    /// Print the server's answer as JSON
    #[arg(long)]
    json: bool,
    /// The client's domain
    domain: String,
    /// The client, as key=value or key=value,key=value
    client: String,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let request = WhyRequest {
        domain: args.domain,
        entries: entries(&args.client)?,
    };
    let story: WhyResponse = args.server.connect()?.post("why", &request)?;
    if args.json {
        print_json(&story)?;
    } else {
        write_story(&mut std::io::stdout().lock(), &story)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn write_story(out: &mut impl Write, story: &WhyResponse) -> std::io::Result<()> {
    writeln!(out, "{}", story.client)?;
    if !story.rule.is_empty() {
        writeln!(out, "  rule: {} at {}", story.rule, story.origin)?;
    }
    for (label, text) in [
        ("no limits", &story.cause),
        ("plan", &story.plan),
        ("note", &story.note),
    ] {
        if !text.is_empty() {
            writeln!(out, "  {label}: {}", text.replace(char::is_control, " "))?;
        }
    }
    if !story.blocked_until.is_empty() {
        writeln!(out, "  blocked until {}", story.blocked_until)?;
    } else if story.blocked {
        writeln!(out, "  blocked")?;
    }
    if story.open_reservations > 0 {
        writeln!(out, "  open reservations: {}", story.open_reservations)?;
    }
    if !story.limits.is_empty() {
        writeln!(out)?;
        write_limits(out, std::slice::from_ref(&story.client), &story.limits)?;
    }

    writeln!(out)?;
    let row = |group: &Refusals| {
        let cause = group.cause.replace('_', " ");
        [
            group.first.clone(),
            group.last.clone(),
            group.count.to_string(),
            cause,
            group.limit.clone(),
            group.client.clone(),
        ]
    };
    table::write(
        out,
        ["FIRST", "LAST", "REFUSALS", "CAUSE", "LIMIT", "DESCRIPTOR"],
        story.refusals.iter().map(row).collect(),
    )?;
    if story.degraded {
        writeln!(
            out,
            "The store did not answer, so usage and refusals may be missing."
        )?;
    } else if !story.has_history {
        writeln!(
            out,
            "Refusals are not kept. To see them here, run the servers with --refusal-history."
        )?;
    } else if !story.incomplete_until.is_empty() {
        writeln!(
            out,
            "Refusals up to {} may be missing, because the history had no room.",
            story.incomplete_until
        )?;
    } else if story.refusals.is_empty() {
        writeln!(
            out,
            "No refusals in the last day. The latest take up to 5 s to show."
        )?;
    }
    Ok(())
}
