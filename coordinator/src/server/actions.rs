//! The routes behind the status page's buttons, which wake an actor, put it to sleep or restart it.
//! Each needs the operator's token, wherever the caller is. `rouse sleep` and `rouse restart` reach
//! [`put_to_sleep`] too, by way of `grpc`.

use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    extract::{Path, State},
};
use http::{HeaderMap, StatusCode, Uri};
use rouse_core::{
    Outcome, Trace, Wake, WorkerCall,
    observer::SuspendOutcome,
    sleep::{SleepFailure, Slept},
};
use rouse_proto::{ActorId, v1::Mode};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use super::{
    ServerState,
    access::has_token,
    admin::{JsonResult, bad_request, parameter},
};

/// The cause that an actor's history gives for these actions.
const TRIGGER: &str = "the status page";
/// How long a wake is waited for. A start that nobody waits for can lose its room to another actor.
const WAKE_HOLD: Duration = Duration::from_secs(300);
/// How long a reply waits for its action, which then goes on in the background. This is below the
/// time for which `connections` keeps an admin connection open.
const REPLY_WITHIN: Duration = Duration::from_secs(45);
const NO_TOKEN: &str =
    "This coordinator has no operator token. Start it with --operator-token-file to set one.";
const WRONG_TOKEN: &str = "The buttons and the output need the operator's token. Open or paste the link that `rouse status --link` prints.";

/// One of the status page's buttons.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Wake,
    Sleep,
    Restart,
}

/// The reply to an action.
#[derive(Serialize)]
pub struct ActionReport {
    outcome: ActionOutcome,
    /// A sentence for the operator.
    message: String,
}

/// How an action has ended.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum ActionOutcome {
    Done,
    /// The action has not ended yet.
    UnderWay,
    /// The actor is busy or needed, and `?force` may get past that.
    Busy,
    Failed,
}

/// How an operator wants an actor to be put to sleep.
#[derive(Clone, Copy)]
pub struct SleepOptions {
    /// Whether to go ahead even if the actor is busy, is needed or has open requests.
    pub force: bool,
    /// Whether an actor that sleeps by pausing is stopped, as it is for a restart.
    pub stop: bool,
    /// The cause that goes in the actor's history.
    pub trigger: &'static str,
}

/// Answers `/operator`, by which the page learns whether its token is the right one.
pub async fn check_token(
    State(server): State<Arc<ServerState>>,
    headers: HeaderMap,
) -> Result<(), (StatusCode, String)> {
    match server.operator_token {
        None => Err((StatusCode::FORBIDDEN, NO_TOKEN.into())),
        Some(_) if has_token(&headers, &server) => Ok(()),
        Some(_) => Err((StatusCode::UNAUTHORIZED, WRONG_TOKEN.into())),
    }
}

/// Answers `/actions/ACTION/ACTOR`. The action runs to its end even if the caller leaves, so that a
/// restart is never left at its stop.
pub async fn perform(
    server: State<Arc<ServerState>>,
    headers: HeaderMap,
    Path((action, id)): Path<(Action, String)>,
    uri: Uri,
) -> JsonResult<ActionReport> {
    check_token(server.clone(), headers).await?;
    let (actor, force) = (id.parse().map_err(bad_request)?, parameter(&uri, "force").is_some());
    let work = tokio::spawn(async move { act(&server, action, actor, force).await });
    let (outcome, message) = match timeout(REPLY_WITHIN, work).await {
        Ok(Ok(report)) => report,
        Ok(Err(error)) => (ActionOutcome::Failed, error.to_string()),
        Err(_) => {
            (ActionOutcome::UnderWay, "That is taking a while, and is still under way.".into())
        }
    };
    Ok(Json(ActionReport { outcome, message }))
}

async fn act(
    server: &ServerState,
    action: Action,
    actor: ActorId,
    force: bool,
) -> (ActionOutcome, String) {
    if action != Action::Wake {
        let options = SleepOptions { force, stop: action == Action::Restart, trigger: TRIGGER };
        match put_to_sleep(server, actor.clone(), options).await {
            Err(SleepFailure { outcome, cause }) => {
                let is_busy = outcome == SuspendOutcome::Busy && !force;
                let outcome = if is_busy { ActionOutcome::Busy } else { ActionOutcome::Failed };
                return (outcome, format!("{actor} was not put to sleep: {cause}"));
            }
            Ok(_) if action == Action::Sleep => {
                return (ActionOutcome::Done, format!("{actor} is asleep."));
            }
            Ok(_) => {}
        }
    }
    let verb = if action == Action::Restart { "has restarted" } else { "is awake" };
    match server.coordinator.wake(wake_by_hand(actor.clone())).await {
        Outcome::Route { .. } => (ActionOutcome::Done, format!("{actor} {verb}.")),
        Outcome::Refused { reason, .. } => {
            (ActionOutcome::Failed, format!("{actor} did not wake: {reason}. {}", reason.text()))
        }
        Outcome::Draining => (ActionOutcome::Failed, "This coordinator is shutting down.".into()),
    }
}

/// Returns the request that `rouse wake` would make for the actor.
fn wake_by_hand(actor: ActorId) -> Wake {
    let mut trace = Trace::default();
    trace.origin = Some(TRIGGER.into());
    Wake {
        actor,
        port: None,
        mode: Mode::Wait,
        deadline: Instant::now() + WAKE_HOLD,
        failed_address: None,
        unreplayable: false,
        is_by_hand: true,
        comes_back: false,
        caller: WorkerCall::default(),
        trace,
    }
}

/// Puts an actor to sleep without waiting for it to be idle.
pub async fn put_to_sleep(
    server: &ServerState,
    actor: ActorId,
    SleepOptions { force, stop, trigger }: SleepOptions,
) -> Result<Slept, SleepFailure> {
    let sleep = server.coordinator.sleep(actor.clone(), force, trigger.into());
    if !stop {
        return sleep.await;
    }
    match server.registry.stopping_fully(&actor, sleep).await {
        (Ok(_), Err(hazard)) => {
            let cause = format!("it has only been paused, since a stop would do harm: {hazard}");
            Err(SleepFailure { outcome: SuspendOutcome::Refused, cause })
        }
        (slept, _) => slept,
    }
}
