//! Keeps one gate for each backend's lookups, so that a slow backend lowers no other backend's
//! limit. `replica` finds an actor's gate here, by the backend's name in the actor's policy.

use std::{num::NonZeroUsize, sync::Arc};

use lru::LruCache;
use parking_lot::Mutex;

use super::{lookups::LookupGate, pool::PoolUsage, share::Spaces};
use crate::{config::Config, dependencies::Dependencies};

/// This many gates are kept. A gate that is evicted finishes its calls, and its backend's next
/// lookup opens a new one.
const REMEMBERED_GATES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// The gates of one replica, by the name of their backend. Each is opened by its first lookup.
pub struct Gates {
    deps: Dependencies,
    config: Arc<Config>,
    spaces: Arc<Spaces>,
    open: Mutex<LruCache<Arc<str>, Arc<LookupGate>>>,
}

impl Gates {
    /// Returns a table in which no gate is open yet.
    pub fn new(deps: Dependencies, config: Arc<Config>, spaces: Arc<Spaces>) -> Self {
        Self { deps, config, spaces, open: Mutex::new(LruCache::sparse(REMEMBERED_GATES)) }
    }

    /// Returns the gate of the backend that has this name.
    pub fn of(&self, backend: &Arc<str>) -> Arc<LookupGate> {
        self.open.lock().get_or_insert_ref(backend, || self.new_gate()).clone()
    }

    fn new_gate(&self) -> Arc<LookupGate> {
        LookupGate::new(self.deps.clone(), &self.config, self.spaces.clone())
    }

    /// Returns the usage of all the gates added together. Before the first lookup, it returns the
    /// usage that a new gate would have.
    pub fn usage(&self) -> PoolUsage {
        let all: Vec<_> = self.open.lock().iter().map(|(_, gate)| gate.usage()).collect();
        let sum = all.into_iter().reduce(|sum, one| PoolUsage {
            limit: sum.limit + one.limit,
            under_way: sum.under_way + one.under_way,
            queued: sum.queued + one.queued,
        });
        sum.unwrap_or_else(|| self.new_gate().usage())
    }
}
