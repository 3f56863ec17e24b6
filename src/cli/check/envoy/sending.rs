//! Works out the descriptors that Envoy can send, by its order of precedence among `rate_limits`.

use std::collections::{BTreeMap, BTreeSet};

use super::actions::{self, Entry};
use super::config::{Config, Filter, Route};
use super::proto::{Node, field, is_true, list, text, unpack};
use super::{Place, Report, place_of};
use crate::cli::findings::Severity;
use crate::rules::yaml::YamlNode;

/// A descriptor that Envoy can send.
#[derive(Default)]
pub struct Sent<'a> {
    /// Routes' own actions go to every filter, so matching in one of their domains is enough.
    pub domains: BTreeSet<&'a str>,
    /// It brings a limit of its own, and so needs no rule.
    pub has_override: bool,
    /// It may be meant for Envoy's local filter.
    pub may_be_local: bool,
    /// On some route it is a reserve that nothing settles.
    pub lacks_settle: bool,
    pub is_sent_at_end: bool,
}

#[derive(Default)]
pub struct Sending<'a> {
    pub descriptors: BTreeMap<(Place, Vec<Entry>), Sent<'a>>,
    /// The domains that filters and routes name.
    pub domains: BTreeMap<&'a str, Place>,
}

/// The items of `rate_limits` that one filter uses on one route.
struct Choice<'a> {
    domain: &'a str,
    items: Vec<Node<'a>>,
    /// They are the route's or the virtual host's own, and not in the filter's configuration.
    are_of_route: bool,
}

impl<'a> Sending<'a> {
    pub fn of(config: &Config<'a>, report: &mut Report<'_>) -> Self {
        let mut sending = Self::default();
        for filter in config.all_filters() {
            let choice = sending.choose(filter, &Route::default());
            if config.routes.iter().all(|route| route.table.is_none()) {
                sending.add(choice, None, config, report);
            }
        }
        for route in &config.routes {
            let action = route.route.and_then(|route| field(route, "route"));
            // A redirect or a direct response asks no limit.
            if route.table.is_some() && action.is_none() {
                continue;
            }
            let filters = config.filters_of(route);
            for &filter in &filters {
                let choice = sending.choose(filter, route);
                sending.add(
                    choice,
                    action.and_then(|action| text(action, "cluster")),
                    config,
                    report,
                );
            }
            for item in own_items(route, None)
                .into_iter()
                .filter(|_| !config.has_local_filter)
            {
                if !filters
                    .iter()
                    .any(|filter| stage(filter.config) == stage(item))
                {
                    report.add(
                        place_of(item),
                        Severity::Warning,
                        format!(
                            "these actions are never sent, because no rate limit filter of their listener has the stage {}",
                            stage(item)
                        ),
                    );
                }
            }
        }
        for &filter in &config.network_filters {
            let domain = sending.domain_of(filter);
            for descriptor in list(filter, "descriptors") {
                let entry = |entry| {
                    Entry::new(text(entry, "key").unwrap_or_default(), text(entry, "value"))
                };
                let entries = list(descriptor, "entries").iter().map(entry).collect();
                sending
                    .descriptors
                    .entry((place_of(descriptor), entries))
                    .or_default()
                    .domains
                    .insert(domain);
            }
        }
        sending
    }

    fn domain_of(&mut self, config: Node<'a>) -> &'a str {
        let domain = field(config, "domain").unwrap_or(config);
        self.domains
            .entry(domain.text())
            .or_insert(place_of(domain));
        domain.text()
    }

    fn choose(&mut self, filter: Filter<'a>, route: &Route<'a>) -> Choice<'a> {
        // Only the most specific of these counts, and it hides the others whole.
        let per_route = [route.route, route.host, route.table]
            .into_iter()
            .flatten()
            .find_map(|level| field(level, "typed_per_filter_config")?.get(filter.name));
        let is_disabled =
            per_route.map_or(filter.is_disabled, |config| is_true(config, "disabled"));
        let per_route = per_route.and_then(unpack).map(|(_, config)| config);
        let domain = self.domain_of(
            per_route
                .filter(|config| text(config, "domain").is_some())
                .unwrap_or(filter.config),
        );
        if is_disabled {
            return Choice {
                domain,
                items: Vec::new(),
                are_of_route: false,
            };
        }
        for config in per_route.into_iter().chain([filter.config]) {
            if let items @ [_, ..] = list(config, "rate_limits") {
                return Choice {
                    domain,
                    items: items.iter().collect(),
                    are_of_route: false,
                };
            }
        }
        let mut items = own_items(route, per_route);
        items.retain(|item| stage(item) == stage(filter.config));
        Choice {
            domain,
            items,
            are_of_route: true,
        }
    }

    fn add(
        &mut self,
        choice: Choice<'a>,
        cluster: Option<&str>,
        config: &Config<'a>,
        report: &mut Report<'_>,
    ) {
        let mut entry = |action| {
            actions::entry(action, cluster).unwrap_or_else(|name| {
                report.add(
                    place_of(action),
                    Severity::Notice,
                    format!(
                        "the action `{}` is not understood, so it is taken to match any rule",
                        name.escape_debug()
                    ),
                );
                Entry::UNKNOWN
            })
        };
        let descriptors: Vec<Vec<_>> = choice
            .items
            .iter()
            .map(|item| list(item, "actions").iter().map(&mut entry).collect())
            .collect();
        for (&item, entries) in choice.items.iter().zip(&descriptors) {
            if let Some(cost) = field(item, "hits_addend").filter(|_| choice.are_of_route) {
                report.add(
                    place_of(cost),
                    Severity::Warning,
                    "Envoy ignores `hits_addend` here: move these `rate_limits` into a RateLimitPerRoute".into(),
                );
            }
            let sent = self
                .descriptors
                .entry((place_of(item), entries.clone()))
                .or_default();
            sent.domains.insert(choice.domain);
            sent.has_override = field(item, "limit").is_some();
            sent.may_be_local = choice.are_of_route && config.has_local_filter;
            sent.is_sent_at_end = is_true(item, "apply_on_stream_done");
            if let Some(reserved) = before_last(entries, super::RESERVE_KEY) {
                sent.lacks_settle |= !descriptors
                    .iter()
                    .any(|other| before_last(other, super::SETTLE_KEY) == Some(reserved));
            }
        }
    }
}

/// The entries before the last, if that has this key.
pub fn before_last<'a>(entries: &'a [Entry], key: &[u8]) -> Option<&'a [Entry]> {
    let (last, before) = entries.split_last()?;
    (last.key.as_ref()?.as_bytes() == key).then_some(before)
}

fn stage(message: Node<'_>) -> &str {
    text(message, "stage").unwrap_or("0")
}

/// The route's `rate_limits`, and the virtual host's where those apply too.
fn own_items<'a>(route: &Route<'a>, per_route: Option<Node<'a>>) -> Vec<Node<'a>> {
    let action = route.route.and_then(|route| field(route, "route"));
    let items_of = |message: Option<Node<'a>>| -> &'a [YamlNode<'a>] {
        message.map_or(&[], |message| list(message, "rate_limits"))
    };
    let includes_host = action.is_some_and(|action| is_true(action, "include_vh_rate_limits"))
        || match per_route.and_then(|config| text(config, "vh_rate_limits")) {
            Some("INCLUDE") => true,
            Some("IGNORE") => false,
            _ => items_of(action).is_empty(),
        };
    items_of(action)
        .iter()
        .chain(items_of(route.host.filter(|_| includes_host)))
        .collect()
}
