//! A TCP relay in front of a store, which fails in the ways that a network does.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::eventually;
use super::process::loopback;

pub struct Relay {
    port: u16,
    switches: Arc<Switches>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Switches {
    target: AtomicU16,
    cut: AtomicBool,
    /// `silence` raises this number, and connections that were opened before then stop relaying.
    generation: AtomicUsize,
    delay: Mutex<Duration>,
}

impl Relay {
    pub async fn to(target: u16) -> Self {
        let listener = TcpListener::bind(loopback(0)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let switches = Arc::new(Switches {
            target: target.into(),
            ..Switches::default()
        });
        let shared = switches.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, shared.clone()));
            }
        });
        Self {
            port,
            switches,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub fn url(&self) -> String {
        format!("redis://{}", loopback(self.port))
    }

    /// New connections go to `target`, as after a change in DNS. Open ones stay where they are.
    pub fn point_to(&self, target: u16) {
        self.switches.target.store(target, SeqCst);
    }

    /// Open connections stay open and carry nothing more, as when a host loses power.
    pub fn silence(&self) {
        self.switches.generation.fetch_add(1, SeqCst);
    }

    /// Each reply is held for this long, as if the store were far away.
    pub fn delay_replies(&self, delay: Duration) {
        *self.switches.delay.lock() = delay;
    }

    /// Closes a connection after a script that names a counter has run, before its reply gets through.
    pub async fn cut_a_reply(&self) {
        self.switches.cut.store(true, SeqCst);
        eventually("a reply to cut", async || !self.switches.cut.load(SeqCst)).await;
    }
}

async fn relay(mut client: TcpStream, switches: Arc<Switches>) -> io::Result<()> {
    let generation = switches.generation.load(SeqCst);
    let silent = || switches.generation.load(SeqCst) != generation;
    let mut server = TcpStream::connect(loopback(switches.target.load(SeqCst))).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let mut script_sent = false;
    let mut held = VecDeque::<(Instant, Vec<u8>)>::new();
    loop {
        while let Some((_, reply)) = held.pop_front_if(|(due, _)| *due <= Instant::now()) {
            client.write_all(&reply).await?;
        }
        let next_due = held.front().map(|(due, _)| *due);
        let (mut request, mut reply) = (Vec::with_capacity(1 << 16), Vec::with_capacity(1 << 16));
        let read = tokio::select! {
            read = client.read_buf(&mut request) => read,
            read = server.read_buf(&mut reply), if !silent() => read,
            () = sleep_until(next_due.unwrap_or_else(Instant::now)), if next_due.is_some() => continue,
        };
        if read? == 0 {
            return Ok(());
        }
        let has = |text: &[u8]| request.windows(text.len()).any(|bytes| bytes == text);
        script_sent |= has(b"hg1:") && !has(b"}t1:");
        // A script that ran answers with a list, and one that did not with an error.
        if reply.starts_with(b"*")
            && std::mem::take(&mut script_sent)
            && switches.cut.swap(false, SeqCst)
        {
            return Ok(());
        }
        if !silent() {
            server.write_all(&request).await?;
            if !reply.is_empty() {
                held.push_back((Instant::now() + *switches.delay.lock(), reply));
            }
        }
    }
}
