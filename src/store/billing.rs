//! A ledger's rows as they are stored, and how a batch of usage is added to them.
//!
//! `valkey/lua/tables.lua` has the twin of [`Row::add`]. Numbers are little-endian.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::time::Micros;

/// A row's field. No other field of a partition has this length.
pub type RowId = [u8; 16];

/// The field of a partition that has the time of its last batch.
pub const WRITTEN_AT: &[u8] = b"t";
/// A partition takes no more new rows than this, so that a flood of made-up clients cannot fill the store.
pub const MAX_ROWS: usize = 250_000;
/// A period's `size` if that is unlimited, and its `first_count` if there is none.
pub const NO_NUMBER: u64 = (1 << 40) - 1;
/// A sum stops here, where Lua's numbers are still exact.
pub const MAX_SUM: i64 = 1 << 52;
const PERIOD_BYTES: usize = 74;

/// One client's periods. Stored: `credit_spent` (7 bytes), the header's length (2), the header, and the periods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Row {
    /// The sum of `from_credit` over all periods, including those that are no longer kept.
    pub credit_spent: i64,
    /// It says who the client is. The store does not look into it.
    pub header: Bytes,
    /// The newest comes first.
    pub periods: Vec<Period>,
}

/// One period of a row, or what is to be added to one. The sums are signed, since a settle can arrive before
/// its reserve. Stored: the fields in this order, with the length of `plan` before it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Period {
    pub start: Micros,
    pub end: Micros,
    /// The time as of which `end`, `size` and `plan` hold.
    pub stamp: Micros,
    pub reset_at: Micros,
    pub size: u64,
    pub used: i64,
    pub from_credit: i64,
    pub overage: i64,
    /// The part of `used` that the quota's counter should hold: what came after the last reset.
    pub counted: i64,
    /// The count that the period had in the form `l1`.
    pub carried: u64,
    /// The least count that a call found before that was carried over. What `carried` has beyond it is in `used`.
    pub first_count: u64,
    /// The highest percentage of the size that has had its event.
    pub announced: u16,
    pub plan: Bytes,
}

/// Which of a row's periods an entry goes to, if none has its start or its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// A new one, which cuts the one before it short.
    Exact = 0,
    /// A new one, which starts when the one before it ends, or at its first call if that is sooner.
    AfterEarlier = 1,
    /// One that it overlaps, or else a new one.
    Overlapping = 2,
    /// One that it overlaps, or else none. It sets only the size and the plan.
    OnlyTerms = 3,
}

/// What one batch adds to one row. Sent: the ID, `keep` and the placement (bytes), `first_at` (7 bytes), the
/// header's length (2), the header, and the period.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub id: RowId,
    /// How many earlier periods the row keeps.
    pub keep: u8,
    pub placement: Placement,
    /// The time of its first call.
    pub first_at: Micros,
    pub header: Bytes,
    pub period: Period,
}

/// Usage that is added once, however often it is sent. A partition keeps each writer's last number in the field
/// `writer`, with the time of that batch (7 bytes each).
#[derive(Clone, Debug)]
pub struct Batch {
    pub writer: [u8; 8],
    /// It counts from 1. So a batch with 0 only asks for the receipt.
    pub number: u64,
    pub time: Micros,
    /// The encoded entries.
    pub entries: Bytes,
}

/// What a partition says to a batch.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    /// The writer's last number, and the time of anyone's last batch, before this one.
    pub last_number: u64,
    pub written_at: Micros,
    /// For each entry, its period as it now is, unless it has none. It is empty unless the partition has the batch.
    pub totals: Vec<Option<Total>>,
}

/// Sent: 1 (byte), `credit_spent` and `earlier_stamp` (7 bytes each), and the period. No total is a byte of 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Total {
    pub credit_spent: i64,
    /// The period's stamp before the entry, or 0 if it is new.
    pub earlier_stamp: Micros,
    pub period: Period,
}

/// Rows in the form `l1`, which copied each counter.
#[derive(Debug, Default)]
pub struct OldLedgerPage {
    /// The header of each is only the client's entries.
    pub rows: Vec<Row>,
    /// The times in which they may have missed calls.
    pub gaps: Vec<(Micros, Micros)>,
    pub next: Option<usize>,
}

impl Period {
    /// What the client is billed.
    pub fn billed(&self) -> u64 {
        (self.used + self.carried.min(self.first_count) as i64).max(0) as u64
    }

