//! Two connections to one server, which live and die together: one for commands, and one for
//! subscriptions.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use redis::{
    AsyncConnectionConfig, Cmd, FromRedisValue, RedisError, RedisResult, Value,
    aio::MultiplexedConnection, cmd, from_redis_value,
};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{settings::ValkeySettings, subscriptions::Subscriptions};
use crate::{
    lease::{StoreError, StoreResult},
    net::{HostPort, describe},
};

pub const REPLY_TIMEOUT: Duration = Duration::from_secs(1);
const PING_INTERVAL: Duration = Duration::from_millis(500);
/// Longer than for other replies: closing the link gives up the presence of all its leases.
const PING_TIMEOUT: Duration = Duration::from_secs(2);
const QUEUED_COMMANDS: usize = 4096;
const DEMOTED: &str = "it has become a replica";

pub struct Link {
    pub peer: HostPort,
    /// Tells this run of the server from any other, or says why that is unknown.
    pub run_id: Result<String, String>,
    pub subscriptions: Arc<Subscriptions>,
    commands: MultiplexedConnection,
    demoted: CancellationToken,
}

pub enum Opened {
    /// The future carries the link's traffic, and ends with the reason when it breaks.
    Link(Arc<Link>, BoxFuture<'static, StoreError>),
    /// It is a replica of this server.
    ReplicaOf(HostPort),
}

impl Link {
    pub async fn open(settings: &ValkeySettings, peer: &HostPort) -> StoreResult<Opened> {
        let dial =
            async || settings.dialer.dial(peer).await.map_err(|error| at(peer, describe(error)));
        let config = AsyncConnectionConfig::new()
            .set_response_timeout(None)
            .set_pipeline_buffer_size(QUEUED_COMMANDS);
        let login = MultiplexedConnection::new_with_config(&settings.login, dial().await?, config);
        let (commands, driver) =
            within_reply_timeout(login).await.map_err(|error| at(peer, explain(&error)))?;
        let subscriptions = Subscriptions::new();
        let listener = subscriptions.clone().carry_traffic(dial().await?);
        let mut traffic = futures_util::future::select(Box::pin(driver), Box::pin(listener));

        let (hello, info) = (hello_command(settings), info_command());
        let greeting = async {
            let role = role(subscriptions.ask(&hello).await, settings.cluster);
            let server = Server::read(info.query_async(&mut commands.clone()).await);
            (role, server, Server::read(subscriptions.ask(&info).await))
        };
        let (role, server, listener_server) = tokio::select! {
            greeted = timeout(PING_TIMEOUT, greeting) => greeted.map_err(|_| at(peer, "no answer"))?,
            _ = &mut traffic => return Err(at(peer, "it closed the connection")),
        };
        if role.map_err(|cause| at(peer, cause))? == Role::Replica {
            let primary = server.ok().and_then(|server| server.primary);
            return primary
                .map(Opened::ReplicaOf)
                .ok_or_else(|| at(peer, "it is a replica; name the primary"));
        }
        let run_id = server.map(|server| server.run_id);
        if run_id != listener_server.map(|server| server.run_id) {
            return Err(at(peer, "two connections reached different servers"));
        }

        let demoted = CancellationToken::new();
        let link = Arc::new(Self { peer: peer.clone(), run_id, subscriptions, commands, demoted });
        let (this, cluster) = (link.clone(), settings.cluster);
        let life = async move {
            let cause = tokio::select! {
                _ = traffic => "the connection was closed".into(),
                () = this.demoted.cancelled() => DEMOTED.into(),
                cause = this.keep_pinging(cluster) => cause,
            };
            this.subscriptions.close();
            at(&this.peer, cause)
        };
        Ok(Opened::Link(link, Box::pin(life)))
    }

    /// HELLO serves as the ping because no ACL can forbid it, and it shows a demotion at once.
    async fn keep_pinging(&self, cluster: bool) -> String {
        let (hello, mut commands) = (cmd("HELLO"), self.commands.clone());
        loop {
            sleep(PING_INTERVAL).await;
            let both = async {
                tokio::try_join!(hello.exec_async(&mut commands), self.subscriptions.ask(&hello))
            };
            let Ok(replies) = timeout(PING_TIMEOUT, both).await else {
                return "it stopped answering".into();
            };
            match role(replies.map(|(_, reply)| reply), cluster) {
                Ok(Role::Usable) => {}
                Ok(Role::Replica) => return DEMOTED.into(),
                Err(cause) => return cause,
            }
        }
    }

