//! Services that Rouse cannot serve.

use rouse_proto::Reason;
use rouse_tests::{
    kubernetes::{Answer, App, Namespace},
    wait::until,
};
use serde_json::json;

#[tokio::test]
async fn a_bad_service_fails_alone_and_says_why() {
    let space = Namespace::start().await;
    let tenant = space.neighbour().await;
    space.grant(&[&space, &tenant]).await;
    let rouse = space.run_for(&[&space, &tenant], "", &[]).await;
    let [_, mut elder] = App::new("elder").objects(&tenant.name);
    tenant.apply([elder.take()]).await;
    space.add([App::new("owner").key("hosts", "shop.test")]).await;
    until("it is found", async || rouse.run.at("shop.test").send().await.status == 200).await;

    let selecting = |name, selector| {
        let mut app = App::new(name);
        app.service["spec"]["selector"] = selector;
        app
    };
    let sharing = |mut app: App| {
        app.workload["spec"]["template"]["metadata"]["labels"]["tier"] = "shared".into();
        app
    };
    let apps = [
        App::new("bad-idle").key("idle", "soon"),
        App::new("exec").key("ready", "exec:touch ran"),
        selecting("none", json!({"app": "owner"})).key("workload", "deployment/owner"),
        sharing(selecting("two", json!({"tier": "shared"}))),
        sharing(App::new("sound")),
    ];
    tenant.add(apps).await;
    tenant.apply([App::new("elder").objects(&tenant.name)[0].take()]).await;
    tenant.kubectl("annotate service/elder rouse/hosts=shop.test").await;
    for (name, words) in [
        ("bad-idle", "rouse/idle"),
        ("exec", "cannot run a command"),
        ("none", "of one in this namespace"),
        ("two", "selects both"),
        ("elder", "has it"),
    ] {
        let actor = tenant.actor(name);
        tenant.until_event(name, "CannotServe", words).await;
        rouse.until_listed(&actor, words).await;
        rouse.run.get(&actor).send().await.assert_refused(Reason::ActorFailed);
        assert_eq!(tenant.replicas(&format!("deployment/{name}")).await, "0");
    }
    rouse.ask(&tenant.actor("sound")).await;
    // Its pod now serves the Service `two` as well, which could not wake it again.
    until("it is kept awake", async || {
        rouse.run.why(&tenant.actor("sound")).await["note"].to_string().contains("also serve")
    })
    .await;

    // The older Service made the newer claim, which a restart must not forget.
    let noted = async || space.field("configmaps", "..data.v1").await;
    let elder = tenant.field("service/elder", ".metadata.uid").await;
    until("that is noted", async || noted().await.contains(&elder)).await;
    drop(rouse);
    let forbidden = space.neighbour().await;
    let rouse = space.run_for(&[&space, &tenant, &forbidden], "", &[]).await;
    let reply = rouse.run.get(&forbidden.actor("web")).hold(1000).send().await;
    reply.assert_refused(Reason::BackendUnavailable);
    Answer::from_actor(&rouse.run.at("shop.test").send().await, &space.actor("owner"));
    tenant.kubectl("annotate --overwrite service/bad-idle rouse/idle=1h").await;
    let mended = tenant.actor("bad-idle");
    until("it is mended", async || rouse.run.get(&mended).send().await.status == 200).await;
}
