//! The cost of waking an actor whose backend takes no time.

use std::time::Duration;

use rouse_tests::{
    process::Process,
    samples::Samples,
    wait::{ms, until},
};
use tokio::time::{Instant, sleep};

use crate::{
    compare::{Build, Figure, print_head, start_each},
    floor::cpu_of_bare_calls,
    rig::{Gateway, Rig},
};

const ROUNDS: usize = 7;
/// Each round wakes this many actors.
const MANY_WAKES: u32 = 4000;
/// This many wakes are timed one by one in each role.
const SINGLE_WAKES: usize = 1000;

async fn start() -> (Rig, Gateway) {
    let rig = Rig::start(2).await;
    let gateway = rig.gateway().await;
    gateway.visit((0..200).map(|number| format!("cold/warm-up-{number}"))).await;
    (rig, gateway)
}

/// Wakes many distinct actors at once.
pub async fn measure_many(builds: &[Build]) {
    let (sides, for_floors) = (start_each(builds, start).await, start().await);
    let mut rate = Figure::new("Wakes a second", 0, builds);
    let mut cpu = Figure::new("The coordinator's CPU for a wake (µs)", 0, builds);
    let mut envoy_cpu = Figure::new("Envoy's (µs)", 0, builds);
    let mut valkey_cpu = Figure::new("Valkey's (µs)", 0, builds);
    let mut requests = Figure::new("Valkey requests for a wake", 1, builds);
    let micros_each = |time: Duration| time.as_secs_f64() * 1e6 / f64::from(MANY_WAKES);
    for round in 0..ROUNDS {
        let actors = |start: &'static str| {
            (0..MANY_WAKES).map(move |number| format!("{start}{round}-{number}"))
        };
        for (side, (rig, gateway)) in sides.iter().enumerate() {
            let processes = [&rig.replicas[0].process, &gateway.envoy.process, &rig.valkey.process];
            rig.valkey.ask::<()>(&["CONFIG", "RESETSTAT"]).await;
            let (started, before) = (Instant::now(), processes.map(Process::cpu_time));
            gateway.visit(actors("cold/n")).await;
            rate.builds[side].add(f64::from(MANY_WAKES) / started.elapsed().as_secs_f64());
            for (at, figure) in [&mut cpu, &mut envoy_cpu, &mut valkey_cpu].into_iter().enumerate()
            {
                figure.builds[side].add(micros_each(processes[at].cpu_time() - before[at]));
            }
            requests.builds[side].add(rig.valkey.requests().await / f64::from(MANY_WAKES));
        }
        // No wake can be quicker than a first request to an actor that runs already.
        let ((rig, gateway), started) = (&for_floors, Instant::now());
        gateway.visit(actors("uncached/n")).await;
        rate.add_to_floor(f64::from(MANY_WAKES) / started.elapsed().as_secs_f64());
        let bare = cpu_of_bare_calls(rig, actors("cold/bare").collect()).await;
        cpu.add_to_floor(bare.as_secs_f64() * 1e6);
    }
    print_head("Many wakes at once", builds);
    [rate, cpu, envoy_cpu, valkey_cpu, requests].iter().for_each(Figure::print);
}

/// Times the way from the backend's answer to the client's response, with one wake at a time.
pub async fn measure_single(builds: &[Build]) {
    const ROLES: [&str; 2] = ["holder", "follower"];
    let sides = start_each(builds, start).await;
    let mut times = vec![<[Samples; 2]>::default(); sides.len()];
    for number in 0..SINGLE_WAKES {
        for ((rig, gateway), times) in sides.iter().zip(&mut times) {
            for (role, times) in ROLES.into_iter().zip(times) {
                let actor = format!("held/{role}-{number}");
                times.add_millis(time_release(rig, gateway, &actor, role == "follower").await);
            }
        }
    }
    print_head("From a resume's end to the response (ms)", builds);
    for (at, role) in ROLES.into_iter().enumerate() {
        for (name, share) in [("p50", 0.5), ("p99", 0.99)] {
            let mut figure = Figure::new(format!("On the {role}, {name}"), 2, builds);
            for (samples, times) in figure.builds.iter_mut().zip(&times) {
                samples.add(times[at].quantile(share));
            }
            figure.print();
        }
    }
}

async fn time_release(rig: &Rig, gateway: &Gateway, actor: &str, follows: bool) -> Duration {
    let until_resuming = || until("it is being resumed", async || rig.backend.is_resuming(actor));
    let holder = follows.then(|| rig.replicas[1].wake(actor, 10_000));
    if follows {
        until_resuming().await;
    }
    let release = async {
        sleep(ms(10)).await;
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
