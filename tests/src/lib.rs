//! What the end-to-end tests, the chaos run and the benchmark share: real processes on loopback,
//! and scripted stand-ins for everything that is not Rouse's. A step that fails panics.

pub mod ateapi;
pub mod browser;
pub mod capacity;
pub mod certs;
pub mod client;
pub mod docker;
pub mod envoy;
pub mod grpc;
pub mod guide;
pub mod host;
pub mod kubernetes;
pub mod mesh;
pub mod platform;
pub mod ports;
pub mod process;
pub mod relay;
pub mod replica;
pub mod run;
pub mod samples;
pub mod server;
pub mod stack;
pub mod valkey;
pub mod wait;
