//! The state that all the requests, flights and drains of one replica share.
//!
//! `Coordinator` creates it. It also has the two steps by which both requests and flights find out
//! what an actor is doing: [`ReplicaState::look_up`] and then [`ReplicaState::assess`].

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use rouse_proto::{
    ActorId, Endpoint,
    timing::{RECENT_WAKE, ms},
    v1::Mode,
};
use tokio::time::Instant;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    config::Config,
    cooldown::Cooldowns,
    dependencies::Dependencies,
    gate::{Gates, LookupGate, LookupResult, Pool, Priority, Spaces},
    history::History,
    presence::LastDown,
    probes::ReadyProbes,
    ready::ReadyHint,
    recall::RouteUsers,
    record::{Fence, FenceAnswer, RecordClient},
    room::Room,
    state::{ActorState, Obstacle, RouteUse, TimedRoute},
    trace::Trace,
    waiters::Waiters,
};

/// This many drains may be under way for each suspend call that is allowed. A drain spends most of
/// its time waiting for quiet, and only then needs a call.
const DRAINS_PER_CALL: usize = 8;

/// The settings, limits and tables of one replica.
pub struct ReplicaState {
    pub config: Arc<Config>,
    pub deps: Dependencies,
    /// The spaces that have their own share of each limit.
    pub spaces: Arc<Spaces>,
    /// The count and the limits of the requests that wait.
    pub waiters: Waiters,
    /// The gates that lookups pass, one for each backend.
    pub gates: Gates,
    /// The limit on resume calls under way.
    pub resume_slots: Pool,
    /// The claims on room under `max_awake`.
    pub room: Arc<Room>,
    pub probes: ReadyProbes,
    pub cooldowns: Cooldowns,
    pub records: Arc<RecordClient>,
    /// The limit on drains under way.
    pub drain_slots: Pool,
    /// The limit on suspend calls under way.
    pub suspend_slots: Pool,
    pub history: History,
    /// The Envoy workers that may have a route to each actor.
    pub route_users: RouteUsers,
    /// The last time at which each endpoint was known not to be ready.
    pub last_down: LastDown,
    fence: Fence,
    /// The token that is cancelled when the replica begins to shut down.
    pub draining: CancellationToken,
    /// The tasks that the replica's shutdown waits for.
    pub work: TaskTracker,
    rng: Mutex<fastrand::Rng>,
}

impl ReplicaState {
    /// Returns the state of a replica that has just started. No task is spawned yet.
    pub fn new(config: Config, deps: Dependencies) -> Self {
        let (config, spaces) = (Arc::new(config), Arc::<Spaces>::default());
        let records = Arc::new(RecordClient::new(deps.records.clone(), config.clone()));
        let shared_history = deps.history.clone().filter(|_| config.manages_sleep());
        Self {
            fence: Fence::new(records.clone(), deps.spawn.clone()),
            records,
            drain_slots: Pool::new(config.max_concurrent_suspends * DRAINS_PER_CALL),
            suspend_slots: Pool::new(config.max_concurrent_suspends),
            history: History::new(config.node.clone(), shared_history),
            waiters: Waiters::new(config.max_waiters),
            gates: Gates::new(deps.clone(), config.clone(), spaces.clone()),
            resume_slots: Pool::new(config.max_concurrent_resumes),
            room: Room::new(config.clone(), deps.backend.clone()),
            probes: ReadyProbes::new(config.clone(), deps.clone(), spaces.clone()),
            cooldowns: Cooldowns::new(),
            route_users: RouteUsers::default(),
            last_down: LastDown::new(),
            draining: CancellationToken::new(),
            work: TaskTracker::new(),
            rng: Mutex::new(fastrand::Rng::with_seed(deps.seed)),
            config,
            deps,
            spaces,
        }
    }

    /// Returns the gate that lookups of this actor pass.
    pub fn gate(&self, actor: &ActorId) -> Arc<LookupGate> {
        self.gates.of(&self.config.policy(actor).backend)
    }

    /// Looks the actor up through its gate, which retries until there is an answer or a failure
    /// that no retry can help. Finding the actor running clears its cooldowns.
    pub async fn look_up(
        &self,
        actor: &ActorId,
        priority: Priority,
        deadline: Option<Instant>,
        trace: &Trace,
    ) -> LookupResult {
        let found = self.gate(actor).ask(actor, priority, deadline, trace).await?;
        Ok(found.inspect(|_| self.cooldowns.note_running(actor)))
    }

    /// Returns the state of an actor for a request that has this mode, given the result of a lookup
    /// or a resume. This touches the record of a managed actor, and may run the ready check.
    pub async fn assess(
        &self,
        endpoint: &Endpoint,
        mut found: Option<TimedRoute>,
        hint: ReadyHint,
        mode: Mode,
        trace: &Trace,
    ) -> ActorState {
        let (actor, policy) = (&endpoint.actor, self.config.policy(&endpoint.actor));
        if let Some(TimedRoute { route, .. }) = &mut found {
            endpoint.port.iter().for_each(|port| route.select_port(port, &policy.ready_check));
            if let Some(check) = &route.ready_check {
                self.probes.note_host(endpoint, check, trace);
            }
        }
        // The fence comes before any probe, because a half-stopped actor may hang a probe or never
        // pass one.
        if let (Some(found), Some(idle)) = (&mut found, policy.idle) {
            let usage = RouteUse::of(mode);
            if usage == RouteUse::Ordinary && self.route_users.is_recalled(actor) {
                return ActorState::Stopping;
            }
            found.grant = match Box::pin(self.fence.admit(actor, found, usage, idle)).await {
                FenceAnswer::Unconfirmed(_) if matches!(mode, Mode::Wait | Mode::TunnelControl) => {
                    return ActorState::Stopping;
                }
                FenceAnswer::Granted(grant) | FenceAnswer::Unconfirmed(grant) => Some(grant),
                FenceAnswer::LookAgain => None,
                FenceAnswer::Stopping => return ActorState::Stopping,
            };
            if usage != RouteUse::Ordinary && self.config.is_only_replica {
                self.route_users.note_passive(actor);
            }
        }
        self.probes.state(endpoint, found, hint).await
    }

    /// Returns how long ago the endpoint woke, if that was recent. The record shows a wake on any
    /// replica, but only of an actor whose sleep Rouse manages.
    pub fn time_since_wake(&self, endpoint: &Endpoint) -> Option<Duration> {
        let woke = self.last_down.of(endpoint).max(self.fence.last_resume(&endpoint.actor))?;
        Some(woke.elapsed()).filter(|time| *time < ms(RECENT_WAKE))
    }

    /// Returns what a request that has no flight is waiting on, which is a lookup or the store.
    pub fn obstacle(&self, actor: &ActorId) -> Option<Obstacle> {
        self.gate(actor).obstacle(actor).or_else(|| self.fence.obstacle(actor))
    }

    /// Returns a new random generator. It derives from the replica's seed, so that a simulation can
    /// be repeated.
    pub fn fork_rng(&self) -> fastrand::Rng {
        self.rng.lock().fork()
    }

    /// Runs a task in the background, and makes the replica's shutdown wait for it.
    pub fn spawn_work(&self, task: impl Future<Output = ()> + Send + 'static) {
        (self.deps.spawn)(Box::pin(self.work.track_future(task)));
    }
}
