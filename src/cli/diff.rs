//! `headgate diff`: says what an edit of the rules does, before it is made.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::bail;
use serde_json::json;

use super::check::RuleArgs;
use super::findings::{Finding, FormatArgs, Severity};
use super::remote::server::{AdminArgs, LONG_TIMEOUT};
use super::value;
use crate::limiter::KeyFormat;
use crate::rules::{Edit, Outline, RuleSet};
use crate::source::{Options, manifests};
use crate::wire::headgate::v1::{OutlineRequest, OutlineResponse};

#[derive(clap::Args)]
#[command(mut_args = value::conventions)]
#[command(
    override_usage = "headgate diff [OPTIONS] OLD NEW...\n       headgate diff [OPTIONS] --server URL NEW..."
)]
#[command(
    after_help = "Example: headgate diff --server http://127.0.0.1:8080 rules/\n\n\
    Exit code: 0 if nothing is lost; 1 if counts restart, a ledger ends, or records lose their plan or sizes; 2 if the \
    rules cannot be read."
)]
pub struct Args {
    /// Rule files, folders, Kubernetes manifests, or - for standard input. The first is the old rules, unless it is the
    /// only one or --server is given
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The old rules' overlay, if it is not --overlay
    #[arg(long, value_name = "PATH")]
    old_overlay: Option<PathBuf>,
    /// Also exit with 1 if envoyproxy/ratelimit could not load the new files, for a rollback
    #[arg(long)]
    reference: bool,
    /// The server's --key-format
    #[arg(long, env = "HEADGATE_KEY_FORMAT", value_name = "FORMAT", default_value = "headgate", value_parser = value::key_format)]
    key_format: KeyFormat,
    #[command(flatten)]
    format: FormatArgs,
    #[command(flatten)]
    loading: RuleArgs,
    #[command(flatten)]
    server: AdminArgs,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let options = args.loading.options(args.key_format);
    let has_server_flag = std::env::args()
        .any(|argument| argument == "--server" || argument.starts_with("--server="));
    let (old, new_paths): (Outline, _) = match &args.paths[..] {
        [old, new @ ..] if !new.is_empty() && !has_server_flag => {
            let options = Options {
                overlay: args.old_overlay.or(options.overlay.clone()),
                load: options.load,
            };
            (load(&[old], &options)?.outline(), new)
        }
        new if has_server_flag || value::variable("HEADGATE_SERVER").is_some() => {
            let answer: OutlineResponse =
                args.server
                    .connect()?
                    .post_within("outline", &OutlineRequest {}, LONG_TIMEOUT)?;
            (serde_json::from_str(&answer.outline)?, new)
        }
        _ => bail!("give the old rules and the new, or --server and the new"),
    };
    let new = load(new_paths, &options)?;
    let edits = old.edits(&new.outline());
    let beyond = if args.reference {
        &new.beyond_reference[..]
    } else {
        &[]
    };
    let is_safe = !edits.iter().any(Edit::is_loss) && beyond.is_empty();

    let mut findings: Vec<_> = edits.iter().map(finding).collect();
    findings.extend(beyond.iter().map(|place| {
        Finding::at(
            place,
            Severity::Error,
            "envoyproxy/ratelimit could not load this",
        )
    }));
    let mut summary = match (
        edits.len(),
        edits.iter().filter(|edit| edit.is_loss()).count(),
    ) {
        (0, _) => "No limit, ledger or plan changes.".to_owned(),
        (_, 0) => "Nothing is lost.".to_owned(),
        (_, losses) => {
            format!("Changes that lose counts, a ledger, or what records name: {losses}")
        }
    };
    if args.reference && beyond.is_empty() {
        summary += " envoyproxy/ratelimit can load the new files.";
    }
    let out = &mut std::io::stdout().lock();
    if args.format.is_json() {
        writeln!(
            out,
            "{:#}",
            json!({"safe": is_safe, "edits": edits, "beyond_reference": new.beyond_reference})
        )?;
    } else {
        args.format.write(out, &findings, &summary)?;
    }
    Ok(if is_safe {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn load(paths: &[impl AsRef<Path>], options: &Options) -> anyhow::Result<RuleSet> {
    Ok(manifests::load(paths, options)?.rules)
}

fn finding(edit: &Edit) -> Finding {
    let clients = edit
        .clients
        .map(|count| format!(" ({count} client{})", if count == 1 { "" } else { "s" }));
    let message = format!(
        "{} {}: {}{}: {}",
        edit.domain,
        edit.subject,
        edit.kind.in_words(),
        clients.unwrap_or_default(),
        edit.detail
    );
    Finding::new(
        if edit.is_loss() {
            Severity::Error
        } else {
            Severity::Notice
        },
        message,
    )
}
