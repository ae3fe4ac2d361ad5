//! This crate connects Rouse to the platforms that run actors. Each platform has one folder, which
//! implements the core's `Backend`.
//!
//! The core calls one backend. Where actors have settings of their own, that is the [`Registry`],
//! which passes each call to the one that runs the actor. `--backend` chooses among the kinds in
//! [`KINDS`]. To add a platform, implement `Backend` and [`BackendKind`] in a new folder, and list
//! the kind there.

#![warn(missing_docs)]

mod busy;
mod checks;
mod command;
mod config;
mod credentials;
mod docker;
mod events;
mod http;
mod invocation;
mod kind;
mod kubernetes;
mod probe;
mod registry;
mod scratch;
mod substrate;

pub use self::{
    checks::ActorProber,
    command::{AtExit, Programs},
    config::BackendConfig,
    invocation::{missing_executable, missing_program, unset_macro},
    kind::{BackendContext, BackendKind, BackendTraits, DoctorFinding, OpenedBackend},
    registry::Registry,
};

/// Every kind of backend that `--backend` can name.
pub const KINDS: &[&dyn BackendKind] =
    &[&http::HttpKind, &docker::DockerKind, &kubernetes::KubernetesKind, &substrate::SubstrateKind];

/// The largest reply about one actor, in bytes. A larger reply fails its actor, and so cannot fill
/// memory.
const LARGEST_REPLY: usize = 64 * 1024;
