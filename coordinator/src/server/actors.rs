//! The replies of `/actors`, which say what each actor is doing and what has happened to it. The
//! handlers in `admin` call this module, which reads the stores and asks the core and the backend.
//! `rouse ls` and `rouse why` parse the same types, and the status page shows them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures_util::future::{join_all, try_join_all};
use rouse_core::{
    Idle, StartProgress,
    history::{HistoryEntry, HistoryKind, unix_millis},
    lease::{Cursor, Purpose, StoreResult},
    record::{Change, Phase, Reading, Record},
    sleep::SleepFailure,
};
use rouse_proto::{
    ActorId,
    timing::{self, Millis},
};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use super::{
    ServerState,
    hints::{explain_slow_starts, explain_unlisted},
    kept_awake::{explain_asleep, explain_awake, schedule_of},
    status::read_leases,
    time_asleep::TimeAsleep,
};

/// The target number of actors on a page. A page ends with the batch that reaches this number.
const PAGE_SIZE: usize = 200;
/// The time that one scan or read of the store gets. A page also ends once it has passed.
const SCAN_TIME: Duration = Duration::from_secs(1);
/// How long an actor with no record is shown as failed after a failed wake.
const FAILURE_LISTED_FOR: Millis = 600_000;
const NOT_ADOPTED: &str = "it has been started, and Rouse has not yet found it ready";

/// An actor's state as `/actors` shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SummaryState {
    /// Rouse manages the actor's sleep, and has no record of it being awake.
    Asleep,
    /// A resume is under way, or the actor has not been seen ready since the last one.
    Waking,
    /// The actor's record says that it is running and ready.
    Awake,
    /// The actor is being suspended, or `rouse sleep` is draining it.
    Stopping,
    /// The actor's last wake failed, or its backend reports a problem with it.
    Failed,
    /// Rouse does not manage the actor's sleep, has not yet adopted it, or got no answer from the
    /// store. A client also reads any state that it does not know as this one.
    #[serde(other)]
    Unknown,
}

/// What `/actors` says about one actor.
#[derive(Serialize, Deserialize)]
pub struct ActorSummary {
    pub actor: ActorId,
    pub state: SummaryState,
    /// Whether the actor is awake and was used within `timing::IN_USE`.
    pub in_use: bool,
    /// The time since the actor was last used, or `None` unless it is awake.
    pub unused_ms: Option<Millis>,
    /// The time until the actor goes to sleep if nothing uses it. It is `None` if the actor never
    /// sleeps, or the time is not known.
    pub sleeps_in_ms: Option<Millis>,
    /// A remark for people, such as why the actor failed or why it stays awake.
    pub note: Option<String>,
    /// What the actor's start is waiting for. It is given only to a caller that asks for one actor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<StartProgress>,
    /// The actor's recent events, oldest first. A page includes them only if it is asked to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub history: Option<Vec<HistoryEntry>>,
    /// A URL that leads to the actor. The pages of `/actors` leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub link: Option<String>,
    /// How much of its recent past the actor has slept through. The pages of `/actors` leave it out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_asleep: Option<TimeAsleep>,
    /// The last lines that the actor's program wrote. Only a caller that may read secrets and asks
    /// for one actor gets them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<Vec<String>>,
}

/// One page of `/actors`, sorted by actor. An actor may appear on more than one page.
#[derive(Serialize, Deserialize)]
pub struct ActorPage {
    pub actors: Vec<ActorSummary>,
    /// The value of `?cursor=` for the next page, or `None` on the last page.
    pub cursor: Option<String>,
    /// Whether sleep is on. Without it there are no records, so awake actors are not known.
    pub manages_sleep: bool,
}

/// The place at which a page of `/actors` starts. Actors that have a record come first, and then
/// the rest of those that the catalog lists.
#[derive(Clone, Copy)]
pub enum PageCursor {
    /// A place in the store's scan of records.
    Recorded(Cursor),
    /// The number of the catalog's actors that earlier pages have covered.
    Listed(usize),
}

