//! One Envoy worker, with a route cache of its own and the filter's real account of what is in use.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rouse_core::{Outcome, Wake};
use rouse_proto::{ActorId, v1::Mode};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    activity::{Activity, Batch},
    gateway::{Gateway, wake},
    history::{FaultKind, Request, Time, Use, ms},
    replica::{Deployment, Replica},
    world::World,
};

pub const HOLD: Time = 30_000;
const TICK: Duration = ms(25);
const REPORT_TIMEOUT: Duration = ms(2500);

pub struct Worker {
    pub gateway: Arc<Gateway>,
    process: Mutex<Process>,
}

#[derive(Default)]
struct Process {
    /// The address, when to refresh it, and when it expires.
    cache: BTreeMap<ActorId, (SocketAddr, Instant, Instant)>,
    activity: Activity,
    is_reporting: bool,
    reports_sent: usize,
    killed: CancellationToken,
}

impl Worker {
    pub fn start(gateway: &Arc<Gateway>) -> Arc<Self> {
        Arc::new(Self { gateway: gateway.clone(), process: Mutex::default() })
    }

    /// Another takes its place at once.
    pub fn kill(&self) {
        self.world().inflict(FaultKind::WorkerKilled, None, 0);
        std::mem::take(&mut *self.process.lock()).killed.cancel();
    }

    fn world(&self) -> &World {
        &self.gateway.deployment.world
    }

    pub async fn request(self: Arc<Self>, actor: ActorId, is_passive: bool, length: Time) {
        let (world, killed) = (self.world(), self.process.lock().killed.clone());
        let (mode, arrived) = (if is_passive { Mode::NoWake } else { Mode::Wait }, world.now());
        let routed = self.route(wake(actor.clone(), mode, Instant::now() + ms(HOLD)));
        let (outcome, served_by) = killed.run_until_cancelled(routed).await.unwrap_or_default();
        let (hold, ended, is_served) = (arrived..=arrived + HOLD, world.now(), served_by.is_some());
        let request = Request { actor: actor.clone(), mode, hold, ended, outcome, served_by };
        world.history().requests.push(request);
        if !is_served {
            return;
        }
        let presence =
            (!is_passive).then(|| self.process.lock().activity.send(&actor, false, true, ended));
        self.spawn(self.clone().keep_reporting());
        if killed.run_until_cancelled(sleep(ms(length))).await.is_some() {
            presence.inspect(|presence| self.process.lock().activity.end(presence));
        }
        world.history().uses.push(Use { actor, span: ended..=world.now(), is_passive });
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.process.lock().killed.clone().run_until_cancelled_owned(task));
    }

    /// Also returns whoever was at the address.
    async fn route(self: &Arc<Self>, mut wake: Wake) -> (Option<Outcome>, Option<ActorId>) {
        let mut outcome = self.cached(&wake.actor);
        while Instant::now() < wake.deadline {
            match outcome {
                Some(Outcome::Route { address, .. }) => {
                    if let Some(tenant) = self.gateway.deployment.platform.tenant(address) {
                        return (outcome, Some(tenant));
                    }
                    self.process.lock().cache.remove(&wake.actor);
                    wake.failed_address = Some(address);
                }
                Some(Outcome::Refused { .. }) => break,
                Some(Outcome::Draining) | None => {}
            }
            outcome = self.call(wake.clone()).await;
        }
        (outcome, None)
    }

    fn cached(self: &Arc<Self>, actor: &ActorId) -> Option<Outcome> {
        let (address, refresh, until) = *self.process.lock().cache.get(actor)?;
        let valid = Some(until - Instant::now()).filter(|valid| !valid.is_zero())?;
        if Instant::now() >= refresh {
            let this = self.clone();
            let refresh = wake(actor.clone(), Mode::NoWake, Instant::now() + ms(2000));
            self.spawn(async move { _ = this.call(refresh).await });
        }
        Some(Outcome::Route { address, identity: None, valid, usable: None, waited: false })
    }

    async fn call(&self, wake: Wake) -> Option<Outcome> {
        let Some(replica) = self.gateway.deployment.pick_replica() else {
            sleep(ms(50)).await;
            return None;
        };
        let (actor, called, leaves) = (wake.actor.clone(), Instant::now(), wake.deadline + ms(1));
        let outcome = self.gateway.call(&replica, wake, leaves).await?;
        if let Outcome::Route { address, valid, usable, .. } = outcome {
            if usable.is_some_and(|usable| called.elapsed() >= usable) {
                return None;
            }
            self.process.lock().cache.insert(actor, (address, called + valid / 2, called + valid));
        }
        Some(outcome)
    }

    async fn keep_reporting(self: Arc<Self>) {
        if std::mem::replace(&mut self.process.lock().is_reporting, true) {
            return;
        }
        while self.process.lock().activity.next_report().is_some() {
            sleep(TICK).await;
            let batches = self.process.lock().activity.reports(self.world().now());
            batches.into_iter().for_each(|batch| self.spawn(self.clone().report(batch)));
        }
        self.process.lock().is_reporting = false;
    }

    async fn report(self: Arc<Self>, batch: Batch) {
        let stored = timeout(REPORT_TIMEOUT, self.deliver(batch.actors.clone())).await;
        let activity = &mut self.process.lock().activity;
        match stored {
            Ok(Some(true)) => activity.note_stored(&batch),
            _ => activity.note_lost(&batch, self.world().now()),
        }
    }

    /// To each replica in turn.
    async fn deliver(&self, mut actors: Vec<ActorId>) -> Option<bool> {
        let deployment @ Deployment { world, .. } = &self.gateway.deployment;
        // They come in a hash table's order, which no seed decides.
        actors.sort();
        sleep(world.hop()).await;
        let replicas = deployment.living_replicas();
        let turn = self.process.lock().reports_sent;
        self.process.lock().reports_sent += 1;
        let Replica { life, coordinator } = replicas[turn.checked_rem(replicas.len())?].clone();
        if world.is_suffering(life.id, FaultKind::LostReports) {
            return None;
        }
        let (sender, stored) = oneshot::channel();
        life.spawn(async move { _ = sender.send(coordinator.report(actors).await) });
        stored.await.ok()
    }
}
