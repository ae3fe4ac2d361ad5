//! Rouse itself on the cluster.

use std::{fs, net::SocketAddr};

use rouse_tests::{
    client::Call,
    guide::blocks_in,
    kubernetes::{Answer, App, Chart, Namespace, shell},
    process::{in_repository, rouse, run, tool},
    valkey::lease_key,
    wait::{until, until_some},
};
use serde_json::Value;

use crate::under_load;

const GUIDE: &str = include_str!("../../../docs/kubernetes.md");

/// This cluster enforces no NetworkPolicy, so the test reaches Rouse's pods as a tenant's pod could.
async fn assert_closed_to_tenants(
    gateway: String,
    coordinator: String,
    valkey: String,
    actor: &str,
) {
    let metrics: SocketAddr = format!("{gateway}:9901").parse().unwrap();
    Call::get(metrics, "/stats/prometheus").send().await.assert_served();
    assert_eq!(Call::get(metrics, "/healthcheck/ok").post("").send().await.status, 404);
    assert!(tokio::net::TcpStream::connect((metrics.ip(), 9900)).await.is_err());

    let mut write = tool("valkey-cli");
    write.args(["-h", &valkey, "set", "tenant", "here"]);
    assert!(run(write).await.stdout.contains("NOAUTH"));

    let mut sleep = rouse("sleep");
    sleep.args([actor, "--coordinator", &format!("{coordinator}:7400")]);
    assert!(run(sleep).await.stderr.contains("only an operator"));
}

#[tokio::test]
async fn the_guide_works_and_no_request_fails_when_rouses_own_pods_go() {
    let home = Namespace::alone().await;
    let apps = home.neighbour().await;
    let (web, slow) = (App::new("web").unlabelled(), App::new("slow").seconds("DELAY", 6));
    apps.add([web.probed_every(10).replicas(1), slow]).await;
    let chart = Chart::install(&home, &apps).await;
    let commands: Vec<_> = blocks_in(GUIDE, "sh").skip(1).collect();
    let (uninstall, commands) = commands.split_last().unwrap();
    for block in commands {
        chart.follow(block).await;
    }
    chart.try_it_out().await;
    let (call, web, slow) = (chart.visitor().await, apps.actor("web"), apps.actor("slow"));
    Answer::from_actor(&call("web").send().await, &web);

    let pod_ip = async |name| {
        home.field(&format!("pods -l app.kubernetes.io/name={name}"), ".items[0].status.podIP")
            .await
    };
    assert_closed_to_tenants(
        pod_ip("rouse-gateway").await,
        pod_ip("rouse-coordinator").await,
        pod_ip("rouse-valkey").await,
        &web,
    )
    .await;

    let kill_holder = async {
        let read = format!("exec deployment/rouse-valkey -- valkey-cli get '{}'", lease_key(&slow));
        let find = async || serde_json::from_str::<Value>(&home.kubectl(&read).await).ok();
        let holder = until_some("it has a holder", find).await["node"].take();
        home.kubectl(&format!("delete pod {holder} --force --grace-period 0")).await;
    };
    for reply in under_load(|| call("slow"), kill_holder).await {
        Answer::from_actor(&reply, &slow);
    }

    apps.kubectl("annotate service/slow rouse/idle=2s").await;
    apps.until_field("deployment/slow", ".spec.replicas", "0").await;
    // The coordinators go first and alone, while the gateways' DNS still lists only the old ones.
    let restart = chart.roll(
        "rouse-coordinator",
        "kubectl rollout restart --namespace rouse deployment/rouse-coordinator",
    );
    let mut cold = Vec::new();
    let hot = under_load(|| call("web").hold(5000), async {
        cold = under_load(|| call("slow"), restart).await
    });
    for (replies, actor) in [(hot.await, &web), (cold, &slow)] {
        for reply in replies {
            Answer::from_actor(&reply, actor);
        }
    }
    apps.until_field("deployment/slow", ".spec.replicas", "0").await;

    apps.kubectl("annotate service/slow rouse/hosts=web.other.apps.example.com").await;
    apps.until_event("slow", "CannotServe", "--allow-hosts").await;
    chart.follow(uninstall).await;
    assert_eq!(apps.replicas("deployment/slow").await, "1");
    assert_eq!(
        home.kubectl("get configmaps,jobs,roles --output name").await,
        "configmap/kube-root-ca.crt"
    );
    let rights = async || apps.kubectl("get roles,rolebindings --output name").await;
    until("its rights are gone", async || rights().await.is_empty()).await;
}

#[tokio::test]
async fn the_api_server_accepts_every_overlay_and_the_chart_for_all_namespaces() {
    let space = Namespace::start().await;
    let apply = format!("kubectl apply --namespace {} --dry-run=server -f -", space.name);
    let overlays = fs::read_dir(in_repository("deploy/kubernetes")).unwrap().flatten();
    let sources = overlays.map(|one| format!("kubectl kustomize '{}'", one.path().display()));
    let chart = "helm template rouse deploy/helm/rouse --set allNamespaces=true,valkey.urlSecret=a,intercept.enabled=true";
    for source in sources.chain([chart.into()]) {
        let accepted = shell(&format!("{source} | sed '/^  namespace: /d' | {apply}"), "").await;
        assert!(accepted.contains("deployment.apps/"), "{source}: {accepted}");
    }
}
