//! This module chooses the responses that are read under `routing: existing`, to learn whether an
//! actor that is cached as awake can still be reached. Reading each would cost a busy actor several
//! percent of its throughput, and one in each millisecond shows a failure almost as soon.

use rouse_proto::ActorId;

use crate::Millis;

/// The actors that have had a request chosen in the latest millisecond.
#[derive(Default)]
pub struct ResponseSample {
    time: Millis,
    actors: Vec<ActorId>,
}

impl ResponseSample {
    /// Returns whether to read the response to a request that is being sent to this actor.
    pub fn takes(&mut self, actor: &ActorId, now: Millis) -> bool {
        if std::mem::replace(&mut self.time, now) != now {
            self.actors.clear();
        }
        let is_first = !self.actors.contains(actor);
        if is_first {
            self.actors.push(actor.clone());
        }
        is_first
    }
}
