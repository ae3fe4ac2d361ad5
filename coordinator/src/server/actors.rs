//! `/actors`: what each actor is doing, and what has happened to it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures_util::future::{join_all, try_join_all};
use rouse_core::{
    history::{Happening, What, unix_millis},
    lease::{Cursor, Purpose, StoreResult},
    sleep::{Change, Idle, Kept, Millis, Phase, QUIET, Reading, Record},
};
use rouse_proto::ActorId;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use super::{Replica, status::read_leases};

/// A page ends with the batch that reaches this, or this time.
const PAGE_SIZE: usize = 200;
const SCAN_TIME: Duration = Duration::from_secs(1);
/// Reports come twice a second.
const IN_USE: Millis = 1000;
const FAILURE_LISTED_FOR: Millis = 600_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Asleep,
    Waking,
    Awake,
    Stopping,
    Failed,
    /// Rouse does not manage its sleep.
    #[serde(other)]
    Unknown,
}

#[derive(Serialize, Deserialize)]
pub struct Actor {
    pub actor: ActorId,
    pub state: State,
    pub in_use: bool,
    pub unused_ms: Option<Millis>,
    /// `None` if never, or not known.
    pub sleeps_in_ms: Option<Millis>,
    pub note: Option<String>,
    /// Oldest first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub history: Option<Vec<Happening>>,
    /// A program's last lines.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
pub struct Page {
    pub actors: Vec<Actor>,
    pub cursor: Option<String>,
    pub manages_sleep: bool,
}

/// Actors that have a record come first, and then the rest of those that the file names.
#[derive(Clone, Copy)]
pub enum Position {
    Recorded(Cursor),
    Listed(usize),
}

pub fn parse_cursor(text: &str) -> Option<Position> {
    Some(match text.split_once('-')? {
        ("listed", done) => Position::Listed(done.parse().ok()?),
        (shard, position) => Position::Recorded(Cursor {
            shard: shard.parse().ok()?,
            position: position.parse().ok()?,
        }),
    })
}

/// `with_history` also brings in the actors that have lately gone to sleep here.
pub async fn page(
    replica: &Replica,
    start: Option<Position>,
    with_history: bool,
) -> StoreResult<Page> {
    let manages_sleep = replica.coordinator.manages_sleep();
    let (mut next, listed_from) = match start {
        None => (manages_sleep.then(Cursor::default), 0),
        Some(Position::Recorded(cursor)) => (Some(cursor), 0),
        Some(Position::Listed(done)) => (None, done),
    };
    let (mut names, began) = (BTreeSet::new(), Instant::now());
    while let Some(cursor) = next.filter(|_| names.len() < PAGE_SIZE && began.elapsed() < SCAN_TIME)
    {
        let batch;
        (batch, next) = replica.stores.records.scan_records(cursor).await?;
        names.extend(batch);
    }
    let recorded = try_join_all(names.iter().map(|actor| recorded(replica, actor))).await?;
    let mut actors: Vec<_> = recorded.into_iter().flatten().collect();
    if start.is_none() {
        actors.extend(unrecorded(replica, with_history).await?);
    }
    let mut cursor = next.map(|Cursor { shard, position }| format!("{shard}-{position}"));
    if let (None, Some(fleet)) = (next, &replica.fleet) {
        let directory = fleet.directory();
        let listed: Vec<_> = directory.actors().skip(listed_from).take(PAGE_SIZE).collect();
        cursor = (listed.len() == PAGE_SIZE).then(|| format!("listed-{}", listed_from + PAGE_SIZE));
        for actor in listed {
            if actors.iter().all(|shown| shown.actor != *actor)
                && !has_record(replica, actor).await?
            {
                actors.push(Actor {
                    history: None,
                    ..from_history(replica, actor.clone(), false).await
                });
            }
        }
    }
    if with_history {
        actors = join_all(actors.into_iter().map(|actor| add_history(replica, actor))).await;
    }
    actors.sort_by(|one, other| one.actor.cmp(&other.actor));
    Ok(Page { actors, cursor, manages_sleep })
}

/// It answers with what this replica knows, even if the store does not.
pub async fn one(replica: &Replica, actor: ActorId) -> Actor {
    let found = async {
        let is_leased = replica.stores.leases.read(&actor).await?.is_some();
        StoreResult::Ok((recorded(replica, &actor).await?, is_leased))
    };
    let found = timeout(SCAN_TIME, found).await.ok().and_then(Result::ok);
    match found {
        Some((Some(recorded), _)) => add_history(replica, recorded).await,
        Some((None, is_leased)) => {
            let is_waking =
                is_leased || replica.coordinator.flights().iter().any(|f| f.actor == actor);
            from_history(replica, actor, is_waking).await
        }
        None => {
            let note =
                Some("the store does not answer, so this is only what one replica knows".into());
            add_history(replica, Actor { note, ..Actor::new(actor, State::Unknown) }).await
        }
    }
}

async fn recorded(replica: &Replica, actor: &ActorId) -> StoreResult<Option<Actor>> {
    let Some(idle) = replica.coordinator.idle(actor) else { return Ok(None) };
    let reading = replica.stores.records.change(actor, &Change::Read).await?;
    let Some(record) = &reading.record else { return Ok(None) };
    let found = Actor::of_record(actor.clone(), record, &reading, idle);
    if let Some(problem) = replica.fleet.as_ref().and_then(|fleet| fleet.problem(actor)) {
        return Ok(Some(Actor { note: Some(problem), ..Actor::new(found.actor, State::Failed) }));
    }
    if let Some(hazard) =
        replica.coordinator.stop_hazard(actor).filter(|_| found.state == State::Awake)
    {
        return Ok(Some(Actor { sleeps_in_ms: None, note: Some(hazard), ..found }));
    }
    if found.state != State::Failed || found.note.is_some() {
        return Ok(Some(found));
    }
    let history = replica.coordinator.history(actor).await;
    let failure = history.into_iter().rfind(|one| one.what == What::WakeFailed);
    Ok(Some(Actor { note: failure.and_then(|failure| failure.error), ..found }))
}

async fn has_record(replica: &Replica, actor: &ActorId) -> StoreResult<bool> {
    Ok(recorded(replica, actor).await?.is_some())
}

/// Those that are waking or have failed, with no record to show for it.
async fn unrecorded(replica: &Replica, with_settled: bool) -> StoreResult<Vec<Actor>> {
    let mut leases = BTreeMap::new();
    timeout(SCAN_TIME, read_leases(&*replica.stores.leases, &mut leases))
        .await
        .unwrap_or(Ok(false))?;
    leases.retain(|_, lease| lease.purpose == Purpose::Wake);
    let flights =
        replica.coordinator.flights().into_iter().take(PAGE_SIZE).map(|flight| flight.actor);
    let recent = replica.coordinator.recent_actors().into_iter().map(|actor| (actor, false));
    let waking = flights.chain(leases.into_keys()).map(|actor| (actor, true));
    let describe = async |(actor, is_waking): (ActorId, bool)| {
        if has_record(replica, &actor).await? {
            return StoreResult::Ok(None);
        }
        let found = from_history(replica, actor, is_waking).await;
        let is_listed = with_settled || matches!(found.state, State::Waking | State::Failed);
        Ok(is_listed.then_some(Actor { history: None, ..found }))
    };
    let all: BTreeMap<_, _> = recent.chain(waking).collect();
    Ok(try_join_all(all.into_iter().map(describe)).await?.into_iter().flatten().collect())
}

async fn from_history(replica: &Replica, actor: ActorId, is_waking: bool) -> Actor {
    let is_managed = replica.coordinator.idle(&actor).is_some();
    let note = replica.coordinator.stop_hazard(&actor);
    let found = add_history(replica, Actor { note, ..Actor::new(actor, State::Waking) }).await;
    let failure = found.history.iter().flatten().last().filter(|last| {
        last.what == What::WakeFailed && unix_millis() < last.at_ms + FAILURE_LISTED_FOR
    });
    let problem = replica.fleet.as_ref().and_then(|fleet| fleet.problem(&found.actor));

    match failure {
        _ if problem.is_some() => Actor { state: State::Failed, note: problem, ..found },
        _ if is_waking => found,
        Some(failure) => Actor { state: State::Failed, note: failure.error.clone(), ..found },
        None if is_managed => Actor { state: State::Asleep, ..found },
        None => Actor { state: State::Unknown, ..found },
    }
}

async fn add_history(replica: &Replica, actor: Actor) -> Actor {
    Actor { history: Some(replica.coordinator.history(&actor.actor).await), ..actor }
}

impl Actor {
    fn new(actor: ActorId, state: State) -> Self {
        Self {
            actor,
            state,
            in_use: false,
            unused_ms: None,
            sleeps_in_ms: None,
            note: None,
            history: None,
            output: None,
        }
    }

