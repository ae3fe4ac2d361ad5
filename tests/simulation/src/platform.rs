//! A platform whose actors exist only in the history.

use std::{net::SocketAddr, sync::Arc};

use rouse_core::backend::Route;
use rouse_proto::ActorId;
use tokio::sync::Semaphore;

use crate::{
    history::{Run, Time, ms},
    world::World,
};

pub struct Platform {
    pub world: Arc<World>,
    /// A lookup takes one, in order of arrival, whether or not its caller still waits.
    pub threads: Semaphore,
}

impl Platform {
    pub fn new(world: Arc<World>) -> Arc<Self> {
        Arc::new(Self { threads: Semaphore::new(world.limits.lookup_threads), world })
    }

    pub fn route(&self, actor: &ActorId) -> Option<Route> {
        let history = self.world.history();
        let run = history.runs.iter().find(|run| run.actor == *actor && run.is_going_on());
        run.map(|run| Route { address: run.address, ttl: ms(self.world.limits.route_ttl) })
    }

    pub fn tenant(&self, address: SocketAddr) -> Option<ActorId> {
        let history = self.world.history();
        let run = history.runs.iter().find(|run| run.address == address && run.is_going_on());
        run.map(|run| run.actor.clone())
    }

    /// An address passes to the next actor as soon as the promise allows. With no promise there is
    /// no safe time for that, so each run gets a new one.
    pub fn start(&self, actor: &ActorId) -> Route {
        self.route(actor).unwrap_or_else(|| {
            let (now, ttl) = (self.world.now(), self.world.limits.route_ttl);
            let runs = &mut self.world.history().runs;
            let is_over = |run: &Run| ttl > 0 && run.span.end().saturating_add(ttl) < now;
            let is_free = |address: &SocketAddr| {
                runs.iter().all(|run| run.address != *address || is_over(run))
            };
            let freed = runs.iter().filter(|run| is_over(run)).map(|run| run.address).find(is_free);
            let address = freed.unwrap_or(([127, 0, 0, 1], 1 + runs.len() as u16).into());
            runs.push(Run { actor: actor.clone(), address, span: now..=Time::MAX });
            Route { address, ttl: ms(ttl) }
        })
    }

    pub fn suspend(&self, actor: &ActorId) {
        let now = self.world.now();
        for run in self.world.history().runs.iter_mut().filter(|run| run.actor == *actor) {
            run.span = *run.span.start()..=now.min(*run.span.end());
        }
    }

    pub fn lock_for(&self, actor: &ActorId, time: Time) {
        let now = self.world.now();
        self.world.history().locks.push((actor.clone(), now..=now + time));
    }

    pub fn is_locked(&self, actor: &ActorId) -> bool {
        let (now, history) = (self.world.now(), self.world.history());
        history.locks.iter().any(|(locked, span)| locked == actor && span.contains(&now))
    }
}
