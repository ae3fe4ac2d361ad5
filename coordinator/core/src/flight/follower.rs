//! Waits for whoever holds the actor's lease, and notices when that holder has gone. `holder` calls
//! [`follow`] when it cannot get the lease, and decides what to do afterwards.

use std::time::Duration;

use rouse_proto::{
    Reason,
    timing::{self, ms},
};
use tokio::time::{Instant, timeout_at};

use super::{
    context::{FLIGHTS_AT_FULL_PACE, FlightContext},
    handle::Role,
};
use crate::{
    lease::{Channel, Lease, Notice, StoreResult, renewal_period},
    observer::Takeover,
    state::Obstacle,
};

/// A follower reads the lease this often, to find a dead holder and to make up for a lost notice.
const POLL_INTERVAL: Duration = Duration::from_millis(150);

/// Why a flight has stopped following a lease.
pub enum FollowEnd {
    /// The holder saw the actor ready.
    Done,
    /// The holder's wake failed for a reason that no retry can help.
    Failed(Reason),
    /// The lease is free, or its holder is absent. The value is the lease as it was last seen and
    /// how it became vacant, or `None` if no lease was ever seen.
    Vacant(Option<(Lease, Takeover)>),
    /// The store dropped the subscription.
    Interrupted,
}

/// Follows the actor's lease until its holder has finished or gone, and copies the holder's
/// obstacle to the flight meanwhile. Raises `last_token` to the highest token that it sees.
pub async fn follow(cx: &FlightContext, last_token: &mut u64) -> StoreResult<FollowEnd> {
    let (store, actor) = (&cx.replica.deps.store, &cx.flight.actor);
    // The subscription comes before the first read, so that no notice falls between the two.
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
            (None, None) => return Ok(FollowEnd::Vacant(None)),
            (None, Some((lease, expiry))) if Instant::now() >= expiry => {
                return Ok(FollowEnd::Vacant(Some((lease, Takeover::Expiry))));
            }
            // The lease went before its expiry and with no notice, so its holder may be about to
            // take it back.
            (None, Some((lease, expiry))) => {
                let grace = renewal_period(cx.replica.config.lease_ttl) + ms(timing::ABSENCE_GRACE);
                if asked >= *missing_since.get_or_insert(asked) + grace {
                    return Ok(FollowEnd::Vacant(Some((lease, Takeover::Handover))));
                }
                &last_seen.insert((lease, expiry)).0
            }
        };
        *last_token = lease.token.max(*last_token);
        cx.flight.set_role(Role::Follower, Some(&lease.node));
        cx.flight.set_obstacle(Obstacle { reason: lease.obstacle, cause: None });

        let pause = match lease.holder_absent {
            true => ms(timing::ABSENCE_GRACE),
            false => cx.paced(POLL_INTERVAL, FLIGHTS_AT_FULL_PACE),
        };
        let next_poll = Instant::now() + pause;
        while let Ok(notice) = timeout_at(next_poll, notices.next()).await {
            return Ok(match notice {
                Some(Notice::Reason(reason)) if reason.is_transient() => {
                    cx.flight.set_obstacle(Obstacle { reason, cause: None });
                    continue;
                }
                Some(Notice::Reason(reason)) => FollowEnd::Failed(reason),
                Some(Notice::Done) => FollowEnd::Done,
                Some(Notice::Released) => {
                    FollowEnd::Vacant(Some((lease.clone(), Takeover::Handover)))
                }
                None => FollowEnd::Interrupted,
            });
        }
        if lease.holder_absent {
            // The store checks the holder's absence a second time, in the same step as it grants
            // the lease.
            return Ok(FollowEnd::Vacant(Some((lease.clone(), Takeover::Presence))));
        }
    }
}
