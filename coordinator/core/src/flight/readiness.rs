//! Notices that a flight's actor has become ready. `task` runs [`poll_until_awake`] beside the
//! steps that start an actor, and [`await_ready`] once the actor runs.

use parking_lot::Mutex;
use rouse_proto::{Backoff, Reason, timing::millis};
use tokio::time::{Duration, Instant, sleep, timeout_at};
use tracing::warn;

use super::context::{FLIGHTS_AT_FULL_PACE, FlightContext, FlightStep};
use crate::{
    gate::Priority,
    ready::{NotReady, ReadyHint, wait_until_ready},
    state::{ActorState, Obstacle, TimedRoute},
};

/// A flight looks its actor up this often.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// The first lookup of a waking actor comes this soon, because an address that is not ready may
/// simply be out of date.
const FIRST_LOOK: Duration = Duration::from_millis(250);
/// An actor that is not ready is logged only after this long, since most actors need a moment.
const USUAL_START: Duration = Duration::from_secs(1);
const PROBES: Backoff = Backoff::between_millis(5, 100);
/// With more flights than this, each flight probes less often, so that the total rate of probes
/// stays level.
const PROBING_AT_FULL_PACE: usize = 400;
/// With more flights than this, a request that joins a waking actor's flight prompts a lookup less
/// quickly. The number is small because probes notice that the actor is ready, and a lookup notices
/// only that it has moved.
const PROMPTED_AT_FULL_PACE: usize = 5;

/// Looks the actor up at intervals, and returns its route once it is awake. This notices an actor
/// that runs although a call hangs, the queue is stuck or the store is down.
pub async fn poll_until_awake(cx: &FlightContext) -> TimedRoute {
    loop {
        let (due, priority) = cx.next_look(LOOK_INTERVAL, FLIGHTS_AT_FULL_PACE);
        if Instant::now() < due {
            let _ = timeout_at(due, cx.flight.prompted.notified()).await;
            continue;
        }
        let look = async {
            let found = cx.look_up_quietly(priority).await.unwrap_or(None);
            cx.assess(found, ReadyHint::Doubtful).await
        };
        if let ActorState::Awake(found) = Box::pin(look).await {
            return found;
        }
    }
}

/// Probes a waking actor often, and looks it up from time to time because it may move or stop
/// meanwhile. Returns as soon as the actor is in any other state.
pub async fn await_ready(
    cx: &FlightContext,
    found: TimedRoute,
    cause: String,
) -> FlightStep<ActorState> {
    let (found, first_look) = (&Mutex::new(found), cx.flight.last_look().0);
    let next_look = || {
        let is_first = cx.flight.last_look().0 == first_look;
        cx.next_look(if is_first { FIRST_LOOK } else { LOOK_INTERVAL }, PROMPTED_AT_FULL_PACE)
    };
    let not_ready = |cause: String, waited: Duration| {
        if waited > USUAL_START {
            warn!(actor = %cx.flight.actor, cause, "running but not ready");
        }
        cx.flight.set_obstacle(Obstacle::new(Reason::ResumeInProgress, &cause));
        // The pause doubles whenever the time waited has doubled, which is about once for each
        // probe.
        let doublings = (millis(waited) / 4 + 1).ilog2();
        let pause = PROBES.jittered(doublings, &mut cx.replica.fork_rng());
        let pause = cx.paced(pause, PROBING_AT_FULL_PACE).min(next_look().0 - Instant::now());
        NotReady { cause, pause }
    };
    let look = |waited| async move {
        let ((due, priority), last) = (next_look(), found.lock().clone());
        match probe(cx, last, (due <= Instant::now()).then_some(priority)).await {
            Ok(ActorState::Waking(still, cause)) => {
                *found.lock() = still;
                Err(not_ready(cause, waited))
            }
            settled => Ok(settled),
        }
    };
    sleep(not_ready(cause, Duration::ZERO).pause).await;
    wait_until_ready(Duration::MAX, look).await.unwrap_or(Ok(ActorState::Asleep))
}

/// Probes the actor at the address where it was last found. If a lookup is due, the lookup comes
/// first.
async fn probe(
    cx: &FlightContext,
    last: TimedRoute,
    lookup: Option<Priority>,
) -> FlightStep<ActorState> {
    let (priority, hint) = match lookup {
        Some(priority) => (priority, ReadyHint::Doubtful),
        None => match cx.assess(Some(last), ReadyHint::Doubtful).await {
            // The lookup is repeated, because whatever answered may be another actor that has taken
            // over the address.
            ActorState::Awake(found) => {
                (Priority::UnderWay, ReadyHint::ReadyAt(found.route.address))
            }
            state => return Ok(state),
        },
    };
    Ok(cx.assess(cx.look_up(priority).await?, hint).await)
}
