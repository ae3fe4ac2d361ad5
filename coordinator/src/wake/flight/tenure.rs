//! One spell of holding a lease.

use std::{convert::Infallible, future::pending, time::Duration};

use tokio::time::{Instant, sleep_until};
use tracing::{Span, info_span, warn};

use super::Context;
use crate::{
    lease::{Channel, Claim, Notice, StoreResult, Subscription},
    telemetry::Trace,
};

/// Well within the grace that followers give an absent holder.
const PRESENCE_RETRY: Duration = Duration::from_millis(25);

pub struct Tenure {
    pub claim: Claim,
    pub presence: Presence,
    pub trace: Trace,
    _span: Span,
}

/// The subscription that shows the holder to be alive. `None` while it is lost.
pub struct Presence(Option<Subscription>);

impl Tenure {
    pub fn new(cx: &Context) -> Self {
        let (settings, actor) = (&cx.coordinator.settings, &cx.flight.actor);
        let claim = Claim {
            actor: actor.clone(),
            owner: format!("{:032x}", cx.coordinator.rng.lock().u128(..)),
            node: settings.node.clone(),
            ttl: settings.lease_ttl,
        };
        let span = info_span!(parent: None, "lease", %actor, node = claim.node);
        Self { claim, presence: Presence(None), trace: cx.trace.enter(&span), _span: span }
    }

    /// If this fails, the lease is left with no presence, and the next follower passes it.
    pub async fn release(self, cx: &Context, notice: Notice) {
        if let Err(error) = cx.coordinator.store.release(&self.claim, notice).await {
            warn!(actor = %self.claim.actor, cause = error.0, "cannot release the lease");
        }
    }
}

impl Presence {
    pub async fn show(&mut self, cx: &Context, claim: &Claim) -> StoreResult<()> {
        if self.0.is_none() {
            let channel = Channel::Presence(claim.owner.clone());
            self.0 = Some(cx.coordinator.store.subscribe(&claim.actor, channel).await?);
        }
        Ok(())
    }

    async fn until_lost(&mut self) {
        let Some(subscription) = &mut self.0 else { return pending().await };
        while subscription.next().await.is_some() {}
        self.0 = None;
    }

    /// Renews the lease, and passes each new obstacle on to followers. A lost lease stops no
    /// call: the next attempt finds that out for itself.
    pub async fn keep_lease(&mut self, cx: &Context, claim: &Claim) -> Infallible {
        let mut next_renewal = Instant::now() + claim.ttl / 4;
        loop {
            tokio::select! {
                biased;
                () = self.until_lost() => {}
                () = cx.flight.obstacle_changed.notified() => {}
                () = sleep_until(next_renewal) => {}
            }
            let started = Instant::now();
            let shown = self.show(cx, claim).await;
            let renewed = cx.coordinator.store.renew(claim, cx.flight.obstacle()).await;
            next_renewal = match (shown, renewed) {
                (_, Ok(false)) => break,
                (Ok(()), Ok(true)) => started + claim.ttl / 4,
                (Err(error), _) | (_, Err(error)) => {
                    warn!(actor = %claim.actor, cause = error.0, "cannot renew the lease");
                    Instant::now() + cx.paced(PRESENCE_RETRY)
                }
            };
        }
        warn!(actor = %claim.actor, "lost the lease");
        pending().await
    }
}
