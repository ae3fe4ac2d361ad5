//! Which replica resumes or suspends an actor, and how the others hear of the outcome.

mod guard;
pub mod memory;
pub mod reclaim;
mod store;

pub use self::{guard::LeaseGuard, store::*};
