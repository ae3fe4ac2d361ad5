//! This module defines the filter's JSON configuration. The gateway's config is written from
//! [`FilterConfig`], and the filter reads it into the same type, so a key has one name and one
//! default. The comment on each field is that key's description in the manual.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_json::Value;

use crate::{ActorId, HostPattern, PathPattern, normalize_host, timing::Millis};

/// The smallest valid configuration.
const LEAST: &str = r#"{"coordinator": {"cluster": "rouse"}}"#;
const DAY: Millis = 86_400_000;

/// The configuration of one filter in Envoy. Read it with [`FilterConfig::parse`], which also
/// normalizes and checks it.
///
/// The first of these that applies names a request's actor: `name_by`, the route's metadata, an
/// intercepted call's port, `actor`, `actor_header`, `path_pattern`, `hosts`, the directory,
/// `host_pattern`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct FilterConfig {
    /// The Envoy clusters through which the filter calls the coordinators, like `{"cluster":
    /// "rouse"}`.
    pub coordinator: CoordinatorClusters,
    /// Whether the filter chooses a request's upstream address, or only holds the request.
    #[serde(default)]
    pub routing: Routing,
    /// Whether the request names its actor, or the Envoy route that it has matched. It needs
    /// `"routing": "existing"`.
    #[serde(default)]
    pub name_by: NameBy,
    /// Whether a request goes on along its Envoy route when Rouse cannot say that its actor is
    /// down. It needs `"routing": "existing"`.
    #[serde(default)]
    pub fail_open: bool,
    /// Whether, after a wake under `existing` routing, requests wait until a probe has reached the
    /// actor through their own cluster.
    #[serde(default = "default_probe")]
    pub probe: bool,
    /// The actor for every request, if the filter serves only one.
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    pub actor: Option<ActorId>,
    /// The name of a request header whose value is an actor's id.
    pub actor_header: Option<String>,
    /// The actor for each custom domain, like `{"shop.example.com": "demo/shop"}`.
    #[serde(default)]
    #[cfg_attr(feature = "schema", schemars(with = "BTreeMap<String, String>"))]
    pub hosts: BTreeMap<String, ActorId>,
    /// The patterns by which a host names its actor, of which the first match wins. The JSON may
    /// give one pattern, a list, or `null` for none.
    #[serde(default = "default_pattern", deserialize_with = "patterns")]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<String>"))]
    pub host_pattern: Vec<HostPattern>,
    /// The pattern by which the start of a path names its actor, like `/sandboxes/{space}/{name}`.
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    pub path_pattern: Option<PathPattern>,
    /// The names of the request headers that are passed to the backend as a resume's context.
    #[serde(default)]
    pub pass_header: Vec<String>,
    /// Whether the upstream server name is left to the cluster. Otherwise the filter sets it to the
    /// actor's name, which keeps different actors' connection pools apart. It does not go with the
    /// `pool_key` `server_name`.
    #[serde(default)]
    pub keep_sni: bool,
    /// Whether routes inherit their virtual host's metadata. Reading that metadata costs each
    /// request a call to Envoy, and only the Wasm filter can do it.
    #[serde(default)]
    pub virtual_host_metadata: bool,
    /// What happens to a request that names no actor.
    #[serde(default)]
    pub unmatched: Unmatched,
    /// How long a request may wait if no header, route or actor sets its hold. Default: `"15s"`.
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    pub hold: Option<ConfiguredTime>,
    /// The cap on a request's hold. Default: `"60s"`.
    #[serde(default = "default_max_hold")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub max_hold: ConfiguredTime,
    /// The path prefixes whose requests never wake an actor.
    #[serde(default)]
    pub no_wake_paths: Vec<String>,
    /// How Envoy replays a request that has met a stale address. It needs the routes and the
    /// internal listener for replay. Without this key the filter caches no routes.
    pub replay: Option<Replay>,
    /// The request headers to overwrite with the actor's host, each with the pattern for that host.
    #[serde(default)]
    #[cfg_attr(feature = "schema", schemars(with = "BTreeMap<String, String>"))]
    pub actor_host_headers: BTreeMap<String, HostPattern>,
    /// The request headers to overwrite with the actor's id.
    #[serde(default)]
    pub actor_id_headers: Vec<String>,
    /// The port that a `CONNECT` goes to, in place of the one in the actor's address.
    pub connect_port: Option<u16>,
    /// Whether the actor's id is put in the filter state, which an access log reads as
    /// `%FILTER_STATE(wasm.rouse.actor:PLAIN)%`.
    #[serde(default)]
    pub log_actor: bool,
    /// The budget for the bodies of held and replayed requests in the whole Envoy. Default: no
    /// limit.
    pub max_held_bytes: Option<u64>,
    /// The limit on the total size of a request's header names and values, past which it gets
    /// `headers_too_large`. Default: no limit.
    pub max_header_bytes: Option<usize>,
    /// The limit on the number of a request's headers, past which it gets `headers_too_large`.
    /// Default: no limit.
    pub max_headers: Option<usize>,
    /// How connections from before a wake are kept out of use, and how clients that log in on a
    /// connection are kept apart. Without this key, such connections may be reused.
    pub pool_key: Option<PoolKey>,
    /// Whether the filter asks the coordinators for each host's actor, and for that actor's own
    /// settings.
    #[serde(default)]
    pub directory: bool,
    /// Whether the filter looks at what passes through WebSockets and TCP connections, so that an
    /// actor can sleep while they are quiet. Here `directory` does not imply it. In Wasm it needs
    /// the module `rouse_filter_tunnels.wasm`.
    #[serde(default)]
    pub watch_tunnels: bool,
    /// Whether an actor's own hold may be above `max_hold`.
    #[serde(default)]
    pub fit_max_hold: bool,
    /// Whether browsers get a waiting page, for an actor that has no such setting of its own.
    #[serde(default)]
    pub waiting_page: bool,
    /// The origins whose scripts may read a refusal. `*` stands for any origin.
    #[serde(default)]
    pub cors_origin: Vec<String>,
    /// What the header `x-rouse-target` holds. Set it only for a listener that overwrites that
    /// header in every request.
    pub target_header: Option<TargetHeader>,
}