/// Parses the `cursor` of an [`ActorPage`], which is `SHARD-POSITION` or `listed-COUNT`.
pub fn parse_cursor(text: &str) -> Option<PageCursor> {
    Some(match text.split_once('-')? {
        ("listed", done) => PageCursor::Listed(done.parse().ok()?),
        (shard, position) => PageCursor::Recorded(Cursor {
            shard: shard.parse().ok()?,
            position: position.parse().ok()?,
        }),
    })
}

/// Returns the page that begins at `start`, or the first page for `None`. `with_history` adds each
/// actor's history, and also includes the actors that have lately gone to sleep on this replica.
pub async fn page(
    server: &ServerState,
    start: Option<PageCursor>,
    with_history: bool,
) -> StoreResult<ActorPage> {
    let manages_sleep = server.coordinator.manages_sleep();
    let (mut next, listed_from) = match start {
        None => (manages_sleep.then(Cursor::default), 0),
        Some(PageCursor::Recorded(cursor)) => (Some(cursor), 0),
        Some(PageCursor::Listed(done)) => (None, done),
    };
    let (mut names, began) = (BTreeSet::new(), Instant::now());
    while let Some(cursor) = next.filter(|_| names.len() < PAGE_SIZE && began.elapsed() < SCAN_TIME)
    {
        let batch;
        (batch, next) = server.stores.records.scan_records(cursor).await?;
        names.extend(batch);
    }
    let found = try_join_all(names.iter().map(|actor| recorded(server, actor))).await?;
    let mut actors: Vec<_> = found.into_iter().flatten().collect();
    if start.is_none() {
        actors.extend(unrecorded(server, with_history).await?);
    }
    let mut cursor = next.map(|Cursor { shard, position }| format!("{shard}-{position}"));
    if next.is_none() {
        let directory = server.catalog.directory();
        let listed: Vec<_> = directory.actors().skip(listed_from).take(PAGE_SIZE).collect();
        cursor = (listed.len() == PAGE_SIZE).then(|| format!("listed-{}", listed_from + PAGE_SIZE));
        for actor in listed {
            if actors.iter().all(|shown| shown.actor != *actor)
                && recorded(server, actor).await?.is_none()
            {
                let found = from_history(server, actor.clone(), false).await;
                actors.push(ActorSummary { history: None, ..found });
            }
        }
    }
    if with_history {
        actors = join_all(actors.into_iter().map(|actor| add_history(server, actor))).await;
    }
    let mut remarks = server.catalog.remarks();
    actors.iter_mut().for_each(|actor| actor.add_remark(remarks.remove(&actor.actor)));
    // A remark can be about a container that is no actor, such as one whose label is misspelt.
    let others = remarks
        .into_iter()
        .filter(|(actor, _)| start.is_none() && server.catalog.spec(actor).is_none());
    actors.extend(
        others.map(|(actor, remark)| ActorSummary::new(actor, SummaryState::Unknown, Some(remark))),
    );
    explain_slow_starts(server, &mut actors).await;
    actors.sort_by(|one, other| one.actor.cmp(&other.actor));
    Ok(ActorPage { actors, cursor, manages_sleep })
}

/// Describes one actor, with its history and with what any start of it is waiting for.
pub async fn one(server: &ServerState, actor: ActorId) -> ActorSummary {
    let flight = server.coordinator.flights().into_iter().find(|one| one.actor == actor);
    let mut summary = in_full(server, actor.clone(), flight.is_some()).await;
    summary.add_remark(server.catalog.remarks().remove(&actor));
    if summary.history.as_ref().is_some_and(Vec::is_empty) && summary.note.is_none() {
        summary.note = explain_unlisted(&server.catalog.directory(), &actor);
    }
    let from_flight = || {
        let flight = flight?;
        let obstacle = flight.cause.unwrap_or_else(|| flight.obstacle.text().into());
        Some(StartProgress { waited_ms: timing::millis(flight.age), obstacle, fix: None })
    };
    let from_backend = server.backend.start_progress(&actor).await;
    if from_backend.is_some() && summary.state != SummaryState::Stopping {
        summary.state = SummaryState::Waking;
    }
    summary.start =
        from_backend.or_else(from_flight).filter(|_| summary.state == SummaryState::Waking);
    summary
}

