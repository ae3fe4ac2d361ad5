//! A worker's open tunnels, with the filter's real table of them.

use std::sync::Arc;

use rouse_core::{Outcome, WorkerCall};
use rouse_proto::{
    ActorId,
    v1::{Mode, TunnelKinds},
};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};

use super::{HOLD, Process, TICK, Worker};
use crate::{
    gateway::wake,
    history::{Time, ms},
    replica::Replica,
    tunnel_table::{OpenTunnel, Sender, Traffic, TunnelKind, TunnelWake, WakeTerms},
    world::Sabotage,
};

const CALL_TIMEOUT: Time = 5000;

impl Worker {
    /// Sends a request that becomes a tunnel. Returns `None` if it does not reach the actor.
    pub async fn open_tunnel(self: &Arc<Self>, actor: &ActorId) -> Option<OpenTunnel> {
        let request = wake(actor.clone(), Mode::Wait, Instant::now() + ms(HOLD));
        let stream = self.route(request).await.1?.stream?;
        let tunnel = {
            let (Process { tunnels, activity, .. }, now) =
                (&mut *self.process.lock(), self.world().now());
            let tunnel = tunnels.open(actor, TunnelKind::WebSocket, true, activity, now);
            activity.end(&stream);
            tunnel
        };
        self.start_following_tunnels();
        Some(tunnel)
    }

    /// Notes what passes through a tunnel, and sends a `Wake` beside it if the table asks for one.
    pub fn pass(self: &Arc<Self>, tunnel: &OpenTunnel, sender: Sender, traffic: Traffic) {
        if traffic == Traffic::Control && self.world().sabotage == Some(Sabotage::UnseenPings) {
            return;
        }
        let wake = {
            let (Process { tunnels, activity, .. }, now) =
                (&mut *self.process.lock(), self.world().now());
            tunnels.note(tunnel, sender, traffic, activity, now)
        };
        wake.into_iter().for_each(|wake| self.spawn(self.clone().wake_for_tunnel(wake)));
        self.start_following_tunnels();
    }

    /// Returns whether a review has told the worker to close the tunnel.
    pub fn has_to_close(&self, tunnel: &OpenTunnel) -> bool {
        self.process.lock().tunnels.has_to_close(tunnel)
    }

    fn start_following_tunnels(self: &Arc<Self>) {
        self.start_reporting();
        if !std::mem::replace(&mut self.process.lock().is_following_tunnels, true) {
            self.spawn(self.clone().follow_tunnels());
        }
    }

    async fn follow_tunnels(self: Arc<Self>) {
        while self.process.lock().tunnels.next_call().is_some() {
            sleep(TICK).await;
            let now = self.world().now();
            let reviews = self.process.lock().tunnels.reviews(now);
            for (actor, kinds) in reviews.into_iter().flatten() {
                self.spawn(self.clone().review(actor, kinds));
            }
            while let Some(wake) = { self.process.lock().tunnels.next_due_wake(now) } {
                self.spawn(self.clone().wake_for_tunnel(wake));
            }
        }
        self.process.lock().is_following_tunnels = false;
    }

    async fn review(self: Arc<Self>, actor: ActorId, kinds: TunnelKinds) {
        let (world, asked) = (self.world(), self.world().now());
        world.history().tunnel_calls.push((actor.clone(), asked));
        sleep(world.hop()).await;
        let Some(Replica { life, coordinator }) = self.gateway.deployment.pick_replica() else {
            return;
        };
        let ((sender, reply), subject) = (oneshot::channel(), actor.clone());
        life.spawn(
            async move { _ = sender.send(coordinator.review_tunnels(&subject, kinds).await) },
        );
        let Ok(Ok(Some(rule))) = timeout(ms(CALL_TIMEOUT), reply).await else { return };
        sleep(world.hop()).await;
        {
            let Process { tunnels, activity, .. } = &mut *self.process.lock();
            tunnels.on_rule(&actor, rule, asked, activity, world.now());
        }
        self.start_following_tunnels();
    }

    async fn wake_for_tunnel(self: Arc<Self>, owed: TunnelWake) {
        let (world, deadline) = (self.world(), Instant::now() + ms(CALL_TIMEOUT));
        world.history().tunnel_calls.push((owed.actor.clone(), owed.called));
        let mut call = wake(owed.actor.clone(), owed.mode(), deadline);
        call.caller = WorkerCall { worker: self.process.lock().id, sent: owed.called };
        let outcome = match self.gateway.deployment.pick_replica() {
            Some(replica) => self.gateway.call(&replica, call, deadline + ms(1)).await,
            None => None,
        };
        let terms = match outcome {
            Some(Outcome::Route { cache_for, send_within, is_recallable, .. }) => {
                let [valid, usable] = [cache_for, send_within.unwrap_or(cache_for)]
                    .map(|time| time.as_millis() as Time);
                let lasts = world.sabotage == Some(Sabotage::LastingPingRoutes);
                let valid = if lasts { valid.max(CALL_TIMEOUT) } else { valid };
                Some(WakeTerms { valid, usable, is_recallable })
            }
            _ => None,
        };
        {
            let Process { tunnels, activity, .. } = &mut *self.process.lock();
            tunnels.on_wake_answer(&owed, terms, activity, world.now());
        }
        self.start_following_tunnels();
    }
}
