//! Finds out, with no lease, what state an actor is in.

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
    gate::{Pool, Spaces, Turn},
    ready::{Hint, Probing, ReadyCheck, probing},
    state::{ActorState, Found},
    surroundings::Surroundings,
    wake::Trace,
};

const REMEMBERED_ACTORS: NonZeroUsize = NonZeroUsize::new(20_000).unwrap();
const MOST_HOSTS: usize = 4;
/// A running actor does not wait for a store that is slow or down.
const STORE_PATIENCE: Duration = Duration::from_millis(50);

type Probe = BoxFuture<'static, Result<(), String>>;

#[derive(Default)]
struct Memory {
    /// The latest first. More than one, so that a stray caller cannot displace the right one.
    hosts: Vec<Arc<str>>,
    /// Where and when it was last taken for ready.
    passed: Option<(SocketAddr, Instant)>,
    under_way: Option<(SocketAddr, WeakShared<Probe>)>,
}

pub struct Finder {
    config: Arc<Config>,
    outside: Surroundings,
    spaces: Arc<Spaces>,
    places: Pool,
    actors: Arc<Mutex<LruCache<Endpoint, Memory>>>,
}

impl Finder {
    pub fn new(config: Arc<Config>, outside: Surroundings, spaces: Arc<Spaces>) -> Self {
        let actors = Arc::new(Mutex::new(LruCache::sparse(REMEMBERED_ACTORS)));
        Self { places: Pool::new(config.max_concurrent_checks), config, outside, spaces, actors }
    }

    /// A host by which the actor is known, for an HTTP ready check.
    pub fn note_host(&self, endpoint: &Endpoint, check: &ReadyCheck, trace: &Trace) {
        if let (ReadyCheck::HttpAnswer | ReadyCheck::Http(_), Some(host)) = (check, &trace.host) {
            self.remember(endpoint, |Memory { hosts, .. }| {
                hosts.retain(|other| other != host);
                hosts.insert(0, host.clone());
                hosts.truncate(MOST_HOSTS);
            });
        }
    }

    /// The state of an actor's address, given what the backend has just said of it.
    pub async fn state(&self, endpoint: &Endpoint, found: Option<Found>, hint: Hint) -> ActorState {
        let Some(found) = found else {
            // A wake through a named port is a new start for the actor's own address too.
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
            Probing::Aside if !self.is_in_doubt(endpoint, address, hint).await => {
                self.remember(endpoint, |memory| {
                    memory.passed.as_mut().map(|(_, at)| *at = Instant::now())
                });
                (self.outside.spawn)(Box::pin(self.probe(endpoint, check, address).map(drop)));
            }
            Probing::Aside | Probing::First => {
                if let Err(cause) = self.probe(endpoint, check, address).await {
                    return ActorState::Waking(found, cause);
                }
            }
        }
        ActorState::Awake(found)
    }

    /// The quick checks. A request with one try cannot afford a refused connection, and a holder
    /// keeps its lease until the actor is ready.
    async fn is_in_doubt(&self, endpoint: &Endpoint, address: SocketAddr, hint: Hint) -> bool {
        let (Surroundings { prober, store, .. }, actor) = (&self.outside, &endpoint.actor);
        (hint == Hint::OneTry && prober.probe(actor, &ReadyCheck::Tcp, address, &[]).await.is_err())
            || matches!(timeout(STORE_PATIENCE, store.read(actor)).await, Ok(Ok(Some(_))))
    }

    /// Callers share one that is under way.
    fn probe(&self, endpoint: &Endpoint, check: &ReadyCheck, address: SocketAddr) -> Shared<Probe> {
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
    ) -> Probe {
        let (prober, places, actors) =
            (self.outside.prober.clone(), self.places.clone(), self.actors.clone());
        let share = self.spaces.share(&endpoint.actor);
        Box::pin(async move {
            let _place = places.take(share, Turn::FirstTry).await;
            let result = prober.probe(&endpoint.actor, &check, address, &hosts).await;
            if let Some(memory) = actors.lock().get_mut(&endpoint) {
                memory.under_way.take_if(|(at, _)| *at == address);
                memory.passed = result.is_ok().then(|| (address, Instant::now()));
            }
            result
        })
    }

    fn remember<T>(&self, endpoint: &Endpoint, change: impl FnOnce(&mut Memory) -> T) -> T {
        change(self.actors.lock().get_or_insert_mut_ref(endpoint, Memory::default))
    }
}
