//! What the requests and flights of one replica share.

use std::sync::Arc;

use parking_lot::Mutex;
use rouse_proto::ActorId;
use tokio::time::Instant;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    config::Config,
    finder::Finder,
    gate::{Lookup, Lookups, Pool, Spaces, Turn},
    setbacks::Setbacks,
    surroundings::Surroundings,
    wake::Trace,
};

pub struct Parts {
    pub config: Arc<Config>,
    pub outside: Surroundings,
    pub spaces: Arc<Spaces>,
    pub lookups: Arc<Lookups>,
    pub resume_slots: Pool,
    pub finder: Finder,
    pub setbacks: Setbacks,
    pub draining: CancellationToken,
    /// What a drain waits for.
    pub work: TaskTracker,
    rng: Mutex<fastrand::Rng>,
}

impl Parts {
    pub fn new(config: Config, outside: Surroundings) -> Self {
        let (config, spaces) = (Arc::new(config), Arc::<Spaces>::default());
        Self {
            lookups: Lookups::new(outside.clone(), &config, spaces.clone()),
            resume_slots: Pool::new(config.max_concurrent_resumes),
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

    pub fn fork_rng(&self) -> fastrand::Rng {
        self.rng.lock().fork()
    }

    pub fn spawn_work(&self, task: impl Future<Output = ()> + Send + 'static) {
        (self.outside.spawn)(Box::pin(self.work.track_future(task)));
    }
}