/// Describes one actor, with its history, its link and its time asleep. `has_flight` says whether
/// this replica is waking it.
pub async fn in_full(server: &ServerState, actor: ActorId, has_flight: bool) -> ActorSummary {
    let link = server.actor_url.link(&server.catalog.directory(), &actor);
    let summary = with_history(server, actor, has_flight).await;
    // The history does not say when a start began until that start has succeeded.
    let is_asleep = match summary.state {
        SummaryState::Asleep => Some(true),
        SummaryState::Awake | SummaryState::Stopping => Some(false),
        SummaryState::Waking | SummaryState::Failed | SummaryState::Unknown => None,
    };
    let time_asleep = summary.history.as_ref().zip(is_asleep).map(|(history, is_asleep)| {
        TimeAsleep::of(
            history,
            server.coordinator.history_complete_since(),
            unix_millis(),
            is_asleep,
        )
    });
    ActorSummary { link, time_asleep, ..summary }
}

/// Describes one actor, with its history. If the store does not answer, the summary holds what this
/// replica knows, and its note says so.
async fn with_history(server: &ServerState, actor: ActorId, has_flight: bool) -> ActorSummary {
    let found = async {
        let is_leased = server.stores.leases.read(&actor).await?.is_some();
        StoreResult::Ok((recorded(server, &actor).await?, is_leased))
    };
    let found = timeout(SCAN_TIME, found).await.ok().and_then(Result::ok);
    match found {
        Some((Some(recorded), _)) => add_history(server, recorded).await,
        Some((None, is_leased)) => from_history(server, actor, is_leased || has_flight).await,
        None => {
            let note =
                Some("the store does not answer, so this is only what one replica knows".into());
            add_history(server, ActorSummary::new(actor, SummaryState::Unknown, note)).await
        }
    }
}

/// Describes an actor from its record. Returns `None` if it has no record, or Rouse does not manage
/// its sleep.
async fn recorded(server: &ServerState, actor: &ActorId) -> StoreResult<Option<ActorSummary>> {
    let Some(idle) = server.coordinator.idle(actor) else { return Ok(None) };
    let reading = server.stores.records.change(actor, &Change::Read).await?;
    let Some(record) = &reading.record else { return Ok(None) };
    let mut found = ActorSummary::of_record(actor.clone(), record, &reading, idle);
    if let Some(problem) = server.backend.problem(actor) {
        return Ok(Some(ActorSummary::new(found.actor, SummaryState::Failed, Some(problem))));
    }
    if let Some(hazard) =
        server.coordinator.stop_hazard(actor).filter(|_| found.state == SummaryState::Awake)
    {
        return Ok(Some(ActorSummary { sleeps_in_ms: None, note: Some(hazard), ..found }));
    }
    if found.state == SummaryState::Awake {
        explain_awake(server, &mut found, &reading);
    }
    if found.state != SummaryState::Failed || found.note.is_some() {
        return Ok(Some(found));
    }
    let history = server.coordinator.history(actor).await;
    let failure = history.into_iter().rfind(|one| one.what == HistoryKind::WakeFailed);
    Ok(Some(ActorSummary { note: failure.and_then(|failure| failure.error), ..found }))
}

/// Returns the actors that have no record but are waking or have failed. `with_settled` adds the
/// other actors without a record that this replica has lately dealt with.
async fn unrecorded(server: &ServerState, with_settled: bool) -> StoreResult<Vec<ActorSummary>> {
    let mut leases = BTreeMap::new();
    read_leases(&*server.stores.leases, &mut leases, SCAN_TIME).await?;
    leases.retain(|_, lease| lease.purpose == Purpose::Wake);
    let flights =
        server.coordinator.flights().into_iter().take(PAGE_SIZE).map(|flight| flight.actor);
    let recent = server.coordinator.recent_actors().into_iter().map(|actor| (actor, false));
    let waking = flights.chain(leases.into_keys()).map(|actor| (actor, true));
    let describe = async |(actor, is_waking): (ActorId, bool)| {
        if recorded(server, &actor).await?.is_some() {
            return StoreResult::Ok(None);
        }
        let found = from_history(server, actor, is_waking).await;
        let is_listed =
            with_settled || matches!(found.state, SummaryState::Waking | SummaryState::Failed);
        Ok(is_listed.then_some(ActorSummary { history: None, ..found }))
    };
    let all: BTreeMap<_, _> = recent.chain(waking).collect();
    Ok(try_join_all(all.into_iter().map(describe)).await?.into_iter().flatten().collect())
}

