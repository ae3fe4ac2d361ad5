//! The task that gets one actor running for this replica's waiters.

mod follower;
mod holder;
mod readiness;
mod tenure;

use std::{pin::pin, sync::Arc, time::Duration};

use rouse_proto::Reason;
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::warn;

use self::tenure::Tenure;
use super::{
    Coordinator,
    finder::{Found, Lookup},
    flights::{Blocker, Demand, Flight, Verdict},
};
use crate::{
    backoff::Backoff,
    lease::{Lease, Notice, StoreResult},
    telemetry::{Takeover, Trace},
};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// A lookup or store operation that takes longer is named as the obstacle before it times out.
const SLOW: Duration = Duration::from_millis(250);
/// With more flights than this, each polls less often, so that their sum stays level.
const FLIGHTS_AT_FULL_PACE: usize = 1000;

/// What the request that starts a flight has found.
#[derive(Clone, Copy)]
pub enum Start {
    Asleep,
    Unready,
}

enum Phase {
    /// Looks the actor up and waits for it to be ready. Leads to `Contend` if it is asleep.
    Check {
        holder_saw_ready: bool,
    },
    /// Takes a resume slot, then the lease. Leads to `Hold`, or to `Follow` if another has it.
    Contend,
    /// Resumes the actor. Leads back to `Contend` if the lease is lost.
    Hold(OwnedSemaphorePermit),
    /// Waits for the holder. Leads to `Check` when the lease goes, `Contend` when the holder does.
    Follow,
    Over(Verdict),
}

/// What every part of a flight needs, and none changes.
struct Context {
    coordinator: Arc<Coordinator>,
    flight: Arc<Flight>,
    trace: Trace,
}

struct Pilot<'a> {
    cx: &'a Context,
    backoff: Backoff,
    /// Set before the lease is asked for, so that one granted unheard is released too.
    tenure: Option<Tenure>,
    /// The lease last followed, and why the flight stopped following it.
    passed: Option<(Lease, Takeover)>,
    /// The highest seen, so that tokens grow even if Valkey fails over to a slower clock.
    last_token: u64,
}

pub fn launch(coordinator: &Arc<Coordinator>, flight: Arc<Flight>, start: Start, trace: &Trace) {
    let cx = Context { coordinator: coordinator.clone(), flight, trace: trace.clone() };
    coordinator.spawn_work(async move { cx.fly(start).await });
}

impl Context {
    async fn fly(&self, start: Start) {
        let backoff = Backoff::retries(self.coordinator.fork_rng());
        let mut pilot = Pilot { cx: self, backoff, tenure: None, passed: None, last_token: 0 };
        // The pilot may be stopped at any point: its resume call is a task of its own.
        let verdict = tokio::select! {
            biased;
            () = self.until_idle() => Verdict::Dropped,
            verdict = pilot.drive(start) => verdict,
            found = self.watch() => Verdict::Running(found),
        };
        self.coordinator.flights.finish(&self.flight, verdict);

        if let Some(tenure) = pilot.tenure {
            let notice = match verdict {
                Verdict::Running(_) => Notice::Done,
                Verdict::Failed(reason) => Notice::Reason(reason),
                Verdict::Dropped => Notice::Released,
            };
            tenure.release(self, notice).await;
        }
    }

    async fn until_idle(&self) {
        let Coordinator { flights, draining, .. } = &*self.coordinator;
        loop {
            let is_draining = draining.is_cancelled();
            let nudged_until = match flights.close_if_idle(&self.flight, is_draining) {
                Demand::Closed => return,
                Demand::Wanted => None,
                Demand::NudgedUntil(until) => Some(until),
            };
            tokio::select! {
                biased;
                () = self.flight.may_be_idle.notified() => {}
                () = draining.cancelled(), if !is_draining => {}
                () = sleep_until(nudged_until.unwrap_or_else(Instant::now)), if nudged_until.is_some() => {}
            }
        }
    }

    /// Notices an actor that runs although a call hangs, the queue is stuck or Valkey is down.
    async fn watch(&self) -> Found {
        let (finder, actor) = (&self.coordinator.finder, &self.flight.actor);
        loop {
            sleep(self.paced(WATCH_INTERVAL)).await;
            if let Ok(Some(found)) = finder.lookup(actor, &self.trace).await
                && finder.probe(actor, found.route.address).await.is_ok()
            {
                return found;
            }
        }
    }

    fn paced(&self, interval: Duration) -> Duration {
        let flights = self.coordinator.flights.len().max(FLIGHTS_AT_FULL_PACE);
        interval.mul_f64(flights as f64 / FLIGHTS_AT_FULL_PACE as f64)
    }

    async fn lookup(&self) -> Lookup {
        let lookup = self.coordinator.finder.lookup(&self.flight.actor, &self.trace);
        let result = self.blaming(Blocker::Lookup, Reason::BackendUnavailable, lookup).await;
        match &result {
            Err(failure) => {
                self.flight.block(Blocker::Lookup, failure.reason, failure.cause.clone())
            }
            Ok(_) => self.flight.unblock(Blocker::Lookup),
        }
        result
    }

    async fn store<T>(&self, operation: impl Future<Output = StoreResult<T>>) -> StoreResult<T> {
        let reason = Reason::LeaseStoreUnavailable;
        let result = self.blaming(Blocker::Store, reason, operation).await;
        match &result {
            Err(error) => {
                warn!(actor = %self.flight.actor, %reason, cause = error.0, "lease store failed");
                self.flight.block(Blocker::Store, reason, error.0.clone());
            }
            Ok(_) => self.flight.unblock(Blocker::Store),
        }
        result
    }

    async fn blaming<T>(
        &self,
        blocker: Blocker,
        reason: Reason,
        work: impl Future<Output = T>,
    ) -> T {
        let mut work = pin!(work);
        if let Ok(result) = timeout(SLOW, &mut work).await {
            return result;
        }
        self.flight.block(blocker, reason, "no answer yet".into());
        work.await
    }
}

impl Pilot<'_> {
    async fn drive(&mut self, start: Start) -> Verdict {
        let mut phase = match start {
            Start::Asleep => Phase::Contend,
            Start::Unready => Phase::Check { holder_saw_ready: false },
        };
        // The large phases are boxed, so that the many flights in the queue stay small.
        loop {
            phase = match phase {
                Phase::Check { holder_saw_ready } => {
                    Box::pin(self.cx.await_ready(holder_saw_ready))
                        .await
                        .map_or(Phase::Contend, Phase::Over)
                }
                Phase::Contend => self.contend().await,
                Phase::Hold(slot) => Box::pin(self.hold(slot)).await,
                Phase::Follow => Box::pin(self.follow()).await,
                Phase::Over(verdict) => return verdict,
            };
        }
    }
}
