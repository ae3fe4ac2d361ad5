//! Which names the backend has said exist.

use std::{num::NonZeroUsize, time::Duration};

use lru::LruCache;
use rouse_proto::ActorId;
use tokio::time::Instant;

/// Two tables, so that a flood of invented names pushes no real one out.
const REMEMBERED_REAL: NonZeroUsize = NonZeroUsize::new(50_000).unwrap();
const REMEMBERED_MISSING: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
/// Short, because the actor may be created at any moment.
const MISSING_FOR: Duration = Duration::from_secs(1);
const MOST_TRUST: u8 = 16;

pub struct Names {
    real: LruCache<ActorId, ()>,
    missing: LruCache<ActorId, Instant>,
    /// Rises with each new name that is real, and falls faster with each that is not.
    trust: u8,
}

impl Names {
    pub fn new() -> Self {
        let real = LruCache::sparse(REMEMBERED_REAL);
        Self { real, missing: LruCache::sparse(REMEMBERED_MISSING), trust: MOST_TRUST }
    }

    pub fn note_real(&mut self, actor: &ActorId) {
        if self.real.put(actor.clone(), ()).is_none() {
            self.missing.pop(actor);
            self.trust = (self.trust + 1).min(MOST_TRUST);
        }
    }

    pub fn note_missing(&mut self, actor: &ActorId) {
        self.real.pop(actor);
        self.missing.put(actor.clone(), Instant::now());
        self.trust = self.trust.saturating_sub(4);
    }

    pub fn is_real(&self, actor: &ActorId) -> bool {
        self.real.contains(actor)
    }

    pub fn was_just_missing(&self, actor: &ActorId) -> bool {
        self.missing.peek(actor).is_some_and(|at| at.elapsed() < MISSING_FOR)
    }

    pub fn are_new_ones_mostly_real(&self) -> bool {
        self.trust > MOST_TRUST / 2
    }
}
