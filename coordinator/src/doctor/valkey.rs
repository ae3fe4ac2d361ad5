//! The doctor's checks of Valkey. They look at the servers' settings, and then take, renew and
//! release the lease of a made-up actor through the same [`ValkeyStore`] that a replica uses.

use std::time::Duration;

use rouse_core::lease::{Channel, Cursor, LeaseClaim, LeaseStore, Notice, StoreError};
use rouse_proto::{
    Reason,
    timing::{self, ms},
};
use rouse_valkey::{ServerInfo, ValkeyStore};
use tokio::time::{sleep, timeout};

use super::{
    lease::{claim, unused_actor},
    report::{DoctorReport, require},
};

const NOTICE_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs the checks and adds their results to `report`. Returns `None` if leases cannot be used.
pub async fn check_valkey(store: &ValkeyStore, report: &mut DoctorReport) -> Option<()> {
    let fix =
        |error: StoreError| format!("{error}. Check --valkey, and that this host may reach it");
    let servers = report.check("Valkey answers", store.servers().await.map_err(fix))?;
    let first_problem = |check: fn(&ServerInfo) -> Option<String>| {
        servers.iter().filter_map(|server| server.as_ref().ok()).find_map(check).map_or(Ok(()), Err)
    };
    let has_info = servers.iter().try_for_each(|server| server.as_ref().map(drop));
    let has_info = report.check("Valkey allows INFO", has_info).is_some();
    if has_info {
        let keeps_keys = first_problem(ServerInfo::eviction_risk);
        report.check("Valkey evicts nothing (maxmemory-policy noeviction)", keeps_keys);
    }
    report.check("Valkey takes writes", store.health());
    report.check("Valkey allows SCAN", scan_first_batches(store).await);

    let claim = claim(&unused_actor());
    let subscriptions = async {
        let presence =
            store.subscribe(&claim.actor, Channel::Presence(claim.owner.clone())).await?;
        Ok::<_, StoreError>((presence, store.subscribe(&claim.actor, Channel::Notices).await?))
    };
    let (presence, mut notices) =
        report.check("Valkey allows sharded subscriptions", subscriptions.await)?;
    report.check("a lease can be taken and renewed", take_lease(store, &claim).await)?;
    drop(presence);
    if has_info {
        report.check("a holder's absence is seen", see_absence(store, &claim).await);
    }
    report.check("the lease can be released", store.release(&claim, Notice::Done).await)?;

    let heard = timeout(NOTICE_TIMEOUT, notices.next()).await == Ok(Some(Notice::Done));
    let fix = "no message arrived; connect to Valkey directly, or through a proxy that carries sharded pub/sub";
    report.check("followers hear the outcome", require(heard, fix));
    Some(())
}

/// Scans one batch of keys on each primary, to show that all of them allow `SCAN`.
async fn scan_first_batches(store: &ValkeyStore) -> Result<(), StoreError> {
    let mut cursor = Cursor::default();
    while store.scan(cursor).await?.1.is_some() {
        cursor.shard += 1;
    }
    Ok(())
}

async fn take_lease(store: &ValkeyStore, claim: &LeaseClaim) -> Result<(), StoreError> {
    let kept = store.acquire(claim, None).await?
        && store.renew(claim, Reason::ResumeInProgress).await?
        && store.begin_attempt(claim, 0).await?.is_some();
    require(kept, "the lease vanished; give Valkey more memory, or set maxmemory-policy noeviction")
        .map_err(StoreError)
}

/// Checks that a lease's holder counts as absent once it has dropped its presence subscription.
async fn see_absence(store: &ValkeyStore, claim: &LeaseClaim) -> Result<(), StoreError> {
    sleep(ms(timing::ABSENCE_GRACE)).await;
    let is_absent = store.read(&claim.actor).await?.is_some_and(|lease| lease.holder_absent);
    require(is_absent, "it stayed subscribed; allow SUNSUBSCRIBE for the user in --valkey")
        .map_err(StoreError)
}
