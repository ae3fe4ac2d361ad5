//! One resume for all waiters, and a deadline for each.

use rouse_proto::Reason;
use rouse_tests::{
    client::assert_all_served,
    platform::{Platform, Reply},
    replica::Replica,
    stack::{Plan, Stack, envoy_for},
    wait::{ms, until},
};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{A, B};

#[tokio::test]
async fn a_sleeping_actor_is_woken_and_only_that_request_is_marked_as_held() {
    let stack = Stack::start().await;
    stack.platform.script(A, |script| script.resume_time = ms(200));

    let cold = stack.get(A).send().await;
    cold.assert_served_by(A);
    assert!((ms(199)..=cold.took + ms(1)).contains(&cold.held().unwrap()), "{cold:?}");
    let warm = stack.get(A).send().await;
    warm.assert_served_by(A);
    assert_eq!(warm.held(), None);
    assert_eq!(stack.platform.resumes(A).len(), 1);
    until("the lease is gone", async || stack.valkey.ask::<u32>(&["DBSIZE"]).await == 0).await;
}

#[tokio::test]
async fn one_replica_needs_no_valkey() {
    let platform = Platform::start();
    let replicas = [Replica::start(&["--backend", &platform.url()]).await];
    let envoy = envoy_for(&replicas, &[]).await;
    platform.script(A, |script| script.resume_time = ms(100));

    assert_all_served((0..20).map(|_| envoy.get(A).start()).collect::<Vec<_>>(), A).await;
    assert_eq!(platform.resumes(A).len(), 1);
}

#[tokio::test]
async fn a_herd_on_two_replicas_causes_one_resume() {
    let stack = Plan { envoy_workers: 2, ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::Stall);
    let mut herd: Vec<_> = (0..500).map(|_| stack.get(A).start()).collect();
    stack.until_waiters(500).await;
    // On a busy machine a replica can miss a health check, and then gets nothing until its next.
    for replica in &stack.replicas {
        until("both replicas have waiters", async || {
            herd.push(stack.get(A).start());
            replica.waiters().await > 0
        })
        .await;
    }

    stack.platform.on_resume(A, Reply::Normal);
    assert_all_served(herd, A).await;
    assert_eq!(stack.platform.resumes(A).len(), 1);
}

#[tokio::test]
async fn a_late_arrival_gets_its_whole_hold() {
    for replicas in [1, 2] {
        let stack = Plan { replicas, envoy: &["--hold=2s"], ..Plan::default() }.start().await;
        stack.platform.on_resume(A, Reply::LOCKED);
        let start = Instant::now();
        let first = stack.get(A).start();
        sleep_until(start + ms(1800)).await;
        let late = stack.get(A).start();

        first.await.unwrap().assert_refused(Reason::ActorLocked).assert_ended_at(2000);
        sleep_until(start + ms(3000)).await;
        stack.platform.on_resume(A, Reply::Normal);
        let late = late.await.unwrap();
        late.assert_served_by(A);
        assert!(late.held().unwrap() > ms(1000));
    }
}

#[tokio::test]
async fn long_and_short_holds_each_end_by_their_own_deadline() {
    let stack = Plan { replicas: 1, ..Plan::default() }.start().await;
    stack.platform.script_all(|script| script.resume = Reply::Stall);
    for (actor, first_hold, second_hold) in [(A, 2000, 500), (B, 500, 2000)] {
        let first = stack.get(actor).hold(first_hold).start();
        stack.platform.until_resumes(actor, 1).await;
        let second = stack.get(actor).hold(second_hold).start();
        for (call, hold) in [(first, first_hold), (second, second_hold)] {
            call.await.unwrap().assert_refused(Reason::ResumeInProgress).assert_ended_at(hold);
        }
    }
}

#[tokio::test]
async fn the_hold_is_capped_by_max_hold_and_by_grpc_timeout() {
    let stack = Plan { envoy: &["--max-hold=1500ms"], ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::LOCKED);
    let capped = stack.get(A).hold(50_000).start();
    let timed = stack.get(A).header("grpc-timeout", "400m").send().await;
    timed.assert_refused(Reason::ActorLocked).assert_ended_at(400);
    capped.await.unwrap().assert_refused(Reason::ActorLocked).assert_ended_at(1500);
}

