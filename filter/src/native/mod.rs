//! The filter as a dynamic module of Envoy's. Each of Envoy's threads has a `Station`, with a worker
//! of its own, for each `Plugin`. The main thread's makes the calls that outlive a request.

mod abi;
mod alarm;
mod host;
mod plugin;
mod station;
mod stream;
mod texts;
