//! Finds the rate limit filters and the routes in Envoy's configuration, a config dump, or Istio's EnvoyFilters.

use super::proto::{Node, children, field, is_true, list, text, unpack};

/// An HTTP filter that calls a rate limit service.
#[derive(Clone, Copy)]
pub struct Filter<'a> {
    pub name: &'a str,
    pub config: Node<'a>,
    /// It runs only on the routes that have a configuration for it.
    pub is_disabled: bool,
}

/// A route, and what it lies in. A patch of Istio's has only some of these.
#[derive(Clone, Copy, Default)]
pub struct Route<'a> {
    pub table: Option<Node<'a>>,
    pub host: Option<Node<'a>>,
    pub route: Option<Node<'a>>,
}

/// An HTTP connection manager.
struct Manager<'a> {
    filters: Vec<Filter<'a>>,
    inline_table: Option<Node<'a>>,
    table_name: Option<&'a str>,
}

#[derive(Default)]
pub struct Config<'a> {
    managers: Vec<Manager<'a>>,
    /// The filters that a patch or a discovery service adds to managers.
    loose_filters: Vec<Filter<'a>>,
    /// The network filters, which ask about each connection.
    pub network_filters: Vec<Node<'a>>,
    pub routes: Vec<Route<'a>>,
    /// Envoy's local rate limit filter is there too, and reads the routes' actions as well.
    pub has_local_filter: bool,
    pub is_dump: bool,
}

impl<'a> Config<'a> {
    pub fn read(&mut self, node: Node<'a>) {
        // A config dump has each static listener and route table in several places.
        self.is_dump |= text(node, "@type").is_some_and(|kind| kind.ends_with("ConfigDump"));
        if field(node, "http_filters").is_some() {
            self.managers.push(Manager {
                filters: list(node, "http_filters")
                    .iter()
                    .filter_map(http_filter)
                    .collect(),
                inline_table: field(node, "route_config"),
                table_name: field(node, "rds").and_then(|rds| text(rds, "route_config_name")),
            });
            self.has_local_filter |= list(node, "http_filters").iter().any(is_local_filter);
            // Its routes are in a message, and not in a list as its filters are.
            return children(node)
                .filter(|child| !child.entries().is_empty())
                .for_each(|child| self.read(child));
        }
        if field(node, "virtual_hosts").is_some() {
            return list(node, "virtual_hosts")
                .iter()
                .for_each(|host| self.add_host(Some(node), host));
        }
        if let Some(patch) = field(node, "patch")
            && let Some(value) = field(patch, "value")
        {
            return match text(node, "apply_to") {
                _ if text(patch, "operation") == Some("REMOVE") => {}
                Some("VIRTUAL_HOST") => self.add_host(None, value),
                Some("HTTP_ROUTE") => self.routes.push(Route {
                    route: Some(value),
                    ..Route::default()
                }),
                _ => self.read(value),
            };
        }
        self.has_local_filter |= is_local_filter(node);
        self.loose_filters.extend(http_filter(node));
        match typed_config(node) {
            Some((kind, config)) if kind.ends_with("filters.network.ratelimit.v3.RateLimit") => {
                self.network_filters.push(config)
            }
            _ => children(node).for_each(|child| self.read(child)),
        }
    }

    fn add_host(&mut self, table: Option<Node<'a>>, host: Node<'a>) {
        let mut routes: Vec<_> = list(host, "routes").iter().map(Some).collect();
        if let Some(matcher) = field(host, "matcher") {
            add_routes_within(matcher, &mut routes);
        }
        // A patch changes a virtual host whose routes are not in the file.
        if table.is_none() {
            routes.push(None);
        }
        self.routes.extend(routes.into_iter().map(|route| Route {
            table,
            host: Some(host),
            route,
        }));
    }

    pub fn all_filters(&self) -> Vec<Filter<'a>> {
        self.managers
            .iter()
            .flat_map(|manager| &manager.filters)
            .chain(&self.loose_filters)
            .copied()
            .collect()
    }

    /// The filters that a route's requests pass. Where the files do not say, any of them may be meant.
    pub fn filters_of(&self, route: &Route<'a>) -> Vec<Filter<'a>> {
        let Some(table) = route.table else {
            return self.all_filters();
        };
        let uses_table = |manager: &&Manager<'a>| {
            manager
                .inline_table
                .is_some_and(|inline| inline.at == table.at)
                || (manager.table_name.is_some() && manager.table_name == text(table, "name"))
        };
        let mut managers = self.managers.iter().filter(uses_table).peekable();
        if managers.peek().is_none() {
            return self.all_filters();
        }
        managers
            .flat_map(|manager| &manager.filters)
            .chain(&self.loose_filters)
            .copied()
            .collect()
    }
}

fn add_routes_within<'a>(node: Node<'a>, routes: &mut Vec<Option<Node<'a>>>) {
    if field(node, "route").is_some() {
        routes.push(Some(node));
    } else {
        children(node).for_each(|child| add_routes_within(child, routes));
    }
}

fn typed_config<'a>(filter: Node<'a>) -> Option<(&'a str, Node<'a>)> {
    unpack(field(filter, "typed_config")?)
}

/// A filter is known by its type. Only in the second version of Envoy's API is it known by its name.
fn http_filter(filter: Node<'_>) -> Option<Filter<'_>> {
    let name = text(filter, "name")?;
    let config = match typed_config(filter) {
        Some((kind, config))
            if kind.ends_with("filters.http.ratelimit.v3.RateLimit")
                || kind.ends_with("filter.http.rate_limit.v2.RateLimit") =>
        {
            config
        }
        None if matches!(name, "envoy.rate_limit" | "envoy.filters.http.ratelimit") => {
            field(filter, "config")?
        }
        _ => return None,
    };
    Some(Filter {
        name,
        config,
        is_disabled: is_true(filter, "disabled"),
    })
}

fn is_local_filter(filter: Node<'_>) -> bool {
    typed_config(filter)
        .is_some_and(|(kind, _)| kind.ends_with("http.local_ratelimit.v3.LocalRateLimit"))
}
