//! The reference's statistics for each rule, in a table of bounded size.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use ahash::AHashMap;
use parking_lot::RwLock;
use regex::{Captures, Regex};

const OVERFLOW: &str = "__overflow__";
/// Envoy Gateway names a level by its route twice, and the name of a route can have several hundred bytes.
const MAX_PART: usize = 2048;
/// A domain may hold this many series for each one that is still free. So it stops at four fifths
/// of the room that it found, and the rest is there for the domains that come later.
const HELD_PER_FREE: usize = 4;

/// One of the counters that the reference keeps for each rule or unknown domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stat {
    TotalHits,
    WithinLimit,
    NearLimit,
    OverLimit,
    ShadowMode,
    TotalNegativeHits,
    DomainNotFound,
}

/// Says who chose a series' name. Callers can invent any number of names, so theirs may fill only
/// four fifths of what the rules leave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Naming {
    ByRule,
    ByCaller,
}

/// The counters that share one name, one for each [`Stat`].
#[derive(Debug, Default)]
pub struct Series {
    values: [AtomicU64; Stat::ALL.len()],
    /// The sum of the values at the last pruning.
    pruned_at: AtomicU64,
}

/// The domain, then a part for each level of the rule.
pub type Name = Arc<[String]>;

/// The series by name. The names that find no room share one overflow series.
pub struct SeriesTable {
    contents: RwLock<Contents>,
    overflow: Arc<Series>,
    capacity: usize,
    replaces_dots: bool,
}

#[derive(Default)]
struct Contents {
    by_name: AHashMap<Name, (Arc<Series>, Naming)>,
    shares: Shares,
}

/// How many series there are, in all and for each domain. The arrays are indexed by [`Naming`].
#[derive(Default)]
struct Shares {
    total: [usize; 2],
    by_domain: AHashMap<String, [usize; 2]>,
}

impl Shares {
    fn of(by_name: &AHashMap<Name, (Arc<Series>, Naming)>) -> Self {
        let mut shares = Self::default();
        for (name, (_, naming)) in by_name {
            shares.add(&name[0], *naming);
        }
        shares
    }

    fn add(&mut self, domain: &str, naming: Naming) {
        self.total[naming as usize] += 1;
        self.by_domain.entry(domain.to_owned()).or_default()[naming as usize] += 1;
    }

    fn has_room(&self, domain: &str, naming: Naming, capacity: usize) -> bool {
        let mut room = capacity.saturating_sub(self.total[Naming::ByRule as usize]);
        if naming == Naming::ByCaller {
            room -= room / 5;
        }
        let free = room.saturating_sub(self.total[Naming::ByCaller as usize]);
        let held = self
            .by_domain
            .get(domain)
            .map_or(0, |held| held[naming as usize]);
        held < free.saturating_mul(HELD_PER_FREE)
    }
}

impl Stat {
    pub const ALL: [Self; 7] = [
        Self::TotalHits,
        Self::WithinLimit,
        Self::NearLimit,
        Self::OverLimit,
        Self::ShadowMode,
        Self::TotalNegativeHits,
        Self::DomainNotFound,
    ];

    pub fn name(self) -> &'static str {
        [
            "total_hits",
            "within_limit",
            "near_limit",
            "over_limit",
            "shadow_mode",
            "total_negative_hits",
            "domain_not_found",
        ][self as usize]
    }

    pub fn help(self) -> &'static str {
        match self {
            Self::TotalHits => "Hits that a rule was asked about.",
            Self::WithinLimit => "Hits that fitted.",
            Self::NearLimit => "Hits that fitted, above NEAR_LIMIT_RATIO of the limit.",
            Self::OverLimit => "Hits that did not fit.",
            Self::ShadowMode => {
                "Hits that did not fit, and were let through by the rule's shadow mode."
            }
            Self::TotalNegativeHits => "Hits that were refunded.",
            Self::DomainNotFound => "Descriptors sent to a domain that has no rules.",
        }
    }
}

impl Series {
    pub fn add(&self, stat: Stat, amount: u64) {
        if amount > 0 {
            self.values[stat as usize].fetch_add(amount, Relaxed);
        }
    }

    fn sum(&self) -> u64 {
        self.values
            .iter()
            .fold(0, |sum, value| sum.wrapping_add(value.load(Relaxed)))
    }
}

impl SeriesTable {
    pub fn new(capacity: usize) -> Self {
        Self {
            contents: RwLock::default(),
            overflow: Arc::default(),
            capacity,
            replaces_dots: false,
        }
    }

    /// With this on, the dots in keys and values become `_`, so that statsd does not take them for levels.
    pub fn replacing_dots(self, replaces_dots: bool) -> Self {
        Self {
            replaces_dots,
            ..self
        }
    }

    pub fn get(
        &self,
        domain: &[u8],
        parts: impl IntoIterator<Item = Vec<u8>>,
        naming: Naming,
    ) -> Arc<Series> {
        let mut name = vec![label(domain)];
        for part in parts {
            let part = label(&part);
            name.push(if self.replaces_dots {
                part.replace('.', "_")
            } else {
                part
            });
        }
        if let Some(series) = self.find(&self.contents.read(), &name, naming) {
            return series;
        }
        let mut contents = self.contents.write();
        // Another thread may have added the name, or taken the room, between the two locks.
        if let Some(series) = self.find(&contents, &name, naming) {
            return series;
        }
        let series = Arc::<Series>::default();
        contents.shares.add(&name[0], naming);
        contents
            .by_name
            .insert(name.into(), (series.clone(), naming));
        series
    }

    /// Returns the series that counts for `name`, or `None` if one should be added.
    fn find(&self, contents: &Contents, name: &[String], naming: Naming) -> Option<Arc<Series>> {
        if let Some((series, _)) = contents.by_name.get(name) {
            Some(series.clone())
        } else if contents.shares.has_room(&name[0], naming, self.capacity) {
            None
        } else {
            Some(self.overflow.clone())
        }
    }

