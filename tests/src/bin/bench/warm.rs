//! Requests to running actors. Rounds are interleaved, and each run has a fresh Envoy.

use std::{process::Command, time::Duration};

use rouse_tests::{
    ports::Port, process::Process, samples::Samples, stack::bootstrap_for, wait::ms,
};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{
    load::{CONNECTIONS, FIXED_RATE, Load},
    rig::Rig,
    variants::{self, Design},
};

#[derive(Default)]
struct Figures {
    rate: Samples,
    /// Of plain Envoy's rate in the same round.
    share: Samples,
    envoy_cpu: Samples,
    helper_cpu: Samples,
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

pub async fn measure(
    rounds: u32,
    run_time: Duration,
    only: &[String],
) -> Vec<(&'static str, Samples)> {
    let (envoy_core, other_cores) = split_cores();
    run_on(&other_cores);
    let (rig, ext_proc_port) = (Rig::start(1).await, Port::free());
    let mut ext_proc = Command::new(std::env::current_exe().expect("this program"));
    ext_proc.arg(format!("--ext-proc={ext_proc_port}"));
    let ext_proc = Process::start(ext_proc);

    let is_wanted = |name: &str| only.is_empty() || only.iter().any(|text| name.contains(text));
    let wanted =
        variants::ALL.iter().enumerate().filter(|(index, v)| *index == 0 || is_wanted(v.name));
    let mut results: Vec<_> = wanted.map(|(_, variant)| (variant, Figures::default())).collect();
    for _ in 0..rounds {
        let mut plain_rate = None;
        for (variant, figures) in &mut results {
            let mut bootstrap = bootstrap_for(&rig.replicas, &[]).await;
            bootstrap = bootstrap.edit(|config| {
                variant.shape(config, rig.actor.port.address, ext_proc_port.address)
            });
            run_on(&envoy_core);
            let envoy = bootstrap.start().await;
            run_on(&other_cores);
            let load =
                Load { address: envoy.address, space: variant.space, actors: variant.actors };
            // For connections, routes and V8's optimizing compiler.
            load.saturate(ms(if variant.actors > 1 { 5000 } else { 2000 })).await;

            let helper = if variant.design == Design::ExtProc {
                &ext_proc
            } else {
                &rig.replicas[0].process
            };
            let cpu_before = [&envoy.process, helper].map(Process::cpu_time);
            let (requests, time) = load.saturate(run_time).await;
            let micros_each = |cpu: Duration| cpu.as_secs_f64() * 1e6 / f64::from(requests);
            figures.envoy_cpu.add(micros_each(envoy.process.cpu_time() - cpu_before[0]));
            figures.helper_cpu.add(micros_each(helper.cpu_time() - cpu_before[1]));
            let rate = f64::from(requests) / time.as_secs_f64();
            figures.rate.add(rate);
            figures.share.add(rate / *plain_rate.get_or_insert(rate));

            let latencies = load.at_fixed_rate(run_time / 2).await;
            figures.p50.add(latencies.value_at_quantile(0.5) as f64 / 1000.0);
            figures.p99.add(latencies.value_at_quantile(0.99) as f64 / 1000.0);
        }
    }

    println!(
        "\nMedians (and ranges) of {rounds} rounds; {CONNECTIONS} connections; latency at {FIXED_RATE} requests a second.\n"
    );
    println!(
        "| Variant | Requests per second | Share of plain | Envoy CPU (µs) | Server CPU (µs) | p50 (ms) | p99 (ms) |"
    );
    println!("|---|---|---|---|---|---|---|");
    for (variant, Figures { rate, share, envoy_cpu, helper_cpu, p50, p99 }) in &results {
        let (name, rate, share) =
            (variant.name, rate.median_and_range(0), share.median_and_range(2));
        let [envoy_cpu, helper_cpu, p50, p99] =
            [envoy_cpu, helper_cpu, p50, p99].map(Samples::median);
        println!(
            "| {name} | {rate} | {share} | {envoy_cpu:.1} | {helper_cpu:.0} | {p50:.2} | {p99:.2} |"
        );
    }
    results.into_iter().map(|(variant, figures)| (variant.name, figures.share)).collect()
}
