//! The reply of `/overview`, which is the status page's list of actors. The search and the paging
//! happen here, on the actors' names alone. Records and histories are read only for the rows that are
//! shown, so the page stays quick with any number of actors.

use std::{collections::BTreeSet, sync::Arc};

use axum::{Json, extract::State};
use futures_util::future::join_all;
use http::{StatusCode, Uri};
use rouse_proto::ActorId;
use serde::Serialize;
use tokio::task::spawn_blocking;

use super::{
    ServerState,
    actors::{self, ActorSummary, SummaryState},
    admin::{JsonResult, bad_request, parameter},
    hints::explain_slow_starts,
};

const PAGE_SIZE: usize = 50;
/// The most actors that are looked up in the store to find those that have failed.
const MOST_SUSPECTS: usize = 500;

/// The actors that `?show=` asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shown {
    All,
    NotAsleep,
    Failed,
}

/// One page of the actors that match a search, in order of name.
#[derive(Serialize)]
pub struct Overview {
    actors: Vec<ActorSummary>,
    /// The number of actors that match, on all pages.
    matches: usize,
    /// The number of matches before this page. It is lower than was asked for if there are too few.
    offset: usize,
    page_size: usize,
    /// The number of actors that are awake, whatever the search.
    awake: usize,
    /// Whether sleep is on. Without it there are no records, so awake actors are not known.
    manages_sleep: bool,
}

/// Answers with the page at `?offset=` of the actors whose ids hold `?search=`.
pub async fn show(State(server): State<Arc<ServerState>>, uri: Uri) -> JsonResult<Overview> {
    let given = |name| parameter(&uri, name).filter(|value| !value.is_empty());
    let shown = match given("show").as_deref() {
        None | Some("all") => Shown::All,
        Some("not_asleep") => Shown::NotAsleep,
        Some("failed") => Shown::Failed,
        Some(_) => return Err(bad_request("show: give all, not_asleep or failed")),
    };
    let offset = given("offset").map_or(Ok(0), |offset| offset.parse::<usize>());
    let offset = offset.map_err(|_| bad_request("offset: give a whole number"))?;
    let search = given("search").unwrap_or_default().trim().to_lowercase();

    let waking: BTreeSet<_> =
        server.coordinator.flights().into_iter().map(|one| one.actor).collect();
    let (shared, mut also) = (server.clone(), Vec::from_iter(waking.iter().cloned()));
    if shown == Shown::All {
        also.extend(server.coordinator.actors_with_history().await);
    }
    // Sorting many names takes long enough to delay the calls on this thread.
    let names = spawn_blocking(move || matching_names(&shared, also, shown, &search)).await;
    let mut names = names.map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, error.to_string()))?;
    let describe = |names: Vec<ActorId>| {
        join_all(names.into_iter().map(|actor| {
            let has_flight = waking.contains(&actor);
            actors::in_full(&server, actor, has_flight)
        }))
    };
    if shown == Shown::Failed {
        names.truncate(MOST_SUSPECTS);
        let failed =
            describe(names).await.into_iter().filter(|one| one.state == SummaryState::Failed);
        names = failed.map(|one| one.actor).collect();
    }

    let matches = names.len();
    let offset = offset.min(matches.saturating_sub(1) / PAGE_SIZE * PAGE_SIZE);
    let mut actors = describe(names.into_iter().skip(offset).take(PAGE_SIZE).collect()).await;
    explain_slow_starts(&server, &mut actors).await;
    let mut remarks = server.catalog.remarks();
    for actor in &mut actors {
        actor.add_remark(remarks.remove(&actor.actor));
        // A history has the paths of requests, which only an operator may read.
        actor.history = None;
    }
    Ok(Json(Overview {
        actors,
        matches,
        offset,
        page_size: PAGE_SIZE,
        awake: server.coordinator.actors_awake(),
        manages_sleep: server.coordinator.manages_sleep(),
    }))
}

/// Returns the actors that may be of the kind that is shown and whose ids hold `search`, in order.
/// `names` has those that the caller has found already.
fn matching_names(
    server: &ServerState,
    mut names: Vec<ActorId>,
    shown: Shown,
    search: &str,
) -> Vec<ActorId> {
    let (coordinator, directory) = (&server.coordinator, server.catalog.directory());
    let is_shown =
        |actor: &&ActorId| shown == Shown::All || server.backend.problem(actor).is_some();
    names.extend(directory.actors().filter(is_shown).cloned());
    names.extend(match shown {
        Shown::All => {
            let remarked = server.catalog.remarks().into_keys().collect();
            [coordinator.actors_of_note(), coordinator.recent_actors(), remarked].concat()
        }
        Shown::NotAsleep => coordinator.actors_of_note(),
        Shown::Failed => [coordinator.failed_actors(), coordinator.recent_actors()].concat(),
    });
    names.retain(|actor| actor.as_str().contains(search));
    names.sort();
    names.dedup();
    names
}
