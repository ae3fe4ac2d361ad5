//! A backend that can do only so much. It works through its calls in order, whether or not their
//! callers still wait.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

pub struct Capacity {
    /// When each thread will have finished all that it has been given.
    threads: Mutex<Vec<Instant>>,
    call_time: Duration,
    taken: AtomicUsize,
}

impl Capacity {
    pub fn new(threads: usize, call_time: Duration) -> Arc<Self> {
        let threads = Mutex::new(vec![Instant::now(); threads]);
        Arc::new(Self { threads, call_time, taken: AtomicUsize::new(0) })
    }

    pub fn pause_for(&self, time: Duration) {
        let resumed = Instant::now() + time;
        self.threads.lock().iter_mut().for_each(|free_at| *free_at = resumed.max(*free_at));
    }

    /// How long a call that came now would wait.
    pub fn backlog(&self) -> Duration {
        self.threads.lock().iter().min().map_or(Duration::ZERO, |free_at| *free_at - Instant::now())
    }

    pub fn calls_taken(&self) -> usize {
        self.taken.load(Relaxed)
    }

    pub async fn work(&self) {
        self.taken.fetch_add(1, Relaxed);
        let done_at = {
            let mut threads = self.threads.lock();
            let free_at = threads.iter_mut().min().expect("a thread");
            *free_at = Instant::now().max(*free_at) + self.call_time;
            *free_at
        };
        sleep_until(done_at).await;
    }
}
