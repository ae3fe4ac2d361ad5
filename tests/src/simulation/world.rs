//! The replicas of one run, and a gateway that treats them as Envoy and the filter do.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use rouse::{
    lease::reclaim::reclaim_dead_leases,
    telemetry::Metrics,
    wake::{Coordinator, OnStoreLoss, Outcome, Settings, Surroundings, Wake},
};
use rouse_proto::{ActorId, v1::Mode};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout_at},
};

use super::{
    Sabotage,
    backend::SimulatedBackend,
    history::{FaultKind, History, LifeId, Request, Span, Time, WakeCall},
    life::Life,
    store::{Link, Server},
};
use crate::wait::ms;

/// How often Envoy's pings look for a frozen replica.
const PING: Duration = ms(1000);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub replicas: usize,
    pub lease_ttl: Time,
    pub longest_resume: Time,
    /// Room for only a few waiters and one resume at a time.
    pub cramped: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self { replicas: 2, lease_ttl: 2000, longest_resume: 10, cramped: false }
    }
}

#[derive(Clone)]
pub struct Replica {
    pub life: Arc<Life>,
    pub coordinator: Arc<Coordinator>,
}

pub struct World {
    pub limits: Limits,
    pub sabotage: Option<Sabotage>,
    started: Instant,
    rng: Mutex<fastrand::Rng>,
    history: Mutex<History>,
    server: Mutex<Arc<Server>>,
    /// By life, dead ones included.
    replicas: Mutex<Vec<Replica>>,
    first_deadlines: Mutex<BTreeMap<(LifeId, ActorId), Instant>>,
}

impl World {
    pub fn start(seed: u64, limits: Limits, sabotage: Option<Sabotage>) -> Arc<Self> {
        let world = Arc::new(Self {
            limits,
            sabotage,
            started: Instant::now(),
            rng: Mutex::new(fastrand::Rng::with_seed(seed)),
            history: Mutex::new(History { limits, ..History::default() }),
            server: Mutex::new(Server::start(Duration::ZERO)),
            replicas: Mutex::default(),
            first_deadlines: Mutex::default(),
        });
        (0..limits.replicas).for_each(|_| world.start_replica());
        world
    }

    pub fn now(&self) -> Time {
        self.started.elapsed().as_millis() as Time
    }

    pub fn roll(&self, range: Span) -> u64 {
        self.rng.lock().u64(range)
    }

    /// The time that a message takes on a sound network.
    pub fn hop(&self) -> Duration {
        ms(self.roll(1..=2))
    }

