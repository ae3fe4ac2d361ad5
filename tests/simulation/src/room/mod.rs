//! The story in which one replica runs actors that need each other, in groups that are too small for
//! them all. Some starts never end, and workers stall, die and get their replies late.

mod checks;
mod machine;
mod shared_needs;

use std::collections::BTreeMap;

use rouse_core::Group;
use rouse_proto::ActorId;
use tokio::time::sleep;

pub use self::{
    checks::{check, check_shared_needs},
    machine::{ListedLayout, Machine},
    shared_needs::play_shared_needs,
};
use crate::{
    gateway::Gateway,
    history::{FaultKind, History, Layout, Limits, Stopping, Story, Time, ms},
    sleep::Worker,
    world::{Sabotage, World},
};

const BUSY_TIME: Time = 30_000;
/// This is time enough for every actor to have its turn, and too little to outlast a hung start.
const HOLD: Time = 150_000;
const START_TIMEOUT: Time = 200_000;
/// A stream is shorter than the time that a requested drain gives it.
const LONGEST_STREAM: Time = 8000;
/// Actors in this space never become ready.
const HUNG: &str = "hung";

pub async fn play(seed: u64, sabotage: Option<Sabotage>) -> History {
    let mut rng = fastrand::Rng::with_seed(seed);
    let limits = Limits {
        story: Story::Room,
        replicas: 1,
        is_lone: true,
        longest_resume: [20, 600, 3000][rng.usize(..3)],
        route_ttl: [100, 2000, 5000][rng.usize(..3)],
        idle: Some([12_000, 60_000][rng.usize(..2)]),
        stopping: Stopping { longest: [20, 600][rng.usize(..2)], ..Stopping::default() },
        cramped: rng.u8(..6) == 0,
        has_list: true,
        ..Limits::default()
    };
    let world = World::new(rng.u64(..), limits, sabotage);
    let mut layout = if rng.bool() { pairs(&mut rng) } else { any_graph(&mut rng) };
    let actors: Vec<_> = layout.needs.keys().cloned().collect();
    // A hung start would take a cramped replica's only resume slot.
    let hung = if limits.cramped { Vec::new() } else { add_hung_actors(&mut layout, &mut rng) };
    world.history().layout = layout;
    let gateway = Gateway::start(world.clone());
    let workers: Vec<_> = (0..rng.usize(1..=3)).map(|_| Worker::start(&gateway)).collect();
    for actor in hung {
        tokio::spawn(workers[0].clone().request_within(actor, false, 1, 300));
    }

    let faults_in_100_steps = [0, 0, 4, 12][rng.usize(..4)];
    while world.now() < BUSY_TIME {
        let (actor, worker) = (
            actors[rng.usize(..actors.len())].clone(),
            workers[rng.usize(..workers.len())].clone(),
        );
        match (rng.u8(..100) < faults_in_100_steps, rng.u8(..8)) {
            (true, 0) => gateway.deployment.restart_lone_replica(rng.u64(..1000)).await,
            (true, 1) => worker.kill(),
            (true, 2) => gateway.deployment.machine.crash(&actor),
            (true, 3) => world.inflict(FaultKind::BalkySuspends, None, rng.u64(..4000)),
            (true, 4 | 5) => crate::sleep::ask_for_sleep(&gateway.deployment, &actor),
            (true, _) => worker.stall(rng.u64(..8000)),
            (false, 0) => drop(tokio::spawn(worker.request_within(actor, true, 5, HOLD))),
            (false, 1) => {
                drop(tokio::spawn(worker.request_within(actor, false, 5, rng.u64(200..2000))))
            }
            (false, 2) => drop(tokio::spawn(worker.request_within(
                actor,
                false,
                rng.u64(..LONGEST_STREAM),
                HOLD,
            ))),
            (false, _) => {
                drop(tokio::spawn(worker.request_within(actor, false, rng.u64(1..300), HOLD)))
            }
        }
        // Requests often come together, so that their claims race each other.
        let longest_pause = [4, 300, 3000][rng.usize(..3)];
        sleep(ms(rng.u64(..longest_pause))).await;
    }
    sleep(ms(START_TIMEOUT + 10_000)).await;
    gateway.deployment.finish_when_quiet().await
}

fn actor(space: &str, number: usize) -> ActorId {
    ActorId::from_parts(Some(space), &format!("n{number}")).expect("DNS labels")
}

fn group(name: &str, max_awake: usize) -> Group {
    Group { name: name.into(), max_awake }
}

/// Gives four users an app and a database each, in one group or in two.
fn pairs(rng: &mut fastrand::Rng) -> Layout {
    let (shared, each) = (group("all", rng.usize(2..=5)), rng.usize(1..=2));
    let groups =
        if rng.bool() { [shared.clone(), shared] } else { [group("app", each), group("db", each)] };
    let mut layout = Layout::default();
    for (app, db) in (0..4).map(|user| (actor("app", user), actor("db", user))) {
        layout.groups.extend([app.clone(), db.clone()].into_iter().zip(groups.clone()));
        layout.needs.extend([(app, vec![db.clone()]), (db, Vec::new())]);
    }
    layout
}

/// Makes seven actors that need any of those before them. Each limit is about the least that fits.
fn any_graph(rng: &mut fastrand::Rng) -> Layout {
    let (mut needs, mut names) = (BTreeMap::new(), BTreeMap::new());
    let mut closures: Vec<Vec<usize>> = Vec::new();
    for number in 0..7 {
        let direct: Vec<_> = (0..number).filter(|_| rng.u8(..4) == 0).collect();
        let mut all: Vec<_> =
            direct.iter().flat_map(|need| closures[*need].clone()).chain([number]).collect();
        all.sort_unstable();
        all.dedup();
        closures.push(all);
        needs.insert(
            actor("any", number),
            direct.into_iter().map(|need| actor("any", need)).collect(),
        );
        names.extend([Some("red"), Some("blue"), None][rng.usize(..3)].map(|name| (number, name)));
    }
    let spare = rng.usize(..2);
    let limit = |name| {
        let members =
            |all: &Vec<usize>| all.iter().filter(|one| names.get(one) == Some(&name)).count();
        closures.iter().map(members).max().unwrap_or(1) + spare
    };
    let groups =
        names.iter().map(|(number, name)| (actor("any", *number), group(name, limit(name))));
    Layout { groups: groups.collect(), needs }
}

/// Adds up to two actors that never become ready. Returns the ones to ask for, which may need them.
fn add_hung_actors(layout: &mut Layout, rng: &mut fastrand::Rng) -> Vec<ActorId> {
    let Some(group) = layout.groups.values().next().cloned() else { return Vec::new() };
    let add = |number| {
        layout.groups.insert(actor(HUNG, number), group.clone());
        layout.needs.insert(actor("front", number), vec![actor(HUNG, number)]);
        actor(["front", HUNG][number], number)
    };
    (0..2).filter(|_| rng.u8(..3) == 0).map(add).collect()
}
