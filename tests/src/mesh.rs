//! A stand-in for the control planes of Istio and Envoy Gateway, which feeds a real Envoy.
//!
//! The names of its clusters and the metadata of its routes have the shapes that those projects'
//! translators give them. The filter's keys are the ones in the chart's objects.

use std::{fs, net::SocketAddr, path::PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    client::Call,
    envoy::{Bootstrap, Envoy, endpoint, is_native, make_native, socket},
    process::{filter_module, in_repository, run, tool},
};

const API: &str = "type.googleapis.com/envoy";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Istio,
    EnvoyGateway,
}

/// What a gateway is given before its Envoy starts.
pub struct MeshPlan {
    pub shape: Shape,
    /// These keys are the filter's JSON configuration, which a test may change before Envoy starts.
    pub keys: Value,
    pub workers: usize,
    pub program: &'static str,
    coordinator_cluster: Value,
    routes: Vec<(String, Option<String>)>,
}

impl MeshPlan {
    /// Takes the filter's keys from the chart, and for Envoy Gateway the coordinator's cluster too.
    pub async fn from_chart(shape: Shape, coordinator: SocketAddr) -> Self {
        let objects = render_chart(shape).await;
        let spec = |kind| &objects.iter().find(|one| one["kind"] == kind).expect(kind)["spec"];
        let (keys, mut cluster) = match shape {
            Shape::Istio => {
                let keys = spec("WasmPlugin")["pluginConfig"].clone();
                let options = json!({
                    "@type": format!("{API}.extensions.upstreams.http.v3.HttpProtocolOptions"),
                    "explicit_http_config": {"http2_protocol_options": {}},
                });
                let cluster = json!({
                    "name": "outbound|7400||rouse-coordinator-any.rouse.svc.cluster.local",
                    "typed_extension_protocol_options": {"envoy.extensions.upstreams.http.v3.HttpProtocolOptions": options},
                });
                (keys, cluster)
            }
            Shape::EnvoyGateway => {
                let added = spec("EnvoyProxy")["bootstrap"]["value"].as_str().expect("a bootstrap");
                let mut added: Value = serde_norway::from_str(added).expect("YAML");
                let keys = spec("EnvoyExtensionPolicy")["wasm"][0]["config"].clone();
                (keys, added["static_resources"]["clusters"][0].take())
            }
        };
        cluster["load_assignment"] = assignment(&cluster["name"], &[coordinator]);
        Self {
            shape,
            keys,
            workers: 1,
            program: "envoy",
            coordinator_cluster: cluster,
            routes: Vec::new(),
        }
    }

    /// Adds a route to a Service, given as `NAMESPACE/NAME`, for the host that is its short name.
    pub fn route(self, service: &str) -> Self {
        self.annotated_route(service, Some(split(service).1))
    }

    /// Adds such a route, with this value in the annotation that Envoy Gateway passes on.
    pub fn annotated_route(mut self, service: &str, annotation: Option<&str>) -> Self {
        self.routes.push((service.into(), annotation.map(String::from)));
        self
    }

    /// Starts an Envoy whose clusters have no endpoints yet.
    pub async fn start(self) -> Mesh {
        let (mut bootstrap, shape) = (Bootstrap::empty(), self.shape);
        let endpoints = EndpointFiles { shape, folder: bootstrap.path("") };
        let (mut clusters, mut hosts) = (vec![self.coordinator_cluster], Vec::new());
        for (service, annotation) in &self.routes {
            endpoints.set(service, &[]);
            let source = json!({"path_config_source": {"path": endpoints.path(service)}});
            clusters.push(json!({
                "name": shape.cluster(service), "type": "EDS", "connect_timeout": "10s",
                "eds_cluster_config": {"eds_config": source},
                "common_lb_config": {"healthy_panic_threshold": {"value": 0}},
            }));
            let routes = [shape.route(service, annotation.as_deref())];
            hosts.push(json!({"name": service, "domains": [split(service).1], "routes": routes}));
        }
        let filter = json!({"name": "rouse", "typed_config": {
            "@type": format!("{API}.extensions.filters.http.wasm.v3.Wasm"),
            "config": {
                "failure_policy": "FAIL_OPEN",
                "vm_config": {"runtime": "envoy.wasm.runtime.v8", "code": {"local": {"filename": filter_module()}}},
                "configuration": {"@type": "type.googleapis.com/google.protobuf.StringValue", "value": self.keys.to_string()},
            },
        }});
        let router = json!({"name": "router", "typed_config": {"@type": format!("{API}.extensions.filters.http.router.v3.Router")}});
        let manager = json!({"name": "http", "typed_config": {
            "@type": format!("{API}.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager"),
            "stat_prefix": "clients", "upgrade_configs": [{"upgrade_type": "websocket"}],
            "route_config": {"virtual_hosts": hosts}, "http_filters": [filter, router],
        }});
        let listener = json!({"address": socket(bootstrap.listen.address), "filter_chains": [{"filters": [manager]}]});
        let mut config = json!({
            "node": {"id": "test", "cluster": "test"},
            "admin": {"address": socket(bootstrap.admin.address)},
            "static_resources": {"listeners": [listener], "clusters": clusters},
        });
        // A native module cannot read a route's annotations.
        if is_native() && shape == Shape::Istio && self.program == "envoy" {
            make_native(&mut config);
        }
        (bootstrap.yaml, bootstrap.workers) = (config.to_string(), self.workers);
        bootstrap.program = self.program;
        Mesh { envoy: bootstrap.start().await, endpoints }
    }
}

