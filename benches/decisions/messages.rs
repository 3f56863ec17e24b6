//! A workload's messages are encoded once, and each call only rewrites their digits.

use std::collections::VecDeque;

use crate::api::{Api, Descriptor};
use crate::workload::Workload;

/// This number is prime, so stepping by it visits every value once, in scattered order, before any repeats.
const STRIDE: u64 = 2_654_435_761;
/// A reservation's ID is as long as the request ID that Envoy would send.
const ID_SHAPE: &str = "00000000-0000-4000-8000-############";

#[derive(Clone, Copy)]
pub struct ReservationId(u64);

pub enum Messages {
    Decisions(Decisions),
    Reservations(Reservations),
}

impl Messages {
    pub fn new(api: Api, workload: &Workload) -> Self {
        match workload.open_reservations {
            None => Self::Decisions(Decisions::new(api, workload)),
            Some(count) => Self::Reservations(Reservations::new(api, workload, count)),
        }
    }

    /// Returns the length of the longest message.
    pub fn size(&self) -> usize {
        match self {
            Self::Decisions(decisions) => decisions.template.bytes.len(),
            Self::Reservations(reservations) => reservations.reserve.bytes.len(),
        }
    }

    /// Returns the next message, and the ID that it reserves, if any.
    pub fn advance(&mut self) -> (&[u8], Option<ReservationId>) {
        match self {
            Self::Decisions(decisions) => (decisions.advance(), None),
            Self::Reservations(reservations) => reservations.advance(),
        }
    }

    /// Notes that the server has allowed a reservation, which can now be settled.
    pub fn opened(&mut self, id: ReservationId) {
        if let Self::Reservations(reservations) = self {
            reservations.open.push_back(id);
        }
    }
}

pub struct Decisions {
    template: Template,
    /// Each descriptor takes this many values.
    counts: Vec<u64>,
    latest: Vec<u64>,
}

impl Decisions {
    fn new(api: Api, workload: &Workload) -> Self {
        let (descriptors, counts): (Vec<_>, Vec<_>) = workload
            .descriptors
            .iter()
            .map(|&(key, count)| (vec![(key, workload.shape)], count))
            .unzip();
        Self {
            template: Template::new(api, &descriptors, &[workload.shape]),
            latest: vec![0; counts.len()],
            counts,
        }
    }

    fn advance(&mut self) -> &[u8] {
        for (value, count) in self.latest.iter_mut().zip(&self.counts) {
            *value = (*value + STRIDE) % count;
        }
        self.template.fill(&self.latest)
    }
}

/// A settle could overtake its own reserve on another connection, so it is sent only after the reserve's answer.
pub struct Reservations {
    reserve: Template,
    settle: Template,
    /// A reservation's ID says which of this many clients has it.
    clients: u64,
    /// The oldest reservation is settled whenever more than this many are open.
    keep_open: usize,
    open: VecDeque<ReservationId>,
    issued: u64,
}

impl Reservations {
    fn new(api: Api, workload: &Workload, keep_open: usize) -> Self {
        let (key, clients) = workload.descriptors[0];
        let template = |step| {
            let descriptor = vec![(key, workload.shape), (step, ID_SHAPE)];
            Template::new(api, &[descriptor], &[workload.shape, ID_SHAPE])
        };
        Self {
            reserve: template("headgate_reserve"),
            settle: template("headgate_settle"),
            clients,
            keep_open,
            open: VecDeque::new(),
            issued: 0,
        }
    }

    fn advance(&mut self) -> (&[u8], Option<ReservationId>) {
        if self.open.len() > self.keep_open
            && let Some(ReservationId(oldest)) = self.open.pop_front()
        {
            return (self.settle.fill(&[oldest % self.clients, oldest]), None);
        }
        self.issued += 1;
        (
            self.reserve
                .fill(&[self.issued % self.clients, self.issued]),
            Some(ReservationId(self.issued)),
        )
    }
}

/// A template is an encoded request with room for a number wherever a shape occurs in it.
struct Template {
    bytes: Vec<u8>,
    /// Each number has the positions of its digits here, with the last digit first.
    digits: Vec<Vec<usize>>,
}

impl Template {
    /// The numbers are in the order of `shapes`, and then of their places in the request.
    fn new(api: Api, descriptors: &[Descriptor], shapes: &[&str]) -> Self {
        let bytes = api.request(descriptors);
        let mut digits = Vec::new();
        for shape in shapes {
            for start in memchr::memmem::find_iter(&bytes, shape) {
                let offsets = shape.rmatch_indices('#');
                digits.push(offsets.map(|(offset, _)| start + offset).collect());
            }
        }
        Self { bytes, digits }
    }

    fn fill(&mut self, numbers: &[u64]) -> &[u8] {
        for (positions, &number) in self.digits.iter().zip(numbers) {
            let mut rest = number;
            for &position in positions {
                self.bytes[position] = b'0' + (rest % 10) as u8;
                rest /= 10;
            }
        }
        &self.bytes
    }
}
