//! Programs that give way to each other under `max_awake`, and many that fall idle together.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use rouse_tests::{run::Run, wait::ms};
use tokio::time::{Instant, sleep};

use crate::{
    compare::{Build, Figure, print_head, start_each},
    programs::{by_hand, quick_server, time_request, until_answers},
};

const ROUNDS: usize = 5;
const IDLE: Duration = Duration::from_secs(2);

pub async fn measure(builds: &[Build]) {
    print_head("Swaps", builds);
    measure_swaps(builds, "A swap, when the other has been idle for 6 s (ms)", ms(6000)).await;
    measure_swaps(builds, "A swap, straight after the other's last response (ms)", ms(0)).await;
}

pub async fn measure_crowds(builds: &[Build]) {
    print_head("Many programs at once", builds);
    for count in [100, 1000] {
        measure_sleeps(builds, "pause", count).await;
    }
    measure_sleeps(builds, "stop", 1000).await;
}

async fn measure_swaps(builds: &[Build], name: &str, rest: Duration) {
    let server = quick_server();
    let file = format!("actors: {{ '{{name}}': {{ command: '{server}', max_awake: 1 }} }}");
    let (runs, mut figure) =
        (start_each(builds, async || Run::start(&file).await).await, Figure::new(name, 0, builds));
    for round in 0..ROUNDS {
        for (run, times) in runs.iter().zip(&mut figure.builds) {
            time_request(run, &format!("first-{round}")).await;
            sleep(rest).await;
            times.add_millis(time_request(run, &format!("second-{round}")).await);
        }
        let (mut first, port) = by_hand(&server, &runs[0].folder);
        until_answers(port.address).await;
        let started = Instant::now();
        first.kill();
        let (_second, port) = by_hand(&server, &runs[0].folder);
        until_answers(port.address).await;
        figure.add_to_floor(started.elapsed().as_secs_f64() * 1000.0);
    }
    figure.print();
}

/// Times how long it takes until every one of many programs sleeps, from when the last fell idle.
async fn measure_sleeps(builds: &[Build], how: &str, count: usize) {
    let mut took = Figure::new(
        format!("{count} programs that fall idle together, until all {how} (s)"),
        1,
        builds,
    );
    let mut cpu = Figure::new("The coordinator's CPU for each (ms)", 1, builds);
    let (server, keys) =
        (quick_server(), format!("sleep: {how}, idle: {IDLE:?}, max_awake: {count}"));
    let file = format!("actors: {{ '{{name}}': {{ command: '{server}', {keys} }} }}");
    for (side, build) in builds.iter().enumerate() {
        let run = build.runs(Run::start(&file)).await;
        // Each program has a download open, which keeps it awake until all have started.
        let actors: Vec<_> = (0..count).map(|number| format!("n{number}")).collect();
        let opening = stream::iter(&actors).map(|actor| run.open_download(actor));
        let downloads: Vec<_> = opening.buffer_unordered(8).collect().await;
        let (ended, before) = (Instant::now(), coordinator_cpu(&run));
        drop(downloads);
        while run.process.log().matches(": went to sleep").count() < count {
            assert!(ended.elapsed() < ms(600_000), "they are not all asleep");
            sleep(ms(100)).await;
        }
        took.builds[side].add((ended.elapsed() - IDLE).as_secs_f64());
        cpu.builds[side].add_millis((coordinator_cpu(&run) - before) / count as u32);
    }
    [took, cpu].iter().for_each(Figure::print);
}

/// Returns the coordinator's processor time. It counts whole ticks, and includes threads that have ended.
fn coordinator_cpu(run: &Run) -> Duration {
    let stat =
        std::fs::read_to_string(format!("/proc/{}/stat", run.child("coordinator").as_raw_pid()));
    let stat = stat.expect("it runs");
    let fields = stat.rsplit(") ").next().expect("a name").split(' ');
    let ticks: u64 =
        fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().expect("a number")).sum();
    ms(1000 * ticks / rustix::param::clock_ticks_per_second())
}
