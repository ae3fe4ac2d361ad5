//! While there is no news from the API server.

use std::{fs, path::Path, sync::atomic::Ordering::SeqCst};

use rouse_proto::Reason;
use rouse_tests::{
    docker::setting,
    kubernetes::{Answer, App, Namespace},
    wait::{ms, until},
};

use crate::under_load;

#[tokio::test]
async fn nothing_is_put_to_sleep_on_old_news() {
    let space = Namespace::start().await;
    space.add(["web", "leaver", "asleep"].map(App::new)).await;
    let (rouse, leaver) = (space.run(&[]).await, space.actor("leaver"));
    tokio::join!(rouse.ask(&leaver), async { rouse.ask(&space.actor("web")).await });
    let calls = async || {
        space.until_event("leaver", "Woke", "").await;
        space.until_event("web", "Woke", "").await;
        rouse.tap.calls.load(SeqCst)
    };
    until("requests cause no call", async || {
        let before = calls().await;
        for _ in 0..12 {
            rouse.ask(&leaver).await;
            rouse.ask(&space.actor("web")).await;
            tokio::time::sleep(ms(100)).await;
        }
        calls().await == before
    })
    .await;

    rouse.tap.is_cut.send_replace(true);
    space.kubectl("label service/leaver rouse/enabled-").await;
    for actor in [&leaver, &space.actor("web")] {
        assert!(!rouse.run.folder.finish(&["sleep", actor]).await.succeeded);
        rouse.ask(actor).await;
    }
    let asleep = space.actor("asleep");
    rouse.run.get(&asleep).hold(1000).send().await.assert_refused(Reason::BackendUnavailable);
    tokio::join!(rouse.ask(&asleep), async { rouse.tap.is_cut.send_replace(false) });
    assert!(!rouse.run.folder.finish(&["sleep", &leaver]).await.succeeded);
    assert_eq!(rouse.tap.scale_downs.load(SeqCst), 0);
    rouse.sleep(&space.actor("web")).await;
}

/// Pods on the node's own network all have the same address.
#[tokio::test]
async fn no_request_reaches_a_pod_that_took_the_address_while_the_watches_were_silent() {
    let space = Namespace::alone().await;
    let on_node = |name| App::new(name).headless().probed_every(1).pod("hostNetwork", true.into());
    space.add([on_node("first"), on_node("thief").unlabelled()]).await;
    let (rouse, first) = (space.run(&[]).await, space.actor("first"));
    rouse.ask(&first).await;
    rouse.tap.mutes_watches.send_replace(true);
    space.kubectl("scale deployment/first --replicas 0").await;
    space.until_field("pods -l app=first", ".items[*].metadata.name", "").await;
    space.kubectl("scale deployment/thief --replicas 1").await;
    space.kubectl("rollout status deployment/thief").await;
    let reply = rouse.run.get(&first).hold(2000).send().await;
    assert!(!reply.header("x-rouse-reason").is_empty(), "{reply:?}");
    // The next test may need the node's port.
    drop(rouse);
    space.kubectl("delete deployment/first deployment/thief --cascade=foreground").await;
}

/// It runs last, by its name, since the cluster's controllers are slow for a while after it.
#[tokio::test]
async fn running_actors_are_served_while_the_api_server_restarts() {
    let stop = Path::new(&setting("TEST_CLUSTER_STATE")).join("restart-api");
    let space = Namespace::alone().await;
    space.add([App::new("web").probed_every(1), App::new("asleep")]).await;
    let (rouse, actor) = (space.run(&[]).await, space.actor("web"));
    rouse.ask(&actor).await;
    space.kubectl("rollout status deployment/web").await;
    let restart = async {
        fs::write(&stop, "").unwrap();
        rouse.run.process.logs(&["until it is back"]).await;
        fs::remove_file(&stop).unwrap();
        let (woken, asleep) = (rouse.run.get(&space.actor("asleep")), space.actor("asleep"));
        let first = woken.hold(60_000).send().await;
        // The controllers may take longer than a hold to come back.
        if first.status != 200 {
            rouse.ask(&asleep).await;
        }
    };
    for reply in under_load(|| rouse.run.get(&actor), restart).await {
        Answer::from_actor(&reply, &actor);
    }
    assert_eq!(rouse.tap.scale_downs.load(SeqCst), 0);
}
