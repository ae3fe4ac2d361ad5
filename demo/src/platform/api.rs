//! The HTTP backend API, and `GET /resumes`.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::State,
    routing::{get, post},
};
use http::{HeaderMap, StatusCode, header::HOST, uri::Authority};
use rouse_proto::ActorId;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Platform, ROUTE_TTL,
    life::Phase,
    record::{Effect, Record},
};

type Refusal = (StatusCode, &'static str);

#[derive(Deserialize)]
struct Lookup {
    actor: ActorId,
}

#[derive(Deserialize)]
struct Fenced {
    actor: ActorId,
    fencing_token: String,
}

impl Fenced {
    fn token(&self) -> Result<u64, Refusal> {
        check_exists(&self.actor)?;
        let token = self.fencing_token.parse();
        token.or(Err((StatusCode::BAD_REQUEST, "fencing_token must be decimal digits")))
    }
}

pub fn routes(platform: Arc<Platform>) -> Router {
    Router::new()
        .route("/lookup", post(lookup))
        .route("/resume", post(resume))
        .route("/suspend", post(suspend))
        .route("/list", post(list))
        .route("/resumes", get(record))
        .with_state(platform)
}

async fn lookup(
    State(platform): State<Arc<Platform>>,
    headers: HeaderMap,
    Json(call): Json<Lookup>,
) -> Result<Json<Value>, Refusal> {
    check_exists(&call.actor)?;
    match platform.phase(&call.actor).map(|phase| *phase.borrow()) {
        Some(Phase::Running { port }) => route(&headers, port),
        _ => Ok(Json(json!({"address": null}))),
    }
}

async fn resume(
    State(platform): State<Arc<Platform>>,
    headers: HeaderMap,
    Json(call): Json<Fenced>,
) -> Result<Json<Value>, Refusal> {
    match platform.resume(&call.actor, call.token()?) {
        Effect::OldToken => return Err((StatusCode::CONFLICT, "a higher token has been seen")),
        Effect::Busy => return Err((StatusCode::LOCKED, "the actor is falling asleep")),
        Effect::NoRoom => return Err((StatusCode::SERVICE_UNAVAILABLE, "too many actors")),
        Effect::Started | Effect::AlreadyStarting | Effect::AlreadyRunning => {}
    }
    if let Some(mut phase) = platform.phase(&call.actor)
        && let Ok(phase) = phase.wait_for(|phase| *phase != Phase::Starting).await
        && let Phase::Running { port } = *phase
    {
        return route(&headers, port);
    }
    Err((StatusCode::INTERNAL_SERVER_ERROR, "the actor's process did not start"))
}

async fn suspend(
    State(platform): State<Arc<Platform>>,
    Json(call): Json<Fenced>,
) -> Result<(), Refusal> {
    if !platform.suspend(&call.actor, call.token()?) {
        return Err((StatusCode::CONFLICT, "it is starting, or a higher token has been seen"));
    }
    if let Some(mut phase) = platform.phase(&call.actor) {
        let _ = phase.wait_for(|phase| *phase != Phase::FallingAsleep).await;
    }
    Ok(())
}

/// So few can run that one page holds them all.
async fn list(State(platform): State<Arc<Platform>>) -> Json<Value> {
    Json(json!({"actors": platform.running(), "cursor": null}))
}

async fn record(State(platform): State<Arc<Platform>>) -> Json<Record> {
    Json(platform.record.lock().clone())
}

fn check_exists(actor: &ActorId) -> Result<(), Refusal> {
    let exists = actor.space() == Some("demo");
    exists.then_some(()).ok_or((StatusCode::NOT_FOUND, "all actors here are in the space `demo`"))
}

/// Actors run beside the platform, so the name by which the caller reached it reaches them too.
fn route(headers: &HeaderMap, port: u16) -> Result<Json<Value>, Refusal> {
    let platform = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let platform = platform.ok_or((StatusCode::BAD_REQUEST, "send a Host header"))?;
    let address = format!("{}:{port}", platform.host());
    Ok(Json(json!({"address": address, "route_ttl_ms": ROUTE_TTL.as_millis() as u64})))
}
