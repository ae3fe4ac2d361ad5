//! This module is the entry point of the Wasm build. It implements the SDK's contexts, makes one
//! worker for each configuration, and passes Envoy's callbacks to that worker.

use std::{cell::RefCell, rc::Rc};

use proxy_wasm::{
    hostcalls,
    traits::{Context, HttpContext, RootContext},
    types::{Action, BufferType, ContextType, LogLevel, MapType},
};

use super::{abi, host::WasmHost};
use crate::{
    host::StreamId,
    tables,
    tunnels::Sender,
    wire,
    worker::{DEPLOYMENTS, Flow, SharedState, Worker},
};

proxy_wasm::main! {{
    proxy_wasm::set_log_level(LogLevel::Warn);
    tables::seed(abi::random_seed());
    proxy_wasm::set_root_context(|id| Box::new(Root { id, worker: None }));
}}

/// A configuration's worker, which its root context shares with the contexts of its requests.
#[derive(Clone)]
struct SharedWorker(Rc<RefCell<Worker<WasmHost>>>);

impl SharedWorker {
    /// Runs `act` on the worker. Returns `None` if the worker is busy, which does not happen,
    /// because Envoy defers whatever a host call sets in motion.
    fn with<T>(&self, act: impl FnOnce(&mut Worker<WasmHost>) -> T) -> Option<T> {
        self.0.try_borrow_mut().ok().map(|mut worker| act(&mut worker))
    }

    fn on_answer(&self, call: u32, status: u32, size: usize) {
        let read = || hostcalls::get_buffer(BufferType::GrpcReceiveBuffer, 0, size).ok().flatten();
        let body = if status == 0 { read() } else { None };
        self.with(|worker| worker.on_answer(call, body.as_deref()));
    }
}

/// The context of one configuration. It has a worker once Envoy has configured it.
struct Root {
    id: u32,
    worker: Option<SharedWorker>,
}

impl RootContext for Root {
    fn on_configure(&mut self, size: usize) -> bool {
        let json = hostcalls::get_buffer(BufferType::PluginConfiguration, 0, size);
        let worker =
            wire::parse_config(&json.ok().flatten().unwrap_or_default()).and_then(|config| {
                let shared = SharedState::find(&DEPLOYMENTS, &config);
                Ok(Worker::new(WasmHost::new(&config.coordinator)?, config, shared))
            });
        match worker {
            Ok(worker) => self.worker = Some(SharedWorker(Rc::new(RefCell::new(worker)))),
            Err(message) => {
                abi::log(LogLevel::Error, &format!("bad rouse filter configuration: {message}"));
                return false;
            }
        }
        true
    }

    fn on_tick(&mut self) {
        if let Some(worker) = &self.worker {
            worker.with(Worker::on_tick);
        }
    }

    fn create_http_context(&self, id: u32) -> Option<Box<dyn HttpContext>> {
        Some(Box::new(WasmStream { id, root: self.id, worker: self.worker.clone()? }))
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }
}

impl Context for Root {
    // The answers to calls that were made from the tick or after an answer come here, whichever
    // request they were for.
    fn on_grpc_call_response(&mut self, call: u32, status: u32, size: usize) {
        if let Some(worker) = &self.worker {
            worker.on_answer(call, status, size);
        }
    }

    // Probes are sent only from the tick and from here. One that has failed has no headers.
    fn on_http_call_response(&mut self, call: u32, header_count: usize, _: usize, _: usize) {
        let read = || abi::header_map(MapType::HttpCallResponseHeaders);
        let response = wire::Serialized(if header_count > 0 { read() } else { Vec::new() });
        if let Some(worker) = &self.worker {
            worker.with(|worker| worker.on_probe_answer(call, &response));
        }
    }
}

/// The context of one request. The SDK drops it when the request has ended.
struct WasmStream {
    id: StreamId,
    /// The id of the root context that made this one.
    root: u32,
    worker: SharedWorker,
}

impl WasmStream {
    fn on_body(&self, sender: Sender, size: usize, is_last: bool) -> Action {
        self.worker.with(|worker| {
            if worker.watches_body(self.id) {
                worker.on_tunnel_bytes(self.id, sender, size, is_last);
            }
        });
        Action::Continue
    }
}

// Only the module that watches tunnels exports the two callbacks for bodies.
impl HttpContext for WasmStream {
    fn on_http_request_body(&mut self, size: usize, is_last: bool) -> Action {
        self.on_body(Sender::Client, size, is_last)
    }

    fn on_http_response_body(&mut self, size: usize, is_last: bool) -> Action {
        self.on_body(Sender::Actor, size, is_last)
    }

    fn on_http_request_headers(&mut self, _: usize, is_whole: bool) -> Action {
        match self.worker.with(|worker| worker.on_request_headers(self.id, is_whole)) {
            Some(Flow::Continue) => Action::Continue,
            Some(Flow::Pause | Flow::Linger) | None => Action::Pause,
        }
    }

    fn on_http_response_headers(&mut self, _: usize, _: bool) -> Action {
        match self.worker.with(|worker| worker.on_response_headers(self.id)) {
            Some(Flow::Pause | Flow::Linger) => Action::Pause,
            Some(Flow::Continue) | None => Action::Continue,
        }
    }
}

impl Context for WasmStream {
    fn on_grpc_call_response(&mut self, call: u32, status: u32, size: usize) {
        // An answer can lead to a call for other requests, which has to outlast this one.
        abi::answer_later_calls_to(self.root);
        self.worker.on_answer(call, status, size);
    }
}

impl Drop for WasmStream {
    fn drop(&mut self) {
        self.worker.with(|worker| worker.on_stream_end(self.id));
    }
}
