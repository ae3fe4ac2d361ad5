//! One suspend under the lease: the drain, the commit and the call.

use std::{pin::pin, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use rouse_proto::{ActorId, Reason};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tracing::{Instrument, info_span};

use super::{
    fence::BRIEFLY,
    record::{Change, DrainKind, Idle, Millis, QUIET, Reading, Record, Token, millis},
    suspender::{Kept, SuspendOutcome},
};
use crate::{
    backend::SuspendError,
    gate::{Place, Turn},
    lease::{Claim, LeaseGuard, Notice, Purpose},
    parts::Parts,
};

/// A call that is this old has an unknown outcome once a request waits.
pub const CALL_PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(500);
/// Replicas hand out routes unrecorded after 2 s of silence from the store. So a holder must hear
/// from it more often than that, from the mark until the call.
const LONGEST_GAP: Duration = Duration::from_millis(1500);
const SLOWEST_COMMIT: Duration = Duration::from_secs(1);
/// For passive requests that got a route just before the commit.
const SETTLING: Duration = BRIEFLY.saturating_mul(2);
/// For open requests, once a forced drain has begun to hold new ones.
const FORCED_PATIENCE: Millis = 10_000;
/// So that resumes that wait for room cannot keep it from being made.
const LONGEST_DEFERENCE: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

struct Drainer<'a> {
    parts: &'a Parts,
    actor: &'a ActorId,
    guard: LeaseGuard,
    last_asked: Instant,
}

/// Returns how long the call took. `None` if another has the lease.
pub async fn drain_and_suspend(
    parts: &Parts,
    actor: &ActorId,
    kind: DrainKind,
    record: &Record,
) -> Option<Result<Duration, Kept>> {
    let (config, outside) = (&parts.config, &parts.outside);
    let claim = Claim::new(actor.clone(), &config.node, config.lease_ttl, &mut parts.fork_rng());
    let claim = Claim { purpose: Purpose::Sleep, ..claim };
    let (_, obstacle) = watch::channel(Reason::ResumeInProgress);
    let guard = LeaseGuard::new(outside.store.clone(), outside.spawn.clone(), claim, obstacle);
    let mut drainer = Drainer { parts, actor, guard, last_asked: Instant::now() };
    let result = match drainer.guard.acquire(None).await {
        Ok(true) => Some(drainer.run(kind, record.used_at).await),
        Ok(false) => return None,
        Err(error) => Some(Err(error.into())),
    };
    // Never a failure, which would fail the requests that follow the lease.
    let _ = drainer.guard.release(Notice::Released).await;
    result
}

