//! The real flight and lease logic on virtual time, among simulated replicas, networks and
//! faults. One seed decides everything, so a failure can be run again.

mod backend;
mod history;
mod invariants;
mod life;
mod scenario;
mod store;
mod world;

pub use self::{
    history::History,
    invariants::{Violation, check},
    world::{Limits, World},
};

/// A known mistake, put in on purpose to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Sabotage {
    /// A request that joins a resume inherits the first waiter's deadline
    SharedDeadline,
    /// A release frees the lease whoever owns it
    UncheckedRelease,
    /// A starting replica frees every lease that it finds
    BlindReclaim,
}

pub fn run(seed: u64, sabotage: Option<Sabotage>) -> History {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().expect("a runtime");
    runtime.block_on(scenario::play(seed, sabotage))
}
