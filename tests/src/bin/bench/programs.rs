//! `rouse run`, beside starting the same programs by hand.

use std::{net::SocketAddr, process::Command, time::Duration};

use futures_util::future::join_all;
use rouse_tests::{
    client::Call,
    ports::Port,
    process::{Process, cpu_time},
    run::{Folder, Run, program_path},
    samples::Samples,
    wait::{ms, until},
};
use tokio::time::{Instant, sleep};

use crate::compare::{Build, Figure, print_head, start_each};

const ROUNDS: usize = 21;
const SERVER: &str = "exec python3 -m http.server $PORT --bind 127.0.0.1";

/// Returns the command of a server that starts in about a millisecond, so that its own time hides
/// nothing of Rouse's.
pub fn quick_server() -> String {
    format!("exec {} --program $PORT", std::env::current_exe().expect("a path").display())
}

pub async fn measure_starts(builds: &[Build]) {
    print_head("The time that Rouse adds to a first response (ms)", builds);
    measure_start(builds, "A server that starts in a millisecond", &quick_server(), 5 * ROUNDS)
        .await;
    measure_start(builds, "Python's server", SERVER, 2 * ROUNDS).await;
    measure_start(
        builds,
        "The first, after 2 s",
        &format!("sleep 2; {}", quick_server()),
        ROUNDS / 2,
    )
    .await;
}

pub async fn measure() {
    println!(
        "\n| Until the first response (ms) | By hand | Through Rouse | Added |\n|---|---|---|---|"
    );
    measure_pause().await;
    measure_run().await;
    measure_files().await;
}

/// Asks every millisecond.
pub async fn until_answers(address: SocketAddr) {
    while !Call::get(address, "/").try_send().await.is_ok_and(|reply| reply.status == 200) {
        sleep(ms(1)).await;
    }
}

pub fn print_comparison(name: &str, times: &[(Duration, Duration)]) {
    let [mut by_hand, mut through, mut added] = std::array::from_fn(|_| Samples::default());
    for (own, rouses) in times {
        by_hand.add_millis(*own);
        through.add_millis(*rouses);
        added.add((rouses.as_secs_f64() - own.as_secs_f64()) * 1000.0);
    }
    println!(
        "| {name} | {:.1} | {:.1} | {} |",
        by_hand.median(),
        through.median(),
        added.median_and_range(1)
    );
}

pub fn by_hand(command: &str, folder: &Folder) -> (Process, Port) {
    let (mut shell, port) = (Command::new("/bin/sh"), Port::free());
    shell.args(["-c", command]).env("PATH", program_path()).env("PORT", port.number().to_string());
    shell.current_dir(folder.path(""));
    (Process::start(shell), port)
}

pub async fn time_request(run: &Run, actor: &str) -> Duration {
    let reply = run.get(actor).send().await;
    assert!(reply.status == 200 && reply.held().is_some(), "{reply:?}");
    reply.took
}

async fn measure_start(builds: &[Build], name: &str, command: &str, rounds: usize) {
    let file = format!("actors: {{ '{{name}}': {{ command: '{command}', max_awake: {rounds} }} }}");
    let runs = start_each(builds, async || Run::start(&file).await).await;
    let mut added = Figure::new(name, 1, builds);
    for round in 0..rounds {
        // Each start gets a quiet machine, with nothing left over from the last.
        sleep(ms(50)).await;
        let started = Instant::now();
        let (_process, port) = by_hand(command, &runs[0].folder);
        until_answers(port.address).await;
        let by_hand = started.elapsed();
        for (run, added) in runs.iter().zip(&mut added.builds) {
            sleep(ms(50)).await;
            let through = time_request(run, &format!("n{round}")).await;
            added.add((through.as_secs_f64() - by_hand.as_secs_f64()) * 1000.0);
        }
    }
    added.print();
}

async fn measure_pause() {
    let file =
        format!("actors: {{ '{{name}}': {{ command: '{SERVER}', sleep: pause, idle: 2s }} }}");
    let (run, actors) = (Run::start(&file).await, (0..ROUNDS).map(|round| format!("n{round}")));
    join_all(actors.clone().map(|actor| run.get(&actor).send())).await;
    let (mut process, port) = by_hand(SERVER, &run.folder);
    until_answers(port.address).await;
    for actor in actors.clone() {
        run.until_state(&actor, "asleep").await;
    }
    let mut times = Vec::new();
    for actor in actors {
        process.freeze_every_thread().await;
        sleep(ms(50)).await;
        let started = Instant::now();
        process.thaw();
        until_answers(port.address).await;
        times.push((started.elapsed(), time_request(&run, &actor).await));
    }
    print_comparison("A paused one", &times);
}

fn file_of(actors: usize) -> String {
    let actor = |number| {
        format!("  n{number}:\n    command: {SERVER}\n    hosts: [n{number}.example.com]\n")
    };
    format!("actors:\n{}", (0..actors).map(actor).collect::<String>())
}

/// Until a request for no actor gets its refusal, which takes both Envoy and the coordinator.
async fn time_start(file: &str) -> (Run, Duration) {
    let (folder, started) = (Folder::with(file), Instant::now());
    let run = folder.run(&[]).await;
    assert_eq!(run.at("unknown").send().await.header("x-rouse-reason"), "invalid_actor");
    (run, started.elapsed())
}

async fn measure_run() {
    let (run, _) = time_start(&file_of(100)).await;
    let used = || [run.process.pid(), run.child("coordinator"), run.child("envoy")].map(cpu_time);
    sleep(ms(3000)).await;
    let (before, started) = (used(), Instant::now());
    sleep(ms(30_000)).await;
    let after = used();
    let [own, coordinator, envoy] =
        [0, 1, 2].map(|at| (after[at] - before[at]).div_duration_f64(started.elapsed()) * 100.0);
    println!(
        "\nWith 100 sleeping actors, it takes {:.2}% of a core: {own:.2} itself, {coordinator:.2} the coordinator, {envoy:.2} Envoy.",
        own + coordinator + envoy
    );
}

async fn measure_files() {
    println!(
        "\n| Actors in the file | From start to serving (ms) | `rouse check` (ms) | From saving to serving (ms) |\n|---|---|---|---|"
    );
    for actors in [1, 1000, 10_000] {
        let [mut start, mut check, mut reload] = std::array::from_fn(|_| Samples::default());
        for _ in 0..5 {
            let (run, took) = time_start(&file_of(actors)).await;
            start.add_millis(took);
            let started = Instant::now();
            assert!(run.folder.finish(&["check"]).await.succeeded);
            check.add_millis(started.elapsed());

            run.folder.save(
                &(file_of(actors) + "  new: { command: x, hosts: unknown, wake_on: navigation }"),
            );
            let started = Instant::now();
            let is_known =
                async || run.at("unknown").send().await.header("x-rouse-reason") == "actor_asleep";
            until("the new actor is known", is_known).await;
            reload.add_millis(started.elapsed());
        }
        println!(
            "| {actors} | {} | {:.0} | {} |",
            start.median_and_range(0),
            check.median(),
            reload.median_and_range(0)
        );
    }
}
