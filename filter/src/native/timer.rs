//! This module provides the native module's clock and timers. Envoy gives a module no timer, so one
//! thread of the module's own watches every `Timer`, and notifies Envoy's threads through their
//! schedulers when their work is due. That thread parks while there is no work.

use std::{
    panic::catch_unwind,
    sync::{
        Arc, LazyLock, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use super::abi::Scheduler;
use crate::{
    Millis,
    worker::{Lock, SharedState},
};

const TICK: Duration = Duration::from_millis(10);
/// The timer thread's period while no request is held and no background call is due. The first of
/// either may be noticed this late.
const SLOW_TICK: Duration = Duration::from_millis(25);
const NEVER: Millis = Millis::MAX;

static TIMERS: Lock<Vec<Weak<Timer>>> = Lock::new(Vec::new());
/// Whether there may be new work since the timer thread last looked.
static IS_WANTED: AtomicBool = AtomicBool::new(false);
static THREAD: LazyLock<Thread> = LazyLock::new(|| {
    // Every held request depends on this thread, so it starts over after a panic.
    thread::spawn(|| while catch_unwind(run_timer_thread).is_err() {}).thread().clone()
});

/// Returns the time on a monotonic clock that all threads share.
pub fn now() -> Millis {
    /// The clock starts at this time, so that 0 is long ago, as it is on the system's clock.
    const START: Millis = 100_000_000;
    static LOADED: LazyLock<Instant> = LazyLock::new(Instant::now);
    START + LOADED.elapsed().as_millis() as Millis
}

/// Makes the timer thread look at the timers again, and starts it on first use. Call this after
/// anything that may have made work.
pub fn wake_timer_thread() {
    if !IS_WANTED.load(SeqCst) {
        IS_WANTED.store(true, SeqCst);
        THREAD.unpark();
    }
}

fn run_timer_thread() {
    let mut is_busy = true;
    loop {
        thread::sleep(if is_busy { TICK } else { SLOW_TICK });
        is_busy = false;
        let (mut has_work, now) = (IS_WANTED.swap(false, SeqCst), now());
        let mut served = Vec::new();
        // A deployment's background calls go to its newest config alone, since the older ones may
        // be on their way out.
        for timer in live_timers().iter().rev() {
            let shared = timer.shared.as_ref().map(Arc::as_ptr);
            if shared.is_none_or(|shared| !served.contains(&shared)) {
                served.extend(shared);
                let due = timer.check(now);
                has_work |= due != NEVER;
                is_busy |= due <= now || timer.due.load(SeqCst) != NEVER;
            }
        }

        if !has_work {
            thread::park();
            is_busy = true;
        }
    }
}

/// Returns a copy of the list of timers, so that its lock is not held while they are checked. A
/// notification can destroy a config, which waits for the main thread, and the main thread takes
/// the list's lock to add a timer.
fn live_timers() -> Vec<Arc<Timer>> {
    let mut all = TIMERS.lock();
    all.retain(|timer| timer.strong_count() > 0);
    all.iter().filter_map(Weak::upgrade).collect()
}

/// A timer that notifies one of Envoy's threads when work is due there.
pub struct Timer {
    /// The time that the timer is set for, or `NEVER`.
    due: AtomicU64,
    /// A deployment's state, if the timer is also to fire when that has a background call due.
    shared: Option<Arc<Lock<SharedState>>>,
    /// The scheduler to notify, with whether a notification has yet to be acknowledged. The flag
    /// keeps notifications from piling up on a busy thread.
    scheduler: Lock<Option<(Scheduler, bool)>>,
}

impl Timer {
    /// Makes a timer that is not set and has no scheduler, and adds it to those that the timer
    /// thread watches.
    pub fn new(shared: Option<Arc<Lock<SharedState>>>) -> Arc<Self> {
        let timer = Arc::new(Self { due: NEVER.into(), shared, scheduler: Lock::default() });
        TIMERS.lock().push(Arc::downgrade(&timer));
        timer
    }

    /// Sets the time when the timer is due, or clears it. The caller then has to call
    /// `wake_timer_thread`.
    pub fn set(&self, due: Option<Millis>) {
        if self.due.load(SeqCst) != due.unwrap_or(NEVER) {
            self.due.store(due.unwrap_or(NEVER), SeqCst);
        }
    }

    /// Replaces the scheduler that the timer notifies. Once this has returned, the previous
    /// scheduler is not in use on any thread.
    pub fn attach(&self, scheduler: Option<Scheduler>) {
        *self.scheduler.lock() = scheduler.map(|scheduler| (scheduler, false));
    }

    /// Notes that a notification has arrived, which allows the timer to send the next.
    pub fn acknowledge(&self) {
        self.scheduler.lock().iter_mut().for_each(|(_, is_notified)| *is_notified = false);
    }

    /// Sends a notification if work is due, and returns when the timer next has work.
    fn check(&self, now: Millis) -> Millis {
        let background_call =
            self.shared.as_ref().and_then(|shared| shared.lock().next_background_call());
        let due = self.due.load(SeqCst).min(background_call.unwrap_or(NEVER));
        if due <= now
            && let Some((scheduler, is_notified @ false)) = &mut *self.scheduler.lock()
        {
            *is_notified = true;
            scheduler.notify();
        }
        due
    }
}
