//! Rouse as its users run it: the built binary and module, real Envoy and real Valkey.

mod addresses;
mod backend_faults;
mod cli;
mod coordinator_faults;
mod doctor;
mod envoy_versions;
mod holding;
mod late_replies;
mod limits;
mod monitoring;
mod ordinary;
mod overload;
mod own_envoy;
mod pasted_settings;
mod protocols;
mod refusals;
mod requests;
mod shapes;
mod silent_connections;
mod sleep;
mod sleep_commands;
mod sleep_faults;
mod stale_routes;
mod status;
mod store_faults;
mod substrate;
mod substrate_wire;
mod tls;
mod tracing;
mod unfit_stores;
mod warm_routes;

const A: &str = "demo/a";
const B: &str = "demo/b";
const C: &str = "demo/c";
