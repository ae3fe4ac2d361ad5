//! Connections to the backend, Valkey and other replicas.

mod dial;
mod rotating;
pub mod tls;
mod token;

pub use dial::{Connector, Dialer, HostPort, Stream};
pub use rotating::{FlagFile, Rotating};
pub use token::BearerToken;

/// An error with its causes, which is where hyper and rustls say what happened.
pub fn describe(error: impl Into<anyhow::Error>) -> String {
    format!("{:#}", error.into())
}
