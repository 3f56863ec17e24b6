//! A workload says which keys and values the calls carry, and gives the rules that match them.

use std::fmt::Write;

pub const DOMAIN: &str = "bench";
/// No run reaches this many values, so every call has a new one.
pub const ENDLESS: u64 = 100_000_000;

/// This fixed window is so large that no run fills it.
pub const ROOMY: &str = "{unit: day, requests_per_unit: 4000000000}";

/// A value is made from a shape such as this one, by writing its number in place of the `#`s.
pub const NAME: &str = "v########";
pub const FIRST_NAME: &str = "v00000000";
pub const ADDRESS: &str = "2001:db8:####:####::1";
pub const USER_AGENT: &str =
    "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/1########";

#[derive(Clone)]
pub struct Workload {
    /// Every call has these descriptors. Each is a key, with the number of values that it takes.
    pub descriptors: Vec<(&'static str, u64)>,
    pub shape: &'static str,
    /// With this set, the calls reserve and settle on the first key's values in turn, and keep this many open.
    pub open_reservations: Option<usize>,
}

impl Workload {
    pub fn of(key: &'static str, values: u64) -> Self {
        Self {
            descriptors: vec![(key, values)],
            shape: NAME,
            open_reservations: None,
        }
    }

    pub fn many_keys() -> Self {
        Self::of("user", 100_000)
    }

    pub fn hot_key() -> Self {
        Self::of("user", 1)
    }

    pub fn three_descriptors() -> Self {
        Self {
            descriptors: vec![("user", 100_000), ("tenant", 100), ("site", 1)],
            shape: NAME,
            open_reservations: None,
        }
    }

    /// Returns the number of values of the descriptor that has the most.
    pub fn most_values(&self) -> u64 {
        self.descriptors
            .iter()
            .map(|&(_, values)| values)
            .max()
            .unwrap_or(0)
    }

    /// Returns a rule file that gives each key this limit. More rules can be appended to it.
    pub fn rules(&self, limit: &str) -> String {
        rule_file(self.descriptors.iter().map(|(key, _)| rule(key, "", limit)))
    }

    /// Returns the same limits as `rules(ROOMY)`, in Limitador's format.
    pub fn limitador_rules(&self) -> String {
        self.descriptors
            .iter()
            .enumerate()
            .fold(String::new(), |mut file, (index, (key, _))| {
                let limit = format!(
                    "namespace: {DOMAIN}, max_value: 4000000000, seconds: 86400, conditions: []"
                );
                _ = writeln!(
                    file,
                    "- {{{limit}, variables: [\"descriptors[{index}].{key}\"]}}"
                );
                file
            })
    }
}

/// Returns the value that the shape `NAME` gives for this number.
pub fn name(number: u64) -> String {
    format!("v{number:08}")
}

pub fn rule_file(rules: impl Iterator<Item = String>) -> String {
    format!(
        "domain: {DOMAIN}\ndescriptors:\n{}",
        rules.collect::<String>()
    )
}

/// Returns one line of a rule file. `selector` is either empty or a field with a comma, such as `value: a,`.
pub fn rule(key: &str, selector: &str, limit: &str) -> String {
    format!("  - {{key: {key}, {selector} rate_limit: {limit}}}\n")
}

/// Returns a rule for each of the first `count` names.
pub fn exact_rules(key: &str, count: u64) -> impl Iterator<Item = String> {
    (0..count).map(move |number| rule(key, &format!("value: {},", name(number)), ROOMY))
}

/// Returns a rule for each of the first `count` addresses, with 32 prefix lengths among them.
pub fn cidr_rules(key: &str, count: u64) -> impl Iterator<Item = String> {
    (0..count).map(move |number| {
        let (high, low, length) = (number / 10_000, number % 10_000, 64 + number % 32);
        rule(
            key,
            &format!("cidr: \"2001:db8:{high}:{low}::/{length}\","),
            ROOMY,
        )
    })
}
