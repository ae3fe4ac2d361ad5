//! The `rouse` binary. `wake` is the core: it sees the world only through the traits in
//! `backend`, `lease` and `ready`, so it also runs in the simulation.

pub mod backend;
pub mod cli;
pub mod lease;
pub mod ready;
pub mod telemetry;
pub mod wake;

mod backoff;
mod doctor;
mod envoy;
mod net;
mod server;
