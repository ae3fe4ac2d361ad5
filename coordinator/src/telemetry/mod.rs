//! Metrics, logs and traces.

pub mod logging;
mod metrics;
mod repeats;
mod trace;

pub use metrics::{Metrics, Takeover};
pub use trace::Trace;
