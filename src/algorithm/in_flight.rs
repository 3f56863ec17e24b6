//! One client's reservations: the slots that are taken, and what is known of each ID.

use std::collections::BTreeMap;

use ahash::AHashMap;

use super::{Limit, Meter};
use crate::time::{Micros, SECOND};

/// The most reservations that one client can have open.
pub const MAX_IN_FLIGHT: u32 = 100_000;
/// Nobody knows when a slot will be freed, so a refused call is told to retry after this long.
pub const RETRY_FOR_A_SLOT: Micros = SECOND;
/// Beyond about this many ended IDs for one client, they are forgotten early.
const MAX_ENDED: usize = 10_000;
/// A deadline is rounded up to one of this many steps of the timeout, so that a client has few deadlines.
const STEPS: u64 = 128;
/// What a remembered ID takes in memory, allowing for the table's growth.
const BYTES_PER_ID: usize = 64;

/// A digest of the ID that a caller gave, and of the descriptor that it came with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReservationId(pub [u8; 12]);

impl ReservationId {
    pub fn of(text: &[u8]) -> Self {
        let mut id = [0; 12];
        id.copy_from_slice(&blake3::hash(text).as_bytes()[..12]);
        Self(id)
    }

    /// Another ID for each `number`.
    pub fn derive(self, number: u64) -> Self {
        Self::of(&[&self.0[..], &number.to_be_bytes()].concat())
    }
}

/// A reservation as one call presents it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Presentation {
    pub id: ReservationId,
    /// The cost that reserving charges to the client's other limits.
    pub estimate: u64,
    pub presenter: Presenter,
}

/// Who presents an ID. The numbers are those of the script's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presenter {
    Direct = 0,
    /// It settles an ID even if that was refused.
    Envoy = 1,
    /// A direct caller whose signature this replica has not checked. If its ID is unknown, it may be forged.
    Unverified = 2,
}

impl Presenter {
    pub fn settles_refusals(self) -> bool {
        self == Self::Envoy
    }
}

/// What a settle or a renewal found. The numbers are those of the script's reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Standing {
    #[default]
    Unknown = 0,
    /// It was refused, or is settled already.
    Ended = 1,
    Open = 2,
    /// It has timed out or was presented twice, so its slots and its estimate are not given back.
    Forfeited = 3,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Found {
    pub standing: Standing,
    pub estimate: u64,
    pub reserved_at: Micros,
}

#[derive(Debug, Default)]
pub struct Reservations {
    /// For each deadline, the slots that are freed then.
    slots: BTreeMap<Micros, u32>,
    taken: u32,
    ids: AHashMap<ReservationId, Entry>,
    /// Forgotten IDs are removed when there are this many in all.
    prune_at: usize,
    /// No ID is remembered beyond this time.
    expires: Micros,
    timed_out: u32,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    stage: Stage,
    /// How many settles are still to come for earlier requests that had this ID. They must free nothing.
    settles_due: u8,
    estimate: u64,
    reserved_at: Micros,
    /// When it times out, or when it ended. It is remembered for one timeout longer.
    deadline: Micros,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Ended,
    Open,
    /// The ID was presented again while it was open, so no settle can be told apart from another.
    Repeated,
}

impl Entry {
    fn ended(settles_due: u8, now: Micros) -> Self {
        Self {
            stage: Stage::Ended,
            settles_due,
            estimate: 0,
            reserved_at: 0,
            deadline: now,
        }
    }

    fn holds_slots(&self, now: Micros) -> bool {
        self.stage != Stage::Ended && now < self.deadline
    }

    fn found(&self, standing: Standing) -> Found {
        Found {
            standing,
            estimate: self.estimate,
            reserved_at: self.reserved_at,
        }
    }
}

impl Reservations {
    /// Notes a request to reserve, and takes a slot if it `is_allowed`.
    pub fn present(&mut self, limit: &Limit, now: Micros, given: Presentation, is_allowed: bool) {
        // Only a limit that refuses nothing can be asked for more, and it stops counting there.
        if is_allowed && self.taken >= MAX_IN_FLIGHT {
            return;
        }
        let known = self.entry(limit, now, given.id);
        let deadline = deadline(limit, now);
        let settles_due = known.map_or(0, |entry| {
            let has_timed_out = entry.stage != Stage::Ended;
            entry.settles_due.saturating_add(has_timed_out.into())
        });
        let entry = match known {
            Some(open) if open.holds_slots(now) => Entry {
                stage: Stage::Repeated,
                deadline: if is_allowed { deadline } else { open.deadline },
                ..open
            },
            _ if is_allowed => Entry {
                stage: Stage::Open,
                settles_due,
                estimate: given.estimate,
                reserved_at: now,
                deadline,
            },
            _ if given.presenter.settles_refusals() => {
                Entry::ended(settles_due.saturating_add(1), now)
            }
            _ => return,
        };
        if is_allowed {
            self.take_slot(deadline);
        }
        self.remember(limit, now, given.id, entry);
    }

