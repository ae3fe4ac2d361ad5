//! A namespace on the cluster that `scripts/test-in-cluster` provides, and a Rouse for it that has
//! only the chart's rights.

mod app;
mod calls;
mod chart;
mod tap;

use std::{
    net::SocketAddr,
    process::{Command, Stdio},
    sync::Arc,
    time::Duration,
};

use futures_util::future::try_join_all;
use serde_json::{Value, json};
use tokio::{
    io::AsyncWriteExt,
    sync::{RwLock, RwLockReadGuard, RwLockWriteGuard},
    time::timeout,
};
use tokio_util::{either::Either, task::AbortOnDropHandle};

pub use self::{
    app::{Answer, App},
    calls::Caller,
    chart::Chart,
    tap::Tap,
};
use crate::{
    client::{Call, Reply},
    docker::setting,
    ports::Port,
    process::{Process, in_repository, tool},
    run::{Folder, Run},
    wait::until,
};

/// Above the longest rollout.
const LONGEST_COMMAND: Duration = Duration::from_secs(240);

type Turn = Either<RwLockReadGuard<'static, ()>, RwLockWriteGuard<'static, ()>>;
static CLUSTER: RwLock<()> = RwLock::const_new(());

/// Runs a script with `kubectl` and `helm` for the test cluster, and returns what it prints.
pub async fn shell(script: &str, input: &str) -> String {
    let mut command = tokio::process::Command::new("bash");
    command.args(["-euo", "pipefail", "-c", script]).current_dir(in_repository(""));
    command.env("KUBECONFIG", setting("TEST_KUBECONFIG")).env("PATH", crate::run::program_path());
    command.env("KUBECACHEDIR", in_repository("target/kubectl")).kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().expect("bash");
    child.stdin.take().expect("a pipe").write_all(input.as_bytes()).await.expect("it reads");
    let output = timeout(LONGEST_COMMAND, child.wait_with_output()).await;
    let output = output.unwrap_or_else(|_| panic!("{script} hung")).expect("its output");
    let [printed, errors] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
    assert!(output.status.success(), "{script}\n{printed}{errors}");
    printed.trim().to_owned()
}

fn kubectl() -> Command {
    let mut command = tool("kubectl");
    command.env("KUBECONFIG", setting("TEST_KUBECONFIG"));
    command.env("KUBECACHEDIR", in_repository("target/kubectl"));
    command
}

pub struct Namespace {
    pub name: String,
    _turn: Option<Turn>,
}

pub struct Rouse {
    pub run: Run,
    pub tap: Arc<Tap>,
    _proxy: Process,
    _tapping: AbortOnDropHandle<()>,
}

impl Namespace {
    pub async fn start() -> Self {
        Self::create(Some(Either::Left(CLUSTER.read().await))).await
    }

    /// With no other test on the cluster.
    pub async fn alone() -> Self {
        Self::create(Some(Either::Right(CLUSTER.write().await))).await
    }

    /// A second one for the same test.
    pub async fn neighbour(&self) -> Self {
        Self::create(None).await
    }

    async fn create(turn: Option<Turn>) -> Self {
        let name = format!("rouse-test-{}", fastrand::u32(..));
        shell(&format!("kubectl create namespace {name}"), "").await;
        Self { name, _turn: turn }
    }

    pub async fn kubectl(&self, words: &str) -> String {
        shell(&format!("kubectl --namespace {} {words}", self.name), "").await
    }

    pub async fn apply(&self, objects: impl IntoIterator<Item = Value>) {
        let items: Vec<_> = objects.into_iter().collect();
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
        shell(&format!("kubectl --namespace {} create -f -", self.name), &list.to_string()).await;
    }

    pub async fn add(&self, apps: impl IntoIterator<Item = App>) {
        self.apply(apps.into_iter().flat_map(|app| app.objects(&self.name))).await;
    }

    /// The address of the first pod of an app.
    pub async fn pod_address(&self, app: &str) -> SocketAddr {
        let ip = self.field(&format!("pods -l app={app}"), ".items[0].status.podIP").await;
        SocketAddr::new(ip.parse().expect("it has an address"), 8000)
    }

    /// The address at which the cluster's own callers reach a Service.
    pub async fn service_address(&self, service: &str, port: u16) -> SocketAddr {
        let ip = self.field(&format!("service/{service}"), ".spec.clusterIP").await;
        SocketAddr::new(ip.parse().expect("it has an address"), port)
    }

    pub fn actor(&self, name: &str) -> String {
        format!("{}/{name}", self.name)
    }

    /// `path` is a JSONPath without its braces.
    pub async fn field(&self, object: &str, path: &str) -> String {
        self.kubectl(&format!("get {object} --output 'jsonpath={{{path}}}'")).await
    }

    pub async fn until_field(&self, object: &str, path: &str, value: &str) {
        until(&format!("{path} of {object} is {value:?}"), async || {
            tokio::time::sleep(crate::wait::ms(200)).await;
            self.field(object, path).await == value
        })
        .await;
    }