    /// `asking` is for a key in a slot that is moving to this server.
    pub async fn query<T: FromRedisValue>(&self, command: Cmd, asking: bool) -> RedisResult<T> {
        let mut connection = self.commands.clone();
        let reply = async {
            if !asking {
                return command.query_async(&mut connection).await;
            }
            let mut both = redis::pipe();
            both.cmd("ASKING").ignore().add_command(command);
            both.query_async(&mut connection).await.map(|(reply,)| reply)
        };
        let result = within_reply_timeout(reply).await;
        if result.as_ref().is_err_and(|error| error.code() == Some("READONLY")) {
            self.demoted.cancel();
        }
        result
    }

    pub fn explain(&self, error: &RedisError) -> StoreError {
        at(&self.peer, explain(error))
    }
}

pub async fn within_reply_timeout<T>(
    reply: impl Future<Output = RedisResult<T>>,
) -> RedisResult<T> {
    let late = |_| Err(std::io::Error::new(std::io::ErrorKind::TimedOut, "no answer").into());
    timeout(REPLY_TIMEOUT, reply).await.unwrap_or_else(late)
}

pub fn at(peer: &HostPort, cause: impl std::fmt::Display) -> StoreError {
    StoreError(format!("Valkey at {peer}: {cause}"))
}

fn explain(error: &RedisError) -> String {
    let text = match (error.code(), error.detail()) {
        (Some(code), Some(detail)) => format!("{code} {detail}"),
        _ => error.to_string(),
    };
    if ["WRONGPASS", "NOAUTH", "uthentication"].iter().any(|sign| text.contains(sign)) {
        "it refused the login; check the user and password in --valkey".into()
    } else if text.contains("NOPERM") || text.contains("ACL failure") {
        // The server's own words name the command, key or channel.
        let refused = text.split(" script: ").take(2).collect::<Vec<_>>().join(": ");
        format!(
            "its ACL forbids something that Rouse needs; allow it for the user in --valkey ({refused})"
        )
    } else {
        text
    }
}

#[derive(PartialEq)]
enum Role {
    /// In a cluster, any node: the slot map says which to use.
    Usable,
    Replica,
}

fn hello_command(settings: &ValkeySettings) -> Cmd {
    let mut hello = cmd("HELLO");
    hello.arg(3);
    if let Some(password) = settings.login.password() {
        hello.arg("AUTH").arg(settings.login.username().unwrap_or("default")).arg(password);
    }
    hello
}

fn role(hello: RedisResult<Value>, cluster: bool) -> Result<Role, String> {
    let reply: HashMap<String, Value> = convert(hello)?;
    let says = |field: &str, word: &str| matches!(reply.get(field), Some(Value::BulkString(value)) if value == word.as_bytes());
    match (cluster, says("mode", "cluster")) {
        (false, true) => Err("it is part of a cluster; add --valkey-cluster".into()),
        (true, false) => Err("it is not part of a cluster; remove --valkey-cluster".into()),
        (false, false) if says("role", "replica") => Ok(Role::Replica),
        _ => Ok(Role::Usable),
    }
}

fn info_command() -> Cmd {
    let mut info = cmd("INFO");
    info.arg(&["server", "replication"]);
    info
}

struct Server {
    run_id: String,
    primary: Option<HostPort>,
}

impl Server {
    fn read(info: RedisResult<Value>) -> Result<Self, String> {
        let text: String = convert(info)?;
        let field =
            |name: &str| text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        let primary = || {
            Some(HostPort {
                host: field("master_host")?.into(),
                port: field("master_port")?.parse().ok()?,
            })
        };
        Ok(Self {
            run_id: field("run_id").ok_or("INFO gives no run_id")?.into(),
            primary: primary(),
        })
    }
}

fn convert<T: FromRedisValue>(reply: RedisResult<Value>) -> Result<T, String> {
    reply.and_then(|value| Ok(from_redis_value(value)?)).map_err(|error| explain(&error))
}
