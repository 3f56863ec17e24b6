//! Tells replicas which of many topics have news, so that they need not ask about each.

use ahash::AHashMap;
use bytes::Bytes;

use super::{Failure, Store};

/// Each topic has a random token here, which changes with its news. So does [`ANY`], with all news.
const TABLE: &str = "signals";
const ANY: &[u8] = b"";

pub async fn send(store: &Store, topic: &str) -> Result<(), Failure> {
    let token = Bytes::copy_from_slice(&fastrand::u64(..).to_le_bytes());
    let changes = vec![
        (ANY.into(), token.clone()),
        (topic.to_owned().into(), token),
    ];
    store
        .tables
        .write(TABLE, Vec::new(), changes)
        .await
        .map(drop)
}

/// The tokens as one reader last saw them.
#[derive(Default)]
pub struct Watcher(AHashMap<Bytes, Bytes>);

impl Watcher {
    /// The topics that start with `prefix` and have changed since the last look, without that prefix.
    pub async fn news(&mut self, store: &Store, prefix: &str) -> Result<Vec<String>, Failure> {
        let latest = store.tables.get_one(TABLE, ANY).await?;
        if latest == self.0.get(ANY).cloned().unwrap_or_default() {
            return Ok(Vec::new());
        }
        let mut tokens = AHashMap::new();
        store
            .tables
            .visit(TABLE, |field| tokens.extend([field]))
            .await?;
        // News that came during the scan must be seen by the next look.
        tokens.insert(ANY.into(), latest);
        let earlier = std::mem::replace(&mut self.0, tokens);
        let new = self
            .0
            .iter()
            .filter(|(topic, token)| earlier.get(*topic) != Some(token));
        let lost = earlier
            .iter()
            .filter(|(topic, _)| !self.0.contains_key(*topic));
        let name = |(topic, _): (&Bytes, _)| {
            Some(str::from_utf8(topic).ok()?.strip_prefix(prefix)?.to_owned())
        };
        Ok(new.chain(lost).filter_map(name).collect())
    }
}
