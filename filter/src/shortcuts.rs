//! This module keeps one worker's shortcuts to what the workers share: cached routes, and the
//! directory's answers.
//!
//! The native module has one lock around the shared state. A request whose shortcuts still work
//! does not take that lock, so workers do not wait for each other. A shortcut stops working
//! by itself when what it leads to changes, and the request then goes the long way and renews it.

use std::{hash::Hash, rc::Rc, sync::Arc};

use rouse_proto::Endpoint;

use crate::{
    Millis,
    cache::{RouteLife, RouteTarget},
    directory::{ResolveQuery, ResolvedActor},
    tables::HashMap,
    use_counter::UseCounter,
};

/// This many entries fit a hash table of 16,384 slots. A table is emptied when it is full.
const MOST_ENTRIES: usize = 14_000;

/// A cached route, with all that a request needs in order to be sent on it.
#[derive(Debug)]
pub struct RouteShortcut {
    /// The destination for the request.
    pub target: Arc<RouteTarget>,
    /// How long the shortcut stands for the cache's entry.
    pub life: RouteLife,
    /// The counter of the requests that use the shortcut. Without one, the shortcut serves only the
    /// request that it was made for.
    pub counter: Option<Arc<UseCounter>>,
}

impl RouteShortcut {
    /// Returns whether a further request may use the shortcut.
    pub fn works(&self, now: Millis) -> bool {
        self.life.lasts(now) && self.counter.as_ref().is_some_and(|counter| !counter.is_closed())
    }
}

/// The shortcuts of one worker, any of which may have stopped working.
#[derive(Default)]
pub struct Shortcuts {
    /// The last route that each endpoint's requests have found in the cache.
    pub routes: ShortcutTable<Endpoint, Rc<RouteShortcut>>,
    /// The last answer that each query has found in the directory's cache.
    pub answers: ShortcutTable<ResolveQuery, Arc<ResolvedActor>>,
}

/// A table that keeps within its bound by forgetting everything, since all of it can be found again.
pub struct ShortcutTable<K, V>(HashMap<K, V>);

impl<K, V> Default for ShortcutTable<K, V> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Hash + Eq, V> ShortcutTable<K, V> {
    /// Returns the value that was last put under this key, unless it has been forgotten.
    pub fn get(&self, key: &K) -> Option<&V> {
        self.0.get(key)
    }

    /// Stores a value, in place of any that the key had.
    pub fn put(&mut self, key: K, value: V) {
        if self.0.len() >= MOST_ENTRIES && !self.0.contains_key(&key) {
            self.0.clear();
        }
        self.0.insert(key, value);
    }
}