    /// Frees every series whose name a caller chose.
    pub fn remove_named_by_callers(&self) {
        let Contents { by_name, shares } = &mut *self.contents.write();
        by_name.retain(|_, (_, naming)| *naming == Naming::ByRule);
        *shares = Shares::of(by_name);
    }

    /// Frees the series that no active rule holds and that have not changed since the last call.
    pub fn prune(&self) {
        let Contents { by_name, shares } = &mut *self.contents.write();
        by_name.retain(|_, (series, _)| {
            let previous_sum = series.pruned_at.swap(series.sum(), Relaxed);
            let has_changed = previous_sum != series.sum();
            let is_held = Arc::strong_count(series) > 1;
            has_changed || is_held
        });
        *shares = Shares::of(by_name);
    }

    pub fn values(&self) -> Vec<(Name, Stat, u64)> {
        let mut all: Vec<_> = self
            .contents
            .read()
            .by_name
            .iter()
            .map(|(name, (series, _))| (name.clone(), series.clone()))
            .collect();
        if self.overflow.sum() > 0 {
            all.push(([OVERFLOW.to_owned()].into(), self.overflow.clone()));
            all.push((
                [OVERFLOW; 2].map(str::to_owned).into(),
                self.overflow.clone(),
            ));
        }
        let mut values = Vec::new();
        for (name, series) in all {
            // A series named by a domain alone has only `DomainNotFound`, and a rule's has the rest.
            let is_domain = name.len() == 1;
            for stat in Stat::ALL {
                if (stat == Stat::DomainNotFound) == is_domain {
                    let value = series.values[stat as usize].load(Relaxed);
                    values.push((name.clone(), stat, value));
                }
            }
        }
        values
    }
}

/// As in the reference, `:`, `|` and the dots of an IPv4 address become `_`. So do control characters.
fn label(text: &[u8]) -> String {
    static ADDRESS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[0-9]{1,3}(\.[0-9]{1,3}){3}").expect("valid"));
    let text = String::from_utf8_lossy(&text[..text.len().min(MAX_PART)]);
    let text = ADDRESS.replace_all(&text, |address: &Captures| address[0].replace('.', "_"));
    text.replace(
        |character: char| matches!(character, ':' | '|') || character.is_control(),
        "_",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hits(table: &SeriesTable) -> Vec<(String, u64)> {
        let values = table
            .values()
            .into_iter()
            .filter(|(_, stat, _)| *stat == Stat::TotalHits);
        let mut hits: Vec<_> = values
            .map(|(name, _, value)| (name.join(" "), value))
            .collect();
        hits.sort();
        hits
    }

    #[test]
    fn a_million_names_from_callers_leave_room_for_rules() {
        let table = SeriesTable::new(5);
        for number in 0..1_000_000_u32 {
            table
                .get(b"d", [number.to_string().into()], Naming::ByCaller)
                .add(Stat::TotalHits, 1);
        }
        table
            .get(b"d", [b"rule".into()], Naming::ByRule)
            .add(Stat::TotalHits, 7);
        let expected = [
            ("__overflow__ __overflow__", 999_996),
            ("d 0", 1),
            ("d 1", 1),
            ("d 2", 1),
            ("d 3", 1),
            ("d rule", 7),
        ];
        assert_eq!(
            hits(&table),
            expected.map(|(name, value)| (name.to_owned(), value))
        );
    }

    /// Asks for `count` series in `domain`, and returns how many of them got a name of their own.
    fn fill(table: &SeriesTable, domain: &str, count: u32, naming: Naming) -> usize {
        (0..count)
            .map(|number| format!("{}-{number}", naming as usize))
            .map(|name| table.get(domain.as_bytes(), [name.into()], naming))
            .filter(|series| !Arc::ptr_eq(series, &table.overflow))
            .count()
    }

    #[test]
    fn a_huge_domain_leaves_room_for_the_others() {
        let table = SeriesTable::new(5000);
        assert_eq!(fill(&table, "huge", 20_000, Naming::ByRule), 4000);
        assert_eq!(fill(&table, "huge", 20_000, Naming::ByCaller), 640);
        assert_eq!(fill(&table, "small", 100, Naming::ByCaller), 100);
        assert_eq!(fill(&table, "small", 100, Naming::ByRule), 100);
    }

    #[test]
    fn many_domains_stay_within_the_capacity_and_pruning_gives_their_room_back() {
        let table = SeriesTable::new(100);
        let named: usize = (0..200)
            .map(|domain| fill(&table, &domain.to_string(), 3, Naming::ByRule))
            .sum();
        assert_eq!(named, 100);
        table.prune();
        assert_eq!(fill(&table, "0", 200, Naming::ByRule), 80);
    }

    #[test]
    fn pruning_frees_only_what_is_idle_and_unheld() {
        let table = SeriesTable::new(5);
        let series = |name: &str| table.get(b"d", [name.into()], Naming::ByRule);
        let _held = series("held");
        series("idle").add(Stat::TotalHits, 1);
        table.prune();
        series("busy").add(Stat::TotalHits, 1);
        table.prune();
        assert_eq!(
            hits(&table),
            [("d busy".to_owned(), 1), ("d held".to_owned(), 0)]
        );
    }

    #[test]
    fn labels_keep_a_name_whole() {
        assert_eq!(label(b"host_api.example.test"), "host_api.example.test");
        assert_eq!(label(b"net_192.0.2.0/24"), "net_192_0_2_0/24");
        assert_eq!(label(b"a:b|c\nd\xff"), "a_b_c_d\u{fffd}");
    }
}
