//! This module applies `rouse.yaml` again each time that it is saved, and tells the core of actors
//! whose settings have changed. A file with a mistake is logged and not applied.
//!
//! `rouse serve` spawns [`Reloader::run`], which writes to the [`Catalog`], and
//! [`review_changed_actors`], which follows the catalog's changes.

use std::{path::PathBuf, sync::Arc};

use futures_util::{StreamExt, stream};
use rouse_catalog::{Catalog, Listing, Platform, Problem, Settings, Source};
use rouse_core::{BackendEvent, Coordinator};
use rouse_system::{Watcher, state};
use tokio::signal::unix::Signal;
use tracing::{error, info, warn};

const REVIEWED_AT_ONCE: usize = 16;

/// The facts about a coordinator's flags that decide which actors a file may list.
#[derive(Clone, Copy)]
pub struct ActorConstraints {
    /// Whether the coordinator has a backend for actors that name no platform of their own.
    pub has_backend: bool,
    /// Whether the coordinator uses Valkey, which rules out commands and containers.
    pub has_valkey: bool,
}

impl ActorConstraints {
    /// Fails for the first actor in the file that this coordinator cannot run, naming its line.
    pub fn check(self, settings: &Settings) -> anyhow::Result<()> {
        let problem = settings.directory.listings().find_map(|Listing { key, spec, .. }| match spec.platform {
            Platform::Default if !self.has_backend => Some(Problem::new(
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

type SettingsCheck = dyn Fn(&Settings) -> anyhow::Result<()> + Send + Sync;

/// The task that watches `rouse.yaml`, and gives each good version of it to the catalog.
pub struct Reloader {
    /// The settings that the coordinator started with. A new file is compared with them to warn of
    /// changes that need a restart.
    pub first: Settings,
    /// The check that a file must pass, once it has been parsed, before it is applied.
    pub check: Arc<SettingsCheck>,
    /// Where to keep a copy of the applied file. The next coordinator starts from the copy, in case
    /// the file has a mistake by then.
    pub last_good: Option<PathBuf>,
    /// The process's SIGHUP signals, each of which forces a reload.
    pub hangups: Signal,
}

impl Reloader {
    /// Reloads the file once at the start, and then on each SIGHUP or change to the file or its
    /// waiting pages. It never returns.
    pub async fn run(mut self, catalog: Arc<Catalog>) {
        let path = self.first.source.path.clone();
        let mut watcher = Watcher::new(&path);
        watcher.watch_too(&self.first.pages);
        self.keep_copy(&self.first.source);
        let mut applied_text = self.first.source.text.clone();
        loop {
            tokio::select! {
                () = async { watcher.until_changed().await; watcher.until_settled().await } => {}
                // Whoever sends the signal has finished writing, and expects the file to apply now.
                _ = self.hangups.recv() => {}
            }
            let (path, check) = (path.clone(), self.check.clone());
            let load = move || Settings::load(&path).and_then(|new| check(&new).map(|()| new));
            match tokio::task::spawn_blocking(load).await.unwrap_or_else(|error| Err(error.into()))
            {
                Ok(new) => {
                    watcher.watch_too(&new.pages);
                    // The directory can differ under the same text, since it holds the waiting pages.
                    if new.source.text != applied_text || !catalog.file().is_same_as(&new.directory)
                    {
                        applied_text.clone_from(&new.source.text);
                        self.apply(&catalog, new);
                    }
                }
                Err(cause) => error!(cause = format!("{cause:#}"), "the file was not applied"),
            }
        }
    }

    fn apply(&self, catalog: &Catalog, new: Settings) {
        self.keep_copy(&new.source);
        if (&new.gateway, &new.coordinator) != (&self.first.gateway, &self.first.coordinator) {
            warn!("changes to `gateway` and `coordinator` need a restart");
        }
        if new.directory.tcp_listeners() != self.first.directory.tcp_listeners() {
            warn!("a change to `tcp` needs a restart");
        }
        let actors = new.directory.listings().count();
        catalog.set_file(new.directory);
        info!(actors, "applied the file");
    }

    fn keep_copy(&self, source: &Source) {
        if let Some(Err(error)) =
            self.last_good.as_ref().map(|path| state::replace(path, &source.text))
        {
            warn!(cause = %error, "cannot write in --state-dir");
        }
    }
}

/// Has the core look again at each awake or failed actor whose settings change, so that a new
/// `idle` or a corrected `command` takes effect at once.
pub async fn review_changed_actors(catalog: Arc<Catalog>, coordinator: Arc<Coordinator>) {
    let mut changes = catalog.changes();
    let mut old = changes.borrow_and_update().clone();
    while changes.changed().await.is_ok() {
        let new = changes.borrow_and_update().clone();
        let mut changed = coordinator.actors_of_note();
        changed.retain(|actor| old.spec(actor) != new.spec(actor));
        let review = |actor| coordinator.on_event(BackendEvent::Changed(actor));
        stream::iter(changed).for_each_concurrent(REVIEWED_AT_ONCE, review).await;
        old = new;
    }
}
