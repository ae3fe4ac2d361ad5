//! Treats the replicas as Envoy and the filter do: it caches routes, replays a request that finds
//! nobody at its address, and sends a lost call again.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rouse_core::{Outcome, Wake};
use rouse_proto::{ActorId, v1::Mode};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout_at},
};

use crate::{
    history::{LifeId, Request, Time, WakeCall, ms},
    replica::{Deployment, Replica},
    world::{Sabotage, World},
};

/// How often Envoy's pings look for a frozen replica.
const PING: Duration = ms(1000);
/// How long a request with a hold of 0 waits for the lookup.
const LOOKUP_ONLY: Time = 1000;

#[derive(Clone)]
pub struct Client {
    pub actor: ActorId,
    pub hold: Time,
    /// It leaves after this long, if that is less than the hold.
    pub patience: Time,
}

impl Client {
    pub fn holding(actor: ActorId, hold: Time) -> Self {
        Self { actor, hold, patience: Time::from(u32::MAX) }
    }
}

pub fn wake(actor: ActorId, mode: Mode, deadline: Instant) -> Wake {
    Wake {
        actor,
        port: None,
        mode,
        deadline,
        failed_address: None,
        unreplayable: false,
        is_by_hand: false,
        comes_back: false,
        caller: Default::default(),
        trace: Default::default(),
    }
}

pub struct Gateway {
    pub deployment: Deployment,
    cache: Mutex<BTreeMap<ActorId, (SocketAddr, Instant)>>,
    first_deadlines: Mutex<BTreeMap<(LifeId, ActorId), Instant>>,
}

impl Gateway {
    pub fn start(world: Arc<World>) -> Arc<Self> {
        let (cache, first_deadlines) = Default::default();
        Arc::new(Self { deployment: Deployment::start(world), cache, first_deadlines })
    }

    pub async fn request(self: Arc<Self>, Client { actor, hold, patience }: Client) -> Request {
        let Deployment { world, platform, .. } = &self.deployment;
        let (mode, hold) = if hold == 0 { (Mode::Nudge, LOOKUP_ONLY) } else { (Mode::Wait, hold) };
        let (arrived, deadline) = (world.now(), Instant::now() + ms(hold));
        let leaves = Instant::now() + ms(patience.min(hold + 1));
        let mut wake = wake(actor.clone(), mode, deadline);

        let (mut outcome, mut served_by) = (self.cached(&actor), None);
        loop {
            match outcome {
                Some(Outcome::Route { address, .. }) => {
                    served_by = platform.tenant(address);
                    if served_by.is_some() {
                        break;
                    }
                    self.cache.lock().remove(&actor);
                    wake.failed_address = Some(address);
                }
                Some(Outcome::Refused { .. }) => break,
                Some(Outcome::Draining) | None => {}
            }
            outcome = None;
            if Instant::now() >= leaves.min(deadline) {
                break;
            }
            match self.deployment.pick_replica() {
                Some(replica) => outcome = self.call(&replica, wake.clone(), leaves).await,
                None => sleep(ms(50)).await,
            }
        }
        let hold = arrived..=arrived + hold.min(patience);
        let request = Request { actor, mode, hold, ended: world.now(), outcome, served_by };
        world.history().requests.push(request.clone());
        request
    }

    fn cached(&self, actor: &ActorId) -> Option<Outcome> {
        let (address, until) = *self.cache.lock().get(actor)?;
        let cache_for = until - Instant::now();
        (!cache_for.is_zero()).then_some(Outcome::Route {
            address,
            pool: None,
            identity: None,
            cache_for,
            send_within: None,
            is_recallable: false,
            waited: false,
            since_wake: None,
            ready_path: None,
        })
    }

    pub async fn call(
        &self,
        replica: &Replica,
        mut wake: Wake,
        leaves: Instant,
    ) -> Option<Outcome> {
        let (world, Replica { life, coordinator }) = (&self.deployment.world, replica.clone());
        let (actor, mode, deadline) = (wake.actor.clone(), wake.mode, wake.deadline);
        wake.deadline = self.deadline_given(life.id, &actor, deadline);
        let (started, called) = (world.now(), Instant::now());
        let (mut sender, mut answer) = oneshot::channel();
        life.spawn(async move {
            tokio::select! {
                biased;
                () = sender.closed() => {}
                outcome = coordinator.wake(wake) => drop(sender.send(outcome)),
            }
        });
        let outcome = loop {
            match timeout_at(leaves.min(Instant::now() + PING), &mut answer).await {
                Ok(outcome) => break outcome.ok(),
                Err(_) if life.is_frozen() || Instant::now() >= leaves => break None,
                Err(_) => {}
            }
        };
        if let Some(Outcome::Route { address, cache_for, .. }) = outcome {
            self.cache.lock().insert(actor.clone(), (address, called + cache_for));
        }
        world.history().wake_calls.push(WakeCall {
            life: life.id,
            actor,
            mode,
            span: started..=world.now(),
            deadline: (deadline - world.started).as_millis() as Time,
            client_left: leaves <= deadline,
            outcome: outcome.clone(),
        });
        // A replica that was frozen got the call long after it was sent.
        outcome.filter(|outcome| match outcome {
            Outcome::Route { cache_for, .. } => {
                cache_for.is_zero() || called.elapsed() < *cache_for
            }
            _ => true,
        })
    }

    fn deadline_given(&self, life: LifeId, actor: &ActorId, own: Instant) -> Instant {
        if self.deployment.world.sabotage != Some(Sabotage::SharedDeadline) {
            return own;
        }
        let mut deadlines = self.first_deadlines.lock();
        deadlines.retain(|_, deadline| Instant::now() < *deadline);
        *deadlines.entry((life, actor.clone())).or_insert(own)
    }
}
