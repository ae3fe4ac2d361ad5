//! The core's entry point. The server holds one [`Coordinator`], and calls it for each gRPC call
//! from Envoy and for the admin API. Its methods pass the work on to `request`, `sleep` and
//! `record`.

use std::{sync::Arc, time::Duration};

use futures_util::StreamExt;
use rouse_proto::{
    ActorId, Reason,
    timing::Millis,
    v1::{Presence, TunnelKinds, TunnelRule},
};
use serde::{Deserialize, Serialize};
use tokio::{sync::oneshot, time::timeout};

use crate::{
    backend::BackendEvent,
    config::{Config, Idle},
    dependencies::Dependencies,
    flight::{FlightStatus, Flights, cancel_start, restore_needs},
    gate::PoolUsage,
    history::{HistoryEntry, HistoryKind, unix_millis},
    presence,
    recall::UseReport,
    record::{Change, DrainKind},
    replica::ReplicaState,
    request,
    sleep::{SleepFailure, SleepOrder, Slept, put_to_sleep, review, start_sweeping},
    state::Obstacle,
    tunnels,
    wake::{Outcome, Wake},
    windows::follow_windows,
};

/// A peek waits this long for the store, since the request behind it is close to its deadline.
const PEEK_TIMEOUT: Duration = Duration::from_millis(250);

/// One replica of the coordinator, which wakes actors for requests and puts idle ones to sleep.
pub struct Coordinator {
    replica: Arc<ReplicaState>,
    flights: Arc<Flights>,
}

/// The backend calls that this replica has under way or queued, for each kind of call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    /// The lookups, summed over all backends.
    pub lookups: PoolUsage,
    /// This counts the resume calls that are under way, and those that are queued.
    pub resumes: PoolUsage,
    /// The suspend calls, where `queued` includes drains that wait to begin. This is `None` if the
    /// replica manages no actor's sleep.
    pub suspends: Option<PoolUsage>,
}

impl Load {
    /// Returns each usage with the name of its call, as metrics and `rouse status` label it.
    pub fn by_call(self) -> impl Iterator<Item = (&'static str, PoolUsage)> {
        let suspends = self.suspends.map(|usage| ("suspend", usage));
        [("lookup", self.lookups), ("resume", self.resumes)].into_iter().chain(suspends)
    }
}

impl Coordinator {
    /// Returns a coordinator that can serve requests at once. It puts no idle actor to sleep until
    /// [`Self::start`] is called.
    pub fn new(config: Config, dependencies: Dependencies) -> Arc<Self> {
        Arc::new(Self {
            // A hold of 0 starts a flight with no waiter, so flights need a bound of their own.
            flights: Arc::new(Flights::new(config.max_waiters + config.max_concurrent_resumes)),
            replica: Arc::new(ReplicaState::new(config, dependencies)),
        })
    }

    /// Serves one request, and wakes its actor if the request's mode allows that. Returns by the
    /// request's own deadline. Dropping the future removes only this waiter, and cuts off no resume
    /// call.
    pub async fn wake(&self, wake: Wake) -> Outcome {
        request::serve(&self.replica, &self.flights, wake).await
    }

    /// Starts following the backend's events and the actors' windows, and looking for idle actors.
    /// Does nothing if this replica manages no actor's sleep.
    pub fn start(self: &Arc<Self>) {
        if !self.manages_sleep() {
            return;
        }
        start_sweeping(&self.replica);
        if self.replica.config.listed.is_some() {
            let task = follow_windows(self.replica.clone(), self.flights.clone());
            (self.replica.deps.spawn)(Box::pin(task));
        }
        let (this, events) = (self.clone(), self.replica.deps.backend.events());
        (self.replica.deps.spawn)(Box::pin(async move {
            events.for_each_concurrent(None, |event| this.on_event(event)).await;
        }));
    }

    /// Acts on something that has happened to an actor without the core's doing.
    pub async fn on_event(&self, event: BackendEvent) {
        match event {
            BackendEvent::Started(actor) => restore_needs(&self.replica, &self.flights, &actor),
            BackendEvent::Exited(actor, how) => {
                let exit =
                    HistoryEntry { error: Some(how), ..HistoryEntry::now(HistoryKind::Exited) };
                self.replica.history.add(&actor, exit).await;
                review(&self.replica, &actor).await;
            }
            BackendEvent::Changed(actor) => {
                self.replica.cooldowns.forget_failed_starts(&actor);
                review(&self.replica, &actor).await;
            }
            BackendEvent::Used(actor) => _ = self.replica.records.report(vec![actor]).await,
            BackendEvent::Gone(actor, why) => _ = self.sleep(actor, false, why.into()).await,
        }
    }

