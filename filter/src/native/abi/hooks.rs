//! What Envoy calls. It hands each pointer that a `new` hook returned back to the other hooks, until
//! the matching `destroy`, and a request's only on that request's thread.

use std::{
    ffi::{c_char, c_void},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    rc::Rc,
    sync::Arc,
};

use super::{
    Buffer,
    callbacks::{Filter, FilterConfig, Level, Live, log},
    items,
};
use crate::{
    native::{plugin::Plugin, station::Station, stream::Stream},
    worker::Flow,
};

const CONTINUE: u32 = 0;
const STOP: u32 = 1;
/// Envoy buffers the body up to its limit, and then stops reading.
const STOP_AND_WATERMARK: u32 = 2;
/// Envoy drops this part of the body, and goes on reading.
const STOP_AND_DISCARD: u32 = 3;

/// No panic gets past one: it returns its type's default instead.
macro_rules! hooks {
    ($(fn $name:ident($($arguments:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[unsafe(export_name = concat!("envoy_dynamic_module_on_", stringify!($name)))]
        extern "C" fn $name($($arguments)*) $(-> $result)? {
            catch_unwind(AssertUnwindSafe(|| $body)).unwrap_or_default()
        }
    )*};
}

type Unused = *const c_void;

struct Loaded(Arc<Plugin>);

hooks! {
    // Envoy only warns if its own differs.
    fn program_init() -> *const c_char { c"v0.2.0".as_ptr() }

    fn http_filter_config_new(envoy: Live, _: Buffer, json: Buffer) -> Option<Box<Loaded>> {
        let explain = |fix: &String| log(Level::Error, &format!("bad rouse filter configuration: {fix}"));
        Plugin::new(FilterConfig::new(envoy), json.as_ref()).inspect_err(explain).ok().map(Loaded).map(Box::new)
    }
    fn http_filter_config_destroy(loaded: *mut Loaded) {
        // SAFETY: it came from `http_filter_config_new`. Until `end` returns, the main thread may
        // still be reading it, so it is not taken back before then.
        if let Some(Loaded(plugin)) = unsafe { loaded.as_ref() } {
            // Envoy may call this on any thread, even the alarms' own, so it takes no lock.
            plugin.envoy.end();
            // SAFETY: nothing else uses it any more.
            drop(unsafe { Box::from_raw(loaded) });
        }
    }

    fn http_filter_config_scheduled(_: Unused, Loaded(plugin): &Loaded, _: u64) {
        plugin.errands.hear();
        plugin.station().inspect(|station| station.on_errands_due());
    }
    fn http_filter_config_http_callout_done(
        _: Unused, Loaded(plugin): &Loaded, callout: u64, _: u32, _: Unused, _: usize, body: *const Buffer, chunks: usize
    ) {
        let plugin = plugin.clone();
        let answer = |station: Rc<Station>| station.on_answer(None, callout, &joined(body, chunks));
        let _ = catch_unwind(AssertUnwindSafe(|| plugin.station().map(answer)));
        plugin.envoy.note_answer();
    }

    fn http_filter_new(Loaded(plugin): &Loaded, envoy: Live) -> *const Stream {
        let stream = plugin.station().map(|station| station.open(Filter(Some(envoy).into())));
        stream.map_or(ptr::null(), Rc::into_raw)
    }
    fn http_filter_request_headers(envoy: Live, stream: *const Stream, is_whole: bool) -> u32 {
        if stream.is_null() {
            Filter(Some(envoy).into()).refuse_after_panic();
        }
        status(on(stream, |stream| stream.on_request_headers(is_whole)), STOP)
    }
    fn http_filter_request_body(_: Unused, stream: *const Stream, is_last: bool) -> u32 {
        match on(stream, |stream| stream.on_request_body(is_last)) {
            Some(Flow::Linger) => STOP_AND_DISCARD,
            flow => status(flow, STOP_AND_WATERMARK),
        }
    }
    fn http_filter_request_trailers(_: Unused, stream: *const Stream) -> u32 {
        status(on(stream, |stream| stream.on_request_body(true)), STOP)
    }
    fn http_filter_response_headers(_: Unused, stream: *const Stream, is_last: bool) -> u32 {
        status(on(stream, |stream| stream.on_response_headers(is_last)), STOP)
    }

    fn http_filter_response_body(_: Unused, stream: *const Stream, is_last: bool) -> u32 {
        status(on(stream, |stream| stream.on_response_body(is_last)).or(Some(Flow::Continue)), STOP)
    }
    fn http_filter_http_callout_done(
        _: Unused, stream: *const Stream, callout: u64, _: u32, _: Unused, _: usize, body: *const Buffer, chunks: usize
    ) {
        on(stream, |stream| stream.on_answer(callout, &joined(body, chunks)));
    }
    fn http_filter_scheduled(_: Unused, stream: *const Stream, _: u64) {
        on(stream, Stream::on_timers_due);
    }
    fn http_filter_destroy(stream: *const Stream) {
        if !stream.is_null() {
            // SAFETY: this takes back the count that `http_filter_new` gave Envoy.
            let stream = unsafe { Rc::from_raw(stream) };
            let _ = catch_unwind(AssertUnwindSafe(|| stream.on_end()));
            stream.envoy.0.set(None);
        }
    }

    // Envoy demands these too. A C function may ignore its arguments.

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

/// `None` after a panic.
fn on<T>(stream: *const Stream, hook: impl FnOnce(&Rc<Stream>) -> T) -> Option<T> {
    // SAFETY: Envoy holds a count. This one is for when Envoy destroys the request inside the hook.
    let stream = (!stream.is_null()).then(|| unsafe {
        Rc::increment_strong_count(stream);
        Rc::from_raw(stream)
    })?;
    catch_unwind(AssertUnwindSafe(|| hook(&stream))).inspect_err(|_| stream.on_panic()).ok()
}

fn status(flow: Option<Flow>, stop: u32) -> u32 {
    if flow == Some(Flow::Continue) { CONTINUE } else { stop }
}

fn joined(first: *const Buffer, count: usize) -> Vec<u8> {
    // SAFETY: Envoy lends the hook that many.
    unsafe { items(first, count) }.iter().map(AsRef::as_ref).collect::<Vec<_>>().concat()
}
