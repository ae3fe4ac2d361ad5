//! This crate writes the Envoy config that runs the filter, which `rouse envoy-config` prints and
//! `rouse run` starts Envoy with.
//!
//! [`GatewayConfig`] holds the settings, and [`GatewayConfig::render`] fills in the template
//! `envoy/bootstrap.yaml.j2` with them. Nothing here talks to a running Envoy.

#![warn(missing_docs)]

mod bootstrap;
mod config;
pub mod module;
pub mod secrets;
mod tls;
pub mod version;

pub use self::{
    config::{AdminAddress, GatewayConfig, TcpListenerConfig},
    tls::{CoordinatorTls, GatewayTls},
};
