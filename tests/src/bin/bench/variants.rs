//! The Envoy configs that are compared. Each is the generated one, with parts taken out or replaced.

use std::{fs, net::SocketAddr, path::Path};

use rouse_tests::{
    envoy::{Bootstrap, connection_manager, edit_filter, endpoint, first_listener},
    mesh::{MeshPlan, Shape},
    process::in_repository,
};
use serde_json::{Value, json};

const EMPTY_FILTER: &str = "target/filter/wasm32-unknown-unknown/wasm/rouse_empty_filter.wasm";

#[derive(Clone, Copy, PartialEq)]
pub enum Design {
    Plain,
    EmptyFilter,
    LeastRouter,
    ExtProc,
    Rouse,
    /// The filter as the chart loads it into a gateway that does its own routing.
    Mesh(Shape),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Naming {
    Host,
    Path,
    Port,
}

#[derive(Clone, Copy)]
pub struct Variant {
    pub name: &'static str,
    pub design: Design,
    pub is_native: bool,
    /// Its coordinator has `--idle`.
    pub has_sleep: bool,
    /// Its gateway has `--watch-tunnels`.
    pub watches_tunnels: bool,
    pub naming: Naming,
    pub space: &'static str,
    pub actors: u32,
    pub body_bytes: usize,
}

const WASM: Variant = Variant {
    name: "Wasm, cached",
    design: Design::Rouse,
    is_native: false,
    has_sleep: true,
    watches_tunnels: false,
    naming: Naming::Host,
    space: "cached",
    actors: 1,
    body_bytes: 0,
};
const NATIVE: Variant = Variant { name: "Native, cached", is_native: true, ..WASM };
const ISTIO: Variant =
    Variant { name: "Wasm in Istio's shape, awake", design: Design::Mesh(Shape::Istio), ..WASM };
const ENVOY_GATEWAY: Variant = Variant {
    name: "Wasm in Envoy Gateway's shape, awake",
    design: Design::Mesh(Shape::EnvoyGateway),
    ..WASM
};
pub const PLAIN: Variant = Variant { name: "Plain Envoy", design: Design::Plain, ..WASM };

pub const ALL: &[Variant] = &[
    PLAIN,
    NATIVE,
    Variant { name: "Native, cached, watching tunnels", watches_tunnels: true, ..NATIVE },
    Variant { name: "Native, cached, 1 kB POST", body_bytes: 1000, ..NATIVE },
    Variant { name: "Native, cached, 10,000 actors", actors: 10_000, ..NATIVE },
    Variant { name: "Native, uncached", space: "uncached", ..NATIVE },
    Variant { name: "Native, uncached, 1,000 actors", space: "uncached", actors: 1000, ..NATIVE },
    WASM,
    Variant { name: "Wasm, cached, watching tunnels", watches_tunnels: true, ..WASM },
    Variant { name: "Wasm, cached, sleep off", has_sleep: false, ..WASM },
    Variant { name: "Wasm, cached, named by path", naming: Naming::Path, ..WASM },
    Variant { name: "Wasm, cached, with a named port", naming: Naming::Port, ..WASM },
    Variant { name: "Wasm, cached, 1 kB POST", body_bytes: 1000, ..WASM },
    Variant { name: "Wasm, cached, 10,000 actors", actors: 10_000, ..WASM },
    Variant { name: "Wasm, uncached", space: "uncached", ..WASM },
    ISTIO,
    Variant { name: "Wasm in Istio's shape, no actor", space: "unknown", ..ISTIO },
    ENVOY_GATEWAY,
    Variant { name: "Wasm in Envoy Gateway's shape, no actor", space: "unknown", ..ENVOY_GATEWAY },
    Variant { name: "Plain Envoy, 10,000 upstreams", actors: 10_000, ..PLAIN },
    Variant { name: "A Wasm filter that does nothing", design: Design::EmptyFilter, ..WASM },
    Variant {
        name: "A Wasm filter that only sets the address",
        design: Design::LeastRouter,
        ..WASM
    },
    Variant { name: "ext_proc that answers at once", design: Design::ExtProc, ..WASM },
    Variant { name: "ext_proc, 1,000 upstreams", design: Design::ExtProc, actors: 1000, ..WASM },
];

impl Variant {
    /// For `rouse envoy-config`.
    pub fn flags(&self) -> Vec<&str> {
        let naming = match self.naming {
            Naming::Host => None,
            Naming::Path => Some("--path-pattern=/s/{space}/{name}"),
            Naming::Port => Some("--host-pattern={port}.{name}.{space}.localhost"),
        };
        let host = self.is_native.then_some("--filter=native");
        [naming, host, self.watches_tunnels.then_some("--watch-tunnels")]
            .into_iter()
            .flatten()
            .collect()
    }

    pub fn target(&self) -> String {
        match self.naming {
            Naming::Path => format!("localhost/s/{}/n#/", self.space),
            Naming::Port => format!("ide.n#.{}.localhost/", self.space),
            Naming::Host => format!("n#.{}.localhost/", self.space),
        }
    }

