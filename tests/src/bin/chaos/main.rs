//! `make chaos`: what each fault costs, and then a long run of seeded faults under load.

mod costs;
mod soak;

use std::{process::ExitCode, time::Duration};

use clap::Parser;

#[derive(Parser)]
struct Flags {
    /// Decides the faults and the load [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// The length of the run under load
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
    if flags.trials > 0 {
        problems += costs::measure(flags.trials, &mut rng.fork()).await;
    }
    problems += soak::run(flags.duration, &mut rng).await;
    if problems == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
