//! What records, ledgers, reservations, lockouts and the history store. Users have these forms, so a change
//! needs a new version and a migration.

use super::*;
use crate::store::tests::servers::VALKEY;

const RULES: &str = "
client_keys: [tenant]
plans: {pro: {calls: 9}}
descriptors:
  - key: tenant
    rate_limits:
      - {name: calls, requests_per_unit: 5, unit: month, calendar: UTC, ledger: {keep: 1}, lockout: 1h}
      - {name: streams, algorithm: in_flight, max: 2}
      - {name: next, requests_per_unit: 4, unit: day, align: first_call, dry_run: true}
";

/// Prints a key's type and its content, with the bytes that are not plain text in hexadecimal.
const DUMP: &str = r"
local kind = redis.call('TYPE', KEYS[1]).ok
local read = {string = {'MGET', KEYS[1]}, hash = {'HGETALL', KEYS[1]}, list = {'LRANGE', KEYS[1], 0, -1},
  zset = {'ZRANGE', KEYS[1], 0, -1, 'WITHSCORES'}}
local parts = redis.call(unpack(read[kind]))
    if kind == 'hash' then
        -- A partition has a field of 8 random bytes for each writer.
        local fields = {}
        for index = 1, #parts, 2 do
            if #parts[index] ~= 8 then fields[#fields + 1] = parts[index] .. '=' .. parts[index + 1] end
        end
        parts = fields
    end
for index, part in ipairs(parts) do
  parts[index] = part:gsub('[^!-~]', function(byte) return string.format('%%%02x', byte:byte()) end)
end
return kind .. ' ' .. table.concat(parts, ' ')";

#[tokio::test]
async fn the_stored_forms_are_pinned() {
    let quotas = Quotas::new(Some(VALKEY), RULES).await;
    let server = quotas.server.as_ref().unwrap();
    quotas.set("tenant=acme", plan("pro")).await;
    assert!(quotas.allows("tenant=acme,headgate_reserve=1", 2).await);
    assert!(quotas.allows("tenant=acme", 7).await);
    quotas.spend("tenant=acme,headgate_settle=1", 2).await;
    assert!(!quotas.allows("tenant=acme", 1).await);
    assert!(!quotas.allows("tenant=acme,headgate_reserve=2", 1).await);
    let history = quotas.limiter().observers.history.as_ref().unwrap();
    history.flush(&quotas.limiter().store).await.unwrap();

    quotas.limiter().ledgers.write().await.unwrap();
    let mut keys = server.keys();
    keys.sort();
    let mut found = String::new();
    for key in keys {
        // The tokens and revisions that tell one write from another are random.
        let has_random_part = [
            "r1:state",
            "r1:log",
            "h1:values",
            "h1:ranks",
            "t1:events",
            "t1:fleet",
            "t1:signals",
        ]
        .iter()
        .any(|name| key.ends_with(name));
        let content = server.cli(&["EVAL", DUMP, "1", &key]);
        let content = if has_random_part {
            content.split(' ').next().unwrap()
        } else {
            &content
        };
        // An ended reservation has the random number of its settle.
        let content = content.split("%8d%05I").next().unwrap();
        found += &format!("{key} {content}\n");
    }

    assert_eq!(found, include_str!("format.txt"));
}

#[test]
fn the_stored_form_of_a_clients_refusals_is_pinned() {
    let stored = r#"{"domain":"d","client":"a=b","groups":[{"descriptor":"a=b,c=d","cause":"failure_policy","limit":"calls","first_ms":1,"last_ms":2,"count":3}],"incomplete_until_ms":4}"#;
    let log: ClientLog = serde_json::from_str(stored).unwrap();
    assert_eq!(log.groups[0].cause, RefusalCause::FailurePolicy);
    assert_eq!(serde_json::to_string(&log).unwrap(), stored);
}

#[test]
fn the_stored_form_of_an_event_is_pinned() {
    let stored = r#"{"key":"k","time":1,"kind":"credit.change","client":"a=b","client_ids":["i"],"caller":"c","details":{"limit":"calls"}}"#;
    let event: crate::events::Event = serde_json::from_str(stored).unwrap();
    assert_eq!(serde_json::to_string(&event).unwrap(), stored);
}
