//! The notes that help with two common mistakes: a start that never ends, and a name that is mistyped.
//! `actors` and `overview` add them to what `rouse ls`, `rouse why` and the status page show.

use futures_util::future::join_all;
use rouse_catalog::Directory;
use rouse_core::StartProgress;
use rouse_proto::{ActorId, timing::Millis};

use super::{
    ServerState,
    actors::{ActorSummary, SummaryState},
};

/// A start gets a note once it has taken this long.
const SLOW_START: Millis = 2000;
/// The most starts in one list that are looked into, since each look reads a program's sockets.
const MOST_EXPLAINED: usize = 20;
/// The most letters by which a name may differ from one that is suggested in its place.
const MOST_TYPOS: usize = 2;

/// Adds to the note of each actor that is slow to start what its start is waiting for.
pub async fn explain_slow_starts(server: &ServerState, actors: &mut [ActorSummary]) {
    let waking = actors.iter_mut().filter(|one| one.state == SummaryState::Waking);
    let explain = async |summary: &mut ActorSummary| {
        let progress = server.backend.start_progress(&summary.actor).await;
        if let Some(StartProgress { waited_ms: SLOW_START.., obstacle, fix }) = progress {
            summary.add_remark(Some(obstacle));
            summary.add_remark(fix);
        }
    };
    join_all(waking.take(MOST_EXPLAINED).map(explain).collect::<Vec<_>>()).await;
}

/// Returns a note for a name that the directory lacks, with any listed name that may have been meant.
/// Where nothing is listed, all actors are a backend's own, and there is nothing to say.
pub fn explain_unlisted(directory: &Directory, actor: &ActorId) -> Option<String> {
    directory.listings().next().filter(|_| directory.spec(actor).is_none())?;
    let typos = |other: &&ActorId| strsim::osa_distance(other.as_str(), actor.as_str());
    let is_like =
        |other: &&ActorId| other.as_str().contains(actor.as_str()) || typos(other) <= MOST_TYPOS;
    let advice = match directory.actors().filter(is_like).min_by_key(typos) {
        Some(other) => format!("did you mean `{other}`?"),
        None => "`rouse ls` lists those that are".into(),
    };
    Some(format!("no actor of this name is in the file or has the label; {advice}"))
}
