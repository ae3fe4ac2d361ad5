//! The containers that have asked to be actors.

use std::sync::Arc;

use rouse_proto::ActorId;

use super::Container;
use crate::settings::{Found, Platform};

const PREFIX: &str = "rouse.";
const PROJECT: &str = "com.docker.compose.project";
const SERVICE: &str = "com.docker.compose.service";
/// `docker compose run` gives its container the service's labels.
const ONE_OFF: &str = "com.docker.compose.oneoff";
const LONGEST_LABEL: usize = 63;

/// Oldest first. With any `projects`, only in those.
pub fn discover(containers: &[Arc<Container>], projects: &[String]) -> Vec<Found> {
    let is_true = |one: &Container, label| {
        one.label(label).is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
    };
    let mut enabled: Vec<_> = containers
        .iter()
        .filter(|one| is_true(one, "rouse.enabled") && !is_true(one, ONE_OFF))
        .filter(|one| {
            projects.is_empty() || projects.iter().any(|name| one.label(PROJECT) == Some(name))
        })
        .filter_map(|one| {
            Some((&**one, one.own_name().and_then(Result::ok).or_else(|| as_label(&one.name))?))
        })
        .collect();
    enabled.sort_by_key(|(one, _)| (&one.created, &one.id));
    enabled.iter().map(|(one, actor)| describe(one, actor, &enabled)).collect()
}

fn describe(container: &Container, actor: &ActorId, all: &[(&Container, ActorId)]) -> Found {
    let own =
        container.labels.iter().filter_map(|(key, value)| Some((key.strip_prefix(PREFIX)?, value)));
    let labels = own
        .filter(|(key, _)| !["enabled", "name"].contains(key))
        .map(|(key, value)| (key.into(), value.clone()));
    let mut found = Found {
        actor: actor.clone(),
        platform: Platform::Container(container.id.clone()),
        prefix: PREFIX,
        labels: labels.collect(),
        problem: container.own_name().and_then(Result::err),
    };
    let neighbour = |name: &str| {
        let mut project =
            all.iter().filter(|(one, _)| one.label(PROJECT) == container.label(PROJECT));
        let need =
            project.find(|(one, actor)| one.label(SERVICE) == Some(name) || actor.as_str() == name);
        // An older container in another project may have taken its name.
        let need = need.filter(|(_, actor)| {
            all.iter()
                .find(|(_, other)| other == actor)
                .is_some_and(|(first, _)| first.label(PROJECT) == container.label(PROJECT))
        });
        need.map(|(_, actor)| actor.as_str()).ok_or_else(|| {
            format!("rouse.needs: its Compose project has no `{name}` with rouse.enabled=true")
        })
    };
    if let Some(needs) = found.labels.get_mut("needs") {
        let (actors, problems): (Vec<_>, Vec<_>) =
            Found::list(needs).map(neighbour).partition(Result::is_ok);
        found.problem = found.problem.or(problems.into_iter().find_map(Result::err));
        *needs = actors.into_iter().flatten().collect::<Vec<_>>().join(",");
    }
    found
}

impl Container {
    fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    fn own_name(&self) -> Option<Result<ActorId, String>> {
        Some(self.label("rouse.name")?.trim().parse().map_err(|fix| format!("rouse.name: {fix}")))
    }
}

fn as_label(name: &str) -> Option<ActorId> {
    let label: String = name.replace(['_', '.'], "-").chars().take(LONGEST_LABEL).collect();
    label.trim_matches('-').parse().ok()
}
