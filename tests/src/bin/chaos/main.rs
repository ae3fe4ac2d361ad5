//! `make chaos`: what each fault and each overload costs, and then a long run of seeded faults under load.

mod costs;
mod overload;
mod programs;
mod soak;

use std::{process::ExitCode, time::Duration};

use clap::{Parser, ValueEnum};
use soak::Sleeper;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Each fault by itself
    Costs,
    /// A backend that is paused or flooded, and bad tenants
    Overload,
    /// Seeded faults under load, while Rouse puts to sleep actors that know nothing of 421
    Soak,
    /// The same, while the platform suspends and moves its actors unasked
    Moves,
    /// `rouse run` under load, while its coordinator, keepers and programs fail and its file changes
    Programs,
}

#[derive(Parser)]
struct Flags {
    /// [default: all of them]
    parts: Vec<Part>,
    /// Decides the faults and the load [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// The length of each run under load
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// How often each fault is timed; 0 leaves that out
    #[arg(long, default_value = "15")]
    trials: usize,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let flags = Flags::parse();
    let seed = flags.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    println!("Seed {seed}\n");
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut problems = 0;
    let wants = |part| flags.parts.is_empty() || flags.parts.contains(&part);
    if wants(Part::Costs) && flags.trials > 0 {
        problems += costs::measure(flags.trials, &mut rng.fork()).await;
    }
    if wants(Part::Overload) {
        problems += overload::measure().await;
    }
    for (part, sleeper) in [(Part::Soak, Sleeper::Rouse), (Part::Moves, Sleeper::Platform)] {
        if wants(part) {
            problems += soak::run(sleeper, flags.duration, &mut rng).await;
        }
    }
    if wants(Part::Programs) {
        problems += programs::run(flags.duration, &mut rng).await;
    }
    if problems == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
