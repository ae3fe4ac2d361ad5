//! Decides whether an actor is to be put to sleep, and reports the outcome to the log, the metrics
//! and the history.
//!
//! `sweep` calls [`check_idle`] when an actor's timer runs out. `Coordinator` and `flight::room`
//! call [`put_to_sleep`] for a sleep that is asked for. Both check the record against the backend,
//! and then go on to `drain`.

use std::time::Duration;

use rouse_proto::{
    ActorId,
    timing::{millis, ms},
};
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, info, warn};

use super::drain::{ask_busy, drain_and_suspend, find_hazard, heeds_busy};
use crate::{
    backend::{Fault, LONGEST_CAUSE, SuspendError},
    config::Idle,
    gate::Priority,
    history::{HistoryEntry, HistoryKind},
    lease::StoreError,
    log::LogKind,
    observer::{Event, SuspendOutcome},
    ready::ReadyHint,
    record::{Change, DrainKind, Observation, Phase, REVIEW, Reading, Record, Token},
    replica::ReplicaState,
    state::ActorState,
    trace::Trace,
    windows::{dismiss, is_kept_awake},
};

/// The pause before another check of an actor whose state is still changing.
const SOON: Duration = Duration::from_secs(1);
/// A check waits this long for its lookup, and pauses as long after a lookup that fails.
const LOOKUP_WAIT: Duration = Duration::from_secs(10);
/// A sleep that was asked for waits this long for the lease, or for the end of routes from before
/// an adoption.
const REQUESTED_SLEEP_WAIT: Duration = Duration::from_secs(120);
/// An actor that a window keeps awake is checked this rarely, unless the window closes first.
const WINDOW_PAUSE: Duration = Duration::from_secs(10);

/// How and why an actor is to be put to sleep.
#[derive(Clone, Copy)]
pub struct SleepOrder<'a> {
    /// What the drain waits for.
    pub kind: DrainKind,
    /// The cause, as the actor's history names it.
    pub trigger: &'a str,
    /// Whether the sleep goes ahead during an `awake` window, as an operator's does. That window then
    /// does not wake the actor again.
    pub overrides_window: bool,
}

/// How a sleep that was asked for succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slept {
    /// This call put the actor to sleep.
    Now,
    /// The actor was asleep already.
    Already,
}

impl Slept {
    /// Returns the name of this result in the gRPC reply, which `rouse sleep` reads.
    pub fn name(self) -> &'static str {
        match self {
            Self::Now => "slept",
            Self::Already => "already_asleep",
        }
    }
}

/// Why an actor was not put to sleep.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SleepFailure {
    /// The kind of failure, which is never `Slept`.
    pub outcome: SuspendOutcome,
    /// What happened, in words for operators.
    pub cause: String,
}

impl SleepFailure {
    /// The cause that is given when an adopted actor's earlier routes last too long to wait for.
    pub const ADOPTED: &str = "routes from before Rouse adopted it may still be in use";

    /// Returns the failure of a sleep that was given up before the backend was asked to suspend.
    pub(crate) fn gave_way(cause: impl AsRef<str>) -> Self {
        Self::new(SuspendOutcome::GaveWay, cause.as_ref())
    }

    fn new(outcome: SuspendOutcome, cause: &str) -> Self {
        Self { outcome, cause: cause.chars().take(LONGEST_CAUSE).collect() }
    }
}

impl From<StoreError> for SleepFailure {
    fn from(error: StoreError) -> Self {
        Self::gave_way(format!("the store failed: {error}"))
    }
}

impl From<SuspendError> for SleepFailure {
    fn from(error: SuspendError) -> Self {
        match &error {
            SuspendError::Busy(cause) => Self::new(SuspendOutcome::Busy, cause),
            SuspendError::Refused(cause) => Self::new(SuspendOutcome::Refused, cause),
            SuspendError::Unknown(cause) => Self::new(SuspendOutcome::Unknown, cause),
        }
    }
}

