//! Times each fault by itself, with a resume under way.

use rouse_tests::{
    client::Pending,
    platform::{Platform, Reply},
    relay::Relay,
    replica::Replica,
    samples::Samples,
    stack::{Plan, Stack, envoy_for, start_replicas},
    valkey::Valkey,
    wait::{ms, until},
};
use tokio::time::{Instant, sleep};

#[derive(Clone, Copy)]
enum Fault {
    Kill,
    Freeze,
    CutOff,
}

/// Returns how many requests failed, and resumes were cut off.
pub async fn measure(trials: usize, rng: &mut fastrand::Rng) -> usize {
    println!(
        "| Fault | Requests | Failed | Result, as median (range) of {trials} |\n|---|---|---|---|"
    );
    let mut problems = 0;
    for (name, fault) in
        [("killed", Fault::Kill), ("frozen", Fault::Freeze), ("cut off from Valkey", Fault::CutOff)]
    {
        let (mut tally, mut times) = (Tally::default(), Samples::default());
        let (mut stack, relays) = start_behind_relays().await;
        for trial in 0..trials {
            let actor = format!("trial/n{trial}");
            stack.platform.on_resume(&actor, Reply::Stall);
            let calls = stack.hold_on_every_replica(&actor).await;
            stack.platform.until_resumes(&actor, 1).await;
            // Anywhere in the cycles of renewal and polling.
            sleep(ms(rng.u64(100..700))).await;
            let holder = stack.holder(&actor).await.expect("a holder");

            let struck = Instant::now();
            match fault {
                Fault::Kill => stack.replicas[holder].process.kill(),
                Fault::Freeze => stack.replicas[holder].process.freeze(),
                Fault::CutOff => relays[holder].set_cut(true),
            }
            stack.platform.until_resumes(&actor, 2).await;
            times.add_millis(stack.platform.resumes(&actor)[1].started - struck);
            stack.platform.on_resume(&actor, Reply::Normal);
            tally.count(calls).await;

            match fault {
                Fault::Kill => stack.replicas[holder].restart().await,
                Fault::Freeze => stack.replicas[holder].process.thaw(),
                Fault::CutOff => relays[holder].set_cut(false),
            }
            stack.replicas[holder].until_metric("rouse_store_up", 1).await;
            stack.envoy.until_healthy_coordinators(stack.replicas.len()).await;
            stack.until_waiters(0).await;
        }
        let result = format!("resume restarted after {} ms", times.median_and_range(0));
        problems += tally.report(&format!("Holder {name}"), &result);
    }
    problems += restart_the_only_replica(trials).await + restart_in_turn(trials).await;
    for has_valkey in [true, false] {
        problems += lose_the_store_in_mid_stop(has_valkey, trials, rng).await;
    }
    problems
}

/// Restarts Valkey, or else a coordinator that has none, while many actors are each at another step
/// of their stops. Lookups still find an actor that is stopping, and it fails every request.
async fn lose_the_store_in_mid_stop(
    has_valkey: bool,
    trials: usize,
    rng: &mut fastrand::Rng,
) -> usize {
    const ACTORS: usize = 40;
    let (platform, mut valkey) = (Platform::start(), Valkey::start(&[]).await);
    let flags = ["--idle=2s", "--backend", &platform.url(), "--valkey", &valkey.url()];
    let mut replicas = match has_valkey {
        true => start_replicas(3, &flags).await,
        false => start_replicas(1, &flags[..3]).await,
    };
    let envoy = envoy_for(&replicas, &[]).await;
    platform.script_all(|script| script.stop_time = ms(2000));
    let (mut tally, mut in_mid_stop) = (Tally::default(), Samples::default());
    for trial in 0..trials {
        // These span the idle time, the drain and the stop, with some to spare.
        let actors: Vec<_> = (0..ACTORS).map(|number| format!("loss{trial}/n{number}")).collect();
        for actor in &actors {
            tally.count(vec![envoy.get(actor).start()]).await;
            sleep(ms(rng.u64(150..220))).await;
        }
        let is_stopping =
            |actor: &&String| !platform.stops(actor).is_empty() && platform.host(actor).is_some();
        in_mid_stop.add(actors.iter().filter(is_stopping).count() as f64);
        match has_valkey {
            true => valkey.restart().await,
            false => replicas[0].restart().await,
        }
        for _ in 0..5 {
            tally.count(actors.iter().map(|actor| envoy.get(actor).start()).collect()).await;
        }
    }
    let fault = if has_valkey {
        "Valkey restarted empty during stops"
    } else {
        "Lone coordinator restarted during stops"
    };
    tally.report(fault, &format!("{} actors were half stopped", in_mid_stop.median_and_range(0)))
}

