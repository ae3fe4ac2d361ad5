//! Starting and resting the actors that are containers.

use std::{
    collections::{HashMap, HashSet},
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, select_ok},
};
use parking_lot::Mutex;
use rouse_core::{
    backend::{Failure, Fault, Route, SuspendError},
    ready::{Prober, ReadyCheck},
};
use rouse_proto::ActorId;
use tokio::{
    sync::OnceCell,
    time::{Instant, sleep, timeout},
};
use tracing::warn;

use super::{
    Fleet,
    local::{DEFAULT_START_TIMEOUT, probe_pause},
};
use crate::{
    backend::docker::{Container, Daemon, State, Way, stays_open},
    settings::{DEFAULT_STOP_TIMEOUT, Sleep, Spec},
};

/// A container that is stopped from outside may lose its address to the next that starts. This is
/// less than a start takes.
const PROMISE: Duration = Duration::from_millis(100);
/// How long a failed start waits for its container to stop. The stop itself may have no limit.
const FAILED_START_PATIENCE: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Containers {
    pub daemon: OnceCell<Arc<Daemon>>,
    pub runs: Mutex<HashMap<ActorId, Run>>,
    /// Those that Rouse is stopping or pausing.
    resting: Mutex<HashSet<ActorId>>,
}

/// A container from one start to its end, with where it has been found ready.
#[derive(Clone)]
pub struct Run {
    pub container: Arc<Container>,
    ready: Shared<BoxFuture<'static, Result<SocketAddr, Failure>>>,
}

impl Run {
    pub fn address(&self) -> Option<SocketAddr> {
        self.ready.peek()?.as_ref().ok().copied()
    }
}

impl Fleet {
    async fn container(
        self: &Arc<Self>,
        actor: &ActorId,
        spec: &Spec,
    ) -> Result<(Arc<Daemon>, Arc<Container>), Failure> {
        let daemon =
            self.daemon().await.map_err(|error| Failure::unavailable(format!("{error:#}")))?;
        let name = spec.container_of(actor).unwrap_or_default();
        let missing = || Failure::new(Fault::NotFound, format!("there is no container `{name}`"));
        let container = daemon.container(&name).await?.ok_or_else(missing)?;
        Ok((daemon, container))
    }

    pub(super) async fn find_container(
        self: &Arc<Self>,
        actor: &ActorId,
        spec: &Arc<Spec>,
    ) -> Result<Option<Route>, Failure> {
        let (_, container) = self.container(actor, spec).await?;
        let run = self.run_of(actor, spec, &container, None);
        Ok(run.and_then(|run| run.address()).map(|address| Route::new(address, PROMISE)))
    }

    pub(super) async fn start_container(
        self: &Arc<Self>,
        actor: &ActorId,
        spec: &Arc<Spec>,
        host: Option<Arc<str>>,
    ) -> Result<Route, Failure> {
        if self.containers.resting.lock().contains(actor) {
            return Err(Failure::new(Fault::Locked, "it is being stopped"));
        }
        let (daemon, before) = self.container(actor, spec).await?;
        port_of(&before, spec)?;
        let _place = match &spec.group {
            Some(group) if before.state != State::Running => {
                Some(self.find_room(actor, group).await?)
            }
            _ => None,
        };
        // One that was not ready in time gets another chance.
        self.containers
            .runs
            .lock()
            .retain(|own, run| own != actor || run.ready.peek().is_none_or(Result::is_ok));
        daemon.start(&before).await?;
        let (_, container) = self.container(actor, spec).await?;
        let ready = match self.run_of(actor, spec, &container, host) {
            Some(run) => run.ready.await,
            None => Err(ended(&container)),
        };
        if ready.as_ref().is_err_and(|failure| failure.fault == Fault::Broken)
            && before.state == State::Stopped
        {
            // Or it would run for good, since only an actor that has been ready can be idle.
            let _ =
                timeout(FAILED_START_PATIENCE, self.rest_container(actor, spec, Sleep::Stop)).await;
        }
        ready.map(|address| Route::new(address, PROMISE))
    }

    /// Goes on even if the future is dropped.
    pub(super) async fn rest_container(
        self: &Arc<Self>,
        actor: &ActorId,
        spec: &Spec,
        how: Sleep,
    ) -> Result<(), SuspendError> {
        let (daemon, container) = match self.container(actor, spec).await {
            Err(failure) if failure.fault == Fault::NotFound => return Ok(()),
            found => found.map_err(|failure| SuspendError::Refused(failure.cause))?,
        };
        if !self.containers.resting.lock().insert(actor.clone()) {
            return Err(SuspendError::Unknown("it is still being stopped".into()));
        }
        let (this, actor) = (self.clone(), actor.clone());
        let patience = spec.stop_timeout.or(container.stop_timeout).unwrap_or(DEFAULT_STOP_TIMEOUT);
        let rest = tokio::spawn(async move {
            let result = match (container.state, how) {
                _ if container.is_restarting => daemon.stop(&container, patience).await,
                (State::Stopped, _) | (State::Paused, Sleep::Pause) => Ok(()),
                (_, Sleep::Pause) => daemon.pause(&container).await,
                (_, Sleep::Stop) => daemon.stop(&container, patience).await,
            };
            let is_untouched = result.as_ref().is_err_and(|failure| failure.fault == Fault::Denied);
            if how == Sleep::Stop && !is_untouched {
                this.containers.runs.lock().remove(&actor);
            }
            this.containers.resting.lock().remove(&actor);
            result.map_err(|failure| match is_untouched {
                true => SuspendError::Refused(failure.cause),
                false => SuspendError::Unknown(failure.cause),
            })
        });
        rest.await.unwrap_or_else(|error| Err(SuspendError::Unknown(error.to_string())))
    }

