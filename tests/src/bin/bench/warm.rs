//! Requests to running actors. A shared machine's speed drifts from second to second, so the
//! variants all run at once and take short turns at the load.

use std::{process::Command, time::Duration};

use rouse_tests::{
    envoy::Envoy, ports::Port, process::Process, samples::Samples, stack::bootstrap_for, wait::ms,
};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::time::{Instant, sleep};

use crate::{
    load::{CONNECTIONS, FIXED_RATE, Load},
    rig::Rig,
    variants::{self, Design, Variant},
};

const TURN: Duration = ms(80);
const TURNS: u32 = 20;

#[derive(Default)]
struct Figures {
    rate: Samples,
    /// Of plain Envoy's rate in the same round.
    share: Samples,
    envoy_cpu: Samples,
    server_cpu: Samples,
    p50: Samples,
    p99: Samples,
}

/// Envoy gets one core to itself, and everything else shares the others.
fn split_cores() -> (CpuSet, CpuSet) {
    let mut rest = sched_getaffinity(None).expect("this process's cores");
    assert!(rest.count() >= 2, "the benchmark needs two cores");
    let (first, mut envoy) = ((0..CpuSet::MAX_CPU).find(|core| rest.is_set(*core)), CpuSet::new());
    envoy.set(first.expect("a core"));
    rest.unset(first.expect("a core"));
    (envoy, rest)
}

/// Children and new threads inherit it.
fn run_on(cores: &CpuSet) {
    sched_setaffinity(None, cores).expect("the cores can be chosen");
}

struct Contender {
    variant: &'static Variant,
    envoy: Envoy,
    load: Load,
    /// Frozen except during its turns.
    wrk: Process,
    figures: Figures,
}

struct Arena {
    rig: Rig,
    rig_with_sleep: Rig,
    ext_proc: (Process, Port),
    envoy_core: CpuSet,
    other_cores: CpuSet,
}

impl Arena {
    async fn start() -> Self {
        let (envoy_core, other_cores) = split_cores();
        run_on(&other_cores);
        let (mut server, port) =
            (Command::new(std::env::current_exe().expect("a path")), Port::free());
        server.arg(format!("--ext-proc={port}"));
        Self {
            rig: Rig::start(1).await,
            rig_with_sleep: Rig::start_with(1, &["--idle=1h"]).await,
            ext_proc: (Process::start(server), port),
            envoy_core,
            other_cores,
        }
    }

    fn rig_for(&self, variant: &Variant) -> &Rig {
        if variant.design == Design::RouseWithSleep { &self.rig_with_sleep } else { &self.rig }
    }

    async fn enter(&self, variant: &'static Variant) -> Contender {
        let bootstrap = bootstrap_for(&self.rig_for(variant).replicas, variant.flags()).await;
        let bootstrap =
            variant.shape(bootstrap, self.rig.actor.port.address, self.ext_proc.1.address);
        run_on(&self.envoy_core);
        let envoy = bootstrap.start().await;
        run_on(&self.other_cores);
        let load = Load {
            address: envoy.address,
            target: variant.target().leak(),
            actors: variant.actors,
        };
        let mut wrk = load.saturate();
        sleep(ms(if variant.actors > 1 { 6000 } else { 1000 })).await;
        wrk.freeze();
        Contender { variant, envoy, load, wrk, figures: Figures::default() }
    }

