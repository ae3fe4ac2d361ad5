//! This module ends the programs that have to go for another reason than being idle: they have been
//! removed from the file, their start is out of date, another actor needs their port, or Rouse is
//! shutting down. A running program is drained by the core first, so that its requests can end.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use rouse_catalog::{ActorSpec, Words};
use rouse_core::{BackendEvent, Failure, Fault};
use rouse_proto::ActorId;
use rouse_system::{
    keeper::{Orders, STOP_FILE, STOP_TIMEOUT_FILE},
    state,
};
use tokio::time::timeout;
use tracing::warn;

use super::{CommandBackend, Program, ProgramPhase, orders::launch_digest};

/// A program that has been removed from the file is ended after this long, even with requests open.
const RETIRE_TIMEOUT: Duration = Duration::from_secs(15);
/// At a shutdown, the open requests of a program that needs others get this long.
const WIND_DOWN_TIMEOUT: Duration = Duration::from_secs(5);

impl CommandBackend {
    /// Returns whether the file would now start the program in another way than it was started.
    pub(super) fn is_outdated(&self, program: &Program) -> bool {
        let digest =
            |spec: Arc<ActorSpec>| Some(launch_digest(&program.actor, &spec, spec.command()?));
        self.spec(&program.actor).and_then(digest).is_some_and(|now| now != program.launch_digest)
    }

    /// Reviews every program after each change to the file. It never returns.
    pub(super) async fn follow_the_file(self) {
        let mut changes = self.catalog.changes();
        loop {
            self.all().into_iter().for_each(|program| self.review(program));
            let _ = changes.changed().await;
        }
    }

    /// Gives a program's keeper the settings for its stop as they are now. A program whose command
    /// has changed gets only the timeout, since the rest is meant for the new command.
    fn update_stop(&self, program: &Program) -> anyhow::Result<()> {
        let Some(programs) = &self.programs else { return Ok(()) };
        let Orders { stop, stop_timeout, .. } = programs.orders_for(program);
        state::replace(
            &program.folder.join(STOP_TIMEOUT_FILE),
            serde_json::to_vec(&stop_timeout)?,
        )?;
        let has_stop_key =
            self.spec(&program.actor).is_some_and(|spec| spec.key(|keys| &keys.stop).is_some());
        // The `stop` command is missing if its `env_file` cannot be read just now.
        if !self.is_outdated(program) && has_stop_key == stop.command.is_some() {
            state::replace(&program.folder.join(STOP_FILE), serde_json::to_vec(&stop)?)?;
        }
        Ok(())
    }

    /// Brings a program into line with the file. It is ended if the file no longer lists it, or if
    /// its command has changed during its start.
    pub(super) fn review(&self, program: Arc<Program>) {
        if let Some(spec) = self.spec(&program.actor)
            && program.last_spec.lock().replace(spec.clone()) != Some(spec)
            && let Err(cause) = self.update_stop(&program)
        {
            warn!(actor = %program.actor, %cause, "cannot write in --state-dir");
        }
        let is_starting = |phase: &ProgramPhase| *phase == ProgramPhase::Starting;
        if self.is_retiring(&program.actor) {
            let this = self.clone();
            tokio::spawn(async move {
                this.drain(&program, "removed from the file", RETIRE_TIMEOUT).await;
                if this.is_retiring(&program.actor) {
                    program.end().await;
                }
            });
        } else if is_starting(&program.phase()) && self.is_outdated(&program) {
            program.stop_if(is_starting, None);
        }
    }

    /// Asks the core to put a running program to sleep, and returns whether it has stopped running
    /// within `limit`.
    async fn drain(&self, program: &Program, why: &'static str, limit: Duration) -> bool {
        let has_stopped = |phase: &ProgramPhase| !matches!(phase, ProgramPhase::Running(_));
        if !has_stopped(&program.phase()) {
            self.send(BackendEvent::Gone(program.actor.clone(), why));
        }
        timeout(limit, program.until(has_stopped)).await.is_ok()
    }

    /// Waits for the end of any other actor's program that this one takes the place of, because it
    /// has this actor's port, or is the same program under its last name. It is taken for the same
    /// if it has been removed from the file, and had the same command or one of the same hosts.
    pub(super) async fn wait_for_predecessor(
        &self,
        actor: &ActorId,
        spec: &ActorSpec,
        command: &Words,
    ) -> Result<(), Failure> {
        let hosts = |actor: &ActorId, spec: &ActorSpec| -> Vec<_> {
            spec.hosts
                .iter()
                .map(|claim| claim.host_of(actor).unwrap_or(claim.to_string()))
                .collect()
        };
        let is_same = |other: &Program| {
            let old_hosts = other.last_spec.lock().as_ref().map(|old| hosts(&other.actor, old));
            let own_hosts = hosts(actor, spec);
            old_hosts.iter().flatten().any(|host| own_hosts.contains(host))
                || other.launch_digest == launch_digest(&other.actor, spec, command)
        };
        let is_in_the_way = |other: &Arc<Program>| {
            let is_renamed = || self.is_retiring(&other.actor) && is_same(other);
            other.actor != *actor && (Some(other.port.number) == spec.port() || is_renamed())
        };
        for other in self.all().into_iter().filter(is_in_the_way) {
            if !self.drain(&other, "another actor takes its place", RETIRE_TIMEOUT).await {
                let cause = format!("`{}` still has its port, and is in use", other.actor);
                return Err(Failure::new(Fault::Locked, cause));
            }
            other.end().await;
        }
        Ok(())
    }

    /// Returns the actors that some program needs.
    pub(super) fn needed(&self) -> Vec<ActorId> {
        self.all().iter().flat_map(|program| self.needs_of(program)).collect()
    }

    fn needs_of(&self, program: &Program) -> Vec<ActorId> {
        self.catalog
            .spec(&program.actor)
            .iter()
            .flat_map(|spec| spec.needs_of(&program.actor))
            .collect()
    }

    /// Ends the programs that need others, each before what it needs, so that it can still use that
    /// while it stops. With `drains`, their open requests get some time first.
    pub(super) async fn end_dependents(&self, drains: bool) {
        loop {
            let (needed, mut due) = (self.needed(), self.all());
            due.retain(|one| !self.needs_of(one).is_empty() && !needed.contains(&one.actor));
            if due.is_empty() {
                return;
            }
            let end = async |program: Arc<Program>| {
                if drains {
                    self.drain(&program, "Rouse is shutting down", WIND_DOWN_TIMEOUT).await;
                }
                program.end().await;
            };
            join_all(due.into_iter().map(end)).await;
        }
    }
}
