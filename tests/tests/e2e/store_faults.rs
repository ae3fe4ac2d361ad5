//! A Valkey that is lost, fails over, or limits what Rouse may do.

use rouse_proto::Reason;
use rouse_tests::{
    client::assert_all_served,
    platform::{Platform, Reply},
    replica::Replica,
    stack::{Plan, Stack, envoy_for, start_replicas},
    valkey::{Valkey, lease_key, start_cluster},
    wait::{ms, until, until_some},
};
use tokio::time::sleep;

use crate::{A, B, C};

pub async fn add_user(valkey: &Valkey, extra_rules: &[&str]) -> String {
    valkey.add_user(include_str!("../../../docs/security.md"), extra_rules).await
}

#[tokio::test]
async fn running_actors_are_served_and_replicas_start_while_valkey_is_down() {
    let mut stack = Stack::start().await;
    stack.platform.run(B);
    stack.valkey.process.kill();
    for replica in &mut stack.replicas {
        replica.restart().await;
        assert_eq!(replica.metric("rouse_store_up").await, 0.0);
    }
    stack.get(B).send().await.assert_served_by(B);
    let calls = stack.hold_on_every_replica(A).await;
    assert!(stack.platform.resumes(A).is_empty());

    stack.valkey.restart().await;
    assert_all_served(calls, A).await;
    assert_eq!(stack.platform.resumes(A).len(), 1);
    stack.replicas[0].until_metric("rouse_store_up", 1).await;
}

#[tokio::test]
async fn a_restart_that_loses_the_lease_costs_no_request_and_cancels_no_call() {
    let mut stack = Stack::start().await;
    stack.platform.on_resume(A, Reply::Stall);
    let calls = stack.hold_on_every_replica(A).await;
    stack.platform.until_resumes(A, 1).await;
    stack.valkey.restart().await;
    stack.get(B).send().await.assert_served_by(B);

    stack.platform.on_resume(A, Reply::Normal);
    assert_all_served(calls, A).await;
    let resumes = stack.platform.resumes(A);
    assert!(resumes[0].answered && resumes.is_sorted_by(|a, b| a.token < b.token), "{resumes:?}");
}

#[tokio::test]
async fn a_frozen_valkey_is_named_and_then_forgotten() {
    let mut stack = Stack::start().await;
    stack.platform.run(B);
    stack.valkey.process.freeze_every_thread().await;
    let patient = stack.get(A).start();
    for hold in [600, 3000] {
        let reply = stack.get(C).hold(hold).send().await;
        reply.assert_refused(Reason::LeaseStoreUnavailable).assert_ended_at(hold);
        stack.get(B).send().await.assert_served_by(B);
    }
    stack.valkey.process.thaw();
    assert_all_served([patient], A).await;
}

#[tokio::test]
async fn proceed_resumes_without_valkey_once_for_each_replica() {
    let mut stack = Plan { serve: &["--on-store-loss=proceed"], ..Plan::default() }.start().await;
    stack.valkey.process.kill();
    stack.platform.on_resume(A, Reply::Stall);
    let mut calls = stack.hold_on_every_replica(A).await;
    calls.extend((0..10).map(|_| stack.get(A).start()));
    stack.until_waiters(calls.len()).await;
    stack.platform.until_resumes(A, 2).await;

    stack.platform.on_resume(A, Reply::Normal);
    assert_all_served(calls, A).await;
    assert_eq!(stack.platform.resumes(A).len(), 2);
}

#[tokio::test]
async fn a_holder_whose_connections_are_cut_shows_itself_again_and_keeps_its_lease() {
    let stack = Stack::start().await;
    stack.platform.on_resume(A, Reply::Stall);
    let calls = stack.hold_on_every_replica(A).await;
    stack.platform.until_resumes(A, 1).await;
    let owner = stack.valkey.lease(A).await.unwrap()["owner"].clone();
    sleep(ms(1100)).await;

    assert_eq!(stack.valkey.ask::<u32>(&["CLIENT", "KILL", "TYPE", "pubsub"]).await, 2);
    let channels = async || stack.valkey.ask::<Vec<String>>(&["PUBSUB", "SHARDCHANNELS"]).await;
    until("both have subscribed again", async || channels().await.len() == 2).await;
    assert!(channels().await.iter().all(|channel| channel.starts_with("rouse:v1:{demo/a}:")));
    assert_eq!(stack.valkey.lease(A).await.unwrap()["owner"], owner);

    stack.platform.on_resume(A, Reply::Normal);
    assert_all_served(calls, A).await;
    until("no subscription is left", async || channels().await.is_empty()).await;
}

