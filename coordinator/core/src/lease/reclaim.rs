//! Frees the leases of dead holders. The server runs this once as it starts, because a lease that
//! no request is waiting for has no follower to take it over.

use std::time::Duration;

use futures_util::future::try_join_all;
use rouse_proto::timing::{self, ms};
use tokio::time::sleep;
use tracing::{info, warn};

use super::store::{Cursor, LeaseStore, StoreResult, read_batch};
use crate::observer::{Event, Observer, Takeover};

const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// About this many leases with absent holders share one grace period.
const BATCH: usize = 500;

/// Frees every lease whose holder stays absent for the grace period. Returns after one whole scan,
/// however long the store takes to come up.
pub async fn reclaim_dead_leases(store: &dyn LeaseStore, observer: &dyn Observer) {
    let mut cursor = Cursor::default();
    loop {
        match reclaim_batch(store, observer, cursor).await {
            Ok(Some(next)) => cursor = next,
            Ok(None) => return,
            Err(error) => {
                warn!(cause = error.0, "cannot look for dead holders' leases yet");
                sleep(RETRY_PAUSE).await;
            }
        }
    }
}

async fn reclaim_batch(
    store: &dyn LeaseStore,
    observer: &dyn Observer,
    start: Cursor,
) -> StoreResult<Option<Cursor>> {
    let (mut suspects, mut next) = (Vec::new(), Some(start));
    while let Some(cursor) = next.filter(|_| suspects.len() < BATCH) {
        let leases;
        (leases, next) = read_batch(store, cursor).await?;
        suspects.extend(leases.into_iter().filter(|(_, lease)| lease.holder_absent));
    }
    if !suspects.is_empty() {
        sleep(ms(timing::ABSENCE_GRACE)).await;
    }
    try_join_all(suspects.iter().map(|(actor, lease)| async move {
        if store.reclaim(actor, &lease.version).await? {
            observer.record(Event::Takeover(Takeover::Reclaim));
            info!(%actor, from = lease.node, "reclaimed a dead holder's lease");
        }
        StoreResult::Ok(())
    }))
    .await?;
    Ok(next)
}
