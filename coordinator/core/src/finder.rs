//! Finds out, with no lease, what state an actor is in.

use std::{net::SocketAddr, num::NonZeroUsize, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, WeakShared},
};
use lru::LruCache;
use parking_lot::Mutex;
use rouse_proto::ActorId;
use tokio::time::Instant;

use crate::{
    config::Config,
    gate::{Pool, Spaces, Turn},
    ready::{Hint, Prober, needs_probe},
    state::{ActorState, Found},
};

/// Spares an actor a probe for each request that a replay would not save.
const READY_MEMORY: Duration = Duration::from_millis(500);
const REMEMBERED_ACTORS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const MOST_PROBES: usize = 1024;

type Placed = (ActorId, SocketAddr);
type Probe = BoxFuture<'static, Result<(), String>>;

pub struct Finder {
    config: Arc<Config>,
    prober: Arc<dyn Prober>,
    spaces: Arc<Spaces>,
    places: Pool,
    under_way: Mutex<LruCache<Placed, WeakShared<Probe>>>,
    last_passed: Mutex<LruCache<Placed, Instant>>,
}

impl Finder {
    pub fn new(config: Arc<Config>, prober: Arc<dyn Prober>, spaces: Arc<Spaces>) -> Self {
        Self {
            config,
            prober,
            spaces,
            places: Pool::new(MOST_PROBES),
            under_way: Mutex::new(LruCache::sparse(REMEMBERED_ACTORS)),
            last_passed: Mutex::new(LruCache::sparse(REMEMBERED_ACTORS)),
        }
    }

    /// The state of an actor, given what the backend has just said of it.
    pub async fn state(&self, actor: &ActorId, found: Option<Found>, hint: Hint) -> ActorState {
        let Some(found) = found else { return ActorState::Asleep };
        let (check, placed) =
            (&self.config.policy(actor).ready_check, (actor.clone(), found.route.address));
        let just_passed =
            self.last_passed.lock().peek(&placed).is_some_and(|at| at.elapsed() < READY_MEMORY);
        if !needs_probe(check, hint, found.route.address, just_passed) {
            return ActorState::Awake(found);
        }
        match self.probe(&placed).await {
            Ok(()) => {
                self.last_passed.lock().put(placed, Instant::now());
                ActorState::Awake(found)
            }
            Err(cause) => {
                self.last_passed.lock().pop(&placed);
                ActorState::Waking(found, cause)
            }
        }
    }

    /// Callers share one that is under way.
    async fn probe(&self, placed: &Placed) -> Result<(), String> {
        let probe = {
            let mut under_way = self.under_way.lock();
            under_way.get(placed).and_then(WeakShared::upgrade).unwrap_or_else(|| {
                let probe = self.new_probe(placed).shared();
                if let Some(weak) = probe.downgrade() {
                    under_way.put(placed.clone(), weak);
                }
                probe
            })
        };
        let result = probe.await;
        self.under_way.lock().pop(placed);
        result
    }

    fn new_probe(&self, &(ref actor, address): &Placed) -> Probe {
        let (prober, places, share) =
            (self.prober.clone(), self.places.clone(), self.spaces.share(actor));
        let check = self.config.policy(actor).ready_check.clone();
        Box::pin(async move {
            let _place = places.take(share, Turn::FirstTry).await;
            prober.probe(&check, address).await
        })
    }
}
