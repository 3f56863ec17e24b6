//! Counts and bounds the memory that calls hold, from a body's first byte until the answer is written.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

use super::Link;
use crate::memory_limit::MemoryLimit;

/// The memory that every call needs for its stream, its task and its decision.
const BYTES_PER_CALL: usize = 2048;
/// The memory that one decoded descriptor or entry needs, with its part of the decision and the answer.
const BYTES_PER_OBJECT: usize = 320;
/// A call that holds more than this is large. That is a body of about 10 KB, or 45 descriptors.
const LARGE_CALL: usize = 32 << 10;
/// A connection may always hold one call of this size, so that nothing can keep a probe out.
const ALWAYS_ALLOWED: usize = 4096;

/// Estimates the memory of a call whose body has `length` bytes and `objects` descriptors and entries.
/// The body counts three times, because it is held raw and decoded, and the answer may repeat it.
pub fn call_bytes(length: usize, objects: usize) -> usize {
    BYTES_PER_CALL + 3 * length + BYTES_PER_OBJECT * objects
}

pub fn is_large(call_bytes: usize) -> bool {
    call_bytes > LARGE_CALL
}

/// Why a call is turned away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Busy {
    #[error("the server is receiving too many large requests")]
    LargeCalls,
    #[error(
        "the server is short of memory, and this connection has too many calls open or answers unread"
    )]
    ThisConnection,
}

/// Small and large calls have separate pools, so that large ones cannot crowd small ones out.
pub struct Budget {
    small: Pool,
    large: Pool,
    connections: AtomicUsize,
    turned_away: prometheus::IntCounter,
}

struct Pool {
    held: AtomicUsize,
    size: usize,
}

impl Budget {
    pub fn new(memory: MemoryLimit, turned_away: prometheus::IntCounter) -> Self {
        let pool = |size| Pool {
            held: AtomicUsize::new(0),
            size,
        };
        Self {
            small: pool(memory.small_call_bytes()),
            large: pool(memory.large_call_bytes()),
            connections: AtomicUsize::new(0),
            turned_away,
        }
    }

    pub fn held(&self) -> usize {
        self.small.held.load(Relaxed) + self.large.held.load(Relaxed)
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Relaxed)
    }

    pub fn connection_opened(&self) {
        self.connections.fetch_add(1, Relaxed);
    }

    pub fn connection_closed(&self) {
        self.connections.fetch_sub(1, Relaxed);
    }

    fn pool(&self, bytes: usize) -> &Pool {
        if is_large(bytes) {
            &self.large
        } else {
            &self.small
        }
    }

    /// Checks whether a connection may take `bytes` more.
    fn check(&self, bytes: usize, held_by_connection: usize) -> Result<(), Busy> {
        let Pool { held, size } = self.pool(bytes);
        let held = held.load(Relaxed);
        if is_large(bytes) {
            // A request within the limits on input is served when it is alone, however small the pool.
            return if held == 0 || held + bytes <= *size {
                Ok(())
            } else {
                Err(Busy::LargeCalls)
            };
        }
        // The last quarter is shared out evenly, so the connections that filled the rest get none of it.
        let reserve = size / 4;
        if held + bytes <= size - reserve {
            return Ok(());
        }
        let share = (reserve / self.connections().max(1)).max(ALWAYS_ALLOWED);
        if held_by_connection + bytes <= share {
            Ok(())
        } else {
            Err(Busy::ThisConnection)
        }
    }
}

/// Reserves bytes of the budget until it is dropped.
pub struct Permit {
    link: Arc<Link>,
    bytes: usize,
}

impl Permit {
    pub fn empty(link: Arc<Link>) -> Self {
        Self { link, bytes: 0 }
    }

    /// Makes this a permit for at least `bytes`. If that fails, it holds nothing.
    pub fn grow_to(&mut self, bytes: usize) -> Result<(), Busy> {
        if bytes <= self.bytes {
            return Ok(());
        }
        self.set(0);
        let budget = &self.link.budget;
        if let Err(busy) = budget.check(bytes, self.link.held()) {
            budget.turned_away.inc();
            return Err(busy);
        }
        self.set(bytes);
        Ok(())
    }

