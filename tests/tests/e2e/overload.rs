//! A backend that is paused, flooded, failing or slow, and tenants that take more than their share.
//! `make chaos` runs the first of these at full size, and times them.

use std::ops::Range;

use rouse_proto::Reason;
use rouse_tests::{
    client::{Pending, assert_all_served, connect_http2, send_paced},
    platform::Reply,
    process::rouse_with_descriptors,
    stack::{Plan, Stack},
    wait::{ms, until},
};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{A, B, cli::run_rouse};

async fn start(serve: &[&str]) -> Stack {
    Plan { replicas: 1, serve, ..Plan::default() }.start().await
}

fn names(stem: &str, numbers: Range<u32>) -> impl Iterator<Item = String> {
    numbers.map(move |number| format!("{stem}{number}"))
}

fn hold_all(stack: &Stack, actors: impl Iterator<Item = String>) -> Vec<Pending> {
    actors.map(|actor| stack.get(&actor).hold(60_000).start()).collect()
}

/// The lookups that these actors get in each second, over the next two.
async fn lookup_rate(stack: &Stack, actors: &[String]) -> f64 {
    let count = || actors.iter().map(|actor| stack.platform.lookups(actor)).sum::<usize>();
    let (before, started) = (count(), Instant::now());
    sleep(ms(2000)).await;
    (count() - before) as f64 / started.elapsed().as_secs_f64()
}

#[tokio::test]
async fn a_backend_that_pauses_fails_no_request_and_gets_no_extra_work() {
    let stack = start(&["--lookup-timeout=500ms"]).await;
    stack.platform.run_together(names("demo/n", 0..400));
    let capacity = stack.platform.limit_capacity(2, ms(20));
    capacity.pause_for(ms(4000));
    let replies = send_paced(50, ms(8000), |n| stack.get(&format!("demo/n{n}"))).await;
    replies.iter().for_each(|reply| reply.assert_served());
    assert!(capacity.calls_taken() <= 400 + 128, "{}", capacity.calls_taken());
    until("its queue is empty", async || capacity.backlog().is_zero()).await;
}

#[tokio::test]
async fn a_flood_of_missing_names_waits_in_rouse_and_behind_real_actors() {
    let stack = start(&[]).await;
    stack.platform.script_group("demo/missing", |script| script.lookup = Reply::Status(404, ""));
    stack.platform.run(A);
    stack.get(B).send().await.assert_served_by(B);
    stack.platform.suspend(B).await;
    stack.get(A).send().await.assert_served_by(A);
    stack.platform.limit_capacity(2, ms(40));

    // Twenty seconds of work for the backend.
    let _flood = hold_all(&stack, names("demo/missing", 0..1000));
    let queued =
        async || stack.replicas[0].metric("rouse_backend_calls_queued{call=\"lookup").await;
    until("the flood is queued", async || queued().await > 700.0).await;
    for actor in [A, B] {
        stack.get(actor).hold(6000).send().await.assert_served_by(actor);
    }
    assert!(queued().await > 100.0, "they were served only because the flood was over");
}

#[tokio::test]
async fn an_actor_that_has_just_been_created_is_found() {
    let stack = start(&[]).await;
    stack.platform.script(A, |script| script.lookup = Reply::Status(404, ""));
    stack.get(A).send().await.assert_refused(Reason::ActorNotFound);
    stack.platform.script(A, |script| script.lookup = Reply::Normal);
    stack.get(A).send().await.assert_served_by(A);
}

#[tokio::test]
async fn a_space_whose_calls_hang_takes_only_its_share_and_all_of_it_is_shown() {
    // So few that the lookups' limit cannot grow past 32, however fast the healthy ones are.
    let command = || rouse_with_descriptors(512, "serve");
    let serve = &["--max-concurrent-resumes=8", "--max-waiters=400"];
    let stack = Plan { replicas: 1, command, serve, ..Plan::default() }.start().await;
    stack.get(A).send().await.assert_served_by(A);
    stack.platform.script_group("stuck/", |script| script.resume = Reply::Silence);
    stack.platform.script_group("down/", |script| script.lookup = Reply::Silence);
    let _stuck = hold_all(&stack, names("stuck/n", 0..20));
    let _down = hold_all(&stack, names("down/n", 0..200));
    stack.until_waiters(220).await;

    let replica = &stack.replicas[0];
    let resumes = json!({"limit": 8, "under_way": 6, "queued": 14});
    until("all are shown", async || {
        let status = replica.status().await;
        status["resumes"].as_array().unwrap().len() == 220 && status["calls"]["resumes"] == resumes
    })
    .await;
    for actor in [A, B] {
        stack.get(actor).hold(1500).send().await.assert_served_by(actor);
    }
    assert!(replica.metric("rouse_backend_calls{call=\"lookup").await <= 128.0);
}

#[tokio::test]
async fn a_space_cannot_fill_the_waiter_limit_once_there_is_another() {
    let stack = start(&["--max-waiters=20"]).await;
    stack.get(A).send().await.assert_served_by(A);
    stack.platform.on_resume("greedy/a", Reply::Stall);
    let _herd = hold_all(&stack, std::iter::repeat_n("greedy/a".into(), 15));
    stack.until_waiters(15).await;
    stack.get("greedy/a").send().await.assert_refused(Reason::TooManyWaiters);
    stack.get(B).send().await.assert_served_by(B);
}