    /// What the quota's counter should hold.
    pub fn billed_since_reset(&self) -> u64 {
        let carried = if self.reset_at == 0 {
            self.carried.min(self.first_count)
        } else {
            0
        };
        (self.counted + carried as i64).max(0) as u64
    }

    pub fn add_sums(&mut self, more: &Self) {
        self.used = (self.used + more.used).min(MAX_SUM);
        self.from_credit += more.from_credit;
        self.overage = (self.overage + more.overage).min(MAX_SUM);
    }

    fn add(&mut self, entry: &Entry) {
        let new = &entry.period;
        if new.stamp >= self.stamp {
            (self.stamp, self.size, self.plan) = (new.stamp, new.size, new.plan.clone());
            if entry.placement != Placement::OnlyTerms {
                self.end = new.end;
            }
        }
        if new.reset_at > self.reset_at {
            (self.reset_at, self.counted) = (new.reset_at, 0);
        }
        // Calls that came before a reset may arrive after it.
        if entry.first_at >= self.reset_at {
            self.counted = (self.counted + new.counted).min(MAX_SUM);
        }
        self.add_sums(new);
        self.carried = self.carried.max(new.carried);
        self.first_count = self.first_count.min(new.first_count);
        self.announced = self.announced.max(new.announced);
    }

    fn encode(&self, out: &mut BytesMut) {
        for time in [self.start, self.end, self.stamp, self.reset_at] {
            out.put_uint_le(time, 7);
        }
        out.put_uint_le(self.size, 5);
        for sum in [self.used, self.from_credit, self.overage, self.counted] {
            out.put_int_le(sum, 7);
        }
        for count in [self.carried, self.first_count] {
            out.put_uint_le(count, 5);
        }
        out.put_u16_le(self.announced);
        let plan = &self.plan[..self.plan.len().min(u8::MAX.into())];
        out.put_u8(plan.len() as u8);
        out.put_slice(plan);
    }

    fn decode(bytes: &mut Bytes) -> Option<Self> {
        let mut numbers = take(bytes, PERIOD_BYTES)?;
        Some(Self {
            start: numbers.get_uint_le(7),
            end: numbers.get_uint_le(7),
            stamp: numbers.get_uint_le(7),
            reset_at: numbers.get_uint_le(7),
            size: numbers.get_uint_le(5),
            used: numbers.get_int_le(7),
            from_credit: numbers.get_int_le(7),
            overage: numbers.get_int_le(7),
            counted: numbers.get_int_le(7),
            carried: numbers.get_uint_le(5),
            first_count: numbers.get_uint_le(5),
            announced: numbers.get_u16_le(),
            plan: take(bytes, numbers.get_u8().into())?,
        })
    }
}

impl Row {
    /// The position of the period that an entry goes to, if the row has it.
    fn find(&self, entry: &Entry) -> Option<usize> {
        let new = &entry.period;
        let overlaps = |old: &Period| old.start < new.end && new.start < old.end;
        self.periods.iter().position(|old| {
            old.start == new.start
                || match entry.placement {
                    Placement::Exact => false,
                    Placement::AfterEarlier => old.end == new.end,
                    Placement::Overlapping | Placement::OnlyTerms => overlaps(old),
                }
        })
    }

    /// Ends each period where the next one starts. Usage that arrives late can have given one its old end again.
    pub fn end_overlaps(&mut self) {
        for later in 1..self.periods.len() {
            let next_start = self.periods[later - 1].start;
            let period = &mut self.periods[later];
            if next_start > period.start {
                period.end = period.end.min(next_start);
            }
        }
    }

    /// The total that an entry has already been added to.
    pub fn total(&self, entry: &Entry) -> Option<Total> {
        let period = self.periods[self.find(entry)?].clone();
        Some(Total {
            credit_spent: self.credit_spent,
            earlier_stamp: period.stamp,
            period,
        })
    }

    pub fn add(&mut self, entry: &Entry) -> Option<Total> {
        let position = match self.find(entry) {
            Some(position) => position,
            None if entry.placement == Placement::OnlyTerms => return None,
            None => self.open_period(entry),
        };
        let period = &mut self.periods[position];
        let earlier_stamp = period.stamp;
        period.add(entry);
        let period = period.clone();
        if self.header.is_empty()
            || (position == 0
                && entry.period.stamp >= earlier_stamp
                && entry.placement != Placement::OnlyTerms)
        {
            self.header = entry.header.clone();
        }
        self.credit_spent += entry.period.from_credit;
        self.periods.truncate(usize::from(entry.keep) + 1);
        Some(Total {
            credit_spent: self.credit_spent,
            earlier_stamp,
            period,
        })
    }

