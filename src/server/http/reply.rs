//! Turns decisions and errors into responses.

use std::fmt::Display;

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode};
use serde::Serialize;

use crate::limiter::{self, Decision, Verdict};
use crate::server::access::Refusal;
use crate::server::body::BodyError;
use crate::server::{ApiSettings, ratelimit_fields};
use crate::time::SECOND;

/// Why a request got no decision.
#[derive(Debug, Serialize, utoipa::ToSchema)]
#[schema(as = Problem)]
pub struct HttpError {
    #[serde(skip)]
    pub status: StatusCode,
    /// The cause, in words.
    message: String,
}

/// The status, rate limit headers and body that stand for a decision.
pub fn verdict(
    settings: &ApiSettings,
    decision: &Decision,
    body: impl IntoResponse,
    refusal: StatusCode,
) -> Response {
    let status = match decision.verdict {
        Verdict::Allowed | Verdict::Shadowed => StatusCode::OK,
        Verdict::Refused => refusal,
        Verdict::Denied => StatusCode::FORBIDDEN,
    };
    let mut response = (status, body).into_response();
    let headers = response.headers_mut();
    if let Some(headline) = decision.headline() {
        headers.insert("x-ratelimit-limit", headline.size.into());
        headers.insert("x-ratelimit-remaining", headline.remaining.into());
        headers.insert("x-ratelimit-reset", headline.reset.div_ceil(SECOND).into());
    }
    if settings.ratelimit_fields {
        for (name, value) in ratelimit_fields::of(decision) {
            if let Ok(value) = value.parse() {
                headers.insert(name, value);
            }
        }
    }
    if let Some(wait) = decision.retry_after() {
        headers.insert(RETRY_AFTER, wait.div_ceil(SECOND).into());
    }
    response
}

impl HttpError {
    pub fn new(status: StatusCode, cause: impl Display) -> Self {
        Self {
            status,
            message: cause.to_string(),
        }
    }

    pub fn no_such_path() -> Self {
        Self::new(StatusCode::NOT_FOUND, "no such path: see /openapi.json")
    }

    pub fn wrong_method() -> Self {
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "wrong method: see `Allow`")
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let challenge = (self.status == StatusCode::UNAUTHORIZED)
            .then_some([(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))]);
        (self.status, challenge, Json(self)).into_response()
    }
}

impl From<limiter::Error> for HttpError {
    fn from(error: limiter::Error) -> Self {
        match error {
            limiter::Error::Invalid(_) | limiter::Error::BadRequest(_) => {
                Self::new(StatusCode::BAD_REQUEST, error)
            }
            limiter::Error::Conflict(_) => Self::new(StatusCode::CONFLICT, error),
            limiter::Error::NotFound(_) => Self::new(StatusCode::NOT_FOUND, error),
            limiter::Error::NoRules | limiter::Error::HeldBack | limiter::Error::Store(_) => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, error)
            }
        }
    }
}

impl From<BodyError> for HttpError {
    fn from(error: BodyError) -> Self {
        let status = match error {
            BodyError::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            BodyError::TooSlow => StatusCode::REQUEST_TIMEOUT,
            BodyError::Busy(_) => StatusCode::SERVICE_UNAVAILABLE,
            BodyError::Broken => StatusCode::BAD_REQUEST,
        };
        Self::new(status, error)
    }
}

impl From<Refusal> for HttpError {
    fn from(refusal: Refusal) -> Self {
        if refusal.is_unauthenticated() {
            Self::new(StatusCode::UNAUTHORIZED, refusal)
        } else {
            Self::new(StatusCode::FORBIDDEN, refusal)
        }
    }
}