    /// Returns whether this replica may manage the sleep of any actor.
    pub fn manages_sleep(&self) -> bool {
        self.replica.config.manages_sleep()
    }

    /// Returns the idle time that applies to the actor if its backend gives none, or `None` if
    /// Rouse does not manage the actor's sleep.
    pub fn idle(&self, actor: &ActorId) -> Option<Idle> {
        self.replica.config.policy(actor).idle
    }

    /// Takes in a worker's report. Returns whether the store has it, and the routes that the worker
    /// is asked to release.
    pub async fn report(&self, report: UseReport) -> (bool, Vec<(ActorId, Millis)>) {
        if !self.manages_sleep() {
            return (false, Vec::new());
        }
        let ReplicaState { config, route_users, records, .. } = &*self.replica;
        let recalled =
            if config.is_only_replica { route_users.note_report(&report) } else { Vec::new() };
        (records.report(report.used).await, recalled)
    }

    /// Waits until a worker is asked to release some routes, and returns them. The result is empty
    /// if that has not happened in `RECALL_WAIT`, or if the replica begins to shut down.
    pub async fn await_recall(&self, worker: u64) -> Vec<(ActorId, Millis)> {
        let wait = Duration::from_millis(rouse_proto::timing::RECALL_WAIT);
        let recalls = timeout(wait, self.replica.route_users.next_recalls(worker));
        self.replica
            .draining
            .run_until_cancelled(recalls)
            .await
            .and_then(Result::ok)
            .unwrap_or_default()
    }

    /// Returns how a worker is to treat the tunnels that it has open to the actor, of which `in_use`
    /// are in use. The result is `None` if that cannot be told just now.
    pub async fn review_tunnels(&self, actor: &ActorId, in_use: TunnelKinds) -> Option<TunnelRule> {
        tunnels::review(&self.replica, actor, in_use).await
    }

    /// Returns an actor that is up and that needs this one, if this replica knows of any.
    pub fn needed_by(&self, actor: &ActorId) -> Option<ActorId> {
        let ReplicaState { room, config, deps, .. } = &*self.replica;
        let shared = || config.listed.as_ref().map(|listed| listed.shared_dependents(actor));
        room.needed_by(actor).or_else(|| shared()?.into_iter().find(|one| deps.backend.is_up(one)))
    }

    /// Puts the actor to sleep without waiting for it to be idle, even during an `awake` window. With
    /// `force`, open requests are not waited for either. A local actor's start is ended if it has not
    /// finished. `trigger` names the cause in the actor's history. The work goes on even if the future
    /// is dropped.
    pub async fn sleep(
        &self,
        actor: ActorId,
        force: bool,
        trigger: String,
    ) -> Result<Slept, SleepFailure> {
        let (replica, (sender, result)) = (self.replica.clone(), oneshot::channel());
        let kind = if force { DrainKind::Abrupt } else { DrainKind::Requested };
        let leaving = cancel_start(&replica, &self.flights, &actor, force);
        self.replica.spawn_work(async move {
            let order = SleepOrder { kind, trigger: &trigger, overrides_window: true };
            let result = match leaving {
                Ok(_leaving) => put_to_sleep(&replica, &actor, order).await,
                Err(needed) => Err(needed),
            };
            _ = sender.send(result);
        });
        result.await.unwrap_or_else(|_| Err(SleepFailure::gave_way("the replica is shutting down")))
    }

    /// Returns the actors that this replica knows to have a record, and those whose last start
    /// failed. An actor may come up twice.
    pub fn actors_of_note(&self) -> Vec<ActorId> {
        let recorded = self.replica.records.schedule().actors();
        [recorded, self.failed_actors()].concat()
    }

    /// Returns the actors whose last start on this replica failed.
    pub fn failed_actors(&self) -> Vec<ActorId> {
        self.replica.cooldowns.failed_actors()
    }

    /// Returns the actors that have a history, which is all that is left of a sleeper that no catalog
    /// lists. The answer may be a few seconds old, and an actor may come up twice.
    pub async fn actors_with_history(&self) -> Vec<ActorId> {
        self.replica.history.actors().await
    }

