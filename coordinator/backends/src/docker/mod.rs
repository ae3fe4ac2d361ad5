//! This module is the backend for actors that are Docker containers, which the file's `container`
//! key or `docker://` chooses. This file implements `Backend`, and the others do the following:
//!
//! - `daemon` connects to Docker, and makes the calls that start, pause and stop containers.
//! - `container` holds what Rouse keeps of Docker's description of a container.
//! - `cache` keeps a copy of every container, which Docker's events keep current.
//! - `follow` turns changes in that cache into events for the core.
//! - `stops` knows which containers are being stopped or replaced.
//! - `start` waits for a running container to become ready, and `job` for one to exit.
//! - `reach` finds the addresses at which Rouse can reach a container's port.
//! - `hazards` finds the stops that would do harm, which Rouse refuses.
//! - `discovery` makes actors of labelled containers, and `near_misses` finds misspelt labels.
//! - `logs` reads a container's output.

mod cache;
mod container;
mod daemon;
mod discovery;
mod follow;
mod hazards;
mod job;
mod logs;
mod near_misses;
mod reach;
mod start;
mod stops;

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::ensure;
use async_trait::async_trait;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use rouse_catalog::{ActorSpec, Catalog, DEFAULT_STOP_TIMEOUT, Discovered, SleepMode};
use rouse_core::{
    Backend, BackendEvent, Failure, Fault, LogPart, Page, Route, StartProgress, SuspendError, Trace,
};
use rouse_proto::ActorId;
use tokio::{
    sync::OnceCell,
    time::{Instant, timeout},
};
use url::Url;

use self::{
    container::{Container, ContainerState},
    daemon::Daemon,
    discovery::ContainerDiscovery,
    start::{ContainerRun, NO_ADDRESS, ended, port_of},
};
use crate::{
    ActorProber, BackendConfig, BackendContext, BackendKind, BackendTraits, DoctorFinding,
    OpenedBackend, events::EventQueue,
};

/// How long a route to a container is promised for. A container that is stopped from outside may
/// lose its address to the next one that starts, so the time is less than a start takes.
const PROMISE: Duration = Duration::from_millis(100);
/// How long a failed start waits for its container to stop. The stop itself may have no limit.
const FAILED_START_STOP_WAIT: Duration = Duration::from_secs(15);

/// The kind of backend that a `docker://` URL chooses.
pub struct DockerKind;

#[async_trait]
impl BackendKind for DockerKind {
    fn schemes(&self) -> &[&str] {
        &["docker"]
    }

    fn url_form(&self) -> &str {
        "docker://[PROJECT,…]"
    }

    fn traits(&self) -> BackendTraits {
        BackendTraits {
            discovers_actors: true,
            only_discovers_containers: true,
            ..BackendTraits::default()
        }
    }

    fn check_url(&self, url: &Url) -> anyhow::Result<()> {
        let fix = "--backend: write docker://, or docker://PROJECT for one Compose project. DOCKER_HOST names the daemon";
        ensure!(matches!(url.path(), "" | "/") && url.port().is_none(), fix);
        Ok(())
    }

    async fn open(&self, url: &Url, context: &BackendContext) -> anyhow::Result<OpenedBackend> {
        let containers = &context.containers;
        let projects =
            Discovered::list(url.host_str().unwrap_or_default()).map(str::to_owned).collect();
        containers.connect_at_start().await?;
        let discovery = Box::new(ContainerDiscovery::new(containers.clone(), projects));
        Ok(OpenedBackend { backend: Arc::new(containers.clone()), discovery: Some(discovery) })
    }

    async fn examine(&self, _: &Url, _: &BackendConfig) -> Vec<DoctorFinding> {
        let connected = Daemon::connect().await.map(drop).map_err(|error| format!("{error:#}"));
        vec![("Docker lists its containers".into(), connected)]
    }
}

