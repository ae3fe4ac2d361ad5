//! The record that the store keeps of each awake actor: when it was last used, until when routes to
//! it may be in use, and whether it is being stopped.
//!
//! Requests write to the record through `fence` before they get a route, and `sleep` reads it to
//! decide when a suspend is safe. Both go through `client`, which keeps a `schedule` of when each
//! actor falls idle. `change` defines the record and its operations, `rules` applies them, and
//! `memory` is the store for a single replica.

mod change;
mod client;
mod fence;
mod memory;
mod rules;
mod schedule;

pub use self::{
    change::*,
    memory::MemoryRecords,
    rules::{StoreContext, apply, dismissal},
};
pub(crate) use self::{
    client::RecordClient,
    fence::{Fence, FenceAnswer},
    schedule::REVIEW,
};
