//! Following the file while it changes.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc};

use tokio::signal::unix::Signal;
use tracing::{error, info, warn};

use super::Fleet;
use crate::{
    backend::command::{Phase, Program, end},
    settings::{Listing, Platform, Problem, Settings, Source, Watcher},
    state,
};

const TRIGGER: &str = "removed from the file";

/// What the coordinator's flags ask of the actors.
#[derive(Clone, Copy)]
pub struct Demands {
    pub has_backend: bool,
    pub has_valkey: bool,
}

impl Demands {
    pub fn check(self, settings: &Settings) -> anyhow::Result<()> {
        let problem = settings.directory.listings().find_map(|Listing { key, spec, .. }| match spec.platform {
            Platform::Usual if !self.has_backend => Some(Problem::new(
                &["actors", key],
                "give it a `command`, a `container` or a `backend`, or give the coordinator a `backend`",
            )),
            Platform::Command(_) if self.has_valkey => Some(Problem::new(
                &["actors", key, "command"],
                "commands run on one replica only; remove Valkey from the coordinator's settings",
            )),
            Platform::Container(_) if self.has_valkey => Some(Problem::new(
                &["actors", key, "container"],
                "containers are run by one replica only; remove Valkey from the coordinator's settings",
            )),
            _ => None,
        });
        problem.map_or(Ok(()), |problem| Err(settings.source.explain(problem)))
    }
}

type Check = dyn Fn(&Settings) -> anyhow::Result<()> + Send + Sync;

pub struct Reloading {
    /// As it was at the start.
    pub first: Settings,
    /// What a file must pass, beside being readable.
    pub check: Arc<Check>,
    /// Where to keep a copy for the next coordinator, in case the file is bad by then.
    pub last_good: Option<PathBuf>,
    pub hangups: Signal,
}

impl Reloading {
    pub async fn run(mut self, fleet: Arc<Fleet>) {
        let path = self.first.source.path.clone();
        let mut watcher = Watcher::new(&path);
        watcher.watch_too(&self.first.pages);
        self.keep_copy(&self.first.source);
        loop {
            tokio::select! {
                () = watcher.until_changed() => {}
                _ = self.hangups.recv() => {}
            }
            watcher.until_settled().await;
            let (path, check) = (path.clone(), self.check.clone());
            let load = move || Settings::load(&path).and_then(|new| check(&new).map(|()| new));
            match tokio::task::spawn_blocking(load).await.unwrap_or_else(|error| Err(error.into()))
            {
                Ok(new) => {
                    watcher.watch_too(&new.pages);
                    self.apply(&fleet, new);
                }
                Err(cause) => error!(cause = format!("{cause:#}"), "the file was not applied"),
            }
        }
    }

    fn apply(&self, fleet: &Arc<Fleet>, new: Settings) {
        if fleet.sources.lock().file.version() == new.directory.version() {
            return;
        }
        self.keep_copy(&new.source);
        if (&new.gateway, &new.coordinator) != (&self.first.gateway, &self.first.coordinator) {
            warn!("changes to `gateway` and `coordinator` need a restart");
        }
        if new.directory.tcp_listeners() != self.first.directory.tcp_listeners() {
            warn!("a change to `tcp` needs a restart");
        }
        let actors = new.directory.listings().count();
        fleet.change_sources(|sources| sources.file = new.directory);
        info!(actors, "applied the file");
        fleet.retire_removed();
        let fleet = fleet.clone();
        tokio::spawn(async move {
            if let Err(cause) = fleet.follow_docker().await {
                error!(cause = format!("{cause:#}"), "containers cannot be run");
            }
        });
    }

    fn keep_copy(&self, source: &Source) {
        if let Some(Err(error)) =
            self.last_good.as_ref().map(|path| state::replace(path, &source.text))
        {
            warn!(cause = %error, "cannot write in --state-dir");
        }
    }
}

impl Fleet {
    pub(super) fn retire_removed(self: &Arc<Self>) {
        for program in self.programs().into_iter().filter(|program| self.is_removed(program)) {
            tokio::spawn(self.clone().retire(program));
        }
    }

    pub(super) fn is_removed(&self, program: &Program) -> bool {
        let is_named = |names: &BTreeSet<_>| names.contains(&program.actor);
        !self
            .spec(&program.actor)
            .is_some_and(|spec| spec.is_command() && spec.names.as_ref().is_none_or(is_named))
    }

    /// Its open requests get the time that `rouse sleep` gives them.
    async fn retire(self: Arc<Self>, program: Arc<Program>) {
        if let (Phase::Running(_), Some(coordinator)) = (program.phase(), self.coordinator()) {
            let _ = coordinator.sleep(program.actor.clone(), false, TRIGGER.into()).await;
        }
        if self.is_removed(&program) {
            end(&program).await;
        }
    }
}
