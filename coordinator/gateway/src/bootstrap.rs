//! This module fills in the template of Envoy's bootstrap, and derives every value that depends on
//! another, including the filter's own config. `rouse envoy-config` and `rouse run` call it through
//! [`GatewayConfig::render`].

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::absolute,
    time::Duration,
};

use minijinja::{Environment, UndefinedBehavior, value::merge_maps};
use rouse_catalog::{InterceptPorts, values::SubstrateApi};
use rouse_proto::{
    FORWARDING_HEADERS, HostPattern, Reason, STALE_HEADERS,
    filter_config::{ConfiguredTime, FilterConfig, Listener, PoolKey, Replay, TargetHeader},
    timing::{self, millis, ms},
};
use rouse_system::{Descriptors, HostPort, in_both_families};
use serde_json::{Value, json};

use crate::{
    AdminAddress, GatewayConfig, TcpListenerConfig, module::FilterHost, secrets::SecretFiles,
};

const TEMPLATE: &str = include_str!("../../../envoy/bootstrap.yaml.j2");

const SUBSTRATE_HOSTS: &str = "{name}.{space}.actors.resources.substrate.ate.dev";
const SUBSTRATE_CONNECT_PORT: u16 = 8443;

/// The most bytes of a request's body that Envoy keeps so that it can replay the request.
const REPLAY_BUFFER_BYTES: u64 = 1 << 20;
/// The most streams on one HTTP/2 connection. Multiplied by `HTTP2_STREAM_WINDOW` it gives the
/// connection's window, which must stay under the largest that HTTP/2 allows.
const HTTP2_STREAMS: u32 = 16_000;
const HTTP2_STREAM_WINDOW: u32 = 128 << 10;
/// How much longer than the longest hold a stream may be silent before Envoy ends it.
const QUIET_STREAM_LIMIT: Duration = Duration::from_secs(3600);
/// How long a WebSocket may be silent on a gateway that watches tunnels, as it is while its actor is
/// paused.
const QUIET_WEBSOCKET_LIMIT: Duration = Duration::from_secs(86_400);
/// A client that has read nothing for this long has its connection closed by the kernel.
const STALLED_READER_LIMIT: Duration = Duration::from_secs(3600);
/// The memory that is counted for each client in the default limit on connections. An idle
/// connection costs less than this, so the heap fills before the limit is met by accident.
const BYTES_PER_CONNECTION: u64 = 8 << 10;
/// The limit on the size of a request's headers. The filter enforces it and `HEADERS`, so that the
/// refusal is the same in every protocol. Envoy's own limits lie above them, with room for what a
/// replay adds.
const HEADER_KIB: usize = 64;
/// The limit on the number of a request's headers.
const HEADERS: usize = 1000;

