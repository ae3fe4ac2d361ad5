//! Checks of a deployment. They use the code that `rouse serve` does, so they fail where it would.

pub mod backend;
mod lease;
mod report;
mod sleep;
pub mod valkey;

pub use report::Report;
