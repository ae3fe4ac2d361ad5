//! Envoy's main thread, which also answers probes, takes note of every new address.

use std::{cell::OnceCell, time::Duration};

use rouse_tests::{samples::Samples, wait::ms};
use tokio::time::{Instant, sleep};

use crate::{
    compare::{Build, Figure, print_head},
    rig::Rig,
};

const ACTORS: u32 = 10_000;
/// Each actor gets this many requests in a round, which has an Envoy of its own.
const VISITS: u32 = 2;
const ROUNDS: usize = 3;
/// What the manifests and the Compose file allow.
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn measure(builds: &[Build]) {
    let mut stall = Figure::new("The longest wait for `/ready` (ms)", 0, builds);
    let mut rate = Figure::new("Requests a second", 0, builds);
    for _ in 0..ROUNDS {
        for (side, build) in builds.iter().enumerate() {
            let (longest, per_second) = build.runs(visit_all("spread")).await;
            assert!(longest < PROBE_TIMEOUT.as_millis() as f64, "a probe would have failed");
            stall.builds[side].add(longest);
            rate.builds[side].add(per_second);
        }
        // These actors all have the same address.
        let (longest, per_second) = visit_all("cached").await;
        stall.add_to_floor(longest);
        rate.add_to_floor(per_second);
    }
    print_head("10,000 actors, each at its own address", builds);
    [stall, rate].iter().for_each(Figure::print);
}

/// Returns the longest that a probe took in milliseconds, and the requests in a second.
async fn visit_all(space: &str) -> (f64, f64) {
    let rig = Rig::start(1).await;
    let gateway = rig.gateway().await;
    let (started, mut probes, took) = (Instant::now(), Samples::default(), OnceCell::new());
    let visits = async {
        gateway
            .visit((0..VISITS * ACTORS).map(|number| format!("{space}/n{}", number % ACTORS)))
            .await;
        took.get_or_init(|| started.elapsed());
    };
    let probe = async {
        while took.get().is_none() {
            let asked = Instant::now();
            assert_eq!(gateway.envoy.admin("/ready").await.trim(), "LIVE");
            probes.add_millis(asked.elapsed());
            sleep(ms(100)).await;
        }
    };
    tokio::join!(visits, probe);
    let took = took.get().expect("the visits have ended");
    (probes.quantile(1.0), f64::from(VISITS * ACTORS) / took.as_secs_f64())
}
