//! A real Envoy.

use std::{
    env, fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    client::{Call, host_of, sum_samples},
    grpc::GrpcClient,
    guide::blocks_in,
    ports::Port,
    process::{Process, filter_module, in_repository, rouse, run, tool},
    wait::until,
};

/// `FILTER=native` runs every test on that build of the filter.
pub fn is_native() -> bool {
    env::var_os("FILTER").is_some_and(|build| build == "native")
}

/// An Envoy that has its ports and its config, and has not started yet.
pub struct Bootstrap {
    pub yaml: String,
    pub listen: Port,
    pub admin: Port,
    pub folder: TempDir,
    pub workers: usize,
    /// The name of the tool that is run.
    pub program: &'static str,
}

impl Bootstrap {
    pub fn empty() -> Self {
        let (listen, admin, folder) = (Port::free(), Port::free(), TempDir::new().expect("a dir"));
        Self { yaml: String::new(), listen, admin, folder, workers: 1, program: "envoy" }
    }

    /// Exactly what `rouse envoy-config` prints.
    pub async fn generate(coordinators: &[SocketAddr], flags: &[impl AsRef<str>]) -> Self {
        let mut command = rouse("envoy-config");
        let names_build = flags.iter().any(|flag| flag.as_ref().starts_with("--filter"));
        command.args((is_native() && !names_build).then_some("--filter=native"));
        Self::generate_with(command, &filter_module(), coordinators, flags).await
    }

    /// `envoy/own-config.yaml`, with only its addresses and the module's path changed.
    pub fn own(coordinator: SocketAddr) -> Self {
        let this = Self::empty();
        let yaml = include_str!("../../envoy/own-config.yaml")
            .replace("value: 8080", &format!("value: {}", this.listen.number()))
            .replace("value: 9901", &format!("value: {}", this.admin.number()))
            .replace("value: 7400", &format!("value: {}", coordinator.port()))
            .replace("dist/rouse_filter.wasm", &filter_module().to_string_lossy());
        let own = Self { yaml, ..this };
        if is_native() { own.edit(make_native) } else { own }
    }

    /// `command` is some build's `rouse envoy-config`.
    pub async fn generate_with(
        mut command: Command,
        module: &Path,
        coordinators: &[SocketAddr],
        flags: &[impl AsRef<str>],
    ) -> Self {
        let this = Self::empty();
        command.current_dir(this.folder.path()).arg("--wasm").arg(module);
        command.args(["--listen", &this.listen.to_string(), "--admin", &this.admin.to_string()]);
        command.args(coordinators.iter().map(|address| format!("--coordinator={address}")));
        command.args(flags.iter().map(AsRef::as_ref));
        let printed = run(command).await;
        assert!(printed.succeeded, "{}", printed.stderr);
        Self { yaml: printed.stdout, ..this }
    }

    pub fn edit(mut self, change: impl FnOnce(&mut Value)) -> Self {
        let mut config = serde_norway::from_str(&self.yaml).expect("the config is YAML");
        change(&mut config);
        self.yaml = config.to_string();
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn launch(&self) -> Process {
        fs::write(self.path("envoy.yaml"), &self.yaml).expect("the config is written");
        let mut command = tool(self.program);
        command.current_dir(self.folder.path()).args(["--config-path", "envoy.yaml"]);
        command.args(["--disable-hot-restart", "--log-level", "warn"]);
        command.args(["--file-flush-interval-msec", "50"]);
        command.args(["--concurrency", &self.workers.to_string()]);
        Process::start(command)
    }

    pub async fn start(self) -> Envoy {
        let mut process = self.launch();
        process.until_ready(&self.admin, "/ready").await;
        let envoy = Envoy { process, address: self.listen.address, bootstrap: self };
        envoy.until_stat("listener_manager.workers_started", 1).await;
        envoy
    }
}

pub struct Envoy {
    pub process: Process,
    pub address: SocketAddr,
    pub bootstrap: Bootstrap,
}

impl Envoy {
    pub fn get(&self, actor: &str) -> Call {
        self.get_host(&host_of(actor, "localhost"))
    }

