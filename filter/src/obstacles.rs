//! This module remembers the obstacle that coordinators last gave for each actor, which is the
//! reason why its waiters are still waiting.
//!
//! On a busy machine the reply to a `Wake` call can miss its deadline. So the worker calls `Peek`
//! ahead of the deadline, and a request whose reply is late is refused with the remembered reason.
//! Under `fail_open`, the same table has when each actor was last confirmed to be down.

use rouse_proto::{ActorId, Reason};

use crate::{
    Millis,
    tables::{self, LruCache},
};

/// The timeout of a `Peek` call, and so the furthest ahead of a deadline that one is sent.
pub const PEEK_TIMEOUT: Millis = 2000;
/// All the waiters for an actor share one `Peek` in this time, so its answer is never much older
/// than this.
pub const PEEK_INTERVAL: Millis = 250;
/// An obstacle that was heard this long ago is not given as a reason.
const OUT_OF_DATE: Millis = 5000;
const MOST_ACTORS: usize = 20_000;

#[derive(Default)]
struct ObstacleEntry {
    /// The time when the last `Peek` was sent.
    asked: Millis,
    /// The last obstacle, and the time when it was heard.
    heard: Option<(Reason, Millis)>,
    /// The time when a coordinator was last asked to confirm that the actor is down.
    asked_to_confirm: Millis,
    /// The time when a coordinator last confirmed it, and whether the actor was only not ready.
    confirmed_down: Option<(Millis, bool)>,
}

/// The last known obstacle of each actor, and the time when any coordinator last answered.
pub struct Obstacles {
    entries: LruCache<ActorId, ObstacleEntry>,
    last_answer: Millis,
}

/// Returns when to send a `Peek` for a call that is still unanswered. That is late in the call's
/// timeout, but leaves time for the answer.
pub fn peek_time(called: Millis, timeout: Millis) -> Millis {
    called + timeout - (timeout / 2).min(PEEK_TIMEOUT)
}

/// Returns whether `PEEK_INTERVAL` has passed since `last`, which is then set to `now`.
fn take_turn(last: &mut Millis, now: Millis) -> bool {
    let is_due = now >= *last + PEEK_INTERVAL;
    if is_due {
        *last = now;
    }
    is_due
}

impl Default for Obstacles {
    fn default() -> Self {
        Self { entries: tables::unbounded(), last_answer: 0 }
    }
}

impl Obstacles {
    /// Returns whether to send a `Peek` for the actor now. After a `true`, it returns `false` for
    /// that actor until `PEEK_INTERVAL` has passed.
    pub fn should_peek(&mut self, actor: &ActorId, now: Millis) -> bool {
        take_turn(&mut self.entry(actor).asked, now)
    }

    /// Returns whether to ask now if the actor is down, at the same pace as [`Self::should_peek`].
    pub fn should_confirm(&mut self, actor: &ActorId, now: Millis) -> bool {
        take_turn(&mut self.entry(actor).asked_to_confirm, now)
    }

    /// Notes that a coordinator has confirmed that the actor is down, or else that it runs and is not
    /// ready.
    pub fn note_down(&mut self, actor: &ActorId, is_running: bool, now: Millis) {
        self.entry(actor).confirmed_down = Some((now, is_running));
    }

    /// Returns whether a coordinator has confirmed, at `time` or later, that the actor is down or is
    /// not ready.
    pub fn was_down_since(&self, actor: &ActorId, time: Millis) -> bool {
        self.confirmation(actor).is_some_and(|(at, _)| at >= time)
    }

    /// Returns whether the last confirmation was that the actor runs and is not ready.
    pub fn is_only_unready(&self, actor: &ActorId) -> bool {
        self.confirmation(actor).is_some_and(|(_, is_running)| is_running)
    }

    fn confirmation(&self, actor: &ActorId) -> Option<(Millis, bool)> {
        self.entries.peek(actor)?.confirmed_down
    }

    /// Notes that a call was answered. Any answer, about any actor, shows that a coordinator is at
    /// work.
    pub fn note_answer(&mut self, now: Millis) {
        self.last_answer = now;
    }

    /// Remembers a reason as the actor's obstacle, if it is one that waiting may clear.
    pub fn note(&mut self, actor: &ActorId, reason: Reason, now: Millis) {
        if reason.is_transient() {
            self.entry(actor).heard = Some((reason, now));
        }
    }

    /// Returns the reason to give for a call that ran out of time: the actor's recent obstacle, or
    /// else `resume_in_progress`. Returns `None` if no coordinator has answered anything since the
    /// call was sent.
    pub fn best_known(&self, actor: &ActorId, called: Millis, now: Millis) -> Option<Reason> {
        let heard = self.entries.peek(actor).and_then(|entry| entry.heard);
        let recent = heard.filter(|(_, at)| now < at + OUT_OF_DATE).map(|(reason, _)| reason);
        (self.last_answer > called).then(|| recent.unwrap_or(Reason::ResumeInProgress))
    }

    fn entry(&mut self, actor: &ActorId) -> &mut ObstacleEntry {
        if self.entries.len() >= MOST_ACTORS && !self.entries.contains(actor) {
            self.entries.pop_lru();
        }
        self.entries.get_or_insert_mut_ref(actor, ObstacleEntry::default)
    }
}
