//! Passes Envoy's callbacks to the worker.

use std::{cell::RefCell, rc::Rc};

use proxy_wasm::{
    hostcalls,
    traits::{Context, HttpContext, RootContext},
    types::{Action, BufferType, ContextType, LogLevel},
};

use super::{abi, host::WasmHost};
use crate::{
    config::Config,
    host::StreamId,
    tables,
    worker::{DEPLOYMENTS, Flow, Shared, Worker},
};

proxy_wasm::main! {{
    proxy_wasm::set_log_level(LogLevel::Warn);
    tables::seed(abi::random_seed());
    proxy_wasm::set_root_context(|_| Box::new(Root(None)));
}}

#[derive(Clone)]
struct SharedWorker(Rc<RefCell<Worker<WasmHost>>>);

impl SharedWorker {
    /// Envoy puts off whatever a host call sets in motion, so the worker is never found busy.
    fn with<T>(&self, act: impl FnOnce(&mut Worker<WasmHost>) -> T) -> Option<T> {
        self.0.try_borrow_mut().ok().map(|mut worker| act(&mut worker))
    }

    fn on_answer(&self, call: u32, status: u32, size: usize) {
        let read = || hostcalls::get_buffer(BufferType::GrpcReceiveBuffer, 0, size).ok().flatten();
        let body = if status == 0 { read() } else { None };
        self.with(|worker| worker.on_answer(call, body.as_deref()));
    }
}

struct Root(Option<SharedWorker>);

impl RootContext for Root {
    fn on_configure(&mut self, size: usize) -> bool {
        let json = hostcalls::get_buffer(BufferType::PluginConfiguration, 0, size);
        let worker = Config::parse(&json.ok().flatten().unwrap_or_default()).and_then(|config| {
            let shared = Shared::find(&DEPLOYMENTS, &config);
            Ok(Worker::new(WasmHost::new(&config.coordinator)?, config, shared))
        });
        match worker {
            Ok(worker) => self.0 = Some(SharedWorker(Rc::new(RefCell::new(worker)))),
            Err(message) => {
                abi::log(LogLevel::Error, &format!("bad rouse filter configuration: {message}"));
                return false;
            }
        }
        true
    }

    fn on_tick(&mut self) {
        if let Some(worker) = &self.0 {
            worker.with(Worker::on_tick);
        }
    }

    fn create_http_context(&self, id: u32) -> Option<Box<dyn HttpContext>> {
        Some(Box::new(Stream { id, worker: self.0.clone()? }))
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }
}

impl Context for Root {
    // Calls made from the tick answer here, whichever request they were for.
    fn on_grpc_call_response(&mut self, call: u32, status: u32, size: usize) {
        if let Some(worker) = &self.0 {
            worker.on_answer(call, status, size);
        }
    }
}

struct Stream {
    id: StreamId,
    worker: SharedWorker,
}

impl HttpContext for Stream {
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

impl Context for Stream {
    fn on_grpc_call_response(&mut self, call: u32, status: u32, size: usize) {
        self.worker.on_answer(call, status, size);
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.worker.with(|worker| worker.on_stream_end(self.id));
    }
}
