//! This module counts the requests that one worker sends on one cached route, with no lock.
//!
//! The worker changes a [`UseCounter`] for each request, and [`crate::activity`] reads it for each
//! report. In the native module those run on different threads. The count and the flags are
//! therefore one atomic word, which is read and closed in one step. A request is then either in the
//! count that was read, or finds the counter closed.

use std::sync::atomic::{
    AtomicU32,
    Ordering::{AcqRel, Acquire},
};

/// No further request may begin.
const CLOSED: u32 = 1;
/// A coordinator is waiting to hear that the last open request has ended.
const AWAITED: u32 = 2;
/// A request has begun or ended since the last reading.
const USED: u32 = 4;
/// A request has begun since the last reading, at a time when none was open.
const RESTARTED: u32 = 8;
/// The bits above the flags count the open requests.
const ONE_REQUEST: u32 = 16;

/// The open requests of one worker on one route.
#[derive(Debug)]
pub struct UseCounter {
    word: AtomicU32,
    /// Whether Rouse manages the actor's sleep, as the route said.
    pub is_managed: bool,
}

/// What a reading does to the counter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AfterReading {
    /// Requests may go on using the counter.
    StayOpen,
    /// No further request may use the counter.
    Close,
    /// The counter is closed, and the end of its last open request has to be reported at once.
    CloseAndAwait,
}

/// The state of a counter at one instant.
pub struct CounterReading {
    /// The number of requests that are open.
    pub open: u32,
    /// Whether a request has begun or ended since the reading before.
    pub was_used: bool,
    /// Whether requests have been open without a break since the reading before.
    pub has_stayed_in_use: bool,
    /// Whether no further request can begin.
    pub is_closed: bool,
}

impl UseCounter {
    /// Makes an open counter with no requests.
    pub fn new(is_managed: bool) -> Self {
        Self { word: AtomicU32::new(0), is_managed }
    }

    /// Returns whether no further request can begin.
    pub fn is_closed(&self) -> bool {
        self.word.load(Acquire) & CLOSED != 0
    }

    /// Counts a request as open. Returns `false`, and counts nothing, if the counter is closed.
    pub fn begin(&self) -> bool {
        let begin = |word: u32| {
            let restarted = if word < ONE_REQUEST { RESTARTED } else { 0 };
            (word & CLOSED == 0).then_some((word + ONE_REQUEST) | USED | restarted)
        };
        self.word.fetch_update(AcqRel, Acquire, begin).is_ok()
    }

    /// Counts an open request as ended. Returns whether a coordinator has been waiting for that.
    pub fn end(&self) -> bool {
        let end = |word: u32| Some(word.checked_sub(ONE_REQUEST)? | USED);
        let before = self.word.fetch_update(AcqRel, Acquire, end).unwrap_or(0);
        before & AWAITED != 0 && before / ONE_REQUEST == 1
    }

    /// Reads the counter, and clears what it has noted since the last reading.
    pub fn read(&self, after: AfterReading) -> CounterReading {
        let flags = match after {
            AfterReading::StayOpen => 0,
            AfterReading::Close => CLOSED,
            AfterReading::CloseAndAwait => CLOSED | AWAITED,
        };
        let (Ok(word) | Err(word)) = self
            .word
            .fetch_update(AcqRel, Acquire, |word| Some((word & !(USED | RESTARTED)) | flags));
        CounterReading {
            open: word / ONE_REQUEST,
            was_used: word & USED != 0,
            has_stayed_in_use: word >= ONE_REQUEST && word & RESTARTED == 0,
            is_closed: (word | flags) & CLOSED != 0,
        }
    }
}
