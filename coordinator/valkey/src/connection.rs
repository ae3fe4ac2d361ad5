//! The connection to one Valkey server. It consists of two sockets, which are opened and closed
//! together: one for commands, and one for subscriptions. `node` opens a new connection whenever
//! one breaks, and `topology` hands it to the code that sends commands.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use redis::{
    AsyncConnectionConfig, Cmd, FromRedisValue, RedisConnectionInfo, RedisError, RedisResult,
    aio::MultiplexedConnection, cmd,
};
use rouse_core::lease::{StoreError, StoreResult};
use rouse_system::{HostPort, describe};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{
    replies::{LOGIN_REFUSED, REPLY_TIMEOUT, at, explain, within_reply_timeout},
    server_check::{ServerInfo, ServerRole, role, write_check},
    settings::ValkeySettings,
    subscriptions::Subscriptions,
};

const PING_INTERVAL: Duration = Duration::from_millis(500);
const QUEUED_COMMANDS: usize = 4096;
const DEMOTED: &str = "it has become a replica";

/// An open connection to a server that is a standalone primary or a node of a cluster.
pub struct ServerConnection {
    /// The address that was dialled.
    pub peer: HostPort,
    /// The server's reply to `INFO`, or the reason why it gave none.
    pub server: Result<ServerInfo, String>,
    /// When the connection was opened. A server that restarts or fails over breaks its connections,
    /// so it has lost no data since this time.
    pub opened: Instant,
    /// The subscriptions on the second socket, which all end when the connection breaks.
    pub subscriptions: Arc<Subscriptions>,
    commands: MultiplexedConnection,
    /// A token that a `READONLY` reply cancels, which closes the connection.
    demoted: CancellationToken,
    /// Why the server would refuse a lease, if it would. The connection stays open, since leases
    /// can still be read.
    write_error: Mutex<Option<StoreError>>,
}

/// The result of connecting to an address that answers.
pub enum Opened {
    /// The server can be used. The future must be polled, since it carries the connection's
    /// traffic, and it ends with the reason when the connection breaks.
    Connected(Arc<ServerConnection>, BoxFuture<'static, StoreError>),
    /// The server is a replica of the primary at this address.
    ReplicaOf(HostPort),
}

impl ServerConnection {
    /// Connects, logs in and checks the server. If the login is refused and the URL can be read in
    /// a second way, it tries that login too.
    pub async fn open(settings: &ValkeySettings, peer: &HostPort) -> StoreResult<Opened> {
        let opened = Self::open_as(settings, &settings.login, peer).await;
        match (opened, &settings.other_login) {
            (Err(error), Some(login)) if error.0.ends_with(LOGIN_REFUSED) => {
                Self::open_as(settings, login, peer).await
            }
            (opened, _) => opened,
        }
    }

