//! The `rouse` binary: the command line, the servers, and what connects `rouse-core` to backends
//! and stores. Its Rust items are internal, and public only for the tests.

pub mod backend;
pub mod cli;
pub mod valkey;

mod descriptors;
mod doctor;
mod envoy;
mod fleet;
mod net;
mod output;
mod probe;
mod process;
mod run;
mod server;
mod settings;
mod state;
mod stores;
mod telemetry;
mod values;
