//! Rouse itself on the cluster.

use std::{fs, net::SocketAddr};

use rouse_tests::{
    client::{Call, host_of},
    docker::setting,
    kubernetes::{Answer, App, Namespace, shell},
    process::{in_repository, rouse, run, tool},
    run::Folder,
    valkey::lease_key,
    wait::{until, until_some},
};
use serde_json::{Value, json};

use crate::under_load;

const GUIDE: &str = include_str!("../../../docs/kubernetes.md");

fn blocks(language: &str) -> impl Iterator<Item = &'static str> {
    GUIDE.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language))
}

/// The guide's own values, but for images and sizes that suit a small cluster.
fn values(apps: &Namespace) -> Value {
    let guide = blocks("yaml").next().unwrap().replace("[shop]", &format!("[{}]", apps.name));
    let mut values: Value = serde_norway::from_str(&guide).unwrap();
    for (part, image) in [("coordinator", "ROUSE"), ("gateway", "GATEWAY"), ("valkey", "VALKEY")] {
        values[part]["image"] = setting(&format!("{image}_IMAGE")).into();
        values[part]["resources"] = json!({"requests": {"cpu": "50m"}});
    }
    values["imagePullPolicy"] = "Never".into();
    values["gateway"]["maxHoldSeconds"] = 30.into();
    values["gateway"]["args"] = json!(["--hold=30s"]);
    values
}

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
    let folder = Folder::default();
    folder.write("my-values.yaml", &values(&apps).to_string());
    for block in blocks("sh") {
        let script = block
            .replace("--namespace rouse", &format!("--namespace {}", home.name))
            .replace("--namespace shop", &format!("--namespace {}", apps.name))
            .replace("://shop", &format!("://{}", apps.name))
            .replace("shop/web", &apps.actor("web"))
            .replace("my-values.yaml", folder.path("my-values.yaml").to_str().unwrap());
        shell(&script, "").await;
    }
    let ip = home.field("service/rouse-gateway", ".spec.clusterIP").await;
    let gateway: SocketAddr = format!("{ip}:80").parse().unwrap();
    let call = |actor: &str| Call::new(gateway, &host_of(actor, "apps.example.com"));
    let (web, slow) = (apps.actor("web"), apps.actor("slow"));
    Answer::from_actor(&call(&web).send().await, &web);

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
    for reply in under_load(|| call(&slow), kill_holder).await {
        Answer::from_actor(&reply, &slow);
    }

    let both = "deployment/rouse-gateway deployment/rouse-coordinator";
    home.kubectl(&format!("rollout status {both}")).await;
    let own = "get pods -l 'app.kubernetes.io/name!=rouse-valkey' --output name";
    let old = home.kubectl(own).await.replace('\n', " ");
    apps.kubectl("annotate service/slow rouse/idle=2s").await;
    apps.until_field("deployment/slow", ".spec.replicas", "0").await;
    let restart = async {
        // Which replaces the gateways.
        let chart = format!("rouse deploy/helm/rouse --namespace {} --reuse-values", home.name);
        shell(&format!("helm upgrade {chart} --set gateway.filter=native"), "").await;
        home.kubectl("rollout restart deployment/rouse-coordinator").await;
        home.kubectl(&format!("wait --for delete --timeout 200s {old}")).await;
    };
    let mut cold = Vec::new();
    let hot = under_load(|| call(&web), async { cold = under_load(|| call(&slow), restart).await });
    for (replies, actor) in [(hot.await, &web), (cold, &slow)] {
        for reply in replies {
            Answer::from_actor(&reply, actor);
        }
    }
    apps.until_field("deployment/slow", ".spec.replicas", "0").await;

    apps.kubectl("annotate service/slow rouse/hosts=web.other.apps.example.com").await;
    apps.until_event("slow", "CannotServe", "--allow-hosts").await;
    shell(&format!("helm uninstall rouse --namespace {}", home.name), "").await;
    let rights = async || apps.kubectl("get roles,rolebindings --output name").await;
    until("its rights are gone", async || rights().await.is_empty()).await;
}

#[tokio::test]
async fn the_api_server_accepts_every_overlay_and_the_chart_for_all_namespaces() {
    let space = Namespace::start().await;
    let apply = format!("kubectl apply --namespace {} --dry-run=server -f -", space.name);
    let overlays = fs::read_dir(in_repository("deploy/kubernetes")).unwrap().flatten();
    let sources = overlays.map(|one| format!("kubectl kustomize '{}'", one.path().display()));
    let chart = "helm template rouse deploy/helm/rouse --set allNamespaces=true,valkey.urlSecret=a";
    for source in sources.chain([chart.into()]) {
        let accepted = shell(&format!("{source} | sed '/^  namespace: /d' | {apply}"), "").await;
        assert!(accepted.contains("deployment.apps/"), "{source}: {accepted}");
    }
}
