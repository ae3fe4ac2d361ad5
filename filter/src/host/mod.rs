//! The proxy-wasm layer: it carries out the other modules' decisions in Envoy.

mod abi;
mod counters;
mod held;
mod plugin;
mod stream;

use std::rc::Rc;

use proxy_wasm::{
    hostcalls,
    traits::{Context, HttpContext, RootContext},
    types::{BufferType, ContextType, LogLevel},
};

use self::{plugin::Plugin, stream::Stream};
use crate::config::Config;

proxy_wasm::main! {{
    proxy_wasm::set_log_level(LogLevel::Warn);
    proxy_wasm::set_root_context(|_| Box::new(Root(None)));
}}

struct Root(Option<Rc<Plugin>>);

impl RootContext for Root {
    fn on_configure(&mut self, size: usize) -> bool {
        let json = hostcalls::get_buffer(BufferType::PluginConfiguration, 0, size);
        match Config::parse(&json.ok().flatten().unwrap_or_default()).and_then(Plugin::new) {
            Ok(plugin) => self.0 = Some(Rc::new(plugin)),
            Err(message) => {
                abi::log(LogLevel::Error, &format!("bad rouse filter configuration: {message}"));
                return false;
            }
        }
        true
    }

    fn on_tick(&mut self) {
        if let Some(plugin) = &self.0 {
            plugin.on_tick();
        }
    }

    fn create_http_context(&self, id: u32) -> Option<Box<dyn HttpContext>> {
        Some(Box::new(Stream::new(id, self.0.clone()?)))
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }
}

impl Context for Root {
    // Calls made from the tick answer here, whichever request they were for.
    fn on_grpc_call_response(&mut self, token: u32, status: u32, size: usize) {
        if let Some(plugin) = &self.0 {
            plugin.on_answer(token, status, size);
        }
    }
}
