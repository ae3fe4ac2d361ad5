//! A store that answers, and is slow, forgetful or of no use.

use std::fs;

use rouse_proto::Reason;
use rouse_tests::{
    client::assert_all_served,
    platform::{Platform, Reply},
    process::tool,
    relay::Relay,
    replica::Replica,
    stack::{Plan, Stack, envoy_for, start_replicas},
    valkey::{Valkey, lease_key},
    wait::{ms, until},
};

use crate::{A, B, doctor::assert_finds};

async fn assert_named_everywhere(store: &Valkey, cause: &str) -> Replica {
    let platform = Platform::start();
    let replica = Replica::start(&["--backend", &platform.url(), "--valkey", &store.url()]).await;
    replica.process.logs(&["Valkey", cause]).await;
    assert_eq!(replica.metric("rouse_store_up").await, 0.0, "{cause}");
    let status = replica.status().await["store"].clone();
    assert!(status["up"] == false && status["error"].as_str().unwrap().contains(cause), "{status}");
    assert_finds(&["--valkey", &store.url()], &[cause]).await;
    replica
}

#[tokio::test]
async fn an_old_redis_and_a_sentinel_are_named() {
    let old = Valkey::start_as(tool("redis-6"), &[]).await;
    assert_named_everywhere(&old, "needs Valkey 7.2 or Redis 7.0").await;

    let (folder, mut sentinel) = (tempfile::tempdir().unwrap(), tool("valkey-server"));
    let file = folder.path().join("sentinel.conf");
    fs::write(&file, "").unwrap();
    sentinel.arg(file).arg("--sentinel");
    assert_named_everywhere(&Valkey::start_as(sentinel, &[]).await, "it is a Sentinel").await;
}

#[tokio::test]
async fn a_store_that_is_full_or_refuses_writes_is_named_until_it_is_mended() {
    let valkey = Valkey::start(&[]).await;
    for (setting, cause) in
        [("maxmemory", "it is full"), ("min-replicas-to-write", "it refuses writes")]
    {
        valkey.ask::<()>(&["CONFIG", "SET", setting, "1"]).await;
        let replica = assert_named_everywhere(&valkey, cause).await;
        for (value, is_up) in [("0", 1), ("1", 0), ("0", 1)] {
            valkey.ask::<()>(&["CONFIG", "SET", setting, value]).await;
            replica.until_metric("rouse_store_up", is_up).await;
        }
    }
}

#[tokio::test]
async fn a_policy_that_evicts_is_named() {
    let valkey =
        Valkey::start(&["--maxmemory", "100mb", "--maxmemory-policy", "volatile-ttl"]).await;
    assert_finds(&["--valkey", &valkey.url()], &["volatile-ttl", "noeviction"]).await;
    let replica =
        Replica::start(&["--backend", &Platform::start().url(), "--valkey", &valkey.url()]).await;
    replica.process.logs(&["volatile-ttl", "noeviction"]).await;
}

#[tokio::test]
async fn a_holder_takes_back_a_lease_that_vanished_before_a_follower_does() {
    let stack = Plan { serve: &["--lease-ttl=4s"], ..Plan::default() }.start().await;
    stack.platform.on_resume(A, Reply::Stall);
    let calls = stack.hold_on_every_replica(A).await;
    stack.platform.until_resumes(A, 1).await;
    let owner = stack.valkey.lease(A).await.unwrap()["owner"].clone();
    let follower = &stack.replicas[1 - stack.holder(A).await.unwrap()];
    follower.until_metric("rouse_resumes_under_way{role=\"follower\"", 1).await;

    stack.valkey.ask::<()>(&["DEL", &lease_key(A)]).await;
    until("it has a holder again", async || stack.holder(A).await.is_some()).await;
    assert_eq!(stack.valkey.lease(A).await.unwrap()["owner"], owner);
    stack.platform.on_resume(A, Reply::Normal);
    assert_all_served(calls, A).await;
    assert_eq!(stack.platform.resumes(A).len(), 1);
}

#[tokio::test]
async fn a_lease_that_is_granted_after_the_wait_for_it_has_ended_is_released() {
    let serve = &["--on-store-loss=proceed", "--lease-ttl=10s"];
    let Stack { envoy, replicas, valkey, platform } =
        &Plan { replicas: 1, serve, ..Plan::default() }.start().await;
    envoy.get(B).send().await.assert_served_by(B);
    until("that lease is gone", async || valkey.lease(B).await.is_none()).await;
    platform.on_resume(A, Reply::Stall);
    valkey.ask::<()>(&["CONFIG", "RESETSTAT"]).await;
    valkey.ask::<()>(&["CLIENT", "PAUSE", "2500", "WRITE"]).await;

    envoy.get(A).hold(0).send().await.assert_refused(Reason::ResumeInProgress);
    replicas[0].process.logs(&["lease store failed", "no answer"]).await;
    valkey.until_says(&["INFO", "commandstats"], "cmdstat_del:calls=1").await;
    assert_eq!(valkey.lease(A).await, None);
}

#[tokio::test]
async fn a_valkey_that_answers_over_a_second_late_still_gives_one_resume() {
    let (platform, valkey) = (Platform::start(), Valkey::start(&[]).await);
    let relay = Relay::start(valkey.port.address).await;
    relay.set_delay(ms(1300));
    let (backend, store) = (platform.url(), format!("valkey://{}", relay.port));
    let replicas = start_replicas(2, &["--backend", &backend, "--valkey", &store]).await;
    let envoy = envoy_for(&replicas, &["--hold=30s"]).await;
    platform.script(A, |script| script.resume_time = ms(3000));

    assert_all_served((0..6).map(|_| envoy.get(A).start()).collect::<Vec<_>>(), A).await;
    assert_eq!(platform.resumes(A).len(), 1);
    for replica in &replicas {
        assert!(!replica.process.log().contains("lost "), "{}", replica.process.log());
    }
}
