//! This crate provides what the coordinator needs from this machine: connections, processes, files
//! and the terminal. Nothing here knows about actors, and every other crate of the coordinator but
//! the core uses it.

#![warn(missing_docs)]

mod descriptors;
mod digest;
mod net;
mod output;
mod process;
pub mod state;
mod watch;

pub use self::{
    descriptors::Descriptors, digest::Digest, net::*, output::*, process::*, watch::Watcher,
};
