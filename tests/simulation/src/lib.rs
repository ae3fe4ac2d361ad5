//! The real core on virtual time, among simulated replicas, networks and faults. One seed decides
//! everything, so a failure can be run again.

#[allow(dead_code, reason = "replays are not simulated")]
#[path = "../../../filter/src/activity.rs"]
mod activity;
mod backend;
mod gateway;
mod history;
mod invariants;
mod life;
mod overload;
mod platform;
mod replica;
mod scenario;
mod server;
mod sleep;
mod store;
mod world;

// What `activity` takes from the rest of the filter.
use foldhash as tables;

pub use self::{
    gateway::{Client, Gateway},
    history::{History, Limits, Stopping, Story, ms},
    invariants::{Violation, check},
    sleep::interruption::{Interruption, Loss},
    world::{Sabotage, World},
};

/// One seed in this many is a story of overload, which takes far longer to run.
const OVERLOAD_EVERY: u64 = 40;
const SLEEP_EVERY: u64 = 3;

type Millis = history::Time;

pub fn run(seed: u64, sabotage: Option<Sabotage>) -> History {
    let runtime = virtual_time();
    if seed.is_multiple_of(OVERLOAD_EVERY) {
        let story = Story::OVERLOADS[(seed / OVERLOAD_EVERY) as usize % Story::OVERLOADS.len()];
        runtime.block_on(overload::play(seed, story, sabotage))
    } else if seed.is_multiple_of(SLEEP_EVERY) {
        runtime.block_on(sleep::play(seed, sabotage.filter(|sabotage| sabotage.is_of_sleep())))
    } else {
        runtime.block_on(scenario::play(seed, sabotage))
    }
}

fn virtual_time() -> tokio::runtime::Runtime {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().expect("a runtime")
}
