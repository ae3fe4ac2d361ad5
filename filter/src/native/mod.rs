//! This module is the filter's build as a dynamic module, which Envoy loads as a shared library.
//!
//! A `Plugin` is one configuration. Each of Envoy's threads has a `WorkerThread` for each `Plugin`,
//! with a worker of its own. The main thread's worker makes the calls that outlive a request.
//! Envoy's hooks come in through `abi`, and the worker's calls go out through `host`.

mod abi;
mod host;
mod packed_pairs;
mod plugin;
mod stream;
mod timer;
mod worker_thread;
