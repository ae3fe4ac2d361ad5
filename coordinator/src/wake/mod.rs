//! The core: one call to [`Coordinator::wake`] for each held request, and one flight for each
//! actor that has to be resumed.

mod batch;
mod finder;
mod flight;
mod flights;
mod request;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rouse_proto::{ActorId, Reason, v1::Mode};
use tokio::{sync::Semaphore, time::Instant};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use self::flights::{FlightStatus, Role};
use self::{finder::Finder, flights::Flights};
use crate::{
    backend::Backend,
    lease::LeaseStore,
    ready::ReadyCheck,
    telemetry::{Metrics, Trace},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum OnStoreLoss {
    /// Keep requests for sleeping actors waiting
    Hold,
    /// Resume anyway, once for each replica
    Proceed,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub node: String,
    pub lease_ttl: Duration,
    pub lookup_timeout: Duration,
    pub resume_timeout: Duration,
    pub on_store_loss: OnStoreLoss,
    pub max_waiters: usize,
    pub max_waiters_per_actor: usize,
    pub max_concurrent_resumes: usize,
}

/// Runs a task in the background. The simulation's own can freeze or kill a whole replica.
pub type Spawn = Arc<dyn Fn(BoxFuture<'static, ()>) + Send + Sync>;

/// Everything outside the core.
pub struct Surroundings {
    pub backend: Arc<dyn Backend>,
    pub store: Arc<dyn LeaseStore>,
    pub ready: Arc<dyn ReadyCheck>,
    pub metrics: Arc<Metrics>,
    pub spawn: Spawn,
    /// For jitter and lease owners, so it must differ between replicas.
    pub seed: u64,
}

#[derive(Clone, Debug)]
pub struct Wake {
    pub actor: ActorId,
    pub mode: Mode,
    pub deadline: Instant,
    pub failed_address: Option<SocketAddr>,
    pub unreplayable: bool,
    pub trace: Trace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// `valid` counts from the start of the call.
    Route {
        address: SocketAddr,
        valid: Duration,
        waited: bool,
    },
    Refused {
        reason: Reason,
        waited: bool,
    },
    Draining,
}

pub struct Coordinator {
    settings: Settings,
    backend: Arc<dyn Backend>,
    store: Arc<dyn LeaseStore>,
    metrics: Arc<Metrics>,
    spawn: Spawn,
    finder: Finder,
    flights: Flights,
    resume_slots: Arc<Semaphore>,
    rng: Mutex<fastrand::Rng>,
    draining: CancellationToken,
    /// Flights and resume calls: what a drain waits for.
    work: TaskTracker,
}

impl Coordinator {
    pub fn new(settings: Settings, surroundings: Surroundings) -> Arc<Self> {
        Arc::new(Self {
            finder: Finder::new(&surroundings, settings.lookup_timeout),
            flights: Flights::new(&settings),
            resume_slots: Arc::new(Semaphore::new(settings.max_concurrent_resumes)),
            settings,
            backend: surroundings.backend,
            store: surroundings.store,
            metrics: surroundings.metrics,
            spawn: surroundings.spawn,
            rng: Mutex::new(fastrand::Rng::with_seed(surroundings.seed)),
            draining: CancellationToken::new(),
            work: TaskTracker::new(),
        })
    }

    /// Ends by the request's own deadline. Dropping the future takes only this waiter away.
    pub async fn wake(self: &Arc<Self>, wake: Wake) -> Outcome {
        request::serve(self, wake).await
    }

    /// Starts no more attempts, and returns once the calls under way have ended and their
    /// leases are released.
    pub async fn drain(&self) {
        self.draining.cancel();
        self.work.close();
        self.work.wait().await;
    }

    pub fn is_draining(&self) -> bool {
        self.draining.is_cancelled()
    }

    pub fn waiters(&self) -> usize {
        self.flights.waiters()
    }

    pub fn flights(&self) -> Vec<FlightStatus> {
        self.flights.statuses()
    }

    fn fork_rng(&self) -> fastrand::Rng {
        self.rng.lock().fork()
    }

    fn spawn_work(&self, task: impl Future<Output = ()> + Send + 'static) {
        (self.spawn)(Box::pin(self.work.track_future(task)));
    }
}
