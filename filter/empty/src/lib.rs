//! This Wasm filter does nothing. The benchmark runs it to measure what any filter built on the
//! proxy-wasm SDK costs before it does any work.
#![cfg(target_arch = "wasm32")]

use proxy_wasm::traits::{Context, HttpContext};

struct Empty;

impl Context for Empty {}

impl HttpContext for Empty {}

proxy_wasm::main! {{
    proxy_wasm::set_http_context(|_, _| Box::new(Empty));
}}