    /// Turns a presentation that took a slot at `taken_at` into a refused one.
    pub fn withdraw(&mut self, limit: &Limit, now: Micros, given: Presentation, taken_at: Micros) {
        let known = self.entry(limit, now, given.id);
        let Some(entry) = known.filter(|entry| entry.holds_slots(now)) else {
            return;
        };
        if entry.stage == Stage::Repeated {
            return self.free_slot(deadline(limit, taken_at));
        }
        self.free_slot(entry.deadline);
        let settles_due = entry
            .settles_due
            .saturating_add(given.presenter.settles_refusals().into());
        self.remember(limit, now, given.id, Entry::ended(settles_due, now));
    }

    pub fn settle(&mut self, limit: &Limit, now: Micros, given: Presentation) -> Found {
        let id = given.id;
        let Some(mut entry) = self.entry(limit, now, id) else {
            if given.presenter != Presenter::Unverified {
                self.remember(limit, now, id, Entry::ended(0, now));
            }
            return Found::default();
        };
        let found = entry.found(Standing::Forfeited);
        let standing = if entry.stage == Stage::Ended {
            entry.settles_due = entry.settles_due.saturating_sub(1);
            Standing::Ended
        } else if now >= entry.deadline {
            entry = Entry::ended(entry.settles_due, now);
            Standing::Forfeited
        } else if entry.stage == Stage::Repeated || entry.settles_due > 0 {
            entry.settles_due = entry.settles_due.saturating_sub(1);
            Standing::Forfeited
        } else {
            self.free_slot(entry.deadline);
            entry = Entry::ended(0, now);
            Standing::Open
        };
        self.remember(limit, now, id, entry);
        Found { standing, ..found }
    }

    /// Starts an open reservation's timeout again.
    pub fn renew(&mut self, limit: &Limit, now: Micros, id: ReservationId) -> Found {
        let Some(mut entry) = self.entry(limit, now, id) else {
            return Found::default();
        };
        if entry.stage != Stage::Open || now >= entry.deadline {
            return entry.found(Standing::Ended);
        }
        self.free_slot(entry.deadline);
        entry.deadline = deadline(limit, now);
        self.take_slot(entry.deadline);
        self.remember(limit, now, id, entry);
        entry.found(Standing::Open)
    }

    /// How many slots have timed out since this was last called.
    pub fn take_timed_out(&mut self) -> u32 {
        std::mem::take(&mut self.timed_out)
    }

    pub fn lifetime(&self, now: Micros) -> Micros {
        self.expires.saturating_sub(now)
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.ids.capacity() * BYTES_PER_ID
    }

    fn entry(&self, limit: &Limit, now: Micros, id: ReservationId) -> Option<Entry> {
        let entry = self.ids.get(&id).copied();
        entry.filter(|entry| now < entry.deadline + limit.window)
    }

    fn remember(&mut self, limit: &Limit, now: Micros, id: ReservationId, entry: Entry) {
        if self.ids.len() >= self.prune_at {
            self.ids
                .retain(|_, entry| now < entry.deadline + limit.window);
            if self.ids.len() > self.taken as usize + MAX_ENDED {
                self.ids.retain(|_, entry| entry.holds_slots(now));
            }
            self.prune_at = 2 * self.ids.len() + 1;
            self.ids.shrink_to(self.prune_at);
        }
        self.ids.insert(id, entry);
        self.expires = self.expires.max(entry.deadline + limit.window);
    }

    fn take_slot(&mut self, deadline: Micros) {
        *self.slots.entry(deadline).or_default() += 1;
        self.taken += 1;
    }

    fn free_slot(&mut self, deadline: Micros) {
        if let Some(slots) = self.slots.get_mut(&deadline) {
            *slots -= 1;
            self.taken -= 1;
            if *slots == 0 {
                self.slots.remove(&deadline);
            }
        }
    }
}

fn deadline(limit: &Limit, now: Micros) -> Micros {
    (now + limit.window).next_multiple_of(limit.window / STEPS)
}

/// Slots belong to IDs, so hits that come without one neither take nor free any.
impl Meter for Reservations {
    fn advance(&mut self, _: &Limit, now: Micros) {
        while let Some(first) = self.slots.first_entry()
            && *first.key() <= now
        {
            let slots = first.remove();
            self.taken -= slots;
            self.timed_out += slots;
        }
    }

    fn used(&self, _: &Limit, _: Micros) -> u64 {
        self.taken.into()
    }

    fn take(&mut self, _: &Limit, _: Micros, _: u64) {}

    fn refund(&mut self, _: &Limit, _: Micros, _: u64) {}

    fn undo(&mut self, _: &Limit, _: Micros, _: u64, _: Micros) {}

    fn until_used(&self, _: &Limit, _: Micros, room: u64) -> Micros {
        if u64::from(self.taken) > room {
            RETRY_FOR_A_SLOT
        } else {
            0
        }
    }

    fn reset(&self, _: &Limit, _: Micros, refused_hits: Option<u64>) -> Micros {
        refused_hits.map_or(0, |_| RETRY_FOR_A_SLOT)
    }
}
