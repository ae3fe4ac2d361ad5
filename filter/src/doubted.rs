//! This module remembers the actors whose requests have just failed open, because no coordinator
//! could say whether they are down. Their next requests pass at once, so a fault of Rouse's does not
//! slow every one of them. `worker::failing_open` asks again in the background meanwhile.

use rouse_proto::{ActorId, v1::Presence};

use crate::{
    Millis,
    obstacles::{PEEK_INTERVAL, PEEK_TIMEOUT},
    tables::{self, LruCache},
};

const MOST_ACTORS: usize = 20_000;
/// An actor stays in doubt for this long after a question about it has come to nothing.
const DOUBTED_FOR: Millis = 1000;

struct DoubtedActor {
    until: Millis,
    next_check: Millis,
}

/// The actors that are in doubt.
pub struct DoubtedActors(LruCache<ActorId, DoubtedActor>);

impl Default for DoubtedActors {
    fn default() -> Self {
        Self(tables::unbounded())
    }
}

impl DoubtedActors {
    /// Notes that one of the actor's requests has run out of patience.
    pub fn add(&mut self, actor: &ActorId, now: Millis) {
        self.0.put(actor.clone(), DoubtedActor { until: now + DOUBTED_FOR, next_check: now });
        if self.0.len() > MOST_ACTORS {
            self.0.pop_lru();
        }
    }

    /// Returns `None` unless the actor is in doubt, and otherwise whether the caller should ask about
    /// it. The doubt then lasts until that call has ended.
    pub fn find(&mut self, actor: &ActorId, now: Millis) -> Option<bool> {
        let doubted = self.0.get_mut(actor).filter(|doubted| now < doubted.until)?;
        let wants_check = now >= doubted.next_check;
        if wants_check {
            let ended = now + PEEK_TIMEOUT + PEEK_INTERVAL;
            *doubted = DoubtedActor { until: ended, next_check: ended };
        }
        Some(wants_check)
    }

    /// Notes the end of a question about the actor. Any presence that is known ends the doubt.
    pub fn learn(&mut self, actor: &ActorId, presence: Presence, now: Millis) {
        if presence != Presence::Unknown {
            self.0.pop(actor);
        } else if let Some(doubted) = self.0.peek_mut(actor).filter(|one| now < one.until) {
            *doubted = DoubtedActor { until: now + DOUBTED_FOR, next_check: now + PEEK_INTERVAL };
        }
    }
}
