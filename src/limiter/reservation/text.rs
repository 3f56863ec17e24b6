//! The text that a direct caller gets for its reservation. It holds all that any replica needs to settle it.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use prost::Message;
use ring::rand::{SecureRandom, SystemRandom};

use super::keyring::{Authenticity, Keyring, Signature};
use crate::algorithm::{Presenter, ReservationId};
use crate::bounds::{MAX_DESCRIPTORS, MAX_ENTRIES};
use crate::limiter::call::StandIn;
use crate::limiter::naming::CountedEntries;
use crate::limiter::{ActiveRules, Api, Call, Cost, Descriptor, Error, Invalid, Override};
use crate::rules::{Domain, Masked, Unit};
use crate::store::{Cause, Subject};

const VERSION: u8 = 2;
const MAX_BYTES: usize = 48 << 10;

/// Its text is the version byte, the encoded content, the signature of both, and a digest of all three, in URL-safe
/// base64. The digest shows damage to any replica, even one that lacks the signer's key.
#[derive(Clone, Debug, PartialEq)]
pub struct Reservation {
    content: Content,
    /// The version byte and the encoded content.
    signed: Vec<u8>,
    signature: Signature,
    digest: ReservationId,
}

#[derive(Clone, PartialEq, Message)]
struct Content {
    /// The random part, without which nobody can name the reservation.
    #[prost(bytes, tag = "1")]
    nonce: Vec<u8>,
    #[prost(bytes, tag = "2")]
    domain: Vec<u8>,
    #[prost(message, repeated, tag = "3")]
    descriptors: Vec<Reserved>,
}

/// One descriptor, in which each secret value is replaced by its ID.
#[derive(Clone, PartialEq, Message)]
struct Reserved {
    /// Each key is followed by its value.
    #[prost(bytes, repeated, tag = "1")]
    entries: Vec<Vec<u8>>,
    #[prost(message, optional, tag = "2")]
    limit: Option<ReservedOverride>,
    /// This and the path are set only for a descriptor with a secret value.
    #[prost(bytes, optional, tag = "3")]
    subject: Option<Vec<u8>>,
    #[prost(string, optional, tag = "4")]
    rule_path: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct ReservedOverride {
    #[prost(uint32, tag = "1")]
    requests_per_unit: u32,
    /// The position in [`Unit::ALL`].
    #[prost(uint32, tag = "2")]
    unit: u32,
    #[prost(uint32, optional, tag = "3")]
    unit_multiplier: Option<u32>,
}

impl Reservation {
    pub(super) fn new(
        active: &ActiveRules,
        call: &Call<'_>,
        keyring: &Keyring,
    ) -> Result<Self, Error> {
        let mut nonce = vec![0; 16];
        let filled = SystemRandom::new().fill(&mut nonce);
        filled.map_err(|_| Cause::Down.because("the system gave no random numbers"))?;
        let domain = active.rules.domain(call.domain);
        let descriptors = call
            .descriptors
            .iter()
            .map(|descriptor| Reserved::new(active, domain, descriptor));
        let content = Content {
            nonce,
            domain: call.domain.into(),
            descriptors: descriptors.collect(),
        };
        if content.encoded_len() > MAX_BYTES {
            return Err(Invalid::ReservationTooLarge.into());
        }
        let signed = [vec![VERSION], content.encode_to_vec()].concat();
        let signature = keyring.sign(&signed);
        Ok(Self {
            digest: ReservationId::of(&[&signed[..], &signature.bytes()].concat()),
            content,
            signed,
            signature,
        })
    }

    /// Reads a text that is undamaged. It may still be forged.
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        let decode = || {
            let bytes = URL_SAFE_NO_PAD
                .decode(Some(text).filter(|text| text.len() <= 2 * MAX_BYTES)?)
                .ok()?;
            let (digested, &digest) = bytes.split_last_chunk()?;
            if ReservationId::of(digested).0 != digest {
                return None;
            }
            let (signed, signature) = Signature::split_off(digested)?;
            let content = Content::decode(signed.strip_prefix(&[VERSION])?).ok()?;
            Some(Self {
                content,
                signed: signed.into(),
                signature,
                digest: ReservationId(digest),
            })
        };
        let is_within_bounds = |reservation: &Self| {
            let descriptors = &reservation.content.descriptors;
            descriptors.len() <= MAX_DESCRIPTORS
                && descriptors
                    .iter()
                    .all(|reserved| reserved.entries.len() <= 2 * MAX_ENTRIES)
        };
        decode()
            .filter(is_within_bounds)
            .ok_or(Invalid::Reservation)
    }

