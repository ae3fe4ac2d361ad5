//! The cost of waking an actor whose backend takes no time.

use rouse_tests::{
    samples::Samples,
    wait::{ms, until},
};
use tokio::time::{Instant, sleep};

use crate::rig::{Gateway, Rig};

pub async fn measure() {
    let rig = Rig::start(2).await;
    let gateway = rig.gateway().await;
    gateway.visit((0..200).map(|number| format!("cold/warm-up-{number}"))).await;

    println!(
        "\n| From the backend's answer to the client's response | Wakes | p50 (ms) | p99 (ms) |\n|---|---|---|---|"
    );
    for role in ["holder", "follower"] {
        for wakes in [100, 1000] {
            let mut times = Samples::default();
            for number in 0..wakes {
                let actor = format!("held/{role}-{wakes}-{number}");
                times.add_millis(time_release(&rig, &gateway, &actor, role == "follower").await);
            }
            println!(
                "| On the {role} | {wakes} | {:.2} | {:.2} |",
                times.median(),
                times.quantile(0.99)
            );
        }
    }

    println!(
        "\n| Distinct actors | Woken per second | Coordinator CPU per wake (µs) | Valkey requests per wake |\n|---|---|---|---|"
    );
    for actors in [2000, 20_000] {
        let (mut rates, mut cpu, mut requests) =
            (Samples::default(), Samples::default(), Samples::default());
        for round in 0..5 {
            rig.valkey.ask::<()>(&["CONFIG", "RESETSTAT"]).await;
            let (started, cpu_before) = (Instant::now(), rig.coordinator_cpu());
            gateway
                .visit((0..actors).map(|number| format!("cold/n{actors}-{round}-{number}")))
                .await;
            rates.add(f64::from(actors) / started.elapsed().as_secs_f64());
            cpu.add(((rig.coordinator_cpu() - cpu_before) / actors).as_micros() as f64);
            requests.add(rig.valkey.requests().await / f64::from(actors));
        }
        println!(
            "| {actors} | {} | {:.0} | {:.1} |",
            rates.median_and_range(0),
            cpu.median(),
            requests.median()
        );
    }
}

async fn time_release(
    rig: &Rig,
    gateway: &Gateway,
    actor: &str,
    follows: bool,
) -> std::time::Duration {
    let until_resuming = || until("it is being resumed", async || rig.backend.is_resuming(actor));
    let holder = follows.then(|| rig.replicas[1].wake(actor, 10_000));
    if follows {
        until_resuming().await;
    }
    let release = async {
        sleep(ms(15)).await;
        until_resuming().await;
        rig.backend.release(actor);
    };
    let (status, ()) = tokio::join!(gateway.status_of(actor), release);
    let time = rig.backend.answered_at(actor).elapsed();
    assert_eq!(status, 200);
    if let Some(holder) = holder {
        holder.await.expect("the holder's own waiter is served");
    }
    time
}
