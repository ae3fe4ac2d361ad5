//! Keeping the directory, and the coordinator, in step with what a platform has.

use std::{collections::HashMap, sync::Arc};

use futures_util::{StreamExt, stream};
use rouse_proto::ActorId;
use tracing::{info, warn};

use super::Fleet;
use crate::{
    backend::{
        docker::{Container, Daemon, State, discover},
        kubernetes::Discovery,
    },
    settings::{AllowedHosts, Directory, Found},
};

const RECONSIDERED_AT_ONCE: usize = 16;

/// What the directory is made from.
#[derive(Default)]
pub struct Sources {
    pub file: Directory,
    pub found: Vec<Found>,
    pub allowed_hosts: Vec<AllowedHosts>,
    /// With `docker://`: the Compose projects to look in, or none for everywhere.
    pub projects: Option<Vec<String>>,
}

impl Fleet {
    pub(super) fn change_sources(self: &Arc<Self>, change: impl FnOnce(&mut Sources)) {
        let mut sources = self.sources.lock();
        change(&mut sources);
        let (new, left_out) =
            sources.file.with_discovered(&sources.found, &sources.allowed_hosts, &self.directory());
        let new = Arc::new(new);
        let old = std::mem::replace(&mut *self.directory.write(), new.clone());
        for Found { actor, .. } in left_out {
            warn!(%actor, "left out a second actor of this name");
        }
        let has_changed = |actor: &ActorId| old.spec(actor) != new.spec(actor);
        sources
            .found
            .iter()
            .filter(|one| has_changed(&one.actor))
            .for_each(|one| announce(one, &new));
        let Some(coordinator) = self.coordinator() else { return };
        let mut changed = coordinator.actors_of_note();
        changed.retain(has_changed);
        let reconsider = move |actor| {
            let coordinator = coordinator.clone();
            async move { coordinator.reconsider(&actor).await }
        };
        tokio::spawn(stream::iter(changed).for_each_concurrent(RECONSIDERED_AT_ONCE, reconsider));
    }

    pub fn set_found(self: &Arc<Self>, found: Vec<Found>) {
        if self.sources.lock().found != found {
            self.change_sources(|sources| sources.found = found);
        }
    }

    /// The directory has the cluster's actors by the time that this returns.
    pub fn follow_kubernetes(self: &Arc<Self>, mut discovery: Discovery) {
        let this = self.clone();
        let take_up = move |discovery: &mut Discovery| {
            this.set_found(discovery.look());
            discovery.conclude(&this.directory());
        };
        take_up(&mut discovery);
        tokio::spawn(async move {
            loop {
                discovery.until_changed().await;
                take_up(&mut discovery);
            }
        });
    }

    /// If any actor is, or may be, a container.
    pub async fn follow_docker(self: &Arc<Self>) -> anyhow::Result<()> {
        if self.directory().has_containers() || self.sources.lock().projects.is_some() {
            self.note_containers(&*self.daemon().await?, &mut HashMap::new());
        }
        Ok(())
    }

    pub(super) async fn daemon(self: &Arc<Self>) -> anyhow::Result<Arc<Daemon>> {
        let connect = async || {
            let daemon = Daemon::connect().await?;
            let (this, followed, mut changes) = (self.clone(), daemon.clone(), daemon.changes());
            tokio::spawn(async move {
                let mut seen = HashMap::new();
                loop {
                    this.note_containers(&followed, &mut seen);
                    let _ = changes.changed().await;
                }
            });
            anyhow::Ok(daemon)
        };
        self.containers.daemon.get_or_try_init(connect).await.cloned()
    }

    /// Every container that is an actor.
    pub(super) fn listed_containers(&self) -> HashMap<ActorId, Arc<Container>> {
        let (directory, all) =
            (self.directory(), self.containers.daemon.get().map(|daemon| daemon.containers()));
        let with_actor = |one: Arc<Container>| {
            Some((directory.actor_in(&one.name).or_else(|| directory.actor_in(&one.id))?, one))
        };
        all.into_iter().flatten().filter_map(with_actor).collect()
    }

    fn note_containers(
        self: &Arc<Self>,
        daemon: &Daemon,
        seen: &mut HashMap<ActorId, Arc<Container>>,
    ) {
        let (mut unlisted, projects) = (daemon.containers(), self.sources.lock().projects.clone());
        if let Some(projects) = projects {
            let sources = self.sources.lock();
            unlisted.retain(|one| {
                [&one.name, &one.id].iter().all(|key| sources.file.actor_in(key).is_none())
            });
            drop(sources);
            self.set_found(discover(&unlisted, &projects));
        }
        let before = std::mem::replace(seen, self.listed_containers());
        let mut runs = self.containers.runs.lock();
        let over: HashMap<_, _> = runs
            .extract_if(|actor, run| {
                daemon
                    .last_known(&run.container.id)
                    .is_none_or(|now| !now.is_same_run(&run.container))
                    || self.spec(actor).is_none()
            })
            .collect();
        drop(runs);
        for (actor, now) in seen.iter() {
            let Some(spec) = self.spec(actor) else { continue };
            self.run_of(actor, &spec, now, None);
            let Some(coordinator) = self.coordinator().filter(|_| !self.is_resting(actor)) else {
                continue;
            };
            let was_ready = over.get(actor).is_some_and(|run| run.address().is_some());
            let is_news = before.get(actor).is_none_or(|old| {
                old.id != now.id || (old.state, now.state) == (State::Running, State::Paused)
            });
            let (actor, cause) = (actor.clone(), format!("its container {}", now.ending));
            if was_ready && now.state == State::Stopped {
                warn!(%actor, cause, "stopped by itself");
                tokio::spawn(async move { coordinator.note_exit(&actor, cause).await });
            } else if is_news {
                tokio::spawn(async move { coordinator.reconsider(&actor).await });
            }
        }
    }
}

fn announce(found: &Found, directory: &Directory) {
    let Found { actor, prefix, labels, .. } = found;
    let Some(spec) = directory.spec(actor) else { return };
    match (&spec.problem, spec.hosts.first()) {
        (Some(cause), _) => {
            warn!(%actor, cause, "has a mistake, so it is neither woken nor put to sleep")
        }
        (None, Some(host)) => info!(%actor, cause = %host, "found"),
        (None, None) => info!(%actor, "found"),
    }
    for key in labels.keys().filter(|key| !found.reads(key)) {
        warn!(%actor, cause = format!("{prefix}{key:.100}"), "ignoring a label that Rouse does not read");
    }
}
