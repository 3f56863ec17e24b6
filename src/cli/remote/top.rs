//! `headgate top`: the heaviest clients of a domain's rules.

use std::io::Write;
use std::process::ExitCode;

use super::print_json;
use super::server::AdminArgs;
use crate::cli::table;
use crate::wire::headgate::v1::{TopClient, TopRequest, TopResponse};

#[derive(clap::Args)]
#[command(after_help = "Example: headgate top shop plan=free,user\n\n\
It covers the one replica that answers. Hits are estimated from a sample, and are halved every five minutes.")]
pub struct Args {
    #[command(flatten)]
    server: AdminArgs,
    /// How many clients to list for each rule
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=100))]
    count: u32,
    /// Print the server's answer as JSON
    #[arg(long)]
    json: bool,
    /// The domain of the rules
    domain: String,
    /// A rule's path, or the name of one of its limits [default: every rule]
    rule: Option<String>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let request = TopRequest {
        domain: args.domain,
        rule: args.rule.unwrap_or_default(),
        count: args.count,
    };
    let answer: TopResponse = args.server.connect()?.post("top", &request)?;
    if args.json {
        print_json(&answer)?;
        return Ok(ExitCode::SUCCESS);
    }
    let out = &mut std::io::stdout().lock();
    if answer.rules.is_empty() {
        writeln!(out, "This replica has had no such calls lately.")?;
    }
    let mut rows = Vec::new();
    for rule in &answer.rules {
        for TopClient { client, hits, cut } in &rule.clients {
            let share = *hits as f64 * 100.0 / rule.hits.max(1) as f64;
            rows.push([
                rule.rule.clone(),
                hits.to_string(),
                format!("{share:.1}%"),
                format!("{client}{}", if *cut { "…" } else { "" }),
            ]);
        }
    }
    table::write(out, ["RULE", "HITS", "SHARE", "CLIENT"], rows)?;
    Ok(ExitCode::SUCCESS)
}
