//! Counts and limits the requests that wait, whatever they wait for. `request` takes a slot here
//! before it joins a flight or when its lookup is slow, and `Coordinator` reads the counts for
//! metrics and status.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use rouse_proto::ActorId;
use tokio::time::Instant;

use crate::gate::{Quota, Share};

/// The waiting requests of one replica, with a limit for each actor and a total that spaces share.
pub struct Waiters(Mutex<WaiterCounts>);

struct WaiterCounts {
    quota: Quota,
    /// For each actor, how many requests wait for it, and since when at least one has.
    actors: HashMap<ActorId, (usize, Instant)>,
}

/// One request's part of the limits, until it is dropped.
pub struct WaiterSlot<'a> {
    waiters: &'a Waiters,
    actor: ActorId,
    share: Share,
}

impl Waiters {
    /// Returns an empty count that allows `limit` waiters in all.
    pub fn new(limit: usize) -> Self {
        Self(Mutex::new(WaiterCounts { quota: Quota::new(limit), actors: HashMap::new() }))
    }

    /// Counts one more waiter for the actor. Returns `None` if the actor, its share or the replica
    /// is at its limit.
    pub fn slot(
        &self,
        actor: &ActorId,
        share: Share,
        most_for_actor: usize,
    ) -> Option<WaiterSlot<'_>> {
        let mut state = self.0.lock();
        let is_full = state.actors.get(actor).is_some_and(|(count, _)| *count >= most_for_actor);
        if is_full || !state.quota.take(share) {
            return None;
        }
        state.actors.entry(actor.clone()).or_insert_with(|| (0, Instant::now())).0 += 1;
        Some(WaiterSlot { waiters: self, actor: actor.clone(), share })
    }

    /// Returns how many requests wait, for all actors together.
    pub fn total(&self) -> usize {
        self.0.lock().quota.total()
    }

    /// Returns, for each actor, how many requests wait for it and for how long at least one has.
    pub fn by_actor(&self) -> HashMap<ActorId, (usize, Duration)> {
        let (state, now) = (self.0.lock(), Instant::now());
        let actors = state.actors.iter();
        actors.map(|(actor, (count, since))| (actor.clone(), (*count, now - *since))).collect()
    }
}

impl Drop for WaiterSlot<'_> {
    fn drop(&mut self) {
        let mut state = self.waiters.0.lock();
        state.quota.give_back(self.share);
        match state.actors.get_mut(&self.actor) {
            Some((count @ 2.., _)) => *count -= 1,
            _ => _ = state.actors.remove(&self.actor),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{gate::Spaces, testing::actor};

    #[test]
    fn a_slot_counts_against_both_limits_until_it_is_dropped() {
        let (waiters, a, b) = (Waiters::new(3), actor("a"), actor("b"));
        let slot = |actor| waiters.slot(actor, Spaces::default().share(actor), 2);
        let slots = [&a, &a, &a, &b, &b].map(slot);
        assert_eq!(slots.each_ref().map(Option::is_some), [true, true, false, true, false]);
        assert_eq!((waiters.total(), waiters.by_actor()[&a].0), (3, 2));
        drop(slots);
        assert_eq!((waiters.total(), waiters.by_actor().len()), (0, 0));
    }
}
