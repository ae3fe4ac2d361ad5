//! The leases that the doctor takes.

use std::{sync::Arc, time::Duration};

use rouse_core::{
    Spawn,
    lease::{Claim, LeaseGuard, Notice},
};
use rouse_proto::{ActorId, Reason};
use tokio::sync::watch;

use crate::stores::Stores;

/// The longest that a replica may ask for, so that a slow store fails no check by it.
pub const TTL: Duration = Duration::from_secs(10);
pub const NODE: &str = "rouse doctor";

pub fn unused_actor() -> ActorId {
    let name = format!("probe-{:016x}", fastrand::u64(..));
    ActorId::from_parts(Some("rouse-doctor"), &name).expect("both parts are DNS labels")
}

pub fn claim(actor: &ActorId) -> Claim {
    Claim::new(actor.clone(), NODE, TTL, &mut fastrand::Rng::new())
}

pub fn spawner() -> Spawn {
    Arc::new(|task| drop(tokio::spawn(task)))
}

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
