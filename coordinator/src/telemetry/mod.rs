//! Metrics, logs and traces.

pub mod logging;
mod metrics;
mod otlp;
mod plain;
mod repeats;
pub mod trace;

pub use metrics::Metrics;
pub use otlp::Export;
