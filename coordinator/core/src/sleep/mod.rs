//! Putting idle actors to sleep. A route is a read lease on an actor, a suspend is the write lock,
//! and time does the fencing. docs/architecture.md describes the protocol.

mod drain;
mod fence;
mod memory;
mod record;
mod records;
mod rules;
mod schedule;
mod suspender;
mod sweep;

pub(crate) use self::{
    drain::{CALL_PATIENCE, suspend_call},
    fence::{Admission, Fence},
    records::Records,
    suspender::{Turns, put_to_sleep, review},
    sweep::start_sweeping,
};
pub use self::{
    fence::Pass,
    memory::MemoryRecords,
    record::*,
    rules::{Circumstances, apply},
    suspender::{Kept, Slept, SuspendOutcome},
};
