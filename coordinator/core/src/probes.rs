//! Runs the ready check on an actor that a lookup has found, and so tells a waking actor from an
//! awake one. This takes no lease.
//!
//! `replica` calls this module for requests and flights. `ready::probing` decides whether a probe
//! is needed, and the `Prober` in the dependencies runs it.

use std::{net::SocketAddr, num::NonZeroUsize, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, WeakShared},
};
use lru::LruCache;
use parking_lot::Mutex;
use rouse_proto::Endpoint;
use tokio::time::{Instant, timeout};

use crate::{
    config::Config,
    dependencies::Dependencies,
    gate::{Pool, Priority, Spaces},
    ready::{Probing, ReadyCheck, ReadyHint, probing},
    state::{ActorState, TimedRoute},
    trace::Trace,
};

const REMEMBERED_ACTORS: NonZeroUsize = NonZeroUsize::new(20_000).unwrap();
/// This many hosts are kept for each endpoint's HTTP probes.
const MOST_HOSTS: usize = 4;
/// A read of the lease gets only this long, so that a running actor does not wait for a store that
/// is slow or down.
const STORE_WAIT: Duration = Duration::from_millis(50);

type ProbeFuture = BoxFuture<'static, Result<(), String>>;

/// What is remembered about the probes of one endpoint.
#[derive(Default)]
struct ProbeState {
    /// The hosts that have named the actor, newest first. Several are kept, so that a stray caller
    /// cannot displace the right one.
    hosts: Vec<Arc<str>>,
    /// Where and when the actor was last taken to be ready.
    passed: Option<(SocketAddr, Instant)>,
    /// The probe under way and its address, which later callers share.
    under_way: Option<(SocketAddr, WeakShared<ProbeFuture>)>,
}

/// The ready probes of one replica, with a limit on those under way and a cache of recent results.
pub struct ReadyProbes {
    config: Arc<Config>,
    deps: Dependencies,
    spaces: Arc<Spaces>,
    permits: Pool,
    actors: Arc<Mutex<LruCache<Endpoint, ProbeState>>>,
}

impl ReadyProbes {
    /// Returns an empty cache, which allows `max_concurrent_checks` probes at once.
    pub fn new(config: Arc<Config>, deps: Dependencies, spaces: Arc<Spaces>) -> Self {
        let actors = Arc::new(Mutex::new(LruCache::sparse(REMEMBERED_ACTORS)));
        Self { permits: Pool::new(config.max_concurrent_checks), config, deps, spaces, actors }
    }

    /// Remembers the host by which a request named the actor, if the check is an HTTP one.
    pub fn note_host(&self, endpoint: &Endpoint, check: &ReadyCheck, trace: &Trace) {
        if let (ReadyCheck::HttpAnswer | ReadyCheck::Http(_), Some(host)) = (check, &trace.host) {
            self.remember(endpoint, |ProbeState { hosts, .. }| {
                hosts.retain(|other| other != host);
                hosts.insert(0, host.clone());
                hosts.truncate(MOST_HOSTS);
            });
        }
    }

    /// Returns whether the endpoint is asleep, waking or awake, given the route that the backend
    /// has just returned for it. The endpoint is probed if that is needed.
    pub async fn state(
        &self,
        endpoint: &Endpoint,
        found: Option<TimedRoute>,
        hint: ReadyHint,
    ) -> ActorState {
        let Some(found) = found else {
            // A wake through a named port starts the whole actor anew, so the last result for the
            // actor's own address is forgotten too.
            for one in [endpoint, &endpoint.actor.clone().into()] {
                self.actors.lock().peek_mut(one).map(|memory| memory.passed.take());
            }
            return ActorState::Asleep;
        };
        let (policy, address) = (self.config.policy(&endpoint.actor), found.route.address);
        let check = found.route.ready_check.as_ref().unwrap_or(&policy.ready_check);
        let passed = self.actors.lock().peek(endpoint).and_then(|memory| memory.passed);
        let passed = passed.filter(|(at, _)| *at == address).map(|(_, when)| when.elapsed());
        match probing(check, hint, address, passed) {
            Probing::Never => {}
            Probing::InBackground if !self.is_in_doubt(endpoint, address, hint).await => {
                self.remember(endpoint, |memory| {
                    memory.passed.as_mut().map(|(_, at)| *at = Instant::now())
                });
                (self.deps.spawn)(Box::pin(self.probe(endpoint, check, address).map(drop)));
            }
            Probing::InBackground | Probing::First => {
                if let Err(cause) = self.probe(endpoint, check, address).await {
                    return ActorState::Waking(found, cause);
                }
            }
        }
        ActorState::Awake(found)
    }

    /// Returns whether a quick check suggests that the actor is not ready. A request with one try
    /// cannot afford a refused connection, so a connection is tried for it. The lease is read too,
    /// since a holder keeps its lease until the actor is ready.
    async fn is_in_doubt(&self, endpoint: &Endpoint, address: SocketAddr, hint: ReadyHint) -> bool {
        let (Dependencies { prober, store, .. }, actor) = (&self.deps, &endpoint.actor);
        (hint == ReadyHint::OneTry
            && prober.probe(actor, &ReadyCheck::Tcp, address, &[]).await.is_err())
            || matches!(timeout(STORE_WAIT, store.read(actor)).await, Ok(Ok(Some(_))))
    }

    /// Returns the probe that is under way for this address, or a new one if there is none.
    fn probe(
        &self,
        endpoint: &Endpoint,
        check: &ReadyCheck,
        address: SocketAddr,
    ) -> Shared<ProbeFuture> {
        self.remember(endpoint, |memory| {
            let under_way = memory.under_way.as_ref().filter(|(at, _)| *at == address);
            under_way.and_then(|(_, probe)| probe.upgrade()).unwrap_or_else(|| {
                let hosts = memory.hosts.clone();
                let probe =
                    self.new_probe(endpoint.clone(), check.clone(), address, hosts).shared();
                memory.under_way = probe.downgrade().map(|probe| (address, probe));
                probe
            })
        })
    }

    fn new_probe(
        &self,
        endpoint: Endpoint,
        check: ReadyCheck,
        address: SocketAddr,
        hosts: Vec<Arc<str>>,
    ) -> ProbeFuture {
        let (prober, permits, actors) =
            (self.deps.prober.clone(), self.permits.clone(), self.actors.clone());
        let share = self.spaces.share(&endpoint.actor);
        Box::pin(async move {
            let _permit = permits.take(share, Priority::FirstTry).await;
            let result = prober.probe(&endpoint.actor, &check, address, &hosts).await;
            if let Some(memory) = actors.lock().get_mut(&endpoint) {
                memory.under_way.take_if(|(at, _)| *at == address);
                memory.passed = result.is_ok().then(|| (address, Instant::now()));
            }
            result
        })
    }

    fn remember<T>(&self, endpoint: &Endpoint, change: impl FnOnce(&mut ProbeState) -> T) -> T {
        change(self.actors.lock().get_or_insert_mut_ref(endpoint, ProbeState::default))
    }
}
