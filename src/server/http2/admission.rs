//! Lets a connection's bytes through to `h2` a turn at a time, and sheds calls that have waited too long.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::scanner::{Scanned, Scanner};
use crate::server::connections::Link;

/// After this many bytes, other connections and the store get their turn. Longer turns save a few writes, but under
/// overload they keep the store's replies waiting until most calls miss their deadlines.
const BYTES_PER_TURN: usize = 3 << 10;
const BYTES_PER_READ: usize = 4 << 10;
/// The most bytes that a turn may read, including those of shed calls, which cost little to skip.
const MAX_READ_PER_TURN: usize = 32 * BYTES_PER_READ;
/// A call is shed once it has waited in the socket for its timeout divided by this.
const TIMEOUT_DIVISOR: u32 = 5;
/// A call's own timeout is unknown until `h2` has read it, so the longest timeout of recent calls is used
/// instead. Those calls are sampled this many at a time.
const CALLS_PER_SAMPLE: u64 = 1024;

/// The state that [`Admission`] shares with its connection's task, which cannot reach it inside `h2`.
pub struct Turns {
    is_over: AtomicBool,
    has_filled_a_read: AtomicBool,
    calls: AtomicU64,
    /// The longest timeouts of the current sample of calls and of the one before, in microseconds.
    longest_timeouts: [AtomicU64; 2],
}

impl Default for Turns {
    fn default() -> Self {
        Self {
            is_over: AtomicBool::new(false),
            has_filled_a_read: AtomicBool::new(false),
            calls: AtomicU64::new(0),
            longest_timeouts: [0, 0].map(AtomicU64::new),
        }
    }
}

impl Turns {
    /// Whether the connection has used up its turn. Reads are then pending without a waker, so the task
    /// must call [`Turns::begin_next`] and poll again.
    pub fn is_over(&self) -> bool {
        self.is_over.load(Relaxed)
    }

    /// Whether the peer has ever sent a whole read's worth of bytes within one turn.
    pub fn has_filled_a_read(&self) -> bool {
        self.has_filled_a_read.load(Relaxed)
    }

    pub fn begin_next(&self) {
        self.is_over.store(false, Relaxed);
    }

    /// Records a call's timeout. A call without one counts as endless, so nothing is shed while it is recent.
    pub fn note_call(&self, timeout: Option<Duration>) {
        let [current, previous] = &self.longest_timeouts;
        let calls = self.calls.load(Relaxed) + 1;
        self.calls.store(calls, Relaxed);
        if calls.is_multiple_of(CALLS_PER_SAMPLE) {
            previous.store(current.swap(0, Relaxed), Relaxed);
        }
        let micros = timeout
            .and_then(|timeout| timeout.as_micros().try_into().ok())
            .unwrap_or(u64::MAX);
        current.store(current.load(Relaxed).max(micros), Relaxed);
    }

    fn is_late(&self, queue_delay: Duration) -> bool {
        let [current, previous] = &self.longest_timeouts;
        let timeout = Duration::from_micros(current.load(Relaxed).max(previous.load(Relaxed)));
        !timeout.is_zero() && queue_delay > timeout / TIMEOUT_DIVISOR
    }
}

/// Wraps a connection, ends each turn after a fixed number of bytes, and runs the [`Scanner`] on them.
pub struct Admission<IO> {
    io: IO,
    link: Arc<Link>,
    turns: Arc<Turns>,
    scanner: Scanner,
    scanned: Scanned,
    /// How much of `scanned.passed` `h2` has taken.
    taken: usize,
    /// Part of `scanned.replies` may have been written. The rest must go before `h2` writes again, or
    /// their frames would be mixed up.
    is_replying: bool,
    passed_in_turn: usize,
    read_in_turn: usize,
    shed_calls: prometheus::IntCounter,
}

impl<IO> Admission<IO> {
    pub fn new(
        io: IO,
        link: Arc<Link>,
        turns: Arc<Turns>,
        shed_calls: prometheus::IntCounter,
    ) -> Self {
        Self {
            io,
            link,
            turns,
            scanner: Scanner::new(),
            scanned: Scanned::default(),
            taken: 0,
            is_replying: false,
            passed_in_turn: 0,
            read_in_turn: 0,
            shed_calls,
        }
    }

    fn end_turn(&mut self) {
        self.passed_in_turn = 0;
        self.read_in_turn = 0;
    }
}

impl<IO: AsyncRead + Unpin> AsyncRead for Admission<IO> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        while this.taken == this.scanned.passed.len() {
            if this.passed_in_turn >= BYTES_PER_TURN || this.read_in_turn >= MAX_READ_PER_TURN {
                this.end_turn();
                this.turns.is_over.store(true, Relaxed);
            }
            if this.turns.is_over() {
                return Poll::Pending;
            }
            let mut chunk = [std::mem::MaybeUninit::uninit(); BYTES_PER_READ];
            let mut chunk = ReadBuf::uninit(&mut chunk);
            if Pin::new(&mut this.io)
                .poll_read(context, &mut chunk)?
                .is_pending()
            {
                this.end_turn();
                return Poll::Pending;
            }
            if chunk.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }

            this.scanned.passed.clear();
            this.taken = 0;
            let is_late = this.turns.is_late(this.link.queue_delay());
            this.scanner
                .scan(chunk.filled(), is_late, &mut this.scanned);
            if this.scanned.shed_calls > 0 {
                this.shed_calls
                    .inc_by(std::mem::take(&mut this.scanned.shed_calls));
            }
            if this.scanned.is_past_a_head {
                this.link.expect_head();
            }
            this.passed_in_turn += this.scanned.passed.len();
            this.read_in_turn += chunk.filled().len();
            if this.read_in_turn >= BYTES_PER_READ {
                this.turns.has_filled_a_read.store(true, Relaxed);
            }
        }
        let available = &this.scanned.passed[this.taken..];
        let length = available.len().min(buffer.remaining());
        buffer.put_slice(&available[..length]);
        this.taken += length;
        Poll::Ready(Ok(()))
    }
}

impl<IO: AsyncWrite + Unpin> Admission<IO> {
    fn poll_finish_replying(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.is_replying && !self.scanned.replies.is_empty() {
            let written =
                ready!(Pin::new(&mut self.io).poll_write(context, &self.scanned.replies))?;
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.scanned.replies.drain(..written);
        }
        self.is_replying = false;
        Poll::Ready(Ok(()))
    }
}

impl<IO: AsyncWrite + Unpin> AsyncWrite for Admission<IO> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_finish_replying(context))?;
        Pin::new(&mut self.io).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_finish_replying(context))?;
        Pin::new(&mut self.io).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    /// `h2` flushes each time that it is polled, and only between frames, so refusals are written here.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_replying = true;
        ready!(self.poll_finish_replying(context))?;
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}
