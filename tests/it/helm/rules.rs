//! What the chart reads in rules: text that Helm would change, state that needs keeping, and who owns a domain.

use serde_json::{Value, json};

use super::{Manifests, assert_refused, items, named, text};

/// Values in YAML with one rule file, as a mapping of these fields.
fn file(fields: &str) -> String {
    format!("valkey: {{enabled: true}}\nrules: {{shop.yaml: {{domain: shop, {fields}}}}}")
}

#[test]
fn a_value_that_helm_would_change_is_refused_until_it_has_quotes() {
    let changed = [
        "NO",
        "on",
        "0123",
        "0x1F",
        "1.10",
        "1_000",
        "1e3",
        "1234567890123456789",
    ];
    for typed in changed {
        assert_refused(
            &file(&format!("descriptors: [{{key: k, value: {typed}}}]")),
            &["rules.shop.yaml.descriptors[0].value", "put it in quotes"],
        );
    }

    let rules = changed.map(|typed| format!("{{key: k, value: \"{typed}\"}}"));
    let manifests = Manifests::render(&file(&format!(
        "descriptors: [{}, {{key: k, value: 2030-01-01}}, {{key: k, value: null}}]",
        rules.join(", ")
    )));
    let rendered = text(&manifests.get("ConfigMap", "headgate-rules")["data"]["shop.yaml"]);
    for typed in changed.into_iter().chain(["2030-01-01"]) {
        assert!(
            rendered.contains(&format!("value: \"{typed}\"\n")),
            "{rendered}"
        );
    }
}

#[test]
fn so_is_any_other_text() {
    let limit = |fields| {
        file(&format!(
            "descriptors: [{{key: k, rate_limits: [{{{fields}}}]}}]"
        ))
    };
    let caller = |fields| format!("callers: [{{may: [check], {fields}}}]");
    for (values, path) in [
        ("rules: {a: {domain: 0123}}".into(), "rules.a.domain"),
        (file("descriptors: [{key: y}]"), "descriptors[0].key"),
        (
            file("descriptors: [{key: k, descriptors: [{key: k, regex: 007}]}]"),
            "descriptors[0].descriptors[0].regex",
        ),
        (limit("name: off"), "rate_limits[0].name"),
        (limit("replaces: [{name: 1.10}]"), "replaces[0].name"),
        (file("client_keys: [tenant, n]"), "client_keys[1]"),
        (file("secret_keys: [n]"), "secret_keys[0]"),
        (
            file("gate: {descriptors: [[{key: on, from: path}]]}"),
            "gate.descriptors[0][0].key",
        ),
        ("overlay: [{domain: NO}]".into(), "overlay[0].domain"),
        (
            "overlay: [{domain: a, path: 010}]".into(),
            "overlay[0].path",
        ),
        (caller("name: 007, domains: [a]"), "callers[0].name"),
        (caller("name: a, domains: [NO]"), "callers[0].domains[0]"),
        (
            "teamRulesConfigMaps: [{name: a, domains: [NO]}]".into(),
            "teamRulesConfigMaps[0].domains[0]",
        ),
        (
            "env: {CACHE_KEY_PREFIX: 010}".into(),
            "env.CACHE_KEY_PREFIX",
        ),
    ] {
        assert_refused(&values, &[path, "put it in quotes"]);
    }
}

#[test]
fn a_name_that_helm_may_have_changed_needs_the_file_as_text() {
    for plans in ["{NO: {calls: 1}}", "{0123: {calls: 1}}", "{pro: {1.10: 1}}"] {
        assert_refused(
            &file(&format!("plans: {plans}")),
            &["shop.yaml.plans", "as text"],
        );
        assert_refused(
            &format!("overlay: [{{domain: a, plans: {plans}}}]"),
            &["overlay[0].plans", "as text"],
        );
    }

    let rules = "domain: shop\nplans: {NO: {0123: 1}}\n";
    let overlay = "overlay: [{domain: shop, plans: {1.10: {on: 1}}}]\n";
    let manifests = Manifests::render(&json!({"rules": {"shop.yaml": rules}, "overlay": overlay}));
    let data = |name| &manifests.get("ConfigMap", name)["data"];
    assert_eq!(data("headgate-rules")["shop.yaml"], rules);
    assert_eq!(data("headgate-overlay")["overlay.yaml"], overlay);
}

