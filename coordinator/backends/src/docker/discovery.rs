//! This module is the discovery for `docker://`. It reads the container cache, and gives the
//! catalog an actor for each container that has the label `rouse.enabled=true`.

use std::{collections::HashSet, sync::Arc, time::Duration};

use async_trait::async_trait;
use rouse_catalog::{Directory, Discovered, Discovery, Platform, Remarks};
use rouse_proto::ActorId;
use tokio::{sync::watch, time::sleep};
use tracing::warn;

use super::{
    Container, ContainerState, Daemon, DockerBackend, cache::ContainerCache, container::PROJECT,
    near_misses::near_miss,
};

/// The start of the key of each of Rouse's labels.
pub const PREFIX: &str = "rouse.";
const SERVICE: &str = "com.docker.compose.service";
/// The label that numbers the containers of a service that has been scaled.
const NUMBER: &str = "com.docker.compose.container-number";
/// The label that marks a container made by `docker compose run`. Such a container has its
/// service's labels too, and must not become the actor.
const ONE_OFF: &str = "com.docker.compose.oneoff";
const LONGEST_DNS_LABEL: usize = 63;
/// While a removed container is still listed, the actors are read again this often.
const REMOVAL_REVIEW: Duration = Duration::from_millis(250);
const PAUSED_REMARK: &str =
    "it is paused, so run `docker compose unpause` before `docker compose up`";

/// The discovery of labelled containers that the file does not list itself.
pub struct ContainerDiscovery {
    backend: DockerBackend,
    /// The Compose projects to look in. With none, every container is looked at.
    projects: Vec<String>,
    /// The daemon and the changes of its cache, which are missing until Docker has been reached.
    daemon: Option<(Arc<Daemon>, watch::Receiver<ContainerCache>)>,
    settings: watch::Receiver<Arc<Directory>>,
    /// The remarks from the last call to `actors`.
    remarks: Remarks,
    /// The actors that were last listed only because their containers may yet be replaced.
    removed: Vec<ActorId>,
    /// Whether `actors` has read the daemon's containers before.
    has_looked: bool,
}

impl ContainerDiscovery {
    /// Creates a discovery for the containers of these Compose projects, or for all containers if
    /// `projects` is empty.
    pub fn new(backend: DockerBackend, projects: Vec<String>) -> Self {
        let daemon = backend.daemon.get().map(|daemon| (daemon.clone(), daemon.changes()));
        let settings = backend.catalog.changes();
        Self {
            backend,
            projects,
            daemon,
            settings,
            remarks: Remarks::new(),
            removed: Vec::new(),
            has_looked: false,
        }
    }

    /// Keeps the containers that are in the chosen projects, and that the file does not list.
    fn in_scope(&self, mut containers: Vec<Arc<Container>>) -> Vec<Arc<Container>> {
        let file = self.backend.catalog.file();
        containers.retain(|one| {
            let is_in_project = |name: &String| one.label(PROJECT) == Some(name);
            file.actor_in(one.lasting_name()).or(file.actor_in(&one.id)).is_none()
                && !one.is_true(ONE_OFF)
                && (self.projects.is_empty() || self.projects.iter().any(is_in_project))
        });
        containers
    }

    /// Replaces the remarks, and logs those that are new and need action.
    fn set_remarks(&mut self, remarks: Remarks) {
        for (actor, cause) in &remarks {
            if self.remarks.get(actor) != Some(cause) && cause != PAUSED_REMARK {
                warn!(%actor, cause, "look at its container");
            }
        }
        self.remarks = remarks;
    }
}

#[async_trait]
impl Discovery for ContainerDiscovery {
    /// Returns the enabled containers as actors, the oldest first. One that has just been removed
    /// comes last, so that its requests are held while any replacement takes its name and its hosts.
    fn actors(&mut self) -> Vec<Discovered> {
        let Some((daemon, _)) = &self.daemon else { return Vec::new() };
        let mut live = self.in_scope(daemon.containers());
        let gone = self.in_scope(daemon.just_removed());
        live.sort_by(|one, other| (&one.created, &one.id).cmp(&(&other.created, &other.id)));

        let (mut enabled, mut names, mut remarks) = (Vec::new(), HashSet::new(), Remarks::new());
        // Of a container and its replacement, only the older is looked at.
        for one in live.iter().filter(|one| names.insert(one.lasting_name())) {
            let surplus = surplus_replica(one, &live);
            let actor = if surplus.is_some() { one.id_from_name() } else { one.actor_id() };
            let Some(actor) = actor else { continue };
            let is_actor = one.is_enabled() && surplus.is_none();
            let is_paused =
                is_actor && one.state == ContainerState::Paused && one.label(SERVICE).is_some();
            let remark = surplus.or_else(|| near_miss(&one.labels, one.is_enabled()));
            remarks.extend(
                remark
                    .or(is_paused.then(|| PAUSED_REMARK.into()))
                    .map(|text| (actor.clone(), text)),
            );
            enabled.extend(is_actor.then_some((&**one, actor)));
        }
        let is_first_look = !std::mem::replace(&mut self.has_looked, true);
        if is_first_look && enabled.is_empty() && !self.backend.catalog.file().has_containers() {
            let projects = self.projects.join(" or ");
            let place = if projects.is_empty() {
                projects
            } else {
                format!(" in the Compose project {projects}")
            };
            warn!("no container{place} has the label rouse.enabled=true yet");
        }
        let mut removed = Vec::new();
        for one in
            gone.iter().filter(|one| one.is_enabled() && surplus_replica(one, &live).is_none())
        {
            if let Some(actor) =
                one.actor_id().filter(|actor| enabled.iter().all(|(_, other)| other != actor))
            {
                removed.push(actor.clone());
                enabled.push((&**one, actor));
            }
        }
        for actor in std::mem::replace(&mut self.removed, removed) {
            if enabled.iter().all(|(_, other)| *other != actor) {
                let cause = "if a prune did that, keep sleepers from it with `--filter label!=rouse.enabled=true`";
                warn!(%actor, cause, "its container has been removed");
            }
        }
        self.set_remarks(remarks);
        enabled.iter().map(|(one, actor)| describe(one, actor, &enabled)).collect()
    }