impl Shape {
    /// Returns the name of the cluster that leads to a Service.
    pub fn cluster(self, service: &str) -> String {
        let (space, name) = split(service);
        match self {
            Self::Istio => format!("outbound|80||{name}.{space}.svc.cluster.local"),
            Self::EnvoyGateway => format!("httproute/{space}/{name}/rule/0"),
        }
    }

    /// Returns a route that sends every request to a Service.
    pub fn route(self, service: &str, annotation: Option<&str>) -> Value {
        let ((space, name), cluster) = (split(service), self.cluster(service));
        let mut route =
            json!({"match": {"prefix": "/"}, "route": {"cluster": cluster, "timeout": "0s"}});
        if self == Self::EnvoyGateway {
            route["name"] = format!("{cluster}/match/0/{name}").into();
            let mut resource = json!({"kind": "HTTPRoute", "name": name, "namespace": space});
            if let Some(annotation) = annotation {
                resource["annotations"] = json!({"rouse-actor": annotation});
            }
            route["metadata"] =
                json!({"filter_metadata": {"envoy-gateway": {"resources": [resource]}}});
        }
        route
    }
}

pub struct Mesh {
    pub envoy: Envoy,
    pub endpoints: EndpointFiles,
}

impl Mesh {
    /// Makes a request for a Service by its short name, as a pod in its namespace would.
    pub fn get(&self, service: &str) -> Call {
        self.envoy.get_host(split(service).1)
    }

    /// Sets a Service's endpoints, and waits until Envoy has them.
    pub async fn list(&self, service: &str, addresses: &[SocketAddr]) {
        let stat = format!("cluster.{}.update_success", self.endpoints.shape.cluster(service));
        let before = self.envoy.stat(&stat).await;
        self.endpoints.set(service, addresses);
        self.envoy.until_stat(&stat, before + 1).await;
    }
}

/// The files from which Envoy reads each cluster's endpoints.
#[derive(Clone)]
pub struct EndpointFiles {
    shape: Shape,
    folder: PathBuf,
}

impl EndpointFiles {
    /// Replaces a Service's endpoints.
    pub fn set(&self, service: &str, addresses: &[SocketAddr]) {
        let mut resource = assignment(&self.shape.cluster(service).into(), addresses);
        resource["@type"] = format!("{API}.config.endpoint.v3.ClusterLoadAssignment").into();
        let draft = self.path(service).with_extension("draft");
        fs::write(&draft, json!({"resources": [resource]}).to_string()).expect("it is written");
        fs::rename(draft, self.path(service)).expect("it is put in place");
    }

    fn path(&self, service: &str) -> PathBuf {
        self.folder.join(service.replace('/', "_") + ".json")
    }
}

/// Returns the objects that the chart makes for a shape, in the namespace `rouse`.
pub async fn render_chart(shape: Shape) -> Vec<Value> {
    let part = if shape == Shape::Istio { "istio" } else { "envoyGateway" };
    let mut helm = tool("helm");
    helm.args(["template", "rouse", "--namespace=rouse"]).arg(in_repository("deploy/helm/rouse"));
    helm.arg(format!("--set={part}.enabled=true,gateway.enabled=false"));
    let printed = run(helm).await;
    assert!(printed.succeeded, "{}", printed.stderr);
    let documents = serde_norway::Deserializer::from_str(&printed.stdout);
    documents.map(|one| Value::deserialize(one).expect("YAML")).collect()
}

fn assignment(cluster: &Value, addresses: &[SocketAddr]) -> Value {
    let endpoints: Vec<_> = addresses.iter().copied().map(endpoint).collect();
    json!({"cluster_name": cluster, "endpoints": [{"lb_endpoints": endpoints}]})
}

fn split(service: &str) -> (&str, &str) {
    service.split_once('/').expect("NAMESPACE/NAME")
}
