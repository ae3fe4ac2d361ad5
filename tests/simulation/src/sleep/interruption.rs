//! The story of one stop, during which the store is lost at a chosen moment.

use rouse_proto::ActorId;
use tokio::time::{sleep, sleep_until};

use super::worker::{HOLD, Worker};
use crate::{
    gateway::Gateway,
    history::{FaultKind, History, Limits, Stopping, Story, Time, ms},
    virtual_time,
    world::{Sabotage, World},
};

const IDLE: Time = 12_000;
const REQUEST_GAP: Time = 130;

/// What is lost, beside the store's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// Valkey restarts, and the replicas go on.
    Valkey,
    /// Valkey restarts, and so does every replica.
    Everything,
    /// A coordinator that has no Valkey restarts.
    LoneCoordinator,
}

/// One actor is woken, and left to fall idle. From the loss on, requests for it keep coming.
#[derive(Clone, Copy, Debug)]
pub struct Interruption {
    pub seed: u64,
    pub loss: Loss,
    pub stopping: Stopping,
    pub sabotage: Option<Sabotage>,
}

impl Interruption {
    /// Returns moments that cover every step of the stop when nothing interrupts it. They are a
    /// millisecond apart around the commit, the call and its end, where a step takes about that long.
    pub fn moments(self) -> Vec<Time> {
        let calm = virtual_time().block_on(self.play(None));
        let (called, ended) = (calm.stops[0].called, *calm.stops[0].span.end());
        let coarse = (IDLE - 200..ended + 400).step_by(170);
        coarse
            .chain(called - 115..called - 95)
            .chain(called - 10..called + 10)
            .chain(ended..ended + 10)
            .collect()
    }

    pub fn at(self, moment: Time) -> History {
        virtual_time().block_on(self.play(Some(moment)))
    }

    async fn play(self, moment: Option<Time>) -> History {
        let is_lone = self.loss == Loss::LoneCoordinator;
        let limits = Limits {
            story: Story::Sleep,
            replicas: if is_lone { 1 } else { 2 },
            is_lone,
            route_ttl: 3000,
            idle: Some(IDLE),
            stopping: self.stopping,
            has_list: true,
            ..Limits::default()
        };
        let gateway = Gateway::start(World::new(self.seed, limits, self.sabotage));
        let (deployment, worker) = (&gateway.deployment, Worker::start(&gateway));
        let (world, actor): (_, ActorId) = (&deployment.world, "a".parse().expect("an id"));
        worker.clone().request(actor.clone(), false, 1).await;
        if let Some(moment) = moment {
            sleep_until(world.started + ms(moment)).await;
            match self.loss {
                Loss::LoneCoordinator => deployment.restart_lone_replica(0).await,
                Loss::Valkey | Loss::Everything => {
                    world.inflict(FaultKind::StoreRestart, None, 0);
                    deployment.store.restart_server(world);
                }
            }
            for replica in
                deployment.living_replicas().iter().filter(|_| self.loss == Loss::Everything)
            {
                world.inflict(FaultKind::Crash, Some(replica.life.id), 0);
                replica.life.dead.cancel();
                deployment.start_replica();
            }
            for _ in 0..self.stopping.longest / REQUEST_GAP + 2 {
                tokio::spawn(worker.clone().request(actor.clone(), false, 50));
                sleep(ms(REQUEST_GAP)).await;
            }
        }
        sleep(ms(HOLD + 2 * IDLE)).await;
        deployment.finish()
    }
}
