//! What coordinators last said each actor is waiting on. On a busy machine the reply to a call
//! can miss its deadline, and the request then gets this reason in its place.

use rouse_proto::{ActorId, Reason};

use crate::{
    Millis,
    tables::{self, LruCache},
};

pub const PEEK_TIMEOUT: Millis = 2000;
/// A herd shares one question, and its answer is never much older than this.
const PEEK_INTERVAL: Millis = 250;
const OUT_OF_DATE: Millis = 5000;
const MOST_ACTORS: usize = 20_000;

#[derive(Default)]
struct Entry {
    asked: Millis,
    heard: Option<(Reason, Millis)>,
}

pub struct Obstacles {
    entries: LruCache<ActorId, Entry>,
    last_answer: Millis,
}

/// When to ask about a call that is still unanswered: late, but with time for the answer.
pub fn peek_time(called: Millis, timeout: Millis) -> Millis {
    called + timeout - (timeout / 2).min(PEEK_TIMEOUT)
}

impl Default for Obstacles {
    fn default() -> Self {
        Self { entries: tables::unbounded(), last_answer: 0 }
    }
}

impl Obstacles {
    /// Whether to ask now. The next caller is told not to.
    pub fn should_peek(&mut self, actor: &ActorId, now: Millis) -> bool {
        let entry = self.entry(actor);
        let is_due = now >= entry.asked + PEEK_INTERVAL;
        if is_due {
            entry.asked = now;
        }
        is_due
    }

    /// Any answer, about any actor, shows that a coordinator is at work.
    pub fn note_answer(&mut self, now: Millis) {
        self.last_answer = now;
    }

    pub fn note(&mut self, actor: &ActorId, reason: Reason, now: Millis) {
        if reason.is_transient() {
            self.entry(actor).heard = Some((reason, now));
        }
    }

    /// `None` if no coordinator has answered anything since the call was sent.
    pub fn best_known(&self, actor: &ActorId, called: Millis, now: Millis) -> Option<Reason> {
        let heard = self.entries.peek(actor).and_then(|entry| entry.heard);
        let recent = heard.filter(|(_, at)| now < at + OUT_OF_DATE).map(|(reason, _)| reason);
        (self.last_answer > called).then(|| recent.unwrap_or(Reason::ResumeInProgress))
    }

    fn entry(&mut self, actor: &ActorId) -> &mut Entry {
        if self.entries.len() >= MOST_ACTORS && !self.entries.contains(actor) {
            self.entries.pop_lru();
        }
        self.entries.get_or_insert_mut_ref(actor, Entry::default)
    }
}
