//! `make bench`. docs/performance.md gives the method and the current figures.

mod addresses;
mod chart;
mod cold;
mod containers;
mod kubernetes;
mod kubernetes_calls;
mod load;
mod memory;
mod meshes;
mod programs;
mod rig;
mod sleep;
mod stubs;
mod tcp;
mod tunnels;
mod variants;
mod warm;

use std::{net::SocketAddr, path::PathBuf};

use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Requests to running actors
    Warm,
    /// The time to release a waiter, and wakes per second
    Cold,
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
    /// `rouse run` and its programs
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
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let flags = Flags::parse();
    if let Some(address) = flags.ext_proc {
        let _server = stubs::ext_proc(address);
        return std::future::pending().await;
    }
    let wants = |part| flags.parts.is_empty() || flags.parts.contains(&part);
    if wants(Part::Cold) {
        cold::measure().await;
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
        addresses::measure().await;
    }
    if wants(Part::Sleep) {
        sleep::measure().await;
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
        let shares = warm::measure(flags.rounds, &flags.only).await;
        if let Some(path) = flags.chart {
            std::fs::write(path, chart::draw(&shares)).expect("--chart can be written");
        }
    }
    let module = std::fs::metadata(rouse_tests::process::filter_module()).expect("the module");
    println!("\nThe filter module has {} kB.", module.len() / 1000);
}
