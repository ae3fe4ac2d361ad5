//! `needs`. A need is woken as a request would wake it, under its own lease, and counts as busy
//! while anything that needs it is up.

use std::{sync::Arc, time::Duration};

use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use rouse_core::{
    Outcome, Trace, Wake,
    backend::{Failure, Fault},
};
use rouse_proto::{ActorId, Reason, v1::Mode};
use tokio::time::Instant;

use super::{Fleet, local::DEFAULT_START_TIMEOUT};
use crate::{
    backend::{command::end, docker::State},
    settings::Spec,
};

/// So that a need's own timeout is what ends the wait.
const MARGIN: Duration = Duration::from_secs(5);

/// Actors that are waiting for their needs, or starting.
#[derive(Default)]
pub struct Starting(Mutex<Vec<ActorId>>);

/// Keeps an actor's needs awake until it is up itself.
pub struct Claim<'a>(&'a Starting, ActorId);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut all = self.0.0.lock();
        if let Some(at) = all.iter().position(|actor| *actor == self.1) {
            all.swap_remove(at);
        }
    }
}

impl Starting {
    pub fn all(&self) -> Vec<ActorId> {
        self.0.lock().clone()
    }
}

impl Fleet {
    pub(super) async fn wake_needs(
        &self,
        actor: &ActorId,
        spec: &Spec,
    ) -> Result<Claim<'_>, Failure> {
        self.starting.0.lock().push(actor.clone());
        let claim = Claim(&self.starting, actor.clone());
        try_join_all(spec.needs_of(actor).map(|need| self.wake_need(need, actor))).await?;
        Ok(claim)
    }

    /// For an actor that is up without them: it was started from outside, or one has crashed.
    pub(super) fn nudge_needs(self: &Arc<Self>, actor: &ActorId, spec: &Spec) {
        for need in
            spec.needs_of(actor).filter(|need| !self.is_up(need) && self.spec(need).is_some())
        {
            let Some(coordinator) = self.coordinator() else { return };
            let wake = wake_for(need, actor, Mode::Nudge, MARGIN);
            tokio::spawn(async move { coordinator.wake(wake).await });
        }
    }

    async fn wake_need(&self, need: ActorId, actor: &ActorId) -> Result<(), Failure> {
        let gone = || Failure::unavailable("Rouse is shutting down");
        let coordinator = self.coordinator().ok_or_else(gone)?;
        let limit =
            self.spec(&need).and_then(|spec| spec.start_timeout).unwrap_or(DEFAULT_START_TIMEOUT);
        let reason =
            match coordinator.wake(wake_for(need.clone(), actor, Mode::Wait, limit + MARGIN)).await
            {
                Outcome::Route { .. } => return Ok(()),
                Outcome::Refused { reason, .. } => reason,
                Outcome::Draining => return Err(gone()),
            };
        let fault = match reason {
            Reason::NoCapacity => Fault::Full,
            _ if reason.is_transient() => Fault::Unavailable,
            _ => Fault::Broken,
        };
        Err(Failure::new(
            fault,
            format!("it needs `{need}`, which gave {reason}; see `rouse why {need}`"),
        ))
    }

    pub(super) fn needed_by(&self, need: &ActorId) -> Option<ActorId> {
        // In this order, since an actor leaves the first list only once it is on the second.
        self.first_to_need(need, [self.starting.all(), self.actors_up()].concat())
    }

    pub(super) fn first_to_need(&self, need: &ActorId, actors: Vec<ActorId>) -> Option<ActorId> {
        let directory = self.directory();
        actors.into_iter().find(|actor| {
            directory.spec(actor).is_some_and(|spec| spec.needs_of(actor).any(|one| one == *need))
        })
    }

    /// Commands and containers that run, ready or not.
    pub(super) fn actors_up(&self) -> Vec<ActorId> {
        let programs = self.programs().into_iter().filter(|one| one.paused_at().is_none());
        let containers =
            self.listed_containers().into_iter().filter(|(_, one)| one.state == State::Running);
        programs.map(|one| one.actor.clone()).chain(containers.map(|(actor, _)| actor)).collect()
    }

    pub(super) fn is_up(&self, actor: &ActorId) -> bool {
        let container =
            || self.containers.daemon.get()?.last_known(&self.spec(actor)?.container_of(actor)?);
        self.program(actor).is_some_and(|one| one.paused_at().is_none())
            || container().is_some_and(|one| one.state == State::Running)
    }

    /// So that each can still use what it needs while it stops.
    pub(super) async fn end_dependents(&self) {
        let directory = self.directory();
        loop {
            let programs = self.programs();
            let needs =
                |actor| directory.spec(actor).into_iter().flat_map(|spec| spec.needs_of(actor));
            let needed: Vec<_> = programs.iter().flat_map(|one| needs(&one.actor)).collect();
            let unneeded: Vec<_> =
                programs.iter().filter(|one| !needed.contains(&one.actor)).collect();
            if unneeded.len() == programs.len() || unneeded.is_empty() {
                return;
            }
            join_all(unneeded.into_iter().map(|program| end(program))).await;
        }
    }
}

fn wake_for(need: ActorId, actor: &ActorId, mode: Mode, time: Duration) -> Wake {
    let mut trace = Trace::default();
    trace.origin = Some(format!("{actor}, which needs it").into());
    Wake {
        actor: need,
        port: None,
        mode,
        deadline: Instant::now() + time,
        failed_address: None,
        unreplayable: false,
        forget_failures: false,
        reports_use: true,
        comes_back: false,
        trace,
    }
}
