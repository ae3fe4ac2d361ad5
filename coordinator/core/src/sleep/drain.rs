//! Carries out one suspend under the actor's lease. The drain waits until no route can be in use,
//! the commit marks the record as stopping, and the call asks the backend to suspend. `suspender`
//! calls [`drain_and_suspend`] once it has decided that the actor should sleep.

use std::{pin::pin, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use rouse_proto::{
    ActorId, Backoff, Reason,
    timing::{self, Millis, millis, ms},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tracing::{Instrument, info_span};

use super::suspender::{SleepFailure, SleepOrder};
use crate::{
    backend::SuspendError,
    config::Idle,
    gate::{Permit, Priority},
    lease::{LeaseClaim, LeaseGuard, Notice, Purpose},
    observer::SuspendOutcome,
    recall::{Recall, Releases},
    record::{Change, DrainKind, Reading, Record, Token},
    replica::ReplicaState,
    room::Leaving,
    windows::{dismiss, is_kept_awake},
};

/// A suspend call that is this old is cut off once a request waits, and its outcome counts as
/// unknown.
pub const SUSPEND_CUTOFF: Duration = Duration::from_secs(5);
/// A suspend waits behind queued resumes for no longer than this, so that resumes that wait for
/// room cannot keep room from being made.
const LONGEST_WAIT_BEHIND_RESUMES: Duration = Duration::from_secs(5);
/// The backoff between suspends that fail.
const RETRIES: Backoff = Backoff::between_millis(1000, 300_000);

/// The right to commit a suspend: a slot for the call, and the mark that keeps dependents from
/// starting.
type CommitPermit = (Permit, Leaving);

/// The state of one drain and the suspend that follows it.
struct Drainer<'a> {
    replica: &'a ReplicaState,
    actor: &'a ActorId,
    /// Whether the sleep goes ahead during an `awake` window.
    overrides_window: bool,
    guard: LeaseGuard,
    /// When the drain last sent the store an operation.
    last_asked: Instant,
    /// The recall of the actor's routes. Only a requested drain on a replica that runs alone has one.
    recall: Option<Recall<'a>>,
}

/// Takes the actor's lease, drains the actor and suspends it. Returns how long the suspend call
/// took, or `None` if another holder has the lease.
pub async fn drain_and_suspend(
    replica: &ReplicaState,
    actor: &ActorId,
    SleepOrder { kind, overrides_window, .. }: SleepOrder<'_>,
    record: &Record,
) -> Option<Result<Duration, SleepFailure>> {
    let (config, deps) = (&replica.config, &replica.deps);
    let claim =
        LeaseClaim::new(actor.clone(), &config.node, config.lease_ttl, &mut replica.fork_rng());
    let claim = LeaseClaim { purpose: Purpose::Sleep, ..claim };
    let (_, obstacle) = watch::channel(Reason::ResumeInProgress);
    let guard = LeaseGuard::new(deps.store.clone(), deps.spawn.clone(), claim, obstacle);
    let mut drainer = Drainer {
        replica,
        actor,
        overrides_window,
        guard,
        last_asked: Instant::now(),
        recall: None,
    };
    let result = match drainer.guard.acquire(None).await {
        Ok(true) => Some(drainer.run(kind, record.used_at).await),
        Ok(false) => return None,
        Err(error) => Some(Err(error.into())),
    };
    drainer.recall = None;
    // The notice is never a failure, because that would fail the requests that follow the lease.
    let _ = drainer.guard.release(Notice::Released).await;
    result
}

impl Drainer<'_> {
    async fn run(&mut self, kind: DrainKind, used_at: Millis) -> Result<Duration, SleepFailure> {
        let (record, token, permit) = self.drain(kind, used_at).await?;
        let mut is_running = record.stopping_since.is_none();
        let failure = match self.call(token).await {
            Ok(took) => {
                drop(permit);
                self.replica.route_users.forget(self.actor);
                let _ = self.replica.records.change(self.actor, &Change::Forget { token }).await;
                return Ok(took);
            }
            Err(failure) => failure,
        };
        is_running &= failure.outcome != SuspendOutcome::Unknown;
        self.put_off(&record, token, is_running, &failure).await;
        Err(failure)
    }

    /// Marks the record, waits until the actor is quiet, and commits. Returns the record as it was
    /// before the commit, with the token and the permit for the call.
    async fn drain(
        &mut self,
        kind: DrainKind,
        used_at: Millis,
    ) -> Result<(Record, Token, CommitPermit), SleepFailure> {
        let owner = self.guard.owner().to_owned();
        self.last_asked = Instant::now();
        let mut reading = self.ask(&Change::Drain { owner: owner.clone(), kind, used_at }).await?;
        let may_be_busy = reading.record.as_ref().is_some_and(|record| heeds_busy(record, kind));
        let (replica, actor) = (self.replica, self.actor);
        // An adopted actor may have routes from an earlier process, which only time can rule out.
        let has_only_own_routes = replica.config.is_only_replica
            && reading.record.as_ref().is_some_and(|record| record.adopted_until == 0);
        if kind != DrainKind::Idle && has_only_own_routes {
            self.recall = replica.route_users.recall(actor);
        }
        let next_turn = || await_turn(replica, actor, may_be_busy);
        let (mut turn, poll) = (next_turn(), ms(timing::DRAIN_POLL));
        loop {
            let next_release = replica.route_users.released.notified();
            let (record, wait) = self.time_until_quiet(reading, kind)?;
            let was_cut_short =
                !wait.is_zero() && timeout(wait.min(poll), next_release).await.is_ok();
            if was_cut_short || wait > poll {
                reading = self.ask(&Change::Read).await?;
                continue;
            }
            let Ok(permit) = timeout(ms(timing::DRAIN_POLL) / 2, &mut turn).await else {
                reading = self.ask(&Change::Read).await?;
                continue;
            };
            let permit = match permit {
                Ok(permit) => permit,
                Err(busy) => {
                    self.put_off(&record, record.token, true, &busy).await;
                    return Err(busy);
                }
            };
            let token = self.guard.mint_token(record.token.0).await?;
            let token = Token(token.ok_or_else(|| SleepFailure::gave_way("the lease was lost"))?);
            let is_released = match self.releases(kind) {
                Releases::StillInUse => {
                    (reading, turn) = (self.ask(&Change::Read).await?, next_turn());
                    continue;
                }
                releases => releases == Releases::All,
            };
            match self.ask(&Change::Commit { owner: owner.clone(), token, is_released }).await {
                Ok(Reading { applied: true, .. }) => return Ok((record, token, permit)),
                Ok(refused) => (reading, turn) = (refused, next_turn()),
                Err(failure) => {
                    self.put_off(&record, token, record.stopping_since.is_none(), &failure).await;
                    return Err(failure);
                }
            }
        }
    }

    /// Returns the record and how long it is until the actor is quiet. The error says why the drain
    /// has to end.
    fn time_until_quiet(
        &self,
        reading: Reading,
        kind: DrainKind,
    ) -> Result<(Record, Duration), SleepFailure> {
        if !self.overrides_window && is_kept_awake(self.replica, self.actor, &reading) {
            return Err(SleepFailure::gave_way("its `awake` window has opened"));
        }
        let record = reading.record.ok_or_else(|| SleepFailure::gave_way("its record was lost"))?;
        let drain = record.drain.as_ref().filter(|drain| drain.owner == self.guard.owner());
        let (Some(drain), Some(quiet_at)) = (drain, record.quiet_at()) else {
            let cause = if kind == DrainKind::Idle { "it was used" } else { "the lease was lost" };
            return Err(SleepFailure::gave_way(cause));
        };
        let holding_since =
            if self.recall.is_some() { drain.since } else { drain.since.max(record.routes_until) };
        let cause = match (kind, self.releases(kind)) {
            _ if self.replica.draining.is_cancelled() => "the replica is shutting down",
            (DrainKind::Idle, _) if reading.has_followers => "a request waits for it",
            (_, Releases::All) => return Ok((record, Duration::ZERO)),
            (DrainKind::Requested, _)
                if record.used_at > holding_since + timing::FORCED_DRAIN_TIMEOUT =>
            {
                "it is still in use"
            }
            (_, Releases::StillInUse) => return Ok((record, Duration::MAX)),
            (_, Releases::Unanswered) => {
                return Ok((record, ms(quiet_at.saturating_sub(reading.now))));
            }
        };
        Err(SleepFailure::gave_way(cause))
    }

    /// Returns what the workers' answers mean for this drain. With `Unanswered`, the drain waits
    /// until the actor is quiet.
    fn releases(&self, kind: DrainKind) -> Releases {
        match self.replica.route_users.releases(self.actor) {
            Releases::All if self.recall.is_some() => Releases::All,
            Releases::StillInUse if kind == DrainKind::Requested => Releases::StillInUse,
            _ => Releases::Unanswered,
        }
    }

    /// Applies a change to the record. Fails if the drain has gone too long without an answer from
    /// the store, since other replicas may then have handed out routes that no record covers.
    async fn ask(&mut self, change: &Change) -> Result<Reading, SleepFailure> {
        let asked_before = std::mem::replace(&mut self.last_asked, Instant::now());
        let reading = self.replica.records.change(self.actor, change).await?;
        if asked_before.elapsed() > ms(timing::LONGEST_STORE_GAP) {
            let cause = "the store was slow, so some use may have gone unheard";
            return Err(SleepFailure::gave_way(cause));
        }
        Ok(reading)
    }

    /// Makes the suspend call after a short pause, if the commit was quick and is still in the
    /// store.
    async fn call(&self, token: Token) -> Result<Duration, SleepFailure> {
        if self.overrides_window {
            dismiss(self.replica, self.actor).await?;
        }
        self.let_passive_requests_land().await;
        let record = self.replica.records.change(self.actor, &Change::Read).await?.record;
        if record.is_none_or(|record| record.token != token) {
            let cause = "the store has lost the commit, or a wake has followed it";
            return Err(SleepFailure::gave_way(cause));
        }
        if self.last_asked.elapsed() > ms(timing::SLOWEST_COMMIT) + ms(timing::COMMIT_TO_SUSPEND) {
            let cause = "the commit was slow, so some use may have gone unheard";
            return Err(SleepFailure::gave_way(cause));
        }
        self.call_and_keep_marked(token).await.map_err(SleepFailure::from)
    }

    /// Waits for the passive requests that may be on their way to the actor. Only a drain whose
    /// recall every worker has answered knows when the last of them can have set out.
    async fn let_passive_requests_land(&self) {
        let route_users = &self.replica.route_users;
        let time = match self.recall.is_some() && route_users.releases(self.actor) == Releases::All
        {
            true => route_users.time_for_passive_requests(self.actor),
            false => ms(timing::COMMIT_TO_SUSPEND),
        };
        if !time.is_zero() {
            sleep(time).await;
        }
    }

    /// Makes the suspend call, and writes the commit again whenever the store has lost it. Gives up
    /// once the call has had its time, and a request waits for it.
    async fn call_and_keep_marked(&self, token: Token) -> Result<Duration, SuspendError> {
        let started = Instant::now();
        let mut call = pin!(async {
            suspend_call(self.replica, self.actor, token.0).await.map(|()| started.elapsed())
        });
        let change = Change::StillStopping { owner: self.guard.owner().to_owned(), token };
        loop {
            if let Ok(result) = timeout(ms(timing::DRAIN_POLL) / 2, &mut call).await {
                return result;
            }
            let mut write = pin!(self.replica.records.change(self.actor, &change));
            let reading = tokio::select! {
                biased;
                reading = &mut write => reading,
                result = &mut call => {
                    // The write is waited for, because it could otherwise land after the record's
                    // removal.
                    let _ = write.await;
                    return result;
                }
            };
            if started.elapsed() >= SUSPEND_CUTOFF
                && reading.is_ok_and(|reading| reading.has_followers)
            {
                return Err(SuspendError::Unknown("no answer yet, and a request waits".into()));
            }
        }
    }

    /// Writes to the record that the suspend came to nothing, and when to try again. If the write
    /// is lost, the record stays marked as stopping, which is always safe.
    async fn put_off(
        &self,
        record: &Record,
        token: Token,
        is_running: bool,
        failure: &SleepFailure,
    ) {
        let idle = self.replica.config.policy(self.actor).idle.unwrap_or(Idle::Never);
        let (time, failures) = match failure.outcome {
            SuspendOutcome::GaveWay => (RETRIES.pause(0), record.failures),
            SuspendOutcome::Busy if is_running => {
                (record.idle_or(idle).time().unwrap_or_default() / 2, 0)
            }
            _ => (RETRIES.pause(record.failures), record.failures.saturating_add(1)),
        };
        let (time, problem) = (millis(time), failure.cause.clone());
        let change = Change::PutOff { token, time, is_running, failures, problem };
        let _ = self.replica.records.change(self.actor, &change).await;
    }
}

