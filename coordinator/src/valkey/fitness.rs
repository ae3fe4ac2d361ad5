//! Whether a server that answers can also keep leases.

use std::collections::HashMap;

use redis::{Cmd, RedisResult, Value, cmd, from_redis_value_ref};

use super::replies::{TOO_OLD, convert};
use crate::net::HostPort;

/// The first with sharded channels.
const LEAST_MAJOR_VERSION: u32 = 7;

#[derive(PartialEq)]
pub enum Role {
    /// In a cluster, any node: the slot map says which to use.
    Usable,
    Replica,
}

pub fn role(hello: RedisResult<Value>, cluster: bool) -> Result<Role, String> {
    let reply: HashMap<String, Value> = convert(hello)?;
    let field = |name: &str| {
        reply
            .get(name)
            .and_then(|value| from_redis_value_ref::<String>(value).ok())
            .unwrap_or_default()
    };
    let version = field("version");
    let major = version.split('.').next().and_then(|major| major.parse::<u32>().ok());
    match (cluster, field("mode").as_str()) {
        (_, "sentinel") => Err("it is a Sentinel; give the primary's address in --valkey".into()),
        _ if major.is_some_and(|major| major < LEAST_MAJOR_VERSION) => {
            Err(format!("{TOO_OLD} (it is {version})"))
        }
        (false, "cluster") => Err("it is part of a cluster; add --valkey-cluster".into()),
        (true, "cluster") => Ok(Role::Usable),
        (true, _) => Err("it is not part of a cluster; remove --valkey-cluster".into()),
        (false, _) if field("role") == "replica" => Ok(Role::Replica),
        (false, _) => Ok(Role::Usable),
    }
}

/// Fails with the reason if the server would refuse a lease.
pub fn write_check() -> Cmd {
    let mut check = cmd("EVAL");
    check.arg(include_str!("writable.lua")).arg(0);
    check
}

#[derive(Clone)]
pub struct ServerInfo {
    /// Tells this run of the server from any other.
    pub(super) run_id: String,
    pub(super) primary: Option<HostPort>,
    /// `None` if it has no memory limit.
    eviction_policy: Option<String>,
}

impl ServerInfo {
    pub(super) fn command() -> Cmd {
        let mut info = cmd("INFO");
        info.arg(&["server", "replication", "memory"]);
        info
    }

    pub(super) fn read(info: RedisResult<Value>) -> Result<Self, String> {
        let text: String = convert(info)?;
        let field =
            |name: &str| text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        let primary = || {
            Some(HostPort {
                host: field("master_host")?.into(),
                port: field("master_port")?.parse().ok()?,
            })
        };
        let has_limit = field("maxmemory").is_some_and(|bytes| bytes != "0");
        Ok(Self {
            run_id: field("run_id").ok_or("INFO gives no run_id")?.into(),
            primary: primary(),
            eviction_policy: field("maxmemory_policy").filter(|_| has_limit).map(str::to_owned),
        })
    }

    pub fn eviction_risk(&self) -> Option<String> {
        let policy = self.eviction_policy.as_ref().filter(|policy| *policy != "noeviction")?;
        Some(format!(
            "under {policy} it drops leases when it is full, and resumes overlap; set maxmemory-policy noeviction"
        ))
    }
}
