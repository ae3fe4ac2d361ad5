//! One actor's life, from a resume until it sleeps again.

use std::{sync::Arc, time::Duration};

use rouse_proto::ActorId;
use tokio::{
    sync::{OwnedSemaphorePermit, watch},
    time::sleep,
};

use super::{Platform, ROUTE_TTL, process::ActorProcess};

/// For a request that left Envoy just before its route expired.
const TIME_IN_TRANSIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Asleep { count: u64 },
    Starting,
    Running { port: u16 },
    FallingAsleep,
}

pub struct Life {
    pub platform: Arc<Platform>,
    pub id: ActorId,
    pub phase: watch::Sender<Phase>,
    pub count: u64,
    pub _slot: OwnedSemaphorePermit,
}

impl Life {
    pub async fn run(self) {
        let Platform { ip, timing, stopping, .. } = &*self.platform;
        let idle_time = timing.idle_time.map(|time| self.wake_time() + time);
        let mut process = match ActorProcess::spawn(&self.id, *ip, self.count, idle_time) {
            Ok(process) => process,
            Err(error) => return self.fail(&error),
        };
        if let Some(Err(error)) = stopping.run_until_cancelled(self.live(&mut process)).await {
            self.fail(&error);
        }
        process.kill().await;
    }

    async fn live(&self, process: &mut ActorProcess) -> anyhow::Result<()> {
        let (port, ()) = tokio::join!(process.port(), sleep(self.wake_time()));
        self.phase.send_replace(Phase::Running { port: port? });
        let mut phase = self.phase.subscribe();
        tokio::select! {
            idle = process.until_idle() => idle?,
            _ = phase.wait_for(|phase| *phase == Phase::FallingAsleep) => {}
        }

        // Lookups stop first, so that a replayed request is never sent back to this process.
        self.phase.send_replace(Phase::FallingAsleep);
        let count = process.put_to_sleep().await?;
        self.phase.send_replace(Phase::Asleep { count });
        (self.platform.log)(&format!("{} fell asleep with count {count}", self.id));

        // The promise covers open connections, and an exit would reset them. So the process
        // stays, answering 421, until no cached route can name it.
        sleep(ROUTE_TTL + TIME_IN_TRANSIT).await;
        Ok(())
    }

    fn wake_time(&self) -> Duration {
        let timing = &self.platform.timing;
        if self.id.name().starts_with("slow") { timing.slow_wake_time } else { timing.wake_time }
    }

    /// The next resume starts from the last count that was saved.
    fn fail(&self, error: &anyhow::Error) {
        (self.platform.log)(&format!("{} failed: {error:#}", self.id));
        self.phase.send_replace(Phase::Asleep { count: self.count });
    }
}
