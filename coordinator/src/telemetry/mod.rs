//! The coordinator's metrics, logs and traces. `rouse serve` starts [`logging`] with a
//! [`TraceExport`], and gives [`Metrics`] to the core. The gRPC handlers use [`trace`] to continue
//! a client's trace.

pub mod logging;
mod metrics;
mod otlp;
mod plain;
mod repeats;
pub mod trace;

pub use metrics::Metrics;
pub use otlp::TraceExport;
