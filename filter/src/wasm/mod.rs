//! This module is the filter's build for Envoy's proxy-wasm runtime, in which each of Envoy's
//! threads has a VM of its own. `callbacks` passes Envoy's callbacks to the worker, `host` carries
//! out the worker's calls to Envoy, and `abi` has all the `unsafe`.

mod abi;
mod callbacks;
mod host;
