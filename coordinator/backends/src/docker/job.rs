//! This module runs the containers that are jobs, for `DockerBackend`. A job has `ready: exit`. It
//! is ready once it has exited with status 0, and it then counts as awake until it is put to sleep.

use std::{collections::HashMap, sync::Arc};

use rouse_catalog::ActorSpec;
use rouse_core::{Failure, Fault, StartProgress};
use rouse_proto::{ActorId, timing::millis};
use tokio::time::timeout;

use super::{Container, ContainerState, Daemon, DockerBackend, start::ended};

impl DockerBackend {
    /// Returns whether the actor is a job whose last run has succeeded, and has not slept since.
    pub(super) fn is_done(&self, actor: &ActorId, container: &Container) -> bool {
        let is_this_run = |done: &Arc<Container>| {
            (&done.id, &done.started) == (&container.id, &container.started)
        };
        self.finished_jobs.lock().get(actor).is_some_and(is_this_run)
    }

    /// Takes note of the jobs that have succeeded since `before`, whoever started them. A job that
    /// is seen for the first time counts only if something that needs it runs, as after a restart of
    /// the coordinator.
    pub(super) fn note_finished_jobs(
        &self,
        before: &HashMap<ActorId, Arc<Container>>,
        all: &HashMap<ActorId, Arc<Container>>,
    ) {
        let is_job = |actor: &ActorId| self.catalog.spec(actor).is_some_and(|spec| spec.is_job());
        let is_needed = |job: &ActorId| {
            let needs_it = |actor| {
                self.catalog
                    .spec(actor)
                    .is_some_and(|spec| spec.needs_of(actor).any(|need| need == *job))
            };
            all.iter().any(|(actor, one)| one.state == ContainerState::Running && needs_it(actor))
        };
        for (actor, now) in all.iter().filter(|(actor, now)| now.has_succeeded && is_job(actor)) {
            let is_new_success =
                before.get(actor).map(|old| !old.has_succeeded || old.started != now.started);
            // A job that has been stopped may exit with 0 without having done its work.
            let was_stopped = || self.daemon.get().is_some_and(|daemon| daemon.was_signalled(now));
            if is_new_success.unwrap_or_else(|| is_needed(actor)) && !was_stopped() {
                self.finished_jobs.lock().insert(actor.clone(), now.clone());
            }
        }
        self.finished_jobs.lock().retain(|actor, _| all.contains_key(actor));
    }

    /// Returns for how long the actor has been running, if it is a job that has not exited yet.
    pub(super) fn job_progress(&self, actor: &ActorId) -> Option<StartProgress> {
        let is_job = self.catalog.spec(actor)?.is_job();
        let container =
            self.last_known(actor).filter(|one| is_job && one.state == ContainerState::Running)?;
        let waited =
            humantime::parse_rfc3339(&container.started).ok().and_then(|time| time.elapsed().ok());
        let obstacle = "it is a job, and has not exited yet".into();
        Some(StartProgress { waited_ms: millis(waited.unwrap_or_default()), obstacle, fix: None })
    }

    /// Starts the job unless it runs or is done, and waits for it to succeed.
    pub(super) async fn run_job(
        &self,
        actor: &ActorId,
        spec: &ActorSpec,
        daemon: &Daemon,
        before: &Container,
    ) -> Result<(), Failure> {
        if self.is_done(actor, before) {
            return Ok(());
        }
        daemon.start(before).await?;
        let exit = async {
            let mut changes = daemon.changes();
            loop {
                let now = daemon.last_known(&before.id).unwrap_or_default();
                let has_run =
                    before.state != ContainerState::Stopped || now.started != before.started;
                if now.state == ContainerState::Stopped && has_run {
                    return now;
                }
                let _ = changes.changed().await;
            }
        };
        let limit = spec.start_timeout();
        let too_slow = |_| {
            Failure::new(
                Fault::Broken,
                format!("it has not exited within `start_timeout` ({limit:?})"),
            )
        };
        let now = timeout(limit, exit).await.map_err(too_slow)?;
        if !now.has_succeeded || daemon.was_signalled(&now) {
            return Err(ended(&now));
        }
        self.finished_jobs.lock().insert(actor.clone(), now);
        Ok(())
    }
}
