//! Every field of rule files and overlays. The reader, its suggestions and the JSON Schema follow this table.

use crate::algorithm::{Algorithm, MAX_AMOUNT, MAX_WEIGHT};
use crate::policy::FailurePolicy;
use crate::rules::Unit;

/// A kind of mapping in a rule file or an overlay, which decides the fields that it may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Section {
    File,
    Rule,
    Limit,
    Replaced,
    Ledger,
    Pool,
    Gate,
    GateEntry,
    Overlay,
    OverlayEntry,
    OverlayLimit,
}

impl Section {
    /// The reference accepts any of its keys in any of these sections, and ignores the misplaced
    /// ones.
    pub const LENIENT: [Self; 4] = [Self::File, Self::Rule, Self::Limit, Self::Replaced];

    pub fn fields(self) -> impl Iterator<Item = &'static Field> {
        FIELDS
            .iter()
            .filter(move |field| field.sections.contains(&self))
    }

    pub fn field(self, name: &str) -> Option<&'static Field> {
        self.fields().find(|field| field.name == name)
    }

    pub fn noun(self) -> &'static str {
        match self {
            Self::File => "a rule file",
            Self::Rule => "a rule",
            Self::Limit => "a limit",
            Self::Replaced => "an item of `replaces`",
            Self::Ledger => "`ledger`",
            Self::Pool => "a pool",
            Self::Gate => "`gate`",
            Self::GateEntry => "a gate entry",
            Self::Overlay => "an overlay file",
            Self::OverlayEntry => "an overlay entry",
            Self::OverlayLimit => "an overlay's `rate_limit`",
        }
    }
}