/// The backend that starts, pauses and stops containers. Clones share their state.
#[derive(Clone)]
pub struct DockerBackend {
    catalog: Arc<Catalog>,
    prober: ActorProber,
    /// Whether `rouse run` has started this coordinator in place of another.
    is_restart: bool,
    events: EventQueue,
    /// The connection to Docker, which is not made until an actor or `docker://` needs it.
    daemon: Arc<OnceCell<Arc<Daemon>>>,
    /// The current run of each actor's container, with the outcome of its ready check.
    runs: Arc<Mutex<HashMap<ActorId, ContainerRun>>>,
    /// The actors whose containers are going to sleep or are paused.
    sleeps: Arc<Mutex<HashMap<ActorId, SleepStage>>>,
    /// The jobs that have succeeded and not slept since, each as it was when it had exited.
    finished_jobs: Arc<Mutex<HashMap<ActorId, Arc<Container>>>>,
}

/// How far a container has got in going to sleep. A stopped container has no stage.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SleepStage {
    /// Rouse is stopping or pausing the container.
    UnderWay,
    /// The container has been paused since this time, and no resume has begun.
    Paused(Instant),
}

impl DockerBackend {
    /// Returns the actor's settings, the daemon, and the actor's container as Docker currently has
    /// it. A container that has just been removed gives `Fault::Locked`, since it may be replaced.
    async fn find(
        &self,
        actor: &ActorId,
    ) -> Result<(Arc<ActorSpec>, Arc<Daemon>, Arc<Container>), Failure> {
        let unlisted = || Failure::new(Fault::NotFound, "there is no such actor");
        let spec = self.catalog.spec(actor).ok_or_else(unlisted)?;
        let name = spec.container_of(actor).ok_or_else(unlisted)?;
        let daemon =
            self.daemon().await.map_err(|error| Failure::unavailable(format!("{error:#}")))?;
        let missing = || match daemon
            .just_removed()
            .iter()
            .any(|one| [&one.id, &one.name].contains(&&name))
        {
            true => {
                Failure::new(Fault::Locked, "its container has been removed, and may be replaced")
            }
            false => Failure::new(Fault::NotFound, format!("there is no container `{name}`")),
        };
        let container = daemon.container(&name).await?.ok_or_else(missing)?;
        Ok((spec, daemon, container))
    }

    fn last_known(&self, actor: &ActorId) -> Option<Arc<Container>> {
        self.daemon.get()?.last_known(&self.catalog.spec(actor)?.container_of(actor)?)
    }

    /// Starts or unpauses a container that serves, and returns its address once it is ready.
    async fn run_server(
        &self,
        actor: &ActorId,
        spec: &Arc<ActorSpec>,
        daemon: &Daemon,
        before: &Container,
        trace: &Trace,
    ) -> Result<SocketAddr, Failure> {
        port_of(before, spec)?;
        // A container that was not ready in time gets another chance.
        let has_failed = |run: &ContainerRun| run.ready.peek().is_some_and(Result::is_err);
        self.runs.lock().retain(|own, run| own != actor || !has_failed(run));
        daemon.start(before).await?;
        let (_, _, container) = self.find(actor).await?;
        match self.run_of(actor, spec, &container, trace.host.clone()) {
            Some(run) => run.ready.await,
            None => Err(ended(&container)),
        }
    }

    /// Returns whether a container runs, or is a job that counts as awake.
    fn counts_as_up(&self, actor: &ActorId, container: &Container) -> bool {
        container.state == ContainerState::Running || self.is_done(actor, container)
    }

    fn is_going_to_sleep(&self, actor: &ActorId) -> bool {
        self.sleeps.lock().get(actor) == Some(&SleepStage::UnderWay)
    }

    fn hazard(&self, actor: &ActorId, how: SleepMode) -> Option<String> {
        self.daemon.get()?.sleep_hazard(&*self.last_known(actor)?, &*self.catalog.spec(actor)?, how)
    }