    fn open_period(&mut self, entry: &Entry) -> usize {
        let (mut start, end) = (entry.period.start, entry.period.end);
        let later = |old: &&Period| {
            if entry.placement == Placement::Exact {
                old.start > start
            } else {
                old.start > entry.first_at || old.stamp >= end
            }
        };
        let position = self.periods.iter().take_while(later).count();
        match self.periods.get_mut(position) {
            Some(earlier) if entry.placement == Placement::Exact => {
                earlier.end = earlier.end.min(start)
            }
            // After an edit of the rules, a new period can begin while the last is under way.
            Some(earlier) => start = start.max(earlier.end.min(entry.first_at)),
            None => {}
        }
        self.periods.insert(
            position,
            Period {
                start,
                end,
                first_count: NO_NUMBER,
                ..Period::default()
            },
        );
        position
    }

    pub fn encode(&self) -> Bytes {
        let mut out = BytesMut::new();
        out.put_int_le(self.credit_spent, 7);
        out.put_u16_le(self.header.len() as u16);
        out.put_slice(&self.header);
        for period in &self.periods {
            period.encode(&mut out);
        }
        out.freeze()
    }

    pub fn decode(mut bytes: Bytes) -> Option<Self> {
        let mut numbers = take(&mut bytes, 9)?;
        let mut row = Self {
            credit_spent: numbers.get_int_le(7),
            header: take(&mut bytes, numbers.get_u16_le().into())?,
            periods: Vec::new(),
        };
        while !bytes.is_empty() {
            row.periods.push(Period::decode(&mut bytes)?);
        }
        Some(row)
    }
}

impl Entry {
    pub fn encode(&self, out: &mut BytesMut) {
        out.put_slice(&self.id);
        out.put_slice(&[self.keep, self.placement as u8]);
        out.put_uint_le(self.first_at, 7);
        out.put_u16_le(self.header.len() as u16);
        out.put_slice(&self.header);
        self.period.encode(out);
    }

    pub fn decode(bytes: &mut Bytes) -> Option<Self> {
        let id = take(bytes, size_of::<RowId>())?[..].try_into().ok()?;
        let mut numbers = take(bytes, 11)?;
        let placements = [
            Placement::Exact,
            Placement::AfterEarlier,
            Placement::Overlapping,
            Placement::OnlyTerms,
        ];
        Some(Self {
            id,
            keep: numbers.get_u8(),
            placement: *placements.get(usize::from(numbers.get_u8()))?,
            first_at: numbers.get_uint_le(7),
            header: take(bytes, numbers.get_u16_le().into())?,
            period: Period::decode(bytes)?,
        })
    }
}

impl Receipt {
    /// Reads the two numbers (7 bytes each) and the totals.
    pub fn decode(mut bytes: Bytes) -> Option<Self> {
        let mut numbers = take(&mut bytes, 14)?;
        let mut receipt = Self {
            last_number: numbers.get_uint_le(7),
            written_at: numbers.get_uint_le(7),
            totals: Vec::new(),
        };
        while let Ok(has_total) = bytes.try_get_u8() {
            let mut total = None;
            if has_total == 1 {
                let mut numbers = take(&mut bytes, 14)?;
                total = Some(Total {
                    credit_spent: numbers.get_int_le(7),
                    earlier_stamp: numbers.get_uint_le(7),
                    period: Period::decode(&mut bytes)?,
                });
            }
            receipt.totals.push(total);
        }
        Some(receipt)
    }
}

/// The number or the time of 7 bytes at `position` in a field of a partition. It is 0 if there is no such field.
pub fn number_in(value: &[u8], position: usize) -> u64 {
    value
        .get(7 * position..)
        .and_then(|mut rest| rest.try_get_uint_le(7).ok())
        .unwrap_or(0)
}

pub fn field_of(numbers: &[u64]) -> Bytes {
    numbers
        .iter()
        .flat_map(|number| number.to_le_bytes().into_iter().take(7))
        .collect()
}

fn take(bytes: &mut Bytes, length: usize) -> Option<Bytes> {
    (length <= bytes.len()).then(|| bytes.split_to(length))
}
