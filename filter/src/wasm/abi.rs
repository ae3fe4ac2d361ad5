//! This module wraps the host calls that the proxy-wasm SDK lacks, or makes only with a panic or a
//! copy for each header. `wasm::host` is its main caller, and it has all the `unsafe` of the Wasm
//! build.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    ptr,
};

use proxy_wasm::{
    hostcalls,
    types::{LogLevel, MapType},
};

use crate::{Millis, local_reply::LocalReply, wire};

#[link(wasm_import_module = "wasi_snapshot_preview1")]
unsafe extern "C" {
    fn clock_time_get(clock: u32, precision: u64, time: *mut u64) -> u32;
    fn random_get(buffer: *mut u8, size: usize) -> u32;
}

#[link(wasm_import_module = "env")]
unsafe extern "C" {
    fn proxy_get_header_map_pairs(map: MapType, data: *mut *mut u8, size: *mut usize) -> u32;
    fn proxy_get_property(
        path: *const u8,
        path_size: usize,
        data: *mut *mut u8,
        size: *mut usize,
    ) -> u32;
    fn proxy_send_local_response(
        status: u32,
        details: *const u8,
        details_size: usize,
        body: *const u8,
        body_size: usize,
        headers: *const u8,
        headers_size: usize,
        grpc_status: i32,
    ) -> u32;
}

// These functions are the SDK's own exports, which Envoy normally calls.
unsafe extern "C" {
    fn proxy_on_configure(context: u32, size: usize) -> bool;
    fn proxy_on_delete(context: u32);
    fn proxy_on_queue_ready(context: u32, queue: u32);
    fn proxy_on_grpc_close(context: u32, token: u32, status: u32);
}

/// Returns the time on the host's monotonic clock. The wall clock can jump, and `Instant` panics on
/// this target.
pub fn now() -> Millis {
    const MONOTONIC: u32 = 1;
    let mut nanos = 0;
    // SAFETY: the host writes one u64.
    unsafe { clock_time_get(MONOTONIC, 1000, &raw mut nanos) };
    nanos / 1_000_000
}

/// Returns a random number from the host.
pub fn random_seed() -> u64 {
    let mut seed = [0; 8];
    // SAFETY: the host writes at most the given size.
    unsafe { random_get(seed.as_mut_ptr(), seed.len()) };
    u64::from_le_bytes(seed)
}

/// Writes a message to Envoy's log, and ignores a failure.
pub fn log(level: LogLevel, message: &str) {
    let _ = hostcalls::log(level, message);
}

/// Returns the current request's or response's headers, in the format that `wire::pairs` reads.
pub fn header_map(map: MapType) -> Vec<u8> {
    // SAFETY: the host writes a pointer and a size.
    take(|data, size| unsafe { proxy_get_header_map_pairs(map, data, size) })
}

/// Returns the value of one of Envoy's properties, or nothing if there is no such property. `path`
/// has a NUL between its parts.
pub fn property(path: &[u8]) -> Vec<u8> {
    // SAFETY: the host reads the path, and writes a pointer and a size.
    take(|data, size| unsafe { proxy_get_property(path.as_ptr(), path.len(), data, size) })
}

/// Makes a host call that returns a buffer, and takes ownership of the buffer. The result is empty
/// if the call fails.
fn take(call: impl FnOnce(*mut *mut u8, *mut usize) -> u32) -> Vec<u8> {
    let (mut data, mut size) = (ptr::null_mut(), 0);
    if call(&raw mut data, &raw mut size) != 0 || data.is_null() {
        return Vec::new();
    }
    // SAFETY: the host got exactly `size` bytes from this module's allocator and filled them.
    unsafe { Vec::from_raw_parts(data, size, size) }
}

/// Answers the current request with a local reply. `details` shows in Envoy's access log as the
/// response code details.
pub fn send_refusal(reply: &LocalReply, details: &str) {
    let headers = wire::serialize_pairs(&reply.headers);
    // SAFETY: the host only reads the three buffers.
    unsafe {
        proxy_send_local_response(
            reply.status.into(),
            details.as_ptr(),
            details.len(),
            reply.body.as_ptr(),
            reply.body.len(),
            headers.as_ptr(),
            headers.len(),
            reply.grpc_status.map_or(-1, i32::from),
        )
    };
}

thread_local! {
    static CANCELLED_CALLS: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) };
}

/// Cancels a gRPC call, which Envoy does not do by itself when the call's request ends. The SDK's
/// record of the call is freed later, by `rouse_on_delete`.
pub fn cancel_call(token: u32) {
    let _ = hostcalls::cancel_grpc_call(token);
    CANCELLED_CALLS.with_borrow_mut(|tokens| tokens.push(token));
}

/// Has the calls that the current callback goes on to make answered to this root context. It must be
/// called only from a request's callback.
///
/// The SDK gives an answer to the context whose callback made the call, and drops it if that request
/// has ended, even if the call was for another. It changes that context only to run a callback, so
/// this runs one that does nothing.
pub fn answer_later_calls_to(root: u32) {
    // SAFETY: this is a safe function in the SDK. It borrows only the root contexts, which a request's
    // callback does not.
    unsafe { proxy_on_queue_ready(root, 0) };
}

/// Deletes a context, and then makes the SDK forget the calls that have been cancelled.
///
/// The SDK remembers each call until the host closes it, and the host never closes a cancelled one.
/// A call can be closed only from outside the SDK's dispatcher, so `rouse-trim` exports this
/// function as `proxy_on_delete`.
#[unsafe(no_mangle)]
extern "C" fn rouse_on_delete(context: u32) {
    const CANCELLED: u32 = 1;
    // SAFETY: both are safe functions in the SDK, which has no borrow open here.
    unsafe {
        proxy_on_delete(context);
        while let Some(token) = CANCELLED_CALLS.with_borrow_mut(Vec::pop) {
            proxy_on_grpc_close(context, token, CANCELLED);
        }
    }
}

thread_local! {
    static SEES_BODIES: Cell<bool> = const { Cell::new(false) };
}

/// Returns whether this module exports the callbacks for bodies.
pub fn sees_bodies() -> bool {
    SEES_BODIES.get()
}

/// Notes that this module exports the callbacks for bodies, and then takes a configuration.
///
/// A module cannot see its own exports, and one without those callbacks would take every tunnel for
/// silent. So `rouse-trim` exports this function as `proxy_on_configure` only where it keeps them.
#[unsafe(no_mangle)]
extern "C" fn rouse_on_configure_with_bodies(context: u32, size: usize) -> bool {
    SEES_BODIES.set(true);
    // SAFETY: this is a safe function in the SDK, which has no borrow open here.
    unsafe { proxy_on_configure(context, size) }
}
