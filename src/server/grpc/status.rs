//! The gRPC status of each error.

use tonic::Status;

use super::framing::TooMany;
use crate::limiter::{self, Invalid};
use crate::server::access::Refusal;
use crate::server::body::BodyError;
use crate::server::connections::Busy;

impl From<limiter::Error> for Status {
    fn from(error: limiter::Error) -> Self {
        match error {
            limiter::Error::Invalid(_) | limiter::Error::BadRequest(_) => {
                Self::invalid_argument(error.to_string())
            }
            limiter::Error::Conflict(_) => Self::already_exists(error.to_string()),
            limiter::Error::NotFound(_) => Self::not_found(error.to_string()),
            limiter::Error::NoRules | limiter::Error::HeldBack | limiter::Error::Store(_) => {
                Self::unavailable(error.to_string())
            }
        }
    }
}

impl From<TooMany> for Status {
    fn from(error: TooMany) -> Self {
        let invalid = match error {
            TooMany::Descriptors => Invalid::TooManyDescriptors,
            TooMany::Entries => Invalid::TooManyEntries,
            TooMany::Clients => Invalid::TooManyClients,
            TooMany::RecordItems => Invalid::TooManyRecordItems,
        };
        limiter::Error::from(invalid).into()
    }
}

impl From<Busy> for Status {
    fn from(error: Busy) -> Self {
        Self::resource_exhausted(error.to_string())
    }
}

impl From<BodyError> for Status {
    fn from(error: BodyError) -> Self {
        match error {
            BodyError::TooLarge | BodyError::Busy(_) => Self::resource_exhausted(error.to_string()),
            BodyError::TooSlow => Self::deadline_exceeded(error.to_string()),
            BodyError::Broken => Self::cancelled(error.to_string()),
        }
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        if refusal.is_unauthenticated() {
            Self::unauthenticated(refusal.to_string())
        } else {
            Self::permission_denied(refusal.to_string())
        }
    }
}