/// Describes an actor that has no record, from its history and from what its backend reports.
async fn from_history(server: &ServerState, actor: ActorId, is_waking: bool) -> ActorSummary {
    let is_managed = server.coordinator.idle(&actor).is_some();
    let note = server.coordinator.stop_hazard(&actor);
    let found = add_history(server, ActorSummary::new(actor, SummaryState::Waking, note)).await;
    let failure = found.history.iter().flatten().last().filter(|last| {
        last.what == HistoryKind::WakeFailed && unix_millis() < last.at_ms + FAILURE_LISTED_FOR
    });
    let problem = server.backend.problem(&found.actor);

    let (state, note) = match failure {
        _ if problem.is_some() => (SummaryState::Failed, problem),
        _ if is_waking => return found,
        Some(failure) => (SummaryState::Failed, failure.error.clone()),
        None if is_managed && server.backend.is_up(&found.actor) => {
            (SummaryState::Unknown, found.note.or(Some(NOT_ADOPTED.into())))
        }
        None if is_managed => (SummaryState::Asleep, found.note),
        None => (SummaryState::Unknown, found.note),
    };
    let mut found = ActorSummary { state, note, ..found };
    if schedule_of(server, &found.actor).is_some()
        && let Ok(reading) = server.stores.records.change(&found.actor, &Change::Read).await
    {
        explain_asleep(server, &mut found, reading.dismissed);
    }
    found
}

async fn add_history(server: &ServerState, actor: ActorSummary) -> ActorSummary {
    ActorSummary { history: Some(server.coordinator.history(&actor.actor).await), ..actor }
}

impl ActorSummary {
    fn new(actor: ActorId, state: SummaryState, note: Option<String>) -> Self {
        Self {
            actor,
            state,
            in_use: false,
            unused_ms: None,
            sleeps_in_ms: None,
            note,
            start: None,
            history: None,
            link: None,
            time_asleep: None,
            output: None,
        }
    }

    /// Adds a remark to the end of the note.
    pub(super) fn add_remark(&mut self, remark: Option<String>) {
        self.note = self
            .note
            .take()
            .into_iter()
            .chain(remark)
            .reduce(|note, remark| format!("{note}; {remark}"));
    }

    fn of_record(actor: ActorId, record: &Record, reading: &Reading, idle: Idle) -> Self {
        let state = match record.phase {
            Phase::Waking | Phase::Failed if reading.is_leased && record.drain.is_none() => {
                SummaryState::Waking
            }
            _ if record.stopping_since.is_some() || record.is_requested() => SummaryState::Stopping,
            Phase::Waking => SummaryState::Waking,
            Phase::Failed => SummaryState::Failed,
            Phase::Awake => SummaryState::Awake,
        };
        let (now, due) = (reading.now, record.due_at(idle));
        // A time of 0 is one that was never set, and a stop that is under way is due at such a time.
        let set_due = due.filter(|due| *due > 0);
        let shows_problem = record.failures > 0 || set_due == Some(record.retry_at);
        let note = match set_due {
            Some(due) if due == record.adopted_until => Some(SleepFailure::ADOPTED.into()),
            _ => record.problem.clone().filter(|_| shows_problem),
        };
        if state != SummaryState::Awake {
            return Self::new(actor, state, note);
        }
        let unused = now.saturating_sub(record.used_at);
        let sleeps_at = record.quiet_at().or(due.map(|due| due.max(now) + timing::QUIET));
        Self {
            in_use: unused < timing::IN_USE,
            unused_ms: Some(unused),
            sleeps_in_ms: sleeps_at.map(|at| at.saturating_sub(now)),
            ..Self::new(actor, state, note)
        }
    }
}
