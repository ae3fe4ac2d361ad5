//! Finds out, with no lease, whether an actor runs and is ready.

use std::{net::SocketAddr, num::NonZeroUsize, sync::Arc, time::Duration};

use lru::LruCache;
use parking_lot::Mutex;
use rouse_proto::ActorId;
use tokio::time::{Instant, timeout};
use tracing::{Instrument, info_span, warn};

use super::{Surroundings, batch::Batcher};
use crate::{
    backend::{Backend, Failure, Route},
    telemetry::Trace,
};

/// Spares an actor a probe for each request that a replay would not save.
const READY_MEMORY: Duration = Duration::from_millis(500);
const REMEMBERED_ACTORS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// A route, and when it was asked for: the only time known to be no later than the answer.
#[derive(Clone, Copy, Debug)]
pub struct Found {
    pub route: Route,
    pub asked: Instant,
}

impl Found {
    pub fn valid_until(&self) -> Instant {
        self.asked + self.route.ttl
    }

    /// A reply counts in whole milliseconds, and 0 there means that nothing was promised.
    pub fn has_lapsed(&self) -> bool {
        !self.route.ttl.is_zero() && Instant::now() + Duration::from_millis(1) > self.valid_until()
    }
}

pub type Lookup = Result<Option<Found>, Failure>;

type Placed = (ActorId, SocketAddr);

pub struct Finder {
    /// An actor that is not ready refuses connections, and Envoy then replays the request.
    pub unready_refuses: bool,
    lookups: Arc<Batcher<ActorId, Lookup>>,
    probes: Arc<Batcher<Placed, Result<(), String>>>,
    last_ready: Mutex<LruCache<Placed, Instant>>,
}

impl Finder {
    pub fn new(surroundings: &Surroundings, lookup_timeout: Duration) -> Self {
        let (backend, metrics) = (surroundings.backend.clone(), surroundings.metrics.clone());
        let lookups = Batcher::new(
            surroundings.spawn.clone(),
            Box::new(move |actor, trace| {
                metrics.count_lookup();
                Box::pin(look_up(backend.clone(), actor, trace, lookup_timeout))
            }),
        );
        let ready = surroundings.ready.clone();
        let probes = Batcher::new(
            surroundings.spawn.clone(),
            Box::new(move |(_, address): Placed, _| {
                let ready = ready.clone();
                Box::pin(async move { ready.check(address).await })
            }),
        );
        Self {
            unready_refuses: !surroundings.ready.looks_past_connecting(),
            lookups,
            probes,
            last_ready: Mutex::new(LruCache::sparse(REMEMBERED_ACTORS)),
        }
    }

    /// Looks again if the answer comes after its own promise has ended.
    pub async fn lookup(&self, actor: &ActorId, trace: &Trace) -> Lookup {
        let mut lapsed = None;
        loop {
            let found = match self.lookups.ask(actor, trace).await? {
                Some(found) if found.has_lapsed() => found,
                in_time => return Ok(in_time),
            };
            if lapsed.replace(found.route.address) == Some(found.route.address) {
                warn!(%actor, "lookups outlast the route's promise; using it uncached");
                let route = Route { ttl: Duration::ZERO, ..found.route };
                return Ok(Some(Found { route, ..found }));
            }
        }
    }

    /// The error says why it is not ready.
    pub async fn probe(&self, actor: &ActorId, address: SocketAddr) -> Result<(), String> {
        let placed = (actor.clone(), address);
        let result = self.probes.ask(&placed, &Trace::default()).await;
        match result {
            Ok(()) => self.last_ready.lock().put(placed, Instant::now()),
            Err(_) => self.last_ready.lock().pop(&placed),
        };
        result
    }

    pub fn was_just_ready(&self, actor: &ActorId, address: SocketAddr) -> bool {
        let last_ready = self.last_ready.lock();
        last_ready.peek(&(actor.clone(), address)).is_some_and(|at| at.elapsed() < READY_MEMORY)
    }
}

async fn look_up(
    backend: Arc<dyn Backend>,
    actor: ActorId,
    trace: Trace,
    limit: Duration,
) -> Lookup {
    let span = info_span!(parent: None, "lookup", %actor);
    let (trace, asked) = (trace.enter(&span), Instant::now());
    let result = timeout(limit, backend.lookup(&actor, &trace)).instrument(span).await;
    let result = result.unwrap_or_else(|_| {
        Err(Failure::unavailable(format!("no answer within --lookup-timeout ({limit:?})")))
    });
    if let Err(Failure { reason, cause }) = &result {
        warn!(%actor, %reason, cause, request_id = trace.request_id(), "lookup failed");
    }
    Ok(result?.map(|route| Found { route, asked }))
}
