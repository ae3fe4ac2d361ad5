//! One run of a replica's process: tasks that freeze and die together.

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll};

use parking_lot::Mutex;
use tokio::time::{Instant, Sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::history::LifeId;

pub struct Life {
    pub id: LifeId,
    pub dead: CancellationToken,
    frozen_until: Mutex<Instant>,
}

impl Life {
    pub fn new(id: LifeId) -> Arc<Self> {
        Arc::new(Self { id, dead: Default::default(), frozen_until: Mutex::new(Instant::now()) })
    }

    pub fn freeze_until(&self, thaw: Instant) {
        *self.frozen_until.lock() = thaw;
    }

    pub fn is_frozen(&self) -> bool {
        Instant::now() < *self.frozen_until.lock()
    }

    pub fn spawn(self: &Arc<Self>, task: impl Future<Output = ()> + Send + 'static) {
        let life = self.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = life.dead.cancelled() => {}
                () = life.unless_frozen(task) => {}
            }
        });
    }

    async fn unless_frozen(&self, task: impl Future<Output = ()>) {
        let (mut task, mut thaw) = (pin!(task), pin!(None::<Sleep>));
        poll_fn(|context| {
            if !self.is_frozen() {
                return task.as_mut().poll(context);
            }
            thaw.set(Some(sleep_until(*self.frozen_until.lock())));
            let _ = thaw.as_mut().as_pin_mut().map(|thaw| thaw.poll(context));
            Poll::Pending
        })
        .await;
    }
}
