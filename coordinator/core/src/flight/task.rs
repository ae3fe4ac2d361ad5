//! A flight's task, which takes an actor from state to state until it is awake or nobody wants it
//! to be. `request` and `needs` start the task with [`launch`], and it calls the steps in the other
//! files of this module.

use std::sync::Arc;

use tokio::time::{Instant, sleep_until};

use super::{
    context::{FlightContext, FlightStep},
    handle::{Flight, FlightDemand, FlightResult},
    holder::LeaseContender,
    needs::wake_local_needs,
    readiness::{await_ready, poll_until_awake},
    room::take_room,
    table::Flights,
};
use crate::{
    replica::ReplicaState,
    room::RoomClaim,
    state::{ActorState, TimedRoute},
    trace::Trace,
};

/// Spawns the task of a new flight. `state` is what the caller has just found the actor doing, and
/// `looked` is when the request arrived that made that lookup, if a request made it.
pub fn launch(
    replica: &Arc<ReplicaState>,
    flights: &Arc<Flights>,
    flight: Arc<Flight>,
    state: ActorState,
    looked: Option<Instant>,
    trace: &Trace,
) {
    let cx = FlightContext {
        replica: replica.clone(),
        flights: flights.clone(),
        flight,
        trace: trace.clone(),
    };
    replica.spawn_work(async move { run(&cx, state, looked).await });
}

async fn run(cx: &FlightContext, state: ActorState, looked: Option<Instant>) {
    let first_look = looked.filter(|_| matches!(state, ActorState::Asleep));
    // These values own the lease, the resume call and the room, so `drive` may be stopped at any
    // point.
    let (mut contender, mut claim) = (LeaseContender::new(cx, first_look), None);
    let result = tokio::select! {
        biased;
        () = until_idle(cx) => FlightResult::Dropped,
        result = drive(cx, &mut contender, &mut claim, state) => result.map_or_else(FlightResult::Failed, FlightResult::Awake),
    };
    match &result {
        FlightResult::Awake(_) => {
            cx.replica.cooldowns.note_running(&cx.flight.actor);
            cx.replica.last_down.note(&cx.flight.endpoint());
        }
        FlightResult::Failed(reason) => {
            cx.flight.note_not_awake();
            cx.replica.cooldowns.note_failed_start(&cx.flight.actor, *reason);
        }
        FlightResult::Dropped => {}
    }
    cx.flights.finish(&cx.flight, result.clone());
    drop(claim);
    Box::pin(contender.finish(result)).await;
}

/// Runs the step that the actor's state calls for, until the actor is awake. The large steps are
/// boxed, so that the many flights in the queue stay small.
async fn drive(
    cx: &FlightContext,
    contender: &mut LeaseContender<'_>,
    claim: &mut Option<RoomClaim>,
    mut state: ActorState,
) -> FlightStep<TimedRoute> {
    loop {
        state = match state {
            ActorState::Asleep | ActorState::Stopping => tokio::select! {
                biased;
                state = start(cx, contender, claim) => state?,
                found = poll_until_awake(cx) => ActorState::Awake(found),
            },
            ActorState::Waking(found, cause) => Box::pin(await_ready(cx, found, cause)).await?,
            ActorState::Awake(found) => return Ok(found),
        };
    }
}

/// Takes room, wakes the needs and resumes the actor. Returns once the actor runs, ready or not.
async fn start(
    cx: &FlightContext,
    contender: &mut LeaseContender<'_>,
    claim: &mut Option<RoomClaim>,
) -> FlightStep<ActorState> {
    if claim.is_none() {
        *claim = Box::pin(take_room(cx)).await;
    }
    Box::pin(wake_local_needs(cx)).await?;
    contender.wake().await
}

/// Returns once there is no demand for the flight, which is then closed.
async fn until_idle(cx: &FlightContext) {
    let draining = &cx.replica.draining;
    loop {
        let is_draining = draining.is_cancelled();
        let nudged_until = match cx.flights.close_if_idle(&cx.flight, is_draining) {
            FlightDemand::None => return,
            FlightDemand::Wanted => None,
            FlightDemand::NudgedUntil(until) => Some(until),
        };
        tokio::select! {
            biased;
            () = cx.flight.may_be_idle.notified() => {}
            () = draining.cancelled(), if !is_draining => {}
            () = sleep_until(nudged_until.unwrap_or_else(Instant::now)), if nudged_until.is_some() => {}
        }
    }
}
