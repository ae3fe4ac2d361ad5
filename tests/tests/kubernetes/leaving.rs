//! Taking a Service, or its namespace, away from Rouse.

use rouse_proto::Reason;
use rouse_tests::{
    kubernetes::{Answer, App, Namespace, shell},
    wait::{ms, until},
};

use serde_json::json;

use crate::under_load;

const REMOVE_KEY: &str =
    r#"--type merge --patch '{"spec": {"selector": {"rouse/intercept": null}}}'"#;

async fn until_nothing_is_stored(home: &Namespace) {
    let stored = "configmaps -l app.kubernetes.io/managed-by=rouse --field-selector metadata.name!=rouse-intercept-ports";
    home.until_field(stored, "..metadata.name", "").await;
}

#[tokio::test]
async fn removing_the_label_scales_a_sleeper_up_even_if_rouse_was_down_at_the_time() {
    let space = Namespace::start().await;
    space
        .add([
            App::new("now").replicas(2),
            App::new("meanwhile").replicas(1),
            App::new("never-ran"),
        ])
        .await;
    let rouse = space.run(&[]).await;
    let sleep = async |name| {
        rouse.ask(&space.actor(name)).await;
        rouse.sleep(&space.actor(name)).await;
    };
    tokio::join!(sleep("now"), sleep("meanwhile"));
    space.kubectl("label service/now service/never-ran rouse/enabled-").await;
    space.until_event("now", "Released", "from 0 to 2").await;
    drop(rouse);
    space.kubectl("label service/meanwhile rouse/enabled-").await;
    let _rouse = space.run(&[]).await;
    until_nothing_is_stored(&space).await;
    assert_eq!(
        space.field("deployments meanwhile never-ran now", "..spec.replicas").await,
        "1 0 2"
    );
}

#[tokio::test]
async fn removing_the_key_or_the_label_fails_no_call_and_leaves_the_workload_running() {
    let space = Namespace::start().await;
    let app = |name| App::new(name).intercepted().key("idle", "2s").probed_every(1);
    space.add(["key", "label"].map(app)).await;
    let (rouse, caller) = (space.run_intercepting(&[&space], 8).await, space.caller().await);
    let leave = async |name, first: String, words, second: String| {
        let (actor, workload) = (space.actor(name), format!("deployment/{name}"));
        space.until_routed(name).await;
        Answer::from_actor(&caller.get(name).send().await, &actor);
        space.until_field(&workload, ".spec.replicas", "0").await;
        space.kubectl(&first).await;
        space.until_event(name, "Released", "from 0 to 1").await;
        rouse.until_listed(&actor, words).await;
        rouse.run.get(&actor).send().await.assert_refused(Reason::InvalidActor);
        // Its idle time passes with no call that Rouse could see.
        tokio::time::sleep(ms(7000)).await;
        assert_eq!(space.replicas(&workload).await, "1");
        let finish = async {
            space.kubectl(&second).await;
            space
                .until_field(
                    &format!("endpointslice/{name}-rouse-ipv4 --ignore-not-found"),
                    ".kind",
                    "",
                )
                .await;
        };
        for reply in under_load(|| caller.get(name), finish).await {
            Answer::from_actor(&reply, &actor);
        }
    };
    let [key, label] =
        [format!("patch service/NAME {REMOVE_KEY}"), "label service/NAME rouse/enabled-".into()];
    let of = |command: &String, name| command.replace("NAME", name);
    tokio::join!(
        leave("key", of(&key, "key"), "no longer intercepted", of(&label, "key")),
        leave("label", of(&label, "label"), "remove the key", of(&key, "label")),
    );
    until_nothing_is_stored(&space).await;
    drop(rouse);
    for name in ["key", "label"] {
        until("it is served with no Rouse", async || caller.get(name).send().await.status == 200)
            .await;
    }
}

#[tokio::test]
async fn namespaces_come_and_go_by_their_label() {
    let home = Namespace::start().await;
    let selector = format!("managed-by={}", home.name);
    home.grant_with(&format!("namespaceSelector={selector}")).await;
    let rouse =
        home.run_for(&[], &format!("coordinator: {{ namespace_selector: {selector} }}"), &[]).await;
    let space = home.neighbour().await;
    let (actor, name) = (space.actor("web"), &space.name);
    let join = async || {
        space.add([App::new("web")]).await;
        rouse.run.get(&actor).send().await.assert_refused(Reason::ActorNotFound);
        shell(&format!("kubectl label namespace {name} {selector}"), "").await;
        until("it is served", async || rouse.run.get(&actor).send().await.status == 200).await;
    };
    join().await;
    shell(&format!("kubectl delete namespace {name} && kubectl create namespace {name}"), "").await;
    until_nothing_is_stored(&home).await;
    join().await;
    rouse.sleep(&actor).await;
    shell(&format!("kubectl label namespace {name} managed-by-"), "").await;
    space.until_event("web", "Released", "from 0 to 1").await;
    shell(&format!("kubectl delete clusterrole,clusterrolebinding rouse-actors-{}", home.name), "")
        .await;
}

#[tokio::test]
async fn a_workload_is_handed_back_after_a_failed_wake_and_when_it_never_got_a_port() {
    let space = Namespace::start().await;
    let tcp = |name| App::new(name).ports(json!([{"port": 9000}])).intercepted();
    space.add([tcp("first"), App::new("denied").replicas(1)]).await;
    let rouse = space.run_intercepting(&[&space], 2).await;
    space.until_routed("first").await;
    space.add([tcp("late").replicas(1).key("hosts", "late.test")]).await;
    space.until_event("late", "CannotIntercept", "no free port").await;
    let (denied, late) = (space.actor("denied"), space.actor("late"));
    until("both run", async || rouse.run.at("late.test").send().await.status == 200).await;
    rouse.ask(&denied).await;
    tokio::join!(rouse.sleep(&denied), rouse.sleep(&late));

    let allow = async |verbs: &str| {
        let patch = format!(r#"[{{"op": "replace", "path": "/rules/3/verbs", "value": {verbs}}}]"#);
        space
            .kubectl(&format!(
                "patch role/rouse-actors-{} --type json --patch '{patch}'",
                space.name
            ))
            .await
    };
    allow(r#"["get"]"#).await;
    rouse.run.get(&denied).hold(2000).send().await.assert_refused(Reason::BackendUnavailable);
    space.kubectl("label service/denied rouse/enabled-").await;
    space.kubectl(&format!("patch service/late {REMOVE_KEY}")).await;
    allow(r#"["get", "patch"]"#).await;
    for name in ["denied", "late"] {
        space.until_event(name, "Released", "from 0 to 1").await;
    }

    // Its idle time starts again with the key, since Rouse has not seen its calls until then.
    let unused = async || rouse.run.why(&late).await["unused_ms"].as_u64();
    until("it seems unused", async || unused().await > Some(4000)).await;
    space.kubectl(&format!("patch service/late {}", REMOVE_KEY.replace("null", r#""true""#))).await;
    until("it counts as used", async || unused().await.is_some_and(|time| time < 4000)).await;
}
