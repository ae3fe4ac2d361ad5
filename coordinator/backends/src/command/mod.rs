//! This module is the backend for actors that are programs on this machine, which the file's
//! `command` key chooses. Each program runs under a keeper process, which outlives the coordinator
//! so that the next one can adopt it.
//!
//! This file implements `Backend`, and the others do the following:
//!
//! - `table` keeps track of all the running programs, and `program` controls one of them.
//! - `orders` turns an actor's settings into the orders for its keeper, and `waiting_keeper` starts
//!   one and gives them to it.
//! - `start` waits for a program to become ready, and `listener` checks who has its port.
//! - `retirement` ends the programs that a change to the file or a shutdown has no more use for.
//! - `recovery` deals with a keeper that has died or is frozen, and with a lost state folder.
//! - `logs` keeps track of the programs' output.

mod listener;
mod logs;
mod orders;
mod program;
mod recovery;
mod retirement;
mod start;
mod table;
mod waiting_keeper;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use rouse_catalog::{ActorSpec, Catalog, ListedName, SleepMode};
use rouse_core::{
    Backend, BackendEvent, Failure, Fault, LogPart, Page, Route, StartProgress, SuspendError, Trace,
};
use rouse_proto::ActorId;
use tokio::{task::spawn_blocking, time::Instant};
use tokio_util::sync::CancellationToken;

pub use self::table::{AtExit, Programs};
use self::{
    program::{Program, ProgramPhase},
    table::PROMISE,
};
use crate::{
    ActorProber,
    invocation::{invocation, missing_executable},
};

/// How long a route to a member of a group is promised for. The time is shorter than `PROMISE`,
/// since making room in the group may have to wait for the promise to end.
const GROUP_PROMISE: Duration = Duration::from_secs(2);
/// The backend that starts, pauses and stops programs on this machine.
#[derive(Clone)]
pub struct CommandBackend {
    /// The table of programs. It is `None` where commands cannot run, as with Valkey or with no
    /// state folder.
    programs: Option<Arc<Programs>>,
    catalog: Arc<Catalog>,
    prober: ActorProber,
    /// The token that is cancelled once Rouse has begun to stop its programs for good.
    winding_down: CancellationToken,
    /// The token that is cancelled when the coordinator exits and leaves its programs to the next.
    handing_over: CancellationToken,
}

impl CommandBackend {
    /// Creates the backend, and watches any adopted program that is still starting. It also spawns
    /// a task that ends each program that is removed from the file.
    pub fn start(
        programs: Option<Arc<Programs>>,
        catalog: Arc<Catalog>,
        prober: ActorProber,
    ) -> Self {
        let (winding_down, handing_over) = Default::default();
        let this = Self { programs, catalog, prober, winding_down, handing_over };
        for program in this.all() {
            if let Some(spec) = this.catalog.spec(&program.actor) {
                this.watch_start(&program, spec, None);
            }
        }
        tokio::spawn(this.clone().follow_the_file());
        this
    }

    /// Returns whether the actor has a program that has not ended, whatever the file says of it.
    pub fn has_program(&self, actor: &ActorId) -> bool {
        self.program(actor).is_some()
    }

    /// Returns whether the actor has a program that the file no longer lists.
    pub fn is_retiring(&self, actor: &ActorId) -> bool {
        self.has_program(actor) && self.spec(actor).is_none()
    }

    fn program(&self, actor: &ActorId) -> Option<Arc<Program>> {
        self.programs.as_ref()?.program(actor)
    }

    fn all(&self) -> Vec<Arc<Program>> {
        self.programs.as_ref().map(|programs| programs.programs()).unwrap_or_default()
    }

    /// Returns the actor's settings, if the file lists it as a program.
    fn spec(&self, actor: &ActorId) -> Option<Arc<ActorSpec>> {
        self.catalog.spec(actor).filter(|spec| spec.command().is_some() && spec.includes(actor))
    }

    fn send(&self, event: BackendEvent) {
        self.programs.iter().for_each(|programs| programs.events.send(event.clone()));
    }

    /// Returns why the actor is not a member of its family, if its user or its folder is missing.
    fn not_in_family(&self, actor: &ActorId) -> Option<String> {
        let directory = self.catalog.directory();
        let family =
            directory.find(actor).filter(|one| matches!(one.name, ListedName::Family { .. }));
        let spec = &family?.spec;
        let has_own_user = spec.user().is_some_and(|user| user.contains("{name}"));
        let missing_user = has_own_user.then(|| spec.account_of(actor).err()).flatten();
        missing_user
            .or_else(|| (!spec.dir_of(actor).is_dir()).then(|| "its `dir` does not exist".into()))
    }

