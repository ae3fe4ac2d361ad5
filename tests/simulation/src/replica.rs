//! The replicas of one run.

use std::sync::Arc;

use parking_lot::Mutex;
use rouse_core::{
    Config, Coordinator, Dependencies, OnStoreLoss, Policy, ReadyCheck,
    lease::reclaim::reclaim_dead_leases,
};
use tokio::time::sleep;

use crate::{
    backend::SimulatedBackend,
    history::{FaultKind, History, RESUME_TIMEOUT, SUSPEND_TIMEOUT, Story, Time, ms},
    life::Life,
    platform::Platform,
    room::{ListedLayout, Machine},
    server::Host,
    store::Link,
    world::{Sabotage, World},
};

#[derive(Clone)]
pub struct Replica {
    pub life: Arc<Life>,
    pub coordinator: Arc<Coordinator>,
}

pub struct Deployment {
    pub world: Arc<World>,
    pub platform: Arc<Platform>,
    pub store: Arc<Host>,
    /// The backend in the stories of needs.
    pub machine: Machine,
    /// By life, dead ones included.
    replicas: Mutex<Vec<Replica>>,
}

impl Deployment {
    pub fn start(world: Arc<World>) -> Self {
        let (platform, store) = (Platform::new(world.clone()), Host::start());
        let this = Self {
            machine: Machine::new(platform.clone()),
            world,
            platform,
            store,
            replicas: Mutex::default(),
        };
        (0..this.world.limits.replicas).for_each(|_| this.start_replica());
        this
    }

    pub fn start_replica(&self) {
        let (world, life) = (&self.world, Life::new(self.replicas.lock().len()));
        let (waiters, resumes) = if world.limits.cramped { (3, 1) } else { (20_000, 1000) };
        let mut config = Config {
            node: "all-the-same".into(),
            is_only_replica: world.limits.is_lone,
            lease_ttl: ms(world.limits.lease_ttl),
            lookup_timeout: ms(2000),
            max_waiters: waiters,
            max_concurrent_resumes: resumes,
            max_concurrent_suspends: 64,
            max_concurrent_checks: 1024,
            defaults: Arc::new(Policy {
                backend: "simulated".into(),
                ready_check: ReadyCheck::Tcp,
                resume_timeout: ms(RESUME_TIMEOUT),
                on_store_loss: OnStoreLoss::Wait,
                max_waiters: waiters,
                idle: world.limits.idle.map(Into::into),
                suspend_timeout: ms(SUSPEND_TIMEOUT),
                may_stop_unseen: world.sabotage != Some(Sabotage::TrustingAdoption),
                sleeps_when_quiet: world.limits.story == Story::Tunnels,
                ..Policy::default()
            }),
            listed: None,
        };
        let backend =
            Arc::new(SimulatedBackend { platform: self.platform.clone(), life: life.clone() });
        let (host, owner) = (self.store.clone(), life.clone());
        let link = Link { world: world.clone(), host, life: life.id, for_reclaim: false };
        let mut dependencies = Dependencies {
            backend: backend.clone(),
            prober: backend,
            store: Arc::new(link.clone()),
            records: Arc::new(link.clone()),
            history: None,
            observer: Arc::new(()),
            spawn: Arc::new(move |task| owner.spawn(task)),
            seed: world.roll(0..=u64::MAX),
        };
        if matches!(world.limits.story, Story::Room | Story::SharedNeeds) {
            let is_local = world.limits.story == Story::Room;
            let (resume_timeout, layout) = (ms(86_400_000), world.history().layout.clone());
            let policy = Policy {
                is_local,
                may_stop_unseen: !is_local,
                resume_timeout: if is_local { resume_timeout } else { ms(RESUME_TIMEOUT) },
                ..(*config.defaults).clone()
            };
            config.listed = Some(Arc::new(ListedLayout {
                layout,
                policy: Arc::new(policy),
                world: world.clone(),
            }));
            dependencies.backend = Arc::new(self.machine.clone());
        }
        let link = Link { for_reclaim: true, ..link };
        life.spawn(async move { reclaim_dead_leases(&link, &()).await });
        let coordinator = Coordinator::new(config, dependencies);
        coordinator.start();
        self.replicas.lock().push(Replica { life, coordinator });
    }

    /// Kills the only replica, and after `downtime` starts another, with an empty store.
    pub async fn restart_lone_replica(&self, downtime: Time) {
        let Some(Replica { life, .. }) = self.living_replicas().pop() else { return };
        self.world.inflict(FaultKind::Crash, Some(life.id), downtime);
        self.world.inflict(FaultKind::StoreRestart, None, downtime);
        life.dead.cancel();
        sleep(ms(downtime + 1)).await;
        self.store.restart_server(&self.world);
        self.start_replica();
    }

    /// One that a health check would pass.
    pub fn pick_replica(&self) -> Option<Replica> {
        let mut healthy = self.replicas.lock().clone();
        healthy.retain(|Replica { life, coordinator }| {
            !life.dead.is_cancelled() && !life.is_frozen() && !coordinator.is_draining()
        });
        let last = healthy.len().checked_sub(1)?;
        Some(healthy.swap_remove(self.world.roll(0..=last as u64) as usize))
    }

    /// Frozen ones too, since a health check takes time to notice.
    pub fn living_replicas(&self) -> Vec<Replica> {
        let mut replicas = self.replicas.lock().clone();
        replicas.retain(|replica| !replica.life.dead.is_cancelled());
        replicas
    }

    /// Waits a little for a moment at which no review of an idle actor is under way.
    pub async fn finish_when_quiet(&self) -> History {
        for _ in 0..100 {
            if self.finish().leftovers == 0 {
                break;
            }
            sleep(ms(37)).await;
        }
        self.finish()
    }

    pub fn finish(&self) -> History {
        let living = self.living_replicas();
        let busy = living.iter().map(|Replica { coordinator, .. }| {
            let load = coordinator.load();
            let calls = [load.lookups, load.resumes].map(|usage| usage.under_way + usage.queued);
            coordinator.waiters() + coordinator.flights().len() + calls.iter().sum::<usize>()
        });
        let leftovers = busy.sum::<usize>() + self.store.server().leases();
        History { leftovers, ..self.world.history().clone() }
    }
}
