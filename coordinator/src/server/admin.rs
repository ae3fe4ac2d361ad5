//! The HTTP routes of the admin port: health, readiness, metrics, and what the command line and the
//! status page read. `connections` serves them, and `status`, `actors` and `overview` build the JSON
//! replies. Only the routes in `actions` change anything.

use std::sync::{Arc, atomic::Ordering};

use axum::{
    Extension, Json, Router,
    extract::{Path, State},
    middleware::map_response,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use http::{HeaderMap, StatusCode, Uri, header::CONTENT_TYPE};

use super::{
    ServerState, access::Peer, actions, actors, logs, overview, page, sign_in, status::StatusReader,
};

/// The headers of every response. They keep other sites from framing, embedding or scripting what
/// this port serves, and keep the status page from loading anything that is not its own.
const SAFEGUARDS: [(&str, &str); 6] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
    ("cache-control", "no-store"),
];
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Returns the router of the admin port. Each request must have a [`Peer`] among its extensions.
pub fn routes(server: Arc<ServerState>) -> Router {
    let status = Arc::new(StatusReader::new(server.clone()));
    let (watched, state) = (server.clone(), server.clone());
    let readiness = async move || {
        if watched.coordinator.is_draining() || watched.is_wound_down.load(Ordering::Relaxed) {
            (StatusCode::SERVICE_UNAVAILABLE, "draining\n")
        } else {
            (StatusCode::OK, "ready\n")
        }
    };
    let metrics = async move || {
        let text =
            server.metrics.render(&server.coordinator, server.stores.leases.health().is_ok());
        ([(CONTENT_TYPE, OPEN_METRICS)], text)
    };
    let status = async move || ([(CONTENT_TYPE, "application/json")], status.json().await);
    page::routes()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .route("/status", get(status))
        .route("/actors", get(list_actors))
        .route("/actors/{*actor}", get(show_actor))
        .route("/logs/{*actor}", get(logs::show))
        .route("/overview", get(overview::show))
        .route(sign_in::PATH, get(sign_in::show))
        .route("/operator", get(actions::check_token))
        .route("/actions/{action}/{*actor}", post(actions::perform))
        .layer(map_response(async |response: Response| (SAFEGUARDS, response).into_response()))
        .with_state(state)
}

/// A reply in JSON, or else a status with a message in plain text.
pub type JsonResult<T> = Result<Json<T>, (StatusCode, String)>;

/// Returns the reply to a request that is malformed.
pub fn bad_request(fix: impl ToString) -> (StatusCode, String) {
    (StatusCode::BAD_REQUEST, fix.to_string())
}

/// Returns the value of one of the parameters in a request's query.
pub fn parameter(uri: &Uri, name: &str) -> Option<String> {
    let mut query = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    query.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

async fn list_actors(
    State(server): State<Arc<ServerState>>,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
    uri: Uri,
) -> JsonResult<actors::ActorPage> {
    let given = |name| parameter(&uri, name);
    let cursor = given("cursor").filter(|text| !text.is_empty()).map(|text| {
        actors::parse_cursor(&text).ok_or_else(|| bad_request("give the cursor from the last page"))
    });
    let page = actors::page(&server, cursor.transpose()?, given("history").is_some()).await;
    let mut page = page.map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, error.0))?;
    if !peer.may_read_secrets(&headers, &server) {
        page.actors.iter_mut().for_each(hide_paths);
    }
    Ok(Json(page))
}

async fn show_actor(
    State(server): State<Arc<ServerState>>,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
    Path(id): Path<String>,
) -> JsonResult<actors::ActorSummary> {
    let mut actor = actors::one(&server, id.parse().map_err(bad_request)?).await;
    if peer.may_read_secrets(&headers, &server) {
        actor.output = server.backend.output(&actor.actor).await;
    } else {
        hide_paths(&mut actor);
    }
    Ok(Json(actor))
}

/// Cuts each trigger like `GET /reset/TOKEN` down to its method, since a path can be a secret.
fn hide_paths(actor: &mut actors::ActorSummary) {
    for trigger in actor.history.iter_mut().flatten().filter_map(|one| one.trigger.as_mut()) {
        trigger.truncate(trigger.find(" /").unwrap_or(trigger.len()));
    }
}
