//! What the requests and flights of one replica share.

use std::sync::Arc;

use parking_lot::Mutex;
use rouse_proto::{ActorId, Endpoint, v1::Mode};
use tokio::time::Instant;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    config::Config,
    finder::Finder,
    gate::{Lookup, Lookups, Pool, Spaces, Turn},
    history::History,
    ready::Hint,
    setbacks::Setbacks,
    sleep::{Admission, Fence, Records, Turns, Usage},
    state::{ActorState, Found, Obstacle},
    surroundings::Surroundings,
    wake::Trace,
};

pub struct Parts {
    pub config: Arc<Config>,
    pub outside: Surroundings,
    pub spaces: Arc<Spaces>,
    pub lookups: Arc<Lookups>,
    pub resume_slots: Pool,
    /// Those that wait for a need may hold all of the others.
    pub slots_for_needs: Pool,
    pub finder: Finder,
    pub setbacks: Setbacks,
    pub records: Arc<Records>,
    pub turns: Turns,
    pub history: History,
    fence: Fence,
    pub draining: CancellationToken,
    /// What a drain waits for.
    pub work: TaskTracker,
    rng: Mutex<fastrand::Rng>,
}

impl Parts {
    pub fn new(config: Config, outside: Surroundings) -> Self {
        let (config, spaces) = (Arc::new(config), Arc::<Spaces>::default());
        let records = Arc::new(Records::new(outside.records.clone(), config.clone()));
        let shared_history = outside.history.clone().filter(|_| config.manages_sleep());
        Self {
            fence: Fence::new(records.clone(), outside.spawn.clone()),
            records,
            turns: Turns::new(config.max_concurrent_suspends),
            history: History::new(config.node.clone(), shared_history),
            lookups: Lookups::new(outside.clone(), &config, spaces.clone()),
            resume_slots: Pool::new(config.max_concurrent_resumes),
            slots_for_needs: Pool::new(config.max_waiters),
            finder: Finder::new(config.clone(), outside.clone(), spaces.clone()),
            setbacks: Setbacks::new(),
            draining: CancellationToken::new(),
            work: TaskTracker::new(),
            rng: Mutex::new(fastrand::Rng::with_seed(outside.seed)),
            config,
            outside,
            spaces,
        }
    }

    pub async fn look_up(
        &self,
        actor: &ActorId,
        turn: Turn,
        deadline: Option<Instant>,
        trace: &Trace,
    ) -> Lookup {
        let found = self.lookups.ask(actor, turn, deadline, trace).await?;
        Ok(found.inspect(|_| self.setbacks.note_running(actor)))
    }

    /// Returns the state of an actor, given what the backend has just said of it, for a request
    /// that has this mode and this usage.
    pub async fn state(
        &self,
        endpoint: &Endpoint,
        mut found: Option<Found>,
        hint: Hint,
        (mode, usage): (Mode, Usage),
        trace: &Trace,
    ) -> ActorState {
        let (actor, policy) = (&endpoint.actor, self.config.policy(&endpoint.actor));
        if let Some(Found { route, .. }) = &mut found {
            endpoint.port.iter().for_each(|port| route.turn_to(port, &policy.ready_check));
            if let Some(check) = &route.ready_check {
                self.finder.note_host(endpoint, check, trace);
            }
        }
        // Before any probe, which a half-stopped actor may hang or never pass.
        if let (Some(found), Some(idle)) = (&mut found, policy.idle) {
            found.pass = match Box::pin(self.fence.admit(actor, found, usage, idle)).await {
                Admission::Unconfirmed(_) if mode == Mode::Wait => return ActorState::Stopping,
                Admission::Granted(pass) | Admission::Unconfirmed(pass) => Some(pass),
                Admission::LookAgain => None,
                Admission::Stopping => return ActorState::Stopping,
            };
        }
        self.finder.state(endpoint, found, hint).await
    }

    /// What a request that has no flight is waiting on.
    pub fn obstacle(&self, actor: &ActorId) -> Option<Obstacle> {
        self.lookups.obstacle(actor).or_else(|| self.fence.obstacle(actor))
    }

    pub fn fork_rng(&self) -> fastrand::Rng {
        self.rng.lock().fork()
    }

    pub fn spawn_work(&self, task: impl Future<Output = ()> + Send + 'static) {
        (self.outside.spawn)(Box::pin(self.work.track_future(task)));
    }
}