    pub fn get_host(&self, authority: &str) -> Call {
        Call::new(self.address, authority)
    }

    pub async fn grpc(&self, actor: &str) -> GrpcClient {
        GrpcClient::connect(self.address, &host_of(actor, "localhost")).await
    }

    pub async fn admin(&self, path: &str) -> String {
        Call::get(self.bootstrap.admin.address, path).send().await.text()
    }

    pub async fn stat(&self, name: &str) -> u64 {
        self.find_stat(name).await.unwrap_or_else(|| panic!("Envoy has no {name}"))
    }

    async fn find_stat(&self, name: &str) -> Option<u64> {
        // A mesh's clusters have bars in their names, which the filter would read as "or".
        let text = self.admin(&format!("/stats?filter={}", name.replace('|', "."))).await;
        sum_samples(&text, name).map(|value| value as u64)
    }

    pub async fn until_stat(&self, name: &str, value: u64) {
        let what = format!("{name} is {value}");
        until(&what, async || self.find_stat(name).await == Some(value)).await;
    }

    /// The filter hands its counts over a little later.
    pub async fn until_sample(&self, text: &str) {
        until(text, async || self.admin("/stats/prometheus").await.contains(text)).await;
    }

    pub async fn until_healthy_coordinators(&self, count: usize) {
        self.until_stat("cluster.rouse.membership_healthy", count as u64).await;
    }
}

pub fn socket(address: SocketAddr) -> Value {
    json!({"socket_address": {"address": address.ip(), "port_value": address.port()}})
}

pub fn endpoint(address: SocketAddr) -> Value {
    json!({"endpoint": {"address": socket(address)}})
}

pub fn first_listener(config: &mut Value) -> &mut Value {
    &mut config["static_resources"]["listeners"][0]
}

/// Returns the cluster for actors that speak HTTP/1.
pub fn actors_cluster(config: &mut Value) -> &mut Value {
    named(&mut config["static_resources"]["clusters"], "actors_http1")
}

/// Returns the item of a list that has this name.
pub fn named<'a>(list: &'a mut Value, name: &str) -> &'a mut Value {
    list.as_array_mut().expect("a list").iter_mut().find(|item| item["name"] == name).expect(name)
}

/// The connection manager of a listener in a generated config.
pub fn connection_manager(listener: &mut Value) -> &mut Value {
    &mut listener["filter_chains"][0]["filters"][0]["typed_config"]
}

/// Changes the JSON configuration of a listener's filter.
pub fn edit_filter(listener: &mut Value, change: impl FnOnce(&mut Value)) {
    let filter = &mut connection_manager(listener)["http_filters"][0]["typed_config"];
    let text = match filter.get("filter_config") {
        Some(_) => &mut filter["filter_config"]["value"],
        None => &mut filter["config"]["configuration"]["value"],
    };
    let mut config = serde_json::from_str(text.as_str().expect("a string")).expect("JSON");
    change(&mut config);
    *text = config.to_string().into();
}

/// The change that the manual gives for a config of one's own.
pub(crate) fn make_native(config: &mut Value) {
    let manual = include_str!("../../docs/native.md");
    let parts = blocks_in(manual, "yaml").next();
    let module = in_repository("dist/librouse_filter.so");
    let parts =
        parts.expect("a block").replace("/path/to/librouse_filter.so", &module.to_string_lossy());
    let parts: Value = serde_norway::from_str(&parts).expect("YAML");
    for listener in config["static_resources"]["listeners"].as_array_mut().expect("listeners") {
        let filter = &mut connection_manager(listener)["http_filters"][0]["typed_config"];
        let keys = filter["config"]["configuration"].take();
        *filter = parts["http_filters"][0]["typed_config"].clone();
        filter["filter_config"] = keys;
    }
    let layer = parts["layered_runtime"]["layers"][0].clone();
    let layers = &mut config["layered_runtime"]["layers"];
    *layers = layers.as_array().into_iter().flatten().cloned().chain([layer]).collect();
}
