//! The benchmark prepares and inspects Headgate through its HTTP port, with the admin token.

use anyhow::{Context, Result, ensure};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::process::{Port, number_after};
use crate::workload::DOMAIN;

/// The token need not be secret, since the servers listen only on loopback and end with the run.
pub const ADMIN_TOKEN: &str = "the-admin-token-of-the-benchmark";
/// One call sets or lists at most this many records or rows.
pub const PAGE: u64 = 1000;

pub struct JsonApi(pub Port);

#[derive(Deserialize)]
pub struct LimitUsage {
    pub size: u64,
    #[serde(default)]
    pub used: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct LedgerPage {
    pub rows: Vec<IgnoredAny>,
    pub next_page_token: Option<String>,
    pub gaps: Vec<serde_json::Value>,
}

impl JsonApi {
    /// Scrapes a metric that has no labels.
    pub fn metric(&self, name: &str) -> Result<f64> {
        let (_, page) = self.request("GET", "/metrics", "")?;
        number_after(&format!("\n{name} "), &page)
    }

    /// A port that is not open yet counts as not ready.
    pub fn is_ready(&self) -> bool {
        matches!(self.request("GET", "/healthcheck", ""), Ok((200, _)))
    }

    /// Returns the state of the one limit that each of these values meets.
    pub fn usage(&self, key: &str, values: &[String]) -> Result<Vec<LimitUsage>> {
        #[derive(Deserialize)]
        struct Usage {
            limits: Vec<LimitUsage>,
        }
        let descriptors: Vec<_> = values
            .iter()
            .map(|value| json!({"entries": [{"key": key, "value": value}]}))
            .collect();
        let request = json!({"domain": DOMAIN, "descriptors": descriptors});
        let Usage { limits } = self.post("/v1/usage", &request)?;
        ensure!(
            limits.len() == values.len(),
            "not every value met exactly one limit"
        );
        Ok(limits)
    }

    pub fn set_plan(&self, key: &str, values: &[String], plan: &str) -> Result<()> {
        let clients: Vec<_> = values
            .iter()
            .map(|value| json!({"key": key, "value": value, "plan": plan}))
            .collect();
        let request = json!({"domain": DOMAIN, "clients": clients});
        self.post::<IgnoredAny>("/v1/clients/set", &request)?;
        Ok(())
    }

    pub fn add_credit(&self, key: &str, value: &str, limit: &str, amount: u64) -> Result<()> {
        let request = json!({"domain": DOMAIN, "entries": [{"key": key, "value": value}], "limit": limit, "amount": amount, "id": "1"});
        self.post::<IgnoredAny>("/v1/clients/credit", &request)?;
        Ok(())
    }

    /// The first page has an empty token.
    pub fn ledger_page(&self, limit: &str, page_token: &str) -> Result<LedgerPage> {
        let mut request = json!({"domain": DOMAIN, "limit": limit, "page_size": PAGE});
        if !page_token.is_empty() {
            request["page_token"] = page_token.into();
        }
        self.post("/v1/ledger", &request)
    }

    fn post<T: DeserializeOwned>(&self, path: &str, request: &impl Serialize) -> Result<T> {
        let (status, body) = self.request("POST", path, &serde_json::to_string(request)?)?;
        ensure!(status == 200, "{path} answered {status}: {body}");
        serde_json::from_str(&body).with_context(|| format!("{path} answered {body:.300}"))
    }

    /// Returns the status and the body. Under HTTP/1.0 the body is never chunked, and ends with the connection.
    fn request(&self, method: &str, path: &str, body: &str) -> Result<(u16, String)> {
        let reply = self.0.ask(&format!(
            "{method} {path} HTTP/1.0\r\nhost: localhost\r\nauthorization: Bearer {ADMIN_TOKEN}\r\n\
             content-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        ))?;
        let (head, body) = reply
            .split_once("\r\n\r\n")
            .with_context(|| format!("{path} answered {reply:?}"))?;
        let status = head.split(' ').nth(1).context("the answer has no status")?;
        Ok((status.parse()?, body.into()))
    }
}
