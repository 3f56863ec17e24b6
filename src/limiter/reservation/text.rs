//! The text that a direct caller gets for its reservation. With it, any replica can find the store's copy.
//!
//! It is not signed. Whatever a settle gives back comes from the store's copy, so a made-up text can only charge.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use prost::Message;
use ring::rand::{SecureRandom, SystemRandom};

use crate::bounds::{MAX_DESCRIPTORS, MAX_ENTRIES};
use crate::limiter::call::{MaskedIdentity, ReservationId};
use crate::limiter::{
    ActiveRules, Api, Call, Cost, Decision, Descriptor, Error, Invalid, Override,
};
use crate::rules::{Domain, Masked, Unit};
use crate::store::{Cause, CounterKey, Subject};

const VERSION: u8 = 3;
const MAX_BYTES: usize = 48 << 10;

/// Its text is the version byte, the protobuf encoding, and a digest of both that shows damage, in URL-safe base64.
#[derive(Clone, PartialEq, Message)]
pub struct Reservation {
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
    /// It is empty if the descriptor met no limit, so that the store has nothing for it.
    #[prost(bytes, tag = "3")]
    subject: Vec<u8>,
    /// It is set only for a descriptor with a secret value, which can no longer be matched.
    #[prost(string, optional, tag = "4")]
    rule_path: Option<String>,
    #[prost(uint64, tag = "5")]
    estimate: u64,
    #[prost(bool, tag = "6")]
    has_own_cost: bool,
}

#[derive(Clone, Copy, PartialEq, Message)]
struct ReservedOverride {
    #[prost(uint64, tag = "1")]
    requests_per_unit: u64,
    /// The position in [`Unit::ALL`].
    #[prost(uint32, tag = "2")]
    unit: u32,
    #[prost(uint32, optional, tag = "3")]
    unit_multiplier: Option<u32>,
}

/// The true costs that a settle gives.
#[derive(Clone, Debug)]
pub enum Costs {
    /// The estimates stand.
    AsEstimated,
    /// It goes to the descriptors that had no cost of their own.
    OfCall(u64),
    /// There is one for each descriptor of the check.
    OfDescriptors(Vec<u64>),
}

impl From<Option<u64>> for Costs {
    fn from(cost: Option<u64>) -> Self {
        cost.map_or(Self::AsEstimated, Self::OfCall)
    }
}

impl Reservation {
    pub(in crate::limiter) fn new(active: &ActiveRules, call: &Call<'_>) -> Result<Self, Error> {
        let mut nonce = vec![0; 16];
        SystemRandom::new()
            .fill(&mut nonce)
            .map_err(|_| Cause::Down.because("the system gave no random numbers"))?;
        let domain = active.rules.domain(call.domain);
        let descriptors = call
            .descriptors
            .iter()
            .map(|descriptor| Reserved::new(active, domain, descriptor));
        let reservation = Self {
            nonce,
            domain: call.domain.into(),
            descriptors: descriptors.collect(),
        };
        if reservation.encoded_len() > MAX_BYTES {
            return Err(Invalid::ReservationTooLarge.into());
        }
        Ok(reservation)
    }

    /// The same, with where its call's decision has stored it.
    pub(in crate::limiter) fn made_by(mut self, decision: &Decision) -> Self {
        for reserve in &decision.reserves {
            self.descriptors[reserve.descriptor].subject =
                reserve.subject.bits().to_be_bytes().into();
        }
        self
    }

    pub fn parse(text: &str) -> Result<Self, Invalid> {
        let decode = || {
            let bytes = URL_SAFE_NO_PAD
                .decode(Some(text).filter(|text| text.len() <= 2 * MAX_BYTES)?)
                .ok()?;
            let (content, &digest) = bytes.split_last_chunk()?;
            Self::decode(
                content
                    .strip_prefix(&[VERSION])
                    .filter(|_| ReservationId::of([content]).0 == digest)?,
            )
            .ok()
        };
        let is_within_bounds = |reservation: &Self| {
            reservation.descriptors.len() <= MAX_DESCRIPTORS
                && reservation
                    .descriptors
                    .iter()
                    .all(|reserved| reserved.entries.len() <= 2 * MAX_ENTRIES)
        };
        decode()
            .filter(is_within_bounds)
            .ok_or(Invalid::Reservation)
    }

    pub fn text(&self) -> String {
        let content = [vec![VERSION], self.encode_to_vec()].concat();
        URL_SAFE_NO_PAD.encode([&content[..], &ReservationId::of([&content[..]]).0].concat())
    }

