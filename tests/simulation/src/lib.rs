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
#[path = "../../../filter/src/probe_series.rs"]
mod probe_series;
mod replica;
mod room;
mod scenario;
mod server;
mod sleep;
mod store;
#[allow(dead_code, reason = "tunnels are neither closed by their ends nor made of TCP here")]
#[path = "../../../filter/src/tunnels.rs"]
mod tunnel_table;
mod tunnels;
#[allow(dead_code, reason = "a closed counter is found by trying it here")]
#[path = "../../../filter/src/use_counter.rs"]
mod use_counter;
mod world;

// The filter's files take their hash tables from this path.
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
const ROOM_EVERY: u64 = 12;

/// The kinds of story that a seed can choose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum StoryKind {
    Faults,
    Sleep,
    Room,
    SharedNeeds,
    Tunnels,
    Overload,
}

impl StoryKind {
    pub fn of(seed: u64) -> Self {
        match seed {
            _ if seed.is_multiple_of(OVERLOAD_EVERY) => Self::Overload,
            _ if seed.is_multiple_of(SLEEP_EVERY) => Self::Sleep,
            _ if seed % ROOM_EVERY == 1 => Self::Room,
            _ if seed % ROOM_EVERY == 7 => Self::SharedNeeds,
            _ if seed % ROOM_EVERY == 5 => Self::Tunnels,
            _ => Self::Faults,
        }
    }
}

pub fn run(seed: u64, sabotage: Option<Sabotage>) -> History {
    let runtime = virtual_time();
    let kind = StoryKind::of(seed);
    let sabotage = sabotage.filter(|sabotage| sabotage.story_kind() == kind);
    match kind {
        StoryKind::Overload => {
            let story = Story::OVERLOADS[(seed / OVERLOAD_EVERY) as usize % Story::OVERLOADS.len()];
            runtime.block_on(overload::play(seed, story, sabotage))
        }
        StoryKind::Sleep => runtime.block_on(sleep::play(seed, sabotage)),
        StoryKind::Room => runtime.block_on(room::play(seed, sabotage)),
        StoryKind::SharedNeeds => runtime.block_on(room::play_shared_needs(seed, sabotage)),
        StoryKind::Tunnels => runtime.block_on(tunnels::play(seed, sabotage)),
        StoryKind::Faults => runtime.block_on(scenario::play(seed, sabotage)),
    }
}

fn virtual_time() -> tokio::runtime::Runtime {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().expect("a runtime")
}
