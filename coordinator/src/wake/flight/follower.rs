//! Waiting for another flight's resume, and noticing when its holder has gone.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::{Phase, Pilot};
use crate::{
    lease::{ABSENCE_GRACE, Channel, Lease, Notice, StoreResult},
    telemetry::Takeover,
    wake::flights::{Role, Verdict},
};

/// Finds a dead holder, and covers a lost notice.
const POLL_INTERVAL: Duration = Duration::from_millis(150);

impl Pilot<'_> {
    pub(super) async fn follow(&mut self) -> Phase {
        self.passed = None;
        let phase = match self.follow_lease().await {
            Ok(phase) => phase,
            Err(_) => {
                self.backoff.pause().await;
                Phase::Contend
            }
        };
        self.cx.flight.set_role(Role::Pending, None);
        phase
    }

    async fn follow_lease(&mut self) -> StoreResult<Phase> {
        let (cx, check) = (self.cx, |holder_saw_ready| Phase::Check { holder_saw_ready });
        let (store, actor) = (&cx.coordinator.store, &cx.flight.actor);
        // Before the first read, so that no notice falls between the two.
        let mut notices = cx.store(store.subscribe(actor, Channel::Notices)).await?;
        let mut last_seen: Option<(Lease, Instant)> = None;
        loop {
            let asked = Instant::now();
            let Some(lease) = cx.store(store.read(actor)).await? else {
                self.passed = last_seen.map(|(lease, expiry)| {
                    let how = if Instant::now() >= expiry {
                        Takeover::Expiry
                    } else {
                        Takeover::Handover
                    };
                    (lease, how)
                });
                return Ok(check(false));
            };
            self.last_token = self.last_token.max(lease.token);
            cx.flight.set_role(Role::Follower, Some(&lease.node));
            cx.flight.set_obstacle(lease.obstacle, None);

            let pause = if lease.holder_absent { ABSENCE_GRACE } else { cx.paced(POLL_INTERVAL) };
            let next_poll = Instant::now() + pause;
            while let Ok(notice) = timeout_at(next_poll, notices.next()).await {
                match notice {
                    Some(Notice::Done) => return Ok(check(true)),
                    Some(Notice::Released) => {
                        self.passed = Some((lease, Takeover::Handover));
                        return Ok(check(false));
                    }
                    Some(Notice::Reason(reason)) if reason.is_transient() => {
                        cx.flight.set_obstacle(reason, None);
                    }
                    Some(Notice::Reason(reason)) => {
                        return Ok(Phase::Over(Verdict::Failed(reason)));
                    }
                    None => {
                        self.backoff.pause().await;
                        return Ok(Phase::Follow);
                    }
                }
            }
            if lease.holder_absent {
                // The store takes the second look, in the same step as it grants the lease.
                self.passed = Some((lease, Takeover::Presence));
                return Ok(Phase::Contend);
            }
            let expiry = asked + lease.time_left;
            last_seen = Some((lease, expiry));
        }
    }
}
