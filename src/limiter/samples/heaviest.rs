//! The clients that ask most of each rule, whether or not they are refused.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::time::Instant;

use super::{HALF_LIFE, Sample};
use crate::ranking::Ranking;

/// Beyond this many rules, the quietest is forgotten.
const MAX_RULES: usize = 256;
const MAX_CLIENTS_A_RULE: usize = 128;
pub const MAX_CLIENT_BYTES: usize = 512;

/// A rule's domain and path.
type RuleName = (String, String);

pub struct Heaviest {
    rules: BTreeMap<RuleName, RuleHits>,
    halved: Instant,
}

struct RuleHits {
    hits: u64,
    /// Ranks the samples' ids.
    clients: Ranking<u64, Arc<Sample>>,
}

/// One rule's recent hits, and the clients that asked for most of them.
pub struct HeavyClients {
    pub rule: String,
    pub hits: u64,
    pub clients: Vec<(Arc<Sample>, u64)>,
}

impl Heaviest {
    pub fn new(now: Instant) -> Self {
        Self {
            rules: BTreeMap::new(),
            halved: now,
        }
    }

    pub fn add(&mut self, rule: RuleName, sample: Arc<Sample>, hits: u64, now: Instant) {
        self.age(now);
        if self.rules.len() == MAX_RULES
            && !self.rules.contains_key(&rule)
            && let Some((quietest, _)) = self.rules.iter().min_by_key(|(_, rule)| rule.hits)
        {
            self.rules.remove(&quietest.clone());
        }
        let rule = self.rules.entry(rule).or_insert_with(|| RuleHits {
            hits: 0,
            clients: Ranking::new(MAX_CLIENTS_A_RULE),
        });
        rule.hits = rule.hits.saturating_add(hits);
        rule.clients.add(sample.id, hits, sample);
    }

    pub fn of_domain(&mut self, domain: &str, count: usize, now: Instant) -> Vec<HeavyClients> {
        self.age(now);
        let mut rules = Vec::new();
        for ((_, path), rule) in self.rules.iter().filter(|((of, _), _)| of == domain) {
            let top = rule.clients.top(count).into_iter();
            rules.push(HeavyClients {
                rule: path.clone(),
                hits: rule.hits,
                clients: top
                    .map(|(_, count)| (count.note.clone(), count.seen))
                    .collect(),
            });
        }
        rules.sort_by_key(|rule| Reverse(rule.hits));
        rules
    }

    pub fn clear(&mut self) {
        self.rules.clear();
    }

    fn age(&mut self, now: Instant) {
        while now.duration_since(self.halved) >= HALF_LIFE {
            self.halved += HALF_LIFE;
            self.rules.retain(|_, rule| {
                rule.hits /= 2;
                rule.clients.halve();
                rule.hits > 0
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::Samples;
    use super::*;
    use crate::rules::Masked;

    fn note(samples: &Samples, rule: &str, value: &str, earlier_calls: u64, now: Instant) {
        let masked = || Masked::already([(&b"user"[..], value.as_bytes())].into_iter());
        samples.note_call(b"d", masked, || rule.into(), 1, earlier_calls, now);
    }

    #[test]
    fn heavy_clients_stand_out_of_a_flood_and_a_quiet_rule_is_not_crowded_out() {
        fastrand::seed(1);
        let (samples, start) = (Samples::default(), Instant::now());
        for call in 0..1_000_000_u64 {
            let now = start + Duration::from_micros(call * 20);
            let value = match call % 10 {
                0..3 => "heaviest".to_owned(),
                3 => "second".to_owned(),
                _ => call.to_string(),
            };
            note(&samples, "busy", &value, call % 250_000, now);
            if call % 10_000 == 0 {
                note(&samples, "quiet", "only", call % 250_000 / 10_000, now);
            }
        }
        let rules = samples.heaviest("d", 2, start + Duration::from_secs(20));
        let named = |rule: &HeavyClients, place: usize| {
            (
                rule.clients[place].0.entries[0].1.clone(),
                rule.clients[place].1,
            )
        };
        let ((first, hits), (second, _)) = (named(&rules[0], 0), named(&rules[0], 1));
        assert_eq!(
            (&first[..], &second[..]),
            (&b"heaviest"[..], &b"second"[..])
        );
        assert!((225_000..375_000).contains(&hits), "{hits}");
        assert!((60..140).contains(&named(&rules[1], 0).1));
    }

    #[test]
    fn the_number_of_rules_is_bounded_and_old_hits_fade() {
        let (samples, start) = (Samples::default(), Instant::now());
        for rule in 0..1000 {
            note(
                &samples,
                &rule.to_string(),
                "a",
                0,
                start + Duration::from_millis(rule * 100),
            );
        }
        assert_eq!(samples.heaviest("d", 1, start).len(), MAX_RULES);
        assert!(samples.heaviest("d", 1, start + 2 * HALF_LIFE).is_empty());
    }
}