impl Drainer<'_> {
    async fn run(&mut self, kind: DrainKind, used_at: Millis) -> Result<Duration, Kept> {
        let (record, token, place) = self.drain(kind, used_at).await?;
        let mut is_running = record.stopping_since.is_none();
        let kept = match self.call(token).await {
            Ok(took) => {
                drop(place);
                let _ = self.parts.records.change(self.actor, &Change::Forget { token }).await;
                return Ok(took);
            }
            Err(kept) => kept,
        };
        is_running &= kept.outcome != SuspendOutcome::Unknown;
        self.put_off(&record, token, is_running, &kept).await;
        Err(kept)
    }

    /// Returns once it has committed, with the record as it was before.
    async fn drain(
        &mut self,
        kind: DrainKind,
        used_at: Millis,
    ) -> Result<(Record, Token, Place), Kept> {
        let owner = self.guard.owner().to_owned();
        self.last_asked = Instant::now();
        let mut reading = self.ask(&Change::Drain { owner: owner.clone(), kind, used_at }).await?;
        let may_be_busy = reading.record.as_ref().is_some_and(|record| heeds_busy(record, kind));
        let (parts, actor) = (self.parts, self.actor);
        let next_turn = || await_turn(parts, actor, may_be_busy);
        let mut turn = next_turn();
        loop {
            let (record, wait) = self.judge(reading, kind)?;
            sleep(wait.min(POLL)).await;
            if wait > POLL {
                reading = self.ask(&Change::Read).await?;
                continue;
            }
            let Ok(place) = timeout(POLL / 2, &mut turn).await else {
                reading = self.ask(&Change::Read).await?;
                continue;
            };
            let place = match place {
                Ok(place) => place,
                Err(busy) => {
                    self.put_off(&record, record.token, true, &busy).await;
                    return Err(busy);
                }
            };
            let token = self.guard.mint_token(record.token.0).await?;
            let token = Token(token.ok_or_else(|| Kept::gave_way("the lease was lost"))?);
            match self.ask(&Change::Commit { owner: owner.clone(), token }).await {
                Ok(Reading { applied: true, .. }) => return Ok((record, token, place)),
                Ok(refused) => (reading, turn) = (refused, next_turn()),
                Err(kept) => {
                    self.put_off(&record, token, record.stopping_since.is_none(), &kept).await;
                    return Err(kept);
                }
            }
        }
    }

    /// How long until the actor is quiet, or why the drain ends here.
    fn judge(&self, reading: Reading, kind: DrainKind) -> Result<(Record, Duration), Kept> {
        let record = reading.record.ok_or_else(|| Kept::gave_way("its record was lost"))?;
        let drain = record.drain.as_ref().filter(|drain| drain.owner == self.guard.owner());
        let (Some(drain), Some(quiet_at)) = (drain, record.quiet_at()) else {
            let cause = if kind == DrainKind::Idle { "it was used" } else { "the lease was lost" };
            return Err(Kept::gave_way(cause));
        };
        let holding_since = drain.since.max(record.routes_until);
        let cause = match kind {
            _ if self.parts.draining.is_cancelled() => "the replica is shutting down",
            DrainKind::Idle if reading.has_followers => "a request waits for it",
            DrainKind::Forced if record.unreported_until > reading.now => Kept::UNREPORTED,
            DrainKind::Forced if quiet_at > holding_since + FORCED_PATIENCE + QUIET => {
                "it is still in use"
            }
            _ => return Ok((record, Duration::from_millis(quiet_at.saturating_sub(reading.now)))),
        };
        Err(Kept::gave_way(cause))
    }

    async fn ask(&mut self, change: &Change) -> Result<Reading, Kept> {
        let asked_before = std::mem::replace(&mut self.last_asked, Instant::now());
        let reading = self.parts.records.change(self.actor, change).await?;
        if asked_before.elapsed() > LONGEST_GAP {
            return Err(Kept::gave_way("the store was slow, so some use may have gone unheard"));
        }
        Ok(reading)
    }

    async fn call(&self, token: Token) -> Result<Duration, Kept> {
        sleep(SETTLING).await;
        let record = self.parts.records.change(self.actor, &Change::Read).await?.record;
        if record.is_none_or(|record| record.token != token) {
            return Err(Kept::gave_way("the store has lost the commit, or a wake has followed it"));
        }
        if self.last_asked.elapsed() > SLOWEST_COMMIT + SETTLING {
            return Err(Kept::gave_way("the commit was slow, so some use may have gone unheard"));
        }
        self.call_and_keep_marked(token).await.map_err(Kept::from)
    }

    /// Makes the suspend call, and writes the commit again whenever the store has lost it. Gives up
    /// once the call has had its time, and a request waits for it.
    async fn call_and_keep_marked(&self, token: Token) -> Result<Duration, SuspendError> {
        let started = Instant::now();
        let mut call = pin!(async {
            suspend_call(self.parts, self.actor, token.0).await.map(|()| started.elapsed())
        });
        let change = Change::StillStopping { owner: self.guard.owner().to_owned(), token };
        loop {
            if let Ok(result) = timeout(POLL / 2, &mut call).await {
                return result;
            }
            let mut write = pin!(self.parts.records.change(self.actor, &change));
            let reading = tokio::select! {
                biased;
                reading = &mut write => reading,
                result = &mut call => {
                    // A write that was left on its way could land after the record's removal.
                    let _ = write.await;
                    return result;
                }
            };
            if started.elapsed() >= CALL_PATIENCE
                && reading.is_ok_and(|reading| reading.has_followers)
            {
                return Err(SuspendError::Unknown("no answer yet, and a request waits".into()));
            }
        }
    }

    /// If the store does not hear of it, the record stays `stopping`, which is always safe.
    async fn put_off(&self, record: &Record, token: Token, is_running: bool, kept: &Kept) {
        let idle = self.parts.config.policy(self.actor).idle.unwrap_or(Idle::Never);
        let (time, failures) = match kept.outcome {
            SuspendOutcome::GaveWay => (FIRST_RETRY, record.failures),
            SuspendOutcome::Busy if is_running => {
                (record.idle_or(idle).time().unwrap_or_default() / 2, 0)
            }
            _ => {
                let backoff = FIRST_RETRY.saturating_mul(2u32.saturating_pow(record.failures));
                (backoff.min(LONGEST_RETRY), record.failures.saturating_add(1))
            }
        };
        let (time, problem) = (millis(time), kept.cause.clone());
        let change = Change::PutOff { token, time, is_running, failures, problem };
        let _ = self.parts.records.change(self.actor, &change).await;
    }
}

/// One that may be half stopped has to be stopped whatever it says.
pub fn heeds_busy(record: &Record, kind: DrainKind) -> bool {
    kind != DrainKind::Abrupt && record.stopping_since.is_none()
}

/// Returns why a stop would do harm, if it would, and has the backend tell its own users.
pub fn find_hazard(parts: &Parts, actor: &ActorId) -> Option<String> {
    let backend = &parts.outside.backend;
    backend.stop_hazard(actor).inspect(|hazard| backend.report_hazard(actor, hazard))
}

pub async fn ask_busy(parts: &Parts, actor: &ActorId) -> Result<(), Kept> {
    let cause = match find_hazard(parts, actor) {
        Some(hazard) => Some(hazard),
        None => parts.outside.backend.busy(actor).await,
    };
    cause.map_or(Ok(()), |cause| Err(SuspendError::Busy(cause).into()))
}

/// Wakes go first: it joins their queue, and keeps no place there.
fn await_turn<'a>(
    parts: &'a Parts,
    actor: &'a ActorId,
    may_be_busy: bool,
) -> BoxFuture<'a, Result<Place, Kept>> {
    let share = parts.spaces.share(actor);
    async move {
        drop(timeout(LONGEST_DEFERENCE, parts.resume_slots.take(share, Turn::Again)).await);
        let place = parts.turns.calls.take(share, Turn::FirstTry).await;
        if may_be_busy {
            ask_busy(parts, actor).await?;
        }
        Ok(place)
    }
    .boxed()
}

pub async fn suspend_call(parts: &Parts, actor: &ActorId, token: u64) -> Result<(), SuspendError> {
    let limit = parts.config.policy(actor).suspend_timeout;
    let call = parts.outside.backend.suspend(actor, token);
    let call = call.instrument(info_span!(parent: None, "suspend", %actor, %token));
    timeout(limit, call).await.unwrap_or_else(|_| {
        Err(SuspendError::Unknown(format!("no answer within the suspend timeout ({limit:?})")))
    })
}
