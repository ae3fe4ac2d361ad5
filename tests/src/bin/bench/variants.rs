//! The Envoy configs that are compared. Each is the generated one, with parts taken out or replaced.

use std::{fs, net::SocketAddr, path::Path};

use rouse_tests::{
    envoy::{Bootstrap, connection_manager, endpoint},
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
    /// Behind a coordinator that has `--idle`.
    RouseWithSleep,
    RouseByPath,
    RouseByPort,
    /// With no overload manager and no labels on its counters.
    RouseUnwatched,
}

pub struct Variant {
    pub name: &'static str,
    pub design: Design,
    pub space: &'static str,
    pub actors: u32,
}

const fn variant(name: &'static str, design: Design, space: &'static str, actors: u32) -> Variant {
    Variant { name, design, space, actors }
}

pub const PLAIN: Variant = variant("Plain Envoy", Design::Plain, "cached", 1);
pub const OTHERS: &[Variant] = &[
    variant("Wasm filter that does nothing", Design::EmptyFilter, "cached", 1),
    variant("Wasm filter that only sets the address", Design::LeastRouter, "cached", 1),
    variant("Rouse, cached", Design::Rouse, "cached", 1),
    variant("Rouse, cached, sleep on", Design::RouseWithSleep, "cached", 1),
    variant("Rouse, cached, named by path", Design::RouseByPath, "cached", 1),
    variant("Rouse, cached, with a named port", Design::RouseByPort, "cached", 1),
    variant("Rouse, cached, no overload manager", Design::RouseUnwatched, "cached", 1),
    variant("ext_proc that answers at once", Design::ExtProc, "cached", 1),
    variant("Rouse, uncached", Design::Rouse, "uncached", 1),
    variant("Plain Envoy, 10,000 upstreams", Design::Plain, "cached", 10_000),
    variant("Rouse, cached, 10,000 actors", Design::Rouse, "cached", 10_000),
    variant("Rouse, uncached, 10,000 actors", Design::Rouse, "uncached", 10_000),
];

impl Variant {
    /// For `rouse envoy-config`.
    pub fn flags(&self) -> &[&str] {
        match self.design {
            Design::RouseByPath => &["--path-pattern=/s/{space}/{name}"],
            Design::RouseByPort => &["--host-pattern={port}.{name}.{space}.localhost"],
            _ => &[],
        }
    }

    pub fn target(&self) -> String {
        match self.design {
            Design::RouseByPath => format!("localhost/s/{}/n#/", self.space),
            Design::RouseByPort => format!("ide.n#.{}.localhost/", self.space),
            _ => format!("n#.{}.localhost/", self.space),
        }
    }

    pub fn shape(
        &self,
        generated: Bootstrap,
        actor: SocketAddr,
        ext_proc: SocketAddr,
    ) -> Bootstrap {
        let least_router = generated.path("least_router.wasm");
        generated.edit(|config| {
            if !matches!(
                self.design,
                Design::Rouse | Design::RouseWithSleep | Design::RouseByPath | Design::RouseByPort
            ) {
                let top = config.as_object_mut().expect("a bootstrap");
                top.retain(|key, _| key != "overload_manager" && key != "stats_config");
            }
            match self.design {
                Design::Rouse
                | Design::RouseWithSleep
                | Design::RouseByPath
                | Design::RouseByPort
                | Design::RouseUnwatched => keep_idle_connections(config),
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

    fn route_statically(&self, config: &mut Value, actor: SocketAddr) {
        let resources = &mut config["static_resources"];
        resources["clusters"][1] = cluster("actors_http1", actor, self.actors);
        resources["listeners"].as_array_mut().expect("listeners").truncate(1);
        let route = json!({"match": {"prefix": "/"}, "route": {"cluster": "actors_http1", "timeout": "0s"}});
        connection_manager(&mut resources["listeners"][0])["route_config"] =
            json!({"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]});
    }
}

/// With 10,000 actors, the pauses between turns would otherwise close them.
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
