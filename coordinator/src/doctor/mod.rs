//! The checks of a deployment that `rouse doctor` runs. They use the same code as `rouse serve`, so
//! they fail where it would. `cli::doctor` calls [`valkey`] and then [`backend`], and both write
//! their results to a [`DoctorReport`].

pub mod backend;
mod lease;
mod report;
mod sleep;
pub mod valkey;

pub use report::DoctorReport;
