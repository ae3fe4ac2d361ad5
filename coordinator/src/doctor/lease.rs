//! Helpers with which the doctor's checks of Valkey and of a backend take leases, under a node name
//! of their own.

use std::{sync::Arc, time::Duration};

use rouse_core::{
    Spawn,
    lease::{LeaseClaim, LeaseGuard, Notice},
};
use rouse_proto::{ActorId, Reason};
use tokio::sync::watch;

use crate::stores::Stores;

/// The TTL of the doctor's leases. It is the longest that a replica may ask for, so that a lease
/// does not expire and fail a check only because the store is slow.
pub const TTL: Duration = Duration::from_secs(10);
/// The node name that is shown as the holder of the doctor's leases.
pub const NODE: &str = "rouse doctor";

/// Returns a random actor id in the space `rouse-doctor`, which no real actor has.
pub fn unused_actor() -> ActorId {
    let name = format!("probe-{:016x}", fastrand::u64(..));
    ActorId::from_parts(Some("rouse-doctor"), &name).expect("both parts are DNS labels")
}

/// Returns a claim to the actor's lease, with a new random owner.
pub fn claim(actor: &ActorId) -> LeaseClaim {
    LeaseClaim::new(actor.clone(), NODE, TTL, &mut fastrand::Rng::new())
}

/// Returns the function with which the core starts background tasks, here on Tokio.
pub fn spawner() -> Spawn {
    Arc::new(|task| drop(tokio::spawn(task)))
}

/// Tries once to take the actor's lease. The error is a text for the report.
pub async fn take_lease(stores: &Stores, actor: &ActorId) -> Result<LeaseGuard, String> {
    let (_, obstacle) = watch::channel(Reason::ResumeInProgress);
    let mut lease = LeaseGuard::new(stores.leases.clone(), spawner(), claim(actor), obstacle);
    let problem = match lease.acquire(None).await {
        Ok(true) => return Ok(lease),
        Ok(false) => "a resume is under way; try again when it has finished".into(),
        Err(error) => error.0,
    };
    let _ = lease.release(Notice::Released).await;
    Err(problem)
}
