//! This module has the state that the workers of one deployment share, where a deployment is the
//! set of listeners that call the same coordinators. The internal listener must correct the outer
//! one's routes and counts, and both keep bodies within one budget.
//!
//! The state outlives a change of the filter's config. Wasm has one copy for each of Envoy's
//! threads, and the native module has one for them all.

use std::{
    collections::{BTreeMap, VecDeque},
    num::NonZeroUsize,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use rouse_proto::{
    ActorId, Endpoint,
    filter_config::{FilterConfig, Routing},
    v1::WakeRequest,
};

use crate::{
    Millis,
    activity::Activity,
    addresses::Addresses,
    budget::BodyLedger,
    cache::{RouteCache, WakeNumbers},
    destination::Destinations,
    directory::{DirectoryCache, ResolveQuery},
    doubted::DoubtedActors,
    tunnels::Tunnels,
};

/// A mutex that stays usable after a panic, which must cost only its own request.
#[derive(Default)]
pub struct Lock<T>(Mutex<T>);

impl<T> Lock<T> {
    /// Makes an unlocked mutex, which may be a `static`.
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    /// Locks the mutex, even if a panic has poisoned it.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        #[cfg(test)]
        LOCKS_TAKEN.set(LOCKS_TAKEN.get() + 1);
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
thread_local! {
    /// The number of times that this thread has taken a [`Lock`].
    pub static LOCKS_TAKEN: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// The coordinators' cluster, their authority, the route cache's capacity and whether the routing is
/// `existing`. Configs that agree on these share their state.
type DeploymentKey = (String, Option<String>, usize, bool);
/// The capacity of the route cache under `existing` routing, where a route only says "awake".
const AWAKE_ACTORS: usize = 20_000;
/// The shared state of each deployment. The state is freed once nothing else refers to it.
pub type Deployments = Lock<BTreeMap<DeploymentKey, Weak<Lock<SharedState>>>>;

/// The deployments of this Wasm VM, or of the whole Envoy in the native module.
pub static DEPLOYMENTS: Deployments = Lock::new(BTreeMap::new());

/// The caches, counts and queued calls that the workers of one deployment share.
#[derive(Default)]
pub struct SharedState {
    /// The number by which coordinators know these workers. The first worker draws it at random.
    pub(super) worker_id: Option<u64>,
    /// The route cache, or `None` if `address` routing has no replay or `cached_routes` is 0.
    pub(super) cache: Option<RouteCache>,
    pub(super) wakes: WakeNumbers,
    pub(super) addresses: Addresses,
    pub(super) ledger: BodyLedger,
    pub(super) activity: Activity,
    pub(super) tunnels: Tunnels,
    pub(super) directory: DirectoryCache,
    /// The refreshes of cached routes that have yet to be sent.
    pub(super) refreshes: VecDeque<(Endpoint, WakeRequest)>,
    /// The queries that have yet to be sent to the directory, to check its cached answers.
    pub(super) checks: Vec<ResolveQuery>,
    /// The destinations that are known to be actors or not, under `name_by`.
    pub(super) destinations: Destinations,
    /// The destinations and doubted actors that a coordinator has yet to be asked about again.
    pub(super) presence_checks: Vec<ActorId>,
    /// The actors whose requests fail open at once.
    pub(super) doubted: DoubtedActors,
}

impl SharedState {
    /// Returns the state of the deployment that a config belongs to, and makes it if there is none.
    pub fn find(all: &Deployments, config: &FilterConfig) -> Arc<Lock<Self>> {
        let is_existing = config.routing == Routing::Existing;
        let cached_routes = config.replay.as_ref().map_or(0, |replay| replay.cached_routes);
        let capacity = if is_existing { AWAKE_ACTORS } else { cached_routes };
        let coordinator = &config.coordinator;
        let key =
            (coordinator.cluster.clone(), coordinator.authority.clone(), capacity, is_existing);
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

    /// Returns when `Worker::run_background_calls` next has work, or `None` if it has none. Work
    /// that is already queued gives 0.
    pub fn next_background_call(&self) -> Option<Millis> {
        let is_waiting = !self.refreshes.is_empty()
            || !self.checks.is_empty()
            || !self.presence_checks.is_empty();
        [is_waiting.then_some(0), self.activity.next_report(), self.tunnels.next_call()]
            .into_iter()
            .flatten()
            .min()
    }
}
