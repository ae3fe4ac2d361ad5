//! The story in which Rouse puts actors to sleep: streams on several Envoy workers, with gaps near
//! the idle time, so that requests race the suspends.

mod checks;
mod cluster;
pub mod interruption;
mod records;
mod worker;

use std::sync::Arc;

use rouse_proto::ActorId;
use tokio::time::sleep;

pub use self::{checks::check, worker::Worker};
use crate::{
    gateway::Gateway,
    history::{FaultKind, History, Limits, Stopping, Story, Time, ms},
    replica::{Deployment, Replica},
    scenario,
    world::{Sabotage, World},
};

const BUSY_TIME: Time = 60_000;
/// For the last stream, the longest backoff, an adoption and a sweep.
const QUIET_TIME: Time = 120_000;
/// The longest gap in a worker's reports that the protocol allows for.
const LONGEST_SILENCE: Time = 1500;

pub async fn play(seed: u64, sabotage: Option<Sabotage>) -> History {
    let mut rng = fastrand::Rng::with_seed(seed);
    let needs_its_caller = rng.u8(..4) == 0;
    let replicas = rng.usize(1..=3);
    let limits = Limits {
        story: Story::Sleep,
        replicas,
        is_lone: replicas == 1 && rng.bool(),
        lease_ttl: [500, 2000, 2000, 10_000][rng.usize(..4)],
        longest_resume: [20, 600, 3000][rng.usize(..3)],
        route_ttl: [0, 300, 3000, 20_000][rng.usize(..4)],
        idle: Some([2000, 2000, 5000, 12_000][rng.usize(..4)]),
        stopping: Stopping {
            longest: [20, 600, 3000][rng.usize(..3)],
            is_still_found: rng.bool(),
            refuses_resumes: needs_its_caller || rng.bool(),
            needs_its_caller,
        },
        has_list: rng.u8(..4) > 0,
        endpoint_lag: seed.is_multiple_of(5).then(|| [100, 1000, 5000][(seed / 5 % 3) as usize]),
        ..Limits::default()
    };
    let gateway = Gateway::start(World::new(rng.u64(..), limits, sabotage));
    let workers: Arc<[_]> = (0..rng.usize(1..=3)).map(|_| Worker::start(&gateway)).collect();
    for actor in ["a", "b", "c"].iter().flat_map(|name| name.parse()) {
        tokio::spawn(visit(workers.clone(), actor, rng.fork()));
    }

    let (world, longest_gap) = (&gateway.deployment.world, [0, 20_000, 6000, 2000][rng.usize(..4)]);
    let mut last_silence = 0;
    while longest_gap > 0 && world.now() < BUSY_TIME {
        sleep(ms(rng.u64(..longest_gap))).await;
        match rng.u8(..16) {
            0 | 1 if world.now() > last_silence + 3 * LONGEST_SILENCE => {
                last_silence = world.now();
                world.inflict(FaultKind::LostReports, None, rng.u64(..LONGEST_SILENCE));
            }
            2 => workers[rng.usize(..workers.len())].kill(),
            3 | 4 => world.inflict(FaultKind::BalkySuspends, None, rng.u64(..8000)),
            _ => {
                let kind = scenario::FAULTS[rng.usize(..scenario::FAULTS.len())];
                tokio::spawn(scenario::inflict(gateway.clone(), kind));
            }
        }
    }
    sleep(ms(BUSY_TIME.saturating_sub(world.now()) + QUIET_TIME)).await;
    gateway.deployment.finish_when_quiet().await
}

async fn visit(workers: Arc<[Arc<Worker>]>, actor: ActorId, mut rng: fastrand::Rng) {
    let deployment @ Deployment { world, platform, .. } = &workers[0].gateway.deployment;
    let idle = world.limits.idle.unwrap_or_default();
    while world.now() < BUSY_TIME {
        let worker = workers[rng.usize(..workers.len())].clone();
        match rng.u8(..24) {
            0 if platform.route(&actor).is_none() => {
                world.history().outside_starts.push((actor.clone(), world.now()));
                platform.start(&actor);
            }
            1 => ask_for_sleep(deployment, &actor),
            2..6 => drop(tokio::spawn(worker.request(actor.clone(), true, 5))),
            6..9 => drop(tokio::spawn(worker.request(actor.clone(), false, rng.u64(..3 * idle)))),
            _ => drop(tokio::spawn(worker.request(actor.clone(), false, rng.u64(1..300)))),
        }
        let pause = match rng.u8(..4) {
            0 => rng.u64(..400),
            1 => rng.u64(..idle),
            _ => idle + rng.u64(..4500 + world.limits.stopping.longest),
        };
        sleep(ms(pause)).await;
    }
}

/// Asks for a sleep as `rouse sleep` does, without waiting for it.
pub fn ask_for_sleep(deployment: &Deployment, actor: &ActorId) {
    let Some(Replica { life, coordinator }) = deployment.pick_replica() else { return };
    let (world, actor) = (deployment.world.clone(), actor.clone());
    let (index, start) = (world.history().asked_sleeps.len(), world.now());
    world.history().asked_sleeps.push((actor.clone(), start..=Time::MAX));
    life.spawn(async move {
        if coordinator.sleep(actor, false, String::new()).await.is_ok() {
            world.history().asked_sleeps[index].1 = start..=world.now();
        }
    });
}
