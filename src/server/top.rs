//! Lists the heaviest clients of rules, for the API and the console.

use tokio::time::Instant;

use super::app::App;
use crate::limiter::{Error, HeavyClients};
use crate::rules::{Rule, RuleSet, correction, show_whole_descriptor};
use crate::wire::headgate::v1 as wire;

const DEFAULT_CLIENTS: usize = 10;
const MAX_CLIENTS: usize = 100;
/// The most paths that an error offers.
const MAX_OFFERED: usize = 20;

pub fn answer(app: &App, request: wire::TopRequest) -> Result<wire::TopResponse, Error> {
    let active = app.limiter.active()?;
    active.settings_of(&request.domain)?;
    let count = match request.count as usize {
        0 => DEFAULT_CLIENTS,
        count => count.min(MAX_CLIENTS),
    };
    let mut rules = app
        .limiter
        .observers
        .samples
        .heaviest(&request.domain, count, Instant::now());
    if !request.rule.is_empty() {
        let paths = paths_named(&active.rules, &request.domain, &request.rule)?;
        rules.retain(|rule| paths.contains(&rule.rule));
    }
    Ok(wire::TopResponse {
        rules: rules.into_iter().map(shown).collect(),
    })
}

/// The paths of the rules that have `name` as their path, or as the name of a limit.
fn paths_named(rules: &RuleSet, domain: &str, name: &str) -> Result<Vec<String>, Error> {
    let of_domain = || {
        rules
            .rules()
            .iter()
            .filter(|rule| &*rule.domain == domain && rules.is_terminal(rule.id))
    };
    let has_limit = |rule: &Rule| {
        rule.limits()
            .iter()
            .any(|limit| limit.names().any(|own| own == name))
    };
    let named = of_domain()
        .map(|rule| (rule, rules.path(rule)))
        .filter(|(rule, path)| path == name || has_limit(rule));
    let paths: Vec<_> = named.map(|(_, path)| path).collect();
    if paths.is_empty() {
        let offered: Vec<_> = of_domain()
            .take(MAX_OFFERED)
            .map(|rule| rules.path(rule))
            .collect();
        let offered: Vec<_> = offered.iter().map(String::as_str).collect();
        return Err(Error::BadRequest(format!(
            "`rule`: no rule has this path or a limit of this name; {}",
            correction(name, &offered)
        )));
    }
    Ok(paths)
}

fn shown(
    HeavyClients {
        rule,
        hits,
        clients,
    }: HeavyClients,
) -> wire::TopRule {
    let clients = clients.into_iter().map(|(sample, hits)| wire::TopClient {
        client: show_whole_descriptor(sample.entries()),
        hits,
        cut: sample.is_cut,
    });
    wire::TopRule {
        rule,
        hits,
        clients: clients.collect(),
    }
}
