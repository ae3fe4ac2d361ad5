//! Rouse as its users run it: the built binary and module, real Envoy and real Valkey.

mod backend_faults;
mod cli;
mod coordinator_faults;
mod holding;
mod limits;
mod own_envoy;
mod protocols;
mod refusals;
mod requests;
mod stale_routes;
mod store_faults;
mod warm_routes;

const A: &str = "demo/a";
const B: &str = "demo/b";
const C: &str = "demo/c";