    fn remarks(&mut self) -> Remarks {
        self.remarks.clone()
    }

    /// Returns once the containers or the directory have changed. The directory counts because the
    /// file may have come to list a container that has labels.
    async fn changed(&mut self) {
        let Some((_, containers)) = &mut self.daemon else {
            let daemon = self.backend.until_connected().await;
            return self.daemon = Some((daemon.clone(), daemon.changes()));
        };
        tokio::select! {
            _ = containers.changed() => {}
            _ = self.settings.changed() => {}
            () = sleep(REMOVAL_REVIEW), if !self.removed.is_empty() => {}
        }
    }
}

/// Returns a remark if Compose has scaled the container's service, and another of its containers has
/// the name or the hosts that their labels share.
fn surplus_replica(container: &Container, all: &[Arc<Container>]) -> Option<String> {
    let number = |one: &Container| one.label(NUMBER)?.parse::<u32>().ok();
    let has_hosts = container.label("rouse.hosts").is_some_and(|hosts| !hosts.trim().is_empty());
    let is_shared =
        container.is_enabled() && (has_hosts || container.label("rouse.name").is_some());
    let (own, service) =
        (number(container).filter(|own| is_shared && *own > 1)?, container.label(SERVICE)?);
    let is_earlier = |one: &&Arc<Container>| {
        (one.label(PROJECT), one.label(SERVICE)) == (container.label(PROJECT), Some(service))
            && number(one).is_some_and(|number| number < own)
    };
    let first = all.iter().filter(is_earlier).min_by_key(|one| number(one))?.lasting_name();
    Some(format!(
        "Compose has scaled `{service:.64}`, but an actor is one container, so `{first}` gets every request and Rouse leaves this one alone; scale it back to 1"
    ))
}

/// Describes one container for the catalog, with each name in `rouse.needs` replaced by the id of
/// an actor in the same Compose project. A group's name is made to hold for that project alone.
fn describe(container: &Container, actor: &ActorId, all: &[(&Container, ActorId)]) -> Discovered {
    let own =
        container.labels.iter().filter_map(|(key, value)| Some((key.strip_prefix(PREFIX)?, value)));
    let labels = own
        .filter(|(key, _)| !["enabled", "name"].contains(key))
        .map(|(key, value)| (key.into(), value.clone()));
    let mut found = Discovered {
        actor: actor.clone(),
        platform: Platform::Container(container.id.clone()),
        prefix: PREFIX,
        labels: labels.collect(),
        is_private: false,
        problem: container.own_name().and_then(Result::err),
    };
    let is_in_project =
        |(one, _): &(&Container, ActorId)| one.label(PROJECT) == container.label(PROJECT);
    let first_with_id = |actor: &ActorId| all.iter().find(|(_, other)| other == actor);
    // A service that has been scaled has an actor for each container, and all are needed.
    let neighbours = |name: &str| {
        let is_named = |(one, actor): &&(&Container, ActorId)| {
            one.label(SERVICE) == Some(name) || actor.as_str() == name
        };
        // An older container in another project may have taken the need's name.
        let has_its_name =
            |(_, actor): &&(&Container, ActorId)| first_with_id(actor).is_some_and(is_in_project);
        let needs =
            all.iter().filter(|one| is_in_project(one)).filter(is_named).filter(has_its_name);
        let needs: Vec<_> = needs.map(|(_, actor)| actor.as_str()).collect();
        let fix =
            || format!("rouse.needs: its Compose project has no `{name}` with rouse.enabled=true");
        (!needs.is_empty()).then(|| needs.join(",")).ok_or_else(fix)
    };
    if let Some(needs) = found.labels.get_mut("needs") {
        let (actors, problems): (Vec<_>, Vec<_>) =
            Discovered::list(needs).map(neighbours).partition(Result::is_ok);
        found.problem = found.problem.or(problems.into_iter().find_map(Result::err));
        *needs = actors.into_iter().flatten().collect::<Vec<_>>().join(",");
    }
    if let Some(group) = found.labels.get_mut("group") {
        *group = format!("{}:{}", container.label(PROJECT).unwrap_or("docker"), group.trim());
    }
    found
}

impl Container {
    fn is_true(&self, label: &str) -> bool {
        self.label(label).is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
    }

    fn is_enabled(&self) -> bool {
        self.is_true("rouse.enabled")
    }

    fn own_name(&self) -> Option<Result<ActorId, String>> {
        Some(self.label("rouse.name")?.trim().parse().map_err(|fix| format!("rouse.name: {fix}")))
    }

    /// Returns the id in `rouse.name`, or else the one that the container's name gives.
    fn actor_id(&self) -> Option<ActorId> {
        self.own_name().and_then(Result::ok).or_else(|| self.id_from_name())
    }

    /// Makes an id by turning the container's name into a DNS label.
    fn id_from_name(&self) -> Option<ActorId> {
        let name = self.lasting_name().replace(['_', '.'], "-");
        name.chars().take(LONGEST_DNS_LABEL).collect::<String>().trim_matches('-').parse().ok()
    }
}
