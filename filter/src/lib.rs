//! The Envoy filter, which names each request's actor, holds the request while a coordinator wakes
//! that actor, and then sends it to the actor's address.
//!
//! Start reading at [`worker`], which handles Envoy's callbacks and reaches Envoy only through the
//! [`host::Host`] trait. The `wasm` and `native` modules implement that trait for Envoy's two ways
//! of loading a filter. Every other module makes its decisions from plain data.
//!
//! The cost of a request with a cached route follows the amount of code that it touches, since
//! Envoy alone fills the processor's caches. `#[cold]` and `#[inline(never)]` keep that path short
//! and in one piece.

#![warn(missing_docs)]
// A panic strands every request that is paused on its worker.
#![cfg_attr(
    not(test),
    deny(clippy::panic, clippy::unwrap_used, clippy::expect_used, clippy::indexing_slicing)
)]

pub mod activity;
pub mod addresses;
pub mod admission_cache;
pub mod admit;
pub mod budget;
pub mod cache;
pub mod cors;
pub mod destination;
pub mod directory;
pub mod doubted;
pub mod frames;
pub mod headers;
pub mod hold;
pub mod host;
pub mod local_reply;
pub mod lookalikes;
pub mod naming;
pub mod obstacles;
pub mod page;
pub mod passive;
pub mod path;
pub mod probe_series;
pub mod replay_header;
pub mod request;
pub mod route_metadata;
pub mod sample;
pub mod shortcuts;
pub mod spread;
pub mod tables;
pub mod tunnels;
pub mod use_counter;
pub mod wait;
pub mod wire;
pub mod worker;

#[cfg(all(feature = "native", not(test)))]
mod native;
#[cfg(test)]
mod tests;
#[cfg(all(target_arch = "wasm32", not(test)))]
mod wasm;

pub use rouse_proto::timing::Millis;
