//! The tour. Each step checks what it shows.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, ensure};
use tokio::time::sleep;

use crate::{
    client::Reply,
    deployment::{Answer, Deployment, NODES},
    platform::actor::STREAM_SECONDS,
    stack::Stack,
};

const HERD: usize = 100;
const HELD_IN_CRASH: usize = 20;
/// Both are under the 3 s that a slow actor takes to wake.
const SHORT_HOLD: Duration = Duration::from_millis(2500);
const LATE_BY: Duration = Duration::from_secs(2);

pub async fn play(stack: &mut Stack) -> anyhow::Result<()> {
    let demo = stack.deployment;
    let has_replicas = stack.coordinator_count() > 1;
    let coordinators = if has_replicas { "two coordinators, Valkey" } else { "one coordinator" };
    println!("Envoy is at {}, with {coordinators} and a demo platform.", demo.gateway);
    cold_request(demo).await.context("the cold request failed")?;
    let before_sleep = warm_request(demo).await.context("the warm request failed")?;
    herd(demo).await.context("the herd failed")?;
    late_arrival(demo).await.context("the late arrival failed")?;
    if has_replicas {
        crash(stack).await.context("the crash step failed")?;
    } else {
        println!(
            "\n5. Left out: one coordinator is killed in mid-resume, and the other takes over."
        );
        println!("   Two coordinators need Valkey. Put valkey-server on PATH to see this step.");
    }
    after_sleep(demo, &before_sleep).await.context("the second wake failed")?;
    long_stream(demo).await.context("the long stream failed")
}

pub fn invite(stack: &Stack) {
    let demo = stack.deployment;
    println!("\nStill serving; Ctrl-C stops everything. Any name works, and slow… ones take 3 s.");
    println!("   Wake an actor   curl -i {}", url(demo, "yours"));
    println!(
        "   Who is awake    {} ls --admin {}",
        stack.rouse().display(),
        demo.coordinator_admins[0]
    );
    println!("   Resume calls    curl http://{}/resumes", demo.platform);
    for (node, name) in NODES.iter().enumerate().take(stack.coordinator_count()) {
        let pid = stack.coordinator_pid(node).unwrap_or_default();
        println!("   {name}   http://{}/ (pid {pid})", demo.coordinator_admins[node]);
    }
    println!("   Config, logs    {}", stack.folder().display());
}

async fn cold_request(demo: Deployment) -> anyhow::Result<()> {
    println!("\n1. A request for a sleeping actor is held while the actor wakes.");
    let reply = show_visit(demo, "alice").await?;
    ensure!(reply.json::<Answer>()?.count == 1, "the actor had been visited before");
    ensure!(held_ms(&reply).is_some(), "the request was not held");
    Ok(())
}

async fn warm_request(demo: Deployment) -> anyhow::Result<Answer> {
    println!("\n2. The next request goes straight through.");
    let reply = show_visit(demo, "alice").await?;
    ensure!(held_ms(&reply).is_none(), "the request was held");
    reply.json()
}

async fn herd(demo: Deployment) -> anyhow::Result<()> {
    println!(
        "\n3. A herd of requests for one actor causes one resume, on however many coordinators."
    );
    println!("   $ {}", parallel_curl(demo, "bob", HERD));
    demo.send_herd("bob", HERD).all_served().await?;
    let calls = demo.resume_calls("bob").await?.len();
    println!("   {HERD} of {HERD} answered 200; resume calls: {calls}");
    ensure!(calls == 1, "there was more than one resume call");
    Ok(())
}

