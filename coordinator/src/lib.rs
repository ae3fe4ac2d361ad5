//! The `rouse` binary: the command line, the servers, and what connects `rouse-core` to backends
//! and stores. Its Rust items are internal, and public only for the tests.

pub mod backend;
pub mod cli;
pub mod valkey;

mod descriptors;
mod doctor;
mod envoy;
mod net;
mod output;
mod probe;
mod server;
mod stores;
mod telemetry;