impl GatewayConfig {
    /// Returns the bootstrap as YAML. With TLS, it also writes the files in `--sds-dir`.
    pub fn render(&self) -> anyhow::Result<String> {
        self.check()?;
        let (substrate, mut coordinators) = (self.substrate(), self.coordinator.clone());
        coordinators.sort_unstable();
        coordinators.dedup();
        let secrets = SecretFiles {
            folder: self.tls.sds_dir.clone(),
            check: !self.skip_file_checks,
            is_announced: self.is_for_run,
        };
        let socket = |peer: &HostPort| json!({"host": peer.host, "port": peer.port});
        let is_name = |peer: &HostPort| peer.host.parse::<std::net::IpAddr>().is_err();
        // A dead address must leave most of the hold for the replay.
        let connect_timeout =
            (self.hold() / 3).clamp(Duration::from_millis(500), Duration::from_secs(2));
        let values = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "module": self.module()?.source(),
            "is_native": self.filter == FilterHost::Native,
            "admin": match &self.admin {
                AdminAddress::Port(address) => socket(&(*address).into()),
                AdminAddress::Socket(path) => json!({"path": path}),
            },
            "is_parts": self.parts,
            "is_supervised": self.is_supervised,
            "coordinators": coordinators.iter().map(socket).collect::<Vec<_>>(),
            "coordinators_by_name": coordinators.iter().any(is_name),
            "outer_filter": self.outer_filter()?.to_json()?,
            "internal_filter": self.filter_config(Listener::Internal)?.to_json()?,
            "stream_idle_timeout": seconds(self.max_hold + QUIET_STREAM_LIMIT),
            "websocket_idle_timeout": self.watches_tunnels().then(|| seconds(self.max_hold + QUIET_WEBSOCKET_LIMIT)),
            "actor_connect_timeout": seconds(connect_timeout),
            "replay_buffer_bytes": REPLAY_BUFFER_BYTES,
            "http2": {"streams": HTTP2_STREAMS, "stream_window": HTTP2_STREAM_WINDOW},
            "max_memory": self.max_memory,
            "max_connections": self.max_connections(),
            "trusted_hops": self.trusted_hops(),
            "forwarding_headers": FORWARDING_HEADERS,
            "is_linux": cfg!(target_os = "linux"),
            "stalled_reader_ms": STALLED_READER_LIMIT.as_millis() as u64,
            "polls_certificates": self.polls_certificates(),
            "actor_keep_alive": seconds(self.actor_keep_alive),
            "headers": {"kib": HEADER_KIB, "count": HEADERS},
            "reasons": Reason::ALL.iter().map(|reason| (reason.name(), local_reply(*reason))).collect::<BTreeMap<_, _>>(),
            "access_log": self.access_log.as_ref().map(absolute).transpose()?,
            // The workers of Substrate v1 take only their own stale header out of an actor's
            // response, so no other one can be trusted there.
            "stale_headers": &STALE_HEADERS[usize::from(substrate == Some(SubstrateApi::V1))..],
            "protocols": if substrate.is_some_and(|api| api != SubstrateApi::V1) { &["http1"][..] } else { &["http1", "http2"] },
            "shards": (1..=self.address_shards).collect::<Vec<_>>(),
            "removed_headers": self.removed_headers(),
            "reuse_connections": self.addresses_can_be_trusted(),
            "listener_tls": self.tls.listener_tls(&secrets)?,
            "actor_tls": self.tls.actor_tls(substrate, &secrets)?,
            "coordinator_tls": self.tls.tls_to_coordinators(&self.coordinator, &secrets)?,
        });

        let mut templates = Environment::new();
        templates.set_undefined_behavior(UndefinedBehavior::Strict);
        templates.set_trim_blocks(true);
        templates.set_lstrip_blocks(true);
        let values =
            merge_maps([values, self.listener_values()?].map(minijinja::Value::from_serialize));
        Ok(format!("{}\n", templates.render_str(TEMPLATE, values)?.trim()))
    }

    /// Returns the template's values that say where Envoy listens, and for what.
    fn listener_values(&self) -> anyhow::Result<Value> {
        // Substrate v1 may run on a dual-stack cluster, so there `[::]` takes IPv4 too.
        let listen_at = |given: SocketAddr, in_both: bool| {
            let address = if in_both { in_both_families(given) } else { given };
            let is_any = address.ip() == Ipv6Addr::UNSPECIFIED;
            let takes_ipv4 =
                is_any && (given.is_ipv4() || self.substrate() == Some(SubstrateApi::V1));
            json!({"host": address.ip(), "port": address.port(), "takes_ipv4": takes_ipv4})
        };
        let listener = |given| listen_at(given, self.dual_stack);
        let intercept = |ports: &InterceptPorts| {
            let [http, tcp] =
                [true, false].map(|is_http| ports.of_kind(is_http).collect::<Vec<_>>());
            json!({"anywhere": listen_at((Ipv4Addr::UNSPECIFIED, 0).into(), true), "http": http, "tcp": tcp})
        };
        let tcp = |TcpListenerConfig { listen, endpoint }: &TcpListenerConfig| {
            let port = endpoint.port.as_ref().map(ToString::to_string);
            json!({"listen": listener(*listen), "actor": endpoint.actor, "port": port, "name": endpoint.to_string()})
        };
        Ok(json!({
            "listen": listener(self.listen),
            "tcp": self.tcp.iter().map(tcp).collect::<Vec<_>>(),
            "metrics_listen": self.metrics_listen.map(listener),
            "connect_listen": self.connect_listen.map(listener),
            "passes_tunnels_on": self.passes_tunnels_on(),
            "actor_header": self.actor_header,
            "tunnelled_filter": FilterConfig { target_header: Some(TargetHeader::Host), ..self.outer_filter()? }.to_json()?,
            "intercept": self.intercept_ports.as_ref().map(intercept),
            "intercept_filter": self.intercept_filter()?.to_json()?,
            "longest_intercepted_connection": seconds(ms(timing::LONGEST_INTERCEPTED_CONNECTION)),
        }))
    }

    /// Returns the request headers that Envoy removes before a request reaches an actor.
    fn removed_headers(&self) -> Vec<&str> {
        let substrate = self.preset.map(|_| ["x-ate-target-port", "x-ate-original-dst"]);
        // Envoy adds this header as soon as it looks at its peer's address.
        let added = self.trusted_hops().map(|_| "x-envoy-external-address");
        substrate.into_iter().flatten().chain(added).collect()
    }

    fn max_connections(&self) -> usize {
        let by_memory = (self.max_memory / BYTES_PER_CONNECTION) as usize;
        self.max_connections.unwrap_or(by_memory.min(Descriptors::allowed().for_clients()))
    }

    /// Returns whether routes may be cached and connections reused. They may not for a Substrate
    /// whose workers do not check which actor a request is for.
    fn addresses_can_be_trusted(&self) -> bool {
        self.substrate().is_none_or(SubstrateApi::workers_check_identity)
    }

    /// Returns the part of the filter's config that the outer and the replay listener both need.
    fn filter_config(&self, listener: Listener) -> anyhow::Result<FilterConfig> {
        let (substrate, mut config) = (self.substrate(), FilterConfig::with_defaults()?);
        let is_v1 = substrate == Some(SubstrateApi::V1);
        config.coordinator.fallback_cluster = Some("rouse_patient".into());
        if substrate.is_some() && !is_v1 {
            let pattern = SUBSTRATE_HOSTS.parse()?;
            config.actor_host_headers.insert("x-ate-original-host".into(), pattern);
        }
        // The last versions of Substrate before v1 answer like 2026-08, and their workers already
        // go by this header.
        if substrate.is_some_and(SubstrateApi::workers_check_identity) {
            config.actor_id_headers.push(SubstrateApi::ACTOR_HEADER.into());
        }
        let cached_routes =
            if self.addresses_can_be_trusted() { self.cached_routes as usize } else { 0 };
        let default_actor_header = is_v1.then(|| SubstrateApi::ACTOR_HEADER.into());
        let has_actor_tls = self.tls.upstream_ca.is_some();
        let connect_port = self.substrate_connect_port.unwrap_or(SUBSTRATE_CONNECT_PORT);
        Ok(FilterConfig {
            actor_header: self.actor_header.clone().or(default_actor_header),
            // Held requests get half of the memory. The other half is for everything else,
            // including bodies on their way to actors.
            max_held_bytes: Some(self.max_memory / 2),
            pool_key: Some(if has_actor_tls { PoolKey::FilterState } else { PoolKey::ServerName }),
            replay: Some(Replay {
                listener,
                buffer_bytes: REPLAY_BUFFER_BYTES,
                cached_routes,
                address_shards: self.address_shards,
            }),
            connect_port: self.passes_tunnels_on().then_some(connect_port),
            path_pattern: self.path_pattern.clone(),
            pass_header: self.pass_header.clone(),
            cors_origin: self.cors_origin.clone(),
            ..config
        })
    }

    /// Returns whether a tunnel from `--connect-listen` is passed on to a worker. Before Substrate
    /// v1, the router ends the tunnel itself, and routes each request in it.
    fn passes_tunnels_on(&self) -> bool {
        self.connect_listen.is_some() && self.substrate() == Some(SubstrateApi::V1)
    }

    /// Returns the config of the filters that take intercepted calls. Nothing in a request can name
    /// their actor, and every path wakes it.
    fn intercept_filter(&self) -> anyhow::Result<FilterConfig> {
        Ok(FilterConfig {
            target_header: Some(TargetHeader::InterceptedCall),
            directory: true,
            actor_header: None,
            path_pattern: None,
            hosts: BTreeMap::new(),
            no_wake_paths: Vec::new(),
            waiting_page: false,
            ..self.outer_filter()?
        })
    }

    /// Returns the config of the filter that takes clients' requests.
    fn outer_filter(&self) -> anyhow::Result<FilterConfig> {
        let host_pattern = match self.substrate() {
            _ if !self.host_pattern.is_empty() => self.host_pattern.clone(),
            // Clients of Substrate v1 name the actor by a header, and the host is left for the
            // actor to interpret.
            Some(SubstrateApi::V1) => Vec::new(),
            Some(_) => vec![SUBSTRATE_HOSTS.parse()?],
            None => vec![HostPattern::DEFAULT.parse()?],
        };
        Ok(FilterConfig {
            host_pattern,
            hosts: self.hosts()?,
            directory: self.uses_directory(),
            watch_tunnels: self.watches_tunnels(),
            fit_max_hold: self.fit_max_hold,
            waiting_page: self.waiting_page,
            max_header_bytes: Some(HEADER_KIB << 10),
            max_headers: Some(HEADERS),
            hold: Some(ConfiguredTime(millis(self.hold()))),
            max_hold: ConfiguredTime(millis(self.max_hold)),
            no_wake_paths: self.no_wake_path.clone(),
            log_actor: self.access_log.is_some(),
            ..self.filter_config(Listener::Outer)?
        })
    }
}

/// Returns the template's values for a refusal that Envoy itself sends with this reason.
fn local_reply(reason: Reason) -> Value {
    json!({"name": reason.name(), "status": reason.http_status(), "body": reason.problem_json()})
}

/// Formats a duration as Envoy's config writes it, like `0.5s`.
fn seconds(duration: Duration) -> String {
    format!("{}s", duration.as_millis() as f64 / 1000.0)
}
