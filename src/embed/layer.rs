//! A tower layer that asks a limiter about each HTTP request.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::header::RETRY_AFTER;
use http::request::Parts;
use http::{Response, StatusCode};
use tower::{Layer, Service};

use super::{Decision, Limiter, Request};

type Describe = dyn Fn(&Parts) -> Option<Request> + Send + Sync;

/// Limits the requests of a service, such as an axum router.
///
/// It answers 429 with `Retry-After` for a refusal, 403 for a `deny` rule or a block, and 503 if it gets no decision.
#[derive(Clone)]
pub struct RateLimitLayer {
    limiter: Limiter,
    describe: Arc<Describe>,
}

/// A service behind a [`RateLimitLayer`].
#[derive(Clone)]
pub struct RateLimited<S> {
    layer: RateLimitLayer,
    inner: S,
}

impl RateLimitLayer {
    /// `describe` makes the call to check from a request's head, or gives `None` for no limit.
    pub fn new(
        limiter: Limiter,
        describe: impl Fn(&Parts) -> Option<Request> + Send + Sync + 'static,
    ) -> Self {
        Self {
            limiter,
            describe: Arc::new(describe),
        }
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimited<S>;

    fn layer(&self, inner: S) -> RateLimited<S> {
        RateLimited {
            layer: self.clone(),
            inner,
        }
    }
}

impl<S, In, Out> Service<http::Request<In>> for RateLimited<S>
where
    S: Service<http::Request<In>, Response = Response<Out>, Future: Send> + Clone + Send + 'static,
    In: Send + 'static,
    Out: Default,
{
    type Response = Response<Out>;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Out>, S::Error>> + Send>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<In>) -> Self::Future {
        // Only the service that was polled is ready, so that one goes with the request.
        let clone = self.inner.clone();
        let mut inner = std::mem::replace(&mut self.inner, clone);
        let (head, body) = request.into_parts();
        let (limiter, call) = (self.layer.limiter.clone(), (self.layer.describe)(&head));
        Box::pin(async move {
            if let Some(call) = call {
                match limiter.check(&call).await {
                    Ok(decision) if decision.allowed => {}
                    Ok(decision) => return Ok(refusal(&decision)),
                    Err(_) => return Ok(with_status(StatusCode::SERVICE_UNAVAILABLE)),
                }
            }
            inner.call(http::Request::from_parts(head, body)).await
        })
    }
}

fn refusal<Out: Default>(decision: &Decision) -> Response<Out> {
    let Some(wait) = decision.retry_after else {
        return with_status(StatusCode::FORBIDDEN);
    };
    let mut response = with_status(StatusCode::TOO_MANY_REQUESTS);
    response
        .headers_mut()
        .insert(RETRY_AFTER, (wait.as_secs_f64().ceil() as u64).into());
    response
}

fn with_status<Out: Default>(status: StatusCode) -> Response<Out> {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}
