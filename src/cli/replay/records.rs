//! `--records`: gives a replay the clients' plans, sizes and blocks, from `headgate client export`.

use std::path::PathBuf;

use anyhow::Context;

use super::trial::Trial;
use crate::bounds::MAX_CHANGES;
use crate::cli::remote::transfer;
use crate::wire::headgate::v1::Client;

/// One export, and its domain if that was named.
#[derive(Clone)]
pub struct Export {
    domain: Option<String>,
    path: PathBuf,
}

impl From<&str> for Export {
    fn from(text: &str) -> Self {
        match text.split_once('=') {
            Some((domain, path)) => Self {
                domain: Some(domain.into()),
                path: path.into(),
            },
            None => Self {
                domain: None,
                path: text.into(),
            },
        }
    }
}

/// Sets the records of each export in each trial. Returns warnings about the first, whose rules are the new ones.
pub fn load(exports: &[Export], trials: &mut [&mut Trial]) -> anyhow::Result<Vec<String>> {
    let (mut warnings, mut domains) = (Vec::new(), Vec::new());
    for export in exports {
        let name = export.path.display();
        let domain = export.domain.clone().or(trials[0].domain.clone());
        let domain =
            domain.with_context(|| format!("name the records' domain: --records DOMAIN={name}"))?;
        let clients = transfer::read_clients(&export.path)?;
        for (position, trial) in trials.iter_mut().enumerate() {
            let stranded =
                set(trial, &domain, &clients).with_context(|| format!("cannot use {name}"))?;
            if stranded > 0 && position == 0 {
                warnings.push(format!(
                    "records of {name} that name a key, a plan or a limit which the rules lack: {stranded}. The rules' own sizes apply there"
                ));
            }
        }
        domains.extend((!clients.is_empty()).then_some(domain));
    }
    let with_plans = trials[0]
        .rules()
        .domains()
        .filter(|domain| !domain.clients.plans.is_empty());
    let mut lacking: Vec<_> = with_plans
        .map(|domain| domain.name.to_string())
        .filter(|name| !domains.contains(name))
        .collect();
    lacking.sort();
    warnings.extend(
        lacking
            .iter()
            .map(|name| format!("the domain {name:?} has plans, but no client has one in this replay. Give the output of `headgate client export` with --records")),
    );
    Ok(warnings)
}

/// Leaves out what the rules lack, as a server would pass over it. Returns how many records that changed.
fn set(trial: &mut Trial, domain: &str, clients: &[Client]) -> anyhow::Result<usize> {
    let active = trial.simulation.active.clone();
    let settings = active.settings_of(domain)?;
    let mut stranded = 0;
    for batch in clients.chunks(MAX_CHANGES) {
        let mut usable = Vec::new();
        for given in batch {
            let mut client = given.clone();
            client.plan = client.plan.filter(|plan| settings.plan(plan).is_some());
            client
                .sizes
                .retain(|limit, _| settings.named_limits.contains_key(&**limit));

            let has_key = settings.is_client_key(client.key.as_bytes());
            stranded += usize::from(!has_key || client != *given);
            if has_key {
                // A grant has an end but no start, so it would enlarge every period of the log.
                usable.push(Client {
                    grants: Vec::new(),
                    ..client
                });
            }
        }
        // They are set before any log's time, so that each of their ends is still to come.
        trial.simulation.set_clients(1, domain, &usable)?;
    }
    Ok(stranded)
}