#[tokio::test]
async fn requests_whose_lookups_fail_are_waiters_and_share_one_retry_loop() {
    let stack = start(&["--max-waiters-per-actor=300"]).await;
    stack.platform.script(A, |script| script.lookup = Reply::Status(500, "the database is down"));
    let herd = hold_all(&stack, std::iter::repeat_n(A.into(), 300));
    stack.until_waiters(300).await;
    stack.get(A).send().await.assert_refused(Reason::TooManyWaiters);
    let shown = stack.replicas[0].status().await["resumes"][0].clone();
    assert_eq!(
        json!(["actor", "obstacle", "waiters"].map(|key| &shown[key])),
        json!([A, "backend_unavailable", 300])
    );
    assert!(shown["cause"].as_str().unwrap().contains("the database is down"), "{shown}");
    assert!(lookup_rate(&stack, &[A.into()]).await < 12.0);

    stack.platform.script(A, |script| script.lookup = Reply::Normal);
    assert_all_served(herd, A).await;
}

#[tokio::test]
async fn a_no_wake_request_that_waits_for_a_lookup_causes_no_resume() {
    let envoy = &["--no-wake-path=/"];
    let stack = Plan { replicas: 1, envoy, ..Plan::default() }.start().await;
    stack.platform.script(A, |script| script.lookup = Reply::Status(500, ""));
    let held = stack.get(A).start();
    stack.until_waiters(1).await;
    stack.platform.script(A, |script| script.lookup = Reply::Normal);
    held.await.unwrap().assert_refused(Reason::ActorAsleep);
    assert!(stack.platform.resumes(A).is_empty());
}

#[tokio::test]
async fn retry_after_is_honoured_across_requests_while_lookups_go_on() {
    let stack = start(&[]).await;
    stack.platform.on_resume(A, Reply::With(429, "retry-after", "60"));
    for _ in 0..3 {
        stack.get(A).hold(500).send().await.assert_refused(Reason::NoCapacity);
    }
    let held = stack.get(A).start();
    stack.until_waiters(1).await;
    stack.platform.run(A);
    assert_all_served([held], A).await;
    assert_eq!(stack.platform.resumes(A).len(), 1);

    stack.platform.on_resume(B, Reply::With(423, "retry-after", "2"));
    let held = stack.get(B).start();
    until("it is refused", async || stack.platform.resumes(B).iter().any(|c| c.answered)).await;
    stack.platform.on_resume(B, Reply::Normal);
    assert_all_served([held], B).await;
    let [first, second] = &stack.platform.resumes(B)[..] else { panic!("two calls") };
    assert!(second.started - first.started >= ms(2000));
}

#[tokio::test]
async fn starts_that_fail_back_off_until_the_actor_runs_or_is_woken_by_hand() {
    let stack = start(&[]).await;
    for actor in [A, B] {
        stack.platform.on_resume(actor, Reply::Status(422, ""));
    }
    let replies = send_paced(40, ms(4000), |n| stack.get([A, B][n as usize % 2])).await;
    replies.iter().for_each(|reply| _ = reply.assert_refused(Reason::ActorFailed));
    assert!((3..=5).contains(&stack.platform.resumes(A).len()), "{:?}", stack.platform.resumes(A));

    stack.platform.on_resume(A, Reply::Normal);
    let woke =
        run_rouse(&["wake", A, &format!("--coordinator={}", stack.replicas[0].listen)]).await;
    assert!(woke.succeeded, "{}", woke.stderr);

    stack.platform.on_resume(B, Reply::Normal);
    stack.platform.run(B);
    stack.get(B).send().await.assert_served_by(B);
    stack.platform.suspend(B).await;
    stack.get(B).send().await.assert_served_by(B);
}

#[tokio::test]
async fn lookups_that_are_only_slow_fail_no_request() {
    let stack = start(&[]).await;
    stack.platform.run_together(names("demo/n", 0..300));
    for lookup_time in [0, 1500] {
        stack.platform.script_all(|script| script.lookup_time = ms(lookup_time));
        let replies = send_paced(150, ms(2000), |n| stack.get(&format!("demo/n{n}"))).await;
        replies.iter().for_each(|reply| assert_eq!((reply.status, reply.held()), (200, None)));
    }
}

#[tokio::test]
async fn actors_that_are_booting_are_looked_up_about_once_a_second() {
    let stack = start(&[]).await;
    stack.platform.script_all(|script| script.listen_delay = ms(600_000));
    let actors: Vec<_> = names("demo/n", 0..50).collect();
    let held = hold_all(&stack, actors.iter().cloned());
    until("all have booted a while", async || {
        actors.iter().all(|a| stack.platform.lookups(a) >= 3)
    })
    .await;
    assert!(lookup_rate(&stack, &actors).await < 80.0);

    for (call, actor) in held.into_iter().zip(&actors) {
        stack.platform.host(actor).unwrap().listen();
        call.await.unwrap().assert_served_by(actor);
    }
}

#[tokio::test]
async fn a_herd_gets_the_real_obstacle_although_the_replies_miss_its_deadline() {
    let mut stack = start(&[]).await;
    stack.platform.on_resume(A, Reply::LOCKED);
    let http2 = connect_http2(stack.envoy.address).await;
    let herd: Vec<_> = (0..200).map(|_| stack.get(A).hold(3000).over(&http2).start()).collect();
    stack.platform.until_resumes(A, 1).await;
    // As a busy machine would, from just before the replies are due.
    sleep(ms(2500)).await;
    stack.replicas[0].process.freeze_every_thread().await;
    for call in herd {
        call.await.unwrap().assert_refused(Reason::ActorLocked);
    }
}
