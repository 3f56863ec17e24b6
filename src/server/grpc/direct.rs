//! The methods of `headgate.v1`, from a request's bytes to the answer's.

use bytes::Bytes;
use prost::Message;
use tokio::time::Instant;
use tonic::Status;

use super::Method;
use super::framing::frame;
use crate::limiter::{Error, Invalid};
use crate::server::access::{Permission, Scoped};
use crate::server::app::App;
use crate::server::trace::Trace;
use crate::server::v1::Presented;
use crate::server::{backup, clients, top, v1, why};
use crate::wire::headgate::v1::{RenewRequest, SettleRequest};

pub async fn answer(
    app: &App,
    method: Method,
    permission: &Permission,
    message: Bytes,
    deadline: Option<Instant>,
    trace: &mut Trace,
) -> Result<Vec<u8>, Status> {
    Ok(match method {
        Method::ShouldRateLimit => {
            return Err(Status::internal("this is not a method of headgate.v1"));
        }
        Method::Check => {
            let request = decode(app, permission, message)?;
            let (decision, reservation) = v1::check(app, &request, deadline, trace).await?;
            frame(&v1::answer_check(&request, &decision, reservation))
        }
        Method::Usage => {
            frame(&v1::usage(app, &decode(app, permission, message)?, deadline).await?)
        }
        Method::Reset => frame(
            &v1::reset(
                app,
                permission,
                &decode(app, permission, message)?,
                deadline,
            )
            .await?,
        ),
        Method::Settle => {
            let request = decode_presented::<SettleRequest>(app, permission, message)?;
            frame(&v1::settle(app, permission, request, deadline).await?)
        }
        Method::Renew => {
            let request = decode_presented::<RenewRequest>(app, permission, message)?;
            frame(&v1::renew(app, &request, deadline).await?)
        }
        Method::Why => frame(&why::answer(app, decode(app, permission, message)?).await?),
        Method::Top => frame(&top::answer(app, decode(app, permission, message)?)?),
        Method::SetClients => {
            frame(&clients::set(app, permission, decode(app, permission, message)?).await?)
        }
        Method::GetClient => {
            frame(&clients::get(app, permission, decode(app, permission, message)?).await?)
        }
        Method::DeleteClient => {
            frame(&clients::delete(app, permission, decode(app, permission, message)?).await?)
        }
        Method::ListClients => {
            frame(&clients::list(app, permission, decode(app, permission, message)?).await?)
        }
        Method::Grant => {
            frame(&clients::grant(app, permission, decode(app, permission, message)?).await?)
        }
        Method::Credit => {
            frame(&clients::credit(app, permission, decode(app, permission, message)?).await?)
        }
        Method::Erase => {
            frame(&clients::erase(app, permission, decode(app, permission, message)?).await?)
        }
        Method::Events => {
            frame(&clients::events(app, permission, decode(app, permission, message)?).await?)
        }
        Method::Backup => {
            frame(&backup::backup(app, permission, decode(app, permission, message)?).await?)
        }
        Method::Restore => {
            frame(&backup::restore(app, permission, decode(app, permission, message)?).await?)
        }
        Method::Outline => {
            frame(&backup::outline(app, permission, decode(app, permission, message)?).await?)
        }
        Method::Ledger => {
            frame(&clients::ledger(app, permission, decode(app, permission, message)?).await?)
        }
    })
}

/// Decodes a request, and checks that its caller may touch what it touches.
pub fn decode<M: Message + Default + Scoped>(
    app: &App,
    permission: &Permission,
    message: Bytes,
) -> Result<M, Status> {
    let request = M::decode(message).map_err(malformed)?;
    app.authorize(permission, &request)?;
    Ok(request)
}

fn decode_presented<M>(
    app: &App,
    permission: &Permission,
    message: Bytes,
) -> Result<Presented, Status>
where
    M: Message + Default + TryInto<Presented, Error = Invalid>,
{
    let request = M::decode(message)
        .map_err(malformed)?
        .try_into()
        .map_err(Error::from)?;
    app.authorize(permission, &request)?;
    Ok(request)
}

fn malformed(error: prost::DecodeError) -> Status {
    Status::invalid_argument(error.to_string())
}