#[tokio::test]
async fn a_resume_goes_on_when_every_waiter_has_left() {
    let stack = Stack::start().await;
    stack.platform.on_resume(A, Reply::Stall);
    let waiters = stack.hold_on_every_replica(A).await;
    stack.platform.until_resumes(A, 1).await;
    drop(waiters);
    stack.until_waiters(0).await;

    stack.platform.on_resume(A, Reply::Normal);
    until("the call ends", async || stack.platform.resumes(A)[0].ended.is_some()).await;
    assert!(stack.platform.resumes(A)[0].answered);
    stack.get(A).send().await.assert_served_by(A);
    assert_eq!(stack.platform.resumes(A).len(), 1);
}

#[tokio::test]
async fn retries_stop_when_the_last_waiter_leaves() {
    let stack = Stack::start().await;
    stack.platform.on_resume(A, Reply::LOCKED);
    stack.get(A).hold(500).send().await.assert_refused(Reason::ActorLocked);
    until("the lease is released", async || stack.holder(A).await.is_none()).await;

    let calls = stack.platform.resumes(A);
    assert!(calls.len() > 1 && calls.is_sorted_by(|a, b| a.token < b.token), "{calls:?}");
    sleep(ms(600)).await;
    assert_eq!(stack.platform.resumes(A).len(), calls.len());
}

#[tokio::test]
async fn requests_wait_for_an_actor_that_is_slow_to_listen() {
    // With two, the request in the gap reaches a replica that knows nothing of the resume.
    for replicas in [1, 2] {
        let stack = Plan { replicas, ..Plan::default() }.start().await;
        stack.platform.script(A, |script| script.listen_delay = ms(300));
        let first = stack.get(A).start();
        until("the resume returns", async || stack.platform.host(A).is_some()).await;
        let in_the_gap = (0..4).map(|_| stack.get(A).post("body").start());
        assert_all_served(in_the_gap.chain([first]).collect::<Vec<_>>(), A).await;
        assert_eq!(stack.platform.resumes(A).len(), 1);
    }
}

#[tokio::test]
async fn an_http_ready_check_waits_for_a_2xx_on_every_replica() {
    for (path, status) in [("/status/204", 200), ("/status/500", 504)] {
        let check = format!("--ready-check=http:{path}");
        let stack = Plan { serve: &[&check], ..Plan::default() }.start().await;
        for _ in 0..3 {
            assert_eq!(stack.get(A).hold(500).send().await.status, status);
        }
    }
}

#[tokio::test]
async fn a_no_wake_path_wakes_nothing() {
    let stack = Plan { envoy: &["--no-wake-path=/healthz"], ..Plan::default() }.start().await;
    stack.get(A).path("/healthz?deep").send().await.assert_refused(Reason::ActorAsleep);
    assert!(stack.platform.resumes(A).is_empty());

    stack.get(A).send().await.assert_served_by(A);
    assert_eq!(stack.get(A).path("/healthz").send().await.assert_served_by(A).path, "/healthz");
}

#[tokio::test]
async fn a_hold_of_zero_starts_one_attempt_and_waits_only_for_the_lookup() {
    let stack = Stack::start().await;
    stack.platform.on_resume(A, Reply::LOCKED);
    stack.get(A).hold(0).send().await.assert_refused(Reason::ResumeInProgress);
    stack.platform.until_resumes(A, 1).await;
    until("the lease is released", async || stack.holder(A).await.is_none()).await;
    assert_eq!(stack.platform.resumes(A).len(), 1);

    stack.platform.run(A);
    stack.get(A).hold(0).send().await.assert_served_by(A);

    stack.platform.script(B, |script| script.lookup = Reply::Silence);
    let unanswered = stack.get(B).hold(0).send().await;
    unanswered.assert_refused(Reason::BackendUnavailable).assert_ended_at(1000);
}