    pub fn domain(&self) -> &[u8] {
        &self.domain
    }

    pub fn has_override(&self) -> bool {
        self.descriptors
            .iter()
            .any(|reserved| reserved.limit.is_some())
    }

    /// The ID of the descriptor at `position`. It depends on the domain, so a text finds nothing in another.
    pub(in crate::limiter) fn id(&self, position: usize) -> ReservationId {
        ReservationId::of([
            &self.nonce[..],
            &self.domain,
            &(position as u32).to_be_bytes(),
        ])
    }

    /// For each descriptor that met a limit, where the store keeps it, and its estimate.
    pub(in crate::limiter) fn places(&self) -> impl Iterator<Item = Option<(CounterKey, u64)>> {
        let place = |(position, reserved): (usize, &Reserved)| {
            Some((
                self.id(position).key(reserved.subject()?),
                reserved.estimate,
            ))
        };
        self.descriptors.iter().enumerate().map(place)
    }

    /// The cost of each descriptor, or `None` where its estimate stands.
    pub(in crate::limiter) fn spread(&self, costs: Costs) -> Result<Vec<Option<u64>>, Invalid> {
        let all = &self.descriptors;
        match costs {
            Costs::AsEstimated => Ok(vec![None; all.len()]),
            Costs::OfDescriptors(costs) if costs.len() == all.len() => {
                Ok(costs.into_iter().map(Some).collect())
            }
            Costs::OfDescriptors(_) => Err(Invalid::WrongCosts),
            Costs::OfCall(cost) if all.iter().any(|reserved| !reserved.has_own_cost) => Ok(all
                .iter()
                .map(|reserved| (!reserved.has_own_cost).then_some(cost))
                .collect()),
            Costs::OfCall(cost)
                if all
                    .iter()
                    .all(|reserved| reserved.estimate == all[0].estimate) =>
            {
                Ok(vec![Some(cost); all.len()])
            }
            Costs::OfCall(_) => Err(Invalid::NeedsCosts),
        }
    }

    pub(in crate::limiter) fn masked_identities(&self) -> Vec<Option<MaskedIdentity>> {
        let identity = |reserved: &Reserved| {
            Some(MaskedIdentity {
                rule_path: Some(reserved.rule_path.clone()?),
                subject: reserved.subject(),
            })
        };
        self.descriptors.iter().map(identity).collect()
    }

    pub(in crate::limiter) fn settling_call<'a>(
        &'a self,
        identities: &'a [Option<MaskedIdentity>],
        costs: &[Option<u64>],
    ) -> Call<'a> {
        let descriptor = |(position, reserved): (usize, &'a Reserved)| Descriptor {
            entries: reserved
                .entries
                .as_chunks()
                .0
                .iter()
                .map(|[key, value]| (&key[..], &value[..]))
                .collect(),
            cost: Cost::Settle {
                id: self.id(position),
                cost: costs[position],
            },
            has_own_cost: reserved.has_own_cost,
            limit: reserved.limit.and_then(|given| {
                Some(Override {
                    requests_per_unit: given.requests_per_unit,
                    unit: *Unit::ALL.get(given.unit as usize)?,
                    unit_multiplier: given.unit_multiplier,
                })
            }),
            masked_identity: identities[position].as_ref(),
        };
        Call {
            api: Api::Direct,
            domain: &self.domain,
            descriptors: self
                .descriptors
                .iter()
                .enumerate()
                .map(descriptor)
                .collect(),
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
        let with_secret = domain.filter(|domain| {
            descriptor
                .entries()
                .any(|(key, _)| domain.clients.is_secret_key(key))
        });
        let path = |domain| {
            active
                .rules
                .find(domain, descriptor.entries())
                .map(|rule| active.rules.path(rule))
        };
        Self {
            entries: masked
                .entries()
                .flat_map(|(key, value)| [key.to_vec(), value.to_vec()])
                .collect(),
            limit: descriptor.limit.map(|given| ReservedOverride {
                requests_per_unit: given.requests_per_unit,
                unit: given.unit as u32,
                unit_multiplier: given.unit_multiplier,
            }),
            subject: Vec::new(),
            rule_path: with_secret.map(|domain| path(domain).unwrap_or_default()),
            estimate: descriptor.cost.asked_hits().unwrap_or(0),
            has_own_cost: descriptor.has_own_cost,
        }
    }

    fn subject(&self) -> Option<Subject> {
        Some(Subject::from_bits(u128::from_be_bytes(
            self.subject[..].try_into().ok()?,
        )))
    }
}
