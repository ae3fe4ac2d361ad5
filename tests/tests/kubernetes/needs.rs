//! Services that need each other.

use rouse_proto::Reason;
use rouse_tests::{
    kubernetes::{App, Namespace},
    wait::until,
};

#[tokio::test]
async fn a_need_answers_at_its_service_before_its_dependent_starts_and_sleeps_after_it_has_ended() {
    let space = Namespace::start().await;
    let store = App::new("store").key("idle", "2s").seconds("DELAY", 1).probed_every(5);
    let front = App::new("front").key("needs", "store").variable("DIES_WITHOUT", "store");
    space.add([store, front.seconds("LINGER", 8)]).await;
    let (rouse, front, store) = (space.run(&[]).await, space.actor("front"), space.actor("store"));
    rouse.ask(&front).await;
    assert_eq!(space.field("pods -l app=front", "..restartCount").await, "0");
    rouse.until_listed(&store, "needs it").await;
    assert!(!rouse.run.folder.finish(&["sleep", &store]).await.succeeded);

    rouse.sleep(&front).await;
    rouse.until_listed(&store, "has not ended yet").await;
    space.until_field("deployment/store", ".spec.replicas", "0").await;
    // A pod's object stays for a moment after its containers have exited.
    let not_ended = "--field-selector 'status.phase!=Succeeded,status.phase!=Failed'";
    assert_eq!(
        space.kubectl(&format!("get pods -l app=front {not_ended} --output name")).await,
        ""
    );

    space.kubectl("scale deployment/front --replicas 1").await;
    space.until_field("deployment/store", ".spec.replicas", "1").await;
}

#[tokio::test]
async fn a_need_in_maintenance_keeps_its_dependent_down_and_a_bad_need_is_named() {
    let space = Namespace::start().await;
    let needing = |name, needs| App::new(name).key("needs", needs);
    let apps = [
        App::new("db").key("wake_on", "never").headless(),
        needing("app", " db, "),
        needing("hen", "egg"),
        needing("egg", "hen"),
        needing("lost", "nobody"),
        needing("nosy", "kube-system/kube-dns"),
    ];
    space.add(apps).await;
    let (rouse, app, db) = (space.run(&[]).await, space.actor("app"), space.actor("db"));
    for (name, words) in [
        ("hen", "circle"),
        ("egg", "circle"),
        ("lost", "there is no actor"),
        ("nosy", "in this namespace"),
    ] {
        space.until_event(name, "CannotServe", words).await;
        rouse.until_listed(&space.actor(name), words).await;
    }
    for actor in [&app, &db] {
        rouse.run.get(actor).send().await.assert_refused(Reason::ActorAsleep);
    }
    assert_eq!(space.field("deployments", "..spec.replicas").await, "0 0 0 0 0 0");
    rouse.run.command(&["wake", "--hold=60s", &db]).await;
    until("its dependent is served", async || rouse.run.get(&app).send().await.status == 200).await;
}