    /// Returns the time, in Unix milliseconds, since which an empty history means that nothing has
    /// happened to its actor.
    pub fn history_complete_since(&self) -> u64 {
        self.replica.history.complete_since()
    }

    /// Returns how long ago Rouse put the actor to sleep, if nothing shows that it has run since.
    pub async fn asleep_for(&self, actor: &ActorId) -> Option<Duration> {
        self.idle(actor)?;
        let reading = self.replica.records.change(actor, &Change::Read).await.ok()?;
        if reading.record.is_some() || reading.is_leased {
            return None;
        }
        let history = self.history(actor).await;
        let last = history
            .iter()
            .rfind(|one| matches!(one.what, HistoryKind::Slept | HistoryKind::Woke))?;
        (last.what == HistoryKind::Slept)
            .then(|| Duration::from_millis(unix_millis().saturating_sub(last.at_ms)))
    }

    /// Returns why the actor must not be put to sleep, if the backend knows of a reason.
    pub fn stop_hazard(&self, actor: &ActorId) -> Option<String> {
        self.replica.deps.backend.stop_hazard(actor)
    }

    /// Returns the actor's last wakes, sleeps and failures, oldest first.
    pub async fn history(&self, actor: &ActorId) -> Vec<HistoryEntry> {
        self.replica.history.of(actor).await
    }

    /// Returns the last few actors that this replica has woken, put to sleep or failed with.
    pub fn recent_actors(&self) -> Vec<ActorId> {
        self.replica.history.recent()
    }

    /// Returns how many actors are awake across all replicas, as this replica last heard.
    pub fn actors_awake(&self) -> usize {
        self.replica.records.schedule().awake()
    }

    /// Returns what requests for this actor are waiting on, here or on the replica that holds its
    /// lease. The answer is `ResumeInProgress` if no obstacle is known.
    pub async fn peek(&self, actor: &ActorId) -> Reason {
        let here = self.flights.obstacle(&actor.clone().into());
        if let Some(reason) = here.or_else(|| Some(self.replica.obstacle(actor)?.reason)) {
            return reason;
        }
        let store = &self.replica.deps.store;
        match timeout(PEEK_TIMEOUT, store.read(actor)).await {
            Ok(Ok(Some(lease))) => lease.obstacle,
            _ if store.health().is_err() => Reason::LeaseStoreUnavailable,
            _ => Reason::ResumeInProgress,
        }
    }

    /// Returns whether the actor exists and runs. This wakes nothing, and is no use of the actor.
    pub async fn presence(&self, actor: &ActorId) -> Presence {
        presence::look_up(&self.replica, &self.flights, actor).await
    }

    /// Begins this replica's shutdown. No more attempts are started, and the method returns once
    /// the calls under way have ended and their leases are released.
    pub async fn drain(&self) {
        self.replica.draining.cancel();
        self.replica.work.close();
        self.replica.work.wait().await;
    }

    /// Returns whether this replica is shutting down, which it is once [`Self::drain`] has been
    /// called.
    pub fn is_draining(&self) -> bool {
        self.replica.draining.is_cancelled()
    }

    /// Returns how many requests are waiting on this replica.
    pub fn waiters(&self) -> usize {
        self.replica.waiters.total()
    }

    /// Returns how many backend calls this replica has under way and queued.
    pub fn load(&self) -> Load {
        let ReplicaState { gates, resume_slots, suspend_slots, drain_slots, .. } = &*self.replica;
        let suspends = self.manages_sleep().then(|| {
            let calls = suspend_slots.usage();
            PoolUsage { queued: calls.queued + drain_slots.usage().queued, ..calls }
        });
        Load { lookups: gates.usage(), resumes: resume_slots.usage(), suspends }
    }

    /// Returns the status of every actor that has a flight or a waiter on this replica.
    pub fn flights(&self) -> Vec<FlightStatus> {
        let mut statuses = self.flights.statuses();
        let mut waiters = self.replica.waiters.by_actor();
        for status in &mut statuses {
            status.waiters = waiters.remove(&status.actor).map_or(0, |(count, _)| count);
        }
        statuses.extend(waiters.into_iter().map(|(actor, (waiters, age))| {
            let obstacle = self.replica.obstacle(&actor).unwrap_or(Obstacle::STARTING);
            FlightStatus { waiters, ..FlightStatus::pending(actor, age, obstacle) }
        }));
        statuses
    }
}