    pub fn text(&self) -> String {
        URL_SAFE_NO_PAD.encode([&self.signed[..], &self.signature.bytes(), &self.digest.0].concat())
    }

    pub fn domain(&self) -> &[u8] {
        &self.content.domain
    }

    pub fn has_override(&self) -> bool {
        self.content
            .descriptors
            .iter()
            .any(|reserved| reserved.limit.is_some())
    }

    pub(super) fn signature(&self) -> &Signature {
        &self.signature
    }

    pub(super) fn authenticity(&self, keyring: &Keyring) -> Authenticity {
        keyring.verify(&self.signed, &self.signature)
    }

    /// The ID of each descriptor in turn. They depend on all of the text, so the store knows none of a changed one's.
    pub(super) fn ids(&self) -> impl Iterator<Item = ReservationId> + use<> {
        let digest = self.digest;
        (0..).map(move |descriptor| digest.derive(descriptor))
    }

    pub(super) fn stand_ins(&self) -> Vec<Option<StandIn>> {
        let stand_in = |reserved: &Reserved| {
            let bits = reserved.subject.as_deref()?.try_into().ok()?;
            Some(StandIn {
                subject: Some(Subject::from_bits(u128::from_be_bytes(bits))),
                rule_path: reserved.rule_path.clone(),
            })
        };
        self.content.descriptors.iter().map(stand_in).collect()
    }

    pub(super) fn settling_call<'a>(
        &'a self,
        stand_ins: &'a [Option<StandIn>],
        cost: Option<u64>,
        presenter: Presenter,
    ) -> Call<'a> {
        self.call(stand_ins, |id| Cost::Settle {
            id,
            cost,
            presenter,
        })
    }

    pub(super) fn call<'a>(
        &'a self,
        stand_ins: &'a [Option<StandIn>],
        cost: impl Fn(ReservationId) -> Cost,
    ) -> Call<'a> {
        let descriptor =
            |((reserved, stand_in), id): ((&'a Reserved, &'a Option<StandIn>), ReservationId)| {
                Descriptor {
                    entries: reserved
                        .entries
                        .as_chunks()
                        .0
                        .iter()
                        .map(|[key, value]| (&key[..], &value[..]))
                        .collect(),
                    cost: cost(id),
                    limit: reserved.limit.and_then(|given| {
                        let unit = *Unit::ALL.get(given.unit as usize)?;
                        Some(Override {
                            requests_per_unit: given.requests_per_unit,
                            unit,
                            unit_multiplier: given.unit_multiplier,
                        })
                    }),
                    stand_in: stand_in.as_ref(),
                }
            };
        let descriptors = self
            .content
            .descriptors
            .iter()
            .zip(stand_ins)
            .zip(self.ids())
            .map(descriptor);
        Call {
            api: Api::Direct,
            domain: &self.content.domain,
            descriptors: descriptors.collect(),
        }
    }
}

impl Reserved {
    fn new(active: &ActiveRules, domain: Option<&Domain>, descriptor: &Descriptor<'_>) -> Self {
        let masked = Masked::new(descriptor.entries(), |entry| {
            let settings = &domain?.clients;
            settings
                .is_secret_key(entry.0)
                .then(|| settings.id_of(entry))
        });
        let mut reserved = Self {
            entries: masked
                .entries()
                .flat_map(|(key, value)| [key.to_vec(), value.to_vec()])
                .collect(),
            limit: descriptor.limit.map(|given| ReservedOverride {
                requests_per_unit: given.requests_per_unit,
                unit: given.unit as u32,
                unit_multiplier: given.unit_multiplier,
            }),
            subject: None,
            rule_path: None,
        };
        if let Some(domain) = domain
            && descriptor
                .entries()
                .any(|(key, _)| domain.clients.is_secret_key(key))
        {
            let rule = active
                .rules
                .find(domain, descriptor.entries())
                .filter(|rule| rule.extended || descriptor.limit.is_none());
            let subject =
                CountedEntries::new(&active.rules, rule, domain.name.as_bytes(), descriptor)
                    .subject();
            reserved.subject = Some(subject.bits().to_be_bytes().into());
            reserved.rule_path = Some(rule.map(|rule| active.rules.path(rule)).unwrap_or_default());
        }
        reserved
    }
}