    /// The first contender is the yardstick.
    async fn play_round(&self, contenders: &mut [Contender]) {
        let mut before = Vec::new();
        for contender in contenders.iter() {
            before.push((contender.served().await, contender.envoy.process.cpu_time()));
        }
        let mut spent = vec![(Duration::ZERO, Duration::ZERO); contenders.len()];
        for _ in 0..TURNS {
            for (contender, (time, server_cpu)) in contenders.iter_mut().zip(&mut spent) {
                let server = match contender.variant.design {
                    Design::ExtProc => &self.ext_proc.0,
                    _ => &self.rig_for(contender.variant).replicas[0].process,
                };
                let (started, cpu) = (Instant::now(), server.cpu_time());
                contender.wrk.thaw();
                sleep(if contender.variant.actors > 1 { TURN * 4 } else { TURN }).await;
                contender.wrk.freeze();
                *time += started.elapsed();
                // For the requests under way to leave Envoy's core.
                sleep(ms(10)).await;
                *server_cpu += server.cpu_time().saturating_sub(cpu);
            }
        }

        let mut yardstick = None;
        for ((contender, (served, envoy_cpu)), (time, server_cpu)) in
            contenders.iter_mut().zip(before).zip(spent)
        {
            // The requests that were under way at the end of each turn were served outside it.
            let requests = (contender.served().await - served) as f64;
            let rate = (requests - f64::from(TURNS * CONNECTIONS)) / time.as_secs_f64();
            let micros_each = |cpu: Duration| cpu.as_secs_f64() * 1e6 / requests;
            let figures = &mut contender.figures;
            figures.rate.add(rate);
            figures.share.add(rate / *yardstick.get_or_insert(rate));
            figures.envoy_cpu.add(micros_each(contender.envoy.process.cpu_time() - envoy_cpu));
            figures.server_cpu.add(micros_each(server_cpu));
        }
        for Contender { load, figures, .. } in contenders.iter_mut().rev() {
            let latencies = load.at_fixed_rate(ms(500)).await;
            figures.p50.add(latencies.value_at_quantile(0.5) as f64 / 1000.0);
            figures.p99.add(latencies.value_at_quantile(0.99) as f64 / 1000.0);
        }
    }
}

impl Contender {
    async fn served(&self) -> u64 {
        let count =
            async |class| self.envoy.stat(&format!("http.clients.downstream_rq_{class}")).await;
        assert_eq!(
            count("4xx").await + count("5xx").await,
            0,
            "{}: requests failed",
            self.variant.name
        );
        count("2xx").await
    }
}

pub async fn measure(rounds: u32, only: &[String]) -> Vec<(&'static str, Samples)> {
    let arena = Arena::start().await;
    let is_wanted =
        |variant: &&Variant| only.is_empty() || only.iter().any(|text| variant.name.contains(text));
    let (small, large): (Vec<_>, Vec<_>) =
        variants::OTHERS.iter().filter(is_wanted).partition(|v| v.actors == 1);
    // There are file descriptors for only one variant's 10,000 connections at a time.
    let groups = [small].into_iter().chain(large.into_iter().map(|variant| vec![variant]));

    let mut results = Vec::new();
    for group in groups {
        let mut contenders = Vec::new();
        for variant in [&variants::PLAIN].into_iter().chain(group) {
            contenders.push(arena.enter(variant).await);
        }
        for _ in 0..rounds {
            arena.play_round(&mut contenders).await;
        }
        let repeated = usize::from(!results.is_empty());
        results.extend(contenders.into_iter().skip(repeated).map(|c| (c.variant, c.figures)));
    }
    print_table(rounds, &results);
    results.into_iter().map(|(variant, figures)| (variant.name, figures.share)).collect()
}

fn print_table(rounds: u32, results: &[(&Variant, Figures)]) {
    println!(
        "\nMedians (and ranges) of {rounds} rounds; {CONNECTIONS} connections; latency at {FIXED_RATE} requests a second.\n"
    );
    println!(
        "| Variant | Requests per second | Share of plain | Envoy CPU (µs) | Server CPU (µs) | p50 (ms) | p99 (ms) |"
    );
    println!("|---|---|---|---|---|---|---|");
    for (variant, Figures { rate, share, envoy_cpu, server_cpu, p50, p99 }) in results {
        let (name, rate, share) =
            (variant.name, rate.median_and_range(0), share.median_and_range(2));
        let [envoy_cpu, server_cpu, p50, p99] =
            [envoy_cpu, server_cpu, p50, p99].map(Samples::median);
        println!(
            "| {name} | {rate} | {share} | {envoy_cpu:.1} | {server_cpu:.0} | {p50:.2} | {p99:.2} |"
        );
    }
}
