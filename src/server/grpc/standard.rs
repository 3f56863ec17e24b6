//! Health and reflection, served by tonic's own services.

use std::future::poll_fn;
use std::sync::Arc;

use futures_util::TryStreamExt;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic_health::pb::health_server::HealthServer;
use tonic_reflection::server::Builder;
use tower::ServiceExt;

use super::health::{HealthService, State};
use super::unary::{self, Request, Respond};
use crate::server::connections::{Link, Permit};
use crate::wire;

const MAX_MESSAGE: usize = 4096;
const HEALTH_CHECK: &str = "/grpc.health.v1.Health/Check";
const PROBE_BYTES: usize = 4096;
const STREAM_BYTES: usize = 32 << 10;

pub struct StandardServices {
    routes: Routes,
    pub health: watch::Sender<State>,
}

impl StandardServices {
    pub fn new() -> anyhow::Result<Self> {
        let (health, states) = watch::channel(State::default());
        let health_service = HealthServer::new(HealthService(states));
        let reflection = || {
            let sets = [wire::DESCRIPTORS, tonic_health::pb::FILE_DESCRIPTOR_SET];
            sets.into_iter().fold(
                Builder::configure(),
                Builder::register_encoded_file_descriptor_set,
            )
        };
        let routes = Routes::new(health_service.max_decoding_message_size(MAX_MESSAGE))
            .add_service(
                reflection()
                    .build_v1()?
                    .max_decoding_message_size(MAX_MESSAGE),
            )
            .add_service(
                reflection()
                    .build_v1alpha()?
                    .max_decoding_message_size(MAX_MESSAGE),
            );
        Ok(Self {
            routes: routes.prepare(),
            health,
        })
    }

    pub fn start(
        &self,
        link: &Arc<Link>,
        (request, respond): (Request, Respond),
        stop: CancellationToken,
    ) {
        let mut permit = Permit::empty(link.clone());
        // A probe is small and brief. A stream holds tonic's buffers for as long as its caller likes.
        let is_probe = request.uri().path() == HEALTH_CHECK;
        if let Err(busy) = permit.grow_to(if is_probe { PROBE_BYTES } else { STREAM_BYTES }) {
            let _ = unary::send(respond, Err(busy.into()));
            return;
        }
        let routes = self.routes.clone();
        tokio::spawn(async move {
            let _ = relay(routes, request, respond, stop).await;
            drop(permit);
        });
    }
}

async fn relay(
    routes: Routes,
    request: Request,
    mut respond: Respond,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let request = request.map(|body| StreamBody::new(super::chunks(body).map_ok(Frame::data)));
    let (head, mut body) = tokio::select! {
        response = routes.oneshot(request) => response?.into_parts(),
        _ = poll_fn(|context| respond.poll_reset(context)) => return Ok(()),
    };
    let is_complete = head.headers.contains_key("grpc-status");
    let mut stream = respond.send_response(http::Response::from_parts(head, ()), is_complete)?;
    if is_complete {
        return Ok(());
    }
    loop {
        // A health watch never ends by itself, and would hold up the drain.
        let frame = tokio::select! {
            biased;
            frame = body.frame() => frame,
            _ = poll_fn(|context| stream.poll_reset(context)) => None,
            () = stop.cancelled() => None,
        };
        let Some(frame) = frame else { return Ok(()) };
        match frame?.into_data() {
            Ok(data) => {
                stream.reserve_capacity(1);
                while stream.capacity() == 0 {
                    let Some(Ok(_)) = poll_fn(|context| stream.poll_capacity(context)).await else {
                        return Ok(());
                    };
                }
                stream.send_data(data, false)?;
            }
            Err(frame) => {
                return Ok(stream.send_trailers(frame.into_trailers().unwrap_or_default())?);
            }
        }
    }
}
