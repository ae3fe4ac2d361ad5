//! Taking the lease, and resuming the actor under it.

use std::time::{Duration, SystemTime};

use rouse_proto::Reason;
use tokio::{
    sync::{OwnedSemaphorePermit, oneshot},
    time::{Instant, timeout},
};
use tracing::{Instrument, field, info, info_span, warn};

use super::{Context, Phase, Pilot, tenure::Tenure};
use crate::{
    backend::Failure,
    backoff::Backoff,
    lease::{Claim, StoreResult},
    telemetry::{Takeover, Trace},
    wake::{
        OnStoreLoss,
        finder::Found,
        flights::{Blocker, Role, Verdict},
    },
};

/// A call that lasts this long, and twice as long as the last, has got past the last obstacle.
const CALL_UNDER_WAY: Duration = Duration::from_secs(1);

impl Pilot<'_> {
    pub(super) async fn contend(&mut self) -> Phase {
        let cx = self.cx;
        let slot = match cx.free_slot() {
            Some(slot) => slot,
            // Following takes no slot, so it must not queue for one.
            None if Box::pin(self.is_held_by_another()).await => return Phase::Follow,
            None => cx.queue_for_slot().await,
        };
        match Box::pin(cx.store(self.acquire())).await {
            Ok(true) => {
                if let Some((lease, how)) = self.passed.take() {
                    cx.coordinator.metrics.count_takeover(how);
                    info!(actor = %cx.flight.actor, from = lease.node, how = how.name(), "took over a lease");
                }
                Phase::Hold(slot)
            }
            Ok(false) => {
                self.tenure = None;
                Phase::Follow
            }
            Err(_) if cx.proceeds_without_store() => {
                self.tenure = None;
                Phase::Hold(slot)
            }
            Err(_) => {
                // Its presence may have gone with the connection.
                self.tenure = None;
                drop(slot);
                self.backoff.pause().await;
                Phase::Contend
            }
        }
    }

    async fn is_held_by_another(&self) -> bool {
        let cx = self.cx;
        let lease = cx.store(cx.coordinator.store.read(&cx.flight.actor)).await;
        matches!(lease, Ok(Some(lease)) if !lease.holder_absent)
    }

    async fn acquire(&mut self) -> StoreResult<bool> {
        let cx = self.cx;
        let Tenure { claim, presence, .. } = self.tenure.insert(Tenure::new(cx));
        presence.show(cx, claim).await?;
        let absent = self.passed.as_ref().filter(|(_, how)| *how == Takeover::Presence);
        cx.coordinator.store.acquire(claim, absent.map(|(lease, _)| &lease.version)).await
    }

    pub(super) async fn hold(&mut self, slot: OwnedSemaphorePermit) -> Phase {
        let Self { cx, backoff, tenure, last_token, .. } = self;
        cx.flight.set_role(Role::Holder, Some(&cx.coordinator.settings.node));
        let mut attempts = Attempts {
            cx,
            backoff,
            last_token,
            claim: None,
            trace: &cx.trace,
            last_call: Duration::ZERO,
        };
        let verdict = match tenure {
            None => attempts.run(slot).await,
            Some(Tenure { claim, presence, trace, .. }) => {
                let (claim, trace) = (&*claim, &*trace);
                (attempts.claim, attempts.trace) = (Some(claim), trace);
                tokio::select! {
                    biased;
                    verdict = attempts.run(slot) => verdict,
                    never = presence.keep_lease(cx, claim) => match never {},
                }
            }
        };
        verdict.map(Phase::Over).unwrap_or_else(|| {
            self.tenure = None;
            self.cx.flight.set_role(Role::Pending, None);
            Phase::Contend
        })
    }
}

struct Attempts<'a> {
    cx: &'a Context,
    backoff: &'a mut Backoff,
    last_token: &'a mut u64,
    /// `None` when proceeding without the store.
    claim: Option<&'a Claim>,
    trace: &'a Trace,
    last_call: Duration,
}

enum Attempt {
    Over(Verdict),
    Unready,
    Retry,
    LeaseLost,
}