    /// Ties this permit to an answer's bytes, so that it lasts until they have been written.
    pub fn into_answer(mut self, answer: impl AsRef<[u8]> + Send + 'static) -> Result<Bytes, Busy> {
        let bytes = BYTES_PER_CALL + answer.as_ref().len();
        let large = &self.link.budget.large;
        // An answer that is larger than its request, such as a scrape, may overdraw the pool by half. A small pool can
        // be overdrawn already, by one request of the largest size.
        if is_large(bytes)
            && bytes > self.bytes
            && large.held.load(Relaxed)
                > large.size.max(call_bytes(crate::server::body::MAX_BODY, 0)) + large.size / 2
        {
            self.link.budget.turned_away.inc();
            return Err(Busy::LargeCalls);
        }
        if bytes > self.bytes || (is_large(self.bytes) && is_large(bytes)) {
            self.set(bytes);
        } else if is_large(self.bytes) {
            // A large call's small answer stays in the large pool, since the small one may have no room.
            self.set(LARGE_CALL + 1);
        }
        self.link.answer_made();
        Ok(Bytes::from_owner(Answer {
            answer,
            permit: self,
        }))
    }

    fn set(&mut self, bytes: usize) {
        let budget = &self.link.budget;
        if self.bytes > 0 {
            budget.pool(self.bytes).held.fetch_sub(self.bytes, Relaxed);
            self.link.held.fetch_sub(self.bytes, Relaxed);
        }
        if bytes > 0 {
            budget.pool(bytes).held.fetch_add(bytes, Relaxed);
            self.link.held.fetch_add(bytes, Relaxed);
        }
        self.bytes = bytes;
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// An answer that its connection has not written yet. `h2` reports a write only by dropping the bytes, so the
/// drop is how the connection learns that its peer is reading.
struct Answer<T> {
    answer: T,
    permit: Permit,
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for Answer<T> {
    fn as_ref(&self) -> &[u8] {
        self.answer.as_ref()
    }
}

impl<T> Drop for Answer<T> {
    fn drop(&mut self) {
        self.permit.link.answer_written();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn links(count: usize) -> Vec<Arc<Link>> {
        let budget = Arc::new(Budget::new(
            MemoryLimit::MIN,
            prometheus::IntCounter::new("n", "n").unwrap(),
        ));
        budget.connections.store(count, Relaxed);
        (0..count)
            .map(|_| Arc::new(Link::new(budget.clone())))
            .collect()
    }

    fn permit(link: &Arc<Link>, bytes: usize) -> Result<Permit, Busy> {
        let mut permit = Permit::empty(link.clone());
        permit.grow_to(bytes).map(|()| permit)
    }

    fn all_it_can_get(link: &Arc<Link>, bytes: usize) -> Vec<Permit> {
        std::iter::from_fn(|| permit(link, bytes).ok()).collect()
    }

    #[test]
    fn greedy_connections_leave_room_for_a_modest_one() {
        let links = links(50);
        let (modest, greedy) = links.split_first().unwrap();
        let taken: Vec<_> = greedy
            .iter()
            .flat_map(|link| [3000, 1 << 20].map(|bytes| all_it_can_get(link, bytes)))
            .collect();
        let memory = MemoryLimit::MIN;
        assert!(modest.budget.held() <= memory.small_call_bytes() + memory.large_call_bytes());
        assert_eq!(permit(&greedy[0], 3000).err(), Some(Busy::ThisConnection));
        assert_eq!(permit(modest, 1 << 20).err(), Some(Busy::LargeCalls));
        assert_eq!(all_it_can_get(modest, 3000).len(), 10);
        drop(taken);
        assert_eq!(modest.budget.held(), 0);
    }

    #[test]
    fn the_largest_request_is_served_alone_under_the_smallest_limit() {
        let link = &links(1)[0];
        assert_eq!(
            all_it_can_get(link, call_bytes(4 << 20, 1024 * 65)).len(),
            1
        );
    }

    #[test]
    fn an_answer_is_held_until_its_bytes_are_dropped() {
        let link = &links(1)[0];
        let answer = permit(link, 1 << 20)
            .unwrap()
            .into_answer(vec![0; 100_000])
            .unwrap();
        assert_eq!(link.budget.held(), 100_000 + BYTES_PER_CALL);
        drop(answer);
        assert_eq!(link.budget.held(), 0);
    }
}
