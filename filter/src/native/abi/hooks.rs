//! This module exports the hooks that Envoy calls, each of which passes its event to a `Plugin` or
//! a `NativeStream`.
//!
//! Envoy hands each pointer that a `new` hook returned back to the other hooks, until the matching
//! `destroy`. It calls a request's hooks only on that request's thread.

use std::{
    ffi::{c_char, c_void},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    rc::Rc,
    sync::Arc,
};

use super::{
    Buffer,
    callbacks::{EnvoyConfigHandle, EnvoyFilterHandle, Level, LiveHandle, log},
    items,
};
use crate::{
    native::{
        packed_pairs::PackedPairs, plugin::Plugin, stream::NativeStream,
        worker_thread::WorkerThread,
    },
    tunnels::Sender,
    worker::Flow,
};

const CONTINUE: u32 = 0;
const STOP: u32 = 1;
/// With this status, Envoy buffers the body up to its limit, and then stops reading.
const STOP_AND_WATERMARK: u32 = 2;
/// With this status, Envoy drops the current part of the body, and goes on reading.
const STOP_AND_DISCARD: u32 = 3;

/// Exports each function under Envoy's name for the hook. No panic gets past a hook, which returns
/// the default of its result type instead.
macro_rules! hooks {
    ($(fn $name:ident($($arguments:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[unsafe(export_name = concat!("envoy_dynamic_module_on_", stringify!($name)))]
        extern "C" fn $name($($arguments)*) $(-> $result)? {
            catch_unwind(AssertUnwindSafe(|| $body)).unwrap_or_default()
        }
    )*};
}

type Unused = *const c_void;

/// What Envoy keeps a pointer to for each config.
struct LoadedPlugin(Arc<Plugin>);

hooks! {
    // This hook returns the version of the ABI. Envoy only warns if its own version differs.
    fn program_init() -> *const c_char { c"v0.2.0".as_ptr() }

    fn http_filter_config_new(envoy: LiveHandle, _: Buffer, json: Buffer) -> Option<Box<LoadedPlugin>> {
        let explain = |fix: &String| log(Level::Error, &format!("bad rouse filter configuration: {fix}"));
        Plugin::new(EnvoyConfigHandle::new(envoy), json.as_ref()).inspect_err(explain).ok().map(LoadedPlugin).map(Box::new)
    }
    fn http_filter_config_destroy(loaded: *mut LoadedPlugin) {
        // SAFETY: the pointer came from `http_filter_config_new`. Until `end` returns, the main
        // thread may still be reading through it, so the box is not taken back before then.
        if let Some(LoadedPlugin(plugin)) = unsafe { loaded.as_ref() } {
            // Envoy may call this hook on any thread, even the timer thread, so it takes no lock.
            plugin.envoy.end();
            // SAFETY: `end` has returned, so nothing else uses the box.
            drop(unsafe { Box::from_raw(loaded) });
        }
    }

    fn http_filter_config_scheduled(_: Unused, LoadedPlugin(plugin): &LoadedPlugin, _: u64) {
        plugin.background_timer.acknowledge();
        plugin.worker_thread().inspect(|worker_thread| worker_thread.on_background_calls_due());
    }
    fn http_filter_config_http_callout_done(
        _: Unused, LoadedPlugin(plugin): &LoadedPlugin, callout: u64, _: u32, _: Unused, _: usize, body: *const Buffer, chunks: usize
    ) {
        let plugin = plugin.clone();
        let answer = |worker_thread: Rc<WorkerThread>| worker_thread.on_answer(None, callout, &PackedPairs::default(), &joined(body, chunks));
        let _ = catch_unwind(AssertUnwindSafe(|| plugin.worker_thread().map(answer)));
        plugin.envoy.note_answer();
    }

    fn http_filter_new(LoadedPlugin(plugin): &LoadedPlugin, envoy: LiveHandle) -> *const NativeStream {
        let stream = plugin.worker_thread().map(|worker_thread| worker_thread.open(EnvoyFilterHandle(Some(envoy).into())));
        stream.map_or(ptr::null(), Rc::into_raw)
    }
    fn http_filter_request_headers(envoy: LiveHandle, stream: *const NativeStream, is_whole: bool) -> u32 {
        if stream.is_null() {
            EnvoyFilterHandle(Some(envoy).into()).refuse_after_panic();
        }
        status(on(stream, |stream| stream.on_request_headers(is_whole)), STOP)
    }
    fn http_filter_request_body(_: Unused, stream: *const NativeStream, is_last: bool) -> u32 {
        let hook = |stream: &Rc<NativeStream>| {
            stream.watch(Sender::Client, is_last);
            stream.on_request_body(is_last)
        };
        match on(stream, hook) {
            Some(Flow::Linger) => STOP_AND_DISCARD,
            flow => status(flow, STOP_AND_WATERMARK),
        }
    }
    fn http_filter_request_trailers(_: Unused, stream: *const NativeStream) -> u32 {
        status(on(stream, |stream| stream.on_request_body(true)), STOP)
    }
    fn http_filter_response_headers(_: Unused, stream: *const NativeStream, is_last: bool) -> u32 {
        status(on(stream, |stream| stream.on_response_headers(is_last)), STOP)
    }

    fn http_filter_response_body(_: Unused, stream: *const NativeStream, is_last: bool) -> u32 {
        let hook = |stream: &Rc<NativeStream>| {
            stream.watch(Sender::Actor, is_last);
            stream.on_response_body(is_last)
        };
        status(on(stream, hook).or(Some(Flow::Continue)), STOP)
    }
    fn http_filter_http_callout_done(
        _: Unused, stream: *const NativeStream, callout: u64, _: u32, headers: *const [Buffer; 2], count: usize, body: *const Buffer, chunks: usize
    ) {
        on(stream, |stream| stream.on_answer(callout, &copied(headers, count), &joined(body, chunks)));
    }
    fn http_filter_scheduled(_: Unused, stream: *const NativeStream, _: u64) {
        on(stream, NativeStream::on_timers_due);
    }
    fn http_filter_destroy(stream: *const NativeStream) {
        if !stream.is_null() {
            // SAFETY: this takes back the count that `http_filter_new` gave Envoy.
            let stream = unsafe { Rc::from_raw(stream) };
            let _ = catch_unwind(AssertUnwindSafe(|| stream.on_end()));
            stream.envoy.0.set(None);
        }
    }

    // Envoy demands these hooks too, though the filter has no use for them. A C function may ignore
    // its arguments.

    fn http_filter_response_trailers() -> u32 { CONTINUE }
    fn http_filter_stream_complete() {}
    fn http_filter_http_stream_headers() {}
    fn http_filter_http_stream_data() {}
    fn http_filter_http_stream_trailers() {}
    fn http_filter_http_stream_complete() {}
    fn http_filter_http_stream_reset() {}
    fn http_filter_downstream_above_write_buffer_high_watermark() {}
    fn http_filter_downstream_below_write_buffer_low_watermark() {}
}

/// Runs a hook on the request that Envoy's pointer stands for. Returns `None` if the pointer is
/// null, or after a panic.
fn on<T>(stream: *const NativeStream, hook: impl FnOnce(&Rc<NativeStream>) -> T) -> Option<T> {
    // SAFETY: Envoy holds a count of the `Rc`, so the request is alive. The extra count keeps it
    // alive if Envoy destroys the request inside the hook.
    let stream = (!stream.is_null()).then(|| unsafe {
        Rc::increment_strong_count(stream);
        Rc::from_raw(stream)
    })?;
    catch_unwind(AssertUnwindSafe(|| hook(&stream))).inspect_err(|_| stream.on_panic()).ok()
}

fn status(flow: Option<Flow>, stop: u32) -> u32 {
    if flow == Some(Flow::Continue) { CONTINUE } else { stop }
}

/// Copies the chunks of a response's body into one buffer.
fn joined(first: *const Buffer, count: usize) -> Vec<u8> {
    // SAFETY: Envoy lends the hook `count` buffers at `first`.
    unsafe { items(first, count) }.iter().map(AsRef::as_ref).collect::<Vec<_>>().concat()
}

/// Copies a response's headers.
fn copied(first: *const [Buffer; 2], count: usize) -> PackedPairs {
    let mut copy = PackedPairs::default();
    // SAFETY: Envoy lends the hook `count` names and values at `first`.
    unsafe { items(first, count) }.as_flattened().iter().for_each(|text| copy.push(text.as_ref()));
    copy
}
