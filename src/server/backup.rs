//! The calls about a whole server: its backup, its restore, and the outline of its rules.

use super::access::Permission;
use super::app::App;
use crate::limiter::{BackupEntry, Error};
use crate::wire::headgate::v1 as wire;

pub async fn backup(
    app: &App,
    permission: &Permission,
    request: wire::BackupRequest,
) -> Result<wire::BackupResponse, Error> {
    let (entries, next_page_token) = app.admin(permission).backup(&request.page_token).await?;
    Ok(wire::BackupResponse {
        entries: entries.iter().map(json).collect(),
        next_page_token,
    })
}

pub async fn restore(
    app: &App,
    permission: &Permission,
    request: wire::RestoreRequest,
) -> Result<wire::RestoreResponse, Error> {
    let entries: Result<Vec<BackupEntry>, _> = request
        .entries
        .iter()
        .map(|entry| serde_json::from_str(entry))
        .collect();
    let entries = entries.map_err(|_| {
        Error::BadRequest("`entries`: one of them is not an entry of a backup".into())
    })?;
    let (admin, mut generation) = (app.admin(permission), request.generation);
    if generation > app.limiter.store.now() + 3600 * crate::time::SECOND {
        return Err(Error::BadRequest(
            "`generation` is not one that an answer gave".into(),
        ));
    }
    match (&entries[..], generation, request.finish) {
        ([first], 0, false) => generation = admin.start_restore(first).await?,
        ([first], 1.., true) => admin.finish_restore(generation, first).await?,
        (_, 1.., false) => admin.restore(generation, &entries).await?,
        _ => {
            return Err(Error::BadRequest(
                "the first step and the last take the backup's first entry alone".into(),
            ));
        }
    }
    permission.log_accepted("*");
    Ok(wire::RestoreResponse { generation })
}

pub async fn outline(
    app: &App,
    permission: &Permission,
    _: wire::OutlineRequest,
) -> Result<wire::OutlineResponse, Error> {
    Ok(wire::OutlineResponse {
        outline: json(&app.admin(permission).outline().await?),
    })
}

fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("it has only texts and numbers")
}
