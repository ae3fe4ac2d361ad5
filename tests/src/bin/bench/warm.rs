//! Requests to running actors. A shared machine's speed drifts from second to second, so each
//! variant runs at the same time as plain Envoy, on the same core, and their CPU times are compared.

use std::{process::Command, time::Duration};

use rouse_tests::{
    client::sum_samples, envoy::Envoy, ports::Port, process::Process, samples::Samples,
    stack::bootstrap_for, wait::ms,
};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::time::sleep;

use crate::{
    load::{CONNECTIONS, FIXED_RATE, Load},
    rig::Rig,
    variants::{self, Design, Variant},
};

const STATS: &str = "/stats?filter=http.clients.downstream_rq_.xx";
const ROUND: Duration = ms(1500);

#[derive(Default)]
struct Figures {
    /// Plain Envoy's CPU for each request in the same round, divided by its own.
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
    variant: Variant,
    envoy: Envoy,
    load: Load,
    wrk: Process,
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
        if variant.has_sleep { &self.rig_with_sleep } else { &self.rig }
    }

    async fn enter(&self, variant: Variant) -> Contender {
        let rig = self.rig_for(&variant);
        let bootstrap = bootstrap_for(&rig.replicas, &variant.flags()).await;
        let bootstrap =
            variant.shape(bootstrap, rig.actor.port.address, self.ext_proc.1.address).await;
        run_on(&self.envoy_core);
        let envoy = bootstrap.start().await;
        run_on(&self.other_cores);
        let Variant { actors, body_bytes, .. } = variant;
        let load =
            Load { address: envoy.address, target: variant.target().leak(), actors, body_bytes };
        let mut contender = Contender { variant, envoy, wrk: load.saturate(), load };
        // An actor's first request makes its record, and may resume it. The rounds begin once every
        // actor has had a second one.
        sleep(ms(1000)).await;
        while contender.usage().await.0 < 2 * actors as u64 {
            sleep(ms(1000)).await;
        }
        contender.wrk.freeze();
        contender
    }

    async fn compare(&self, variant: Variant, rounds: u32) -> Figures {
        let plain = Variant { body_bytes: variant.body_bytes, ..variants::PLAIN };
        let (mut plain, mut own) = (self.enter(plain).await, self.enter(variant).await);
        let server = match variant.design {
            Design::ExtProc => &self.ext_proc.0,
            _ => &self.rig_for(&variant).replicas[0].process,
        };
        let mut figures = Figures::default();
        for _ in 0..rounds {
            let (before, server_before) =
                ([plain.usage().await, own.usage().await], server.cpu_time());
            [&mut plain, &mut own].into_iter().for_each(|one| one.wrk.thaw());
            sleep(ROUND).await;
            [&mut plain, &mut own].into_iter().for_each(|one| one.wrk.freeze());
            sleep(ms(20)).await;
            let after = [plain.usage().await, own.usage().await];
            let micros_each = |cpu: Duration, at: usize| {
                cpu.as_secs_f64() * 1e6 / (after[at].0 - before[at].0) as f64
            };
            let [yardstick, cpu] = [0, 1].map(|at| micros_each(after[at].1 - before[at].1, at));
            figures.share.add(yardstick / cpu);
            figures.envoy_cpu.add(cpu);
            figures.server_cpu.add(micros_each(server.cpu_time().saturating_sub(server_before), 1));

            let latencies = own.load.at_fixed_rate(ms(500)).await;
            figures.p50.add(latencies.value_at_quantile(0.5) as f64 / 1000.0);
            figures.p99.add(latencies.value_at_quantile(0.99) as f64 / 1000.0);
        }
        figures
    }
}

impl Contender {
    /// The requests that it has served, and its CPU time.
    async fn usage(&self) -> (u64, Duration) {
        let (cpu, stats) = (self.envoy.process.cpu_time(), self.envoy.admin(STATS).await);
        let count = |class| sum_samples(&stats, &format!("http.clients.downstream_rq_{class}"));
        assert_eq!([count("4xx"), count("5xx")], [Some(0.0); 2], "{} failed", self.variant.name);
        (count("2xx").expect("a count") as u64, cpu)
    }
}

pub async fn measure(rounds: u32, only: &[String]) -> Vec<(&'static str, Samples)> {
    let (arena, mut shares) = (Arena::start().await, Vec::new());
    println!(
        "\nMedians (and ranges) of {rounds} rounds; {CONNECTIONS} connections; latency at {FIXED_RATE} requests a second.\n"
    );
    println!(
        "| Variant | Share of plain | Envoy CPU (µs) | Server CPU (µs) | p50 (ms) | p99 (ms) |"
    );
    println!("|---|---|---|---|---|---|");
    for variant @ Variant { name, .. } in variants::ALL {
        let is_whole_name = |text: &str| variants::ALL.iter().any(|one| one.name == text);
        let selects = |text: &String| name == text || (!is_whole_name(text) && name.contains(text));
        if !only.is_empty() && !only.iter().any(selects) {
            continue;
        }
        let Figures { share, envoy_cpu, server_cpu, p50, p99 } =
            arena.compare(*variant, rounds).await;
        let [envoy_cpu, server_cpu, p50, p99] =
            [envoy_cpu, server_cpu, p50, p99].map(|all| all.median());
        let range = share.median_and_range(2);
        println!("| {name} | {range} | {envoy_cpu:.0} | {server_cpu:.0} | {p50:.2} | {p99:.2} |");
        shares.push((*name, share));
    }
    shares
}
