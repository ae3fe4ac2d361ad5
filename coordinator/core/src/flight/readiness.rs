//! Noticing that an actor has become ready.

use rouse_proto::Reason;
use tokio::time::{Duration, Instant, sleep};
use tracing::warn;

use super::context::{Context, FLIGHTS_AT_FULL_PACE, Step};
use crate::{
    backoff::Backoff,
    gate::Turn,
    ready::Hint,
    state::{ActorState, Found, Obstacle},
};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// An address that is not ready may simply be out of date, so the first look comes sooner.
const FIRST_LOOK: Duration = Duration::from_millis(250);
/// Most actors need a moment, and that is not worth a log line.
const USUAL_START: Duration = Duration::from_secs(1);
const PROBING_AT_FULL_PACE: usize = 400;
/// Few, because the probes notice that an actor is ready. A look notices only that it has moved.
const PROMPTED_AT_FULL_PACE: usize = 5;

/// Notices an actor that runs although a call hangs, the queue is stuck or the store is down.
pub async fn watch(cx: &Context) -> Found {
    loop {
        let turn = cx.until_look_is_due(LOOK_INTERVAL, FLIGHTS_AT_FULL_PACE).await;
        let look = async {
            let found = cx.look_up_quietly(turn).await.unwrap_or(None);
            cx.state(found, Hint::Doubtful).await
        };
        if let ActorState::Awake(found) = Box::pin(look).await {
            return found;
        }
    }
}

/// Probes often, and looks the actor up now and then, because it may move or stop meanwhile.
/// Returns once it is awake or asleep.
pub async fn await_ready(cx: &Context, mut found: Found, mut cause: String) -> Step<ActorState> {
    let mut probes = Backoff::probes(cx.parts.fork_rng());
    let (started, mut look_interval) = (Instant::now(), FIRST_LOOK);
    loop {
        if started.elapsed() > USUAL_START {
            warn!(actor = %cx.flight.actor, cause, "running but not ready");
        }
        cx.flight.set_obstacle(Obstacle::new(Reason::ResumeInProgress, cause));
        let look = tokio::select! {
            biased;
            turn = cx.until_look_is_due(look_interval, PROMPTED_AT_FULL_PACE) => Some(turn),
            () = sleep(cx.paced(probes.next_pause(), PROBING_AT_FULL_PACE)) => None,
        };
        let state = match look {
            Some(turn) => {
                look_interval = LOOK_INTERVAL;
                cx.state(cx.look_up(turn).await?, Hint::Doubtful).await
            }
            None => match cx.state(Some(found.clone()), Hint::Doubtful).await {
                // What answered may be whoever has the address by now.
                ActorState::Awake(_) => {
                    let hint = Hint::ReadyAt(found.route.address);
                    cx.state(cx.look_up(Turn::UnderWay).await?, hint).await
                }
                state => state,
            },
        };
        match state {
            ActorState::Waking(still, because) => (found, cause) = (still, because),
            settled => return Ok(settled),
        }
    }
}