    pub async fn shape(
        &self,
        generated: Bootstrap,
        actor: SocketAddr,
        ext_proc: SocketAddr,
    ) -> Bootstrap {
        let least_router = generated.path("least_router.wasm");
        let mesh_keys = match self.design {
            Design::Mesh(shape) => MeshPlan::from_chart(shape, actor).await.keys,
            _ => Value::Null,
        };
        generated.edit(|config| {
            if self.design != Design::Rouse {
                let top = config.as_object_mut().expect("a bootstrap");
                top.retain(|key, _| key != "overload_manager" && key != "stats_config");
            }
            match self.design {
                Design::Rouse => keep_idle_connections(config),
                Design::Mesh(shape) => {
                    self.route_statically(config, actor);
                    self.route_as_mesh(config, shape, actor);
                    edit_filter(first_listener(config), |keys| {
                        *keys = mesh_keys;
                        keys["coordinator"]["cluster"] = "rouse".into();
                    });
                }
                Design::LeastRouter => {
                    fs::write(&least_router, assemble_least_router(actor)).expect("it is written");
                    set_module(config, &least_router);
                }
                Design::Plain => {
                    self.route_statically(config, actor);
                    filters(config).remove(0);
                }
                Design::EmptyFilter => {
                    self.route_statically(config, actor);
                    set_module(config, &in_repository(EMPTY_FILTER));
                }
                Design::ExtProc => {
                    self.route_statically(config, actor);
                    call_ext_proc(config, ext_proc);
                }
            }
        })
    }

    /// Names the static route's cluster and gives it metadata, as a control plane would. A route to
    /// no actor has no annotation.
    fn route_as_mesh(&self, config: &mut Value, shape: Shape, actor: SocketAddr) {
        let (service, annotation) =
            (format!("{}/n0", self.space), (self.space != "unknown").then_some("n0"));
        let clusters = config["static_resources"]["clusters"].as_array_mut().expect("clusters");
        clusters.push(cluster(&shape.cluster(&service), actor, 1));
        let hosts =
            &mut connection_manager(first_listener(config))["route_config"]["virtual_hosts"];
        hosts[0]["routes"][0] = shape.route(&service, annotation);
    }

    fn route_statically(&self, config: &mut Value, actor: SocketAddr) {
        let resources = &mut config["static_resources"];
        resources["clusters"][1] = cluster("actors_http1", actor, self.actors);
        resources["listeners"].as_array_mut().expect("listeners").truncate(1);
        let route = json!({"match": {"prefix": "/"}, "route": {"cluster": "actors_http1", "timeout": "0s"}});
        connection_manager(&mut resources["listeners"][0])["route_config"] =
            json!({"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]});
    }
}

/// With 10,000 actors, each is asked too rarely to keep them.
fn keep_idle_connections(config: &mut Value) {
    let options =
        &mut config["static_resources"]["clusters"][1]["typed_extension_protocol_options"];
    let http = &mut options["envoy.extensions.upstreams.http.v3.HttpProtocolOptions"];
    http["common_http_protocol_options"]["idle_timeout"] = json!("60s");
}

fn filters(config: &mut Value) -> &mut Vec<Value> {
    let manager = connection_manager(&mut config["static_resources"]["listeners"][0]);
    manager["http_filters"].as_array_mut().expect("filters")
}

fn set_module(config: &mut Value, path: &Path) {
    filters(config)[0]["typed_config"]["config"]["vm_config"]["code"]["local"]["filename"] =
        json!(path);
}

fn call_ext_proc(config: &mut Value, server: SocketAddr) {
    let mut cluster = cluster("ext_proc", server, 1);
    let clusters = config["static_resources"]["clusters"].as_array_mut().expect("clusters");
    let http2 = "typed_extension_protocol_options";
    cluster[http2] = clusters[0][http2].clone();
    clusters.push(cluster);
    filters(config)[0]["typed_config"] = json!({
        "@type": "type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor",
        "grpc_service": {"envoy_grpc": {"cluster_name": "ext_proc"}},
        "processing_mode": {"response_header_mode": "SKIP"},
        "message_timeout": "10s",
    });
}

fn assemble_least_router(actor: SocketAddr) -> Vec<u8> {
    let (key, address) = ("envoy.network.transport_socket.original_dst_address", actor.to_string());
    let message = format!(r"\0a\{:02x}{key}\12\{:02x}{address}", key.len(), address.len());
    let size = (4 + key.len() + address.len()).to_string();
    let text = include_str!("least_router.wat").replace("MESSAGE", &message).replace("SIZE", &size);
    wat::parse_str(text).expect("valid text")
}

/// Each copy of the address has a pool of its own, as each actor has under Rouse.
pub fn cluster(name: &str, address: SocketAddr, copies: u32) -> Value {
    let endpoints = vec![endpoint(address); copies as usize];
    json!({
        "name": name,
        "load_assignment": {"cluster_name": name, "endpoints": [{"lb_endpoints": endpoints}]},
        "circuit_breakers": {"thresholds": [{"max_connections": 1_000_000, "max_requests": 1_000_000}]},
    })
}
