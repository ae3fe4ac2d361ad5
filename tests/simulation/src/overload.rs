//! Stories of a backend that can do 200 lookups a second, and is paused, flooded or half broken.

use std::sync::Arc;

use rouse_proto::ActorId;
use tokio::time::sleep;

use crate::{
    gateway::{Client, Gateway},
    history::{FaultKind, HEALTHY_SPACE, HUNG_SPACE, History, Limits, MISSING, Story, Time, ms},
    world::{Sabotage, World},
};

const HOLD: Time = 15_000;
const ACTORS: u64 = 600;

pub async fn play(seed: u64, story: Story, sabotage: Option<Sabotage>) -> History {
    let replicas = 1 + fastrand::Rng::with_seed(seed).usize(..3);
    let limits =
        Limits { story, replicas, lookup_threads: 4, lookup_time: 20, ..Limits::default() };
    let world = World::new(seed, limits, sabotage);
    let gateway = Gateway::start(world.clone());
    let healthy = |number: u64| actor(HEALTHY_SPACE, "n", number % ACTORS);
    (0..ACTORS).for_each(|number| _ = gateway.deployment.platform.start(&healthy(number)));
    // Each replica has seen the tenant at work.
    send(&gateway, 100, 1000, HOLD, |number| healthy(number % 5)).await;

    let beside = send(&gateway, 10, 6000, HOLD, |number| healthy(number % 5));
    match story {
        Story::Pause => {
            let pause = world.roll(1000..=HOLD - 1000);
            world.inflict(FaultKind::BackendPause, None, pause);
            send(&gateway, 100, pause + 3000, HOLD, healthy).await;
        }
        Story::ThreeTimesCapacity => {
            let many = |number| actor(HEALTHY_SPACE, "many", number);
            (0..3000).for_each(|number| _ = gateway.deployment.platform.start(&many(number)));
            send(&gateway, 600, 5000, 1500, many).await;
        }
        Story::NameFlood => {
            let space = [HEALTHY_SPACE, "invented"][world.roll(0..=1) as usize];
            tokio::join!(beside, send(&gateway, 300, 6000, HOLD, |n| actor(space, MISSING, n)));
        }
        Story::HungSpace => {
            tokio::join!(beside, send(&gateway, 300, 6000, HOLD, |n| actor(HUNG_SPACE, "n", n)));
        }
        Story::Faults | Story::Sleep | Story::Room | Story::SharedNeeds | Story::Tunnels => {
            unreachable!("it has a scenario of its own")
        }
    }
    sleep(ms(3 * HOLD)).await;
    gateway.deployment.finish()
}

fn actor(space: &str, stem: &str, number: u64) -> ActorId {
    ActorId::from_parts(Some(space), &format!("{stem}{number}")).expect("DNS labels")
}

async fn send(
    gateway: &Arc<Gateway>,
    rate: u64,
    time: Time,
    hold: Time,
    actor: impl Fn(u64) -> ActorId,
) {
    let start = tokio::time::Instant::now();
    for number in 0..rate * time / 1000 {
        tokio::time::sleep_until(start + ms(number * 1000 / rate)).await;
        tokio::spawn(gateway.clone().request(Client::holding(actor(number), hold)));
    }
}
