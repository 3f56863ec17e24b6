//! Work that no caller waits for. All of it is tracked, so that the drain can wait for it.

use std::sync::LazyLock;

use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::workers;

/// Clones share their tasks.
#[derive(Clone)]
pub struct Tasks {
    tracker: TaskTracker,
    stopping: CancellationToken,
    home: Home,
}

/// Where the background loops run.
#[derive(Clone)]
enum Home {
    Runtime(Handle),
    /// A thread that is started when it is first needed, for a program that may have no runtime.
    OwnThread,
    /// A simulation has no background. It takes each step itself.
    Nowhere,
}

static OWN_THREAD: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = workers::runtime().expect("the system can make a runtime");
    let handle = runtime.handle().clone();
    std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    handle
});

impl Tasks {
    pub fn on(runtime: Handle) -> Self {
        Self::new(Home::Runtime(runtime))
    }

    pub fn on_own_thread() -> Self {
        Self::new(Home::OwnThread)
    }

    pub fn without_background() -> Self {
        Self::new(Home::Nowhere)
    }

    fn new(home: Home) -> Self {
        Self {
            tracker: TaskTracker::new(),
            stopping: CancellationToken::new(),
            home,
        }
    }

    /// Starts a loop. It is dropped at its next wait once the drain has begun.
    pub fn keep_running(&self, work: impl Future<Output = ()> + Send + 'static) {
        if !matches!(self.home, Home::Nowhere) {
            let work = self.stopping.clone().run_until_cancelled_owned(work);
            self.tracker.spawn_on(work, self.runtime());
        }
    }

    /// Starts work that ends by itself, on this thread's runtime if it has one.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        let runtime = Handle::try_current().unwrap_or_else(|_| self.runtime().clone());
        self.tracker.spawn_on(work, &runtime)
    }

    /// Starts work that must go on even if its caller hangs up. The result waits for it until `deadline`.
    /// Work that needs no wait, as on the memory store, is done here and now.
    pub fn finish<T, Work>(
        &self,
        deadline: Option<Instant>,
        work: Work,
    ) -> impl Future<Output = Option<T>> + use<T, Work>
    where
        T: Send + 'static,
        Work: Future<Output = T> + Send + 'static,
    {
        let mut work = Box::pin(work);
        let _context = match (&self.home, Handle::try_current()) {
            (Home::Runtime(runtime), Err(_)) => Some(runtime.enter()),
            _ => None,
        };
        let started = (&mut work).now_or_never().ok_or_else(|| self.spawn(work));
        async move {
            match (started, deadline) {
                (Ok(output), _) => Some(output),
                (Err(task), Some(deadline)) => timeout_at(deadline, task).await.ok()?.ok(),
                (Err(task), None) => task.await.ok(),
            }
        }
    }

    /// Whether the drain has begun, so that nothing should be tried again.
    pub fn is_stopping(&self) -> bool {
        self.stopping.is_cancelled()
    }

    /// Ends the loops, and waits for all other work.
    pub async fn drain(&self) {
        self.stopping.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }

    fn runtime(&self) -> &Handle {
        match &self.home {
            Home::Runtime(runtime) => runtime,
            Home::OwnThread | Home::Nowhere => &OWN_THREAD,
        }
    }
}
