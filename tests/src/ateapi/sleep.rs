//! SuspendActor and ListActors.

use tokio::time::{Instant, sleep};
use tonic::Code;

use super::{
    Ateapi, Restore, State,
    wire::{Options, nested},
};
use crate::wait::ms;

impl Ateapi {
    /// One that is cut off leaves the actor SUSPENDING.
    pub(super) async fn snapshot(&self, replica: u8, id: &str, mode: i32) -> Result<(), Code> {
        let worker = self.actor(id, |actor| {
            actor.suspend_calls.push(mode);
            match actor.state {
                _ if actor.locked_until.is_some_and(|until| Instant::now() < until) => {
                    Err(Code::Aborted)
                }
                State::Suspended => Ok(None),
                State::Crashed | State::Resuming => Err(Code::FailedPrecondition),
                State::Running | State::Suspending => {
                    actor.state = State::Suspending;
                    Ok(actor.worker)
                }
            }
        })?;
        let Some(worker) = worker else { return Ok(()) };
        let mut lock = Restore { ateapi: self, replica, id, finished: false };
        // Upstream cuts open requests, with no stale header.
        self.workers[worker].set_tenant(None);
        self.workers[worker].close().await;
        self.workers[worker].listen();
        let started = Instant::now();
        while started.elapsed() < self.store().suspend_time {
            self.actor(id, |actor| actor.locked_until = Some(Instant::now() + self.lock_ttl));
            sleep(ms(10)).await;
        }
        self.suspend(id);
        lock.finished = true;
        Ok(())
    }

    /// In every state. The first page is empty, which a page may be.
    pub(super) fn list(&self, options: &Options) -> Vec<u8> {
        self.store().pages_listed += 1;
        let Ok(start) = options.page_token.parse::<usize>() else { return nested(2, "0".into()) };
        let size = options.number.clamp(1, 1000) as usize;
        let ids: Vec<_> = self.store().actors.keys().skip(start).take(size).cloned().collect();
        let next = if ids.len() == size { (start + size).to_string() } else { String::new() };
        ids.iter()
            .map(|id| nested(1, self.encode(id)))
            .chain([nested(2, next.into())])
            .collect::<Vec<_>>()
            .concat()
    }
}
