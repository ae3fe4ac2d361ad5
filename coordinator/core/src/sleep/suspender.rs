//! Decides whether an actor is to be put to sleep now, and tells of the outcome.

use std::time::Duration;

use rouse_proto::ActorId;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, info, warn};

use super::{
    drain::{ask_busy, drain_and_suspend, find_hazard, heeds_busy},
    record::{Change, DrainKind, Idle, Phase, Reading, Record, millis},
    schedule::REVIEW,
};
use crate::{
    backend::{Fault, LONGEST_CAUSE, SuspendError},
    gate::{Pool, Turn},
    history::{Happening, What},
    lease::StoreError,
    observer::Event,
    parts::Parts,
    ready::Hint,
    state::ActorState,
    wake::Trace,
};

/// A drain spends most of its time waiting for quiet, and only then needs a call.
const DRAINS_PER_CALL: usize = 8;
const SOON: Duration = Duration::from_secs(1);
const LOOKUP_PATIENCE: Duration = Duration::from_secs(10);
/// How long one that was asked for waits for the lease, or for routes from before an adoption.
const REQUESTED_PATIENCE: Duration = Duration::from_secs(120);

/// What paces suspends.
pub struct Turns {
    pub drains: Pool,
    pub calls: Pool,
}

impl Turns {
    pub fn new(calls: usize) -> Self {
        Self { drains: Pool::new(calls * DRAINS_PER_CALL), calls: Pool::new(calls) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SuspendOutcome {
    Slept,
    /// The backend was not called.
    GaveWay,
    Busy,
    Refused,
    Unknown,
}

impl SuspendOutcome {
    pub const ALL: [Self; 5] =
        [Self::Slept, Self::GaveWay, Self::Busy, Self::Refused, Self::Unknown];

    pub fn name(self) -> &'static str {
        match self {
            Self::Slept => "slept",
            Self::GaveWay => "gave_way",
            Self::Busy => "busy",
            Self::Refused => "refused",
            Self::Unknown => "unknown",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slept {
    Now,
    Already,
}

impl Slept {
    pub fn name(self) -> &'static str {
        match self {
            Self::Now => "slept",
            Self::Already => "already_asleep",
        }
    }
}

/// Why an actor was not put to sleep.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kept {
    pub outcome: SuspendOutcome,
    pub cause: String,
}

impl Kept {
    pub const UNREPORTED: &str =
        "it was given to a filter that does not report use; upgrade that filter";

    pub const ADOPTED: &str = "routes from before Rouse adopted it may still be in use";

    pub(crate) fn gave_way(cause: impl AsRef<str>) -> Self {
        Self::new(SuspendOutcome::GaveWay, cause.as_ref())
    }

    fn new(outcome: SuspendOutcome, cause: &str) -> Self {
        Self { outcome, cause: cause.chars().take(LONGEST_CAUSE).collect() }
    }
}

impl From<StoreError> for Kept {
    fn from(error: StoreError) -> Self {
        Self::gave_way(format!("the store failed: {error}"))
    }
}

impl From<SuspendError> for Kept {
    fn from(error: SuspendError) -> Self {
        match &error {
            SuspendError::Busy(cause) => Self::new(SuspendOutcome::Busy, cause),
            SuspendError::Refused(cause) => Self::new(SuspendOutcome::Refused, cause),
            SuspendError::Unknown(cause) => Self::new(SuspendOutcome::Unknown, cause),
        }
    }
}

/// For an actor whose timer has run out. Returns the least time until the next look.
pub async fn attend(parts: &Parts, actor: &ActorId, is_rumoured: bool) -> Duration {
    let Some(idle) = parts.config.policy(actor).idle else { return REVIEW };
    let Ok(reading) = parts.records.change(actor, &Change::Read).await else { return SOON };
    let is_stale = |record: &Record| reading.now >= record.used_at + millis(REVIEW);
    let needs_review = reading.record.as_ref().map_or(is_rumoured, is_stale);
    if due(&reading, idle).is_none() && !needs_review {
        return Duration::ZERO;
    }
    if reading.is_leased {
        return SOON;
    }
    if may_be_starting(parts, actor, &reading) && runs_unready(parts, actor).await {
        return SOON;
    }
    let Ok(reading) = check_with_backend(parts, actor, reading).await else {
        return LOOKUP_PATIENCE;
    };
    let Some(record) = due(&reading, idle) else { return Duration::ZERO };
    let wariness = parts.records.wariness(record.idle_or(idle));
    if !wariness.is_zero() {
        return wariness;
    }
    suspend(parts, actor, DrainKind::Idle, "idle", record).await;
    SOON
}

fn may_be_starting(parts: &Parts, actor: &ActorId, reading: &Reading) -> bool {
    let limit = millis(parts.config.policy(actor).resume_timeout);
    let is_recent = |record: &Record| reading.now < record.used_at + limit;
    reading.record.as_ref().is_some_and(|record| record.phase == Phase::Waking && is_recent(record))
}

/// Its idle time begins only once it is ready, even if no request has stayed to see that.
async fn runs_unready(parts: &Parts, actor: &ActorId) -> bool {
    let look = async {
        let found = parts.look_up(actor, Turn::Again, None, &Trace::default()).await;
        parts.finder.state(&actor.clone().into(), found.unwrap_or(None), Hint::Doubtful).await
    };
    matches!(timeout(LOOKUP_PATIENCE, look).await, Ok(ActorState::Waking(..)))
}

fn due(reading: &Reading, idle: Idle) -> Option<&Record> {
    reading.record.as_ref().filter(|record| record.due_at(idle).is_some_and(|at| at <= reading.now))
}

/// Does not wait for the actor to be idle.
pub async fn put_to_sleep(
    parts: &Parts,
    actor: &ActorId,
    kind: DrainKind,
    trigger: &str,
) -> Result<Slept, Kept> {
    if parts.config.policy(actor).idle.is_none() {
        return Err(Kept::gave_way("sleep is off; give every replica --idle, or --idle never"));
    }
    let _place = parts.turns.drains.take(parts.spaces.share(actor), Turn::UnderWay).await;
    let give_up = Instant::now() + REQUESTED_PATIENCE;
    while Instant::now() < give_up && !parts.draining.is_cancelled() {
        let reading = parts.records.change(actor, &Change::Read).await?;
        if !reading.is_leased {
            let reading = check_with_backend(parts, actor, reading).await?;
            let Some(record) = &reading.record else { return Ok(Slept::Already) };
            if kind == DrainKind::Forced
                && record.adopted_until > reading.now + millis(REQUESTED_PATIENCE)
            {
                return Err(Kept::gave_way(Kept::ADOPTED));
            }
            if let Some(hazard) = find_hazard(parts, actor) {
                return Err(SuspendError::Refused(hazard).into());
            }
            // Now too, so that no request is held for a drain that would come to nothing.
            if heeds_busy(record, kind) {
                ask_busy(parts, actor).await?;
            }
            if let Some(result) = suspend(parts, actor, kind, trigger, record).await {
                return result.map(|()| Slept::Now);
            }
        }
        sleep(SOON / 4).await;
    }
    Err(Kept::gave_way("it is being woken, or the replica is shutting down"))
}

/// For an actor that may have started or stopped by itself.
pub async fn review(parts: &Parts, actor: &ActorId) {
    if let Ok(reading) = parts.records.change(actor, &Change::Read).await
        && !reading.is_leased
    {
        let _ = check_with_backend(parts, actor, reading).await;
    }
}

/// Adopts an actor that runs, and forgets one that does not.
async fn check_with_backend(
    parts: &Parts,
    actor: &ActorId,
    reading: Reading,
) -> Result<Reading, Kept> {
    let trace = Trace::default();
    let found = timeout(LOOKUP_PATIENCE, parts.look_up(actor, Turn::Again, None, &trace)).await;
    let found = found.map_err(|_| Kept::gave_way("its lookup got no answer"))?;
    // A stop or a start that nobody saw the end of may still be going on.
    let change = match (found, &reading.record) {
        (Ok(Some(found)), _) => {
            Change::Seen { seen: found.route.sighting(&parts.config.policy(actor)) }
        }
        (Ok(None), None) => return Ok(reading),
        (Ok(None), Some(record)) if record.stopping_since.is_some() => return Ok(reading),
        (Ok(None), Some(_)) if may_be_starting(parts, actor, &reading) => {
            return Err(Kept::gave_way("it may still be starting"));
        }
        (Ok(None), Some(_)) if parts.outside.backend.is_half_started(actor) => return Ok(reading),
        (Ok(None), Some(record)) => Change::Forget { token: record.token },
        (Err(failure), Some(record)) if failure.fault == Fault::NotFound => {
            Change::Forget { token: record.token }
        }
        (Err(failure), _) => return Err(Kept::gave_way(failure.to_string())),
    };
    Ok(parts.records.change(actor, &change).await?)
}

/// `None` if another has the lease.
async fn suspend(
    parts: &Parts,
    actor: &ActorId,
    kind: DrainKind,
    trigger: &str,
    record: &Record,
) -> Option<Result<(), Kept>> {
    let result = Box::pin(drain_and_suspend(parts, actor, kind, record)).await?;
    let outcome = result.as_ref().map_or_else(|kept| kept.outcome, |_| SuspendOutcome::Slept);
    parts.outside.observer.record(Event::SuspendEnded(outcome));
    let trigger = Some(trigger.to_owned());
    let happening = match &result {
        Ok(took) => {
            info!(%actor, took_ms = millis(*took), trigger, "asleep");
            Happening { call_ms: Some(millis(*took)), ..Happening::now(What::Slept) }
        }
        Err(Kept { outcome: SuspendOutcome::GaveWay, cause }) if kind == DrainKind::Idle => {
            debug!(%actor, cause, "a drain gave way");
            return Some(result.map(drop));
        }
        Err(Kept { outcome: SuspendOutcome::GaveWay | SuspendOutcome::Busy, cause }) => {
            info!(%actor, cause, "kept awake");
            Happening { error: Some(cause.clone()), ..Happening::now(What::KeptAwake) }
        }
        Err(Kept { cause, .. }) => {
            warn!(%actor, outcome = outcome.name(), cause, "suspend failed");
            Happening { error: Some(cause.clone()), ..Happening::now(What::SleepFailed) }
        }
    };
    parts.history.add(actor, Happening { trigger, ..happening }).await;
    Some(result.map(drop))
}
