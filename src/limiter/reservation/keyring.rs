//! The keys that sign reservations. Each replica makes its own, so it can sign while the store is away, and publishes
//! it there for the others.

use std::sync::OnceLock;
use std::time::Duration;

use ahash::AHashMap;
use parking_lot::RwLock;
use ring::rand::SystemRandom;
use tokio::sync::{Semaphore, watch};
use tokio::time::sleep;

use crate::store::valkey::{SignerId, SigningKey, Valkey};
use crate::store::{Cause, Failure, Store};
use crate::telemetry::Throttle;

/// A key is published again this often, in case the store has lost it.
const PUBLISH_EVERY: Duration = Duration::from_secs(1);
/// Beyond this many keys of other replicas, all are dropped, and fetched again when they are needed.
const MAX_FETCHED: usize = 4096;
/// A fetch can outlive its call, so only this many are under way at once.
const MAX_FETCHES: usize = 1024;

pub struct Keyring {
    own_key: SigningKey,
    own_id: SignerId,
    fetched: RwLock<AHashMap<SignerId, SigningKey>>,
    fetches: Semaphore,
    valkey: Option<Valkey>,
    /// It turns true once the first attempt to publish has ended. Publishing stops when it is dropped.
    has_tried: OnceLock<watch::Receiver<bool>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature {
    signer: SignerId,
    mac: [u8; blake3::OUT_LEN],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Authenticity {
    Genuine,
    Forged,
    /// This replica does not have the key that the signature names.
    UnknownSigner,
}

impl Signature {
    /// Splits a signature off the end of what it signs.
    pub fn split_off(bytes: &[u8]) -> Option<(&[u8], Self)> {
        let (bytes, &mac) = bytes.split_last_chunk()?;
        let (signed, &signer) = bytes.split_last_chunk()?;
        Some((signed, Self { signer, mac }))
    }

    pub fn bytes(&self) -> Vec<u8> {
        [&self.signer[..], &self.mac].concat()
    }
}

impl Keyring {
    pub fn new(store: &Store) -> Self {
        let random = SystemRandom::new();
        let reason = "the system gives random numbers";
        Self {
            own_key: ring::rand::generate(&random).expect(reason).expose(),
            own_id: ring::rand::generate(&random).expect(reason).expose(),
            fetched: RwLock::default(),
            fetches: Semaphore::new(MAX_FETCHES),
            valkey: store.valkey().cloned(),
            has_tried: OnceLock::new(),
        }
    }

    pub fn sign(&self, bytes: &[u8]) -> Signature {
        Signature {
            signer: self.own_id,
            mac: blake3::keyed_hash(&self.own_key, bytes).into(),
        }
    }

    pub fn verify(&self, bytes: &[u8], signature: &Signature) -> Authenticity {
        let key = if signature.signer == self.own_id {
            Some(self.own_key)
        } else {
            self.fetched.read().get(&signature.signer).copied()
        };
        match key {
            None => Authenticity::UnknownSigner,
            // A `blake3::Hash` is compared in constant time.
            Some(key) if blake3::keyed_hash(&key, bytes) == signature.mac => Authenticity::Genuine,
            Some(_) => Authenticity::Forged,
        }
    }

    /// Adds the key that a signature names, if the store has it.
    pub async fn fetch_key(&self, signature: &Signature) -> Result<(), Failure> {
        let Some(valkey) = &self.valkey else {
            return Ok(());
        };
        let busy = |_| Cause::Overloaded.because("too many signing keys are being read");
        let _permit = self.fetches.try_acquire().map_err(busy)?;
        if let Some(key) = valkey.signing_key(signature.signer).await? {
            let mut fetched = self.fetched.write();
            if fetched.len() >= MAX_FETCHED {
                fetched.clear();
            }
            fetched.insert(signature.signer, key);
        }
        Ok(())
    }

    /// Keeps this replica's key in the store from now on.
    pub fn start_publishing(&self) {
        let Some(valkey) = &self.valkey else { return };
        self.has_tried.get_or_init(|| {
            let (sender, receiver) = watch::channel(false);
            tokio::spawn(keep_publishing(
                valkey.clone(),
                self.own_id,
                self.own_key,
                sender,
            ));
            receiver
        });
    }

    /// Waits until the first attempt to publish has ended, if one has started.
    pub async fn first_publication(&self) {
        if let Some(has_tried) = self.has_tried.get() {
            let _ = has_tried.clone().wait_for(|&tried| tried).await;
        }
    }
}

async fn keep_publishing(
    valkey: Valkey,
    signer: SignerId,
    key: SigningKey,
    has_tried: watch::Sender<bool>,
) {
    let warnings = Throttle::new(Duration::from_secs(60));
    while !has_tried.is_closed() {
        if let Err(failure) = valkey.publish_signing_key(signer, key).await
            && let Some(more) = warnings.admit()
        {
            // The store's own words are left out, because an error can repeat a command's arguments.
            tracing::warn!(
                cause = failure.cause.name(),
                more,
                "cannot publish the key that signs reservations"
            );
        }
        has_tried.send_replace(true);
        sleep(PUBLISH_EVERY).await;
    }
}
