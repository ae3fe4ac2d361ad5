//! Keeps a link to one address open.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rouse_core::{
    backoff::Backoff,
    lease::{StoreError, StoreResult},
};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::{
    link::{Link, Opened},
    replies::{REPLY_TIMEOUT, at},
    settings::ValkeySettings,
};
use crate::net::HostPort;

/// A link that lasted this long did not break by a fault of its own.
const STEADY: Duration = Duration::from_secs(1);

/// `None` during the first try after a loss. Callers wait for that one, and then fail at once.
type State = Option<StoreResult<Arc<Link>>>;

pub struct Node {
    peer: HostPort,
    state: watch::Receiver<State>,
    last_redirect: Mutex<Option<Instant>>,
    _task: AbortOnDropHandle<()>,
}

impl Node {
    pub fn start(settings: Arc<ValkeySettings>, peer: HostPort) -> Arc<Self> {
        let (sender, state) = watch::channel(None);
        let task =
            AbortOnDropHandle::new(tokio::spawn(stay_connected(settings, peer.clone(), sender)));
        Arc::new(Self { peer, state, last_redirect: Mutex::default(), _task: task })
    }

    pub async fn link(&self) -> StoreResult<Arc<Link>> {
        if self.state.borrow().is_none() {
            let _ = timeout(2 * REPLY_TIMEOUT, self.state.clone().wait_for(Option::is_some)).await;
        }
        self.current()
    }

    pub fn note_redirect(&self) {
        *self.last_redirect.lock() = Some(Instant::now());
    }

    pub fn was_redirected_to_within(&self, time: Duration) -> bool {
        self.last_redirect.lock().is_some_and(|at| at.elapsed() < time)
    }

    pub fn current(&self) -> StoreResult<Arc<Link>> {
        self.state.borrow().clone().unwrap_or_else(|| Err(at(&self.peer, "not connected yet")))
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Ok(link) = self.current() {
            link.subscriptions.close();
        }
    }
}

async fn stay_connected(
    settings: Arc<ValkeySettings>,
    peer: HostPort,
    state: watch::Sender<State>,
) {
    let mut backoff = Backoff::retries(fastrand::Rng::new());
    let mut last_primary = peer.clone();
    loop {
        let started = Instant::now();
        let mut opened = open_primary(&settings, &peer).await;
        // The server that failed over may since have been stopped.
        if opened.is_err() && last_primary != peer {
            opened = open_primary(&settings, &last_primary).await.or(opened);
        }
        match opened {
            Ok((link, life)) => {
                last_primary = link.peer.clone();
                info!(address = %link.peer, "connected to Valkey");
                match link.server.as_ref().map(|server| server.eviction_risk()) {
                    Ok(None) => {}
                    Ok(Some(cause)) => warn!(cause, "Valkey may evict leases"),
                    Err(cause) => warn!(
                        cause,
                        "without INFO, a crashed holder is passed only when its lease expires"
                    ),
                }
                state.send_replace(Some(Ok(link)));
                let error = life.await;
                state.send_replace(None);
                warn!(cause = error.0, "lost Valkey");
                // At once, if it can: a holder has only a short grace to show its presence again.
                if started.elapsed() > STEADY {
                    backoff = Backoff::retries(fastrand::Rng::new());
                    continue;
                }
            }
            Err(error) => {
                warn!(cause = error.0, "cannot connect to Valkey");
                state.send_replace(Some(Err(error)));
            }
        }
        backoff.pause().await;
    }
}

/// After a failover, the old primary names the new one.
async fn open_primary(
    settings: &ValkeySettings,
    first: &HostPort,
) -> StoreResult<(Arc<Link>, BoxFuture<'static, StoreError>)> {
    const MOST_HOPS: usize = 3;
    let mut peer = first.clone();
    for _ in 0..MOST_HOPS {
        match Link::open(settings, &peer).await? {
            Opened::Link(link, life) => return Ok((link, life)),
            Opened::ReplicaOf(primary) => peer = primary,
        }
    }
    Err(at(first, "it is a replica, and leads to no primary"))
}