#[test]
fn a_users_own_names_are_not_taken_for_fields() {
    let rules = json!({
        "domain": "shop",
        "plans": {"ledger": {"name": 5, "client_keys": 1}},
        "descriptors": [{"key": "ledger", "metadata": {"value": 5, "ledger": {"key": true}}}],
    });
    let commented = "domain: a\nclient_keys: []\n# ledger: {}\n";
    Manifests::render(&json!({"rules": {"a": rules, "b": rules.to_string(), "c": commented}}));
}

#[test]
fn records_and_ledgers_need_a_store_that_keeps_them() {
    let ledger = json!({"ledger": {}});
    let nested = json!([{"key": "a", "descriptors": [{"key": "b", "rate_limits": [{}, ledger]}]}]);
    let rules = |file: Value| json!({"rules": {"a": file}});
    for (values, field) in [
        (
            rules(json!({"domain": "a", "client_keys": ["k"]})),
            "client_keys",
        ),
        (
            rules(json!({"domain": "a", "descriptors": nested})),
            "ledger",
        ),
        (
            rules(json!("domain: a\n---\ndomain: b\n\"client_keys\":\n- k\n")),
            "client_keys",
        ),
        (
            rules(json!(
                "domain: a\ndescriptors: [{key: k, value: .inf, rate_limit: {ledger: {}}}]"
            )),
            "ledger",
        ),
        (
            json!({"overlay": [{"domain": "a", "rate_limit": ledger}]}),
            "ledger",
        ),
        (
            json!({"overlay": "overlay: [{domain: a, client_keys: [k]}]"}),
            "client_keys",
        ),
    ] {
        let with = |name: &str, store: Value| {
            let mut values = values.clone();
            values[name] = store;
            values
        };
        assert_refused(&values, &[field, "set valkey.enabled"]);
        assert_refused(
            &with(
                "valkey",
                json!({"enabled": true, "persistence": {"enabled": false}}),
            ),
            &[field, "set valkey.persistence.enabled"],
        );
        Manifests::render(&with("valkey", json!({"enabled": true})));
        Manifests::render(&with("store", json!({"url": "valkey://mine"})));
    }
}

#[test]
fn each_folder_owns_its_domains() {
    let manifests = Manifests::render(&json!({
        "rules": {
            "a.yaml": {"domain": "api"},
            "b.yaml": "---\ndomain: api\n---\n{\"domain\": \"web\"}\n---\ndomain: 0123 # as typed\n",
        },
        "teamRulesConfigMaps": [
            {"name": "shop-rules", "domains": ["shop", "shop.*"]},
            {"name": "search-rules", "domains": ["search-*", "search-eu", "shops"]},
        ],
    }));
    let container = &manifests.pod()["spec"]["containers"][0];
    let variable = |name| text(&named(&container["env"], name)["value"]);
    assert_eq!(variable("HEADGATE_ISOLATE_DOMAINS"), "true");
    assert_eq!(
        variable("HEADGATE_DOMAIN_OWNERS"),
        "api=headgate-rules,web=headgate-rules,0123=headgate-rules,shop=shop-rules,shop.*=shop-rules,\
         search-*=search-rules,search-eu=search-rules,shops=search-rules"
    );
    for folder in ["headgate-rules", "shop-rules", "search-rules"] {
        let path = format!("{}/{folder}", variable("HEADGATE_RULES"));
        let mounts = items(&container["volumeMounts"]);
        let place = mounts
            .iter()
            .find(|place| place["mountPath"] == path)
            .unwrap();
        let volume = named(&manifests.pod()["spec"]["volumes"], text(&place["name"]));
        assert_eq!(volume["configMap"]["name"], folder);
    }
}

#[test]
fn a_domain_has_one_owner() {
    let teams = |one: &str, other: &str| json!({"teamRulesConfigMaps": [{"name": "a", "domains": [one]}, {"name": "b", "domains": [other]}]});
    for (one, other) in [
        ("shop", "shop"),
        ("shop-*", "shop-eu"),
        ("shop", "*"),
        ("shop-*", "*-eu"),
    ] {
        assert_refused(&teams(one, other), &[one, other, "only one owner"]);
    }
    Manifests::render(&teams("*-eu", "*-us"));
    assert_refused(&teams("shop", "x=a,y"), &["x=a,y", "a comma"]);

    let mut values = teams("shop", "search");
    values["rules"] = json!({"a.yaml": {"domain": "shop"}});
    assert_refused(&values, &["headgate-rules", "only one owner"]);

    assert_refused(
        &json!({"teamRulesConfigMaps": ["shop-rules"]}),
        &["{name: shop-rules, domains: [shop]}"],
    );
}
