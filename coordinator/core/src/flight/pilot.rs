//! Takes an actor from state to state until it is awake, or nobody wants it to be.

use std::sync::Arc;

use tokio::time::{Instant, sleep_until};

use super::{
    context::{Context, Step},
    holder::Bidder,
    readiness::{await_ready, watch},
    record::{Demand, Flight, Verdict},
    table::Flights,
};
use crate::{
    parts::Parts,
    state::{ActorState, Found},
    wake::Trace,
};

pub fn launch(
    parts: &Arc<Parts>,
    flights: &Arc<Flights>,
    flight: Arc<Flight>,
    state: ActorState,
    trace: &Trace,
) {
    let cx =
        Context { parts: parts.clone(), flights: flights.clone(), flight, trace: trace.clone() };
    parts.spawn_work(async move { fly(&cx, state).await });
}

async fn fly(cx: &Context, state: ActorState) {
    // It owns the lease and the resume call, so `drive` may be stopped at any point.
    let mut bidder = Bidder::new(cx);
    let verdict = tokio::select! {
        biased;
        () = until_idle(cx) => Verdict::Dropped,
        result = drive(cx, &mut bidder, state) => result.map_or_else(Verdict::Failed, Verdict::Awake),
    };
    match &verdict {
        Verdict::Awake(_) => cx.parts.setbacks.note_running(&cx.flight.actor),
        Verdict::Failed(reason) => {
            cx.flight.note_not_awake();
            cx.parts.setbacks.note_failed_start(&cx.flight.actor, *reason);
        }
        Verdict::Dropped => {}
    }
    cx.flights.finish(&cx.flight, verdict.clone());
    Box::pin(bidder.wind_up(verdict)).await;
}

// The large steps are boxed, so that the many flights in the queue stay small.
async fn drive(cx: &Context, bidder: &mut Bidder<'_>, mut state: ActorState) -> Step<Found> {
    loop {
        state = match state {
            ActorState::Asleep | ActorState::Stopping => tokio::select! {
                biased;
                state = bidder.wake() => state?,
                found = watch(cx) => ActorState::Awake(found),
            },
            ActorState::Waking(found, cause) => Box::pin(await_ready(cx, found, cause)).await?,
            ActorState::Awake(found) => return Ok(found),
        };
    }
}

async fn until_idle(cx: &Context) {
    let draining = &cx.parts.draining;
    loop {
        let is_draining = draining.is_cancelled();
        let nudged_until = match cx.flights.close_if_idle(&cx.flight, is_draining) {
            Demand::None => return,
            Demand::Wanted => None,
            Demand::NudgedUntil(until) => Some(until),
        };
        tokio::select! {
            biased;
            () = cx.flight.may_be_idle.notified() => {}
            () = draining.cancelled(), if !is_draining => {}
            () = sleep_until(nudged_until.unwrap_or_else(Instant::now)), if nudged_until.is_some() => {}
        }
    }
}
