//! The keys with which replicas sign reservations, as the store has them. Each is a string of its own.

use std::sync::LazyLock;

use bytes::Bytes;

use super::Valkey;
use super::connection::{Value, into_bytes};
use super::control::WhenSplit;
use super::keys::domain_key;
use super::script::Script;
use crate::store::Failure;

static SCRIPT: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("lua/signing_key.lua")));

/// The version of the stored form, which is part of each name.
const VERSION: &str = "s1:";

pub type SigningKey = [u8; 32];
/// A random name for one replica's key.
pub type SignerId = [u8; 8];

impl Valkey {
    pub async fn publish_signing_key(
        &self,
        signer: SignerId,
        key: SigningKey,
    ) -> Result<(), Failure> {
        self.run_for_signer(signer, Some(Bytes::copy_from_slice(&key)))
            .await
            .map(drop)
    }

    pub async fn signing_key(&self, signer: SignerId) -> Result<Option<SigningKey>, Failure> {
        let stored = into_bytes(self.run_for_signer(signer, None).await?);
        Ok(stored[..].try_into().ok())
    }

    async fn run_for_signer(&self, signer: SignerId, key: Option<Bytes>) -> Result<Value, Failure> {
        let signer = format!("{VERSION}{:016x}", u64::from_be_bytes(signer));
        let name = domain_key(&self.context.settings.key_prefix, &signer, &signer);
        self.run_on_primary(&SCRIPT, vec![name], key, WhenSplit::Wait)
            .await
    }
}
