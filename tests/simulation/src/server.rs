//! The real in-memory store as a server that can restart.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use rouse_core::{
    lease::{LeaseClaim, LeaseStore, StoreResult, memory::MemoryStore},
    record::MemoryRecords,
};
use rouse_proto::ActorId;
use tokio_util::sync::CancellationToken;

use crate::{
    history::{LifeId, Theft, ms},
    world::World,
};

/// Where the server runs.
pub struct Host(Mutex<Arc<Server>>);

impl Host {
    pub fn start() -> Arc<Self> {
        Arc::new(Self(Mutex::new(Server::start(Duration::ZERO))))
    }

    pub fn server(&self) -> Arc<Server> {
        self.0.lock().clone()
    }

    pub fn restart_server(&self, world: &World) {
        let empty = Server::start(world.started.elapsed() + ms(1));
        std::mem::replace(&mut *self.0.lock(), empty).close_connections(None);
    }
}

/// One run of the server. Beside the store, it keeps its own account of who holds what.
pub struct Server {
    pub store: Arc<MemoryStore>,
    pub records: MemoryRecords,
    pub holders: Mutex<BTreeMap<ActorId, LeaseClaim>>,
    pub connected_owners: Mutex<BTreeSet<String>>,
    pub connections: Mutex<BTreeMap<LifeId, CancellationToken>>,
}

impl Server {
    fn start(uptime: Duration) -> Arc<Self> {
        let store = Arc::new(MemoryStore::starting_at(Duration::from_secs(1_798_000_000) + uptime));
        let records = MemoryRecords::beside(store.clone());
        let (holders, connected_owners, connections) = Default::default();
        Arc::new(Self { store, records, holders, connected_owners, connections })
    }

    /// With no life, every replica's.
    pub fn close_connections(&self, life: Option<LifeId>) {
        let mut connections = self.connections.lock();
        let closed = connections.extract_if(.., |id, _| life.is_none_or(|life| life == *id));
        closed.for_each(|(_, connection)| connection.cancel());
    }

    pub fn leases(&self) -> usize {
        let actors: Vec<_> = self.holders.lock().keys().cloned().collect();
        actors.iter().filter_map(|actor| self.holder(actor)).count()
    }

    pub fn evict_leases(&self) {
        self.holders.lock().keys().for_each(|actor| self.store.evict(actor));
    }

    fn holder(&self, actor: &ActorId) -> Option<LeaseClaim> {
        now(self.store.read(actor)).and(self.holders.lock().get(actor).cloned())
    }

    /// Notes it if `change` ends the lease of a connected holder other than `by`.
    pub fn watch<T>(
        &self,
        world: &World,
        (operation, actor, by): (&'static str, &ActorId, Option<&LeaseClaim>),
        change: impl FnOnce(Option<&LeaseClaim>) -> T,
    ) -> T {
        let before = self.holder(actor);
        let result = change(before.as_ref());
        if let Some(LeaseClaim { owner, .. }) = before
            && by.is_none_or(|by| by.owner != owner)
            && self.holder(actor).is_none_or(|after| after.owner != owner)
            && self.connected_owners.lock().contains(&owner)
        {
            world.history().thefts.push(Theft { actor: actor.clone(), at: world.now(), operation });
        }
        result
    }
}

pub fn now<T>(operation: impl Future<Output = StoreResult<T>>) -> T {
    operation.now_or_never().expect("memory never waits").expect("memory never fails")
}
