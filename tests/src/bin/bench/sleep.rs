//! When actors go to sleep, and what it costs to keep track of awake ones.

use std::time::Duration;

use futures_util::future::join_all;
use rouse_tests::{
    client::connect_http2,
    samples::Samples,
    stack::{Plan, Stack},
    wait::{ms, until},
};
use tokio::time::{Instant, interval, sleep};

use crate::rig::Rig;

const IDLE: Duration = Duration::from_secs(5);
const SPELL: Duration = Duration::from_secs(10);

pub async fn measure() {
    let stack = Plan { serve: &["--idle=5s"], ..Plan::default() }.start().await;
    measure_window(&stack).await;
    measure_store_load(&stack).await;
    measure_many_awake().await;
}

async fn measure_window(stack: &Stack) {
    println!("\n| Routes | Actors | Stop begins after `idle` (ms) |\n|---|---|---|");
    for (space, promise) in [("cached", 60_000), ("uncached", 0)] {
        stack.platform.script_group(space, |script| script.route_ttl_ms = promise);
        let lateness = async |number: u64| {
            let actor = format!("{space}/n{number}");
            sleep(ms(number * 37)).await;
            stack.get(&actor).send().await;
            sleep(ms(number * 11)).await;
            let last_used = Instant::now();
            assert_eq!(stack.get(&actor).send().await.status, 200);
            let unused = stack.platform.until_asleep(&actor).await - last_used;
            (unused.as_secs_f64() - IDLE.as_secs_f64()) * 1000.0
        };
        let mut times = Samples::default();
        join_all((0..200).map(lateness)).await.into_iter().for_each(|time| times.add(time));
        println!("| {space} | 200 | {} |", times.median_and_range(0));
    }
}

async fn measure_store_load(stack: &Stack) {
    println!("\n| Routes | Requests per second | Valkey requests per second |\n|---|---|---|");
    let http2 = connect_http2(stack.envoy.address).await;
    for (space, rate) in [("cached", 10), ("cached", 1000), ("uncached", 10), ("uncached", 1000)] {
        let actor = format!("{space}/steady-{rate}");
        stack.get(&actor).send().await;
        let load = async {
            let (mut ticks, mut calls) = (interval(ms(1000 / rate)), Vec::new());
            for _ in 0..rate * SPELL.as_secs() {
                ticks.tick().await;
                calls.push(stack.get(&actor).over(&http2).start());
            }
            join_all(calls).await;
        };
        println!("| {space} | {rate} | {:.1} |", store_rate(stack, load).await);
        stack.platform.until_asleep(&actor).await;
        sleep(IDLE).await;
    }
    println!("| all asleep | 0 | {:.1} |", store_rate(stack, sleep(SPELL)).await);
}

async fn store_rate(stack: &Stack, load: impl Future<Output = ()>) -> f64 {
    stack.valkey.ask::<()>(&["CONFIG", "RESETSTAT"]).await;
    let started = Instant::now();
    load.await;
    stack.valkey.requests().await / started.elapsed().as_secs_f64()
}

async fn measure_many_awake() {
    println!(
        "\n| Awake actors | Coordinator (MB) | Valkey (MB) | One sweep (ms) |\n|---|---|---|---|"
    );
    let rig = Rig::start_with(1, &["--idle=1h"]).await;
    let (gateway, replica, mut awake) = (rig.gateway().await, &rig.replicas[0], 0);
    for actors in [0, 10_000, 100_000] {
        gateway.visit((awake..actors).map(|number| format!("cached/n{number}"))).await;
        awake = actors;
        replica.until_metric("rouse_actors_awake", actors).await;
        // The second began after the last request.
        let mut sweep = replica.metric("rouse_sweep_seconds").await;
        for _ in 0..2 {
            let last = sweep;
            until("another sweep has ended", async || {
                sleep(ms(1000)).await;
                sweep = replica.metric("rouse_sweep_seconds").await;
                sweep != last
            })
            .await;
        }
        let [coordinator, valkey] =
            [&replica.process, &rig.valkey.process].map(|one| one.resident_bytes() / 1_000_000);
        println!("| {actors} | {coordinator} | {valkey} | {:.0} |", sweep * 1000.0);
    }
}
