//! `headgate explain`: walks descriptors down the rules of files or of a running server.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, bail};
use serde_json::{Value, json};
use url::Url;

use super::check::RuleArgs;
use super::remote::credentials::client_for;
use super::value;
use crate::rules::{Explanation, Problems, parse_descriptor};

/// Show which rule each descriptor matches, or why it matches none
#[derive(clap::Args)]
#[command(
    after_help = "Example: headgate explain --rules rules.yaml shop plan=free,user=ada\n\n\
    Exit code: 0 if every descriptor matches, 1 if one does not or the rules do not load, 2 for any other failure."
)]
pub struct Args {
    /// A rule file, a folder of them, Kubernetes manifests, or - for standard input
    #[arg(
        long,
        env = "HEADGATE_RULES",
        value_name = "PATH",
        required_unless_present = "server"
    )]
    rules: Option<PathBuf>,
    /// Ask a running server instead, at its debug port, such as http://127.0.0.1:6070
    #[arg(long, value_name = "URL", value_parser = value::http_url)]
    server: Option<Url>,
    #[command(flatten)]
    loading: RuleArgs,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The domain of the call
    domain: String,
    /// Each as key=value,key=value, with \, for a comma in a value
    #[arg(required = true, value_name = "DESCRIPTOR")]
    descriptors: Vec<String>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let descriptors = args
        .descriptors
        .iter()
        .map(|text| parse_descriptor(text))
        .collect::<Result<Vec<_>, _>>()?;
    let explanations = if let Some(server) = &args.server {
        ask(server, &args)?
    } else {
        let path = args.rules.as_deref().context("give --rules or --server")?;
        let rules = match args.loading.load(path) {
            Ok(loaded) => loaded.rules,
            Err(error) => {
                writeln!(std::io::stderr(), "{}", error.downcast::<Problems>()?)?;
                return Ok(ExitCode::FAILURE);
            }
        };
        let explain = |entries: &Vec<(String, String)>| {
            let entries: Vec<_> = entries
                .iter()
                .map(|(key, value)| (key.as_bytes(), value.as_bytes()))
                .collect();
            rules.explain(args.domain.as_bytes(), &entries)
        };
        descriptors.iter().map(explain).collect()
    };
    let text = if args.json {
        serde_json::to_string_pretty(&explanations)?
    } else {
        explanations
            .iter()
            .map(Explanation::to_string)
            .collect::<Vec<_>>()
            .join("\n\n")
    };
    writeln!(std::io::stdout(), "{text}")?;
    let all_matched = explanations.iter().all(|explanation| explanation.matched);
    if all_matched {
        Ok(ExitCode::SUCCESS)
    } else {
        Ok(ExitCode::FAILURE)
    }
}

fn ask(server: &Url, args: &Args) -> anyhow::Result<Vec<Explanation>> {
    let shown = server.origin().ascii_serialization();
    let url = format!("{}/api/explain", server.as_str().trim_end_matches('/'));
    let request = json!({"domain": args.domain, "descriptors": args.descriptors});
    let response = client_for(server).build()?.post(url).json(&request).send();
    let response = response
        .map_err(reqwest::Error::without_url)
        .with_context(|| format!("cannot reach {shown}"))?;
    let status = response.status();
    if !status.is_success() {
        let body: Value = response.json().unwrap_or_default();
        let message = match body["message"].as_str() {
            Some(message) if status != http::StatusCode::NOT_FOUND => message,
            _ => "--server must be the debug port, 6070 by default",
        };
        bail!("{shown} answered {status}: {message}");
    }
    response
        .json()
        .with_context(|| format!("{shown} did not answer as Headgate's debug port does"))
}