    /// Fails for a name that its family does not have. A user may have to be looked up over the
    /// network, so that is done on a thread that may block.
    async fn check_is_member(&self, actor: &ActorId) -> Result<(), Failure> {
        let cause = match self.spec(actor).is_some_and(|spec| spec.user().is_some()) {
            true => {
                let (this, actor) = (self.clone(), actor.clone());
                spawn_blocking(move || this.not_in_family(&actor)).await.unwrap_or_default()
            }
            false => self.not_in_family(actor),
        };
        cause.map_or(Ok(()), |cause| Err(Failure::new(Fault::NotFound, cause)))
    }

    fn route(&self, actor: &ActorId, address: SocketAddr) -> Route {
        let has_group = self.catalog.spec(actor).is_some_and(|spec| spec.group.is_some());
        Route::new(address, if has_group { GROUP_PROMISE } else { PROMISE })
    }

    /// Returns why the program could not be started again after a stop. A program can run on after
    /// its executable, its folder, its user or its `env_file` has gone, but cannot start without them.
    fn restart_hazard(&self, actor: &ActorId) -> Option<String> {
        let spec = self.spec(actor).filter(|_| self.not_in_family(actor).is_none())?;
        let missing = match invocation(spec.command()?, actor, &spec, 0) {
            Err(cause) => cause,
            Ok(run) if run.dir.is_dir() => missing_executable(spec.command()?, actor, &spec)?,
            Ok(run) => format!("its `dir`, {}, is gone", run.dir.display()),
        };
        Some(format!("it could not be started again: {missing}"))
    }

    /// Returns the actor's program, and starts one if there is none that can serve.
    async fn program_to_wake(
        &self,
        actor: &ActorId,
        trace: &Trace,
    ) -> Result<Arc<Program>, Failure> {
        if let Some(last) = self.program(actor) {
            let is_outdated = last.paused_at().is_some() && self.is_outdated(&last);
            if !is_outdated && !matches!(last.phase(), ProgramPhase::Stopping(_)) {
                return self.check_may_wake(actor).map(|()| last);
            }
            last.end().await;
        }
        let gone = || Failure::new(Fault::NotFound, "it is no longer listed");
        let spec = self.spec(actor).ok_or_else(gone)?;
        let command = spec.command().ok_or_else(gone)?;
        let unusable =
            || Failure::new(Fault::Broken, "--state-dir could not be used when Rouse started");
        let programs = self.programs.as_ref().ok_or_else(unusable)?;
        programs.until_strays_are_gone(actor).await;
        self.wait_for_predecessor(actor, &spec, command).await?;
        self.check_may_wake(actor)?;
        let program = programs.launch(actor, &spec, command);
        let program = program.map_err(|error| Failure::new(Fault::Broken, format!("{error:#}")))?;
        *program.last_spec.lock() = Some(spec.clone());
        self.watch_start(&program, spec, trace.host.clone());
        // The file may have changed during the waits above.
        self.review(program.clone());
        Ok(program)
    }

    /// Fails once Rouse is shutting down, unless a program that is still stopping needs the actor.
    fn check_may_wake(&self, actor: &ActorId) -> Result<(), Failure> {
        let may_wake = !self.winding_down.is_cancelled() || self.needed().contains(actor);
        may_wake.then_some(()).ok_or_else(|| Failure::new(Fault::Broken, "Rouse is shutting down"))
    }

    async fn wake(&self, actor: &ActorId, trace: &Trace) -> Result<Route, Failure> {
        self.check_is_member(actor).await?;
        loop {
            let program = self.program_to_wake(actor, trace).await?;
            program.unpause();
            return match program.until(|phase| *phase != ProgramPhase::Starting).await {
                ProgramPhase::Running(address) => Ok(self.route(actor, address)),
                ProgramPhase::Ended(Some(cause)) | ProgramPhase::Stopping(Some(cause)) => {
                    Err(Failure::new(Fault::Broken, cause))
                }
                // The start was ended because the file has changed, so the new command is tried.
                _ if self.is_outdated(&program) => continue,
                _ => Err(Failure::new(Fault::Starting, "it was stopped")),
            };
        }
    }
}

