//! Counts and limits the requests that wait, whatever they wait for.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use rouse_proto::ActorId;
use tokio::time::Instant;

use crate::gate::{Quota, Share};

pub struct Waiters(Mutex<State>);

struct State {
    quota: Quota,
    /// How many wait for each actor, and since when any have.
    actors: HashMap<ActorId, (usize, Instant)>,
}

/// One request's part of the limits, until it is dropped.
pub struct Seat<'a> {
    waiters: &'a Waiters,
    actor: ActorId,
    share: Share,
}

impl Waiters {
    pub fn new(limit: usize) -> Self {
        Self(Mutex::new(State { quota: Quota::new(limit), actors: HashMap::new() }))
    }

    /// `None` at a limit.
    pub fn seat(&self, actor: &ActorId, share: Share, most_for_actor: usize) -> Option<Seat<'_>> {
        let mut state = self.0.lock();
        let is_full = state.actors.get(actor).is_some_and(|(count, _)| *count >= most_for_actor);
        if is_full || !state.quota.take(share) {
            return None;
        }
        state.actors.entry(actor.clone()).or_insert_with(|| (0, Instant::now())).0 += 1;
        Some(Seat { waiters: self, actor: actor.clone(), share })
    }

    pub fn total(&self) -> usize {
        self.0.lock().quota.total()
    }

    /// How many wait for each actor, and for how long any have.
    pub fn by_actor(&self) -> HashMap<ActorId, (usize, Duration)> {
        let (state, now) = (self.0.lock(), Instant::now());
        let actors = state.actors.iter();
        actors.map(|(actor, (count, since))| (actor.clone(), (*count, now - *since))).collect()
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        let mut state = self.waiters.0.lock();
        state.quota.give_back(self.share);
        if let Some((count, _)) = state.actors.get_mut(&self.actor) {
            *count -= 1;
            if *count == 0 {
                state.actors.remove(&self.actor);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{gate::Spaces, testing::actor};

    #[test]
    fn a_seat_counts_against_both_limits_until_it_is_dropped() {
        let (waiters, a, b) = (Waiters::new(3), actor("a"), actor("b"));
        let seat = |actor| waiters.seat(actor, Spaces::default().share(actor), 2);
        let seats = [&a, &a, &a, &b, &b].map(seat);
        assert_eq!(seats.each_ref().map(Option::is_some), [true, true, false, true, false]);
        assert_eq!((waiters.total(), waiters.by_actor()[&a].0), (3, 2));
        drop(seats);
        assert_eq!((waiters.total(), waiters.by_actor().len()), (0, 0));
    }
}
