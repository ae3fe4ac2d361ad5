//! This module provides connections to the backend, Valkey and coordinators, and the credentials
//! that they use. [`Dialer`] opens connections, [`tls`] builds client and server configs, and
//! [`Rotating`] keeps certificates and tokens up to date with their files.

mod any_name;
mod dial;
mod families;
mod rotating;
pub mod tls;
mod token;

pub use dial::{Connector, Dialer, HostPort, Stream, send_once, send_once_in_http2};
pub use families::in_both_families;
pub use rotating::{FlagFile, Rotating};
pub use token::BearerToken;

/// Returns an error and all its causes on one line. The causes are where hyper and rustls say what
/// happened.
pub fn describe(error: impl Into<anyhow::Error>) -> String {
    format!("{:#}", error.into())
}