    pub async fn replicas(&self, workload: &str) -> String {
        self.field(workload, ".spec.replicas").await
    }

    pub async fn until_event(&self, object: &str, reason: &str, words: &str) {
        let events =
            format!("events --field-selector involvedObject.name={object},reason={reason}");
        let is_there = async || self.field(&events, "..message").await.contains(words);
        until(&format!("{object} has the Event {reason}: {words}"), is_there).await;
    }

    /// Gives the account in this namespace the chart's rights in those.
    pub async fn grant(&self, namespaces: &[&Self]) {
        self.grant_with(&format!("namespaces={{{}}}", names(namespaces))).await;
    }

    /// Gives the account in this namespace the rights that the chart grants with these values.
    pub async fn grant_with(&self, values: &str) {
        let chart = format!("deploy/helm/rouse --namespace {} --set '{values}'", self.name);
        let rights = format!("helm template rouse {chart} --show-only templates/rbac.yaml");
        shell(&format!("{rights} | {}", self.with_home("kubectl apply -f -")), "").await;
    }

    /// With `--namespace`, kubectl would refuse the objects that name another.
    fn with_home(&self, command: &str) -> String {
        let config = "kubectl config view --minify --flatten";
        let own = format!("kubectl config set-context --current --namespace {}", self.name);
        format!(
            "(copy=$(mktemp); trap 'rm $copy' EXIT; {config} >$copy; KUBECONFIG=$copy; {own}; {command})"
        )
    }

    pub async fn run(&self, flags: &[&str]) -> Rouse {
        self.grant(&[self]).await;
        self.run_for(&[self], "", flags).await
    }

    pub async fn run_for(&self, namespaces: &[&Self], file: &str, flags: &[&str]) -> Rouse {
        let (port, mut proxy) = (Port::free(), kubectl());
        proxy.args(["proxy", "--port", &port.number().to_string(), "--as"]);
        proxy.arg(format!("system:serviceaccount:{}:rouse-coordinator", self.name));
        let mut proxy = Process::start(proxy);
        proxy.until_listening(&port).await;
        let (tap, address, tapping) = Tap::start(port).await;
        let config = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "namespace": self.name}}],
            "clusters": [{"name": "test", "cluster": {"server": format!("http://{address}")}}],
        });
        let folder = if file.is_empty() { Folder::default() } else { Folder::with(file) };
        folder.write("kubeconfig", &config.to_string());
        let backend = format!("--backend=kubernetes://{}", names(namespaces));
        let variable = format!("KUBECONFIG={}", folder.path("kubeconfig").display());
        let run = folder.run_under(&[&variable], &[&[backend.as_str()], flags].concat()).await;
        Rouse { run, tap, _proxy: proxy, _tapping: tapping }
    }
}

fn names(namespaces: &[&Namespace]) -> String {
    namespaces.iter().map(|one| one.name.as_str()).collect::<Vec<_>>().join(",")
}

impl Drop for Namespace {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let state = kubectl().args(["get", "pods,events", "--namespace", &self.name]).output();
            state.iter().for_each(|state| eprintln!("{}", String::from_utf8_lossy(&state.stdout)));
        }
        let _ = kubectl().args(["delete", "namespace", "--wait=false", &self.name]).output();
    }
}

impl Rouse {
    /// It must be served by that actor's own program.
    pub async fn ask(&self, actor: &str) -> Answer {
        Answer::from_actor(&self.run.get(actor).hold(60_000).send().await, actor)
    }

    pub async fn sleep(&self, actor: &str) {
        let slept = self.run.folder.finish(&["sleep", "--json", actor]).await;
        assert!(slept.stdout.contains("slept"), "{}{}", slept.stdout, slept.stderr);
    }

    /// Waits for the actor's line in `rouse ls` to have these words.
    pub async fn until_listed(&self, actor: &str, words: &str) {
        until(&format!("ls says of {actor}: {words}"), async || {
            let listed = self.run.folder.finish(&["ls"]).await.stdout;
            listed
                .lines()
                .any(|line| line.starts_with(&format!("{actor} ")) && line.contains(words))
        })
        .await;
    }

    pub async fn until_why(&self, actor: &str, words: &str) {
        let says = async || self.run.folder.finish(&["why", actor]).await.stdout.contains(words);
        until(&format!("why says of {actor}: {words}"), says).await;
    }
}

/// Twenty requests a second, for as long as the work takes.
pub async fn under_load(call: impl Fn() -> Call, work: impl Future<Output = ()>) -> Vec<Reply> {
    let mut calls = Vec::new();
    let load = async {
        loop {
            calls.push(call().start());
            tokio::time::sleep(crate::wait::ms(50)).await;
        }
    };
    tokio::select! {
        biased;
        () = load => {}
        () = work => {}
    }
    try_join_all(calls).await.expect("every call gets a reply")
}
