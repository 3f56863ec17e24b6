//! The command line.

mod check;
mod diff;
mod doctor;
mod explain;
mod findings;
mod input;
mod remote;
mod replay;
mod schema;
mod serve;
mod simulation;
mod table;
mod test;
mod token;
mod value;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::error::{ContextKind, ErrorKind};
use clap::{Parser, Subcommand};

const EXIT_CODES: &str = "Exit codes: 0 all is well; 1 the answer is no (bad rules, a miss, a refusal, a failed \
                          expectation); 2 the command could not run.";

/// A rate-limit decision service. With no command, it serves.
#[derive(Parser)]
#[command(name = "headgate", version, args_conflicts_with_subcommands = true, after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    serve: serve::Args,
}

#[derive(Parser)]
#[command(name = "headgate")]
enum Command {
    /// Answer ShouldRateLimit and the other APIs
    Serve(Box<serve::Args>),
    /// Check rule files, alone or against Envoy's configuration, and print every error and warning
    Check(check::Args),
    /// Show which rule a descriptor matches, or why none does
    Explain(explain::Args),
    /// Print the JSON Schema of rule files, for editors
    Schema(schema::Args),
    /// Run a file of expectations against rules, on a simulated clock
    Test(test::Args),
    /// Run an access log through rules, and report who would have been refused
    Replay(replay::Args),
    /// Show how hard an access log's clients call, and print rules that would have suited them
    Suggest(replay::suggest::Args),
    /// Ask a running server whether a call may go ahead, and charge it
    Ask(remote::decisions::AskArgs),
    /// Show what is used and left of a descriptor's limits on a running server
    Usage(remote::decisions::UsageArgs),
    /// Clear a descriptor's counters on a running server
    Reset(remote::decisions::ResetArgs),
    /// Show a client's rule, record, usage and recent refusals on a running server
    Why(remote::why::Args),
    /// List the heaviest clients of a domain's rules on a running server
    Top(remote::top::Args),
    /// Set, show, export and import clients' plans, sizes and blocks on a running server
    #[command(subcommand)]
    Client(Box<remote::client::Command>),
    /// List what each client has used of a limit on a running server
    Ledger(remote::ledger::Args),
    /// List the changes to clients and the thresholds that they crossed, on a running server
    Events(remote::events::Args),
    /// Write a running server's records, ledgers, balances and events to standard output
    Backup(remote::backup::BackupArgs),
    /// Read a backup into a running server's store
    Restore(remote::backup::RestoreArgs),
    /// List what an edit of the rules does to limits, counts, ledgers and records
    Diff(diff::Args),
    /// Make a token for a caller, and print its entry for the callers file
    Token(token::Args),
    /// Check a store, and say how Headgate would count on it and what to change
    Doctor(Box<doctor::Args>),
}

/// A named command is parsed alone, or clap would also check the server's variables for it.
fn command() -> Command {
    if std::env::args_os()
        .nth(1)
        .is_some_and(|word| Command::has_subcommand(&word.to_string_lossy()))
    {
        return Command::parse();
    }
    let Cli { command, serve } = Cli::parse_from(known_arguments());
    command.unwrap_or(Command::Serve(serve.into()))
}

/// The reference reads no arguments, so deployments pass it some that mean nothing. Under the reference's
/// name, the arguments that Headgate does not know are dropped. So are those of Envoy AI Gateway under any name.
fn known_arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();

    while let Err(error) = Cli::try_parse_from(&arguments)
        && matches!(
            error.kind(),
            ErrorKind::UnknownArgument | ErrorKind::InvalidSubcommand
        )
        && let Some(unknown) = error
            .get(ContextKind::InvalidArg)
            .or(error.get(ContextKind::InvalidSubcommand))
            .map(ToString::to_string)
        && (serve::has_references_name() || unknown.starts_with("--quotaRateLimit"))
        && let Some(position) = arguments
            .iter()
            .skip(1)
            .position(|argument| argument.to_string_lossy().starts_with(&unknown))
    {
        arguments.remove(1 + position);
        // The log is not set up yet. A word that is not a flag may be a secret, so it is not shown.
        let shown = if unknown.starts_with('-') {
            &unknown
        } else {
            "an argument"
        };
        let _ = writeln!(
            io::stderr(),
            "headgate: {shown} has no effect, as in envoyproxy/ratelimit"
        );
    }
    arguments
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let _ = (**crate::tls::PROVIDER).clone().install_default();
    let ran = match command() {
        Command::Serve(args) => serve::run(*args),
        Command::Check(args) => check::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Schema(args) => schema::run(args),
        Command::Test(args) => test::run(args),
        Command::Replay(args) => replay::run(args),
        Command::Suggest(args) => replay::suggest::run(args),
        Command::Ask(args) => remote::decisions::ask(args),
        Command::Usage(args) => remote::decisions::usage(args),
        Command::Reset(args) => remote::decisions::reset(args),
        Command::Why(args) => remote::why::run(args),
        Command::Top(args) => remote::top::run(args),
        Command::Client(command) => remote::client::run(*command),
        Command::Ledger(args) => remote::ledger::run(args),
        Command::Events(args) => remote::events::run(args),
        Command::Backup(args) => remote::backup::backup(args),
        Command::Restore(args) => remote::backup::restore(args),
        Command::Diff(args) => diff::run(args),
        Command::Token(args) => token::run(args),
        Command::Doctor(args) => doctor::run(*args),
    };
    ran.unwrap_or_else(|error| {
        if error
            .downcast_ref()
            .is_none_or(|error: &io::Error| error.kind() != io::ErrorKind::BrokenPipe)
        {
            let _ = writeln!(io::stderr(), "headgate: {error:#}");
        }
        ExitCode::from(2)
    })
}
