//! One call of `ShouldRateLimit` or of `headgate.v1`. These are framed here, because tonic's layers cost more than a decision.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::{FutureExt, StreamExt, stream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue};
use tokio::time::Instant;
use tonic::Status;
use tonic::metadata::MetadataValue;

use super::Method;
use super::direct::{self, decode};
use super::framing::{PREFIX, frame, framed_length, gunzip, gunzipped_length, parse_timeout};
use crate::server::access::{Endpoint, Peer, Permission, Refusal};
use crate::server::app::App;
use crate::server::body::{self, BodyError, MAX_BODY};
use crate::server::connections::{Link, Permit, call_bytes};
use crate::server::protobuf::only_asks;
use crate::server::rls;
use crate::server::trace::Trace;

pub type Request = http::Request<h2::RecvStream>;
pub type Respond = h2::server::SendResponse<Bytes>;

const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const GRPC_ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
const GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

/// What a call keeps of its head.
#[derive(Clone, Copy)]
struct Asked {
    method: Method,
    deadline: Option<Instant>,
    is_gzip: bool,
}

pub fn timeout(headers: &HeaderMap) -> Option<Duration> {
    parse_timeout(headers.get(GRPC_TIMEOUT)?.as_bytes())
}

/// Answers the call at once if it can, as with the memory store, and otherwise in a task.
pub fn start(
    app: Arc<App>,
    link: &Arc<Link>,
    peer: &Peer,
    method: Method,
    timeout: Option<Duration>,
    (request, mut respond): (Request, Respond),
) {
    let (start, (head, body)) = (Instant::now(), request.into_parts());
    let asked = Asked {
        method,
        // The last quarter of the caller's time is for the answer to travel.
        deadline: timeout
            .map(|timeout| start + (timeout - timeout / 4).saturating_sub(link.queue_delay())),
        is_gzip: head
            .headers
            .get(GRPC_ENCODING)
            .is_some_and(|encoding| encoding == "gzip"),
    };
    let admitted = app
        .access
        .admit(Endpoint::of_rpc(method), peer, &head.headers);
    let mut trace = Trace::start(&app, method.full_name(), &head.headers);
    let will_wait = app.limiter.store.is_shared();
    let permit = Permit::empty(link.clone());

    let mut call = Box::pin(async move {
        // The work of a caller that hangs up is dropped, so that it leaves its queue and is not sent.
        let answer = tokio::select! {
            biased;
            answer = answer(&app, asked, admitted, body, permit, &mut trace) => answer,
            _ = poll_fn(|context| respond.poll_reset(context)) => Err(Status::cancelled("the caller hung up")),
        };
        if let Err(status) = &answer {
            trace.fail(status.message());
        }
        // Sending fails only if the caller has gone.
        let _ = send(respond, answer);
        app.metrics.methods[method as usize].answered(start.elapsed());
    });
    if will_wait || (&mut call).now_or_never().is_none() {
        tokio::spawn(call);
    }
}

async fn answer(
    app: &Arc<App>,
    asked: Asked,
    admitted: Result<Permission, Refusal>,
    body: h2::RecvStream,
    mut permit: Permit,
    trace: &mut Trace,
) -> Result<Bytes, Status> {
    let permission = admitted?;
    let mut message = read(body, &mut permit).await?;
    let is_compressed = message[0] != 0;
    message.advance(PREFIX);
    if is_compressed {
        message = Box::pin(decompress(app, asked, message, &mut permit)).await?;
    }
    let objects = asked.method.count_items(&message)?;
    permit
        .grow_to(call_bytes(message.len(), objects))
        .inspect_err(|_| {
            // Envoy does not send a settle or a report again.
            if asked.method == Method::ShouldRateLimit && !only_asks(&message) {
                app.limiter.ledgers.note_turned_away();
            }
        })?;
    let answer = if app.is_large(message.len(), objects) || asked.method.is_listing() {
        let (shared, mut moved) = (app.clone(), std::mem::take(trace));
        let work = async move {
            (
                decide(&shared, asked, &permission, message, &mut moved).await,
                moved,
            )
        };
        let (answer, returned) = Box::pin(app.workers.run_large(work)).await;
        *trace = returned;
        answer?
    } else {
        decide(app, asked, &permission, message, trace).await?
    };
    Ok(permit.into_answer(answer)?)
}

async fn decide(
    app: &App,
    asked: Asked,
    permission: &Permission,
    message: Bytes,
    trace: &mut Trace,
) -> Result<Vec<u8>, Status> {
    if asked.method != Method::ShouldRateLimit {
        // The box keeps this larger future out of the common one.
        return Box::pin(direct::answer(
            app,
            asked.method,
            permission,
            message,
            asked.deadline,
            trace,
        ))
        .await;
    }
    let request = decode(app, permission, message)?;
    Ok(frame(
        &rls::decide(app, &request, asked.deadline, trace).await?,
    ))
}

/// Reads the one message of a request, with its prefix.
async fn read(body: h2::RecvStream, permit: &mut Permit) -> Result<Bytes, Status> {
    let mut chunks = super::chunks(body);
    let first = chunks.next().now_or_never().flatten();
    let declared = match &first {
        Some(Ok(chunk)) => framed_length(chunk),
        _ => None,
    };
    let framed = match first {
        // A small message usually arrives whole, together with its headers.
        Some(Ok(chunk)) if declared == Some(chunk.len()) => chunk,
        first => {
            let declared = declared
                .filter(|&length| length <= PREFIX + MAX_BODY)
                .unwrap_or(0);
            Box::pin(body::read(
                stream::iter(first).chain(chunks),
                declared,
                PREFIX + MAX_BODY,
                permit,
            ))
            .await?
        }
    };
    if framed_length(&framed) != Some(framed.len()) {
        return Err(Status::invalid_argument(
            "the request is not one whole gRPC message",
        ));
    }
    Ok(framed)
}

/// Room for the whole message is taken first, and a large one is unpacked where it delays no small call.
async fn decompress(
    app: &App,
    asked: Asked,
    message: Bytes,
    permit: &mut Permit,
) -> Result<Bytes, Status> {
    if !asked.is_gzip {
        let mut status = Status::unimplemented("a request can be compressed only with gzip");
        status.metadata_mut().insert(
            "grpc-accept-encoding",
            MetadataValue::from_static("gzip,identity"),
        );
        return Err(status);
    }
    let length = gunzipped_length(&message);
    if length > MAX_BODY {
        return Err(BodyError::TooLarge.into());
    }
    permit.grow_to(call_bytes(length, 0))?;
    let unpacked = if app.is_large(length.max(message.len()), 0) {
        app.workers.run_large(async move { gunzip(&message) }).await
    } else {
        gunzip(&message)
    };
    unpacked
        .map(Bytes::from)
        .ok_or_else(|| Status::invalid_argument("the request is not valid gzip"))
}

pub fn send(mut respond: Respond, answer: Result<Bytes, Status>) -> Result<(), h2::Error> {
    let message = match answer {
        Ok(message) => message,
        Err(status) => return respond.send_response(status.into_http(), true).map(drop),
    };
    let mut head = http::Response::new(());
    head.headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    let mut stream = respond.send_response(head, false)?;
    stream.send_data(message, false)?;
    stream.send_trailers(HeaderMap::from_iter([(
        GRPC_STATUS,
        HeaderValue::from_static("0"),
    )]))
}
