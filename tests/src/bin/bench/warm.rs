//! Requests to running actors. A shared machine's speed drifts from second to second, so each
//! variant runs at the same time as plain Envoy, on the same core, and their CPU times are compared.

use std::{process::Command, time::Duration};

use futures_util::future::join_all;
use rouse_tests::{
    client::sum_samples, envoy::Envoy, ports::Port, process::Process, samples::Samples,
    stack::bootstrap_for, wait::ms,
};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::time::sleep;

use crate::{
    compare::{Build, start_each},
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

/// The coordinators of one build.
struct Coordinators {
    without_sleep: Rig,
    with_sleep: Rig,
}

impl Coordinators {
    async fn start() -> Self {
        let with_sleep = Rig::start_with(1, &["--idle=1h"]).await;
        Self { without_sleep: Rig::start(1).await, with_sleep }
    }

    fn rig_for(&self, variant: &Variant) -> &Rig {
        if variant.has_sleep { &self.with_sleep } else { &self.without_sleep }
    }
}

struct Arena<'a> {
    builds: &'a [Build],
    /// The coordinators of each build.
    coordinators: Vec<Coordinators>,
    ext_proc: (Process, Port),
    envoy_core: CpuSet,
    other_cores: CpuSet,
}

impl<'a> Arena<'a> {
    async fn start(builds: &'a [Build]) -> Self {
        let (envoy_core, other_cores) = split_cores();
        run_on(&other_cores);
        let (mut server, port) =
            (Command::new(std::env::current_exe().expect("a path")), Port::free());
        server.arg(format!("--ext-proc={port}"));
        Self {
            builds,
            coordinators: start_each(builds, Coordinators::start).await,
            ext_proc: (Process::start(server), port),
            envoy_core,
            other_cores,
        }
    }

    /// Starts an Envoy for a variant, with the config and the filter of the build at `side`.
    async fn enter(&self, variant: Variant, side: usize) -> Contender {
        let rig = self.coordinators[side].rig_for(&variant);
        let bootstrap =
            self.builds[side].runs(bootstrap_for(&rig.replicas, &variant.flags())).await;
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

    /// Returns the figures of each build that has the variant. They all run at once, with plain Envoy.
    async fn compare(&self, variant: Variant, rounds: u32) -> Vec<Figures> {
        let plain = Variant { body_bytes: variant.body_bytes, ..variants::PLAIN };
        let (mut all, mut servers) = (vec![self.enter(plain, 0).await], Vec::new());
        let is_compared =
            variant.design == Design::Rouse && !variant.watches_tunnels && variant.actors == 1;
        for side in 0..if is_compared { self.builds.len() } else { 1 } {
            all.push(self.enter(variant, side).await);
            servers.push(match variant.design {
                Design::ExtProc => &self.ext_proc.0,
                _ => &self.coordinators[side].rig_for(&variant).replicas[0].process,
            });
        }
        let mut figures: Vec<_> = servers.iter().map(|_| Figures::default()).collect();
        for _ in 0..rounds {
            run_round(&mut all, &servers, &mut figures).await;
        }
        figures
    }
}

/// Loads every contender for one round. The first is plain Envoy, and each of the others has a server
/// and figures.
async fn run_round(all: &mut [Contender], servers: &[&Process], figures: &mut [Figures]) {
    let servers_before: Vec<_> = servers.iter().map(|server| server.cpu_time()).collect();
    let before = join_all(all.iter().map(Contender::usage)).await;
    all.iter_mut().for_each(|one| one.wrk.thaw());
    sleep(ROUND).await;
    all.iter_mut().for_each(|one| one.wrk.freeze());
    sleep(ms(20)).await;
    let after = join_all(all.iter().map(Contender::usage)).await;
    let micros_each =
        |cpu: Duration, at: usize| cpu.as_secs_f64() * 1e6 / (after[at].0 - before[at].0) as f64;
    let envoy_cpu = |at: usize| micros_each(after[at].1 - before[at].1, at);
    for (side, figures) in figures.iter_mut().enumerate() {
        let server_cpu = servers[side].cpu_time().saturating_sub(servers_before[side]);
        figures.share.add(envoy_cpu(0) / envoy_cpu(side + 1));
        figures.envoy_cpu.add(envoy_cpu(side + 1));
        figures.server_cpu.add(micros_each(server_cpu, side + 1));
    }
    for (own, figures) in all[1..].iter().zip(figures) {
        let latencies = own.load.at_fixed_rate(ms(500)).await;
        figures.p50.add(latencies.value_at_quantile(0.5) as f64 / 1000.0);
        figures.p99.add(latencies.value_at_quantile(0.99) as f64 / 1000.0);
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

pub async fn measure(
    builds: &[Build],
    rounds: u32,
    only: &[String],
) -> Vec<(&'static str, Samples)> {
    let (arena, mut shares) = (Arena::start(builds).await, Vec::new());
    println!(
        "\nMedians (and ranges) of {rounds} rounds; {CONNECTIONS} connections; latency at {FIXED_RATE} requests a second.\n"
    );
    let (head, rule) = match builds.len() {
        1 => ("", ""),
        _ => (" The other build's share | Ratio |", "---|---|"),
    };
    println!(
        "| Variant | Share of plain | Envoy CPU (µs) | Server CPU (µs) | p50 (ms) | p99 (ms) |{head}"
    );
    println!("|---|---|---|---|---|---|{rule}");
    for variant @ Variant { name, .. } in variants::ALL {
        let is_whole_name = |text: &str| variants::ALL.iter().any(|one| one.name == text);
        let selects = |text: &String| name == text || (!is_whole_name(text) && name.contains(text));
        if !only.is_empty() && !only.iter().any(selects) {
            continue;
        }
        let mut sides = arena.compare(*variant, rounds).await.into_iter();
        let Figures { share, envoy_cpu, server_cpu, p50, p99 } = sides.next().expect("this build");
        let other = sides.next().map(|Figures { share: other, .. }| {
            format!(" {} | {:.2} |", other.median_and_range(2), share.median() / other.median())
        });
        let [envoy_cpu, server_cpu, p50, p99] =
            [envoy_cpu, server_cpu, p50, p99].map(|all| all.median());
        let range = share.median_and_range(2);
        println!(
            "| {name} | {range} | {envoy_cpu:.0} | {server_cpu:.0} | {p50:.2} | {p99:.2} |{}",
            other.unwrap_or_default()
        );
        shares.push((*name, share));
    }
    shares
}
