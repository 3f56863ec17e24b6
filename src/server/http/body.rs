//! Reads JSON bodies within the memory budget, and sends large requests to the worker for large calls.

use std::marker::PhantomData;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequest, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use axum::{Extension, Json};
use bytes::Bytes;
use http::StatusCode;
use http_body::Body as _;
use serde::de::DeserializeOwned;

use super::HttpError;
use crate::bounds::MAX_ITEMS;
use crate::limiter::{self, Invalid};
use crate::server::access::{Permission, Scoped};
use crate::server::app::App;
use crate::server::body::{self, BodyError, MAX_BODY};
use crate::server::connections::{Link, Permit, call_bytes};
use crate::server::v1::Presented;

/// A JSON body, whatever its `Content-Type`, that its caller may send. Its route must have the
/// [`read_body`] layer.
pub struct Input<T>(pub T);

#[derive(Clone)]
struct ReadBody(Bytes);

/// As [`Input`], for a message `M` that presents a reservation.
pub struct PresentedInput<M>(pub Presented, PhantomData<M>);

impl<T: DeserializeOwned + Scoped> FromRequest<Arc<App>> for Input<T> {
    type Rejection = HttpError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, HttpError> {
        let input = parse(&request)?;
        check(app, &request, &input)?;
        Ok(Self(input))
    }
}

impl<M: DeserializeOwned + TryInto<Presented, Error = Invalid>> FromRequest<Arc<App>>
    for PresentedInput<M>
{
    type Rejection = HttpError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, HttpError> {
        let presented = parse::<M>(&request)?
            .try_into()
            .map_err(limiter::Error::from)?;
        check(app, &request, &presented)?;
        Ok(Self(presented, PhantomData))
    }
}

fn parse<T: DeserializeOwned>(request: &Request) -> Result<T, HttpError> {
    let bytes = request
        .extensions()
        .get()
        .map_or(&[][..], |ReadBody(bytes)| bytes);
    let Json(input) = Json::from_bytes(bytes)
        .map_err(|error| HttpError::new(StatusCode::BAD_REQUEST, error.body_text()))?;
    Ok(input)
}

fn check(app: &App, request: &Request, input: &impl Scoped) -> Result<(), HttpError> {
    // Every request that reaches a route has a permission.
    let permission = request.extensions().get::<Permission>();
    Ok(app.authorize(permission.ok_or_else(HttpError::no_such_path)?, input)?)
}

/// The layer that reads a body, and holds its memory while the handler runs.
pub async fn read_body(
    State(app): State<Arc<App>>,
    Extension(link): Extension<Arc<Link>>,
    mut request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    let body = std::mem::take(request.body_mut());
    let declared = body.size_hint().lower().try_into().unwrap_or(usize::MAX);
    let mut permit = Permit::empty(link);
    let bytes = body::read(body.into_data_stream(), declared, MAX_BODY, &mut permit).await?;

    // Every item of a list opens a brace, and the parser stops at the limits on input.
    let objects = memchr::memchr_iter(b'{', &bytes).take(MAX_ITEMS).count();
    permit
        .grow_to(call_bytes(bytes.len(), objects))
        .map_err(BodyError::from)?;
    let is_large = app.is_large(bytes.len(), objects);
    request.extensions_mut().insert(ReadBody(bytes));
    let response = next.run(request);
    Ok(if is_large {
        app.workers.run_large(response).await
    } else {
        response.await
    })
}

/// Counts a response against the budget until it has been written.
pub async fn hold_until_written(
    response: Response,
    link: Arc<Link>,
) -> Result<Response, HttpError> {
    let (head, body) = response.into_parts();
    let bytes = axum::body::to_bytes(body, usize::MAX)
        .await
        .map_err(|error| HttpError::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;
    let held = Permit::empty(link)
        .into_answer(bytes)
        .map_err(BodyError::from)?;
    Ok(Response::from_parts(head, Body::from(held)))
}
