//! A flight's first step, which takes room for its actor and all that actor's needs. This file also
//! has the task that grants the claims, and puts other actors to sleep for claims that do not fit.
//! The crate's `room` module makes the decisions, and `sleep` carries out the evictions.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use rouse_proto::{
    ActorId, Reason,
    timing::{self, ms},
};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::warn;

use super::{context::FlightContext, table::Flights};
use crate::{
    config::Group,
    record::{Change, DrainKind, Phase},
    replica::ReplicaState,
    room::{ClaimState, Claimant, Eviction, Idleness, Leaving, RoomClaim},
    sleep::{SleepFailure, SleepOrder, needed_by, put_to_sleep},
    state::Obstacle,
    windows::is_kept_awake,
};

/// While claims wait, they are looked at this often, since actors fall idle and exit unannounced.
const REVIEW_INTERVAL: Duration = Duration::from_millis(50);
/// A victim that was busy, or did not finish its requests, is not chosen again for this long.
const SPARED_FOR: Duration = Duration::from_secs(10);

/// Returns once the flight has its room. The result is `None` for an actor that is not local, or
/// that has no group and no needs and is not being put to sleep.
pub async fn take_room(cx: &FlightContext) -> Option<RoomClaim> {
    let (replica, actor) = (&cx.replica, &cx.flight.actor);
    let is_alone = replica.config.group(actor).is_none() && replica.config.needs(actor).is_empty();
    if !cx.policy().is_local || (is_alone && !replica.room.is_leaving(actor)) {
        return None;
    }
    let (mut claim, needs_task) = replica.room.claim(actor, cx.flight.clone());
    if needs_task {
        (replica.deps.spawn)(Box::pin(grant_claims(replica.clone())));
    }
    loop {
        let state = claim.state.borrow_and_update().clone();
        match state {
            ClaimState::Granted => break,
            ClaimState::Pending => {}
            ClaimState::Full(Group { name, max_awake }) => {
                let cause = format!("`{name}` is at its `max_awake` of {max_awake}");
                warn!(%actor, cause, "waits for room");
                cx.flight.set_obstacle(Obstacle::new(Reason::NoCapacity, cause));
            }
        }
        let _ = claim.state.changed().await;
    }
    cx.flight.set_obstacle(Obstacle::STARTING);
    Some(claim)
}

/// Ends the wake of a local actor that is to be put to sleep, if one is under way. Requests that
/// wait begin a new flight, which the returned mark holds back until the sleep is over. Without
/// `force`, the wake of an actor that another needs is left alone.
pub fn cancel_start(
    replica: &ReplicaState,
    flights: &Flights,
    actor: &ActorId,
    force: bool,
) -> Result<Option<Leaving>, SleepFailure> {
    let flight =
        flights.get(&actor.clone().into()).filter(|_| replica.config.policy(actor).is_local);
    let Some(flight) = flight else { return Ok(None) };
    let leaving =
        replica.room.begin_stop(actor, !force).map_err(|dependent| needed_by(&dependent))?;
    flight.cancel();
    Ok(Some(leaving))
}

/// Grants the claims that fit, and starts evictions for the others. Runs for as long as any claim
/// waits.
async fn grant_claims(replica: Arc<ReplicaState>) {
    while replica.room.grant() {
        let mut idleness = BTreeMap::new();
        for actor in replica.deps.backend.actors_up() {
            idleness.extend(idleness_of(&replica, &actor).await.map(|rating| (actor, rating)));
        }
        for eviction in replica.room.choose_victims(idleness) {
            replica.spawn_work(evict(replica.clone(), eviction));
        }
        let review = Instant::now() + REVIEW_INTERVAL;
        let review = replica.room.next_end_of_sparing().map_or(review, |end| end.min(review));
        let _ = timeout_at(review, replica.room.changed.notified()).await;
    }
}

/// Returns how good a victim the actor is, or `None` if a window keeps it awake, a wake or a sleep of
/// it is under way, or its record cannot be read.
async fn idleness_of(replica: &ReplicaState, actor: &ActorId) -> Option<Idleness> {
    let reading = replica.records.change(actor, &Change::Read).await.ok()?;
    if is_kept_awake(replica, actor, &reading) {
        return None;
    }
    let record = reading.record.filter(|record| record.phase == Phase::Awake);
    match record.map(|record| reading.now.saturating_sub(record.used_at)) {
        _ if reading.is_leased => None,
        None => Some(Idleness::AbandonedStart),
        Some(unused @ ..timing::IN_USE) => Some(Idleness::InUse(ms(unused))),
        Some(unused) => Some(Idleness::Idle(ms(unused))),
    }
}

/// Puts a victim to sleep after its dependents, and spares it for a while if that fails.
async fn evict(replica: Arc<ReplicaState>, Eviction { victim, room_for, leaving }: Eviction) {
    while replica.room.has_leaving_dependent(&victim) {
        sleep(REVIEW_INTERVAL / 5).await;
    }
    let trigger = &format!("room for {room_for}");
    let order = SleepOrder { kind: DrainKind::Requested, trigger, overrides_window: false };
    let slept = put_to_sleep(&replica, &victim, order).await;
    if slept.is_err() || replica.deps.backend.is_up(&victim) {
        replica.room.spare(&victim, SPARED_FOR);
    }
    drop(leaving);
}
