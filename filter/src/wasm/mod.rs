//! The filter in Envoy's proxy-wasm runtime.

mod abi;
mod callbacks;
mod host;
