//! `max_awake`. Actors get room in the order that they first asked, so none starves.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rouse_core::backend::{Failure, Fault};
use rouse_proto::ActorId;
use tokio::time::Instant;

use super::Fleet;
use crate::settings::Group;

/// A wake asks several times a second, for as long as a request waits.
const GIVEN_UP_AFTER: Duration = Duration::from_secs(2);
/// Reports come twice a second.
const IN_USE: Duration = Duration::from_secs(1);
/// How long to wait for an actor to fall idle, before one that is in use is drained.
const PATIENCE: Duration = Duration::from_secs(1);
/// For an actor that was busy, or did not finish its requests.
const SPARED_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Room(Mutex<HashMap<Arc<str>, Arc<Mutex<Queue>>>>);

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Asker>,
    /// They have room, and may not have started yet.
    admitted: HashSet<ActorId>,
    leaving: HashSet<ActorId>,
    spared: HashMap<ActorId, Instant>,
}

struct Asker {
    actor: ActorId,
    first_asked: Instant,
    last_asked: Instant,
}

/// Keeps an actor's room while it starts.
pub struct Place(Arc<Mutex<Queue>>, ActorId);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.lock().admitted.remove(&self.1);
    }
}

impl Queue {
    /// Or how many have to leave first, and how long it has waited.
    fn admit(
        &mut self,
        actor: &ActorId,
        awake: &[ActorId],
        most: usize,
    ) -> Result<(), (usize, Duration)> {
        let now = Instant::now();
        self.waiting.retain(|asker| now < asker.last_asked + GIVEN_UP_AFTER);
        self.spared.retain(|_, until| now < *until);
        let ahead =
            self.waiting.iter().position(|asker| asker.actor == *actor).unwrap_or_else(|| {
                self.waiting.push_back(Asker {
                    actor: actor.clone(),
                    first_asked: now,
                    last_asked: now,
                });
                self.waiting.len() - 1
            });
        let taken =
            self.admitted.len() + awake.iter().filter(|one| !self.admitted.contains(*one)).count();
        if taken + ahead >= most {
            self.waiting[ahead].last_asked = now;
            return Err((taken + ahead + 1 - most, now - self.waiting[ahead].first_asked));
        }
        self.waiting.remove(ahead);
        self.admitted.insert(actor.clone());
        Ok(())
    }

    fn may_leave(&self, actor: &ActorId) -> bool {
        !self.leaving.contains(actor) && !self.spared.contains_key(actor)
    }
}

impl Fleet {
    /// If there is none, it begins to make some, and the caller asks again.
    pub(super) async fn find_room(&self, actor: &ActorId, group: &Group) -> Result<Place, Failure> {
        let queue = self.room.0.lock().entry(group.name.clone()).or_default().clone();
        let (mut awake, short, waited) = {
            let mut locked = queue.lock();
            let awake = self.awake_in(group);
            match locked.admit(actor, &awake, group.max_awake) {
                Ok(()) => return Ok(Place(queue.clone(), actor.clone())),
                Err((short, waited)) => (awake, short, waited),
            }
        };
        awake.retain(|other| {
            let queue = queue.lock();
            queue.leaving.len() < short && queue.may_leave(other)
        });
        self.make_room(queue, awake, actor, short, waited).await;
        let Group { name, max_awake } = group;
        Err(Failure::new(Fault::Full, format!("`{name}` is at its `max_awake` of {max_awake}")))
    }

    fn awake_in(&self, group: &Group) -> Vec<ActorId> {
        let mut awake = self.actors_up();
        awake.retain(|actor| self.is_in(actor, group));
        awake
    }

    pub(super) fn is_in(&self, actor: &ActorId, group: &Group) -> bool {
        self.spec(actor)
            .is_some_and(|spec| spec.group.as_ref().is_some_and(|own| own.name == group.name))
    }

    async fn make_room(
        &self,
        queue: Arc<Mutex<Queue>>,
        candidates: Vec<ActorId>,
        asker: &ActorId,
        short: usize,
        waited: Duration,
    ) {
        let Some(coordinator) = self.coordinator() else { return };
        let mut longest_unused = None;
        for actor in candidates {
            let unused = coordinator.unused_for(&actor).await;
            longest_unused = longest_unused.max(unused.map(|time| (time, actor)));
        }
        let Some((unused, actor)) = longest_unused else { return };
        {
            let mut queue = queue.lock();
            let is_its_turn = unused >= IN_USE || (waited >= PATIENCE && queue.leaving.is_empty());
            if !is_its_turn || queue.leaving.len() >= short || !queue.leaving.insert(actor.clone())
            {
                return;
            }
        }
        let trigger = format!("room for {asker}");
        tokio::spawn(async move {
            let slept = coordinator.sleep(actor.clone(), false, trigger).await;
            let mut queue = queue.lock();
            queue.leaving.remove(&actor);
            if slept.is_err() {
                queue.spared.insert(actor, Instant::now() + SPARED_FOR);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn room_goes_to_whoever_asked_first_and_still_asks() {
        let [a, b, c] = ["a", "b", "c"].map(|name| name.parse::<ActorId>().unwrap());
        let (mut queue, awake) = (Queue::default(), [a.clone()]);
        assert_eq!(queue.admit(&b, &awake, 1), Err((1, Duration::ZERO)));
        assert_eq!(queue.admit(&c, &awake, 1), Err((2, Duration::ZERO)));
        assert!(queue.admit(&a, &[], 1).is_err() && queue.admit(&c, &[], 1).is_err());
        assert_eq!(queue.admit(&b, &[], 1), Ok(()));
        assert!(queue.admit(&c, &[], 1).is_err(), "b has not started yet");

        queue.admitted.clear();
        advance(GIVEN_UP_AFTER).await;
        assert_eq!(queue.admit(&a, &[], 1), Ok(()));
    }
}
