//! The route `/logs/ACTOR` of the admin port, which `rouse logs` and the status page read. Each reply is one part of
//! the actor's output. A follower asks again with that part's cursor, so it holds no connection and
//! outlasts a restart of the coordinator.

use std::sync::Arc;

use axum::{
    Extension,
    extract::{Path, State},
    response::IntoResponse,
};
use http::{HeaderMap, HeaderName, StatusCode, Uri};
use rouse_core::{Failure, Fault, LogPart};
use rouse_system::plain_output;

use super::{
    ServerState,
    access::Peer,
    admin::{bad_request, parameter},
};

/// The header that has the place at which a part ends.
pub const CURSOR: HeaderName = HeaderName::from_static("x-rouse-cursor");
const NEEDS_TOKEN: &str = "output needs the operator's token; run this as the user who runs Rouse (for the service, with `sudo -u rouse`), or give --operator-token-file";
const NEEDS_LOOPBACK: &str = "this coordinator has no --operator-token-file, so it shows output only to `rouse logs` at 127.0.0.1 or ::1; if any actor has a `user`, that has to run as root or as Rouse's user";

/// Answers with the actor's last `?lines=` lines, or with what has come after `?cursor=`. With
/// `?plain`, the output has no colours or other control characters.
pub async fn show(
    State(server): State<Arc<ServerState>>,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
    Path(id): Path<String>,
    uri: Uri,
) -> Result<impl IntoResponse, (StatusCode, String)> {
    if !peer.may_read_secrets(&headers, &server) {
        let fix = if server.operator_token.is_some() { NEEDS_TOKEN } else { NEEDS_LOOPBACK };
        return Err((StatusCode::FORBIDDEN, fix.into()));
    }
    let (actor, cursor) = (id.parse().map_err(bad_request)?, parameter(&uri, "cursor"));
    let lines = parameter(&uri, "lines").map_or(Ok(usize::MAX), |lines| lines.parse());
    let lines = lines.map_err(|_| bad_request("give a whole number of lines"))?;
    let part = server.backend.logs(&actor, lines, cursor.as_deref()).await;
    let LogPart { bytes, cursor } = part.map_err(|Failure { fault, cause, .. }| match fault {
        Fault::NotFound => (StatusCode::NOT_FOUND, cause),
        _ => (StatusCode::SERVICE_UNAVAILABLE, cause),
    })?;
    let is_plain = parameter(&uri, "plain").is_some();
    Ok(([(CURSOR, cursor)], if is_plain { plain_output(&bytes).into_bytes() } else { bytes }))
}
