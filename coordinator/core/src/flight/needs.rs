//! A flight's step that wakes the actors that its own actor needs. Each need gets a flight of its
//! own, which this flight joins without taking a waiter's slot or a resume slot.
//!
//! For a local actor, `task` calls [`wake_local_needs`], and the flight's claim on room keeps the
//! needs from being put to sleep. Any other actor's needs are shared: another replica may be putting
//! one to sleep at this very moment. So `holder` calls [`wake_needs`] under the actor's lease, writes
//! the actor's record, and then calls [`needs_are_secure`]. A drain does the same the other way
//! round: it marks the need's record, and then looks for a dependent's lease or record. Whichever
//! comes second sees the other, and gives way.

use std::{future::pending, sync::Arc, time::Duration};

use futures_util::future::{join_all, try_join_all};
use rouse_proto::{ActorId, Reason};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{
    context::{FlightContext, FlightStep},
    handle::{FlightResult, WaiterKind},
    table::Flights,
    task::launch,
};
use crate::{
    gate::Priority,
    log::LogKind,
    ready::ReadyHint,
    record::{Change, Record},
    replica::ReplicaState,
    state::{ActorState, Obstacle},
    trace::Trace,
};

/// Once a start has begun with its needs, it goes on for this long even if no request waits for it.
const UNATTENDED_WAIT: Duration = Duration::from_secs(600);
/// A flight that waits for a need copies the need's obstacle this often.
const OBSTACLE_INTERVAL: Duration = Duration::from_millis(250);
/// A need that is ready, and that its dependents cannot reach yet, is asked about this often.
const REACHABILITY_INTERVAL: Duration = Duration::from_millis(100);

/// Wakes the needs of a local actor, and does nothing for any other.
pub async fn wake_local_needs(cx: &FlightContext) -> FlightStep<()> {
    let actor = &cx.flight.actor;
    if !cx.policy().is_local {
        return Ok(());
    }
    // An actor that is already up was started without its needs, so its resume does not wait for
    // them.
    if cx.replica.deps.backend.is_up(actor) {
        restore_needs(&cx.replica, &cx.flights, actor);
        return Ok(());
    }
    wake_needs(cx).await
}

/// Returns whether the flight's actor has needs that other replicas may wake and put to sleep.
pub fn has_shared_needs(cx: &FlightContext) -> bool {
    !cx.policy().is_local && !cx.replica.config.needs(&cx.flight.actor).is_empty()
}

/// Returns whether each need is ready, and is not being drained. The caller has written its actor's
/// record, so no drain that begins later can succeed.
pub async fn needs_are_secure(cx: &FlightContext) -> bool {
    let is_secure = async |need: &ActorId| {
        let reading = cx.store(cx.replica.records.change(need, &Change::Read)).await;
        let is_left_alone =
            |record: Record| record.drain.is_none() && record.stopping_since.is_none();
        // The need is looked up afterwards, since it may have slept and be starting again.
        reading.is_ok_and(|reading| reading.record.is_some_and(is_left_alone))
            && matches!(state_of(cx, need).await, Ok(ActorState::Awake(_)))
    };
    !join_all(cx.replica.config.needs(&cx.flight.actor).iter().map(is_secure))
        .await
        .contains(&false)
}

/// Returns once all of the actor's needs are ready, and fails if one of them cannot start.
pub async fn wake_needs(cx: &FlightContext) -> FlightStep<()> {
    let actor = &cx.flight.actor;
    let needs = cx.replica.config.needs(actor);
    if needs.is_empty() {
        return Ok(());
    }
    cx.flight.keep_going_for(UNATTENDED_WAIT);
    let wakes = needs
        .iter()
        .map(|need| async move { wake_need(cx, need).await.map_err(|reason| (need, reason)) });
    let Err((need, reason)) = try_join_all(wakes).await else {
        cx.flight.set_obstacle(Obstacle::STARTING);
        return Ok(());
    };
    let cause = format!("it needs `{need}`, which gave {reason}; see `rouse why {need}`");
    warn!(name: LogKind::WakeFailed.name(), %actor, cause, "a need failed");
    cx.flight.set_obstacle(Obstacle::new(Reason::ActorFailed, cause));
    Err(Reason::ActorFailed)
}

