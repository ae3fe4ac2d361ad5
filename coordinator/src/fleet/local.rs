//! Starting and resting the actors that are programs.

use std::{cmp::Reverse, net::SocketAddr, sync::Arc, time::Duration};

use rouse_core::{
    Trace,
    backend::{Failure, Fault, Route},
    ready::{Prober, ReadyCheck},
};
use rouse_proto::ActorId;
use tokio::time::{Instant, sleep, timeout};

use super::Fleet;
use crate::{
    backend::command::{PROMISE, Phase, Program, end, recipe},
    settings::{Sleep, Spec, Words},
};

pub const DEFAULT_START_TIMEOUT: Duration = Duration::from_secs(300);
/// Making room waits for cached routes to end.
const CROWDED_PROMISE: Duration = Duration::from_secs(2);
/// In one family or group, unless `max_awake` is more. Any client can invent a name.
const MOST_PAUSED: usize = 100;

impl Fleet {
    pub(super) fn program(&self, actor: &ActorId) -> Option<Arc<Program>> {
        self.commands.as_ref()?.program(actor)
    }

    pub(super) fn programs(&self) -> Vec<Arc<Program>> {
        self.commands.as_ref().map(|commands| commands.programs()).unwrap_or_default()
    }

    pub(super) fn route_to(&self, program: &Program) -> Option<Route> {
        let Phase::Running(address) = program.phase() else { return None };
        let has_limit = self.spec(&program.actor).is_some_and(|spec| spec.group.is_some());
        Some(Route::new(address, if has_limit { CROWDED_PROMISE } else { PROMISE }))
    }

    pub(super) async fn start_program(
        self: &Arc<Self>,
        actor: &ActorId,
        spec: &Arc<Spec>,
        command: &Words,
        trace: &Trace,
    ) -> Result<Route, Failure> {
        let broken = |cause: &str| Failure::new(Fault::Broken, cause);
        if let Some(last) = self.program(actor) {
            let is_outdated =
                last.paused_at().is_some() && last.recipe != recipe(actor, spec, command);
            if is_outdated || matches!(last.phase(), Phase::Stopping(_)) {
                end(&last).await;
            }
        }
        let is_up = self.is_up(actor);
        let _place = match &spec.group {
            Some(group) if !is_up => Some(self.find_room(actor, group).await?),
            _ => None,
        };
        let program = match (self.program(actor), &self.commands) {
            (Some(program), _) => program,
            (None, Some(commands)) => {
                let program = commands.launch(actor, spec, command);
                let program = program.map_err(|error| broken(&format!("{error:#}")))?;
                self.watch_start(&program, spec, trace.host.clone());
                // The file may have changed while it waited for the last run to end.
                if self.is_removed(&program) {
                    program.stop(Some("it has been removed from the file".into()));
                }
                program
            }
            (None, None) => return Err(broken("--state-dir could not be used when Rouse started")),
        };
        program.unpause();
        match program.until(|phase| *phase != Phase::Starting).await {
            Phase::Ended(cause) | Phase::Stopping(Some(cause)) => Err(broken(&cause)),
            _ => self.route_to(&program).ok_or(Failure::new(Fault::Starting, "it was stopped")),
        }
    }

    pub(super) fn finish_adopted_starts(self: &Arc<Self>) {
        for program in self.programs() {
            if let Some(spec) = self.spec(&program.actor) {
                self.watch_start(&program, &spec, None);
            }
        }
    }

    fn watch_start(self: &Arc<Self>, program: &Arc<Program>, spec: &Spec, host: Option<Arc<str>>) {
        let (this, program) = (self.clone(), program.clone());
        let check = spec.ready.clone().unwrap_or(ReadyCheck::Tcp);
        let limit = spec.start_timeout.unwrap_or(DEFAULT_START_TIMEOUT);
        tokio::spawn(async move {
            let mut obstacle = String::new();
            let ready = timeout(limit, this.until_ready(&program, &check, host, &mut obstacle));
            let ready = tokio::select! {
                biased;
                _ = program.until(|phase| *phase != Phase::Starting) => return,
                ready = ready => ready,
            };
            match ready {
                Ok(address) => program.note_ready(address),
                Err(_) => program.stop(Some(format!(
                    "not ready within `start_timeout` ({limit:?}): {obstacle}"
                ))),
            }
        });
    }

    async fn until_ready(
        &self,
        program: &Program,
        check: &ReadyCheck,
        host: Option<Arc<str>>,
        obstacle: &mut String,
    ) -> SocketAddr {
        let (started, actor, [first, other]) =
            (Instant::now(), &program.actor, program.port.addresses());
        let probe = async |check, address| self.probe(actor, check, address, host.as_slice()).await;
        if *check == ReadyCheck::None {
            return first;
        }
        loop {
            let listening = match probe(&ReadyCheck::Tcp, first).await {
                Ok(()) => Some(first),
                Err(_) => probe(&ReadyCheck::Tcp, other).await.ok().map(|()| other),
            };
            *obstacle = match listening {
                Some(address) if *check == ReadyCheck::Tcp => return address,
                Some(address) => match probe(check, address).await {
                    Ok(()) => return address,
                    Err(cause) => cause,
                },
                None => {
                    format!("nothing listens at {first}; pass it {{port}} or $PORT, or set `port`")
                }
            };
            sleep(probe_pause(started, listening.is_some())).await;
        }
    }

    pub(super) async fn rest_program(&self, program: &Program, spec: Option<&Spec>) {
        let pauses = spec.filter(|spec| spec.is_command() && spec.sleep == Sleep::Pause);
        if pauses.is_some() {
            program.pause();
        }
        if pauses.is_none() || program.paused_at().is_none() {
            return end(program).await;
        }
        if let Some(group) = pauses.and_then(|spec| spec.group.as_ref()) {
            let mut paused = self.programs();
            paused.retain(|one| one.paused_at().is_some() && self.is_in(&one.actor, group));
            paused.sort_by_cached_key(|program| Reverse(program.paused_at()));
            paused
                .iter()
                .skip(MOST_PAUSED.max(group.max_awake))
                .for_each(|oldest| oldest.stop(None));
        }
    }
}

/// A hundredth of the time so far, so that it adds little to any start. Unlike a refused
/// connection, a probe that `is_felt` costs the actor something.
pub fn probe_pause(started: Instant, is_felt: bool) -> Duration {
    let least = Duration::from_millis(if is_felt { 10 } else { 1 });
    (started.elapsed() / 100).clamp(least, Duration::from_millis(100))
}