#[tokio::test]
async fn a_standalone_failover_is_followed_and_the_holder_keeps_its_lease() {
    let mut stack = Stack::start().await;
    let successor = stack.valkey.start_replica().await;
    stack.platform.on_resume(A, Reply::Stall);
    let calls = stack.hold_on_every_replica(A).await;
    stack.platform.until_resumes(A, 1).await;

    stack.valkey.ask::<()>(&["FAILOVER"]).await;
    for replica in &stack.replicas {
        replica.process.logs(&["connected to Valkey", &successor.port.to_string()]).await;
    }
    stack.get(B).send().await.assert_served_by(B);
    stack.platform.on_resume(A, Reply::Normal);
    assert_all_served(calls, A).await;
    assert_eq!(stack.platform.resumes(A).len(), 1);

    stack.valkey.process.kill();
    successor.ask::<()>(&["CLIENT", "KILL", "TYPE", "normal"]).await;
    stack.get(C).send().await.assert_served_by(C);
}

#[tokio::test]
async fn a_cluster_failover_costs_no_request() {
    let (platform, mut nodes) = (Platform::start(), start_cluster(1).await);
    let (backend, seeds) = (platform.url(), [nodes[0].url(), nodes[1].url()]);
    let flags =
        ["--backend", &backend, "--valkey-cluster", "--valkey", &seeds[0], "--valkey", &seeds[1]];
    let replicas = start_replicas(2, &flags).await;
    let envoy = envoy_for(&replicas, &[]).await;
    platform.run(B);
    platform.on_resume(A, Reply::Stall);
    let mut calls: Vec<_> = (0..4).map(|_| envoy.get(A).start()).collect();
    platform.until_resumes(A, 1).await;

    let owner = until_some("a node has the lease", async || {
        for (index, node) in nodes.iter().enumerate() {
            if node.try_ask(&["EXISTS", &lease_key(A)]).await == Ok(1) {
                return Some(index);
            }
        }
        None
    });
    let owner = owner.await;
    nodes[owner].process.kill();
    envoy.get(B).send().await.assert_served_by(B);
    let spread: Vec<_> = (0..12).map(|number| format!("demo/n{number}")).collect();
    let cold: Vec<_> = spread.iter().map(|actor| envoy.get(actor).hold(30_000).start()).collect();
    for (call, actor) in cold.into_iter().zip(&spread) {
        call.await.unwrap().assert_served_by(actor);
        assert_eq!(platform.resumes(actor).len(), 1);
    }

    calls.push(envoy.get(A).start());
    platform.on_resume(A, Reply::Normal);
    assert_all_served(calls, A).await;
}

#[tokio::test]
async fn the_documented_acl_is_enough_and_the_password_is_shown_nowhere() {
    let (platform, valkey) = (Platform::start(), Valkey::start(&[]).await);
    let (backend, url) = (platform.url(), add_user(&valkey, &[]).await);
    let flags = ["--backend", &backend, "--valkey", &url, "--log-level=debug", "--lease-ttl=10s"];
    let mut replicas = start_replicas(2, &flags).await;
    platform.on_resume(A, Reply::Stall);
    let doomed = replicas[0].wake(A, 20_000);
    platform.until_resumes(A, 1).await;
    let follower = replicas[1].wake(A, 20_000);
    replicas[1].until_metric("rouse_resumes_under_way{role=\"follower\"", 1).await;
    let status = replicas[1].status().await.to_string();
    doomed.abort();
    replicas[0].process.kill();
    platform.on_resume(A, Reply::Normal);

    assert!(format!("{:?}", follower.await.unwrap()).starts_with("Route"));
    assert_eq!(valkey.ask::<Vec<redis::Value>>(&["ACL", "LOG"]).await, []);
    assert!(!(status + &replicas[1].process.log()).contains("s3cr3t"));
}

#[tokio::test]
async fn a_forbidden_command_or_a_wrong_password_is_named() {
    let (platform, valkey) = (Platform::start(), Valkey::start(&[]).await);
    for (rule, named) in
        [("-ssubscribe", "ssubscribe"), ("-time", "time"), ("resetpass", "password")]
    {
        let url = add_user(&valkey, &[rule]).await;
        let replica = Replica::start(&["--backend", &platform.url(), "--valkey", &url]).await;
        let outcome = format!("{:?}", replica.wake(A, 400).await.unwrap());
        assert!(outcome.contains("lease_store_unavailable"), "{rule}: {outcome}");
        replica.process.logs(&["--valkey", named]).await;
        assert!(!replica.process.log().contains("s3cr3t"));
    }
}

#[tokio::test]
async fn a_foreign_value_under_the_lease_key_is_waited_out() {
    let stack = Stack::start().await;
    stack.valkey.ask::<()>(&["SET", &lease_key(A), "not a lease", "PX", "700"]).await;
    let reply = stack.get(A).send().await;
    reply.assert_served_by(A);
    assert!(reply.took > ms(300), "{reply:?}");
}
