//! One replica's calls to the platform, which may be slow, late, refused or never answered.

use std::{future::pending, net::SocketAddr, sync::Arc};

use async_trait::async_trait;
use rouse_core::{Backend, Failure, Fault, Page, Prober, ReadyCheck, Route, SuspendError, Trace};
use rouse_proto::ActorId;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};

use crate::{
    history::{Answer, FaultKind, HUNG_SPACE, MISSING, RESUME_TIMEOUT, ResumeCall, Time, ms},
    life::Life,
    platform::Platform,
    world::{Sabotage, World},
};

#[derive(Clone)]
pub struct SimulatedBackend {
    pub platform: Arc<Platform>,
    pub life: Arc<Life>,
}

impl SimulatedBackend {
    fn world(&self) -> &World {
        &self.platform.world
    }

    fn suffers(&self, kind: FaultKind) -> bool {
        self.world().is_suffering(self.life.id, kind)
    }

    /// The platform goes on while its caller is frozen, and after it has died or hung up.
    async fn send_lookup(&self, actor: &ActorId) -> Result<Option<Route>, Failure> {
        if actor.space() == Some(HUNG_SPACE) {
            return pending().await;
        }
        let (this, actor, asked) = (self.clone(), actor.clone(), self.world().now());
        let work = tokio::spawn(async move {
            this.take_a_thread().await;
            let found = match this.platform.look_up(&actor) {
                _ if this.suffers(FaultKind::LookupErrors) => Err(Failure::unavailable("500")),
                _ if actor.name().starts_with(MISSING) => Err(Failure::new(Fault::NotFound, "404")),
                route => Ok(route),
            };
            this.send_back(&actor, asked, found.clone().ok().flatten()).await;
            found
        });
        work.await.expect("the lookup ends")
    }

    async fn take_a_thread(&self) {
        let world = self.world();
        {
            let backlog = &mut world.history().backlog;
            backlog.now += 1;
            backlog.most = backlog.most.max(backlog.now);
        }
        let _thread = self.platform.threads.acquire().await;
        while self.suffers(FaultKind::BackendPause) {
            sleep(ms(10)).await;
        }
        if world.limits.lookup_time > 0 {
            sleep(ms(world.limits.lookup_time)).await;
        }
        world.history().backlog.now -= 1;
    }

    async fn send_back(&self, actor: &ActorId, asked: Time, route: Option<Route>) {
        let (world, made) = (self.world(), self.world().now());
        let is_late = self.suffers(FaultKind::LateReplies) && world.roll(0..=2) > 0;
        let delay = if is_late { ms(world.roll(0..=2500)) } else { world.hop() };
        if let Some(Route { address, .. }) = route {
            let (life, actor, came) =
                (self.life.id, actor.clone(), made + delay.as_millis() as Time);
            world.history().answers.push(Answer { life, actor, address, asked, made, came });
        }
        sleep(delay).await;
    }

    async fn stop(
        &self,
        actor: &ActorId,
        token: u64,
        is_abandoned: impl Fn() -> bool,
    ) -> Result<(), SuspendError> {
        let (world, platform, called) = (self.world(), &self.platform, self.world().now());
        sleep(world.hop()).await;
        self.take_a_thread().await;
        let luck = if self.suffers(FaultKind::BalkySuspends) { world.roll(0..=3) } else { 4 };
        if luck < 2 {
            sleep(ms(world.roll(0..=7000))).await;
        }
        let is_busy = luck == 0 || luck == 2;
        if !platform.accepts(actor, token) || is_busy {
            return Err(SuspendError::Busy("409".into()));
        }
        platform.begin_stop(actor, called);
        let end = Instant::now() + ms(world.roll(0..=world.limits.stopping.longest));
        while Instant::now() < end && platform.is_stopping(actor) {
            sleep(ms(10)).await;
        }
        if !(is_abandoned() && world.limits.stopping.needs_its_caller) {
            platform.end_stop(actor);
        }
        if luck == 3 { Err(SuspendError::Unknown("500".into())) } else { Ok(()) }
    }

    fn as_read(&self, route: Route, asked: Instant) -> Route {
        let is_sabotaged = self.world().sabotage == Some(Sabotage::LapsedRoute);
        if is_sabotaged && !route.ttl.is_zero() {
            return Route { ttl: route.ttl + asked.elapsed(), ..route };
        }
        route
    }
}

#[async_trait]
impl Backend for SimulatedBackend {
    async fn lookup(&self, actor: &ActorId, _: &Trace) -> Result<Option<Route>, Failure> {
        let asked = Instant::now();
        while self.world().sabotage == Some(Sabotage::UngatedRetries) {
            if let Ok(found) = timeout(ms(250), self.send_lookup(actor)).await {
                return found;
            }
        }
        Ok(self.send_lookup(actor).await?.map(|route| self.as_read(route, asked)))
    }

    async fn resume(&self, actor: &ActorId, token: u64, _: &Trace) -> Result<Route, Failure> {
        let (world, asked, started) = (self.world(), Instant::now(), self.world().now());
        let mut call = UnderWay { backend: self, actor, token, started, succeeded: None };
        let (this, actor) = (self.clone(), actor.clone());
        let time = world.roll(0..=world.limits.longest_resume);
        let restore = tokio::spawn(async move {
            let (platform, limits) = (&this.platform, this.world().limits);
            let is_stale = limits.idle.is_some() && !platform.accepts(&actor, token);
            let is_in_the_way = limits.stopping.refuses_resumes && platform.is_stopping(&actor);
            if platform.is_locked(&actor) || is_stale || is_in_the_way {
                sleep(this.world().hop()).await;
                return Err(Failure::new(Fault::Locked, "locked"));
            }
            sleep(ms(time)).await;
            while platform.is_stopping(&actor) {
                sleep(ms(10)).await;
            }
            let route = this.platform.start(&actor);
            this.send_back(&actor, started, Some(route.clone())).await;
            Ok(route)
        });
        if self.suffers(FaultKind::HangingResumes) {
            world.inflict(FaultKind::HungCall, Some(self.life.id), RESUME_TIMEOUT);
            return pending().await;
        }
        let result = restore.await.expect("the restore ends");
        call.succeeded = Some(result.is_ok());
        result.map(|route| self.as_read(route, asked))
    }

    async fn suspend(&self, actor: &ActorId, token: u64) -> Result<(), SuspendError> {
        let (this, actor, (sender, reply)) = (self.clone(), actor.clone(), oneshot::channel());
        tokio::spawn(async move {
            let result = this.stop(&actor, token, || sender.is_closed()).await;
            sleep(this.world().hop()).await;
            sender.send(result)
        });
        reply.await.expect("the stop ends")
    }

    async fn list(&self, _: Option<&str>) -> Result<Option<Page>, Failure> {
        sleep(self.world().hop()).await;
        let page = Page { actors: self.platform.running(), cursor: None };
        Ok(self.world().limits.has_list.then_some(page))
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
        let (world, life) = (self.backend.world(), &self.backend.life);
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
impl Prober for SimulatedBackend {
    async fn probe(
        &self,
        _: &ActorId,
        _: &ReadyCheck,
        address: SocketAddr,
        _: &[Arc<str>],
    ) -> Result<(), String> {
        sleep(self.world().hop()).await;
        self.platform.tenant(address).map(drop).ok_or_else(|| "refused".into())
    }
}