async fn wake_need(cx: &FlightContext, need: &ActorId) -> FlightStep<()> {
    loop {
        until_awake(cx, need).await?;
        let Some(why) = cx.replica.deps.backend.unreachable_as_need(need).await else {
            return Ok(());
        };
        let cause = format!("it waits for `{need}`, which it needs: {why}");
        cx.flight.set_obstacle(Obstacle::new(Reason::ResumeInProgress, cause));
        sleep(REACHABILITY_INTERVAL).await;
    }
}

async fn state_of(cx: &FlightContext, need: &ActorId) -> FlightStep<ActorState> {
    let (replica, trace) = (&cx.replica, trace_for(&cx.flight.actor));
    let found = replica.look_up(need, Priority::UnderWay, None, &trace).await;
    let found = found.map_err(|failure| failure.reason())?;
    let hint = if cx.policy().is_local { ReadyHint::Replayable } else { ReadyHint::OneTry };
    Ok(replica.assess(&need.clone().into(), found, hint, cx.flight.mode(), &trace).await)
}

async fn until_awake(cx: &FlightContext, need: &ActorId) -> FlightStep<()> {
    let (replica, endpoint, trace) =
        (&cx.replica, need.clone().into(), trace_for(&cx.flight.actor));
    let state = state_of(cx, need).await?;
    if matches!(state, ActorState::Awake(_)) {
        return Ok(());
    }
    if is_in_maintenance(replica, need) {
        return Err(Reason::ActorAsleep);
    }
    while !replica.draining.is_cancelled() {
        replica.cooldowns.recent_failure(need).map_or(Ok(()), Err)?;
        let start = |flight| launch(replica, &cx.flights, flight, state.clone(), None, &trace);
        let kind =
            if cx.flight.is_brief() { WaiterKind::ControlFrame } else { WaiterKind::Background };
        let share = replica.spaces.share(need);
        let mut waiter = cx.flights.join_as_dependent(&endpoint, share, kind, start);
        loop {
            let cause = format!("it waits for `{need}`, which it needs");
            cx.flight.set_obstacle(Obstacle::new(waiter.obstacle(), cause));
            match timeout(OBSTACLE_INTERVAL, waiter.result()).await {
                Ok(FlightResult::Awake(_)) => return Ok(()),
                Ok(FlightResult::Failed(reason)) => return Err(reason),
                Ok(FlightResult::Dropped) => break,
                Err(_) => {}
            }
        }
    }
    // The replica is draining, which ends this flight too.
    pending().await
}

/// Wakes the needs of an actor that is up without them, because it was started from outside or a
/// need has crashed. Nothing waits for these wakes.
pub fn restore_needs(replica: &Arc<ReplicaState>, flights: &Arc<Flights>, actor: &ActorId) {
    for need in replica.config.needs(actor) {
        if !replica.deps.backend.is_up(&need)
            && !is_in_maintenance(replica, &need)
            && replica.cooldowns.recent_failure(&need).is_none()
        {
            let start = |flight| {
                launch(replica, flights, flight, ActorState::Asleep, None, &trace_for(actor))
            };
            flights.nudge(&need.clone().into(), replica.spaces.share(&need), start);
        }
    }
}

/// Returns whether the actor needs one that is kept down by `wake_on: never`, directly or not.
pub fn has_need_in_maintenance(replica: &ReplicaState, actor: &ActorId) -> bool {
    replica.config.with_all_needs(actor)[1..].iter().any(|need| is_in_maintenance(replica, need))
}

fn is_in_maintenance(replica: &ReplicaState, actor: &ActorId) -> bool {
    replica.config.policy(actor).wakes_only_by_hand && !replica.deps.backend.is_up(actor)
}

fn trace_for(dependent: &ActorId) -> Trace {
    let mut trace = Trace::default();
    trace.origin = Some(format!("{dependent}, which needs it").into());
    trace
}
