//! Remembers which actor names the backend has confirmed, and which it has just failed to find. The
//! gate in `lookups` uses this to serve real actors first during a flood of invented names.

use std::{num::NonZeroUsize, time::Duration};

use lru::LruCache;
use rouse_proto::ActorId;
use tokio::time::Instant;

/// Real and missing names have separate tables, so that a flood of invented names pushes no real
/// one out.
const REMEMBERED_REAL: NonZeroUsize = NonZeroUsize::new(50_000).unwrap();
const REMEMBERED_MISSING: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
/// A name counts as missing only for this short time, because the actor may be created at any
/// moment.
const MISSING_FOR: Duration = Duration::from_secs(1);
const MOST_TRUST: u8 = 16;

/// What one backend's lookups have shown about which actors exist.
pub struct KnownNames {
    real: LruCache<ActorId, ()>,
    missing: LruCache<ActorId, Instant>,
    /// A score that rises with each new name that is real, and falls faster with each name that is
    /// not.
    trust: u8,
}

impl KnownNames {
    /// Returns empty tables. New names are taken to be mostly real until lookups show otherwise.
    pub fn new() -> Self {
        let real = LruCache::sparse(REMEMBERED_REAL);
        Self { real, missing: LruCache::sparse(REMEMBERED_MISSING), trust: MOST_TRUST }
    }

    /// Notes that the backend has answered a lookup for this actor, running or not.
    pub fn note_real(&mut self, actor: &ActorId) {
        if self.real.put(actor.clone(), ()).is_none() {
            self.missing.pop(actor);
            self.trust = (self.trust + 1).min(MOST_TRUST);
        }
    }

    /// Notes that the backend has said that this actor does not exist.
    pub fn note_missing(&mut self, actor: &ActorId) {
        self.real.pop(actor);
        self.missing.put(actor.clone(), Instant::now());
        self.trust = self.trust.saturating_sub(4);
    }

    /// Returns whether the backend has confirmed the name, and has not denied it since.
    pub fn is_real(&self, actor: &ActorId) -> bool {
        self.real.contains(actor)
    }

    /// Returns whether the backend said within the last second that this actor does not exist.
    pub fn was_just_missing(&self, actor: &ActorId) -> bool {
        self.missing.peek(actor).is_some_and(|at| at.elapsed() < MISSING_FOR)
    }

    /// Returns whether most of the new names that were looked up lately have turned out to exist.
    pub fn are_new_ones_mostly_real(&self) -> bool {
        self.trust > MOST_TRUST / 2
    }
}
