//! A backend that runs actors itself, as the backends for programs and containers do. An actor is up
//! from the moment that it is started, is found only once it is ready, and outlives the replica.
//!
//! When replicas share it, it acts as Kubernetes does: calls take time to arrive, a stop with an old
//! token is refused, and `is_up` learns of a start late.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use parking_lot::Mutex;
use rouse_core::{
    Backend, Failure, Fault, Group, ListedActors, Page, Policy, Route, SuspendError, Trace,
};
use rouse_proto::ActorId;
use tokio::{sync::Notify, time::sleep};

use super::{HUNG, START_TIMEOUT};
use crate::{
    history::{FaultKind, Story, Time, Uptime, ms},
    platform::Platform,
    world::{Sabotage, World},
};

/// How long after a start a shared backend first reports the actor as up.
const WATCH_LAG: Time = 2000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Starting,
    Running,
    Stopping,
}

#[derive(Clone)]
pub struct Machine {
    platform: Arc<Platform>,
    /// The stage of each actor that is up, and its place in the history's `uptimes`.
    up: Arc<Mutex<BTreeMap<ActorId, (Stage, usize)>>>,
    changed: Arc<Notify>,
    /// The highest fencing token that each actor has been resumed with.
    tokens: Arc<Mutex<BTreeMap<ActorId, u64>>>,
    resume_calls: Arc<Mutex<usize>>,
}

impl Machine {
    pub fn new(platform: Arc<Platform>) -> Self {
        let (up, changed, tokens, resume_calls) = Default::default();
        Self { platform, up, changed, tokens, resume_calls }
    }

    /// Returns the number of resume calls so far, whether or not they started anything.
    pub fn resume_calls(&self) -> usize {
        *self.resume_calls.lock()
    }

    /// Ends a running actor at once, and tells nobody.
    pub fn crash(&self, actor: &ActorId) {
        if self.stage(actor) == Some(Stage::Running) {
            self.world().inflict(FaultKind::ActorCrash, None, 0);
            self.remove(actor);
        }
    }

    fn world(&self) -> &World {
        &self.platform.world
    }

    fn is_shared(&self) -> bool {
        self.world().limits.story == Story::SharedNeeds
    }

    async fn travel(&self) {
        if self.is_shared() {
            sleep(ms(self.world().roll(1..=200))).await;
        }
    }

    fn stage(&self, actor: &ActorId) -> Option<Stage> {
        self.up.lock().get(actor).map(|(stage, _)| *stage)
    }

    async fn wait_while(&self, actor: &ActorId, stage: Stage) {
        while self.stage(actor) == Some(stage) {
            self.changed.notified().await;
        }
    }

    fn launch(&self, actor: &ActorId) {
        let (now, is_hung) = (self.world().now(), actor.space() == Some(HUNG));
        let time = if is_hung {
            START_TIMEOUT
        } else {
            self.world().roll(0..=self.world().limits.longest_resume)
        };
        let index = self.world().history().uptimes.len();
        self.world().history().uptimes.push(Uptime {
            actor: actor.clone(),
            span: now..=Time::MAX,
            suspended: None,
        });
        self.up.lock().insert(actor.clone(), (Stage::Starting, index));
        let (this, actor) = (self.clone(), actor.clone());
        tokio::spawn(async move {
            sleep(ms(time)).await;
            if this.up.lock().get(&actor) != Some(&(Stage::Starting, index)) {
                return;
            }
            if is_hung {
                return this.remove(&actor);
            }
            this.platform.start(&actor);
            this.up.lock().insert(actor, (Stage::Running, index));
            this.changed.notify_waiters();
        });
    }

    fn remove(&self, actor: &ActorId) {
        self.platform.end_stop(actor);
        self.platform.suspend(actor);
        let (now, removed) = (self.world().now(), self.up.lock().remove(actor));
        if let Some((_, index)) = removed {
            let span = &mut self.world().history().uptimes[index].span;
            *span = *span.start()..=now;
        }
        self.changed.notify_waiters();
    }
}

#[async_trait]
impl Backend for Machine {
    async fn lookup(&self, actor: &ActorId, _: &Trace) -> Result<Option<Route>, Failure> {
        Ok(self.platform.look_up(actor))
    }

