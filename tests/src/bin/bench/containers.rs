//! Containers through Rouse, beside the same calls to the daemon by hand.

use std::sync::atomic::Ordering::SeqCst;

use futures_util::future::join_all;
use rouse_tests::{
    docker::{Project, SERVE},
    run::Run,
    wait::ms,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::{Instant, sleep},
};

use crate::programs::{print_comparison, time_request, until_answers};

const ROUNDS: usize = 15;
const CYCLES: usize = 50;

pub async fn measure() {
    let project = Project::start().await;
    for number in 0..100 {
        project.enable(&format!("n{number}"), &[], SERVE).await;
    }
    project.enable("paused", &["--label=rouse.sleep=pause"], SERVE).await;
    project.create("by-hand", &[], SERVE).await;
    let run = project.run("", &[]).await;
    sleep(ms(2000)).await;
    let calls = project.tap.calls.load(SeqCst);
    sleep(ms(30_000)).await;
    let calls = project.tap.calls.load(SeqCst) - calls;
    println!("\nWith 100 sleeping containers, Rouse made {calls} calls to the daemon in 30 s.");

    println!(
        "\n| Until the first response (ms) | By hand | Through Rouse | Added |\n|---|---|---|---|"
    );
    measure_wakes(&project, &run, "A stopped container", "n0").await;
    measure_wakes(&project, &run, "A paused one", "paused").await;
    measure_cycles(&run, &[1, 2, 3, 4, 5].map(|number| format!("n{number}"))).await;
}

/// Calls Docker's API directly, since starting the `docker` command would add to the time.
async fn call_docker(container: &str, action: &str) {
    let host = std::env::var("DOCKER_HOST").unwrap_or("/var/run/docker.sock".into());
    let path = host.trim_start_matches("unix://");
    let mut socket = UnixStream::connect(path).await.expect("Docker");
    let request = format!("POST /containers/{container}/{action} HTTP/1.1\r\nhost: docker\r\n\r\n");
    socket.write_all(request.as_bytes()).await.expect("it is sent");
    let mut status = [0; 12];
    socket.read_exact(&mut status).await.expect("a response");
    assert_eq!(&status, b"HTTP/1.1 204");
}

async fn measure_wakes(project: &Project, run: &Run, title: &str, actor: &str) {
    let own = project.container("by-hand");
    let (is_paused, mut times) = (actor == "paused", Vec::new());
    project.command("start", "by-hand").await;
    let address = format!("{}:80", project.ip("by-hand").await).parse().expect("an address");
    until_answers(address).await;
    time_request(run, actor).await;
    for _ in 0..ROUNDS {
        project.command(if is_paused { "pause" } else { "stop" }, "by-hand").await;
        assert!(run.folder.finish(&["sleep", actor]).await.succeeded);
        sleep(ms(200)).await;
        let started = Instant::now();
        // It gets the same address, as the first to start.
        call_docker(&own, if is_paused { "unpause" } else { "start" }).await;
        until_answers(address).await;
        let by_hand = started.elapsed();
        sleep(ms(200)).await;
        times.push((by_hand, time_request(run, actor).await));
    }
    print_comparison(title, &times);
}

/// Each is told to sleep again and again under 10 requests a second. Its answers start with its id.
pub async fn measure_cycles(run: &Run, actors: &[String]) {
    let race = async |actor: String| {
        let mut calls = Vec::new();
        run.get(&actor).send().await;
        let sleeps = async {
            for _ in 0..CYCLES / actors.len() {
                run.until_state(&actor, "awake").await;
                let slept = run.folder.finish(&["sleep", "--json", &actor]).await;
                assert!(slept.stdout.contains("slept"), "{}{}", slept.stdout, slept.stderr);
            }
        };
        let traffic = async {
            loop {
                calls.push(run.get(&actor).start());
                sleep(ms(100)).await;
            }
        };
        tokio::select! {
            () = sleeps => {}
            () = traffic => {}
        }
        let replies = join_all(calls).await;
        replies
            .into_iter()
            .map(|reply| {
                reply.is_ok_and(|reply| reply.text().split_whitespace().next() == Some(&actor))
            })
            .collect::<Vec<_>>()
    };
    let served = join_all(actors.iter().cloned().map(race)).await.concat();
    let failed = served.iter().filter(|is_served| !**is_served).count();
    println!(
        "\nIn {CYCLES} cycles of sleep and wake under traffic, {failed} of {} requests failed.",
        served.len()
    );
}
