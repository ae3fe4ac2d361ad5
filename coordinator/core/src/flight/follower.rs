//! Waiting for another flight's resume, and noticing when its holder has gone.

use std::time::Duration;

use rouse_proto::Reason;
use tokio::time::{Instant, timeout_at};

use super::{
    context::{Context, FLIGHTS_AT_FULL_PACE},
    record::Role,
};
use crate::{
    lease::{ABSENCE_GRACE, Channel, Lease, Notice, StoreResult, renewal_period},
    observer::Takeover,
    state::Obstacle,
};

/// Finds a dead holder, and covers a lost notice.
const POLL_INTERVAL: Duration = Duration::from_millis(150);

/// Why there is no more to follow.
pub enum Ending {
    /// The holder saw the actor ready.
    Done,
    Failed(Reason),
    /// The lease is free, or its holder is absent. `None` if it was never seen.
    Vacant(Option<(Lease, Takeover)>),
    /// The store dropped the subscription.
    Interrupted,
}

/// Raises `last_token` to the highest that it sees.
pub async fn follow(cx: &Context, last_token: &mut u64) -> StoreResult<Ending> {
    let (store, actor) = (&cx.parts.outside.store, &cx.flight.actor);
    // Before the first read, so that no notice falls between the two.
    let mut notices = cx.store(store.subscribe(actor, Channel::Notices)).await?;
    let (mut last_seen, mut missing_since) = (None::<(Lease, Instant)>, None);
    loop {
        let asked = Instant::now();
        let lease = match (cx.store(store.read(actor)).await?, last_seen.take()) {
            (Some(lease), _) => {
                missing_since = None;
                let expiry = asked + lease.time_left;
                &last_seen.insert((lease, expiry)).0
            }
            (None, None) => return Ok(Ending::Vacant(None)),
            (None, Some((lease, expiry))) if Instant::now() >= expiry => {
                return Ok(Ending::Vacant(Some((lease, Takeover::Expiry))));
            }
            // It went early and with no word, so its holder may be about to take it back.
            (None, Some((lease, expiry))) => {
                let grace = renewal_period(cx.parts.config.lease_ttl) + ABSENCE_GRACE;
                if asked >= *missing_since.get_or_insert(asked) + grace {
                    return Ok(Ending::Vacant(Some((lease, Takeover::Handover))));
                }
                &last_seen.insert((lease, expiry)).0
            }
        };
        *last_token = lease.token.max(*last_token);
        cx.flight.set_role(Role::Follower, Some(&lease.node));
        cx.flight.set_obstacle(Obstacle { reason: lease.obstacle, cause: None });

        let pause = match lease.holder_absent {
            true => ABSENCE_GRACE,
            false => cx.paced(POLL_INTERVAL, FLIGHTS_AT_FULL_PACE),
        };
        let next_poll = Instant::now() + pause;
        while let Ok(notice) = timeout_at(next_poll, notices.next()).await {
            return Ok(match notice {
                Some(Notice::Reason(reason)) if reason.is_transient() => {
                    cx.flight.set_obstacle(Obstacle { reason, cause: None });
                    continue;
                }
                Some(Notice::Reason(reason)) => Ending::Failed(reason),
                Some(Notice::Done) => Ending::Done,
                Some(Notice::Released) => Ending::Vacant(Some((lease.clone(), Takeover::Handover))),
                None => Ending::Interrupted,
            });
        }
        if lease.holder_absent {
            // The store takes the second look, in the same step as it grants the lease.
            return Ok(Ending::Vacant(Some((lease.clone(), Takeover::Presence))));
        }
    }
}