impl Attempts<'_> {
    /// `None` when the flight has to contend again.
    async fn run(&mut self, mut slot: OwnedSemaphorePermit) -> Option<Verdict> {
        loop {
            match self.attempt(slot).await {
                Attempt::Over(verdict) => return Some(verdict),
                Attempt::LeaseLost => return None,
                Attempt::Unready => {
                    if let Some(verdict) = self.cx.await_ready(false).await {
                        return Some(verdict);
                    }
                }
                Attempt::Retry => {}
            }
            self.backoff.pause().await;
            // With no lease, it tries the store again before each attempt.
            self.claim?;
            slot = self.cx.queue_for_slot().await;
        }
    }

    async fn attempt(&mut self, slot: OwnedSemaphorePermit) -> Attempt {
        let cx = self.cx;
        match cx.lookup().await {
            Ok(None) => {}
            Ok(Some(found)) => {
                drop(slot);
                return self.check(found).await;
            }
            Err(failure) if failure.reason.is_transient() => return Attempt::Retry,
            Err(failure) => return Attempt::Over(Verdict::Failed(failure.reason)),
        }
        let token = match self.mint_token().await {
            Ok(Some(token)) => token,
            Ok(None) => return Attempt::LeaseLost,
            Err(_) => return Attempt::Retry,
        };
        *self.last_token = token;

        let _calling = cx.flight.begin_call();
        match self.call(token, slot).await {
            Ok(found) => self.check(found).await,
            Err(Failure { reason, cause }) if reason.is_transient() => {
                cx.flight.set_obstacle(reason, Some(cause));
                Attempt::Retry
            }
            Err(failure) => Attempt::Over(Verdict::Failed(failure.reason)),
        }
    }

    async fn check(&self, found: Found) -> Attempt {
        match self.cx.probe(&found).await {
            Ok(()) => Attempt::Over(Verdict::Running(found)),
            Err(_) => Attempt::Unready,
        }
    }

    async fn mint_token(&self) -> StoreResult<Option<u64>> {
        let (cx, floor) = (self.cx, *self.last_token);
        if let Some(claim) = self.claim {
            let minted = cx.store(cx.coordinator.store.begin_attempt(claim, floor)).await;
            if minted.is_ok() || !cx.proceeds_without_store() {
                return minted;
            }
        }
        let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        Ok(Some(clock.max(floor + 1)))
    }

    async fn call(&mut self, token: u64, slot: OwnedSemaphorePermit) -> Result<Found, Failure> {
        let started = Instant::now();
        let mut answer = self.cx.start_call(token, slot, self.trace);
        let result = match timeout(CALL_UNDER_WAY.max(self.last_call * 2), &mut answer).await {
            Ok(result) => result,
            Err(_) => {
                self.cx.flight.set_obstacle(Reason::ResumeInProgress, None);
                answer.await
            }
        };
        self.last_call = started.elapsed();
        result.unwrap_or_else(|_| Err(Failure::unavailable("the replica is shutting down")))
    }
}

impl Context {
    fn proceeds_without_store(&self) -> bool {
        let proceeds = self.coordinator.settings.on_store_loss == OnStoreLoss::Proceed;
        if proceeds {
            self.flight.unblock(Blocker::Store);
        }
        proceeds
    }

    fn free_slot(&self) -> Option<OwnedSemaphorePermit> {
        self.coordinator.resume_slots.clone().try_acquire_owned().ok()
    }

    async fn queue_for_slot(&self) -> OwnedSemaphorePermit {
        if let Some(slot) = self.free_slot() {
            return slot;
        }
        let cause = "queued behind --max-concurrent-resumes";
        self.flight.block(Blocker::Queue, Reason::NoCapacity, cause.into());
        let slot = self.coordinator.resume_slots.clone().acquire_owned().await;
        self.flight.unblock(Blocker::Queue);
        slot.expect("the semaphore is never closed")
    }

    /// A task of its own, so that nothing but its timeout can cancel it: that would throw away
    /// a half-done restore.
    fn start_call(
        &self,
        token: u64,
        slot: OwnedSemaphorePermit,
        trace: &Trace,
    ) -> oneshot::Receiver<Result<Found, Failure>> {
        let (coordinator, actor) = (self.coordinator.clone(), self.flight.actor.clone());
        let span = info_span!(parent: None, "resume", %actor, %token, reason = field::Empty);
        let trace = trace.enter(&span);
        let (sender, answer) = oneshot::channel();
        self.coordinator.spawn_work(async move {
            let (asked, limit) = (Instant::now(), coordinator.settings.resume_timeout);
            let call = timeout(limit, coordinator.backend.resume(&actor, token, &trace));
            let result = call.instrument(span.clone()).await.unwrap_or_else(|_| {
                Err(Failure::unavailable(format!("no answer within --resume-timeout ({limit:?})")))
            });
            drop(slot);
            let _ = sender.send(result.clone().map(|route| Found { route, asked }));

            let (took, request_id) = (asked.elapsed(), trace.request_id());
            coordinator
                .metrics
                .count_resume(took, result.as_ref().err().map(|failure| failure.reason));
            let took_ms = took.as_millis() as u64;
            match result {
                Ok(route) => {
                    info!(%actor, address = %route.address, %token, took_ms, request_id, "resumed")
                }
                Err(Failure { reason, cause }) => {
                    span.record("reason", reason.name());
                    warn!(%actor, %reason, cause, %token, took_ms, request_id, "resume failed");
                }
            }
        });
        answer
    }
}