    /// Stops or pauses a container, if `may_begin` allows that at its present stage. The work goes
    /// on even if the future is dropped.
    async fn put_to_sleep(
        &self,
        actor: &ActorId,
        how: SleepMode,
        may_begin: fn(Option<&SleepStage>) -> bool,
    ) -> Result<(), SuspendError> {
        self.finished_jobs.lock().remove(actor);
        let (spec, daemon, container) = match self.find(actor).await {
            Err(Failure { fault: Fault::NotFound | Fault::Locked, .. }) => return Ok(()),
            found => found.map_err(|failure| SuspendError::Refused(failure.cause))?,
        };
        let is_dying = container.state == ContainerState::Running
            && check_is_settled(&daemon, &container, &spec).is_err();
        {
            let mut sleeps = self.sleeps.lock();
            // A second signal makes many programs give up on a clean exit.
            if !may_begin(sleeps.get(actor)) || is_dying {
                return Err(SuspendError::Unknown("it is still being stopped".into()));
            }
            sleeps.insert(actor.clone(), SleepStage::UnderWay);
        }
        let (this, actor) = (self.clone(), actor.clone());
        let stop_timeout = stop_timeout(&container, &spec);
        let work = tokio::spawn(async move {
            let result = match (container.state, how) {
                _ if container.is_restarting => daemon.stop(&container, stop_timeout).await,
                (ContainerState::Stopped, _) | (ContainerState::Paused, SleepMode::Pause) => Ok(()),
                (_, SleepMode::Pause) => daemon.pause(&container).await,
                (_, SleepMode::Stop) => daemon.stop(&container, stop_timeout).await,
            };
            let is_untouched = result.as_ref().is_err_and(|failure| failure.fault == Fault::Denied);
            if how == SleepMode::Stop && !is_untouched {
                this.runs.lock().remove(&actor);
            }
            match this.last_known(&actor).is_some_and(|now| now.state == ContainerState::Paused) {
                true => this.sleeps.lock().insert(actor, SleepStage::Paused(Instant::now())),
                false => this.sleeps.lock().remove(&actor),
            };
            result.map_err(|failure| match is_untouched {
                true => SuspendError::Refused(failure.cause),
                false => SuspendError::Unknown(failure.cause),
            })
        });
        work.await.unwrap_or_else(|error| Err(SuspendError::Unknown(error.to_string())))
    }
}

fn stop_timeout(container: &Container, spec: &ActorSpec) -> Duration {
    spec.stop_timeout().or(container.stop_timeout).unwrap_or(DEFAULT_STOP_TIMEOUT)
}

/// Fails with `Fault::Locked` while a container is being stopped or replaced.
fn check_is_settled(
    daemon: &Daemon,
    container: &Container,
    spec: &ActorSpec,
) -> Result<(), Failure> {
    let reason = daemon.reason_to_wait(container, stop_timeout(container, spec));
    reason.map_or(Ok(()), |reason| Err(Failure::new(Fault::Locked, reason)))
}

fn is_not_under_way(stage: Option<&SleepStage>) -> bool {
    stage != Some(&SleepStage::UnderWay)
}

#[async_trait]
impl Backend for DockerBackend {
    async fn lookup(&self, actor: &ActorId, _: &Trace) -> Result<Option<Route>, Failure> {
        let (spec, daemon, container) = match self.find(actor).await {
            Err(Failure { fault: Fault::Locked, .. }) => return Ok(None),
            found => found?,
        };
        if self.is_done(actor, &container) {
            return Ok(Some(Route::new(NO_ADDRESS, PROMISE)));
        }
        let address = self.run_of(actor, &spec, &container, None).and_then(|run| run.address());
        let Some(address) =
            address.filter(|_| check_is_settled(&daemon, &container, &spec).is_ok())
        else {
            return Ok(None);
        };
        // A borrowed address can go to another container while this one still runs.
        if let Some(owner) = container.network_owner.as_ref().filter(|_| address != NO_ADDRESS) {
            daemon.container(owner).await?;
            let addresses = daemon.addresses_to_probe(&container, &spec).unwrap_or_default();
            if addresses.iter().all(|one| one.address() != address) {
                self.runs.lock().remove(actor);
                return Ok(None);
            }
        }
        Ok(Some(Route::new(address, PROMISE)))
    }

    async fn resume(&self, actor: &ActorId, _: u64, trace: &Trace) -> Result<Route, Failure> {
        self.sleeps.lock().retain(|own, stage| own != actor || *stage == SleepStage::UnderWay);
        if self.is_going_to_sleep(actor) {
            return Err(Failure::new(Fault::Locked, "it is being stopped"));
        }
        let (spec, daemon, before) = self.find(actor).await?;
        check_is_settled(&daemon, &before, &spec)?;
        let ready = match spec.is_job() {
            true => self.run_job(actor, &spec, &daemon, &before).await.map(|()| NO_ADDRESS),
            false => self.run_server(actor, &spec, &daemon, &before, trace).await,
        };
        // A start that a stop from outside has cut short is no failure of the actor's.
        if let Some(now) = daemon.last_known(&before.id) {
            check_is_settled(&daemon, &now, &spec)?;
        }
        if ready.as_ref().is_err_and(|failure| failure.fault == Fault::Broken)
            && before.state == ContainerState::Stopped
        {
            // The container is stopped again, or it would run for good, since only an actor that
            // has been ready can become idle.
            let stop = self.put_to_sleep(actor, SleepMode::Stop, is_not_under_way);
            let _ = timeout(FAILED_START_STOP_WAIT, stop).await;
        }
        ready.map(|address| Route::new(address, PROMISE))
    }

