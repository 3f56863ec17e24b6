//! The reply of `lua/sums.lua` and `lua/takes.lua`. Both return what each fixed window held before the batch,
//! and the readings are worked out here. `lua/sums.lua` has the layout.

use bytes::{Buf, Bytes};

use super::job::{Job, Keys};
use super::script::{Decoded, Unusable};
use crate::algorithm::FixedWindow;
use crate::store::evaluate::replay_on_windows;
use crate::time::Micros;

const END_BYTES: usize = 7;
const COUNT_BYTES: usize = 5;

/// The result of each job, or `None` if the reply is not these scripts'.
pub fn decode(jobs: &[Job], keys: &Keys, mut reply: Bytes) -> Option<Vec<Decoded>> {
    if reply.is_empty() {
        return Some(vec![Err((0, Unusable::NotLocal)); jobs.len()]);
    }
    if reply.len() < size_of::<f64>() + keys.counters * (END_BYTES + COUNT_BYTES) {
        return None;
    }
    let at = reply.get_f64_le() as Micros;
    let window = |_| FixedWindow {
        end: reply.get_uint_le(END_BYTES),
        count: reply.get_uint_le(COUNT_BYTES),
    };
    let mut windows: Vec<_> = (0..keys.counters).map(window).collect();
    let mut unusable = Vec::new();
    while !reply.is_empty() {
        let position = usize::from(reply.try_get_u16_le().ok()?).checked_sub(1)?;
        let reason = Unusable::from_number(reply.try_get_u8().ok()?.into())?;
        unusable.push((position, reason));
    }
    let results = keys.by_job(jobs).map(|(job, positions)| {
        // The job's other keys may have been charged either way, and later jobs must see that.
        let readings = replay_on_windows(&job.checks, positions, &mut windows, at);
        let own = unusable
            .iter()
            .find(|(position, _)| positions.contains(position));
        own.copied().map_or(Ok(readings), Err)
    });
    Some(results.collect())
}