    fn of_record(actor: ActorId, record: &Record, reading: &Reading, idle: Idle) -> Self {
        let state = match record.phase {
            Phase::Waking | Phase::Failed if reading.is_leased && record.drain.is_none() => {
                State::Waking
            }
            _ if record.stopping_since.is_some() || record.is_forced() => State::Stopping,
            Phase::Waking => State::Waking,
            Phase::Failed => State::Failed,
            Phase::Awake => State::Awake,
        };
        let (now, due) = (reading.now, record.due_at(idle));
        let note = match due {
            Some(due) if due == record.unreported_until => Some(Kept::UNREPORTED.into()),
            Some(due) if due == record.adopted_until => Some(Kept::ADOPTED.into()),
            _ => record
                .problem
                .clone()
                .filter(|_| record.failures > 0 || due == Some(record.retry_at)),
        };
        if state != State::Awake {
            return Self { note, ..Self::new(actor, state) };
        }
        let unused = now.saturating_sub(record.used_at);
        let sleeps_at = record.quiet_at().or(due.map(|due| due.max(now) + QUIET));
        Self {
            in_use: unused < IN_USE,
            unused_ms: Some(unused),
            sleeps_in_ms: sleeps_at.map(|at| at.saturating_sub(now)),
            note,
            ..Self::new(actor, state)
        }
    }
}
