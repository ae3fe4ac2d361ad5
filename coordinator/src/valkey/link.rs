//! Two connections to one server, which live and die together: one for commands, and one for
//! subscriptions.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use redis::{
    AsyncConnectionConfig, Cmd, FromRedisValue, RedisConnectionInfo, RedisError, RedisResult,
    aio::MultiplexedConnection, cmd,
};
use rouse_core::lease::{StoreError, StoreResult};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{
    fitness::{Role, ServerInfo, role, write_check},
    replies::{LOGIN_REFUSED, REPLY_TIMEOUT, at, explain, within_reply_timeout},
    settings::ValkeySettings,
    subscriptions::Subscriptions,
};
use crate::net::{HostPort, describe};

const PING_INTERVAL: Duration = Duration::from_millis(500);
const QUEUED_COMMANDS: usize = 4096;
const DEMOTED: &str = "it has become a replica";

pub struct Link {
    pub peer: HostPort,
    /// The error says why INFO gave nothing.
    pub server: Result<ServerInfo, String>,
    /// A server that restarts or fails over breaks its links, so it has lost nothing since then.
    pub opened: Instant,
    pub subscriptions: Arc<Subscriptions>,
    commands: MultiplexedConnection,
    demoted: CancellationToken,
    /// Why it would refuse a lease. The link stays open, since leases can still be read.
    unfit: Mutex<Option<StoreError>>,
}

pub enum Opened {
    /// The future carries the link's traffic, and ends with the reason when it breaks.
    Link(Arc<Link>, BoxFuture<'static, StoreError>),
    /// It is a replica of this server.
    ReplicaOf(HostPort),
}

impl Link {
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
            // In one round trip. The login must be sent first.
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
        if role(hello, settings.cluster).map_err(|cause| at(peer, cause))? == Role::Replica {
            let primary = server.ok().and_then(|server| server.primary);
            return primary
                .map(Opened::ReplicaOf)
                .ok_or_else(|| at(peer, "it is a replica; name the primary"));
        }
        if server.as_ref().map(|s| &s.run_id) != listener_server.as_ref().map(|s| &s.run_id) {
            return Err(at(peer, "two connections reached different servers"));
        }

        let (peer, demoted, unfit) = (peer.clone(), CancellationToken::new(), Mutex::default());
        let link = Arc::new(Self {
            peer,
            server,
            opened: Instant::now(),
            subscriptions,
            commands,
            demoted,
            unfit,
        });
        link.note_write_check(checked);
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
                Ok(Role::Usable) => self.note_write_check(checked),
                Ok(Role::Replica) => return DEMOTED.into(),
                Err(cause) => return cause,
            }
        }
    }

    fn note_write_check(&self, result: RedisResult<()>) {
        // A cluster's replicas refuse writes, and get none. Any other is left by its role.
        let error = result.err().filter(|error| error.code() != Some("READONLY"));
        let unfit = error.map(|error| self.explain(&error));
        match (std::mem::replace(&mut *self.unfit.lock(), unfit.clone()), unfit) {
            (_, Some(error)) => warn!(cause = error.0, "Valkey cannot keep leases"),
            (Some(_), None) => info!(address = %self.peer, "Valkey can keep leases again"),
            (None, None) => {}
        }
    }

    pub fn health(&self) -> StoreResult<()> {
        self.unfit.lock().clone().map_or(Ok(()), Err)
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

fn hello_command(login: &RedisConnectionInfo) -> Cmd {
    let mut hello = cmd("HELLO");
    hello.arg(3);
    if let Some(password) = login.password() {
        hello.arg("AUTH").arg(login.username().unwrap_or("default")).arg(password);
    }
    hello
}
