//! Resident memory, of processes that were started for the one measurement.

use futures_util::future::join_all;
use rouse_tests::{stack::envoy_for, wait::ms};
use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    time::{sleep, timeout},
};

use crate::rig::{Gateway, Rig};

/// The coordinator's and Envoy's, in kB.
fn resident(rig: &Rig, gateway: &Gateway) -> [f64; 2] {
    [&rig.replicas[0].process, &gateway.envoy.process]
        .map(|process| process.resident_bytes() as f64 / 1000.0)
}

pub async fn measure_held() {
    println!(
        "\n| Held requests | Actors | Lost | Coordinator (kB each) | Envoy (kB each) |\n|---|---|---|---|---|"
    );
    for (requests, actors) in [(1000, 10), (10_000, 100), (1000, 1000), (10_000, 10_000)] {
        let rig = Rig::start(1).await;
        let gateway = rig.gateway().await;
        gateway.visit((0..200).map(|number| format!("cold/warm-up-{number}"))).await;
        let before = resident(&rig, &gateway);

        let actor = |request: usize| format!("held/n{}", request * actors / requests);
        let mut calls = Vec::new();
        for request in 0..requests {
            calls.push(gateway.envoy.get(&actor(request)).path("/once").start());
            if calls.len() % 100 == 0 {
                rig.replicas[0].until_metric("rouse_waiters", calls.len()).await;
            }
        }
        // Long enough for renewals and lookups to have run too.
        sleep(ms(3000)).await;
        let after = resident(&rig, &gateway);

        // A few at a time, since each takes a second descriptor in Envoy and in this process.
        let (mut calls, mut lost) = (calls.into_iter(), 0);
        for batch in (0..requests).step_by(1000) {
            let mut released: Vec<_> = (batch..batch + 1000).map(actor).collect();
            released.dedup();
            released.iter().for_each(|actor| rig.backend.release(actor));
            for call in calls.by_ref().take(1000) {
                lost += usize::from(!call.await.is_ok_and(|reply| reply.status == 200));
            }
        }
        let [coordinator, envoy] =
            [0, 1].map(|index| (after[index] - before[index]) / requests as f64);
        println!("| {requests} | {actors} | {lost} | {coordinator:.1} | {envoy:.1} |");
    }
}

pub async fn measure_names() {
    let rig = Rig::start(1).await;
    let gateway = rig.gateway().await;
    println!("\n| Distinct names | Coordinator (MB) | Envoy (MB) |\n|---|---|---|");
    let mut visited = 0;
    for names in [0, 100_000, 250_000, 500_000, 750_000, 1_000_000] {
        let space =
            |number: usize| ["cached", "cold"].get(number % 10).copied().unwrap_or("unknown");
        gateway.visit((visited..names).map(|number| format!("{}/n{number}", space(number)))).await;
        visited = names;
        let [coordinator, envoy] = resident(&rig, &gateway).map(|kilobytes| kilobytes / 1000.0);
        println!("| {names} | {coordinator:.0} | {envoy:.0} |");
    }
}

pub async fn measure_uploads() {
    const UPLOADS: usize = 800;
    println!(
        "\n| {UPLOADS} uploads of 2 MB at once, under 256 MiB | Held | Envoy's growth (MB) |\n|---|---|---|"
    );
    let body = vec![b'x'; 2_000_000];
    for (kind, framing) in [
        ("With a length", "content-length: 2000000\r\n\r\n"),
        ("Chunked", "transfer-encoding: chunked\r\n\r\n1e8480\r\n"),
    ] {
        let rig = Rig::start(1).await;
        let envoy = envoy_for(&rig.replicas, &["--hold=60s", "--max-memory=256MiB"]).await;
        let before = envoy.process.resident_bytes();
        let mut connections = Vec::new();
        for number in 0..UPLOADS {
            let mut tcp = TcpStream::connect(envoy.address).await.expect("a connection");
            let head =
                format!("PUT / HTTP/1.1\r\nhost: n{}.held.localhost\r\n{framing}", number % 10);
            tcp.write_all(head.as_bytes()).await.expect("the head is sent");
            connections.push(tcp);
        }
        // A refused upload is cut off, and a held one blocks.
        join_all(connections.iter_mut().map(|tcp| timeout(ms(3000), tcp.write_all(&body)))).await;
        sleep(ms(2000)).await;
        let growth = (envoy.process.peak_resident_bytes() - before) / 1_000_000;
        println!("| {kind} | {} | {growth} |", rig.replicas[0].waiters().await);
    }
}
