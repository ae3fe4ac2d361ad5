//! The traffic and the faults that a seed stands for. Faults may overlap.

use std::sync::Arc;

use rouse_proto::ActorId;
use tokio::time::{Instant, sleep};

use super::{
    Sabotage,
    history::{Fault, FaultKind, History, Time},
    world::{Limits, Replica, World},
};
use crate::wait::ms;

const BUSY_TIME: Time = 12_000;
const LONGEST_HOLD: Time = 12_000;

const FAULTS: [FaultKind; 7] = [
    FaultKind::Crash,
    FaultKind::Drain,
    FaultKind::Freeze,
    FaultKind::CutOff,
    FaultKind::BadLink,
    FaultKind::Reset,
    FaultKind::StoreRestart,
];

pub async fn play(seed: u64, sabotage: Option<Sabotage>) -> History {
    let mut rng = fastrand::Rng::with_seed(seed);
    let limits = Limits {
        replicas: rng.usize(1..=3),
        lease_ttl: [500, 2000, 2000, 10_000][rng.usize(..4)],
        longest_resume: [20, 600, 3000][rng.usize(..3)],
        cramped: rng.u8(..5) == 0,
    };
    let world = World::start(rng.u64(..), limits, sabotage);
    let actors: Vec<ActorId> = ["a", "b", "c"].iter().flat_map(|name| name.parse()).collect();
    let faults_in_100_steps = rng.u8(..12);

    while world.now() < BUSY_TIME {
        let actor = actors[rng.usize(..actors.len())].clone();
        match rng.u8(..100) {
            luck if luck < faults_in_100_steps => {
                tokio::spawn(inflict(world.clone(), FAULTS[rng.usize(..FAULTS.len())]));
            }
            70..75 => world.lock_for(&actor, rng.u64(..4000)),
            75.. => world.suspend(&actor),
            _ => {
                let longest = if rng.bool() { LONGEST_HOLD } else { 1500 };
                let patience =
                    if rng.u8(..6) == 0 { rng.u64(1..1000) } else { Time::from(u32::MAX) };
                tokio::spawn(world.clone().request(actor, rng.u64(200..longest), patience));
            }
        }
        // Often at once, so that steps race each other.
        let longest_pause = if rng.bool() { 6 } else { 600 };
        sleep(ms(rng.u64(..longest_pause))).await;
    }
    sleep(ms(LONGEST_HOLD + limits.longest_resume + limits.lease_ttl + 5000)).await;
    world.finish(&actors)
}

async fn inflict(world: Arc<World>, kind: FaultKind) {
    let Some(Replica { life, coordinator }) = world.pick_replica() else { return };
    let time = if kind == FaultKind::Reset { 0 } else { world.roll(1..=3000) };
    let (start, target) = (world.now(), (kind != FaultKind::StoreRestart).then_some(life.id));
    world.history().faults.push(Fault { kind, life: target, span: start..=start + time });
    match kind {
        FaultKind::Freeze => life.freeze_until(Instant::now() + ms(time)),
        FaultKind::Reset => world.server().close_connections(target),
        FaultKind::StoreRestart => world.restart_server(),
        FaultKind::CutOff | FaultKind::BadLink => {}
        FaultKind::Crash => life.dead.cancel(),
        FaultKind::Drain => {
            let process = life.clone();
            life.spawn(async move {
                coordinator.drain().await;
                // The server waits for its last replies to go out.
                sleep(ms(20)).await;
                process.dead.cancel();
            });
        }
    }
    if matches!(kind, FaultKind::Crash | FaultKind::Drain) {
        sleep(ms(time)).await;
        world.start_replica();
    }
}
