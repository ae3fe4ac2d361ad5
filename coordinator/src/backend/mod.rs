//! The platforms that Rouse can wake actors on, one folder each.

pub(crate) mod command;
pub(crate) mod credentials;
pub(crate) mod docker;
pub(crate) mod http;
pub(crate) mod kubernetes;
mod scratch;
pub mod substrate;

/// A reply above this fails its actor instead of filling memory.
const LARGEST_REPLY: usize = 64 * 1024;
