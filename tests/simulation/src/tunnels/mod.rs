//! The story in which actors are paused with tunnels open to them. Clients send data and pings with
//! gaps near the idle time, so that both race the pauses.

mod checks;

use std::{collections::VecDeque, sync::Arc};

use rouse_proto::ActorId;
use tokio::time::sleep;

pub use self::checks::check;
use crate::{
    gateway::Gateway,
    history::{FaultKind, History, Limits, Message, Stopping, Story, Time, TunnelLog, ms},
    scenario,
    sleep::{Worker, ask_for_sleep},
    tunnel_table::{Sender, Traffic},
    world::{Sabotage, World},
};

const BUSY_TIME: Time = 60_000;
/// This is time enough for the last wake, the longest backoff, an adoption and a sweep.
const QUIET_TIME: Time = 120_000;
/// An actor reads its sockets this often, unless it is paused.
const READ_INTERVAL: Time = 5;

pub async fn play(seed: u64, sabotage: Option<Sabotage>) -> History {
    let mut rng = fastrand::Rng::with_seed(seed);
    let replicas = rng.usize(1..=3);
    let limits = Limits {
        story: Story::Tunnels,
        replicas,
        is_lone: replicas == 1 && rng.bool(),
        lease_ttl: [500, 2000, 2000, 10_000][rng.usize(..4)],
        longest_resume: [5, 20, 600][rng.usize(..3)],
        route_ttl: [0, 300, 3000, 20_000][rng.usize(..4)],
        idle: Some([2000, 2000, 5000, 12_000][rng.usize(..4)]),
        stopping: Stopping {
            longest: [5, 20, 600][rng.usize(..3)],
            is_still_found: rng.bool(),
            ..Stopping::default()
        },
        has_list: true,
        ..Limits::default()
    };
    let gateway = Gateway::start(World::new(rng.u64(..), limits, sabotage));
    let workers: Vec<_> = (0..rng.usize(1..=3)).map(|_| Worker::start(&gateway)).collect();
    let actors: Vec<ActorId> = ["a", "b", "c"].iter().flat_map(|name| name.parse()).collect();
    for actor in &actors {
        for _ in 0..rng.usize(1..=2) {
            tokio::spawn(talk(
                workers[rng.usize(..workers.len())].clone(),
                actor.clone(),
                rng.fork(),
            ));
        }
    }

    let (world, longest_gap) = (&gateway.deployment.world, [0, 0, 20_000, 4000][rng.usize(..4)]);
    while longest_gap > 0 && world.now() < BUSY_TIME {
        sleep(ms(rng.u64(..longest_gap))).await;
        match rng.u8(..8) {
            0 | 1 => ask_for_sleep(&gateway.deployment, &actors[rng.usize(..actors.len())]),
            2 => world.inflict(FaultKind::BalkySuspends, None, rng.u64(..8000)),
            _ => {
                let kind = scenario::FAULTS[rng.usize(..scenario::FAULTS.len())];
                tokio::spawn(scenario::inflict(gateway.clone(), kind));
            }
        }
    }
    sleep(ms(BUSY_TIME.saturating_sub(world.now()) + QUIET_TIME)).await;
    gateway.deployment.finish_when_quiet().await
}

/// Opens a tunnel, and plays both of its ends: a client that sends messages, and an actor that
/// answers each one that it finds in its socket while it runs.
async fn talk(worker: Arc<Worker>, actor: ActorId, mut rng: fastrand::Rng) {
    let (world, platform) = (&worker.gateway.deployment.world, &worker.gateway.deployment.platform);
    let Some(tunnel) = worker.open_tunnel(&actor).await else { return };
    let index = world.history().tunnels.len();
    let log = TunnelLog {
        actor: actor.clone(),
        opened: world.now(),
        sent: Vec::new(),
        answered: Vec::new(),
    };
    world.history().tunnels.push(log);
    let (idle, pings_in_4) = (world.limits.idle.unwrap_or_default(), rng.u8(..=4));
    let (mut socket, mut next_message) = (VecDeque::new(), world.now() + rng.u64(..2 * idle));
    let traffic = |message: Message| if message.is_data { Traffic::Data } else { Traffic::Control };

    while (next_message < BUSY_TIME || !socket.is_empty()) && !worker.has_to_close(&tunnel) {
        let pause = if socket.is_empty() {
            next_message.saturating_sub(world.now())
        } else {
            READ_INTERVAL
        };
        sleep(ms(pause)).await;
        let now = world.now();
        if platform.route(&actor).is_some() && !platform.is_stopping(&actor) {
            for message in socket.drain(..) {
                world.history().tunnels[index].answered.push((message, now));
                worker.pass(&tunnel, Sender::Actor, traffic(message));
            }
        }
        if (next_message..).contains(&now) && next_message < BUSY_TIME {
            let message = Message { sent: now, is_data: rng.u8(..4) >= pings_in_4 };
            world.history().tunnels[index].sent.push(message);
            socket.push_back(message);
            worker.pass(&tunnel, Sender::Client, traffic(message));
            next_message = now
                + match rng.u8(..5) {
                    0 => rng.u64(1..400),
                    1 => rng.u64(1..idle),
                    // A brief wake ends about this long after the ping that caused it.
                    2 => rng.u64(1000..4000),
                    _ => idle + rng.u64(..4500),
                };
        }
    }
}