/// The type of value that a field takes.
#[derive(Clone, Copy)]
pub enum FieldType {
    Text,
    Flag,
    /// A whole number from the first to the second.
    Count(u64, u64),
    /// A whole number up to 10^12, or `unlimited`.
    Amount,
    /// One of these words, in any letter case.
    Choice(fn() -> Vec<&'static str>),
    TextList,
    /// A list of whole numbers, each from the first to the second.
    CountList(u64, u64),
    FreeMapping,
    /// A mapping from plans' names to mappings from limits' names to sizes.
    Plans,
    /// A mapping from names to sections.
    Named(Section),
    One(Section),
    List(Section),
    ListOfLists(Section),
}

/// The definition of one field, and the sections that may have it.
pub struct Field {
    pub name: &'static str,
    sections: &'static [Section],
    pub kind: FieldType,
    pub required: bool,
    pub help: &'static str,
}

const fn optional(
    name: &'static str,
    sections: &'static [Section],
    kind: FieldType,
    help: &'static str,
) -> Field {
    Field {
        name,
        sections,
        kind,
        required: false,
        help,
    }
}

const fn required(
    name: &'static str,
    sections: &'static [Section],
    kind: FieldType,
    help: &'static str,
) -> Field {
    Field {
        name,
        sections,
        kind,
        required: true,
        help,
    }
}

#[rustfmt::skip]
static FIELDS: &[Field] = {
    use FieldType::*;
    use Section::*;
    const UNITS: FieldType = Choice(|| Unit::ALL.map(Unit::name).into());
    const ALGORITHMS: FieldType = Choice(|| Algorithm::ALL.map(Algorithm::name).into());
    const POLICIES: FieldType = Choice(|| FailurePolicy::ALL.map(FailurePolicy::name).into());
    const CHARGES: FieldType = Choice(|| vec!["always", "if_allowed", "reported"]);
    const MAX_32_BITS: u64 = u32::MAX as u64;
    const LIMITS: &[Section] = &[Limit, OverlayLimit];
    &[
        required("domain", &[File], Text, "The name that callers send to choose these rules."),
        optional("name", &[File], Text, "A label, as xDS resources have. It has no effect."),
        optional("descriptors", &[File, Rule], List(Rule), "The rules for a descriptor's next entry."),

        required("key", &[Rule], Text, "The entry's key."),
        optional("value", &[Rule], Text, "The entry's value, where * is any run of characters. Any value if absent."),
        optional("cidr", &[Rule], Text, "Instead of value: a network, such as 10.0.0.0/8."),
        optional("regex", &[Rule], Text, "Instead of value: a regular expression that matches the whole value."),
        optional("rate_limit", &[Rule], One(Limit), "The limit for descriptors that end on this rule."),
        optional("rate_limits", &[Rule], List(Limit), "Instead of rate_limit: several limits, which must all pass."),
        optional("deny", &[Rule, OverlayEntry], Flag, "Refuse the call outright."),
        optional("shadow_mode", &[Rule], Flag, "Count and report, but never refuse."),
        optional("quota_mode", &[Rule], Flag, "Refuse only when every quota rule of the call is over."),
        optional("share_threshold", &[Rule], Flag, "All values that match the pattern or network share one counter."),
        optional("detailed_metric", &[Rule], Flag, "Put the request's values in every part of the metric's name."),
        optional("value_to_metric", &[Rule], Flag, "Put the request's value in this rule's part of the metric's name."),
        optional("fold", &[Rule, OverlayEntry], Flag, "Values that differ only in letter case or in the spaces round them are one client."),
        optional("ipv6_prefix", &[Rule, Gate, OverlayEntry], Count(1, 128), "Count IPv6 clients by the network of this length."),
        optional("metadata", &[Rule], FreeMapping, "Returned to Envoy as dynamic metadata."),

        optional("requests_per_unit", &[Limit], Count(0, MAX_AMOUNT), "The hits allowed in a window. 0 if absent."),
        optional("unit", &[Limit], UNITS, "The window."),
        optional("unlimited", &[Limit], Flag, "Allow everything and count nothing."),
        optional("name", &[Limit], Text, "Reported in responses, and used by replaces."),
        optional("replaces", &[Limit], List(Replaced), "Limits that give way when this rule matches in the same call."),
        required("name", &[Replaced], Text, "The name of the limit that gives way."),
        optional("algorithm", LIMITS, ALGORITHMS, "How to count. fixed_window if absent."),
        optional("unit_multiplier", LIMITS, Count(1, MAX_32_BITS), "The window is this many units."),
        optional("burst", LIMITS, Count(1, MAX_32_BITS), "The capacity of a token bucket. requests_per_unit if absent."),
        optional("hits_multiplier", LIMITS, Count(1, MAX_32_BITS), "What one hit costs against this limit. 1 if absent."),
        optional("calendar", LIMITS, Text, "An IANA time zone whose days, weeks, months or years a fixed window follows."),
        optional("charge", LIMITS, CHARGES, "Whether the hits of a refused call count. reported: each cost is usage that has already happened."),

        optional("max", LIMITS, Count(0, MAX_32_BITS), "For in_flight: how many calls may be under way at once."),
        optional("align", LIMITS, Choice(|| vec!["first_call"]), "A fixed window opens at the client's first call."),
        optional("lockout", LIMITS, Text, "How long a client that has spent this limit stays refused, such as 1h."),
        optional("dry_run", LIMITS, Flag, "Count and report this one limit, but never refuse."),
        optional("ledger", LIMITS, One(Ledger), "Keep each client's count under its name, for /v1/ledger."),
        optional("overage", LIMITS, Amount, "The hits that a quota allows beyond its size and the client's credit. 0 if absent."),
        optional("renamed_from", LIMITS, Text, "The limit's earlier name, whose ledger, sizes, grants and credit it takes over."),
        optional("pool", LIMITS, Text, "Instead of a rate: each value of the rule is a member of this pool."),
        optional("weight", LIMITS, Count(1, MAX_WEIGHT), "A member's share of its pool, beside the others. 1 if absent."),
        optional("priority", LIMITS, Choice(|| vec!["high", "normal", "low"]), "A lower priority gets only what the higher ones leave of the pool."),
        optional("pools", &[File, OverlayEntry], Named(Pool), "Rates that their members share fairly, by name."),
        required("requests_per_unit", &[Pool], Count(1, MAX_32_BITS), "The hits that all members together get in a window."),
        required("unit", &[Pool], UNITS, "The window."),
        optional("unit_multiplier", &[Pool], Count(1, MAX_32_BITS), "The window is this many units."),
        optional("burst", &[Pool], Count(1, MAX_32_BITS), "The most that the pool holds. Two seconds' worth if absent."),
        optional("sync", &[File, OverlayEntry, Limit, OverlayLimit], Text, "Each replica decides a fixed window by itself, and shares its count this often, such as 100ms. Or exact."),
        optional("keep", &[Ledger], Count(0, 60), "How many earlier periods to keep. 1 if absent."),
        optional("log_at", &[Ledger], CountList(1, 1000), "The percentages of the size at which a client's count is logged."),
        optional("reservation_timeout", &[Rule, OverlayEntry], Text, "When a reservation ends if it is not settled. 5m if absent."),

        optional("client_keys", &[File, OverlayEntry], TextList, "Entries with these keys can have a record, with a plan or a block."),
        optional("secret_keys", &[File, OverlayEntry], TextList, "The values of these keys are never stored, logged or shown."),
        optional("plans", &[File, OverlayEntry], Plans, "For each plan, the names of limits with their sizes."),
        optional("on_store_failure", &[File, OverlayEntry], POLICIES, "The answer while the store gives none."),
        optional("gate", &[File, OverlayEntry], One(Gate), "How the gate turns an HTTP request into descriptors."),
        required("descriptors", &[Gate], ListOfLists(GateEntry), "Each descriptor is a list of entries."),
        required("key", &[GateEntry], Text, "The entry's key."),
        required("from", &[GateEntry], Text, "client_ip, path, method, host, header:NAME or query:NAME."),
        optional("otherwise", &[GateEntry], One(GateEntry), "The entry to use when the source is missing."),

        optional("overlay", &[Overlay], List(OverlayEntry), "Changes to rules, applied in order."),
        required("domain", &[OverlayEntry], Text, "The domains to change, where * is any run of characters."),
        optional("path", &[OverlayEntry], Text, "The rules to change, as a pattern over key=value,key. All if absent."),
        optional("rate_limit", &[OverlayEntry], One(OverlayLimit), "Fields to set on each limit of those rules."),
    ]
};
