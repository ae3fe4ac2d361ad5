//! Workloads through Rouse, beside a client that scales up and waits for the EndpointSlice.

use std::{
    sync::atomic::Ordering::SeqCst,
    time::{SystemTime, UNIX_EPOCH},
};

use futures_util::future::join_all;
use rouse_tests::{
    kubernetes::{App, Namespace, Rouse},
    process::resident_bytes,
    samples::Samples,
    wait::ms,
};
use tokio::time::{Instant, sleep};

use crate::{containers::measure_cycles, programs::until_answers};

const ROUNDS: usize = 9;

pub async fn measure() {
    let space = Namespace::start().await;
    let slow = |name| App::new(name).seconds("DELAY", 2).probed_every(10);
    space.add([slow("slow"), slow("by-hand").unlabelled()]).await;
    let rouse = space.run(&[]).await;
    measure_wakes(&space, &rouse).await;

    let names: Vec<_> = (0..5).map(|number| format!("n{number}")).collect();
    space.add(names.iter().map(|name| App::new(name).probed_every(10))).await;
    let actors: Vec<_> = names.iter().map(|name| space.actor(name)).collect();
    sleep(ms(1000)).await;
    join_all(actors.iter().map(|actor| rouse.ask(actor))).await;
    measure_cycles(&rouse.run, &actors).await;
    drop(rouse);
    measure_sleepers(&space.neighbour().await).await;
}

async fn measure_wakes(space: &Namespace, rouse: &Rouse) {
    let [mut by_hand, mut through, mut after] = std::array::from_fn(|_| Samples::default());
    let (actor, service) =
        (space.actor("slow"), space.field("service/by-hand", "..clusterIP").await);
    let slice = "endpointslices -l kubernetes.io/service-name=by-hand";
    for _ in 0..ROUNDS {
        let is_ready = "--for 'jsonpath={.endpoints[0].conditions.ready}=true'";
        let ((), started) = tokio::join!(
            async { drop(space.kubectl(&format!("wait {slice} {is_ready}")).await) },
            async {
                // Neither kubectl's own start is counted.
                space.kubectl("scale deployment/by-hand --replicas 1").await;
                Instant::now()
            }
        );
        by_hand.add_millis(started.elapsed());
        until_answers(format!("{service}:80").parse().expect("an address")).await;
        space.kubectl("scale deployment/by-hand --replicas 0").await;
        space.until_field("pods", "..metadata.name", "").await;

        let started = Instant::now();
        let answer = rouse.ask(&actor).await;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).expect("a time").as_secs_f64();
        through.add_millis(started.elapsed());
        after.add((now - answer.listening_since) * 1000.0);
        rouse.sleep(&actor).await;
        space.until_field("pods", "..metadata.name", "").await;
    }
    println!("\n| A 2 s start, with the default probe | Milliseconds |\n|---|---|");
    println!(
        "| From scaling up until the EndpointSlice is ready | {} |",
        by_hand.median_and_range(0)
    );
    println!("| From a request to Rouse until its response | {} |", through.median_and_range(0));
    println!("| Of that, after the program began to listen | {} |", after.median_and_range(0));
}

async fn measure_sleepers(space: &Namespace) {
    println!("\n| Sleeping Services | API calls in 30 s | Coordinator (MB) |\n|---|---|---|");
    for (from, to) in [(0, 0), (0, 100), (100, 500), (500, 1000)] {
        if to > 0 {
            space.add((from..to).map(|number| App::new(&format!("n{number}")))).await;
        }
        let rouse = space.run(&[]).await;
        sleep(ms(2000)).await;
        let calls = rouse.tap.calls.load(SeqCst);
        sleep(ms(30_000)).await;
        let calls = rouse.tap.calls.load(SeqCst) - calls;
        let megabytes = resident_bytes(rouse.run.child("coordinator")) as f64 / 1e6;
        println!("| {to} | {calls} | {megabytes:.0} |");
    }
}
