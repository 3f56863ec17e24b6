//! One gRPC connection, from its HTTP/2 handshake to its end.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{sleep, timeout};

use super::unary::{self, Request, Respond};
use super::{Method, Service};
use crate::server::access::Peer;
use crate::server::body::READ_TIMEOUT;
use crate::server::connections::Link;
use crate::server::http2::{Admission, Turns};
use crate::workers::Workers;

const MAX_STREAMS: u32 = 4096;
const WINDOW: u32 = 1 << 20;
const MAX_HEADER_BYTES: u32 = 64 << 10;
/// After a pause, Envoy has timed out and reset every call that it sent meanwhile. By default, h2
/// treats more than 20 such resets as an attack, and closes the connection.
const MAX_EARLY_RESETS: usize = 16_384;
/// `h2` keeps room for the most streams that a connection has ever had open. Each takes about this much.
const BYTES_PER_STREAM: usize = 576;
/// Room for this many streams is part of what every connection takes.
const USUAL_STREAMS: usize = 16;
/// The read buffers of a connection grow by about this much once it has sent enough to fill a read.
const FULL_READ_BUFFERS: usize = 20 << 10;
struct Connection<'a, S> {
    service: &'a Service,
    link: Arc<Link>,
    peer: Peer,
    turns: Arc<Turns>,
    most_streams: usize,
    h2: h2::server::Connection<Admission<S>, Bytes>,
}

pub async fn serve(
    service: &Service,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    link: Arc<Link>,
    peer: Peer,
) -> anyhow::Result<()> {
    let turns = Arc::<Turns>::default();
    let shed_calls = service.app.metrics.turned_away_for_overload.clone();
    let stream = Admission::new(stream, link.clone(), turns.clone(), shed_calls);
    let handshake = h2::server::Builder::new()
        .max_concurrent_streams(MAX_STREAMS)
        .initial_window_size(WINDOW)
        .initial_connection_window_size(4 * WINDOW)
        .max_header_list_size(MAX_HEADER_BYTES)
        .max_pending_accept_reset_streams(MAX_EARLY_RESETS)
        .handshake(stream);
    let h2 = timeout(READ_TIMEOUT, handshake).await??;
    let retiring = link.retiring.clone();
    let mut connection = Connection {
        service,
        link,
        peer,
        turns,
        most_streams: 0,
        h2,
    };

    // The jitter keeps connections that were opened together from all closing together.
    let age = service
        .settings
        .max_connection_age
        .mul_f64(0.9 + 0.2 * fastrand::f64());
    let retirement = pin!(
        service
            .app
            .stop
            .run_until_cancelled(sleep_forever_if_zero(age))
    );
    tokio::select! {
        biased;
        _ = retirement => {}
        () = retiring.cancelled() => {}
        closed = connection.take_calls() => return closed,
    }

    // The first GOAWAY still accepts calls that are on their way. h2 sends the final one once the peer has
    // seen the first.
    connection.h2.graceful_shutdown();
    tokio::select! {
        closed = connection.take_calls() => closed,
        () = sleep_forever_if_zero(service.settings.max_connection_age_grace) => Ok(()),
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Connection<'_, S> {
    /// Returns when the connection closes. No accepted call is lost if this is dropped.
    async fn take_calls(&mut self) -> anyhow::Result<()> {
        let mut calls = Vec::new();
        loop {
            // `poll_accept` also writes any answers that are ready. All waiting calls are accepted before any
            // is answered, so that their answers leave in one write.
            let is_open = poll_fn(|context| {
                loop {
                    match self.h2.poll_accept(context)? {
                        Poll::Ready(Some(call)) => calls.push(call),
                        Poll::Ready(None) => return Poll::Ready(Ok(false)),
                        Poll::Pending if calls.is_empty() && !self.turns.is_over() => {
                            return Poll::Pending;
                        }
                        Poll::Pending => return Poll::Ready(Ok::<_, h2::Error>(true)),
                    }
                }
            });
            if !is_open.await? {
                return Ok(());
            }
            self.report_growth(calls.len());
            if calls.is_empty() {
                // The turn is over and its calls have been dispatched, so other connections go next.
                Workers::yield_to_others().await;
                self.turns.begin_next();
            }
            for call in calls.drain(..) {
                self.dispatch(call);
            }
        }
    }

    /// Tells the registry how far this connection's buffers have grown, since they never shrink.
    fn report_growth(&mut self, new_calls: usize) {
        self.most_streams = self.most_streams.max(self.link.open_calls() + new_calls);
        // The room for streams doubles each time that it runs out.
        let room = self
            .most_streams
            .min(MAX_STREAMS as usize)
            .next_power_of_two();
        let mut bytes = room.saturating_sub(USUAL_STREAMS) * BYTES_PER_STREAM;
        if self.turns.has_filled_a_read() {
            bytes += FULL_READ_BUFFERS;
        }
        self.service.app.connections.note_growth(&self.link, bytes);
    }

    fn dispatch(&mut self, (request, mut respond): (Request, Respond)) {
        if let Some(status) = http_error(&request) {
            let mut response = http::Response::new(());
            *response.status_mut() = status;
            // Sending fails only if the caller has gone.
            let _ = respond.send_response(response, true);
            return;
        }
        let timeout = unary::timeout(request.headers());
        self.turns.note_call(timeout);
        let Some(method) = Method::from_path(request.uri().path()) else {
            let stop = self.service.app.stop.clone();
            return self
                .service
                .standard
                .start(&self.link, (request, respond), stop);
        };
        let app = self.service.app.clone();
        unary::start(
            app,
            &self.link,
            &self.peer,
            method,
            timeout,
            (request, respond),
        );
    }
}

/// The status for a request that is not gRPC, which a browser or a probe may have sent.
fn http_error(request: &Request) -> Option<StatusCode> {
    let content_type = request.headers().get(CONTENT_TYPE);
    if !content_type.is_some_and(|given| given.as_bytes().starts_with(b"application/grpc")) {
        Some(StatusCode::UNSUPPORTED_MEDIA_TYPE)
    } else if request.method() != http::Method::POST {
        Some(StatusCode::METHOD_NOT_ALLOWED)
    } else {
        None
    }
}

/// A duration of zero means no limit, so the sleep never ends.
async fn sleep_forever_if_zero(duration: Duration) {
    if duration.is_zero() {
        std::future::pending().await
    } else {
        sleep(duration).await
    }
}
