//! The traffic and the faults that a seed stands for. Faults may overlap.

use std::sync::Arc;

use rouse_proto::ActorId;
use tokio::time::{Instant, sleep};

use crate::{
    gateway::{Client, Gateway},
    history::{FaultKind, History, Limits, RESUME_TIMEOUT, Time, ms},
    replica::{Deployment, Replica},
    world::{Sabotage, World},
};

const BUSY_TIME: Time = 12_000;
const LONGEST_HOLD: Time = 12_000;

pub const FAULTS: [FaultKind; 12] = [
    FaultKind::Crash,
    FaultKind::Drain,
    FaultKind::Freeze,
    FaultKind::CutOff,
    FaultKind::BadLink,
    FaultKind::Reset,
    FaultKind::StoreRestart,
    FaultKind::Eviction,
    FaultKind::BackendPause,
    FaultKind::LateReplies,
    FaultKind::LookupErrors,
    FaultKind::HangingResumes,
];

pub async fn play(seed: u64, sabotage: Option<Sabotage>) -> History {
    let mut rng = fastrand::Rng::with_seed(seed);
    let limits = Limits {
        replicas: rng.usize(1..=3),
        lease_ttl: [500, 2000, 2000, 10_000][rng.usize(..4)],
        longest_resume: [20, 600, 3000][rng.usize(..3)],
        cramped: rng.u8(..5) == 0,
        route_ttl: [0, 0, 300, 3000][rng.usize(..4)],
        ..Limits::default()
    };
    let gateway = Gateway::start(World::new(rng.u64(..), limits, sabotage));
    let Deployment { world, platform, .. } = &gateway.deployment;
    let actors: Vec<ActorId> = ["a", "b", "c"].iter().flat_map(|name| name.parse()).collect();
    let faults_in_100_steps = rng.u8(..16);

    while world.now() < BUSY_TIME {
        let actor = actors[rng.usize(..actors.len())].clone();
        match rng.u8(..100) {
            luck if luck < faults_in_100_steps => {
                tokio::spawn(inflict(gateway.clone(), FAULTS[rng.usize(..FAULTS.len())]));
            }
            70..75 => platform.lock_for(&actor, rng.u64(..4000)),
            75.. => platform.suspend(&actor),
            _ => {
                let longest = if rng.bool() { LONGEST_HOLD } else { 1500 };
                let hold = if rng.u8(..8) == 0 { 0 } else { rng.u64(200..longest) };
                let mut client = Client::holding(actor, hold);
                if rng.u8(..6) == 0 {
                    client.patience = rng.u64(1..1000);
                }
                tokio::spawn(gateway.clone().request(client));
            }
        }
        // Often at once, so that steps race each other.
        let longest_pause = if rng.bool() { 6 } else { 600 };
        sleep(ms(rng.u64(..longest_pause))).await;
    }
    // A hold of 0 asks for an attempt for longer than any other waits.
    sleep(ms(2 * LONGEST_HOLD + RESUME_TIMEOUT + limits.lease_ttl)).await;
    gateway.deployment.finish()
}

pub async fn inflict(gateway: Arc<Gateway>, kind: FaultKind) {
    use FaultKind::{BackendPause, Eviction, LateReplies, LookupErrors, Reset, StoreRestart};
    let deployment @ Deployment { world, store, .. } = &gateway.deployment;
    let Some(Replica { life, coordinator }) = deployment.pick_replica() else { return };
    let time = if matches!(kind, Reset | Eviction) { 0 } else { world.roll(1..=3000) };
    // A store in a replica's own memory can only be lost with it.
    let needs_valkey =
        kind == FaultKind::Drain || (kind.can_cost_a_lease() && kind != FaultKind::Freeze);
    if world.limits.is_lone && needs_valkey {
        return deployment.restart_lone_replica(time).await;
    }
    let hits_all =
        matches!(kind, StoreRestart | Eviction | BackendPause | LateReplies | LookupErrors);
    let target = (!hits_all).then_some(life.id);
    world.inflict(kind, target, time);
    match kind {
        FaultKind::Freeze => life.freeze_until(Instant::now() + ms(time)),
        Reset => store.server().close_connections(target),
        StoreRestart => store.restart_server(world),
        Eviction => store.server().evict_leases(),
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
        // Whatever it affects finds it in the history.
        _ => {}
    }
    if matches!(kind, FaultKind::Crash | FaultKind::Drain) {
        sleep(ms(time)).await;
        deployment.start_replica();
    }
}
