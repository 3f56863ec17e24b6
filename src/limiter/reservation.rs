//! Reservations of direct callers. The text that a caller gets holds all that any replica needs to settle it.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use prost::Message;
use ring::rand::{SecureRandom, SystemRandom};
use tokio::time::Instant;

use super::active::ActiveRules;
use super::call::StandIn;
use super::naming::CountedEntries;
use super::plan::Purpose;
use super::{Api, Call, Cost, Decision, Descriptor, Error, Invalid, Limiter, Override};
use crate::algorithm::{ReservationId, Standing};
use crate::bounds::{MAX_DESCRIPTORS, MAX_ENTRIES};
use crate::rules::{Domain, RuleLimit, Unit};
use crate::store::{AnsweredBy, Cause, Subject};

/// The text is this version byte, the encoded [`Reservation`] and a checksum of both, in URL-safe base64.
const VERSION: u8 = 1;
const CHECKSUM_BYTES: usize = 12;
const MAX_BYTES: usize = 48 << 10;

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

/// What a settle found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settled {
    pub standing: Standing,
    /// The store gave no answer, so the reservation will time out.
    pub degraded: bool,
}

impl Reservation {
    fn new(active: &ActiveRules, call: &Call<'_>) -> Result<Self, Error> {
        let mut nonce = vec![0; 16];
        let filled = SystemRandom::new().fill(&mut nonce);
        filled.map_err(|_| Cause::Down.because("the system gave no random numbers"))?;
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

    pub fn parse(text: &str) -> Result<Self, Invalid> {
        let decode = || {
            let bytes = URL_SAFE_NO_PAD
                .decode(Some(text).filter(|text| text.len() <= 2 * MAX_BYTES)?)
                .ok()?;
            let (content, given) = bytes.split_last_chunk()?;
            let encoded = content
                .strip_prefix(&[VERSION])
                .filter(|_| checksum(content) == *given)?;
            Self::decode(encoded).ok()
        };
        let is_within_bounds = |reservation: &Self| {
            let descriptors = &reservation.descriptors;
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
        let mut bytes = [vec![VERSION], self.encode_to_vec()].concat();
        bytes.extend(checksum(&bytes));
        URL_SAFE_NO_PAD.encode(bytes)
    }

    pub fn domain(&self) -> &[u8] {
        &self.domain
    }

    pub fn has_override(&self) -> bool {
        self.descriptors
            .iter()
            .any(|reserved| reserved.limit.is_some())
    }

    /// The ID of each descriptor in turn. Anyone can work out the checksum of a changed text, so the IDs depend on
    /// all of the text, and the store knows none of a changed one's.
    fn ids(&self) -> impl Iterator<Item = ReservationId> + use<> {
        let whole = ReservationId::of(&self.encode_to_vec());
        (0..).map(move |descriptor| whole.derive(descriptor))
    }

    fn stand_ins(&self) -> Vec<Option<StandIn>> {
        let stand_in = |reserved: &Reserved| {
            let bits = reserved.subject.as_deref()?.try_into().ok()?;
            Some(StandIn {
                subject: Some(Subject::from_bits(u128::from_be_bytes(bits))),
                rule_path: reserved.rule_path.clone(),
            })
        };
        self.descriptors.iter().map(stand_in).collect()
    }

    fn call<'a>(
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
            .descriptors
            .iter()
            .zip(stand_ins)
            .zip(self.ids())
            .map(descriptor);
        Call {
            api: Api::Direct,
            domain: &self.domain,
            descriptors: descriptors.collect(),
        }
    }
}

impl Reserved {
    fn new(active: &ActiveRules, domain: Option<&Domain>, descriptor: &Descriptor<'_>) -> Self {
        let masked = descriptor.masked(domain.map(|domain| &domain.clients));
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

fn checksum(bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let mut checksum = [0; CHECKSUM_BYTES];
    checksum.copy_from_slice(&blake3::hash(bytes).as_bytes()[..CHECKSUM_BYTES]);
    checksum
}

impl Limiter {
    /// Decides a direct caller's call. It is a reservation if the caller asks for one, or if it meets a limit on calls
    /// in flight. The reservation is returned if the call is allowed.
    pub async fn check(
        &self,
        call: &mut Call<'_>,
        reserve: bool,
        max_wait: Duration,
        deadline: Option<Instant>,
    ) -> Result<(Decision, Option<Reservation>), Error> {
        let mut reservation = None;
        if let Ok(active) = self.active()
            && call.validate().is_ok()
            && (reserve || meets_limit_in_flight(&active, call))
        {
            let reservation = reservation.insert(Reservation::new(&active, call)?);
            for (descriptor, id) in call.descriptors.iter_mut().zip(reservation.ids()) {
                if let Cost::Hits(estimate) = descriptor.cost {
                    descriptor.cost = Cost::Reserve { id, estimate };
                }
            }
        }
        let decision = self.decide_within(call, max_wait, deadline).await?;
        let reservation = reservation.filter(|_| decision.verdict.allows());
        Ok((decision, reservation))
    }

    /// Frees a reservation's slots, and corrects its estimate to `cost`.
    pub async fn settle(
        &self,
        reservation: &Reservation,
        cost: Option<u64>,
        deadline: Option<Instant>,
    ) -> Result<Settled, Error> {
        let stand_ins = reservation.stand_ins();
        let decision = self
            .decide(
                &reservation.call(&stand_ins, |id| Cost::Settle { id, cost }),
                deadline,
            )
            .await?;
        Ok(Settled {
            standing: standing_of(&decision),
            degraded: decision.degraded,
        })
    }

    /// Starts an open reservation's timeout again.
    pub async fn renew(
        &self,
        reservation: &Reservation,
        deadline: Option<Instant>,
    ) -> Result<(), Error> {
        let stand_ins = reservation.stand_ins();
        let decision = self
            .ask(
                &reservation.call(&stand_ins, Cost::Renew),
                Purpose::Decide,
                deadline,
            )
            .await?;
        for status in decision.reservations() {
            self.metrics
                .reservations_timed_out
                .inc_by(status.reading.timed_out.into());
        }
        let is_unanswered = |status: &super::LimitStatus| {
            status.reading.answered_by != AnsweredBy::Store
                && status.reading.standing == Standing::Unknown
        };
        if decision.reservations().any(is_unanswered) {
            return Err(Cause::Down
                .because("the reservation was not renewed")
                .into());
        }
        match standing_of(&decision) {
            Standing::Open => Ok(()),
            _ => Err(Error::NotFound("the reservation has ended".into())),
        }
    }
}

/// A reservation is open only if all of its descriptors' are. One that met no limit has nothing that could end.
fn standing_of(decision: &Decision) -> Standing {
    let mut standings = decision
        .reservations()
        .map(|status| status.reading.standing);
    standings
        .find(|&standing| standing != Standing::Open)
        .unwrap_or(Standing::Open)
}

fn meets_limit_in_flight(active: &ActiveRules, call: &Call<'_>) -> bool {
    let Some(domain) = active
        .rules
        .domain(call.domain)
        .filter(|domain| domain.limits_in_flight)
    else {
        return false;
    };
    let rules = call
        .descriptors
        .iter()
        .filter_map(|descriptor| active.rules.find(domain, descriptor.entries()));
    rules
        .flat_map(|rule| rule.limits())
        .any(RuleLimit::is_in_flight)
}
