//! Which actors are in use, kept until a coordinator has stored that.

use rouse_proto::ActorId;

use crate::{Millis, tables::HashMap};

pub const REPORT_PERIOD: Millis = 500;
const FIRST_RETRY: Millis = 25;
/// Below the largest message that a coordinator takes.
const BATCH_BYTES: usize = 12_000;
/// Use that no coordinator has stored by then is dropped, so that the table has a bound.
const MOST_ROUNDS_UNHEARD: u64 = 3_600_000 / REPORT_PERIOD;

#[derive(Default)]
pub struct Activity {
    actors: HashMap<ActorId, Use>,
    /// How often it has reported. Uses are dated by this, which spares each a look at the clock.
    round: u64,
    next_report: Millis,
    failures: u32,
}

#[derive(Default)]
struct Use {
    /// Requests that have been sent on and have not ended.
    sent: u32,
    /// Each replay stands in for one of those, which is not open while the replay is held.
    replays: u32,
    first: Millis,
    /// The first round that covers its last use, until that has been stored.
    unheard: Option<u64>,
    is_managed: bool,
}

impl Use {
    fn is_open(&self) -> bool {
        self.sent > self.replays
    }

    fn has_streams(&self) -> bool {
        self.sent + self.replays > 0
    }
}

pub struct Batch {
    pub actors: Vec<ActorId>,
    round: u64,
}

/// One stream's part in its actor's use. Give it to `Activity::end`.
pub struct Presence {
    actor: ActorId,
    is_sent: bool,
    is_replay: bool,
}

impl Activity {
    /// For a replay that has just arrived.
    pub fn begin_replay(&mut self, actor: &ActorId, now: Millis) -> Presence {
        self.enter(actor, now).replays += 1;
        Presence { actor: actor.clone(), is_sent: false, is_replay: true }
    }

    pub fn send(
        &mut self,
        actor: &ActorId,
        is_replay: bool,
        is_managed: bool,
        now: Millis,
    ) -> Presence {
        let unheard = Some(self.round + 1);
        let entry = match self.actors.get_mut(actor) {
            Some(entry) => entry,
            None => self.enter(actor, now),
        };
        (entry.sent, entry.unheard, entry.is_managed) = (entry.sent + 1, unheard, is_managed);
        Presence { actor: actor.clone(), is_sent: true, is_replay }
    }

    pub fn end(&mut self, presence: &Presence) {
        let Some(entry) = self.actors.get_mut(&presence.actor) else { return };
        if entry.is_open() {
            entry.unheard = Some(self.round + 1);
        }
        entry.sent = entry.sent.saturating_sub(presence.is_sent.into());
        entry.replays = entry.replays.saturating_sub(presence.is_replay.into());
        if !entry.is_managed && !entry.has_streams() {
            self.actors.remove(&presence.actor);
        }
    }

    pub fn next_report(&self) -> Option<Millis> {
        (!self.actors.is_empty()).then_some(self.next_report)
    }

    /// The batches to send now, if any are due.
    pub fn reports(&mut self, now: Millis) -> Vec<Batch> {
        if now < self.next_report {
            return Vec::new();
        }
        (self.round, self.next_report) = (self.round + 1, now + REPORT_PERIOD);
        let (round, mut batches, mut room) = (self.round, Vec::new(), 0);
        self.actors.retain(|actor, entry| {
            if entry.is_open() {
                entry.unheard = Some(round);
            }
            // Sleep may be turned on while a stream is open.
            let is_long = entry.is_open() && now >= entry.first + REPORT_PERIOD;
            if is_long || (entry.is_managed && entry.unheard.is_some()) {
                let bytes = actor.as_str().len() + 2;
                if room < bytes {
                    batches.push(Batch { actors: Vec::new(), round });
                    room = BATCH_BYTES;
                }
                room -= bytes;
                batches.last_mut().into_iter().for_each(|batch| batch.actors.push(actor.clone()));
            }
            entry.has_streams()
                || entry.unheard.is_some_and(|since| round < since + MOST_ROUNDS_UNHEARD)
        });
        batches
    }

    pub fn note_stored(&mut self, batch: &Batch) {
        self.failures = 0;
        for actor in &batch.actors {
            let Some(entry) = self.actors.get_mut(actor) else { continue };
            entry.unheard.take_if(|round| *round <= batch.round);
            if entry.unheard.is_none() && !entry.has_streams() {
                self.actors.remove(actor);
            }
        }
    }

    /// The next try soon goes to another replica.
    pub fn note_lost(&mut self, batch: &Batch, now: Millis) {
        let is_managed = |actor| self.actors.get(actor).is_some_and(|entry| entry.is_managed);
        if batch.actors.iter().any(is_managed) {
            self.next_report = self.next_report.min(now + (FIRST_RETRY << self.failures.min(5)));
            self.failures = self.failures.saturating_add(1);
        }
    }

    #[cold]
    fn enter(&mut self, actor: &ActorId, now: Millis) -> &mut Use {
        self.actors.entry(actor.clone()).or_insert(Use { first: now, ..Use::default() })
    }
}
