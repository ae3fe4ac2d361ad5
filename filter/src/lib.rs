//! The Envoy filter. `worker` does everything through the `Host` trait, `wasm` and `native` are that
//! trait in Envoy, and every other module is a decision made from plain data.
//!
//! A cached request's cost follows the amount of code that it touches, since Envoy alone fills the
//! processor's caches. `#[cold]` and `#[inline(never)]` keep that path short and in one piece.

// A panic strands every request that is paused on its worker.
#![cfg_attr(
    not(test),
    deny(clippy::panic, clippy::unwrap_used, clippy::expect_used, clippy::indexing_slicing)
)]

pub mod activity;
pub mod admit;
pub mod budget;
pub mod cache;
pub mod config;
pub mod cors;
pub mod directory;
pub mod headers;
pub mod hold;
pub mod host;
pub mod lookalikes;
pub mod naming;
pub mod obstacles;
pub mod page;
pub mod passive;
pub mod path;
pub mod precedent;
pub mod refusal;
pub mod request;
pub mod route_metadata;
pub mod tables;
pub mod ticket;
pub mod wait;
pub mod wire;
pub mod worker;

#[cfg(all(feature = "native", not(test)))]
mod native;
#[cfg(test)]
mod tests;
#[cfg(all(target_arch = "wasm32", not(test)))]
mod wasm;

/// A time on the monotonic clock, or a span of it.
pub type Millis = u64;