/// What a listener writes in `x-rouse-target`, to tell the filter something that the request itself
/// does not say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub enum TargetHeader {
    /// The header has the port at which an intercepted call arrived, a space, and the caller's IP
    /// address. The directory names the actor from these.
    InterceptedCall,
    /// The header has the authority of the tunnel that the request came through, which is used in
    /// place of the request's own host.
    Host,
}

/// The Envoy clusters that lead to the coordinator's replicas.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"an object like {"cluster": "rouse"}"#)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct CoordinatorClusters {
    /// The name of the cluster that each call tries first.
    pub cluster: String,
    /// The name of the cluster to call when `cluster` has no healthy host.
    pub fallback_cluster: Option<String>,
    /// The `:authority` of each call. Together with `cluster` it has at most 123 bytes. Default:
    /// `"rouse"`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authority: Option<String>,
}

impl CoordinatorClusters {
    /// Returns the `:authority` of each call, which is `rouse` unless another is configured.
    pub fn authority(&self) -> &str {
        self.authority.as_deref().unwrap_or("rouse")
    }
}

/// Where the filter puts the number that keeps connections from before a wake apart from those
/// after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub enum PoolKey {
    /// A number for the wake is appended to the upstream server name. This costs nothing, and suits only
    /// clusters with no TLS, where that name is never sent.
    ServerName,
    /// A number from 1 to 65535 is put in the filter state `wasm.rouse.wake`. A later
    /// `set_filter_state` filter has to make a pool key of it, like the one that `--upstream-ca`
    /// generates.
    FilterState,
}

/// Who chooses where a request goes once its actor is awake.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub enum Routing {
    /// The filter sends the request to the address that a coordinator gave.
    #[default]
    Address,
    /// The filter only holds the request, and Envoy's own route chooses the upstream.
    Existing,
}

/// Where the name of a request's actor is taken from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub enum NameBy {
    /// The request names the actor, by its host or as the other keys say.
    #[default]
    Host,
    /// The actor is the Service that the route's cluster leads to, as Istio names its clusters.
    Cluster,
    /// The actor is the Service in an annotation that Envoy Gateway copies from the HTTPRoute.
    Route,
}

/// What the filter does with a request that names no actor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub enum Unmatched {
    /// The request is refused with `invalid_actor`.
    #[default]
    Refuse,
    /// The request goes on along its route, as if the filter were not there.
    Pass,
}

