//! `headgate doctor`: says what a store allows, how Headgate would count on it, and what to change.

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;

use super::serve::StoreArgs;
use super::value;
use crate::store::valkey::{self, Capabilities, Inspection, Reach, TimeSource};

/// Beyond this, Envoy's default deadline of 20 ms leaves too little time for a round trip.
const LONGEST_ROUND_TRIP: Duration = Duration::from_millis(12);

/// Check a store, and say how Headgate would count on it and what to change
#[derive(clap::Args)]
#[group(skip)]
#[command(mut_args = value::conventions)]
#[command(
    after_help = "Exit code: 0 if Headgate can count on the store, 1 if it cannot, 2 if the settings are wrong."
)]
pub struct Args {
    #[command(flatten)]
    store: StoreArgs,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let shared = args
        .store
        .shared()?
        .context("name a store with --store URL or REDIS_URL")?;
    let runtime = crate::workers::runtime()?;
    let out = &mut std::io::stdout().lock();
    let mut can_count = true;
    for settings in [&shared.main].into_iter().chain(&shared.per_second) {
        let inspections = match runtime.block_on(valkey::inspect(settings)) {
            Ok(inspections) => inspections,
            Err(cause) => {
                writeln!(
                    out,
                    "No primary was found: {cause}\n  To change: {}\n",
                    remedy(&cause)
                )?;
                can_count = false;
                continue;
            }
        };
        for (endpoint, inspected) in inspections {
            writeln!(out, "{endpoint} ({})", settings.address.layout.name())?;
            let lines = match &inspected {
                Ok(inspection) => report(inspection, settings),
                Err(cause) => vec![
                    ("Cannot count", cause.clone()),
                    ("To change", remedy(cause).into()),
                ],
            };
            for (label, text) in lines {
                writeln!(out, "  {:17}{text}", format!("{label}:"))?;
            }
            writeln!(out)?;
            can_count &= inspected.is_ok_and(|inspection| inspection.capabilities.is_ok());
        }
    }
    writeln!(
        out,
        "Headgate {} count on this store.",
        if can_count { "can" } else { "cannot" }
    )?;
    Ok(if can_count {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// The labelled lines about one primary.
fn report(inspection: &Inspection, settings: &valkey::Settings) -> Vec<(&'static str, String)> {
    let unknown = || "not reported".to_owned();
    let mut lines = vec![
        ("Server", inspection.server.clone().unwrap_or_else(unknown)),
        (
            "Round trip",
            format!("{:.2} ms", inspection.round_trip.as_secs_f64() * 1000.0),
        ),
        (
            "Eviction policy",
            inspection.eviction_policy.clone().unwrap_or_else(unknown),
        ),
    ];
    let mut changes = Vec::new();
    match inspection.capabilities {
        Ok(capabilities) => {
            lines.extend(describe(capabilities));
            lines.extend(describe_records(capabilities, inspection));
            changes.extend(
                improvements(capabilities, inspection, settings)
                    .into_iter()
                    .map(String::from),
            );
        }
        Err(ref cause) => {
            lines.push(("Cannot count", cause.clone()));
            changes.push(remedy(cause).into());
        }
    }
    match inspection.eviction_policy.as_deref() {
        Some("noeviction") => {}
        Some(_) => {
            changes.push("Set `maxmemory-policy noeviction`. As it is, a full store restarts counters from zero.".into())
        }
        None => {
            changes.push("Make sure that the servers have `maxmemory-policy noeviction`.".into())
        }
    }
    if !inspection.refused_commands.is_empty() {
        changes.push(format!(
            "Allow {}, which sliding logs and refunds need.",
            inspection.refused_commands.join(", ")
        ));
    }
    if inspection.round_trip > LONGEST_ROUND_TRIP {
        changes.push("Give fixed windows `sync`, move the store nearer, or raise the callers' timeouts. Envoy's 20 ms allow a round trip of 12 ms.".into());
    }
    if changes.is_empty() {
        changes.push("Nothing.".into());
    }
    lines.extend(changes.into_iter().map(|change| ("To change", change)));
    lines
}

fn describe(capabilities: Capabilities) -> Vec<(&'static str, String)> {
    let mut lines = Vec::new();
    if capabilities.plain_commands {
        lines.push((
            "Plain commands",
            "INCRBY and EXPIRE count the reference's kind of rule".into(),
        ));
    }
    let Some(scripts) = capabilities.scripts else {
        lines.push(("Scripts", "refused".into()));
        return lines;
    };
    lines.push(("Scripts", scripts.reach.to_string()));
    let clock = match scripts.time {
        TimeSource::Store => "the store's",
        TimeSource::Replica => "each replica's own",
    };
    lines.push(("Clock", clock.into()));
    lines
}

/// Rules can do without records and ledgers, so what those lack is not listed as a change.
fn describe_records(
    capabilities: Capabilities,
    inspection: &Inspection,
) -> [(&'static str, String); 2] {
    let records = if capabilities.reach() == Reach::OneKey {
        "not possible: records and ledgers need scripts and hash tags".to_owned()
    } else if inspection.refused_hash_commands.is_empty() {
        "the ACL allows records and ledgers".to_owned()
    } else {
        let refused = inspection.refused_hash_commands.join(", ");
        format!("to use records or ledgers, allow {refused}")
    };
    let persistence = match inspection.has_aof {
        Some(true) => "AOF is on",
        Some(false) => {
            "AOF is off, so a restart can lose records and ledgers. To keep them, set `appendonly yes`"
        }
        None => "not reported. To keep records and ledgers, the servers need `appendonly yes`",
    };
    [
        ("Records", records),
        ("Persistence", persistence.to_owned()),
    ]
}

/// What would make counting on a working store cheaper or safer.
fn improvements(
    capabilities: Capabilities,
    inspection: &Inspection,
    settings: &valkey::Settings,
) -> Vec<&'static str> {
    let mut changes = Vec::new();
    let Some(scripts) = capabilities.scripts else {
        return vec![
            "Allow EVALSHA and EVAL if you use refunds, resets, or rules with Headgate's own fields.",
        ];
    };
    if settings.reach.is_some() {
        changes.push("Remove --store-scripts unless you need it. Headgate does not check that it is exact here.");
    } else if scripts.reach == Reach::OneKey && inspection.is_proxy {
        changes.push("Turn on hash tags in the proxy, so that one script can count all of a descriptor's limits.");
    }
    if scripts.time == TimeSource::Replica {
        changes.push("Allow TIME, or keep the replicas' clocks close: a client can get its allowance early by their skew.");
    }
    if settings.envoy_keys && !capabilities.plain_commands && settings.reach.is_none() {
        changes.push("Allow INCRBY and EXPIRE, which cost the store less than scripts do.");
    }
    changes
}

/// What to do about an error that stops all counting.
fn remedy(cause: &str) -> &'static str {
    const REMEDIES: [(&[&str], &str); 9] = [
        (
            &["NOAUTH", "WRONGPASS", "AUTH"],
            "Check the login. In a URL it is USER:PASSWORD@, or PASSWORD@ for the default user.",
        ),
        (
            &["NOPERM", "can't run this command"],
            "Give the user the ACL in docs/store.md, with a key pattern that covers CACHE_KEY_PREFIX.",
        ),
        (
            &["unknown command", "unsupported command"],
            "Allow EVALSHA and EVAL. Without scripts, only --key-format envoy can count.",
        ),
        (&["OOM"], "Raise `maxmemory`, or free some memory."),
        (
            &["READONLY"],
            "Name the primary, or its sentinels with redis-sentinel://.",
        ),
        (&["MOVED"], "This is a Cluster, so use redis-cluster://."),
        (
            &["NOREPLICAS"],
            "Bring back the primary's replicas, or lower `min-replicas-to-write`.",
        ),
        (
            &["CLUSTERDOWN"],
            "Give every slot a primary, or set `cluster-require-full-coverage no`.",
        ),
        (&["exact", "clock"], "Do as the line above says."),
    ];
    let found = REMEDIES
        .iter()
        .find(|(signs, _)| signs.iter().any(|sign| cause.contains(sign)));
    found.map_or(
        "Check the address, the network and the TLS settings.",
        |(_, remedy)| remedy,
    )
}