    async fn open_as(
        settings: &ValkeySettings,
        login: &RedisConnectionInfo,
        peer: &HostPort,
    ) -> StoreResult<Opened> {
        let dial =
            async || settings.dialer.dial(peer).await.map_err(|error| at(peer, describe(error)));
        let config = AsyncConnectionConfig::new()
            .set_response_timeout(None)
            .set_pipeline_buffer_size(QUEUED_COMMANDS);
        let connection = MultiplexedConnection::new_with_config(login, dial().await?, config);
        let (commands, driver) =
            within_reply_timeout(connection).await.map_err(|error| at(peer, explain(&error)))?;
        let subscriptions = Subscriptions::new();
        let listener = subscriptions.clone().carry_traffic(dial().await?);
        let mut traffic = futures_util::future::select(Box::pin(driver), Box::pin(listener));

        let (hello, info, check) = (hello_command(login), ServerInfo::command(), write_check());
        let greeting = async {
            let [mut one, mut other] = [commands.clone(), commands.clone()];
            // All four commands take one round trip. `HELLO` holds the login, so it must go first.
            tokio::join!(
                biased;
                subscriptions.ask(&hello),
                subscriptions.ask(&info),
                info.query_async(&mut one),
                check.exec_async(&mut other),
            )
        };
        let (hello, listener_info, info, checked) = tokio::select! {
            greeted = timeout(REPLY_TIMEOUT, greeting) => greeted.map_err(|_| at(peer, "no answer"))?,
            _ = &mut traffic => return Err(at(peer, "it closed the connection")),
        };
        let [server, listener_server] = [info, listener_info].map(ServerInfo::read);
        if role(hello, settings.cluster).map_err(|cause| at(peer, cause))? == ServerRole::Replica {
            let primary = server.ok().and_then(|server| server.primary).map(Opened::ReplicaOf);
            return primary.ok_or_else(|| at(peer, "it is a replica; name the primary"));
        }
        if server.as_ref().map(|s| &s.run_id) != listener_server.as_ref().map(|s| &s.run_id) {
            return Err(at(peer, "two connections reached different servers"));
        }

        let connection = Arc::new(Self {
            peer: peer.clone(),
            server,
            opened: Instant::now(),
            subscriptions,
            commands,
            demoted: CancellationToken::new(),
            write_error: Mutex::default(),
        });
        connection.note_write_check(checked);
        let (this, cluster) = (connection.clone(), settings.cluster);
        let task = async move {
            let cause = tokio::select! {
                _ = traffic => "the connection was closed".into(),
                () = this.demoted.cancelled() => DEMOTED.into(),
                cause = this.keep_pinging(cluster) => cause,
            };
            this.subscriptions.close();
            at(&this.peer, cause)
        };
        Ok(Opened::Connected(connection, Box::pin(task)))
    }

    /// Pings the server on both sockets, and returns the reason once the server cannot be used.
    /// `HELLO` serves as the ping because no ACL can forbid it, and it shows a demotion at once.
    async fn keep_pinging(&self, cluster: bool) -> String {
        let (hello, check, mut commands) = (cmd("HELLO"), write_check(), self.commands.clone());
        loop {
            sleep(PING_INTERVAL).await;
            let both = async {
                tokio::join!(check.exec_async(&mut commands), self.subscriptions.ask(&hello))
            };
            let Ok((checked, hello)) = timeout(REPLY_TIMEOUT, both).await else {
                return "it stopped answering".into();
            };
            match role(hello, cluster) {
                Ok(ServerRole::Usable) => self.note_write_check(checked),
                Ok(ServerRole::Replica) => return DEMOTED.into(),
                Err(cause) => return cause,
            }
        }
    }

    /// Records whether the server can store leases, and logs a refusal or a recovery.
    fn note_write_check(&self, result: RedisResult<()>) {
        // `READONLY` is ignored. A cluster's replicas refuse writes but are sent none, and the
        // connection to any other replica is closed because of its role.
        let error = result.err().filter(|error| error.code() != Some("READONLY"));
        let write_error = error.map(|error| self.explain(&error));
        match (std::mem::replace(&mut *self.write_error.lock(), write_error.clone()), write_error) {
            (_, Some(error)) => warn!(cause = error.0, "Valkey cannot keep leases"),
            (Some(_), None) => info!(address = %self.peer, "Valkey can keep leases again"),
            (None, None) => {}
        }
    }

    /// Fails with the reason if the last ping showed that the server would refuse a lease.
    pub fn health(&self) -> StoreResult<()> {
        self.write_error.lock().clone().map_or(Ok(()), Err)
    }

    /// Sends a command, and waits up to `REPLY_TIMEOUT` for its reply. `asking` sends `ASKING`
    /// first, which is needed for a key in a slot that is moving to this server.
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

    /// Turns an error into one that names this server and, where it can, says what to change.
    pub fn explain(&self, error: &RedisError) -> StoreError {
        at(&self.peer, explain(error))
    }
}

/// Returns the `HELLO` that switches a socket to RESP3 and logs it in.
fn hello_command(login: &RedisConnectionInfo) -> Cmd {
    let mut hello = cmd("HELLO");
    hello.arg(3);
    if let Some(password) = login.password() {
        hello.arg("AUTH").arg(login.username().unwrap_or("default")).arg(password);
    }
    hello
}
