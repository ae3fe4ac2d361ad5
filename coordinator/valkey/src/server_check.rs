//! This module decides whether a server that answers can also keep leases, from its replies to
//! `HELLO`, `INFO` and a trial script. `connection` runs these checks when it connects, and repeats
//! the first and the last with each ping.

use std::collections::HashMap;

use redis::{Cmd, RedisResult, Value, cmd, from_redis_value_ref};
use rouse_system::HostPort;

use super::replies::{TOO_OLD, convert};

/// The first major version of Redis that has sharded channels.
const LEAST_MAJOR_VERSION: u32 = 7;

/// What a server's reply to `HELLO` says about whether to send it commands.
#[derive(PartialEq)]
pub enum ServerRole {
    /// The server is a standalone primary, or any node of a cluster. In a cluster, the slot map
    /// says which node to use.
    Usable,
    /// The server is a standalone replica, so its primary has to be used instead.
    Replica,
}

/// Reads a server's role from its reply to `HELLO`. Fails with advice if the server is a Sentinel,
/// is too old, or does not match `cluster`, which is `--valkey-cluster`.
pub fn role(hello: RedisResult<Value>, cluster: bool) -> Result<ServerRole, String> {
    let reply: HashMap<String, Value> = convert(hello)?;
    let field = |name: &str| {
        let text = reply.get(name).and_then(|value| from_redis_value_ref::<String>(value).ok());
        text.unwrap_or_default()
    };
    let version = field("version");
    let major = version.split('.').next().and_then(|major| major.parse::<u32>().ok());
    match (cluster, field("mode").as_str()) {
        (_, "sentinel") => Err("it is a Sentinel; give the primary's address in --valkey".into()),
        _ if major.is_some_and(|major| major < LEAST_MAJOR_VERSION) => {
            Err(format!("{TOO_OLD} (it is {version})"))
        }
        (false, "cluster") => Err("it is part of a cluster; add --valkey-cluster".into()),
        (true, "cluster") => Ok(ServerRole::Usable),
        (true, _) => Err("it is not part of a cluster; remove --valkey-cluster".into()),
        (false, _) if field("role") == "replica" => Ok(ServerRole::Replica),
        (false, _) => Ok(ServerRole::Usable),
    }
}

/// Returns a command that changes nothing, and fails with the reason if the server would refuse to
/// store a lease.
pub fn write_check() -> Cmd {
    let mut check = cmd("EVAL");
    check.arg(include_str!("writable.lua")).arg(0);
    check
}

/// The facts that Rouse takes from a server's reply to `INFO`.
#[derive(Clone)]
pub struct ServerInfo {
    /// The id that tells this run of the server from any other run or server.
    pub(super) run_id: String,
    /// The primary that this server replicates, or `None` if it is not a replica.
    pub(super) primary: Option<HostPort>,
    /// The server's `maxmemory-policy`, or `None` if it has no memory limit.
    eviction_policy: Option<String>,
}

impl ServerInfo {
    /// Returns the `INFO` command whose reply [`Self::read`] parses.
    pub(super) fn command() -> Cmd {
        let mut info = cmd("INFO");
        info.arg(&["server", "replication", "memory"]);
        info
    }

    /// Parses a reply to `INFO`. The error says why there is none, such as an ACL that forbids it.
    pub(super) fn read(info: RedisResult<Value>) -> Result<Self, String> {
        let text: String = convert(info)?;
        let field =
            |name: &str| text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        let primary_port = field("master_port").and_then(|port| port.parse().ok());
        let primary = field("master_host").zip(primary_port);
        let has_limit = field("maxmemory").is_some_and(|bytes| bytes != "0");
        Ok(Self {
            run_id: field("run_id").ok_or("INFO gives no run_id")?.into(),
            primary: primary.map(|(host, port)| HostPort { host: host.into(), port }),
            eviction_policy: field("maxmemory_policy").filter(|_| has_limit).map(str::to_owned),
        })
    }

    /// Returns a warning with advice if the server would evict leases when it is full, and `None`
    /// if it would not.
    pub fn eviction_risk(&self) -> Option<String> {
        let policy = self.eviction_policy.as_ref().filter(|policy| *policy != "noeviction")?;
        Some(format!(
            "under {policy} it drops leases when it is full, and resumes overlap; set maxmemory-policy noeviction"
        ))
    }
}
