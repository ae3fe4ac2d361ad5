//! Remembers which calls have failed, so that steady traffic does not repeat them at once.
//!
//! Flights note their failed starts here, and requests are refused during the cooldown that
//! follows. [`RetryAfter`] holds the delays that a backend has asked for, of resumes here and of
//! lookups in the gate.

use std::{num::NonZeroUsize, time::Duration};

use lru::LruCache;
use parking_lot::Mutex;
use rouse_proto::{ActorId, Backoff, Reason};
use tokio::time::Instant;

use crate::state::Obstacle;

const REMEMBERED_ACTORS: NonZeroUsize = NonZeroUsize::new(32_768).unwrap();
/// The cooldown begins with the second failed start in a row, and doubles with each further one.
pub const COOLDOWN: Backoff = Backoff::between_millis(1000, 30_000);
/// A failure this long after the last cooldown ended starts a new count.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(300);

struct FailedStarts {
    reason: Reason,
    in_a_row: u32,
    cooldown_ends: Instant,
}

/// The actors that this replica should not try to resume yet.
pub struct Cooldowns {
    failed_starts: Mutex<LruCache<ActorId, FailedStarts>>,
    /// The actors whose next resume the backend has asked to delay.
    pub resumes_put_off: RetryAfter,
}

impl Cooldowns {
    /// Returns a table with no cooldowns.
    pub fn new() -> Self {
        let failed_starts = Mutex::new(LruCache::sparse(REMEMBERED_ACTORS));
        Self { failed_starts, resumes_put_off: RetryAfter::new() }
    }

    /// Counts a failed start towards the actor's cooldown, if the actor failed or was denied. An
    /// actor that was not found gets no cooldown, because it may be created at any moment.
    pub fn note_failed_start(&self, actor: &ActorId, reason: Reason) {
        if !matches!(reason, Reason::ActorFailed | Reason::ActorDenied) {
            return;
        }
        let mut failed_starts = self.failed_starts.lock();
        let last =
            failed_starts.peek(actor).filter(|f| f.cooldown_ends.elapsed() < FORGOTTEN_AFTER);
        let in_a_row = last.map_or(0, |last| last.in_a_row).saturating_add(1);
        let cooldown =
            in_a_row.checked_sub(2).map_or(Duration::ZERO, |earlier| COOLDOWN.pause(earlier));
        let cooldown_ends = Instant::now() + cooldown;
        failed_starts.put(actor.clone(), FailedStarts { reason, in_a_row, cooldown_ends });
    }

    /// Returns the reason to refuse requests with, while it is too soon for another start.
    pub fn recent_failure(&self, actor: &ActorId) -> Option<Reason> {
        let failed_starts = self.failed_starts.lock();
        failed_starts.peek(actor).filter(|f| Instant::now() < f.cooldown_ends).map(|f| f.reason)
    }

    /// Returns the actors whose last start failed, whether or not their cooldown has ended.
    pub fn failed_actors(&self) -> Vec<ActorId> {
        self.failed_starts.lock().iter().map(|(actor, _)| actor.clone()).collect()
    }

    /// Ends the actor's cooldown, and resets its count of failures.
    pub fn forget_failed_starts(&self, actor: &ActorId) {
        self.failed_starts.lock().pop(actor);
    }

    /// Clears all that would delay a resume of an actor that has been seen running.
    pub fn note_running(&self, actor: &ActorId) {
        self.forget_failed_starts(actor);
        self.resumes_put_off.0.lock().pop(actor);
    }
}

/// The actors for which the backend has asked that one kind of call be delayed.
pub struct RetryAfter(Mutex<LruCache<ActorId, (Instant, Obstacle)>>);

impl RetryAfter {
    /// Returns a table with no delays.
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::sparse(REMEMBERED_ACTORS)))
    }

    /// Notes that the actor's next call has to wait for `time`, because of `obstacle`.
    pub fn note(&self, actor: &ActorId, time: Duration, obstacle: Obstacle) {
        self.0.lock().put(actor.clone(), (Instant::now() + time, obstacle));
    }

    /// Returns until when and why the actor's next call has to wait, or `None` if it need not.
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
    async fn the_cooldown_begins_with_the_second_failure_and_doubles_up_to_a_bound() {
        let (cooldowns, actor) = (Cooldowns::new(), actor("a"));
        for seconds in [0, 1, 2, 4, 8, 16].into_iter().chain([30; 40]) {
            cooldowns.note_failed_start(&actor, Reason::ActorFailed);
            let started = Instant::now();
            while cooldowns.recent_failure(&actor) == Some(Reason::ActorFailed) {
                advance(ms(500)).await;
            }
            assert_eq!(started.elapsed(), Duration::from_secs(seconds));
        }
        advance(FORGOTTEN_AFTER).await;
        cooldowns.note_failed_start(&actor, Reason::ActorFailed);
        assert_eq!(cooldowns.recent_failure(&actor), None);
    }

    #[tokio::test(start_paused = true)]
    async fn an_actor_that_runs_or_was_only_missing_has_no_cooldown() {
        let (cooldowns, ran, missing) = (Cooldowns::new(), actor("ran"), actor("missing"));
        for _ in 0..3 {
            cooldowns.note_failed_start(&ran, Reason::ActorFailed);
            cooldowns.note_failed_start(&missing, Reason::ActorNotFound);
        }
        cooldowns.resumes_put_off.note(&ran, ms(5000), Obstacle::STARTING);
        cooldowns.note_running(&ran);
        assert_eq!([&ran, &missing].map(|actor| cooldowns.recent_failure(actor)), [None, None]);
        assert_eq!(cooldowns.resumes_put_off.until(&ran), None);
    }
}
