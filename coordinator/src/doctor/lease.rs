//! The leases that the doctor takes.

use std::time::Duration;

use rouse_core::lease::Claim;
use rouse_proto::ActorId;

/// The longest that a replica may ask for, so that a slow store fails no check by it.
const TTL: Duration = Duration::from_secs(10);

pub fn unused_actor() -> ActorId {
    let name = format!("probe-{:016x}", fastrand::u64(..));
    ActorId::from_parts(Some("rouse-doctor"), &name).expect("both parts are DNS labels")
}

pub fn claim(actor: &ActorId) -> Claim {
    Claim::new(actor.clone(), "rouse doctor", TTL, &mut fastrand::Rng::new())
}
