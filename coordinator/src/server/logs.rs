//! The route `/logs/ACTOR` of the admin port, which `rouse logs` reads. Each reply is one part of
//! the actor's output. A follower asks again with that part's cursor, so it holds no connection and
//! outlasts a restart of the coordinator.

use std::sync::Arc;

use axum::{
    Extension,
    extract::{Path, State},
    response::IntoResponse,
};
use http::{
    HeaderMap, HeaderName, StatusCode, Uri,
    header::{CACHE_CONTROL, X_CONTENT_TYPE_OPTIONS},
};
use rouse_core::{Failure, Fault, LogPart};

use super::{
    ServerState,
    access::{Peer, has_local_host},
    admin::{bad_request, parameter},
};

/// The header that has the place at which a part ends.
pub const CURSOR: HeaderName = HeaderName::from_static("x-rouse-cursor");
const NOT_ALLOWED: &str = "output is shown only at 127.0.0.1 and ::1; if any actor has a `user`, only to root, to Rouse's user, or with --operator-token-file";

/// Answers with the actor's last `?lines=` lines, or with what has come after `?cursor=`.
pub async fn show(
    State(server): State<Arc<ServerState>>,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
    Path(id): Path<String>,
    uri: Uri,
) -> Result<impl IntoResponse, (StatusCode, String)> {
    if !(peer.may_read_secrets(&headers, &server) && has_local_host(&headers)) {
        return Err((StatusCode::FORBIDDEN, NOT_ALLOWED.into()));
    }
    let (actor, cursor) = (id.parse().map_err(bad_request)?, parameter(&uri, "cursor"));
    let lines = parameter(&uri, "lines").map_or(Ok(usize::MAX), |lines| lines.parse());
    let lines = lines.map_err(|_| bad_request("give a whole number of lines"))?;
    let part = server.backend.logs(&actor, lines, cursor.as_deref()).await;
    let LogPart { bytes, cursor } = part.map_err(|Failure { fault, cause, .. }| match fault {
        Fault::NotFound => (StatusCode::NOT_FOUND, cause),
        _ => (StatusCode::SERVICE_UNAVAILABLE, cause),
    })?;
    Ok((
        [(CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")],
        [(CURSOR, cursor)],
        bytes,
    ))
}
