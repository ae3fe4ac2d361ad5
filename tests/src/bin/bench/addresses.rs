//! Envoy's main thread, which also answers probes, takes note of every new address.

use std::time::Duration;

use rouse_tests::{samples::Samples, wait::ms};
use tokio::time::{Instant, sleep};

use crate::rig::Rig;

const ACTORS: u32 = 10_000;
const ROUNDS: u32 = 5;
/// What the manifests and the Compose file allow.
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn measure() {
    let rig = Rig::start(1).await;
    let gateway = rig.gateway().await;
    let (started, mut probes) = (Instant::now(), Samples::default());
    let visits = (0..ROUNDS * ACTORS).map(|number| format!("spread/n{}", number % ACTORS));
    let probe = async {
        loop {
            let asked = Instant::now();
            assert_eq!(gateway.envoy.admin("/ready").await.trim(), "LIVE");
            probes.add_millis(asked.elapsed());
            sleep(ms(100)).await;
        }
    };
    tokio::select! {
        () = gateway.visit(visits) => {}
        () = probe => {}
    }
    let rate = f64::from(ROUNDS * ACTORS) / started.elapsed().as_secs_f64();
    println!(
        "\n| Actors, each at its own address | Requests per second | /ready (ms) |\n|---|---|---|"
    );
    println!("| {ACTORS} | {rate:.0} | {} |", probes.median_and_range(0));
    assert!(probes.quantile(1.0) < PROBE_TIMEOUT.as_millis() as f64, "a probe would have failed");
}
