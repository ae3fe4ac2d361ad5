//! The story in which several replicas start and stop actors that need each other, as they do on
//! Kubernetes. Requests come just as needs fall idle or are asked to sleep, while replicas and the
//! store suffer faults.

use tokio::time::sleep;

use super::{HOLD, any_graph};
use crate::{
    gateway::Gateway,
    history::{FaultKind, History, Limits, Stopping, Story, Time, ms},
    scenario,
    sleep::{Worker, ask_for_sleep},
    world::{Sabotage, World},
};

const BUSY_TIME: Time = 90_000;
/// This is time enough for the last request, and then for a chain of needs to sleep one by one.
const QUIET_TIME: Time = 240_000;
const FAULTS: [FaultKind; 8] = [
    FaultKind::Crash,
    FaultKind::Drain,
    FaultKind::Freeze,
    FaultKind::CutOff,
    FaultKind::BadLink,
    FaultKind::Reset,
    FaultKind::StoreRestart,
    FaultKind::Eviction,
];

pub async fn play_shared_needs(seed: u64, sabotage: Option<Sabotage>) -> History {
    let mut rng = fastrand::Rng::with_seed(seed);
    let limits = Limits {
        story: Story::SharedNeeds,
        replicas: rng.usize(2..=3),
        lease_ttl: [500, 2000][rng.usize(..2)],
        // The slowest start outlasts the idle time of a need that is ready before it.
        longest_resume: [20, 600, 5500][rng.usize(..3)],
        route_ttl: 1500,
        idle: Some([2000, 5000][rng.usize(..2)]),
        stopping: Stopping { longest: [20, 600][rng.usize(..2)], ..Stopping::default() },
        has_list: true,
        ..Limits::default()
    };
    let world = World::new(rng.u64(..), limits, sabotage);
    let mut layout = any_graph(&mut rng);
    layout.groups.clear();
    let actors: Vec<_> = layout.needs.keys().cloned().collect();
    world.history().layout = layout;
    let gateway = Gateway::start(world.clone());
    let workers = [(); 2].map(|()| Worker::start(&gateway));

    let faults_in_100_steps = [0, 5, 20][rng.usize(..3)];
    while world.now() < BUSY_TIME {
        let actor = actors[rng.usize(..actors.len())].clone();
        if rng.u8(..100) < faults_in_100_steps {
            tokio::spawn(scenario::inflict(gateway.clone(), FAULTS[rng.usize(..FAULTS.len())]));
        } else if rng.u8(..3) == 0 {
            ask_for_sleep(&gateway.deployment, &actor);
        } else {
            let worker = workers[rng.usize(..2)].clone();
            tokio::spawn(worker.request_within(actor, false, rng.u64(1..300), HOLD));
        }
        let longest_pause = [4, 3000, 9000][rng.usize(..3)];
        sleep(ms(rng.u64(..longest_pause))).await;
    }
    sleep(ms(QUIET_TIME)).await;
    gateway.deployment.finish_when_quiet().await
}
