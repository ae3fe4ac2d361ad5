//! Envoy gives a module no timer, so one thread of its own rings the others when their work is due.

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
    worker::{Lock, Shared},
};

const TICK: Duration = Duration::from_millis(10);
/// While no request is held and no errand is due. The first of either may wait this long.
const SLOW_TICK: Duration = Duration::from_millis(25);
const NEVER: Millis = Millis::MAX;

static ALARMS: Lock<Vec<Weak<Alarm>>> = Lock::new(Vec::new());
/// There may be new work since the thread last looked.
static IS_WANTED: AtomicBool = AtomicBool::new(false);
static THREAD: LazyLock<Thread> = LazyLock::new(|| {
    // Every held request depends on this thread, so it starts over after a panic.
    thread::spawn(|| while catch_unwind(keep_ringing).is_err() {}).thread().clone()
});

pub fn now() -> Millis {
    /// So that 0 is long ago, as it is on the system's clock.
    const START: Millis = 100_000_000;
    static LOADED: LazyLock<Instant> = LazyLock::new(Instant::now);
    START + LOADED.elapsed().as_millis() as Millis
}

/// Call it after anything that may have made work.
pub fn keep_watch() {
    if !IS_WANTED.load(SeqCst) {
        IS_WANTED.store(true, SeqCst);
        THREAD.unpark();
    }
}

fn keep_ringing() {
    let mut is_busy = true;
    loop {
        thread::sleep(if is_busy { TICK } else { SLOW_TICK });
        is_busy = false;
        let (mut has_work, now) = (IS_WANTED.swap(false, SeqCst), now());
        let mut served = Vec::new();
        // Errands go to the newest config alone, since the older ones may be on their way out.
        for alarm in live_alarms().iter().rev() {
            let shared = alarm.shared.as_ref().map(Arc::as_ptr);
            if shared.is_none_or(|shared| !served.contains(&shared)) {
                served.extend(shared);
                let due = alarm.check(now);
                has_work |= due != NEVER;
                is_busy |= due <= now || alarm.due.load(SeqCst) != NEVER;
            }
        }

        if !has_work {
            thread::park();
            is_busy = true;
        }
    }
}

/// Returns a copy of the list. A ring can destroy a config, which waits for the main thread, and
/// the main thread takes the list's lock to add an alarm.
fn live_alarms() -> Vec<Arc<Alarm>> {
    let mut all = ALARMS.lock();
    all.retain(|alarm| alarm.strong_count() > 0);
    all.iter().filter_map(Weak::upgrade).collect()
}

pub struct Alarm {
    due: AtomicU64,
    /// It then also rings when that has an errand.
    shared: Option<Arc<Lock<Shared>>>,
    /// With whether it has rung unheard, so that rings do not pile up on a busy thread.
    bell: Lock<Option<(Scheduler, bool)>>,
}

impl Alarm {
    pub fn new(shared: Option<Arc<Lock<Shared>>>) -> Arc<Self> {
        let alarm = Arc::new(Self { due: NEVER.into(), shared, bell: Lock::default() });
        ALARMS.lock().push(Arc::downgrade(&alarm));
        alarm
    }

    pub fn set(&self, due: Option<Millis>) {
        if self.due.load(SeqCst) != due.unwrap_or(NEVER) {
            self.due.store(due.unwrap_or(NEVER), SeqCst);
        }
    }

    /// Once it has returned, the one before is not in use on any thread.
    pub fn attach(&self, scheduler: Option<Scheduler>) {
        *self.bell.lock() = scheduler.map(|scheduler| (scheduler, false));
    }

    pub fn hear(&self) {
        self.bell.lock().iter_mut().for_each(|(_, has_rung)| *has_rung = false);
    }

    /// When it next has work.
    fn check(&self, now: Millis) -> Millis {
        let errand = self.shared.as_ref().and_then(|shared| shared.lock().next_errand());
        let due = self.due.load(SeqCst).min(errand.unwrap_or(NEVER));
        if due <= now
            && let Some((scheduler, has_rung @ false)) = &mut *self.bell.lock()
        {
            *has_rung = true;
            scheduler.ring();
        }
        due
    }
}
