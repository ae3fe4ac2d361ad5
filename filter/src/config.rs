//! The filter's JSON configuration.

use std::collections::BTreeMap;

use rouse_proto::{ActorId, HostPattern, PathPattern, normalize_host};
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;

use crate::{Millis, hold, wire};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
pub struct Config {
    pub coordinator: Coordinator,
    #[serde(default)]
    pub routing: Routing,
    pub actor: Option<ActorId>,
    pub actor_header: Option<String>,
    #[serde(default)]
    pub hosts: BTreeMap<String, ActorId>,
    /// One, a list, or `null` for none.
    #[serde(default = "default_pattern", deserialize_with = "patterns")]
    pub host_pattern: Vec<HostPattern>,
    pub path_pattern: Option<PathPattern>,
    #[serde(default)]
    pub pass_header: Vec<String>,
    #[serde(default)]
    pub keep_sni: bool,
    #[serde(default)]
    pub virtual_host_metadata: bool,
    #[serde(default)]
    pub unmatched: Unmatched,
    #[serde(default, deserialize_with = "some_duration")]
    hold: Option<Millis>,
    #[serde(default = "default_max_hold", deserialize_with = "duration")]
    pub max_hold: Millis,
    #[serde(default)]
    pub no_wake_paths: Vec<String>,
    pub replay: Option<Replay>,
    #[serde(default)]
    pub actor_host_headers: BTreeMap<String, HostPattern>,
    #[serde(default)]
    pub actor_id_headers: Vec<String>,
    pub connect_port: Option<u16>,
    #[serde(default)]
    pub log_actor: bool,
    pub max_held_bytes: Option<u64>,
    pub max_header_bytes: Option<usize>,
    pub max_headers: Option<usize>,
    pub pool_key: Option<PoolKey>,
    #[serde(default)]
    pub directory: bool,
    #[serde(default)]
    pub fit_max_hold: bool,
    #[serde(default)]
    pub waiting_page: bool,
    #[serde(default)]
    pub cors_origin: Vec<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"an object like {"cluster": "rouse"}"#)]
pub struct Coordinator {
    pub cluster: String,
    /// Called when `cluster` has no healthy host.
    pub fallback_cluster: Option<String>,
    pub authority: Option<String>,
}

impl Coordinator {
    pub fn authority(&self) -> &str {
        self.authority.as_deref().unwrap_or("rouse")
    }

    /// The two clusters, as Envoy's Wasm host wants them named.
    pub fn services(&self) -> Result<(String, Option<String>), String> {
        let authority = self.authority();
        let fallback = self.fallback_cluster.as_ref();
        Ok((
            wire::grpc_service("cluster", &self.cluster, authority)?,
            fallback
                .map(|name| wire::grpc_service("fallback_cluster", name, authority))
                .transpose()?,
        ))
    }
}

/// Where to put the number that keeps connections from before a wake apart from those after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PoolKey {
    /// It costs nothing, and suits only clusters with no TLS, where that name is never sent.
    ServerName,
    FilterState,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Routing {
    #[default]
    Address,
    Existing,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unmatched {
    #[default]
    Refuse,
    Pass,
}

/// Says that Envoy's routes replay a request sent to a stale address, which makes caching safe.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"an object like {"listener": "outer"}"#)]
pub struct Replay {
    pub listener: Listener,
    #[serde(default = "default_buffer_bytes")]
    pub buffer_bytes: u64,
    #[serde(default = "default_cached_routes")]
    pub cached_routes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Listener {
    Outer,
    Internal,
}

const DEFAULT_HOLD: Millis = 15_000;

impl Config {
    /// The error names the key and the fix.
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        if json.trim_ascii().is_empty() {
            return Err(r#"it is empty; the least is {"coordinator": {"cluster": "rouse"}}"#.into());
        }
        let mut reader = serde_json::Deserializer::from_slice(json);
        let mut config: Self =
            serde_path_to_error::deserialize(&mut reader).map_err(|error| error.to_string())?;
        reader.end().map_err(|error| error.to_string())?;
        config.normalize_names()?;
        config.check()?;
        Ok(config)
    }

    pub fn hold(&self) -> Millis {
        self.hold.unwrap_or(DEFAULT_HOLD)
    }

    pub fn buffer_bytes(&self) -> u64 {
        self.replay.as_ref().map_or(default_buffer_bytes(), |replay| replay.buffer_bytes)
    }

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
            *origin = rouse_proto::origin(origin).ok_or_else(|| {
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
        self.coordinator.services()?;
        if self.max_hold == 0 {
            return Err("max_hold: must be above zero, like \"60s\"".into());
        }
        if self.hold.is_some_and(|hold| hold > self.max_hold) {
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
        if self.replay.is_some() && self.routing == Routing::Existing {
            return Err("replay: needs \"routing\": \"address\"; remove one of them".into());
        }
        Ok(())
    }
}

fn header_name(key: &str, name: &str) -> Result<String, String> {
    rouse_proto::header_name(name).ok_or_else(|| {
        format!("{key}: `{name}` will not do; write a header name other than host, like x-actor")
    })
}

fn duration<'de, D: Deserializer<'de>>(reader: D) -> Result<Millis, D::Error> {
    let text = String::deserialize(reader).ok();
    text.and_then(|text| hold::parse_duration(&text)).ok_or_else(|| {
        D::Error::custom(r#"write a duration of at most a day, like "250ms" or "15s""#)
    })
}

fn some_duration<'de, D: Deserializer<'de>>(reader: D) -> Result<Option<Millis>, D::Error> {
    duration(reader).map(Some)
}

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

fn default_max_hold() -> Millis {
    60_000
}

fn default_buffer_bytes() -> u64 {
    1 << 20
}

fn default_cached_routes() -> usize {
    20_000
}
