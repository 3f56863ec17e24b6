//! Gives each limit what its domain says for it: the pool that it names, and the domain's `sync`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::rules::compiling::limit::obstacle_to_sync;
use crate::rules::correction;
use crate::rules::diagnosing::problem::Diagnostics;
use crate::rules::reading::limit::LimitSpec;
use crate::rules::reading::pools::Priority;
use crate::rules::reading::reader::Counting;
use crate::rules::reading::spec::{DomainSpec, RuleSpec};

/// A pool that holds fewer of a member's calls than this cannot tell heavy members from light ones.
const FEWEST_CALLS: u64 = 10;

pub fn expand(domain: &mut DomainSpec, diagnostics: &mut Diagnostics) {
    let mut priorities = BTreeMap::<Arc<str>, BTreeSet<Priority>>::new();
    for_each_limit(&mut domain.rules, &mut |limit| {
        if let Some(pool) = &limit.options.pool {
            priorities
                .entry(pool.clone())
                .or_default()
                .insert(limit.options.priority.unwrap_or_default());
        }
    });
    let settings = &domain.settings;
    for_each_limit(&mut domain.rules, &mut |limit| {
        if let Some(Counting::Synced(interval)) = settings.sync
            && limit.options.sync.is_none()
            && obstacle_to_sync(limit, interval).is_none()
        {
            limit.options.sync = settings.sync;
        }
        let Some(name) = limit.options.pool.clone() else {
            return;
        };
        let Some(&pool) = settings.pools.get(&*name) else {
            let known: Vec<_> = settings.pools.keys().map(|name| &**name).collect();
            let fix = if known.is_empty() {
                "add it under `pools`".into()
            } else {
                correction(&name, &known)
            };
            return diagnostics.error(
                limit
                    .at
                    .diagnostic(format!("the domain has no pool named `{name}`"), fix),
            );
        };
        let rank = priorities[&name]
            .range(..limit.options.priority.unwrap_or_default())
            .count() as u8;
        let needed = (FEWEST_CALLS * u64::from(limit.options.hits_multiplier.unwrap_or(1))) << rank;
        if pool.burst < needed {
            let message = format!(
                "the pool `{name}` has a burst of {}, which is too small to be shared fairly by calls of this cost and priority",
                pool.burst
            );
            diagnostics.warn(limit.at.diagnostic(
                message,
                format!("give it a `burst` of at least {needed}, and more if many members are busy at once"),
            ));
        }
        limit.pool = Some((pool, rank));
        limit.name.get_or_insert(name);
    });
    for name in settings
        .pools
        .keys()
        .filter(|name| !priorities.contains_key(&***name))
    {
        diagnostics.warn(domain.at.diagnostic(
            format!("the pool `{name}` has no members"),
            format!("give a rule `rate_limit: {{pool: {name}}}`"),
        ));
    }
}

fn for_each_limit(rules: &mut [RuleSpec], visit: &mut impl FnMut(&mut LimitSpec)) {
    for rule in rules {
        rule.limits.iter_mut().for_each(&mut *visit);
        for_each_limit(&mut rule.children, visit);
    }
}
