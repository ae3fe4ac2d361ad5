//! Leases, which decide which replica resumes or suspends an actor, and tell the others the
//! outcome.
//!
//! Flights and drains hold a lease through a [`LeaseGuard`], and followers read the [`LeaseStore`]
//! directly. [`memory`] has the store for a single replica, and the `rouse-valkey` crate has the
//! one that replicas share.

mod guard;
pub mod memory;
pub mod reclaim;
mod store;

pub use self::{guard::LeaseGuard, store::*};
