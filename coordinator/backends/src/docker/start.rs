//! This module probes a running container until it is ready, for `DockerBackend`'s lookups and
//! resumes. No request gets a container's address before that, whoever started the container.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, select_ok},
};
use parking_lot::Mutex;
use rouse_catalog::ActorSpec;
use rouse_core::{
    Backend, BackendEvent, Failure, Fault, NotReady, Prober, ReadyCheck, StartProgress,
    wait_until_ready,
};
use rouse_proto::{ActorId, timing::millis};
use tokio::time::Instant;
use tracing::warn;

use super::{Container, ContainerState, Daemon, DockerBackend, reach::ContainerAddress};
use crate::probe::stays_open;

/// The address of a container that has no port, to which nothing is ever sent.
pub const NO_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// One run of a container, from a start to the stop that follows it.
#[derive(Clone)]
pub struct ContainerRun {
    /// The container as it was when the run was first seen.
    pub container: Arc<Container>,
    /// A future for the address at which the container is found ready, or for why it never was.
    pub ready: Shared<BoxFuture<'static, Result<SocketAddr, Failure>>>,
    since: Instant,
    /// What the last probe found wrong.
    obstacle: Arc<Mutex<String>>,
}

impl ContainerRun {
    /// Returns what the run is waiting for, if it has not been found ready or given up on yet.
    pub fn progress(&self, actor: &ActorId) -> Option<StartProgress> {
        let obstacle = self.ready.peek().is_none().then(|| self.obstacle.lock().clone())?;
        let fix = format!(
            "if it is not just slow, see `rouse logs {actor}`; it has to listen on 0.0.0.0, at the port that it exposes or that `port` names"
        );
        Some(StartProgress { waited_ms: millis(self.since.elapsed()), obstacle, fix: Some(fix) })
    }
    /// Returns the container's address, if it has been found ready already.
    pub fn address(&self) -> Option<SocketAddr> {
        self.ready.peek()?.as_ref().ok().copied()
    }
}

impl DockerBackend {
    /// Returns the present run of a container, and starts watching that run if it is new. The
    /// result is `None` if the container is not running, is being put to sleep, or is a job.
    pub(super) fn run_of(
        &self,
        actor: &ActorId,
        spec: &Arc<ActorSpec>,
        container: &Arc<Container>,
        host: Option<Arc<str>>,
    ) -> Option<ContainerRun> {
        if container.state != ContainerState::Running
            || self.is_going_to_sleep(actor)
            || spec.is_job()
        {
            return None;
        }
        let mut runs = self.runs.lock();
        let is_good = |run: &&ContainerRun| {
            let was_paused =
                matches!(run.ready.peek(), Some(Err(failure)) if failure.fault != Fault::Broken);
            container.is_same_run(&run.container) && !was_paused
        };
        if let Some(run) = runs.get(actor).filter(is_good) {
            return Some(run.clone());
        }
        let obstacle = Arc::new(Mutex::new("its first check has not ended".to_owned()));
        let watch = self.clone().watch(
            actor.clone(),
            spec.clone(),
            container.clone(),
            host,
            obstacle.clone(),
        );
        let run = ContainerRun {
            container: container.clone(),
            ready: watch.boxed().shared(),
            since: Instant::now(),
            obstacle,
        };
        runs.insert(actor.clone(), run.clone());
        self.events.send(BackendEvent::Started(actor.clone()));
        let (this, actor, ready) = (self.clone(), actor.clone(), run.ready.clone());
        tokio::spawn(async move {
            match ready.await {
                Ok(_) => this.events.send(BackendEvent::Changed(actor)),
                Err(Failure { cause, .. }) if this.is_up(&actor) => {
                    warn!(%actor, cause, "runs, and is not ready")
                }
                Err(_) => {}
            }
        });
        Some(run)
    }