/// Checks an actor whose timer has run out, and puts it to sleep if it is idle. `is_unverified` means
/// that only a report or the backend's list has named the actor, which is then adopted if it runs.
/// Returns the least time until the next check.
pub async fn check_idle(replica: &ReplicaState, actor: &ActorId, is_unverified: bool) -> Duration {
    let Some(idle) = replica.config.policy(actor).idle else { return REVIEW };
    let Ok(reading) = replica.records.change(actor, &Change::Read).await else { return SOON };
    let is_stale = |record: &Record| reading.now >= record.used_at + millis(REVIEW);
    let needs_review = reading.record.as_ref().map_or(is_unverified, is_stale);
    if due(&reading, idle).is_none() && !needs_review {
        return Duration::ZERO;
    }
    if reading.is_leased {
        return SOON;
    }
    if is_kept_awake(replica, actor, &reading) {
        return WINDOW_PAUSE;
    }
    if may_be_starting(replica, actor, &reading) && runs_unready(replica, actor).await {
        return SOON;
    }
    let Ok(reading) = check_with_backend(replica, actor, reading, false).await else {
        return LOOKUP_WAIT;
    };
    let Some(record) = due(&reading, idle) else { return Duration::ZERO };
    let grace_after_outage = replica.records.grace_after_outage(record.idle_or(idle));
    // An outage that ended before a brief wake began can have hidden no use of that wake.
    let is_unaffected = record.is_brief()
        && ms(reading.now.saturating_sub(record.used_at)) < replica.records.time_since_report_gap();
    if !grace_after_outage.is_zero() && !is_unaffected {
        return grace_after_outage;
    }
    let order = SleepOrder { kind: DrainKind::Idle, trigger: "idle", overrides_window: false };
    suspend(replica, actor, order, record).await;
    SOON
}

/// Returns whether a resume was called so recently that the actor may still be starting.
fn may_be_starting(replica: &ReplicaState, actor: &ActorId, reading: &Reading) -> bool {
    let limit = millis(replica.config.policy(actor).resume_timeout);
    let is_recent = |record: &Record| reading.now < record.used_at + limit;
    reading.record.as_ref().is_some_and(|record| record.phase == Phase::Waking && is_recent(record))
}

/// Returns whether the actor runs and fails its ready check. An actor's idle time begins only once
/// it is ready, even if no request has stayed to see that.
async fn runs_unready(replica: &ReplicaState, actor: &ActorId) -> bool {
    let look = async {
        let found = replica.look_up(actor, Priority::Again, None, &Trace::default()).await;
        let endpoint = actor.clone().into();
        replica.probes.state(&endpoint, found.unwrap_or(None), ReadyHint::Doubtful).await
    };
    matches!(timeout(LOOKUP_WAIT, look).await, Ok(ActorState::Waking(..)))
}

fn due(reading: &Reading, idle: Idle) -> Option<&Record> {
    reading.record.as_ref().filter(|record| record.due_at(idle).is_some_and(|at| at <= reading.now))
}

/// Drains and suspends the actor without waiting for it to be idle. If a wake or another sleep has
/// the lease, this waits for it to end.
pub async fn put_to_sleep(
    replica: &ReplicaState,
    actor: &ActorId,
    order @ SleepOrder { kind, .. }: SleepOrder<'_>,
) -> Result<Slept, SleepFailure> {
    if replica.config.policy(actor).idle.is_none() {
        let cause = match replica.config.listed {
            Some(_) => {
                "`rouse ls` lists no actor of that name. For a backend's own actors, give every replica --idle"
            }
            None => "sleep is off; give every replica --idle, or --idle never",
        };
        return Err(SleepFailure::gave_way(cause));
    }
    let _permit = replica.drain_slots.take(replica.spaces.share(actor), Priority::UnderWay).await;
    let give_up = Instant::now() + REQUESTED_SLEEP_WAIT;
    while Instant::now() < give_up && !replica.draining.is_cancelled() {
        let reading = replica.records.change(actor, &Change::Read).await?;
        if !reading.is_leased {
            let reading = check_with_backend(replica, actor, reading, true).await?;
            let Some(record) = &reading.record else {
                if order.overrides_window {
                    dismiss(replica, actor).await?;
                }
                return Ok(Slept::Already);
            };
            if kind == DrainKind::Requested
                && record.adopted_until > reading.now + millis(REQUESTED_SLEEP_WAIT)
            {
                return Err(SleepFailure::gave_way(SleepFailure::ADOPTED));
            }
            if let Some(hazard) = find_hazard(replica, actor) {
                return Err(SuspendError::Refused(hazard).into());
            }
            // The drain asks again before it commits. Asking here too means that no request is held
            // for a drain that would come to nothing.
            if heeds_busy(record, kind) {
                ask_busy(replica, actor).await?;
            }
            if let Some(result) = suspend(replica, actor, order, record).await {
                return result.map(|()| Slept::Now);
            }
        }
        sleep(SOON / 4).await;
    }
    Err(SleepFailure::gave_way("it is being woken, or the replica is shutting down"))
}

