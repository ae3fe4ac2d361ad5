//! The Envoy configs that are compared. Each is the generated one, with parts taken out or replaced.

use std::net::SocketAddr;

use rouse_tests::{envoy::connection_manager, process::in_repository};
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq)]
pub enum Design {
    Plain,
    EmptyFilter,
    ExtProc,
    Rouse,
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

pub const ALL: &[Variant] = &[
    variant("Plain Envoy", Design::Plain, "cached", 1),
    variant("Wasm filter that does nothing", Design::EmptyFilter, "cached", 1),
    variant("Rouse, cached", Design::Rouse, "cached", 1),
    variant("Rouse, cached, no overload manager", Design::RouseUnwatched, "cached", 1),
    variant("ext_proc that answers at once", Design::ExtProc, "cached", 1),
    variant("Rouse, uncached", Design::Rouse, "uncached", 1),
    variant("Plain Envoy, 10,000 upstreams", Design::Plain, "cached", 10_000),
    variant("Rouse, cached, 10,000 actors", Design::Rouse, "cached", 10_000),
    variant("Rouse, uncached, 10,000 actors", Design::Rouse, "uncached", 10_000),
];

impl Variant {
    pub fn shape(&self, config: &mut Value, actor: SocketAddr, ext_proc: SocketAddr) {
        if self.design == Design::Rouse {
            return;
        }
        let top = config.as_object_mut().expect("a bootstrap");
        top.retain(|key, _| key != "overload_manager" && key != "stats_config");
        if self.design == Design::RouseUnwatched {
            return;
        }

        let resources = &mut config["static_resources"];
        let mut ext_proc = cluster("ext_proc", ext_proc, 1);
        let http2 = &resources["clusters"][0]["typed_extension_protocol_options"];
        ext_proc["typed_extension_protocol_options"] = http2.clone();
        resources["clusters"] = json!([cluster("actor", actor, self.actors), ext_proc]);
        resources["listeners"].as_array_mut().expect("listeners").truncate(1);

        let manager = connection_manager(&mut resources["listeners"][0]);
        let route =
            json!({"match": {"prefix": "/"}, "route": {"cluster": "actor", "timeout": "0s"}});
        manager["route_config"] =
            json!({"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]});
        let filters = manager["http_filters"].as_array_mut().expect("filters");
        match self.design {
            Design::EmptyFilter => {
                let module = in_repository(
                    "target/filter/wasm32-unknown-unknown/wasm/rouse_empty_filter.wasm",
                );
                filters[0]["typed_config"]["config"]["vm_config"]["code"]["local"]["filename"] =
                    json!(module);
            }
            Design::ExtProc => {
                filters[0]["typed_config"] = json!({
                    "@type": "type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor",
                    "grpc_service": {"envoy_grpc": {"cluster_name": "ext_proc"}},
                    "processing_mode": {"response_header_mode": "SKIP"},
                    "message_timeout": "10s",
                });
            }
            _ => drop(filters.remove(0)),
        }
    }
}

/// Each copy of the address has a pool of its own, as each actor has under Rouse.
fn cluster(name: &str, address: SocketAddr, copies: u32) -> Value {
    let socket = json!({"address": address.ip(), "port_value": address.port()});
    let endpoints =
        vec![json!({"endpoint": {"address": {"socket_address": socket}}}); copies as usize];
    json!({
        "name": name,
        "load_assignment": {"cluster_name": name, "endpoints": [{"lb_endpoints": endpoints}]},
        "circuit_breakers": {"thresholds": [{"max_connections": 1_000_000, "max_requests": 1_000_000}]},
    })
}
