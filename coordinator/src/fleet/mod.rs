//! The listed actors: it gives the core their policies, and sends each call to the backend that
//! runs the actor. What spans actors is here too.

mod checks;
mod containers;
mod discovery;
mod hazards;
mod local;
mod needs;
mod reload;
mod remote;
mod room;

use std::{
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::{Mutex, RwLock};
use rouse_core::{
    Coordinator, Trace,
    backend::{Backend, Failure, Fault, Page, Route, SuspendError},
    config::{Listed, Policy},
    ready::ReadyCheck,
    sleep::Idle,
};
use rouse_proto::ActorId;
use tokio::sync::mpsc::UnboundedReceiver;

use self::{containers::Containers, needs::Starting, room::Room};
pub use self::{
    discovery::Sources,
    reload::{Demands, Reloading},
    remote::Remotes,
};
use crate::{
    backend::command::Commands,
    probe::NetworkProber,
    settings::{Directory, Name, Platform, Spec},
};

/// A command's or a container's own timeouts bound its calls.
const NO_LIMIT: Duration = Duration::from_secs(3 * 86_400);

pub struct Fleet {
    sources: Mutex<Sources>,
    directory: RwLock<Arc<Directory>>,
    /// From the flags.
    base: Policy,
    remotes: Remotes,
    /// `None` where commands cannot run.
    commands: Option<Arc<Commands>>,
    containers: Containers,
    starting: Starting,
    prober: NetworkProber,
    room: Room,
    coordinator: OnceLock<Weak<Coordinator>>,
}

impl Fleet {
    pub fn new(
        sources: Sources,
        base: Policy,
        remotes: Remotes,
        commands: Option<Arc<Commands>>,
        prober: NetworkProber,
    ) -> Arc<Self> {
        Arc::new(Self {
            directory: RwLock::new(Arc::new(sources.file.clone())),
            sources: Mutex::new(sources),
            base,
            remotes,
            commands,
            containers: Containers::default(),
            starting: Starting::default(),
            prober,
            room: Room::default(),
            coordinator: OnceLock::new(),
        })
    }

    /// Takes up the programs that it has adopted, and tells the coordinator of those that exit.
    pub fn start(
        self: &Arc<Self>,
        coordinator: &Arc<Coordinator>,
        mut exited: UnboundedReceiver<(ActorId, String)>,
    ) {
        let _ = self.coordinator.set(Arc::downgrade(coordinator));
        self.finish_adopted_starts();
        self.retire_removed();
        let coordinator = coordinator.clone();
        tokio::spawn(async move {
            while let Some((actor, how)) = exited.recv().await {
                coordinator.note_exit(&actor, how).await;
            }
        });
    }

    pub fn directory(&self) -> Arc<Directory> {
        self.directory.read().clone()
    }

    pub async fn output(&self, actor: &ActorId) -> Option<Vec<String>> {
        match self.spec(actor).and_then(|spec| spec.container_of(actor)) {
            Some(container) => self.containers.daemon.get()?.output(&container).await,
            None => self.commands.as_ref()?.output(actor),
        }
    }

    /// Why a listed actor cannot be woken as it is.
    pub fn problem(&self, actor: &ActorId) -> Option<String> {
        let spec = self.spec(actor)?;
        let missing = |name: String| {
            let is_missing = self.containers.daemon.get()?.last_known(&name).is_none();
            is_missing.then(|| format!("there is no container `{name}`"))
        };
        self.fatal_mistake(actor, &spec).or_else(|| missing(spec.container_of(actor)?))
    }

    /// Returns the mistake in an actor's labels, unless the actor has been started. One that has
    /// is served in spite of it.
    fn fatal_mistake(&self, actor: &ActorId, spec: &Spec) -> Option<String> {
        spec.problem.clone().filter(|_| !self.is_started(actor, spec))
    }

    /// Returns whether a listed actor's process, container or pods are there, ready or not.
    fn is_started(&self, actor: &ActorId, spec: &Spec) -> bool {
        match spec.platform.is_local() {
            true => self.is_up(actor),
            false => {
                self.remotes.of(Some(spec)).is_ok_and(|backend| backend.is_half_started(actor))
            }
        }
    }

    pub async fn shut_down(&self) {
        if let Some(commands) = &self.commands {
            self.end_dependents().await;
            commands.shut_down().await;
        }
    }

    fn spec(&self, actor: &ActorId) -> Option<Arc<Spec>> {
        self.directory.read().spec(actor).cloned()
    }

    fn coordinator(&self) -> Option<Arc<Coordinator>> {
        self.coordinator.get()?.upgrade()
    }

    /// `None` if it is not listed, and an error if its family has no such name.
    fn member(&self, actor: &ActorId) -> Result<Option<Arc<Spec>>, Failure> {
        let directory = self.directory();
        let Some(listing) = directory.find(actor) else { return Ok(None) };
        let (spec, is_family) = (&listing.spec, matches!(listing.name, Name::Family { .. }));
        if spec.names.as_ref().is_some_and(|names| !names.contains(actor)) {
            return Err(Failure::new(Fault::NotFound, "it is not among its family's `names`"));
        }
        if let Some(problem) = self.fatal_mistake(actor, spec) {
            return Err(Failure::new(Fault::Broken, problem));
        }
        if is_family && spec.is_command() && !spec.dir_of(actor).is_dir() {
            return Err(Failure::new(Fault::NotFound, "its `dir` does not exist"));
        }
        Ok(Some(spec.clone()))
    }
}

impl Listed for Fleet {
    fn policy(&self, actor: &ActorId) -> Option<Arc<Policy>> {
        let (base, spec) = (self.base.clone(), self.spec(actor));
        let idle = |spec: &Spec| spec.own_idle.or(base.idle).unwrap_or(spec.default_idle);
        let policy = match spec.as_deref() {
            Some(spec) if !spec.platform.is_local() => Policy {
                idle: Some(idle(spec)),
                ready_check: spec.ready.clone().unwrap_or(base.ready_check),
                resume_timeout: spec.start_timeout.unwrap_or(base.resume_timeout),
                ..base
            },
            None if self.program(actor).is_none() => return None,
            // It is given out only once it has passed its own check.
            spec => Policy {
                idle: Some(spec.map_or(Idle::Never, idle)),
                ready_check: match spec {
                    Some(Spec { ready: Some(ReadyCheck::None), .. }) => ReadyCheck::None,
                    // It may have no port.
                    Some(spec) if spec.hosts.is_empty() && spec.tcp.is_none() => ReadyCheck::None,
                    _ => ReadyCheck::Tcp,
                },
                resume_timeout: NO_LIMIT,
                suspend_timeout: NO_LIMIT,
                may_stop_unseen: false,
                ..base
            },
        };
        Some(Arc::new(policy))
    }
}

/// Its methods need the fleet's `Arc`.
pub struct FleetBackend(pub Arc<Fleet>);

#[async_trait]
impl Backend for FleetBackend {
    async fn lookup(&self, actor: &ActorId, trace: &Trace) -> Result<Option<Route>, Failure> {
        let (fleet, program) = (&self.0, self.0.program(actor));
        let spec = if program.is_some() { fleet.spec(actor) } else { fleet.member(actor)? };
        let found = match (program, spec.as_ref().map(|spec| (spec, &spec.platform))) {
            (Some(program), _) => fleet.route_to(&program),
            (None, Some((_, Platform::Command(_)))) => None,
            (None, Some((spec, Platform::Container(_)))) => {
                fleet.find_container(actor, spec).await?
            }
            (None, _) => {
                let found = fleet.remotes.of(spec.as_deref())?.lookup(actor, trace).await?;
                found.map(|route| under_own_keys(route, spec.as_deref()))
            }
        };
        if let (Some(_), Some(spec)) = (&found, &spec) {
            fleet.nudge_needs(actor, spec);
        }
        Ok(found)
    }

    async fn resume(&self, actor: &ActorId, token: u64, trace: &Trace) -> Result<Route, Failure> {
        let spec = self.0.member(actor)?;
        if let Some(spec) = spec.as_ref().filter(|spec| spec.platform.is_local()) {
            // The mistake may be in `needs`, and the actor runs already.
            let _claim = match spec.problem {
                Some(_) => None,
                None => Some(self.0.wake_needs(actor, spec).await?),
            };
            return match &spec.platform {
                Platform::Command(command) => {
                    self.0.start_program(actor, spec, command, trace).await
                }
                _ => self.0.start_container(actor, spec, trace.host.clone()).await,
            };
        }
        let route = self.0.remotes.of(spec.as_deref())?.resume(actor, token, trace).await?;
        Ok(under_own_keys(route, spec.as_deref()))
    }

    async fn suspend(&self, actor: &ActorId, token: u64) -> Result<(), SuspendError> {
        if let Some(hazard) = self.stop_hazard(actor) {
            return Err(SuspendError::Refused(hazard));
        }
        let spec = self.0.spec(actor);
        if let Some(program) = self.0.program(actor) {
            self.0.rest_program(&program, spec.as_deref()).await;
            return Ok(());
        }
        if let Some(spec) = spec.as_ref().filter(|spec| spec.container_of(actor).is_some()) {
            return self.0.rest_container(actor, spec, spec.sleep).await;
        }
        match self.0.remotes.of(spec.as_deref()) {
            Ok(backend) => backend.suspend(actor, token).await,
            // Nothing runs it.
            Err(_) => Ok(()),
        }
    }

    async fn list(&self, cursor: Option<&str>) -> Result<Option<Page>, Failure> {
        let mut page = self.0.remotes.list(&self.0.directory(), cursor).await;
        if cursor.is_none() {
            let running =
                self.0.programs().into_iter().filter(|one| self.0.route_to(one).is_some());
            page.actors.extend(running.map(|program| program.actor.clone()));
            let runs = self.0.containers.runs.lock().clone().into_iter();
            let ready = runs.filter(|(actor, run)| run.address().is_some() && self.0.is_up(actor));
            page.actors.extend(ready.map(|(actor, _)| actor));
        }
        Ok(Some(page))
    }

    fn stop_hazard(&self, actor: &ActorId) -> Option<String> {
        self.0.stop_hazard(actor)
    }

    fn report_hazard(&self, actor: &ActorId, hazard: &str) {
        // Discovery has reported a mistake already.
        let spec = self.0.spec(actor).filter(|spec| spec.problem.is_none());
        if let Some(Ok(backend)) = spec.map(|spec| self.0.remotes.of(Some(&spec))) {
            backend.report_hazard(actor, hazard);
        }
    }

    fn is_half_started(&self, actor: &ActorId) -> bool {
        self.0
            .spec(actor)
            .is_some_and(|spec| !spec.platform.is_local() && self.0.is_started(actor, &spec))
    }

    fn is_awaited(&self, actor: &ActorId) -> bool {
        let starting = self.0.starting.all();
        self.0.first_to_need(actor, starting).is_some()
    }

    async fn busy(&self, actor: &ActorId) -> Option<String> {
        if let Some(other) = self.0.needed_by(actor) {
            return Some(format!("`{other}` needs it"));
        }
        let spec = self.0.spec(actor).filter(|spec| spec.busy.is_some())?;
        if self.0.program(actor).is_some_and(|program| self.0.is_removed(&program)) {
            return None;
        }
        checks::busy(self, actor, &spec).await
    }
}

fn under_own_keys(route: Route, spec: Option<&Spec>) -> Route {
    let Some(Spec { own_idle, ready, .. }) = spec else { return route };
    let ready_check = route.ready_check.filter(|_| ready.is_none());
    Route { idle: own_idle.or(route.idle), ready_check, ..route }
}
