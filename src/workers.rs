//! The runtimes that take calls. Each has its own connections to the store, so a call never changes thread.

use std::cell::Cell;
use std::io;

use tokio::runtime::{Builder, Handle};

thread_local! {
    static INDEX: Cell<usize> = const { Cell::new(0) };
}

#[derive(Clone, Debug)]
pub struct Workers(Vec<Handle>);

impl Workers {
    /// Starts a thread with a single-threaded runtime for each. They last as long as the process.
    pub fn start(count: usize) -> io::Result<Self> {
        let start = |index| {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let handle = runtime.handle().clone();
            std::thread::Builder::new().name(format!("worker-{index}")).spawn(move || {
                INDEX.set(index);
                runtime.block_on(std::future::pending::<()>());
            })?;
            Ok(handle)
        };
        (0..count).map(start).collect::<io::Result<_>>().map(Self)
    }

    /// Someone else's runtime, as the only worker.
    pub fn only(runtime: Handle) -> Self {
        Self(vec![runtime])
    }

    pub fn handles(&self) -> &[Handle] {
        &self.0
    }

    /// The position of the worker that runs this thread; 0 on any other.
    pub fn current() -> usize {
        INDEX.get()
    }
}
