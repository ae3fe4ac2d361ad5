//! Puts actors to sleep, when they are idle or when asked to.
//!
//! `sweep` notices which actors are due, `suspender` decides whether one is to sleep, and `drain`
//! carries that out under the actor's lease. A route acts as a read lease on an actor and a suspend
//! as the write lock, so a suspend waits until the actor's record shows that every route has run
//! out. docs/architecture.md describes the protocol.

mod drain;
mod suspender;
mod sweep;

pub use self::suspender::{SleepFailure, Slept};
pub(crate) use self::{
    drain::{SUSPEND_CUTOFF, needed_by, suspend_call},
    suspender::{SleepOrder, put_to_sleep, review},
    sweep::start_sweeping,
};
