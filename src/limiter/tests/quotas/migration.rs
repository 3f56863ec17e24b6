//! What 445ce2a stored opens whole. `445ce2a.txt` has a key of its store on each line, and then the listings that it gave.

use super::*;
use crate::store::tests::servers::VALKEY;

const RULES: &str = "
client_keys: [tenant]
secret_keys: [api_key]
plans: {pro: {calls: 500}}
descriptors:
  - {key: tenant, rate_limit: &quota {name: calls, requests_per_unit: 100, unit: second, unit_multiplier: 4, ledger: {keep: 3}}}
  - {key: api_key, rate_limit: *quota}
";
/// Runs a command whose words are in hexadecimal.
const LOAD: &str = "for index, word in ipairs(ARGV) do ARGV[index] = word:gsub('..', function(byte) return string.char(tonumber(byte, 16)) end) end
    return redis.call(unpack(ARGV))";

#[tokio::test]
async fn the_rows_and_the_records_of_445ce2a_are_carried_over_once() {
    let recorded: Vec<Vec<_>> = include_str!("445ce2a.txt")
        .lines()
        .map(|line| line.split(' ').collect())
        .collect();
    let of_kind = |kind: &'static str| {
        recorded
            .iter()
            .filter(move |words| words[0] == kind)
            .map(|words| &words[1..])
    };
    let quotas = Quotas::new(Some(VALKEY), "descriptors: []").await;
    for command in of_kind("stored") {
        quotas
            .server
            .as_ref()
            .unwrap()
            .cli(&[&["EVAL", LOAD, "0"], command].concat());
    }
    quotas.go_to(of_kind("time").next().unwrap()[0]);
    quotas.install(RULES).await;
    assert_eq!(quotas.sizes("tenant=t0").await, [(507, "grant")]);

    let later = Limiter::new(
        quotas.limiter().store.clone(),
        Settings::default(),
        Arc::default(),
    );
    later.install(quotas.limiter().active().unwrap().rules.clone());
    for limiter in [quotas.limiter(), &later] {
        let mut listed = Vec::new();
        for periods_ago in 0..=3 {
            for line in limiter
                .admin("test")
                .ledger(&ledger::query(periods_ago))
                .await
                .unwrap()
                .lines
            {
                let value = line.name.entries().next().unwrap().1.escape_ascii();
                listed.push(format!(
                    "{periods_ago} {value} {} {} {} {}",
                    line.used,
                    line.size,
                    show_time(line.start),
                    show_time(line.end)
                ));
            }
        }
        let mut expected: Vec<_> = of_kind("row").map(|words| words.join(" ")).collect();
        listed.sort();
        expected.sort();
        assert!(expected.len() > 20);
        assert_eq!(listed, expected);
    }
}
