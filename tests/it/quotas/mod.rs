//! Clients' records and the ledger, through the API and the commands.

mod api;
mod backups;
mod bills;
mod commands;
mod data_file;
mod edits;
mod faults;
mod outages;
mod webhooks;

use serde_json::{Value, json};

use crate::support::eventually;
use crate::support::headgate::{Builder, Headgate};

const RULES: &str = "
domain: shop
client_keys: [tenant, api_key]
secret_keys: [api_key]
plans:
  pro: {calls: 100}
  enterprise: {calls: unlimited}
descriptors:
  - {key: tenant, rate_limit: {name: calls, requests_per_unit: 3, unit: year, ledger: {keep: 1, log_at: [100]}}}
  - {key: api_key, detailed_metric: true, rate_limit: {name: keys, requests_per_unit: 2, unit: year, ledger: {}}}
";

fn server() -> Builder {
    Headgate::with_rules(RULES).with_admin_token()
}

pub async fn ready(server: &Headgate) {
    let request = json!({"domain": "shop"});
    eventually("the records", async || {
        server
            .admin("/v1/clients/list", request.clone())
            .await
            .status
            == 200
    })
    .await;
}

fn tenant(value: &str, mut fields: Value) -> Value {
    (fields["key"], fields["value"]) = ("tenant".into(), value.into());
    fields
}

pub async fn set(server: &Headgate, client: Value) {
    let reply = server
        .admin(
            "/v1/clients/set",
            json!({"domain": "shop", "clients": [client]}),
        )
        .await;
    assert_eq!(reply.status, 200, "{reply:?}");
}

/// The record, or null.
async fn get(server: &Headgate, value: &str) -> Value {
    let reply = server
        .admin("/v1/clients/get", tenant(value, json!({"domain": "shop"})))
        .await;
    reply.json()["client"].take()
}

async fn has_size(server: &Headgate, value: &str, size: u64) {
    let has_it = async || server.usage("shop", &format!("tenant={value}")).await[0]["size"] == size;
    eventually(&format!("the size {size} for {value}"), has_it).await;
}

/// What the ledger `calls` has for a tenant in the current period.
async fn billed(server: &Headgate, value: &str) -> u64 {
    let query = json!({"domain": "shop", "limit": "calls", "entries": [tenant(value, json!({}))]});
    let ask = async || {
        Some(server.admin("/v1/ledger", query.clone()).await).filter(|reply| reply.status == 200)
    };
    server.process.wait_for("the ledger", ask).await.json()["rows"][0]["used"]
        .as_u64()
        .unwrap_or(0)
}

/// The whole listing of the ledger `calls`, once the store answers.
async fn ledger(server: &Headgate) -> Value {
    let query = json!({"domain": "shop", "limit": "calls", "page_size": 10000});
    let ask = async || {
        Some(server.admin("/v1/ledger", query.clone()).await).filter(|reply| reply.status == 200)
    };
    server.process.wait_for("the ledger", ask).await.json()
}

/// The causes of a listing's gaps, apart from the ledger's having begun in this period.
fn losses(ledger: &Value) -> Vec<&str> {
    let causes = ledger["gaps"]
        .as_array()
        .unwrap()
        .iter()
        .map(|gap| gap["cause"].as_str().unwrap());
    causes.filter(|cause| *cause != "began").collect()
}

fn top_up(value: &str, amount: i64, id: &str) -> Value {
    json!({"domain": "shop", "entries": [tenant(value, json!({}))], "limit": "calls", "amount": amount, "id": id})
}