    async fn suspend(&self, actor: &ActorId, _: u64) -> Result<(), SuspendError> {
        let how = self.catalog.spec(actor).map(|spec| spec.sleep()).unwrap_or_default();
        self.put_to_sleep(actor, how, is_not_under_way).await
    }

    async fn list(&self, _: Option<&str>) -> Result<Option<Page>, Failure> {
        let mut actors = self.actors_up();
        let is_ready =
            |actor: &ActorId| self.runs.lock().get(actor).and_then(ContainerRun::address).is_some();
        actors.retain(|actor| is_ready(actor) || self.finished_jobs.lock().contains_key(actor));
        Ok(Some(Page { actors, cursor: None }))
    }

    fn stop_hazard(&self, actor: &ActorId) -> Option<String> {
        self.is_up(actor).then(|| self.hazard(actor, self.catalog.spec(actor)?.sleep()))?
    }

    fn is_up(&self, actor: &ActorId) -> bool {
        self.last_known(actor).is_some_and(|container| self.counts_as_up(actor, &container))
    }

    fn actors_up(&self) -> Vec<ActorId> {
        let mut listed = self.daemon.get().map(|daemon| self.listed_by(daemon)).unwrap_or_default();
        listed.retain(|actor, one| self.counts_as_up(actor, one));
        listed.into_keys().collect()
    }

    /// Returns the paused containers that count against a limit. A container counts only under a
    /// `max_paused` that is written out, since it may have been paused to keep what a stop would
    /// lose.
    fn actors_paused(&self) -> Vec<(ActorId, Instant)> {
        let has_limit =
            |spec: Arc<ActorSpec>| spec.max_paused.is_some() && spec.sleep() == SleepMode::Pause;
        let counts = |actor| self.catalog.spec(actor).is_some_and(has_limit);
        let sleeps = self.sleeps.lock();
        let paused = sleeps.iter().filter_map(|(actor, stage)| match stage {
            SleepStage::Paused(since) if counts(actor) => Some((actor.clone(), *since)),
            _ => None,
        });
        paused.collect()
    }

    async fn stop_paused(&self, actor: &ActorId) -> Result<(), String> {
        let is_paused = |stage: Option<&_>| matches!(stage, Some(SleepStage::Paused(_)));
        if !is_paused(self.sleeps.lock().get(actor)) {
            return Ok(());
        }
        self.hazard(actor, SleepMode::Stop).map_or(Ok(()), Err)?;
        self.put_to_sleep(actor, SleepMode::Stop, is_paused)
            .await
            .map_err(|error| error.to_string())
    }

    fn events(&self) -> BoxStream<'static, BackendEvent> {
        self.events.stream()
    }

    fn problem(&self, actor: &ActorId) -> Option<String> {
        let name = self.catalog.spec(actor)?.container_of(actor)?;
        let is_missing = self.daemon.get()?.last_known(&name).is_none();
        is_missing.then(|| format!("there is no container `{name}`"))
    }

    async fn output(&self, actor: &ActorId) -> Option<Vec<String>> {
        self.daemon.get()?.output(&self.catalog.spec(actor)?.container_of(actor)?).await
    }

    async fn logs(
        &self,
        actor: &ActorId,
        lines: usize,
        cursor: Option<&str>,
    ) -> Result<LogPart, Failure> {
        let (_, daemon, container) = self.find(actor).await?;
        daemon.logs(&container.id, lines, cursor).await
    }

    async fn start_progress(&self, actor: &ActorId) -> Option<StartProgress> {
        self.job_progress(actor).or_else(|| self.runs.lock().get(actor)?.progress(actor))
    }
}
