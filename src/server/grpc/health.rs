//! gRPC's health service. tonic's own ends a `Watch` of an unknown service, which the protocol says must stay open.

use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::sync::watch;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_server::Health;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

/// `ratelimit` is the reference's name.
const SERVICES: [&str; 4] = [
    "ratelimit",
    "envoy.service.ratelimit.v3.RateLimitService",
    "headgate.v1.Limiter",
    "headgate.v1.Clients",
];

/// What the server last said of itself.
#[derive(Clone, Copy, Default)]
pub struct State {
    pub is_draining: bool,
    pub is_healthy: bool,
}

pub struct HealthService(pub watch::Receiver<State>);

impl State {
    /// The empty name stands for the process, and the others follow `/healthcheck`.
    fn of(self, service: &str) -> ServingStatus {
        let is_serving = match service {
            "" => !self.is_draining,
            _ if SERVICES.contains(&service) => self.is_healthy,
            _ => return ServingStatus::ServiceUnknown,
        };
        if is_serving {
            ServingStatus::Serving
        } else {
            ServingStatus::NotServing
        }
    }
}

#[tonic::async_trait]
impl Health for HealthService {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        match self.0.borrow().of(&request.get_ref().service) {
            ServingStatus::ServiceUnknown => Err(Status::not_found("no such service")),
            status => Ok(Response::new(HealthCheckResponse {
                status: status.into(),
            })),
        }
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let watcher = (self.0.clone(), request.into_inner().service, None);
        let changes = stream::unfold(watcher, async |(mut states, service, last)| {
            let status = states
                .wait_for(|state| Some(state.of(&service)) != last)
                .await
                .ok()?
                .of(&service);
            Some((
                Ok(HealthCheckResponse {
                    status: status.into(),
                }),
                (states, service, Some(status)),
            ))
        });
        Ok(Response::new(changes.boxed()))
    }
}