async fn late_arrival(demo: Deployment) -> anyhow::Result<()> {
    let (name, hold) = ("slow-carol", Some(SHORT_HOLD));
    println!("\n4. Each request has its own deadline. This actor takes 3 s to wake.");
    let curl = format!("curl -H 'x-rouse-hold-ms: {}' {}", SHORT_HOLD.as_millis(), url(demo, name));
    println!("   $ {curl} &\n   $ sleep {}; {curl}", LATE_BY.as_secs());
    let (first, late) = tokio::try_join!(demo.visit(name, hold), async {
        sleep(LATE_BY).await;
        demo.visit(name, hold).await
    })?;
    println!("   first: {}\n   late:  {}", describe(&first), describe(&late));
    let reason = first.header("x-rouse-reason");
    ensure!(reason == Some("resume_in_progress"), "the first request did not time out");
    late.json::<Answer>().map(drop)
}

async fn crash(stack: &mut Stack) -> anyhow::Result<()> {
    let (demo, name) = (stack.deployment, "slow-dave");
    println!("\n5. The coordinator that holds the lease is killed in mid-resume.");
    println!("   $ {} &", parallel_curl(demo, name, HELD_IN_CRASH));
    let herd = demo.send_herd(name, HELD_IN_CRASH);
    let holder = demo.until_held(&herd).await?;
    let pid = stack.coordinator_pid(holder).context("the holder has already exited")?;
    println!("   $ kill -9 {pid}   # {}", NODES[holder]);
    let killed_at = SystemTime::now();
    stack.kill_coordinator(holder).await?;

    herd.all_served().await?;
    let [first, second] = demo.takeover(name).await?;
    println!(
        "   {} took over after {} ms; fencing token {} -> {}",
        NODES[1 - holder],
        second.time_since(killed_at).as_millis(),
        first.fencing_token,
        second.fencing_token,
    );
    println!("   {HELD_IN_CRASH} of {HELD_IN_CRASH} answered 200");
    stack.restart_coordinator(holder).await
}

async fn after_sleep(demo: Deployment, before: &Answer) -> anyhow::Result<()> {
    println!("\n6. Rouse has put the first actor to sleep. A new process carries on its count.");
    demo.until_asleep("alice").await?;
    let after: Answer = show_visit(demo, "alice").await?.json()?;
    ensure!(after.count == before.count + 1, "the count did not survive");
    ensure!(after.pid != before.pid, "the old process answered");
    Ok(())
}

async fn long_stream(demo: Deployment) -> anyhow::Result<()> {
    let name = "erin";
    println!("\n7. Idle is 5 s here. An open stream keeps its actor awake, however long it lasts.");
    println!("   $ curl {}stream", url(demo, name));
    let reply = demo.stream(name).await?;
    let (lines, ended) = (reply.body.lines().count(), Instant::now());
    println!("   {lines} of {STREAM_SECONDS} lines in {} s", reply.took.as_secs());
    ensure!(lines == STREAM_SECONDS, "the stream was cut");
    demo.until_asleep(name).await?;
    println!("   asleep {:.1} s after its last line", ended.elapsed().as_secs_f64());
    ensure!(ended.elapsed() >= Duration::from_secs(5), "it slept early");
    Ok(())
}

async fn show_visit(demo: Deployment, name: &str) -> anyhow::Result<Reply> {
    println!("   $ curl {}", url(demo, name));
    let reply = demo.visit(name, None).await?;
    println!("   {}", describe(&reply));
    Ok(reply)
}

fn url(demo: Deployment, name: &str) -> String {
    format!("http://{name}.demo.localhost:{}/", demo.gateway.port())
}

fn parallel_curl(demo: Deployment, name: &str, count: usize) -> String {
    format!("curl -sZ --parallel-immediate '{}[1-{count}]'", url(demo, name))
}

fn held_ms(reply: &Reply) -> Option<&str> {
    reply.header("x-rouse-held-ms")
}

fn describe(reply: &Reply) -> String {
    let (status, took) = (reply.status.as_u16(), reply.took.as_millis());
    let held = held_ms(reply).map(|ms| format!(" (held {ms} ms)")).unwrap_or_default();
    let text = reply.header("x-rouse-reason").unwrap_or(reply.body.trim());
    format!("{status} in {took} ms{held}  {text}")
}