/// Brings the record up to date for an actor that may have started or stopped by itself. Does
/// nothing while the actor's lease is held.
pub async fn review(replica: &ReplicaState, actor: &ActorId) {
    if let Ok(reading) = replica.records.change(actor, &Change::Read).await
        && !reading.is_leased
    {
        let _ = check_with_backend(replica, actor, reading, false).await;
    }
}

/// Adopts an actor that runs, and forgets one that does not. With `ends_start`, a local actor that
/// is up and not ready keeps or gets a record, so that it can be drained like any other.
async fn check_with_backend(
    replica: &ReplicaState,
    actor: &ActorId,
    reading: Reading,
    ends_start: bool,
) -> Result<Reading, SleepFailure> {
    let (trace, is_local) = (Trace::default(), replica.config.policy(actor).is_local);
    let found = timeout(LOOKUP_WAIT, replica.look_up(actor, Priority::Again, None, &trace)).await;
    let found = found.map_err(|_| SleepFailure::gave_way("its lookup got no answer"))?;
    // A lookup that finds nothing does not prove that the actor is asleep. A stop or a start that
    // nobody saw the end of may still be going on.
    let is_up = replica.deps.backend.is_up(actor);
    let change = match (found, &reading.record) {
        (Ok(Some(found)), _) => {
            Change::Seen { seen: Observation::of(&found.route, &replica.config.policy(actor)) }
        }
        (Ok(None), _) if ends_start && is_local && is_up => {
            Change::Resume { token: Token::default(), is_brief: false }
        }
        (Ok(None), None) => return Ok(reading),
        (Ok(None), Some(record)) if record.stopping_since.is_some() => return Ok(reading),
        (Ok(None), Some(_)) if may_be_starting(replica, actor, &reading) => {
            return Err(SleepFailure::gave_way("it may still be starting"));
        }
        (Ok(None), Some(_)) if is_up && !is_local => return Ok(reading),
        (Ok(None), Some(record)) => Change::Forget { token: record.token },
        (Err(failure), Some(record)) if failure.fault == Fault::NotFound => {
            Change::Forget { token: record.token }
        }
        (Err(failure), _) => return Err(SleepFailure::gave_way(failure.to_string())),
    };
    Ok(replica.records.change(actor, &change).await?)
}

/// Drains and suspends the actor, and reports the outcome. Returns `None` if another holder has the
/// lease.
async fn suspend(
    replica: &ReplicaState,
    actor: &ActorId,
    order @ SleepOrder { kind, trigger, .. }: SleepOrder<'_>,
    record: &Record,
) -> Option<Result<(), SleepFailure>> {
    let result = Box::pin(drain_and_suspend(replica, actor, order, record)).await?;
    let outcome = result.as_ref().map_or_else(|failure| failure.outcome, |_| SuspendOutcome::Slept);
    replica.deps.observer.record(Event::SuspendEnded(outcome));
    let trigger = Some(trigger.to_owned());
    let what = match &result {
        Ok(took) => {
            info!(name: LogKind::Slept.name(), %actor, took_ms = millis(*took), trigger, "asleep");
            HistoryKind::Slept
        }
        Err(SleepFailure { outcome: SuspendOutcome::GaveWay, cause })
            if kind == DrainKind::Idle =>
        {
            debug!(%actor, cause, "a drain gave way");
            return Some(result.map(drop));
        }
        Err(SleepFailure { outcome: SuspendOutcome::GaveWay | SuspendOutcome::Busy, cause }) => {
            info!(%actor, cause, "kept awake");
            HistoryKind::KeptAwake
        }
        Err(SleepFailure { cause, .. }) => {
            warn!(%actor, outcome = outcome.name(), cause, "suspend failed");
            HistoryKind::SleepFailed
        }
    };
    let call_ms = result.as_ref().ok().copied().map(millis);
    let error = result.as_ref().err().map(|failure| failure.cause.clone());
    let entry = HistoryEntry { trigger, call_ms, error, ..HistoryEntry::now(what) };
    replica.history.add(actor, entry).await;
    Some(result.map(drop))
}
