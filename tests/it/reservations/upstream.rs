//! An application that streams its answers, and knows how many requests it has at once.
//!
//! With `status=N` in its query, a request gets that status and no body. With `crash`, the connection closes before the
//! answer is whole.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;

use crate::support::process::loopback;

#[derive(Default)]
pub struct Upstream {
    /// While this is set, no answer ends.
    pub holds: AtomicBool,
    pub received: AtomicUsize,
    pub most_at_once: AtomicUsize,
    open: Mutex<HashMap<usize, TcpStream>>,
}

impl Upstream {
    pub fn start() -> (Arc<Self>, u16) {
        let listener = TcpListener::bind(loopback(0)).unwrap();
        let (upstream, port) = (
            Arc::<Self>::default(),
            listener.local_addr().unwrap().port(),
        );
        let shared = upstream.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let upstream = shared.clone();
                std::thread::spawn(move || upstream.serve(stream));
            }
        });
        (upstream, port)
    }

    fn serve(&self, mut stream: TcpStream) -> io::Result<()> {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let Some(first) = head.first() else {
            return Ok(());
        };
        stream.set_nonblocking(true)?;
        let number = self.open_request(stream.try_clone()?);
        let (status, crashes) = (status(first), first.contains("crash"));
        if status.is_none() {
            // Without a length, the end of the connection is the end of the answer.
            let length = if crashes {
                "content-length: 1000\r\n"
            } else {
                ""
            };
            write!(
                stream,
                "HTTP/1.1 200 OK\r\nconnection: close\r\n{length}content-type: text/event-stream\r\n\r\ndata: {{}}\n\n"
            )?;
        }
        std::thread::sleep(Duration::from_millis(10));
        while self.holds.load(SeqCst) && is_connected(&stream) {
            std::thread::sleep(Duration::from_millis(2));
        }

        self.open.lock().remove(&number);
        if crashes {
            return Ok(());
        }
        if let Some(status) = status {
            return write!(
                stream,
                "HTTP/1.1 {status} Done\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
            );
        }
        write!(stream, "data: {{\"usage\": {{\"total_tokens\": 42}}}}\n\n")
    }

    /// Each socket is asked whether Envoy has hung up, so the count does not depend on when a thread runs.
    fn open_request(&self, stream: TcpStream) -> usize {
        let mut open = self.open.lock();
        let number = self.received.fetch_add(1, SeqCst);
        open.insert(number, stream);
        open.retain(|_, stream| is_connected(stream));
        self.most_at_once.fetch_max(open.len(), SeqCst);
        number
    }
}

/// The status for this request line, unless its answer is a stream.
fn status(request: &str) -> Option<&str> {
    match request.split_once("status=") {
        Some((_, rest)) => rest.get(..3),
        None if request.contains("password=right") => Some("200"),
        None => request.contains("/login").then_some("401"),
    }
}

fn is_connected(stream: &TcpStream) -> bool {
    stream
        .peek(&mut [0])
        .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}
