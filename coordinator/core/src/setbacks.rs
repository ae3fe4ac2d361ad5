//! Resumes that failed, remembered so that steady traffic does not repeat them.

use std::{num::NonZeroUsize, time::Duration};

use lru::LruCache;
use parking_lot::Mutex;
use rouse_proto::{ActorId, Reason};
use tokio::time::Instant;

use crate::state::Obstacle;

const REMEMBERED_ACTORS: NonZeroUsize = NonZeroUsize::new(32_768).unwrap();
const FIRST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(30);
/// A failure this long after the last rest ended starts a new count.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(300);

struct FailedStarts {
    reason: Reason,
    in_a_row: u32,
    rest_ends: Instant,
}

pub struct Setbacks {
    failed_starts: Mutex<LruCache<ActorId, FailedStarts>>,
    pub resumes_put_off: PutOff,
}

impl Setbacks {
    pub fn new() -> Self {
        let failed_starts = Mutex::new(LruCache::sparse(REMEMBERED_ACTORS));
        Self { failed_starts, resumes_put_off: PutOff::new() }
    }

    /// An actor that was not found is left out: it may be created at any moment.
    pub fn note_failed_start(&self, actor: &ActorId, reason: Reason) {
        if !matches!(reason, Reason::ActorFailed | Reason::ActorDenied) {
            return;
        }
        let mut failed_starts = self.failed_starts.lock();
        let last = failed_starts.peek(actor).filter(|f| f.rest_ends.elapsed() < FORGOTTEN_AFTER);
        let in_a_row = last.map_or(0, |last| last.in_a_row).saturating_add(1);
        let rest = in_a_row.checked_sub(2).map_or(Duration::ZERO, |doublings| {
            FIRST_REST.saturating_mul(2u32.saturating_pow(doublings)).min(LONGEST_REST)
        });
        let rest_ends = Instant::now() + rest;
        failed_starts.put(actor.clone(), FailedStarts { reason, in_a_row, rest_ends });
    }

    /// What to tell requests at once, while it is too soon for another start.
    pub fn recent_failure(&self, actor: &ActorId) -> Option<Reason> {
        let failed_starts = self.failed_starts.lock();
        failed_starts.peek(actor).filter(|f| Instant::now() < f.rest_ends).map(|f| f.reason)
    }

    pub fn failed_actors(&self) -> Vec<ActorId> {
        self.failed_starts.lock().iter().map(|(actor, _)| actor.clone()).collect()
    }

    pub fn forget_failed_starts(&self, actor: &ActorId) {
        self.failed_starts.lock().pop(actor);
    }

    pub fn note_running(&self, actor: &ActorId) {
        self.forget_failed_starts(actor);
        self.resumes_put_off.0.lock().pop(actor);
    }
}

/// The actors for which the backend has asked not to get some call yet.
pub struct PutOff(Mutex<LruCache<ActorId, (Instant, Obstacle)>>);

impl PutOff {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::sparse(REMEMBERED_ACTORS)))
    }

    pub fn note(&self, actor: &ActorId, time: Duration, obstacle: Obstacle) {
        self.0.lock().put(actor.clone(), (Instant::now() + time, obstacle));
    }

    pub fn until(&self, actor: &ActorId) -> Option<(Instant, Obstacle)> {
        self.0.lock().peek(actor).filter(|(until, _)| Instant::now() < *until).cloned()
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;
    use crate::testing::{actor, ms};

    #[tokio::test(start_paused = true)]
    async fn starts_rest_from_the_second_failure_for_a_time_that_doubles_up_to_a_bound() {
        let (setbacks, actor) = (Setbacks::new(), actor("a"));
        for seconds in [0, 1, 2, 4, 8, 16].into_iter().chain([30; 40]) {
            setbacks.note_failed_start(&actor, Reason::ActorFailed);
            let started = Instant::now();
            while setbacks.recent_failure(&actor) == Some(Reason::ActorFailed) {
                advance(ms(500)).await;
            }
            assert_eq!(started.elapsed(), Duration::from_secs(seconds));
        }
        advance(FORGOTTEN_AFTER).await;
        setbacks.note_failed_start(&actor, Reason::ActorFailed);
        assert_eq!(setbacks.recent_failure(&actor), None);
    }

    #[tokio::test(start_paused = true)]
    async fn an_actor_that_runs_or_was_only_missing_has_no_setback() {
        let (setbacks, ran, missing) = (Setbacks::new(), actor("ran"), actor("missing"));
        for _ in 0..3 {
            setbacks.note_failed_start(&ran, Reason::ActorFailed);
            setbacks.note_failed_start(&missing, Reason::ActorNotFound);
        }
        setbacks.resumes_put_off.note(&ran, ms(5000), Obstacle::STARTING);
        setbacks.note_running(&ran);
        assert_eq!([&ran, &missing].map(|actor| setbacks.recent_failure(actor)), [None, None]);
        assert_eq!(setbacks.resumes_put_off.until(&ran), None);
    }
}
