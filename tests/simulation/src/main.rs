//! `make simulate`: runs many seeds, or shows one.

use std::{process::ExitCode, thread};

use clap::Parser;
use rouse_simulation::{Sabotage, StoryKind, check, run};

#[derive(Parser)]
struct Flags {
    /// How many seeds to run, from 0
    #[arg(long, default_value = "100000")]
    seeds: u64,
    /// Run this seed alone, and print its history
    #[arg(long)]
    seed: Option<u64>,
    /// Run only the seeds of one kind of story
    #[arg(long)]
    only: Option<StoryKind>,
    /// Put a known mistake in
    #[arg(long)]
    sabotage: Option<Sabotage>,
}

fn main() -> ExitCode {
    let Flags { seeds, seed, only, sabotage } = Flags::parse();
    if let Some(seed) = seed {
        println!("{:#?}", run(seed, sabotage));
    }
    let seeds = seed
        .map_or(0..seeds, |seed| seed..seed + 1)
        .filter(move |seed| only.is_none_or(|kind| kind == StoryKind::of(*seed)));
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let run_share = |share| {
        let own = seeds.clone().skip(share).step_by(threads);
        own.filter_map(|seed| Some((seed, check(&run(seed, sabotage)).err()?))).collect::<Vec<_>>()
    };
    let mut failures: Vec<_> = thread::scope(|scope| {
        let shares: Vec<_> =
            (0..threads).map(|share| scope.spawn(move || run_share(share))).collect();
        shares.into_iter().flat_map(|share| share.join().expect("no seed panics")).collect()
    });
    failures.sort_by_key(|(seed, _)| *seed);

    for (seed, violation) in failures.iter().take(10) {
        println!("seed {seed}: {violation}");
    }
    println!("{} of {} seeds failed", failures.len(), seeds.count());
    let Some((seed, _)) = failures.first() else { return ExitCode::SUCCESS };
    println!("To see the first again, add `--seed {seed}` to ARGS.");
    ExitCode::FAILURE
}