/// Returns whether being busy keeps the actor awake. It does not in an abrupt drain, nor for an
/// actor that may be half stopped, which has to be stopped whatever it says.
pub fn heeds_busy(record: &Record, kind: DrainKind) -> bool {
    kind != DrainKind::Abrupt && record.stopping_since.is_none()
}

/// Returns why a stop would do harm, if it would, and has the backend tell its own users.
pub fn find_hazard(replica: &ReplicaState, actor: &ActorId) -> Option<String> {
    let backend = &replica.deps.backend;
    backend.stop_hazard(actor).inspect(|hazard| backend.report_hazard(actor, hazard))
}

/// Fails with a busy outcome if a stop would do harm, another actor needs this one, or the backend
/// says that it is busy.
pub async fn ask_busy(replica: &ReplicaState, actor: &ActorId) -> Result<(), SleepFailure> {
    if let Some(hazard) = find_hazard(replica, actor) {
        return Err(SuspendError::Busy(hazard).into());
    }
    if let Some(dependent) = replica.room.needed_by(actor) {
        return Err(needed_by(&dependent));
    }
    check_shared_dependents(replica, actor).await?;
    let cause = replica.deps.backend.busy(actor).await;
    cause.map_or(Ok(()), |cause| Err(SuspendError::Busy(cause).into()))
}