    async fn resume(&self, actor: &ActorId, token: u64, _: &Trace) -> Result<Route, Failure> {
        *self.resume_calls.lock() += 1;
        self.travel().await;
        self.tokens
            .lock()
            .entry(actor.clone())
            .and_modify(|last| *last = token.max(*last))
            .or_insert(token);
        self.wait_while(actor, Stage::Stopping).await;
        if self.stage(actor).is_none() {
            self.launch(actor);
        }
        self.wait_while(actor, Stage::Starting).await;
        let fault = if actor.space() == Some(HUNG) { Fault::Broken } else { Fault::Starting };
        self.platform.look_up(actor).ok_or(Failure::new(fault, "it has ended"))
    }

    async fn suspend(&self, actor: &ActorId, token: u64) -> Result<(), SuspendError> {
        self.travel().await;
        if self.is_shared() && self.tokens.lock().get(actor).is_some_and(|last| *last > token) {
            return Err(SuspendError::Refused("it has been woken under a newer token".into()));
        }
        let (now, entry) = (self.world().now(), self.up.lock().get(actor).copied());
        if let Some((Stage::Starting | Stage::Running, index)) = entry {
            self.up.lock().insert(actor.clone(), (Stage::Stopping, index));
            self.world().history().uptimes[index].suspended = Some(now);
            self.platform.begin_stop(actor, now);
            self.changed.notify_waiters();
            let (this, actor) = (self.clone(), actor.clone());
            tokio::spawn(async move {
                sleep(ms(this.world().roll(1..=this.world().limits.stopping.longest))).await;
                this.remove(&actor);
            });
        }
        self.wait_while(actor, Stage::Stopping).await;
        Ok(())
    }

    async fn list(&self, _: Option<&str>) -> Result<Option<Page>, Failure> {
        Ok(Some(Page { actors: self.platform.running(), cursor: None }))
    }

    async fn busy(&self, _: &ActorId) -> Option<String> {
        sleep(ms(self.world().roll(0..=50))).await;
        self.world().is_suffering(0, FaultKind::BalkySuspends).then(|| "it is busy".into())
    }

    fn is_up(&self, actor: &ActorId) -> bool {
        let hides_starts = self.world().sabotage == Some(Sabotage::StartsAreNeverEnded);
        let lag = if self.is_shared() { WATCH_LAG } else { 0 };
        let Some((stage, index)) = self.up.lock().get(actor).copied() else { return false };
        let started = *self.world().history().uptimes[index].span.start();
        (!hides_starts || stage != Stage::Starting) && started + lag <= self.world().now()
    }

    fn actors_up(&self) -> Vec<ActorId> {
        let is_seen = |actor: &&ActorId| match self.world().sabotage {
            Some(Sabotage::UncountedActors) => false,
            Some(Sabotage::UnseenDependents) => {
                self.world().history().layout.groups.contains_key(actor)
            }
            _ => !self.is_shared(),
        };
        self.up.lock().keys().filter(is_seen).cloned().collect()
    }
}

/// The layout of the run, as the core asks for it.
pub struct ListedLayout {
    pub layout: crate::history::Layout,
    pub policy: Arc<Policy>,
    pub world: Arc<World>,
}

impl ListedActors for ListedLayout {
    fn policy(&self, _: &ActorId) -> Option<Arc<Policy>> {
        Some(self.policy.clone())
    }

    fn needs(&self, actor: &ActorId) -> Vec<ActorId> {
        self.layout.needs.get(actor).cloned().unwrap_or_default()
    }

    fn shared_dependents(&self, need: &ActorId) -> Vec<ActorId> {
        let is_seen =
            !self.policy.is_local && self.world.sabotage != Some(Sabotage::UnseenSharedDependents);
        let dependents =
            self.layout.needs.iter().filter(|(_, needs)| is_seen && needs.contains(need));
        dependents.map(|(actor, _)| actor.clone()).collect()
    }

    fn group(&self, actor: &ActorId) -> Option<Group> {
        self.layout.groups.get(actor).cloned()
    }

    fn scheduled(&self) -> Vec<ActorId> {
        self.world.windows.lock().keys().cloned().collect()
    }

    fn open_window(&self, actor: &ActorId) -> Option<Time> {
        *self.world.windows.lock().get(actor)?
    }
}
