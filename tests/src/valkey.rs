//! Real Valkey servers.

use std::process::Command;

use redis::{AsyncConnectionConfig, FromRedisValue, RedisResult};
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    ports::Port,
    process::{Process, run, tool},
    wait::until,
};

pub fn lease_key(actor: &str) -> String {
    format!("rouse:v1:{{{actor}}}:lease")
}

pub struct Valkey {
    pub process: Process,
    pub port: Port,
    _bus_port: Port,
    _folder: TempDir,
}

impl Valkey {
    pub async fn start(flags: &[&str]) -> Self {
        Self::start_as(tool("valkey-server"), flags).await
    }

    /// `command` may be a Redis, or a Sentinel with its file.
    pub async fn start_as(mut command: Command, flags: &[&str]) -> Self {
        let (port, bus_port, folder) = (Port::free(), Port::free(), TempDir::new().expect("a dir"));
        command.current_dir(folder.path()).args(["--bind", "127.0.0.1", "--save", ""]);
        command.args(["--repl-diskless-sync-delay", "0", "--cluster-node-timeout", "1000"]);
        command.args(["--port", &port.number().to_string()]);
        if flags.contains(&"--cluster-enabled") {
            command.args(["--cluster-port", &bus_port.number().to_string()]);
        }
        command.args(flags);
        let mut process = Process::start(command);
        process.until_listening(&port).await;
        Self { process, port, _bus_port: bus_port, _folder: folder }
    }

    /// It comes back empty.
    pub async fn restart(&mut self) {
        self.process.restart();
        self.process.until_listening(&self.port).await;
    }

    pub fn url(&self) -> String {
        format!("valkey://{}", self.port)
    }

    pub async fn try_ask<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(crate::wait::PATIENCE))
            .set_response_timeout(Some(crate::wait::PATIENCE));
        let client = redis::Client::open(format!("redis://{}", self.port))?;
        let mut connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        redis::Cmd::new().arg(words).query_async(&mut connection).await
    }

    pub async fn ask<T: FromRedisValue>(&self, words: &[&str]) -> T {
        self.try_ask(words).await.unwrap_or_else(|error| panic!("{words:?}: {error}"))
    }

    pub async fn lease(&self, actor: &str) -> Option<Value> {
        let stored: Option<String> = self.ask(&["GET", &lease_key(actor)]).await;
        stored.map(|json| serde_json::from_str(&json).expect("a lease is JSON"))
    }

    /// Those about actors that clients have sent since `CONFIG RESETSTAT`, without what scripts call.
    pub async fn requests(&self) -> f64 {
        let stats: String = self.ask(&["INFO", "commandstats"]).await;
        let calls = |command: &str| {
            let (_, rest) = stats.split_once(&format!("cmdstat_{command}:calls="))?;
            rest.split(',').next()?.parse::<f64>().ok()
        };
        ["evalsha", "eval", "ssubscribe", "sunsubscribe"].into_iter().filter_map(calls).sum()
    }

    pub async fn until_says(&self, command: &[&str], text: &str) {
        let says = async || self.try_ask::<String>(command).await.is_ok_and(|s| s.contains(text));
        until(&format!("{command:?} says {text}"), says).await;
    }

    /// A user with the rules that this text of the manual gives. Returns its URL.
    pub async fn add_user(&self, manual: &str, extra_rules: &[&str]) -> String {
        let (_, rules) = manual.split_once("ACL SETUSER rouse on >PASSWORD").expect("the rules");
        let rules: Vec<_> = rules.split("```").take(1).flat_map(str::split_whitespace).collect();
        let user = ["ACL", "SETUSER", "rouse", "reset", "on", ">s3cr3t/pass"];
        self.ask::<()>(&[&user, &rules[..], extra_rules].concat()).await;
        format!("valkey://rouse:s3cr3t%2Fpass@{}", self.port)
    }

    /// Returns once the new server has this one's data.
    pub async fn start_replica(&self) -> Self {
        let port = self.port.number().to_string();
        let replica = Self::start(&["--replicaof", "127.0.0.1", &port]).await;
        replica.until_says(&["INFO"], "master_link_status:up").await;
        self.until_says(&["INFO"], "state=online").await;
        replica
    }
}

/// Three primaries, each with `replicas` replicas.
pub async fn start_cluster(replicas: usize) -> Vec<Valkey> {
    let mut nodes = Vec::new();
    for _ in 0..3 * (1 + replicas) {
        nodes.push(Valkey::start(&["--cluster-enabled", "yes"]).await);
    }
    let mut create = tool("valkey-cli");
    create.args(["--cluster", "create"]).args(nodes.iter().map(|node| node.port.to_string()));
    create.args(["--cluster-yes", "--cluster-replicas", &replicas.to_string()]);
    let created = run(create).await;
    assert!(created.succeeded, "{}{}", created.stdout, created.stderr);
    for node in &nodes {
        node.until_says(&["CLUSTER", "INFO"], "cluster_state:ok").await;
        if node.ask::<String>(&["INFO"]).await.contains("role:slave") {
            node.until_says(&["INFO"], "master_link_status:up").await;
        }
    }
    nodes
}