    /// Probes a container until it is ready. The wait fails if the run ends or is paused, or if
    /// `start_timeout` passes.
    async fn watch(
        self,
        actor: ActorId,
        spec: Arc<ActorSpec>,
        container: Arc<Container>,
        host: Option<Arc<str>>,
        obstacle: Arc<Mutex<String>>,
    ) -> Result<SocketAddr, Failure> {
        let (_, daemon, _) = self.find(&actor).await?;
        let broken = |cause: String| Failure::new(Fault::Broken, cause);
        let addresses = daemon.addresses_to_probe(&container, &spec)?;
        let not_ready = |cause: String, waited, pauses| {
            obstacle.lock().clone_from(&cause);
            NotReady::paced(cause, waited, pauses)
        };
        let look = async |waited| {
            // A refused connection costs the container nothing, so it can be tried more often.
            let least_pause = if spec.ready().is_some() { 10 } else { 1 };
            let address = self.probe(&actor, &spec, &addresses, host.as_slice()).await;
            let address = address.map_err(|cause| not_ready(cause, waited, least_pause..=100))?;
            if spec.ready().is_none() {
                let health = daemon.check_health(&container).await;
                health.map_err(|cause| not_ready(cause, waited, 10..=100))?;
            }
            Ok(address)
        };
        let gone = async {
            let mut changes = daemon.changes();
            loop {
                let now = daemon.last_known(&container.id).unwrap_or_default();
                if now.state != ContainerState::Running || !now.is_same_run(&container) {
                    return ended(&now);
                }
                let _ = changes.changed().await;
            }
        };
        let limit = spec.start_timeout();
        let too_slow =
            |cause| broken(format!("not ready within `start_timeout` ({limit:?}): {cause}"));
        tokio::select! {
            biased;
            failure = gone => Err(failure),
            ready = wait_until_ready(limit, look) => ready.map_err(too_slow),
        }
    }

    /// Probes all the addresses at once, and returns the first that passes. A container with no
    /// port passes at once, and gets a placeholder address.
    async fn probe(
        &self,
        actor: &ActorId,
        spec: &ActorSpec,
        addresses: &[ContainerAddress],
        hosts: &[Arc<str>],
    ) -> Result<SocketAddr, String> {
        let check = spec.ready().unwrap_or(&ReadyCheck::Tcp);
        if addresses.is_empty() {
            return Ok(NO_ADDRESS);
        }
        let probe = async |one: ContainerAddress| {
            if matches!(one, ContainerAddress::Published(_)) && *check != ReadyCheck::None {
                stays_open(one.address(), None).await?;
            }
            self.prober.probe(actor, check, one.address(), hosts).await.map(|()| one.address())
        };
        let (address, _) = select_ok(addresses.iter().map(|one| Box::pin(probe(*one)))).await?;
        Ok(address)
    }
}

impl Daemon {
    /// Returns the addresses of which one has to pass the ready check. A need that has several
    /// ports and no health check is ready when any that Rouse can reach does.
    pub fn addresses_to_probe(
        &self,
        container: &Container,
        spec: &ActorSpec,
    ) -> Result<Vec<ContainerAddress>, Failure> {
        let addresses = |port: &u16| self.addresses_of(container, *port);
        match port_of(container, spec)? {
            Some(port) => addresses(&port).map_err(|cause| Failure::new(Fault::Broken, cause)),
            None if container.health_check.is_some() && spec.ready().is_none() => Ok(Vec::new()),
            None => Ok(container.ports.keys().flat_map(addresses).flatten().collect()),
        }
    }
}

/// Returns the port to send requests to. A container that is only another actor's need may have
/// none.
pub fn port_of(container: &Container, spec: &ActorSpec) -> Result<Option<u16>, Failure> {
    let exposed: Vec<_> = container.ports.keys().copied().collect();
    match (spec.port(), &exposed[..]) {
        (Some(port), _) | (None, &[port]) => Ok(Some(port)),
        _ if !spec.takes_requests() => Ok(None),
        _ => Err(Failure::new(
            Fault::Broken,
            format!(
                "its container exposes the ports {exposed:?}; choose one with `port`, or the label rouse.port"
            ),
        )),
    }
}

/// Returns the failure for a start whose container has been stopped, paused, restarted or removed.
/// A removed container is given as the default one, which has no id.
pub fn ended(container: &Container) -> Failure {
    match container.state {
        _ if container.id.is_empty() => Failure::new(Fault::Starting, "its container was removed"),
        ContainerState::Stopped => {
            Failure::new(Fault::Broken, format!("its container {}", container.ending))
        }
        ContainerState::Paused | ContainerState::Running => {
            Failure::new(Fault::Starting, "its container was paused or restarted")
        }
    }
}