async fn start_behind_relays() -> (Stack, Vec<Relay>) {
    let (platform, valkey) = (Platform::start(), Valkey::start(&[]).await);
    let (mut replicas, mut relays) = (Vec::new(), Vec::new());
    for index in 0..3 {
        let relay = Relay::start(valkey.port.address).await;
        let flags = [
            format!("--backend={}", platform.url()),
            format!("--valkey=valkey://{}", relay.port),
            format!("--node-id=node-{index}"),
        ];
        replicas.push(Replica::start(&flags).await);
        relays.push(relay);
    }
    (Stack { envoy: envoy_for(&replicas, &[]).await, replicas, valkey, platform }, relays)
}

async fn restart_the_only_replica(trials: usize) -> usize {
    let mut stack =
        Plan { replicas: 1, serve: &["--lease-ttl=10s"], ..Plan::default() }.start().await;
    let (mut tally, mut times) = (Tally::default(), Samples::default());
    for trial in 0..trials {
        // Nobody waits for the second, so only the start-up scan can free its lease.
        let (held, unwanted) = (format!("held/n{trial}"), format!("unwanted/n{trial}"));
        stack.platform.script_all(|script| script.resume = Reply::Stall);
        let calls = stack.hold_on_every_replica(&held).await;
        stack.get(&unwanted).hold(0).send().await;
        stack.platform.until_resumes(&unwanted, 1).await;

        stack.replicas[0].process.kill();
        let started = Instant::now();
        stack.replicas[0].restart().await;
        until("the lease is gone", async || stack.holder(&unwanted).await.is_none()).await;
        times.add_millis(started.elapsed());
        stack.platform.script_all(|script| script.resume = Reply::Normal);
        tally.count(calls).await;
    }
    let result = format!("lease released {} ms after start", times.median_and_range(0));
    tally.report("Only replica killed and restarted, 10 s TTL", &result)
}

async fn restart_in_turn(rounds: usize) -> usize {
    let mut stack = Plan { replicas: 3, ..Plan::default() }.start().await;
    stack.platform.script_all(|script| script.resume_time = ms(400));
    let (mut tally, mut resumes, mut cut_off) = (Tally::default(), 0, 0);
    for turn in 0..rounds * 3 {
        let actors: Vec<_> = (0..12).map(|number| format!("turn{turn}/n{number}")).collect();
        let calls = actors.iter().chain(&actors).map(|actor| stack.get(actor).start()).collect();
        stack.platform.until_resumes(&actors[0], 1).await;
        stack.replicas[turn % 3].drain_and_restart().await;
        tally.count(calls).await;
        for call in actors.iter().flat_map(|actor| stack.platform.resumes(actor)) {
            resumes += 1;
            cut_off += usize::from(!call.answered);
        }
        stack.envoy.until_healthy_coordinators(3).await;
    }
    let result = format!("{cut_off} of {resumes} resumes cut off");
    cut_off + tally.report("Three replicas restarted in turn", &result)
}

#[derive(Default)]
struct Tally {
    requests: usize,
    failed: usize,
}

impl Tally {
    async fn count(&mut self, calls: Vec<Pending>) {
        for call in calls {
            self.requests += 1;
            self.failed += usize::from(!call.await.is_ok_and(|reply| reply.status == 200));
        }
    }

    fn report(self, fault: &str, result: &str) -> usize {
        println!("| {fault} | {} | {} | {result} |", self.requests, self.failed);
        self.failed
    }
}
