//! This module keeps a connection to one Valkey address open. It reconnects with backoff, and
//! follows a replica to its primary. `topology` has one [`Node`] for each address that it knows.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rouse_core::lease::{StoreError, StoreResult};
use rouse_proto::Backoff;
use rouse_system::HostPort;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::{
    connection::{Opened, ServerConnection},
    replies::{REPLY_TIMEOUT, at},
    settings::ValkeySettings,
};

/// A connection that has lasted this long is taken not to have broken by a fault of its own, so it
/// is opened again with no backoff.
const STEADY: Duration = Duration::from_secs(1);

/// A node's connection, or the error of the last try to open it. It is `None` during the first try,
/// at the start and after a loss. Callers wait for that try, and if it fails they fail at once.
type ConnectionState = Option<StoreResult<Arc<ServerConnection>>>;

/// One Valkey address, with the background task that keeps it connected. Dropping the node ends the
/// task and all its subscriptions.
pub struct Node {
    peer: HostPort,
    state: watch::Receiver<ConnectionState>,
    last_redirect: Mutex<Option<Instant>>,
    _task: AbortOnDropHandle<()>,
}

impl Node {
    /// Starts connecting to `peer` in the background.
    pub fn start(settings: Arc<ValkeySettings>, peer: HostPort) -> Arc<Self> {
        let (sender, state) = watch::channel(None);
        let task =
            AbortOnDropHandle::new(tokio::spawn(stay_connected(settings, peer.clone(), sender)));
        Arc::new(Self { peer, state, last_redirect: Mutex::default(), _task: task })
    }

    /// Returns the open connection. It waits only while the first try to connect is under way, and
    /// for at most twice `REPLY_TIMEOUT`.
    pub async fn connection(&self) -> StoreResult<Arc<ServerConnection>> {
        if self.state.borrow().is_none() {
            let _ = timeout(2 * REPLY_TIMEOUT, self.state.clone().wait_for(Option::is_some)).await;
        }
        self.current()
    }

    /// Records that another node has just redirected a command here.
    pub fn note_redirect(&self) {
        *self.last_redirect.lock() = Some(Instant::now());
    }

    /// Returns whether a command was redirected to this node within the last `time`.
    pub fn was_redirected_to_within(&self, time: Duration) -> bool {
        self.last_redirect.lock().is_some_and(|at| at.elapsed() < time)
    }

    /// Returns the open connection, or the reason why there is none, without waiting.
    pub fn current(&self) -> StoreResult<Arc<ServerConnection>> {
        self.state.borrow().clone().unwrap_or_else(|| Err(at(&self.peer, "not connected yet")))
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Ok(connection) = self.current() {
            connection.subscriptions.close();
        }
    }
}

async fn stay_connected(
    settings: Arc<ValkeySettings>,
    peer: HostPort,
    state: watch::Sender<ConnectionState>,
) {
    let mut failures = 0;
    let mut last_primary = peer.clone();
    loop {
        let started = Instant::now();
        let mut opened = open_primary(&settings, &peer).await;
        // The configured server may have been stopped after a failover, so the last known primary
        // is tried too.
        if opened.is_err() && last_primary != peer {
            opened = open_primary(&settings, &last_primary).await.or(opened);
        }
        match opened {
            Ok((connection, task)) => {
                last_primary = connection.peer.clone();
                info!(address = %connection.peer, "connected to Valkey");
                match connection.server.as_ref().map(|server| server.eviction_risk()) {
                    Ok(None) => {}
                    Ok(Some(cause)) => warn!(cause, "Valkey may evict leases"),
                    Err(cause) => warn!(
                        cause,
                        "without INFO, a crashed holder is passed only when its lease expires"
                    ),
                }
                state.send_replace(Some(Ok(connection)));
                let error = task.await;
                state.send_replace(None);
                warn!(cause = error.0, "lost Valkey");
                // The node reconnects at once if it can, since a holder has only a short grace
                // period in which to show its presence again.
                if started.elapsed() > STEADY {
                    failures = 0;
                    continue;
                }
            }
            Err(error) => {
                warn!(cause = error.0, "cannot connect to Valkey");
                state.send_replace(Some(Err(error)));
            }
        }
        tokio::time::sleep(Backoff::CALLS.jittered(failures, &mut fastrand::Rng::new())).await;
        failures = failures.saturating_add(1);
    }
}

/// Connects to `first`, or to its primary if it is a replica. After a failover, this is how the old
/// primary leads to the new one.
async fn open_primary(
    settings: &ValkeySettings,
    first: &HostPort,
) -> StoreResult<(Arc<ServerConnection>, BoxFuture<'static, StoreError>)> {
    const MOST_HOPS: usize = 3;
    let mut peer = first.clone();
    for _ in 0..MOST_HOPS {
        match ServerConnection::open(settings, &peer).await? {
            Opened::Connected(connection, task) => return Ok((connection, task)),
            Opened::ReplicaOf(primary) => peer = primary,
        }
    }
    Err(at(first, "it is a replica, and leads to no primary"))
}