/// Fails if an actor that needs this one is up, or is being started by any replica. `flight::needs`
/// explains why no start can slip past this check.
async fn check_shared_dependents(
    replica: &ReplicaState,
    need: &ActorId,
) -> Result<(), SleepFailure> {
    let Some(listed) = &replica.config.listed else { return Ok(()) };
    for dependent in listed.shared_dependents(need) {
        let reading = replica.records.change(&dependent, &Change::Read).await?;
        if reading.record.is_some() || reading.is_leased || replica.deps.backend.is_up(&dependent) {
            return Err(needed_by(&dependent));
        }
        if replica.deps.backend.is_ending(&dependent) {
            return Err(SuspendError::Busy(format!(
                "`{dependent}` needs it, and has not ended yet"
            ))
            .into());
        }
    }
    Ok(())
}

/// Returns the failure of a sleep that a dependent prevents.
pub fn needed_by(dependent: &ActorId) -> SleepFailure {
    SuspendError::Busy(format!("`{dependent}` needs it")).into()
}

/// Waits for a suspend slot, checks that the actor is not busy, and marks it as leaving. Wakes go
/// first, so the suspend passes through the queue for resume slots without keeping a slot.
fn await_turn<'a>(
    replica: &'a ReplicaState,
    actor: &'a ActorId,
    may_be_busy: bool,
) -> BoxFuture<'a, Result<CommitPermit, SleepFailure>> {
    let share = replica.spaces.share(actor);
    async move {
        let behind_resumes = replica.resume_slots.take(share, Priority::Again);
        drop(timeout(LONGEST_WAIT_BEHIND_RESUMES, behind_resumes).await);
        let permit = replica.suspend_slots.take(share, Priority::FirstTry).await;
        if may_be_busy {
            ask_busy(replica, actor).await?;
        }
        let leaving = replica.room.begin_stop(actor, may_be_busy);
        Ok((permit, leaving.map_err(|dependent| needed_by(&dependent))?))
    }
    .boxed()
}

/// Calls the backend's `suspend`. A call that passes the policy's timeout has an unknown outcome.
pub async fn suspend_call(
    replica: &ReplicaState,
    actor: &ActorId,
    token: u64,
) -> Result<(), SuspendError> {
    let limit = replica.config.policy(actor).suspend_timeout;
    let call = replica.deps.backend.suspend(actor, token);
    let call = call.instrument(info_span!(parent: None, "suspend", %actor, %token));
    timeout(limit, call).await.unwrap_or_else(|_| {
        Err(SuspendError::Unknown(format!("no answer within the suspend timeout ({limit:?})")))
    })
}
