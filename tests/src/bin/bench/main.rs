//! `make bench`. docs/performance.md gives the method and the current figures.

mod addresses;
mod chart;
mod cold;
mod compare;
mod containers;
mod floor;
mod kubernetes;
mod kubernetes_calls;
mod load;
mod memory;
mod meshes;
mod programs;
mod rig;
mod sleep;
mod stubs;
mod swaps;
mod tcp;
mod tunnels;
mod variants;
mod warm;

use std::{net::SocketAddr, path::PathBuf};

use clap::{Parser, ValueEnum};

use self::compare::Build;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Requests to running actors
    Warm,
    /// Wakes per second, and what each costs
    Cold,
    /// The time to release a waiter, on the holder and on a follower
    Waiters,
    /// Memory for held requests
    Held,
    /// Memory for a million names
    Names,
    /// Memory for held uploads
    Uploads,
    /// Probes, while 10,000 actors have an address each
    Addresses,
    /// When actors sleep, and what awake ones cost
    Sleep,
    /// The time that Rouse adds to a program's start
    Starts,
    /// Swaps under `max_awake`
    Swaps,
    /// Many programs that fall idle together
    Crowds,
    /// What `rouse run` costs at rest, and with a large file
    Programs,
    /// Docker containers
    Containers,
    /// Bulk transfer through `--tcp`
    Tcp,
    /// Watched WebSockets and TCP connections, and wakes through them
    Tunnels,
    /// Cycles of sleep and wake behind a control plane that is late
    Meshes,
    /// Workloads on a cluster, which `make bench-kubernetes` provides
    Kubernetes,
    /// Calls between Services on that cluster
    KubernetesCalls,
}

#[derive(Parser)]
struct Flags {
    /// [default: all but the two for Kubernetes]
    parts: Vec<Part>,
    /// A folder with another build's `rouse` and its filter's modules. The parts warm, cold, waiters,
    /// addresses, starts, swaps and crowds then run both builds, and print ratios
    #[arg(long, value_name = "FOLDER", value_parser = folder_of_build)]
    against: Option<PathBuf>,
    /// How often each warm variant is measured
    #[arg(long, default_value = "7", value_parser = clap::value_parser!(u32).range(1..=20))]
    rounds: u32,
    /// The warm part runs only the variant of this name, or else those whose names have this text;
    /// repeatable
    #[arg(long)]
    only: Vec<String>,
    /// Draw the warm results in this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    /// Be the ext_proc server, which has a process of its own as the coordinator has
    #[arg(long, hide = true)]
    ext_proc: Option<SocketAddr>,
    /// Be a program that serves on this port
    #[arg(long, hide = true)]
    program: Option<u16>,
}

fn folder_of_build(text: &str) -> Result<PathBuf, String> {
    let folder = std::path::absolute(text).map_err(|error| error.to_string())?;
    let missing =
        ["rouse", "rouse_filter.wasm"].into_iter().find(|name| !folder.join(name).is_file());
    missing.map_or(Ok(folder), |name| Err(format!("it has no `{name}`")))
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let flags = Flags::parse();
    if let Some(port) = flags.program {
        return stubs::program(port).expect("the port is free");
    }
    if let Some(address) = flags.ext_proc {
        let _server = stubs::ext_proc(address);
        return std::future::pending().await;
    }
    let wants = |part| flags.parts.is_empty() || flags.parts.contains(&part);
    let other = flags.against.clone().map(|folder| Build(Some(folder)));
    let builds: Vec<_> = [Build(None)].into_iter().chain(other).collect();
    if wants(Part::Cold) {
        cold::measure_many(&builds).await;
    }
    if wants(Part::Waiters) {
        cold::measure_single(&builds).await;
    }
    if wants(Part::Held) {
        memory::measure_held().await;
    }
    if wants(Part::Names) {
        memory::measure_names().await;
    }
    if wants(Part::Uploads) {
        memory::measure_uploads().await;
    }
    if wants(Part::Addresses) {
        addresses::measure(&builds).await;
    }
    if wants(Part::Sleep) {
        sleep::measure().await;
    }
    if wants(Part::Starts) {
        programs::measure_starts(&builds).await;
    }
    if wants(Part::Swaps) {
        swaps::measure(&builds).await;
    }
    if wants(Part::Crowds) {
        swaps::measure_crowds(&builds).await;
    }
    if wants(Part::Programs) {
        programs::measure().await;
    }
    if wants(Part::Containers) {
        containers::measure().await;
    }
    if wants(Part::Tcp) {
        tcp::measure().await;
    }
    if wants(Part::Tunnels) {
        tunnels::measure().await;
    }
    if wants(Part::Meshes) {
        meshes::measure().await;
    }
    if flags.parts.contains(&Part::Kubernetes) {
        kubernetes::measure().await;
    }
    if flags.parts.contains(&Part::KubernetesCalls) {
        kubernetes_calls::measure().await;
    }
    // Last, because it confines this process to some of the cores.
    if wants(Part::Warm) {
        let shares = warm::measure(&builds, flags.rounds, &flags.only).await;
        if let Some(path) = flags.chart {
            std::fs::write(path, chart::draw(&shares)).expect("--chart can be written");
        }
    }
    let module = std::fs::metadata(rouse_tests::process::filter_module()).expect("the module");
    println!("\nThe filter module has {} kB.", module.len() / 1000);
}
