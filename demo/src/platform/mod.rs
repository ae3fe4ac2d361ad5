//! A platform that implements the HTTP backend API. Each actor is a child process.

pub mod actor;
mod api;
mod life;
mod process;
pub mod record;

use std::{collections::HashMap, net::IpAddr, sync::Arc, time::Duration};

use clap::Parser;
use humantime::parse_duration;
use life::{Life, Phase};
use parking_lot::Mutex;
use record::{Effect, Record, ResumeCall};
use rouse_proto::ActorId;
use tokio::{
    net::TcpListener,
    sync::{Semaphore, watch},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

const ROUTE_TTL: Duration = Duration::from_secs(2);
const MOST_PROCESSES: usize = 100;
const MOST_ACTORS: usize = 10_000;

#[derive(Clone, Copy, Parser)]
#[command(about = None)]
pub struct Timing {
    /// How long a resume takes
    #[arg(long, value_name = "TIME", default_value = "500ms", value_parser = parse_duration)]
    pub wake_time: Duration,
    /// The same, for actors whose names start with "slow"
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = parse_duration)]
    pub slow_wake_time: Duration,
    /// An actor with no request for this long goes to sleep, even if nobody calls /suspend
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_duration)]
    pub idle_time: Option<Duration>,
}

impl Timing {
    pub fn with_no_idle_timer() -> Self {
        Self { idle_time: None, ..Self::parse_from(["defaults"]) }
    }
}

struct Actor {
    phase: watch::Sender<Phase>,
    highest_token: u64,
}

pub struct Platform {
    ip: IpAddr,
    timing: Timing,
    log: fn(&str),
    actors: Mutex<HashMap<ActorId, Actor>>,
    record: Mutex<Record>,
    slots: Arc<Semaphore>,
    lives: TaskTracker,
    stopping: CancellationToken,
}

impl Platform {
    pub fn serve(
        listener: TcpListener,
        timing: Timing,
        log: fn(&str),
    ) -> anyhow::Result<Arc<Self>> {
        let platform = Arc::new(Self {
            ip: listener.local_addr()?.ip(),
            timing,
            log,
            actors: Mutex::default(),
            record: Mutex::default(),
            slots: Arc::new(Semaphore::new(MOST_PROCESSES)),
            lives: TaskTracker::new(),
            stopping: CancellationToken::new(),
        });
        tokio::spawn(axum::serve(listener, api::routes(platform.clone())).into_future());
        Ok(platform)
    }

    /// Returns once every actor's process is gone.
    pub async fn stop(&self) {
        self.slots.close();
        self.stopping.cancel();
        self.lives.close();
        self.lives.wait().await;
    }

    fn phase(&self, id: &ActorId) -> Option<watch::Receiver<Phase>> {
        self.actors.lock().get(id).map(|actor| actor.phase.subscribe())
    }

    fn running(&self) -> Vec<ActorId> {
        let actors = self.actors.lock();
        let running = actors
            .iter()
            .filter(|(_, actor)| matches!(*actor.phase.borrow(), Phase::Running { .. }));
        running.map(|(id, _)| id.clone()).collect()
    }

    /// Has a running actor fall asleep. `false` if it is starting, or a higher token has been seen.
    fn suspend(&self, id: &ActorId, token: u64) -> bool {
        let mut actors = self.actors.lock();
        let Some(actor) = actors.get_mut(id) else { return true };
        if token < actor.highest_token || *actor.phase.borrow() == Phase::Starting {
            return false;
        }
        actor.highest_token = token;
        if matches!(*actor.phase.borrow(), Phase::Running { .. }) {
            actor.phase.send_replace(Phase::FallingAsleep);
        }
        true
    }

    fn resume(self: &Arc<Self>, id: &ActorId, token: u64) -> Effect {
        let effect = self.start_if_asleep(id, token);
        let call = ResumeCall::now(id.clone(), token, effect);
        (self.log)(&call.to_string());
        self.record.lock().add(call);
        effect
    }

    fn start_if_asleep(self: &Arc<Self>, id: &ActorId, token: u64) -> Effect {
        let mut actors = self.actors.lock();
        if actors.len() >= MOST_ACTORS && !actors.contains_key(id) {
            return Effect::NoRoom;
        }
        let actor = actors.entry(id.clone()).or_insert_with(|| Actor {
            phase: watch::Sender::new(Phase::Asleep { count: 0 }),
            highest_token: token,
        });
        if token < actor.highest_token {
            return Effect::OldToken;
        }
        actor.highest_token = token;

        let count = match *actor.phase.borrow() {
            Phase::Asleep { count } => count,
            Phase::Starting => return Effect::AlreadyStarting,
            Phase::Running { .. } => return Effect::AlreadyRunning,
            Phase::FallingAsleep => return Effect::Busy,
        };
        let Ok(_slot) = self.slots.clone().try_acquire_owned() else { return Effect::NoRoom };
        actor.phase.send_replace(Phase::Starting);
        // A task of its own, so that the start outlives a caller that crashes.
        let (platform, id, phase) = (self.clone(), id.clone(), actor.phase.clone());
        self.lives.spawn(Life { platform, id, phase, count, _slot }.run());
        Effect::Started
    }
}
