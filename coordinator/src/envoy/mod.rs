//! Fills in the Envoy bootstrap, deriving every value that depends on another.

pub mod module;
pub mod secrets;
pub mod version;

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf, time::Duration};

use minijinja::{Environment, UndefinedBehavior};
use rouse_proto::{
    ActorId, Endpoint, FORWARDING_HEADERS, HostPattern, PathPattern, Reason, STALE_HEADERS,
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{backend::substrate::Api, descriptors::Descriptors, net::HostPort};

const TEMPLATE: &str = include_str!("../../../envoy/bootstrap.yaml.j2");

pub const SUBSTRATE_HOSTS: &str = "{name}.{space}.actors.resources.substrate.ate.dev";
pub const SUBSTRATE_ACTOR_HEADER: &str = "ate-target-actor";

const REPLAY_BUFFER_BYTES: u64 = 1 << 20;
/// Their product stays under HTTP/2's largest window.
const HTTP2_STREAMS: u32 = 16_000;
const HTTP2_STREAM_WINDOW: u32 = 128 << 10;
const QUIET_STREAM_LIMIT: Duration = Duration::from_secs(3600);
/// A client that has read nothing for this long has its connection closed by the kernel.
const STALLED_READER_LIMIT: Duration = Duration::from_secs(3600);
/// An idle connection costs less than this, so the heap fills before this limit is met by accident.
const BYTES_PER_CONNECTION: u64 = 8 << 10;
/// The filter enforces these on requests, so that the refusal is the same in every protocol. Envoy's
/// own limits lie above them, with room for what a replay adds.
const HEADER_KIB: usize = 64;
const HEADERS: usize = 1000;

pub struct Gateway {
    pub filter_host: module::FilterHost,
    pub module: module::Module,
    pub listen: SocketAddr,
    pub admin: Admin,
    pub metrics_listen: Option<SocketAddr>,
    pub coordinators: Vec<HostPort>,
    pub host_patterns: Vec<HostPattern>,
    pub path_pattern: Option<PathPattern>,
    pub pass_headers: Vec<String>,
    pub tcp: Vec<Tcp>,
    /// Only what an Envoy config of the user's own needs.
    pub is_parts: bool,
    /// Its one coordinator is on this machine. With none to turn to, checks would only cost idle time.
    pub is_supervised: bool,
    pub actor_header: Option<String>,
    pub hosts: BTreeMap<String, ActorId>,
    pub hold: Duration,
    pub max_hold: Duration,
    pub no_wake_paths: Vec<String>,
    pub directory: bool,
    pub fit_max_hold: bool,
    pub waiting_page: bool,
    pub cors_origins: Vec<String>,
    pub cached_routes: usize,
    pub max_memory: u64,
    pub max_connections: Option<usize>,
    pub trusted_hops: Option<u8>,
    pub actor_keep_alive: Duration,
    pub access_log: Option<PathBuf>,
    pub substrate: Option<Api>,
    pub connect: Option<Connect>,
    /// The paths in these are of files written by `secrets`.
    pub listener_tls: Option<ListenerTls>,
    pub actor_tls: Option<ClientTls>,
    pub coordinator_tls: Option<ClientTls>,
    /// Whether Envoy reads those files again every second, which takes Envoy 1.40.
    pub polls_certificates: bool,
}

/// Where Envoy's admin interface is.
#[derive(Clone, Debug)]
pub enum Admin {
    Port(SocketAddr),
    Socket(PathBuf),
}

#[derive(Clone, Debug)]
pub struct Tcp {
    pub listen: SocketAddr,
    pub endpoint: Endpoint,
}

#[derive(Clone, Copy)]
pub struct Connect {
    pub listen: SocketAddr,
    /// Where workers take tunnels.
    pub worker_port: u16,
}

#[derive(Serialize)]
pub struct ListenerTls {
    pub identity: PathBuf,
    /// With it, every client must show a certificate.
    pub client_ca: Option<PathBuf>,
    pub client_names: Vec<Value>,
}

#[derive(Serialize)]
pub struct ClientTls {
    pub ca: PathBuf,
    pub identity: Option<PathBuf>,
    pub server_name: Option<String>,
    /// Envoy's subject alternative name matchers. With none, any certificate from the CA passes.
    pub accepted_names: Vec<Value>,
}

impl Gateway {
    pub fn render(&self) -> anyhow::Result<String> {
        let socket = |peer: &HostPort| json!({"host": peer.host, "port": peer.port});
        let tcp = |Tcp { listen, endpoint }: &Tcp| {
            let port = endpoint.port.as_ref().map(ToString::to_string);
            json!({"listen": socket(&(*listen).into()), "actor": endpoint.actor, "port": port, "name": endpoint.to_string()})
        };
        let is_name = |peer: &HostPort| peer.host.parse::<std::net::IpAddr>().is_err();
        // A dead address must leave most of the hold for the replay.
        let connect_timeout =
            (self.hold / 3).clamp(Duration::from_millis(500), Duration::from_secs(2));
        let values = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "module": self.module.source(),
            "is_native": self.filter_host == module::FilterHost::Native,
            "listen": socket(&self.listen.into()),
            "admin": match &self.admin {
                Admin::Port(address) => socket(&(*address).into()),
                Admin::Socket(path) => json!({"path": path}),
            },
            "is_parts": self.is_parts,
            "is_supervised": self.is_supervised,
            "tcp": self.tcp.iter().map(tcp).collect::<Vec<_>>(),
            "metrics_listen": self.metrics_listen.map(|address| socket(&address.into())),
            "coordinators": self.coordinators.iter().map(socket).collect::<Vec<_>>(),
            "coordinators_by_name": self.coordinators.iter().any(is_name),
            "outer_filter": self.filter_config("outer")?,
            "internal_filter": self.filter_config("internal")?,
            "stream_idle_timeout": seconds(self.max_hold + QUIET_STREAM_LIMIT),
            "actor_connect_timeout": seconds(connect_timeout),
            "replay_buffer_bytes": REPLAY_BUFFER_BYTES,
            "http2": {"streams": HTTP2_STREAMS, "stream_window": HTTP2_STREAM_WINDOW},
            "max_memory": self.max_memory,
            "max_connections": self.max_connections(),
            "trusted_hops": self.trusted_hops,
            "forwarding_headers": FORWARDING_HEADERS,
            "is_linux": cfg!(target_os = "linux"),
            "stalled_reader_ms": STALLED_READER_LIMIT.as_millis() as u64,
            "polls_certificates": self.polls_certificates,
            "actor_keep_alive": seconds(self.actor_keep_alive),
            "headers": {"kib": HEADER_KIB, "count": HEADERS},
            "reasons": Reason::ALL.iter().map(|reason| (reason.name(), local_reply(*reason))).collect::<BTreeMap<_, _>>(),
            "access_log": self.access_log,
            // Its workers take only their own out of an actor's response.
            "stale_headers": &STALE_HEADERS[usize::from(self.substrate == Some(Api::V1))..],
            "is_dual_stack": self.substrate == Some(Api::V1),
            "protocols": if self.substrate.is_some_and(|api| api != Api::V1) { &["http1"][..] } else { &["http1", "http2"] },
            "removed_headers": self.removed_headers(),
            "reuse_connections": self.addresses_can_be_trusted(),
            "listener_tls": self.listener_tls,
            "connect_listen": self.connect.map(|connect| socket(&connect.listen.into())),
            "actor_tls": self.actor_tls,
            "coordinator_tls": self.coordinator_tls,
        });

        let mut templates = Environment::new();
        templates.set_undefined_behavior(UndefinedBehavior::Strict);
        templates.set_trim_blocks(true);
        templates.set_lstrip_blocks(true);
        Ok(format!("{}\n", templates.render_str(TEMPLATE, values)?.trim()))
    }

    fn removed_headers(&self) -> Vec<&str> {
        let substrate = self.substrate.map(|_| ["x-ate-target-port", "x-ate-original-dst"]);
        // Envoy adds this one as soon as it looks at its peer's address.
        let added = self.trusted_hops.map(|_| "x-envoy-external-address");
        substrate.into_iter().flatten().chain(added).collect()
    }

    fn max_connections(&self) -> usize {
        let by_memory = (self.max_memory / BYTES_PER_CONNECTION) as usize;
        self.max_connections.unwrap_or(by_memory.min(Descriptors::allowed().for_clients()))
    }

    fn addresses_can_be_trusted(&self) -> bool {
        self.substrate.is_none_or(Api::workers_check_identity)
    }

    fn filter_config(&self, listener: &str) -> serde_json::Result<String> {
        let cached_routes = if self.addresses_can_be_trusted() { self.cached_routes } else { 0 };
        let mut config = json!({
            "coordinator": {"cluster": "rouse", "fallback_cluster": "rouse_patient"},
            "actor_header": self.actor_header,
            // The other half is for everything else, and for bodies on their way to actors.
            "max_held_bytes": self.max_memory / 2,
            "pool_key": if self.actor_tls.is_some() { "filter_state" } else { "server_name" },
            "replay": {"listener": listener, "buffer_bytes": REPLAY_BUFFER_BYTES, "cached_routes": cached_routes},
        });
        if self.substrate.is_some_and(|api| api != Api::V1) {
            config["actor_host_headers"] = json!({"x-ate-original-host": SUBSTRATE_HOSTS});
        }
        // The last releases before v1 answer like 2026-08, and their workers already go by this.
        if self.substrate.is_some_and(Api::workers_check_identity) {
            config["actor_id_headers"] = json!([SUBSTRATE_ACTOR_HEADER]);
        }
        if let Some(connect) = self.connect {
            config["connect_port"] = json!(connect.worker_port);
        }
        if let Some(pattern) = &self.path_pattern {
            config["path_pattern"] = json!(pattern);
        }
        if !self.pass_headers.is_empty() {
            config["pass_header"] = json!(self.pass_headers);
        }
        if !self.cors_origins.is_empty() {
            config["cors_origin"] = json!(self.cors_origins);
        }
        if listener == "outer" {
            let switches = [
                ("directory", self.directory),
                ("fit_max_hold", self.fit_max_hold),
                ("waiting_page", self.waiting_page),
            ];
            for (key, _) in switches.into_iter().filter(|(_, is_on)| *is_on) {
                config[key] = json!(true);
            }
            config["host_pattern"] = match &self.host_patterns[..] {
                [one] => json!(one),
                patterns => json!(patterns),
            };
            config["hosts"] = json!(self.hosts);
            config["max_header_bytes"] = json!(HEADER_KIB << 10);
            config["max_headers"] = json!(HEADERS);
            config["hold"] = json!(format!("{}ms", self.hold.as_millis()));
            config["max_hold"] = json!(format!("{}ms", self.max_hold.as_millis()));
            config["no_wake_paths"] = json!(self.no_wake_paths);
            config["log_actor"] = json!(self.access_log.is_some());
        }
        serde_json::to_string_pretty(&config)
    }
}

fn local_reply(reason: Reason) -> Value {
    json!({"name": reason.name(), "status": reason.http_status(), "body": reason.problem_json()})
}

fn seconds(duration: Duration) -> String {
    format!("{}s", duration.as_millis() as f64 / 1000.0)
}