/// The settings for replay. Their presence says that Envoy's routes replay a request that was sent
/// to a stale address, which is what makes it safe to cache routes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"an object like {"listener": "outer"}"#)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Replay {
    /// Which of the two listeners this filter runs on.
    pub listener: Listener,
    /// The size of the largest body that Envoy keeps for a replay.
    #[serde(default = "default_buffer_bytes")]
    pub buffer_bytes: u64,
    /// The capacity of the route cache. With 0 the cache is off.
    #[serde(default = "default_cached_routes")]
    pub cached_routes: usize,
    /// The number of further clusters that the routes choose by `x-rouse-shard`, for a gateway that
    /// has more than 1,000 addresses in use. Envoy needs a route and a cluster for each.
    #[serde(default)]
    pub address_shards: u8,
}

/// The two listeners that a replayed request passes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub enum Listener {
    /// The listener that clients connect to.
    Outer,
    /// The listener inside Envoy that the router's retry goes to. Its filter trusts the
    /// `x-rouse-replay` header.
    Internal,
}

const DEFAULT_HOLD: Millis = 15_000;

impl FilterConfig {
    /// Reads a configuration, normalizes its header names, hosts and origins, and checks that its
    /// keys agree. The error is a message that names the key and the fix.
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        if json.trim_ascii().is_empty() {
            return Err(format!("it is empty; the least is {LEAST}"));
        }
        let mut reader = serde_json::Deserializer::from_slice(json);
        let mut config: Self =
            serde_path_to_error::deserialize(&mut reader).map_err(|error| error.to_string())?;
        reader.end().map_err(|error| error.to_string())?;
        config.normalize_names()?;
        config.check()?;
        Ok(config)
    }

    /// Returns the configuration that has only the defaults, and calls the cluster `rouse`.
    pub fn with_defaults() -> serde_json::Result<Self> {
        serde_json::from_str(LEAST)
    }

    /// Returns the configuration as JSON, with only `coordinator` and the keys whose values are not
    /// the defaults.
    pub fn to_json(&self) -> serde_json::Result<String> {
        let (mut keys, defaults) =
            (serde_json::to_value(self)?, serde_json::to_value(Self::with_defaults()?)?);
        if let Some(keys) = keys.as_object_mut() {
            keys.retain(|key, value| key == "coordinator" || defaults[key] != *value);
        }
        serde_json::to_string_pretty(&keys)
    }

    /// Returns the configured hold, or else 15 s. The caller still has to apply `max_hold`.
    pub fn hold(&self) -> Millis {
        self.hold.map_or(DEFAULT_HOLD, |hold| hold.0)
    }

    /// Returns the size of the replay buffer, which is the default size if replay is off.
    pub fn buffer_bytes(&self) -> u64 {
        self.replay.as_ref().map_or(default_buffer_bytes(), |replay| replay.buffer_bytes)
    }

    /// Returns whether this filter runs on the internal listener, and so sees only replays.
    pub fn is_internal(&self) -> bool {
        self.replay.as_ref().is_some_and(|replay| replay.listener == Listener::Internal)
    }

    fn normalize_names(&mut self) -> Result<(), String> {
        if let Some(name) = &mut self.actor_header {
            *name = header_name("actor_header", name)?;
        }
        for (name, pattern) in std::mem::take(&mut self.actor_host_headers) {
            self.actor_host_headers.insert(header_name("actor_host_headers", &name)?, pattern);
        }
        for name in &mut self.actor_id_headers {
            *name = header_name("actor_id_headers", name)?;
        }
        for name in &mut self.pass_header {
            *name = header_name("pass_header", name)?;
        }
        for origin in &mut self.cors_origin {
            *origin = crate::origin(origin).ok_or_else(|| {
                format!("cors_origin: `{origin}` is not an origin like https://app.example.com")
            })?;
        }
        for (given, actor) in std::mem::take(&mut self.hosts) {
            let host = normalize_host(given.as_bytes()).ok_or_else(|| {
                format!("hosts: `{given}` is not a DNS name like app.example.com")
            })?;
            if self.hosts.insert(host, actor.clone()).is_some_and(|other| other != actor) {
                return Err(format!("hosts: `{given}` names two actors; keep one"));
            }
        }
        Ok(())
    }

    fn check(&self) -> Result<(), String> {
        if self.max_hold.0 == 0 {
            return Err("max_hold: must be above zero, like \"60s\"".into());
        }
        if self.hold.is_some_and(|hold| hold.0 > self.max_hold.0) {
            return Err("hold: is above max_hold; lower it or raise max_hold".into());
        }
        if let Some(path) = self.no_wake_paths.iter().find(|path| !path.starts_with('/')) {
            return Err(format!("no_wake_paths: `{path}` must start with /"));
        }
        if self.keep_sni && self.pool_key == Some(PoolKey::ServerName) {
            return Err(
                "keep_sni: needs another pool_key than server_name; remove one of them".into()
            );
        }
        if self.target_header == Some(TargetHeader::InterceptedCall) && !self.directory {
            return Err("target_header: intercepted_call needs \"directory\": true".into());
        }
        if self.replay.is_some() && self.routing == Routing::Existing {
            return Err("replay: needs \"routing\": \"address\"; remove one of them".into());
        }
        self.check_existing_routing()
    }

    /// Checks the keys that are only for a gateway that does its own routing.
    fn check_existing_routing(&self) -> Result<(), String> {
        let first_set =
            |keys: &[(&'static str, bool)]| keys.iter().find(|key| key.1).map(|key| key.0);
        let is_named_by_route = self.name_by != NameBy::Host;
        let own_keys =
            [("name_by", is_named_by_route), ("fail_open", self.fail_open), ("probe", !self.probe)];
        if let Some(key) = first_set(&own_keys).filter(|_| self.routing == Routing::Address) {
            return Err(format!(
                "{key}: needs \"routing\": \"existing\"; add that, or remove {key}"
            ));
        }
        let other_names = [
            ("actor", self.actor.is_some()),
            ("actor_header", self.actor_header.is_some()),
            ("hosts", !self.hosts.is_empty()),
            ("path_pattern", self.path_pattern.is_some()),
            ("target_header", self.target_header.is_some()),
        ];
        match first_set(&other_names).filter(|_| is_named_by_route) {
            Some(key) => Err(format!("{key}: name_by names the actor already; remove one of them")),
            None => Ok(()),
        }
    }
}

fn header_name(key: &str, name: &str) -> Result<String, String> {
    crate::header_name(name).ok_or_else(|| {
        format!("{key}: `{name}` will not do; write a header name other than host, like x-actor")
    })
}

/// Parses a time like `250ms`, `2s` or `5m`. Returns `None` if it is malformed or above a day.
pub fn parse_duration(text: &str) -> Option<Millis> {
    let millis = humantime::parse_duration(text).ok()?.as_millis();
    Millis::try_from(millis).ok().filter(|millis| *millis <= DAY)
}

/// A time in milliseconds, which the configuration writes as text like `"15s"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConfiguredTime(pub Millis);

impl<'de> Deserialize<'de> for ConfiguredTime {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
        let millis = String::deserialize(reader).ok().and_then(|text| parse_duration(&text));
        millis.map(Self).ok_or_else(|| {
            D::Error::custom(r#"write a duration of at most a day, like "250ms" or "15s""#)
        })
    }
}

impl Serialize for ConfiguredTime {
    fn serialize<S: Serializer>(&self, writer: S) -> Result<S::Ok, S::Error> {
        writer.collect_str(&format_args!("{}ms", self.0))
    }
}

/// Reads `host_pattern`, which may be one pattern, a list or `null`.
fn patterns<'de, D: Deserializer<'de>>(reader: D) -> Result<Vec<HostPattern>, D::Error> {
    let patterns = match Value::deserialize(reader)? {
        Value::Null => Vec::new(),
        Value::Array(list) => list,
        one => vec![one],
    };
    let parse =
        |pattern: Value| pattern.as_str().unwrap_or_default().parse().map_err(D::Error::custom);
    patterns.into_iter().map(parse).collect()
}

fn default_pattern() -> Vec<HostPattern> {
    HostPattern::DEFAULT.parse().into_iter().collect()
}

fn default_probe() -> bool {
    true
}

fn default_max_hold() -> ConfiguredTime {
    ConfiguredTime(60_000)
}

fn default_buffer_bytes() -> u64 {
    1 << 20
}

fn default_cached_routes() -> usize {
    20_000
}