#[async_trait]
impl Backend for CommandBackend {
    async fn lookup(&self, actor: &ActorId, _: &Trace) -> Result<Option<Route>, Failure> {
        let Some(program) = self.program(actor) else {
            return self.check_is_member(actor).await.map(|()| None);
        };
        let ProgramPhase::Running(address) = program.phase() else { return Ok(None) };
        Ok(self.still_serves(&program, address).await.then(|| self.route(actor, address)))
    }

    async fn resume(&self, actor: &ActorId, _: u64, trace: &Trace) -> Result<Route, Failure> {
        let woken = self.handing_over.run_until_cancelled(self.wake(actor, trace)).await;
        woken.unwrap_or_else(|| Err(Failure::unavailable("the coordinator is being restarted")))
    }

    async fn suspend(&self, actor: &ActorId, _: u64) -> Result<(), SuspendError> {
        let Some(program) = self.program(actor) else { return Ok(()) };
        if self.spec(actor).is_some_and(|spec| spec.sleep() == SleepMode::Pause) {
            let paused = program.clone();
            let _ = spawn_blocking(move || paused.pause()).await;
            // A program that is still starting cannot be paused, and is stopped.
            if program.paused_at().is_some() {
                return Ok(());
            }
        }
        let ended = self.handing_over.run_until_cancelled(program.end()).await;
        ended.ok_or_else(|| SuspendError::Unknown("the coordinator is being restarted".into()))
    }

    async fn list(&self, _: Option<&str>) -> Result<Option<Page>, Failure> {
        let running =
            self.all().into_iter().filter(|one| matches!(one.phase(), ProgramPhase::Running(_)));
        let actors = running.map(|program| program.actor.clone()).collect();
        Ok(Some(Page { actors, cursor: None }))
    }

    fn stop_hazard(&self, actor: &ActorId) -> Option<String> {
        // A start that has not finished has nothing to lose, and may be stuck for the same cause.
        let is_running = matches!(self.program(actor)?.phase(), ProgramPhase::Running(_));
        (is_running && self.spec(actor)?.sleep() == SleepMode::Stop)
            .then(|| self.restart_hazard(actor))?
    }

    fn is_up(&self, actor: &ActorId) -> bool {
        self.program(actor).is_some_and(|program| program.paused_at().is_none())
    }

    fn actors_up(&self) -> Vec<ActorId> {
        let up = self.all().into_iter().filter(|one| one.paused_at().is_none());
        up.map(|one| one.actor.clone()).collect()
    }

    fn actors_paused(&self) -> Vec<(ActorId, Instant)> {
        self.all().iter().filter_map(|one| Some((one.actor.clone(), one.paused_at()?))).collect()
    }

    async fn stop_paused(&self, actor: &ActorId) -> Result<(), String> {
        let Some(program) = self.program(actor).filter(|one| one.paused_at().is_some()) else {
            return Ok(());
        };
        self.restart_hazard(actor).map_or(Ok(()), Err)?;
        if program.stop_if(|phase| matches!(phase, ProgramPhase::Paused(_)), None) {
            program.end().await;
        }
        Ok(())
    }

    fn events(&self) -> BoxStream<'static, BackendEvent> {
        self.programs.as_ref().map(|programs| programs.events.clone()).unwrap_or_default().stream()
    }

    async fn output(&self, actor: &ActorId) -> Option<Vec<String>> {
        let present = self.program(actor).map(|program| program.output.clone());
        let output = present.or_else(|| self.programs.as_ref()?.logs.last_lines(actor))?;
        Some(output.lock().iter().cloned().collect())
    }

    async fn logs(
        &self,
        actor: &ActorId,
        lines: usize,
        cursor: Option<&str>,
    ) -> Result<LogPart, Failure> {
        let programs =
            self.programs.as_ref().ok_or(Failure::unavailable("there is no state folder"))?;
        let part = programs.logs.read(actor, lines, cursor);
        part.map_err(|error| Failure::unavailable(format!("cannot read its log: {error}")))
    }

    async fn start_progress(&self, actor: &ActorId) -> Option<StartProgress> {
        let program = self.program(actor).filter(|one| one.phase() == ProgramPhase::Starting)?;
        Some(start::progress(program).await)
    }

    async fn wind_down(&self) {
        self.winding_down.cancel();
        self.end_dependents(true).await;
    }

    async fn shut_down(&self) {
        let Some(programs) = &self.programs else { return };
        if programs.at_exit == AtExit::LeavePrograms && !self.winding_down.is_cancelled() {
            return self.handing_over.cancel();
        }
        self.winding_down.cancel();
        self.end_dependents(false).await;
        programs.shut_down().await;
    }
}
