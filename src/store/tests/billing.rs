//! Seeded random batches of usage, which the Lua and the Rust must add alike.

use bytes::{Bytes, BytesMut};
use fastrand::Rng;

use super::servers::{REDIS, STRICT, VALKEY};
use super::*;
use crate::store::billing::{self, Batch, Entry, NO_NUMBER, Placement};

fn random_entry(random: &mut Rng) -> Entry {
    let start = START + random.u64(..8) * HOUR;
    let stamp = start + random.u64(..HOUR);
    let placements = [
        Placement::Exact,
        Placement::AfterEarlier,
        Placement::AfterEarlier,
        Placement::Overlapping,
        Placement::OnlyTerms,
    ];
    Entry {
        id: [random.u8(..3); 16],
        keep: 2,
        placement: random.choice(placements).unwrap(),
        first_at: stamp - random.u64(..MINUTE),
        header: "h".repeat(random.usize(1..4)).into(),
        period: billing::Period {
            start,
            end: start + random.u64(1..3) * HOUR,
            stamp,
            reset_at: if random.u8(..10) == 0 { stamp } else { 0 },
            size: random.u64(..=NO_NUMBER),
            used: random.i64(-50..1_000_000_000_000),
            from_credit: random.i64(-5..5),
            overage: random.i64(-5..5),
            counted: random.i64(-5..50),
            carried: random.u64(..20),
            first_count: random.u64(..=NO_NUMBER),
            announced: random.u16(..200),
            plan: "p".repeat(random.usize(..3)).into(),
        },
    }
}

async fn contents(rig: &Rig, table: &str) -> Vec<Field> {
    let mut fields = Vec::new();
    rig.store
        .tables
        .visit(table, |field| fields.push(field))
        .await
        .unwrap();
    fields.sort();
    fields
}

#[tokio::test]
async fn batches_are_added_alike_and_once_each() {
    for program in [VALKEY, REDIS, STRICT] {
        let (lua, rust) = (Rig::on(program).await, Rig::memory());
        for seed in 0..20 {
            let (mut random, table, mut last) =
                (Rng::with_seed(seed), format!("rows {seed}"), 0_u64);
            for step in 0..30 {
                let mut entries = BytesMut::new();
                for _ in 0..random.usize(1..5) {
                    random_entry(&mut random).encode(&mut entries);
                }
                let number = random
                    .choice([last + 1, last + 1, last + 1, last, last + 2, 0])
                    .unwrap();
                let batch = Batch {
                    writer: [7; 8],
                    number,
                    time: START + step,
                    entries: Bytes::from(entries),
                };
                let before = contents(&lua, &table).await;
                let receipt = lua.store.tables.bill(&table, batch.clone()).await.unwrap();
                assert_eq!(
                    receipt,
                    rust.store.tables.bill(&table, batch).await.unwrap(),
                    "seed {seed}, step {step}"
                );
                assert_eq!(receipt.last_number, last);
                let after = contents(&lua, &table).await;
                assert_eq!(
                    after,
                    contents(&rust, &table).await,
                    "seed {seed}, step {step}"
                );
                assert_eq!(after != before, number == last + 1);
                last += u64::from(number == last + 1);
            }
        }
    }
}
