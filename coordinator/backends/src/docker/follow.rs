//! This module connects `DockerBackend` to the daemon, and follows the container cache and the
//! catalog from then on. It tells the core when an actor's container appears, is paused, or stops
//! without Rouse's doing.

use std::{collections::HashMap, sync::Arc, time::Duration};

use rouse_catalog::Catalog;
use rouse_core::BackendEvent;
use rouse_proto::ActorId;
use tokio::time::{Instant, sleep, timeout};
use tracing::{error, warn};

use super::{Container, ContainerState, Daemon, DockerBackend, SleepStage};
use crate::ActorProber;

/// A coordinator that is being restarted waits no longer than this for Docker before it serves.
const RESTART_WAIT: Duration = Duration::from_secs(5);
const CONNECT_PAUSE: Duration = Duration::from_secs(2);

type ByActor = HashMap<ActorId, Arc<Container>>;

impl DockerBackend {
    /// Creates the backend. It connects to Docker at once if the file lists a container, and
    /// otherwise when the file comes to list one.
    pub async fn start(
        catalog: Arc<Catalog>,
        prober: ActorProber,
        is_restart: bool,
    ) -> anyhow::Result<Self> {
        let (events, daemon, runs, sleeps, finished_jobs) = Default::default();
        let mut changes = catalog.changes();
        let this =
            Self { catalog, prober, is_restart, events, daemon, runs, sleeps, finished_jobs };
        if this.catalog.directory().has_containers() {
            this.connect_at_start().await?;
        }
        let later = this.clone();
        tokio::spawn(async move {
            if changes.wait_for(|directory| directory.has_containers()).await.is_ok() {
                later.until_connected().await;
            }
        });
        Ok(this)
    }

    /// Connects to the daemon while the coordinator starts. A failure ends a first start, and is
    /// passed over at a restart, which has other actors to serve.
    pub(super) async fn connect_at_start(&self) -> anyhow::Result<()> {
        if self.is_restart {
            let _ = timeout(RESTART_WAIT, self.daemon()).await;
            return Ok(());
        }
        self.daemon().await.map(drop)
    }

    /// Returns the daemon, once it can be reached.
    pub(super) async fn until_connected(&self) -> Arc<Daemon> {
        loop {
            match self.daemon().await {
                Ok(daemon) => return daemon,
                Err(cause) => error!(cause = format!("{cause:#}"), "containers cannot be run"),
            }
            sleep(CONNECT_PAUSE).await;
        }
    }

    /// Returns the daemon. The first call that succeeds connects to it, and starts following it.
    pub(super) async fn daemon(&self) -> anyhow::Result<Arc<Daemon>> {
        let connect = async || {
            let daemon = Daemon::connect().await?;
            tokio::spawn(self.clone().follow(daemon.clone()));
            anyhow::Ok(daemon)
        };
        self.daemon.get_or_try_init(connect).await.cloned()
    }

    /// Returns every container that is an actor.
    pub(super) fn listed_by(&self, daemon: &Daemon) -> ByActor {
        let directory = self.catalog.directory();
        let with_actor = |one: Arc<Container>| {
            Some((directory.actor_in(&one.name).or_else(|| directory.actor_in(&one.id))?, one))
        };
        daemon.containers().into_iter().filter_map(with_actor).collect()
    }

    async fn follow(self, daemon: Arc<Daemon>) {
        let (mut containers, mut settings, mut seen) =
            (daemon.changes(), self.catalog.changes(), ByActor::new());
        loop {
            let now = self.listed_by(&daemon);
            self.note_finished_jobs(&seen, &now);
            self.report_changes(&daemon, &seen, &now);
            seen = now;
            tokio::select! {
                _ = containers.changed() => {}
                _ = settings.changed() => {}
            }
        }
    }

    /// Compares the actors' containers with how they were `before`. It forgets the runs that have
    /// ended, starts watching new ones, and sends the core an event for each change that matters.
    fn report_changes(&self, daemon: &Daemon, before: &ByActor, all: &ByActor) {
        let is_over = |actor: &ActorId, run: &mut super::ContainerRun| {
            daemon.last_known(&run.container.id).is_none_or(|now| !now.is_same_run(&run.container))
                || self.catalog.spec(actor).is_none()
        };
        let over: HashMap<_, _> = self.runs.lock().extract_if(is_over).collect();
        let is_paused = |actor: &ActorId| {
            self.last_known(actor).is_some_and(|one| one.state == ContainerState::Paused)
        };
        self.sleeps
            .lock()
            .retain(|actor, stage| *stage == SleepStage::UnderWay || is_paused(actor));
        for (actor, now) in all.iter().filter(|(actor, _)| !self.is_going_to_sleep(actor)) {
            self.catalog.spec(actor).and_then(|spec| self.run_of(actor, &spec, now, None));
            let was_ready = over.get(actor).is_some_and(|run| run.address().is_some());
            let old = before.get(actor).filter(|old| old.id == now.id);
            let is_now_paused = now.state == ContainerState::Paused;
            if was_ready && now.state == ContainerState::Stopped {
                let cause = format!("its container {}", now.ending);
                warn!(%actor, cause, "stopped by itself");
                self.events.send(BackendEvent::Exited(actor.clone(), cause));
            } else if old.is_none_or(|old| old.state == ContainerState::Running && is_now_paused) {
                if is_now_paused {
                    let stage = SleepStage::Paused(Instant::now());
                    self.sleeps.lock().entry(actor.clone()).or_insert(stage);
                }
                self.events.send(BackendEvent::Changed(actor.clone()));
            }
        }
    }
}
