//! Decides how workers treat an actor's open tunnels, which are its WebSockets and TCP connections.
//!
//! Each worker asks about once a second for as long as the actor is awake, so a change of
//! `quiet_connections` reaches tunnels that are open already. The workers' side is `tunnels.rs` in
//! the filter.

use std::time::Duration;

use rouse_proto::{
    ActorId,
    timing::{self, ms},
    v1::{TunnelKinds, TunnelRule},
};
use tokio::time::{Instant, timeout};

use crate::{backend::Fault, gate::Priority, record::Change, replica::ReplicaState, trace::Trace};

/// A lookup gets this long to confirm that an actor is asleep, before its tunnels are closed.
const LOOKUP_WAIT: Duration = Duration::from_secs(1);

/// Notes which kinds of tunnel are in use, and returns the rule for all of the actor's. The result is
/// `None` if the rule depends on the store, and that does not answer.
pub async fn review(
    replica: &ReplicaState,
    actor: &ActorId,
    in_use: TunnelKinds,
) -> Option<TunnelRule> {
    let policy = replica.config.policy(actor);
    if policy.idle.is_none() {
        return Some(TunnelRule::KeepAwake);
    }
    let has_record = store_kinds(replica, actor, in_use).await;
    if !policy.sleeps_when_quiet {
        return Some(TunnelRule::KeepAwake);
    }
    // A need that is awake now may sleep later, when no worker asks about this actor any more.
    let wakes_only_by_hand = |one: &ActorId| replica.config.policy(one).wakes_only_by_hand;
    let tunnels_can_wake = !policy.sleep_closes_connections
        && !replica.config.with_all_needs(actor).iter().any(wakes_only_by_hand);
    Some(match has_record? {
        false if tunnels_can_wake => TunnelRule::Asleep,
        // A store that has lost its data has no record of a running actor either, so a lookup has to
        // confirm the sleep before anything is closed.
        false if is_found_asleep(replica, actor).await => TunnelRule::Close,
        _ => TunnelRule::MayBeQuiet,
    })
}

/// Writes the kinds to the actor's record, unless another worker's review has just done that.
/// Returns whether the actor has a record or a lease, or `None` if the store fails.
async fn store_kinds(replica: &ReplicaState, actor: &ActorId, kinds: TunnelKinds) -> Option<bool> {
    let (records, TunnelKinds { websocket, tcp }) = (&replica.records, kinds);
    let covers = |(time, stored): (Instant, TunnelKinds)| {
        time.elapsed() < ms(timing::TUNNEL_REVIEW / 2)
            && (stored.websocket || !websocket)
            && (stored.tcp || !tcp)
    };
    let last = records.schedule().get(actor).and_then(|entry| entry.tunnels_stored);
    if last.is_some_and(covers) {
        return Some(true);
    }
    let change = if websocket || tcp { Change::Tunnels { websocket, tcp } } else { Change::Read };
    let reading = records.change(actor, &change).await.ok()?;
    if let Some(entry) = records.schedule().get(actor).filter(|_| reading.record.is_some()) {
        entry.tunnels_stored = Some((Instant::now(), kinds));
    }
    Some(reading.record.is_some() || reading.is_leased)
}

async fn is_found_asleep(replica: &ReplicaState, actor: &ActorId) -> bool {
    let trace = Trace::default();
    match timeout(LOOKUP_WAIT, replica.look_up(actor, Priority::Again, None, &trace)).await {
        Ok(Ok(None)) => !replica.deps.backend.is_up(actor),
        Ok(Err(failure)) => failure.fault == Fault::NotFound,
        Ok(Ok(Some(_))) | Err(_) => false,
    }
}