    pub fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock()
    }

    pub(super) fn server(&self) -> Arc<Server> {
        self.server.lock().clone()
    }

    pub(super) fn restart_server(&self) {
        let empty = Server::start(self.started.elapsed() + ms(1));
        std::mem::replace(&mut *self.server.lock(), empty).close_connections(None);
    }

    pub(super) fn is_suffering(&self, life: LifeId, kind: FaultKind) -> bool {
        let (now, history) = (self.now(), self.history());
        let mut current = history.faults.iter().filter(|fault| fault.span.contains(&now));
        current.any(|fault| fault.kind == kind && fault.life.is_none_or(|id| id == life))
    }

    pub(super) fn start_replica(self: &Arc<Self>) {
        let life = Life::new(self.replicas.lock().len());
        let (waiters, resumes) = if self.limits.cramped { (3, 1) } else { (1000, 1000) };
        let settings = Settings {
            node: "all-the-same".into(),
            lease_ttl: ms(self.limits.lease_ttl),
            lookup_timeout: ms(2000),
            resume_timeout: ms(300_000),
            on_store_loss: OnStoreLoss::Hold,
            max_waiters: waiters,
            max_waiters_per_actor: waiters,
            max_concurrent_resumes: resumes,
        };
        let backend = Arc::new(SimulatedBackend { world: self.clone(), life: life.clone() });
        let link = Link { world: self.clone(), life: life.id, for_reclaim: false };
        let (metrics, owner) = (Arc::new(Metrics::default()), life.clone());
        let surroundings = Surroundings {
            backend: backend.clone(),
            ready: backend,
            store: Arc::new(link.clone()),
            metrics: metrics.clone(),
            spawn: Arc::new(move |task| owner.spawn(task)),
            seed: self.roll(0..=u64::MAX),
        };
        let link = Link { for_reclaim: true, ..link };
        life.spawn(async move { reclaim_dead_leases(&link, &metrics).await });
        let coordinator = Coordinator::new(settings, surroundings);
        self.replicas.lock().push(Replica { life, coordinator });
    }

    /// One that a health check would pass.
    pub(super) fn pick_replica(&self) -> Option<Replica> {
        let mut healthy = self.replicas.lock().clone();
        healthy.retain(|Replica { life, coordinator }| {
            !life.dead.is_cancelled() && !life.is_frozen() && !coordinator.is_draining()
        });
        self.rng.lock().choice(healthy)
    }

    /// Also breaks the cycle between the world and its replicas.
    pub fn finish(&self, actors: &[ActorId]) -> History {
        let mut replicas = std::mem::take(&mut *self.replicas.lock());
        replicas.retain(|replica| !replica.life.dead.is_cancelled());
        let busy = replicas.iter().map(|r| r.coordinator.waiters() + r.coordinator.flights().len());
        let leases = actors.iter().filter_map(|actor| self.server().holder(actor)).count();
        History { leftovers: busy.sum::<usize>() + leases, ..self.history().clone() }
    }

    /// The client leaves after `patience`, if that is less than the hold.
    pub async fn request(self: Arc<Self>, actor: ActorId, hold: Time, patience: Time) -> Request {
        let (arrived, deadline) = (self.now(), Instant::now() + ms(hold));
        let leaves = Instant::now() + ms(patience.min(hold + 1));
        let mut outcome = None;
        while outcome.is_none() && Instant::now() < leaves.min(deadline) {
            match self.pick_replica() {
                Some(replica) => outcome = self.call(&replica, &actor, deadline, leaves).await,
                None => sleep(ms(50)).await,
            }
            outcome.take_if(|outcome| *outcome == Outcome::Draining);
        }
        let hold = arrived..=arrived + hold.min(patience);
        let request = Request { actor, hold, ended: self.now(), outcome };
        self.history().requests.push(request.clone());
        request
    }

    async fn call(
        &self,
        Replica { life, coordinator }: &Replica,
        actor: &ActorId,
        deadline: Instant,
        leaves: Instant,
    ) -> Option<Outcome> {
        let wake = Wake {
            actor: actor.clone(),
            mode: Mode::Wait,
            deadline: self.deadline_given(life.id, actor, deadline),
            failed_address: None,
            unreplayable: false,
            trace: Default::default(),
        };
        let (started, coordinator) = (self.now(), coordinator.clone());
        let (mut sender, mut answer) = oneshot::channel();
        life.spawn(async move {
            tokio::select! {
                biased;
                () = sender.closed() => {}
                outcome = coordinator.wake(wake) => drop(sender.send(outcome)),
            }
        });
        let outcome = loop {
            match timeout_at(leaves.min(Instant::now() + PING), &mut answer).await {
                Ok(outcome) => break outcome.ok(),
                Err(_) if life.is_frozen() || Instant::now() >= leaves => break None,
                Err(_) => {}
            }
        };
        self.history().wake_calls.push(WakeCall {
            life: life.id,
            actor: actor.clone(),
            span: started..=self.now(),
            deadline: (deadline - self.started).as_millis() as Time,
            client_left: leaves <= deadline,
            outcome,
        });
        outcome
    }

    fn deadline_given(&self, life: LifeId, actor: &ActorId, own: Instant) -> Instant {
        if self.sabotage != Some(Sabotage::SharedDeadline) {
            return own;
        }
        let mut deadlines = self.first_deadlines.lock();
        deadlines.retain(|_, deadline| Instant::now() < *deadline);
        *deadlines.entry((life, actor.clone())).or_insert(own)
    }
}
