//! Overloads a backend that can do 200 calls a second, and puts a bad tenant beside a good one.

use std::{sync::Arc, time::Duration};

use rouse_tests::{
    capacity::Capacity,
    client::{Reply, connect_http2, send_paced},
    platform,
    samples::Samples,
    stack::Stack,
    wait::ms,
};
use tokio::time::sleep;

const THREADS: usize = 4;
const CALL_TIME: Duration = ms(20);
const CAPACITY: u32 = 200;
const ACTORS: u32 = 6000;

/// Returns how many targets were missed.
pub async fn measure() -> usize {
    println!("\n| Overload | Result |\n|---|---|");
    let mut met = Vec::new();
    for seconds in [4, 13] {
        met.push(pause(Duration::from_secs(seconds)).await);
    }
    met.push(three_times_capacity().await);
    for (what, prefix, script) in [
        ("300 requests a second for missing names in its own space", "good/missing", MISSING),
        ("a space that sends 600 requests a second", "busy/", RUNNING),
        ("a space whose lookups hang", "down/", LOOKUPS_HANG),
        ("a space whose resumes hang", "stuck/", RESUMES_HANG),
    ] {
        met.push(beside_a_bad_tenant(what, prefix, script).await);
    }
    met.iter().filter(|met| !**met).count()
}

async fn start() -> (Stack, Arc<Capacity>) {
    let stack = Stack::start().await;
    for space in ["good", "busy"] {
        stack.platform.run_together((0..ACTORS).map(|number| format!("{space}/n{number}")));
    }
    let capacity = stack.platform.limit_capacity(THREADS, CALL_TIME);
    (stack, capacity)
}

fn served(replies: &[Reply]) -> usize {
    replies.iter().filter(|reply| reply.status == 200).count()
}

async fn pause(time: Duration) -> bool {
    let (stack, capacity) = start().await;
    let load = send_paced(CAPACITY / 2, time + ms(16_000), |n| stack.get(&format!("good/n{n}")));
    let (replies, ()) = tokio::join!(load, async {
        sleep(ms(1000)).await;
        capacity.pause_for(time);
    });
    let (failed, sent) = (replies.len() - served(&replies), replies.len());
    println!(
        "| A pause of {time:?} at half capacity, with a hold of 15s | {failed} of {sent} requests failed; {} calls |",
        capacity.calls_taken()
    );
    failed == 0
}

/// Only requests that are served count as work, and only while the load lasts.
async fn three_times_capacity() -> bool {
    let ((stack, _), time) = (start().await, ms(20_000));
    let (http2, rate) = (connect_http2(stack.envoy.address).await, 3 * CAPACITY);
    let call = |n| stack.get(&format!("good/n{}", n % ACTORS)).hold(3000).over(&http2);
    let replies = send_paced(rate, time, call).await;
    let in_time = |(reply, n): &(&Reply, u32)| {
        reply.status == 200 && ms(1000) * *n / rate + reply.took <= time
    };
    let done = replies.iter().zip(0..).filter(in_time).count();
    let share = done as f64 / (f64::from(CAPACITY) * time.as_secs_f64());
    println!(
        "| Three times capacity for {time:?} | {done} requests served: {:.0}% of capacity |",
        share * 100.0
    );
    share >= 0.9
}

/// The rate of its requests, and what the backend does with them.
type Tenant = (u32, fn(&mut platform::Script));

const MISSING: Tenant = (300, |script| script.lookup = platform::Reply::Status(404, ""));
const RUNNING: Tenant = (600, |_| {});
const LOOKUPS_HANG: Tenant = (150, |script| script.lookup = platform::Reply::Silence);
const RESUMES_HANG: Tenant = (150, |script| script.resume = platform::Reply::Silence);

async fn beside_a_bad_tenant(what: &str, prefix: &str, (rate, script): Tenant) -> bool {
    let (stack, _) = start().await;
    stack.platform.script_group(prefix, script);
    let healthy = async || {
        let replies = send_paced(10, ms(6000), |n| stack.get(&format!("good/n{}", n % 5))).await;
        let mut times = Samples::default();
        replies.iter().for_each(|reply| times.add_millis(reply.took));
        (times.median(), replies.len() - served(&replies))
    };
    let (alone, _) = healthy().await;
    let http2 = connect_http2(stack.envoy.address).await;
    let bad = send_paced(rate, ms(13_000), |n| {
        stack.get(&format!("{prefix}n{}", n % ACTORS)).hold(5000).over(&http2)
    });
    let (_, (beside, failed)) = tokio::join!(bad, async {
        sleep(ms(6000)).await;
        healthy().await
    });
    println!(
        "| A healthy tenant beside {what} | median {beside:.0} ms, against {alone:.0} ms alone; {failed} failed |"
    );
    failed == 0 && beside <= 2.0 * alone + 50.0
}
