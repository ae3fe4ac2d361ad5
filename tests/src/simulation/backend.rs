//! A platform whose actors exist only in the history.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use rouse::{
    backend::{Backend, Failure, Route},
    ready::ReadyCheck,
    telemetry::Trace,
};
use rouse_proto::{ActorId, Reason};
use tokio::time::sleep;

use super::{
    history::{ResumeCall, Run, Time},
    life::Life,
    world::World,
};
use crate::wait::ms;

pub struct SimulatedBackend {
    pub world: Arc<World>,
    pub life: Arc<Life>,
}

impl World {
    fn route(&self, actor: &ActorId) -> Option<Route> {
        let history = self.history();
        let run =
            history.runs.iter().find(|run| run.actor == *actor && *run.span.end() == Time::MAX);
        run.map(|run| Route { address: run.address, ttl: Duration::ZERO })
    }

    /// Each run has an address that no other had.
    fn start_actor(&self, actor: &ActorId) -> Route {
        self.route(actor).unwrap_or_else(|| {
            let mut history = self.history();
            let address = SocketAddr::from(([127, 0, 0, 1], 1 + history.runs.len() as u16));
            history.runs.push(Run { actor: actor.clone(), address, span: self.now()..=Time::MAX });
            Route { address, ttl: Duration::ZERO }
        })
    }

    pub fn suspend(&self, actor: &ActorId) {
        for run in self.history().runs.iter_mut().filter(|run| run.actor == *actor) {
            run.span = *run.span.start()..=self.now().min(*run.span.end());
        }
    }

    pub fn lock_for(&self, actor: &ActorId, time: Time) {
        self.history().locks.push((actor.clone(), self.now()..=self.now() + time));
    }

    fn is_locked(&self, actor: &ActorId) -> bool {
        self.history()
            .locks
            .iter()
            .any(|(locked, span)| locked == actor && span.contains(&self.now()))
    }
}

#[async_trait]
impl Backend for SimulatedBackend {
    async fn lookup(&self, actor: &ActorId, _: &Trace) -> Result<Option<Route>, Failure> {
        let route = self.world.route(actor);
        sleep(self.world.hop()).await;
        Ok(route)
    }

    async fn resume(&self, actor: &ActorId, token: u64, _: &Trace) -> Result<Route, Failure> {
        let (world, started) = (self.world.clone(), self.world.now());
        let mut call = UnderWay { backend: self, actor, token, started, succeeded: None };
        // The platform goes on while its caller is frozen, and after it has died.
        let (actor, time) = (actor.clone(), world.roll(0..=world.limits.longest_resume));
        let restore = tokio::spawn(async move {
            if world.is_locked(&actor) {
                sleep(world.hop()).await;
                return Err(Failure::new(Reason::ActorLocked, "locked"));
            }
            sleep(ms(time)).await;
            Ok(world.start_actor(&actor))
        });
        let result = restore.await.expect("the restore ends");
        call.succeeded = Some(result.is_ok());
        result
    }
}

struct UnderWay<'a> {
    backend: &'a SimulatedBackend,
    actor: &'a ActorId,
    token: u64,
    started: Time,
    succeeded: Option<bool>,
}

impl Drop for UnderWay<'_> {
    fn drop(&mut self) {
        let SimulatedBackend { world, life } = self.backend;
        world.history().resume_calls.push(ResumeCall {
            life: life.id,
            actor: self.actor.clone(),
            token: self.token,
            span: self.started..=world.now(),
            succeeded: self.succeeded == Some(true),
            cancelled: self.succeeded.is_none() && !life.dead.is_cancelled(),
        });
    }
}

#[async_trait]
impl ReadyCheck for SimulatedBackend {
    async fn check(&self, address: SocketAddr) -> Result<(), String> {
        sleep(self.world.hop()).await;
        let is_there = |run: &Run| run.address == address && *run.span.end() == Time::MAX;
        if self.world.history().runs.iter().any(is_there) { Ok(()) } else { Err("refused".into()) }
    }
}
