//! The admin port.

use std::{net::IpAddr, sync::Arc};

use axum::{
    Extension, Json, Router,
    extract::{Path, State},
    response::Html,
    routing::get,
};
use http::{
    HeaderMap, StatusCode, Uri,
    header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HOST},
    uri::Authority,
};

use super::{Replica, access::Peer, actors, status::StatusReader};

const PAGE_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn routes(replica: Arc<Replica>) -> Router {
    let status = Arc::new(StatusReader::new(replica.clone()));
    let (coordinator, state) = (replica.coordinator.clone(), replica.clone());
    let readiness = async move || {
        if coordinator.is_draining() {
            (StatusCode::SERVICE_UNAVAILABLE, "draining\n")
        } else {
            (StatusCode::OK, "ready\n")
        }
    };
    let metrics = async move || {
        let text =
            replica.metrics.render(&replica.coordinator, replica.stores.leases.health().is_ok());
        ([(CONTENT_TYPE, OPEN_METRICS)], text)
    };
    let status = async move || {
        ([(CONTENT_TYPE, "application/json"), (CACHE_CONTROL, "no-store")], status.json().await)
    };
    Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .route("/status", get(status))
        .route("/actors", get(list_actors))
        .route("/actors/{*actor}", get(show_actor))
        .route(
            "/",
            get(([(CONTENT_SECURITY_POLICY, PAGE_POLICY)], Html(include_str!("page.html")))),
        )
        .route("/page.js", get(([(CONTENT_TYPE, "text/javascript")], include_str!("page.js"))))
        .with_state(state)
}

type Answer<T> = Result<Json<T>, (StatusCode, String)>;

fn bad_request(fix: impl ToString) -> (StatusCode, String) {
    (StatusCode::BAD_REQUEST, fix.to_string())
}

async fn list_actors(
    State(replica): State<Arc<Replica>>,
    Extension(peer): Extension<Peer>,
    uri: Uri,
) -> Answer<actors::Page> {
    let query = || url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let given = |name| query().find(|(key, _)| key == name).map(|(_, value)| value);
    let cursor = given("cursor").filter(|text| !text.is_empty()).map(|text| {
        actors::parse_cursor(&text).ok_or_else(|| bad_request("give the cursor from the last page"))
    });
    let page = actors::page(&replica, cursor.transpose()?, given("history").is_some()).await;
    let mut page = page.map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, error.0))?;
    if !peer.is_local {
        page.actors.iter_mut().for_each(hide_paths);
    }
    Ok(Json(page))
}

async fn show_actor(
    State(replica): State<Arc<Replica>>,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
    Path(id): Path<String>,
) -> Answer<actors::Actor> {
    let mut actor = actors::one(&replica, id.parse().map_err(bad_request)?).await;
    // Output can hold secrets. The host keeps out a web page whose name has been pointed here.
    if let Some(fleet) =
        replica.fleet.as_ref().filter(|_| peer.is_local && has_local_host(&headers))
    {
        actor.output = fleet.output(&actor.actor).await;
    }
    if !peer.is_local {
        hide_paths(&mut actor);
    }
    Ok(Json(actor))
}

/// Cuts each trigger like `GET /reset/TOKEN` down to its method, since a path can be a secret.
fn hide_paths(actor: &mut actors::Actor) {
    for trigger in actor.history.iter_mut().flatten().filter_map(|one| one.trigger.as_mut()) {
        trigger.truncate(trigger.find(" /").unwrap_or(trigger.len()));
    }
}

fn has_local_host(headers: &HeaderMap) -> bool {
    let authority = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    authority.is_some_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}