    pub(super) fn is_resting(&self, actor: &ActorId) -> bool {
        self.containers.resting.lock().contains(actor)
    }

    /// Whoever started it, it is given out only once it has been found ready. `None` unless it runs.
    pub(super) fn run_of(
        self: &Arc<Self>,
        actor: &ActorId,
        spec: &Arc<Spec>,
        container: &Arc<Container>,
        host: Option<Arc<str>>,
    ) -> Option<Run> {
        if container.state != State::Running || self.is_resting(actor) {
            return None;
        }
        let mut runs = self.containers.runs.lock();
        let is_good = |run: &&Run| {
            let was_paused = run.ready.peek().is_some_and(|ready| {
                ready.as_ref().is_err_and(|failure| failure.fault != Fault::Broken)
            });
            container.is_same_run(&run.container) && !was_paused
        };
        if let Some(run) = runs.get(actor).filter(is_good) {
            return Some(run.clone());
        }
        let watch =
            self.clone().watch_container(actor.clone(), spec.clone(), container.clone(), host);
        let run = Run { container: container.clone(), ready: watch.boxed().shared() };
        runs.insert(actor.clone(), run.clone());
        let (this, actor, ready) = (self.clone(), actor.clone(), run.ready.clone());
        tokio::spawn(async move {
            match (ready.await, this.coordinator()) {
                (Ok(_), Some(coordinator)) => coordinator.reconsider(&actor).await,
                (Err(Failure { cause, .. }), _) if this.is_up(&actor) => {
                    warn!(%actor, cause, "runs, and is not ready")
                }
                _ => {}
            }
        });
        Some(run)
    }

    async fn watch_container(
        self: Arc<Self>,
        actor: ActorId,
        spec: Arc<Spec>,
        container: Arc<Container>,
        host: Option<Arc<str>>,
    ) -> Result<SocketAddr, Failure> {
        self.nudge_needs(&actor, &spec);
        let (daemon, _) = self.container(&actor, &spec).await?;
        let ways = match port_of(&container, &spec)? {
            Some(port) => daemon
                .ways_to(&container, port)
                .map_err(|cause| Failure::new(Fault::Broken, cause))?,
            None => Vec::new(),
        };
        let (started, mut obstacle) = (Instant::now(), String::new());
        let ready = async {
            loop {
                let probed = self.probe_container(&actor, &spec, &ways, host.as_slice()).await;
                let has_own_check = probed.is_ok() && spec.ready.is_none();
                let health =
                    if has_own_check { daemon.check_health(&container).await } else { Ok(()) };
                match probed.and_then(|address| health.map(|()| address)) {
                    Ok(address) => return address,
                    Err(cause) => obstacle = cause,
                }
                sleep(probe_pause(started, has_own_check || spec.ready.is_some())).await;
            }
        };
        let gone = async {
            let mut changes = daemon.changes();
            loop {
                let now = daemon.last_known(&container.id).unwrap_or_default();
                if now.state != State::Running || !now.is_same_run(&container) {
                    return ended(&now);
                }
                let _ = changes.changed().await;
            }
        };
        let limit = spec.start_timeout.unwrap_or(DEFAULT_START_TIMEOUT);
        let ready = tokio::select! {
            biased;
            failure = gone => return Err(failure),
            ready = timeout(limit, ready) => ready,
        };
        ready.map_err(|_| {
            Failure::new(
                Fault::Broken,
                format!("not ready within `start_timeout` ({limit:?}): {obstacle}"),
            )
        })
    }

    async fn probe_container(
        &self,
        actor: &ActorId,
        spec: &Spec,
        ways: &[Way],
        hosts: &[Arc<str>],
    ) -> Result<SocketAddr, String> {
        let check = spec.ready.as_ref().unwrap_or(&ReadyCheck::Tcp);
        if ways.is_empty() {
            return Ok((Ipv4Addr::LOCALHOST, 0).into());
        }
        let probe = async |way: Way| {
            if matches!(way, Way::Published(_)) && *check != ReadyCheck::None {
                stays_open(way.address()).await?;
            }
            self.probe(actor, check, way.address(), hosts).await.map(|()| way.address())
        };
        select_ok(ways.iter().map(|way| Box::pin(probe(*way)))).await.map(|(address, _)| address)
    }
}

/// `None` for one that takes no requests, and is only needed by others.
fn port_of(container: &Container, spec: &Spec) -> Result<Option<u16>, Failure> {
    let exposed: Vec<_> = container.ports.keys().copied().collect();
    match (spec.port, &exposed[..]) {
        (Some(port), _) | (None, &[port]) => Ok(Some(port)),
        _ if spec.hosts.is_empty() && spec.tcp.is_none() => Ok(None),
        _ => Err(Failure::new(
            Fault::Broken,
            format!(
                "its container exposes the ports {exposed:?}; choose one with `port`, or the label rouse.port"
            ),
        )),
    }
}

fn ended(container: &Container) -> Failure {
    match container.state {
        _ if container.id.is_empty() => Failure::new(Fault::Starting, "its container was removed"),
        State::Stopped => {
            Failure::new(Fault::Broken, format!("its container {}", container.ending))
        }
        State::Paused | State::Running => {
            Failure::new(Fault::Starting, "its container was paused or restarted")
        }
    }
}
