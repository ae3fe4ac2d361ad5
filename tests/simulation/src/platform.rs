//! A platform whose actors exist only in the history.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use parking_lot::Mutex;
use rouse_core::Route;
use rouse_proto::ActorId;
use tokio::sync::Semaphore;

use crate::{
    history::{Run, Stop, Time, ms},
    world::World,
};

pub struct Platform {
    pub world: Arc<World>,
    /// A lookup takes one, in order of arrival, whether or not its caller still waits.
    pub threads: Semaphore,
    tokens: Mutex<BTreeMap<ActorId, u64>>,
}

impl Platform {
    pub fn new(world: Arc<World>) -> Arc<Self> {
        let threads = Semaphore::new(world.limits.lookup_threads);
        Arc::new(Self { threads, world, tokens: Mutex::default() })
    }

    pub fn route(&self, actor: &ActorId) -> Option<Route> {
        let history = self.world.history();
        let run = history.runs.iter().find(|run| run.actor == *actor && run.is_going_on());
        let ttl = ms(self.world.limits.route_ttl);
        run.map(|run| Route::new(run.address, ttl))
    }

    pub fn look_up(&self, actor: &ActorId) -> Option<Route> {
        let is_hidden = self.is_stopping(actor) && !self.world.limits.stopping.is_still_found;
        self.route(actor).filter(|_| !is_hidden)
    }

    pub fn running(&self) -> Vec<ActorId> {
        let history = self.world.history();
        history.runs.iter().filter(|run| run.is_going_on()).map(|run| run.actor.clone()).collect()
    }

    /// Whether no call has come with a higher token.
    pub fn accepts(&self, actor: &ActorId, token: u64) -> bool {
        let mut tokens = self.tokens.lock();
        let highest = tokens.entry(actor.clone()).or_default();
        *highest = token.max(*highest);
        *highest == token
    }

    pub fn is_stopping(&self, actor: &ActorId) -> bool {
        let history = self.world.history();
        history.stops.iter().any(|stop| stop.actor == *actor && *stop.span.end() == Time::MAX)
    }

    pub fn begin_stop(&self, actor: &ActorId, called: Time) {
        if self.route(actor).is_some() && !self.is_stopping(actor) {
            let span = self.world.now()..=Time::MAX;
            self.world.history().stops.push(Stop { actor: actor.clone(), span, called });
        }
    }

    pub fn end_stop(&self, actor: &ActorId) {
        if self.is_stopping(actor) {
            self.suspend(actor);
            let now = self.world.now();
            for stop in self.world.history().stops.iter_mut().filter(|stop| stop.actor == *actor) {
                stop.span = *stop.span.start()..=now.min(*stop.span.end());
            }
        }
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
            Route::new(address, ms(ttl))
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
