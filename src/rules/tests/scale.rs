//! Costs are compared as the best of many rounds, which other load on the machine can hardly raise.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use super::*;

fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

fn address(index: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(index << 8)
}

#[test]
fn matching_among_100_000_rules_costs_under_twice_what_100_do() {
    for (field, suffix) in [("value", ""), ("cidr", "/24")] {
        let sets = [100, 100_000].map(|count| {
            let rules: Vec<_> =
                (0..count).map(|index| format!("key: a, {field}: {}{suffix}", address(index))).collect();
            let values: Vec<_> = (0..100).map(|index| address(index * (count / 100)).to_string()).collect();
            (load(&file(&rules)).rules, values)
        });
        let mut best = [Duration::MAX; 2];
        for _ in 0..200 {
            for ((rules, values), best) in sets.iter().zip(&mut best) {
                let domain = rules.domain(b"d").unwrap();
                let found = |value: &String| rules.find(domain, [(&b"a"[..], value.as_bytes())].into_iter()).is_some();
                *best = timed(|| assert!(values.iter().all(found))).min(*best);
            }
        }
        assert!(best[1] < 2 * best[0], "{field}: {best:?}");
    }
}

#[test]
fn loading_and_lints_grow_linearly() {
    let [few, many] = [500, 16_000].map(|count| {
        let limit = |index| format!("{{name: n{index}, unit: day, requests_per_unit: 1, replaces: [{{name: all}}]}}");
        let rules: Vec<_> = (0..count).map(|n| format!("key: a, value: {n}-*, rate_limit: {}", limit(n))).collect();
        let text = file(&rules);
        (0..3).map(|_| timed(|| assert_eq!(load(&text).rules.rules().len(), count))).min().unwrap() / count as u32
    });
    assert!(many < 8 * few, "a rule takes {few:?} among few, and {many:?} among 32 times as many");
}
