//! What the listeners of one deployment share: the internal one must correct the outer one's routes
//! and counts, and both keep bodies. It outlives a change of the filter's config. Wasm has one for
//! each of Envoy's threads, and the native module one for them all.

use std::{
    collections::{BTreeMap, VecDeque},
    num::NonZeroUsize,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use rouse_proto::{Endpoint, v1::WakeRequest};

use crate::{
    Millis,
    activity::Activity,
    budget::Ledger,
    cache::{RouteCache, Wakes},
    config::Config,
    directory::{Directory, Question},
};

/// A mutex that stays usable after a panic, which must cost only its own request.
#[derive(Default)]
pub struct Lock<T>(Mutex<T>);

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

type Deployment = (String, Option<String>, usize);
pub type Deployments = Lock<BTreeMap<Deployment, Weak<Lock<Shared>>>>;

pub static DEPLOYMENTS: Deployments = Lock::new(BTreeMap::new());

#[derive(Default)]
pub struct Shared {
    pub(super) cache: Option<RouteCache>,
    pub(super) wakes: Wakes,
    pub(super) ledger: Ledger,
    pub(super) activity: Activity,
    pub(super) directory: Directory,
    pub(super) refreshes: VecDeque<(Endpoint, WakeRequest)>,
    /// One to put to the directory soon.
    pub(super) check: Option<Question>,
}

impl Shared {
    pub fn find(all: &Deployments, config: &Config) -> Arc<Lock<Self>> {
        let capacity = config.replay.as_ref().map_or(0, |replay| replay.cached_routes);
        let coordinator = &config.coordinator;
        let key = (coordinator.cluster.clone(), coordinator.authority.clone(), capacity);
        let mut all = all.lock();
        all.retain(|_, shared| shared.strong_count() > 0);
        let slot = all.entry(key).or_default();
        let shared = slot.upgrade().unwrap_or_else(|| {
            let cache = NonZeroUsize::new(capacity).map(RouteCache::new);
            Arc::new(Lock::new(Self { cache, ..Self::default() }))
        });
        *slot = Arc::downgrade(&shared);
        shared
    }

    /// When `Worker::run_errands` next has work.
    pub fn next_errand(&self) -> Option<Millis> {
        let is_waiting = !self.refreshes.is_empty() || self.check.is_some();
        is_waiting.then_some(0).or(self.activity.next_report())
    }
}
