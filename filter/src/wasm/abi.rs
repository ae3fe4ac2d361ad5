//! Host calls that the SDK lacks, or makes only with a panic or a copy for each header.
#![allow(unsafe_code)]

use std::{cell::RefCell, ptr};

use proxy_wasm::{
    hostcalls,
    types::{LogLevel, MapType},
};

use crate::{Millis, refusal::Refusal, wire};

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

// The SDK's own exports.
unsafe extern "C" {
    fn proxy_on_delete(context: u32);
    fn proxy_on_grpc_close(context: u32, token: u32, status: u32);
}

/// The wall clock can jump, and `Instant` panics on this target.
pub fn now() -> Millis {
    const MONOTONIC: u32 = 1;
    let mut nanos = 0;
    // SAFETY: the host writes one u64.
    unsafe { clock_time_get(MONOTONIC, 1000, &raw mut nanos) };
    nanos / 1_000_000
}

pub fn random_seed() -> u64 {
    let mut seed = [0; 8];
    // SAFETY: the host writes at most the given size.
    unsafe { random_get(seed.as_mut_ptr(), seed.len()) };
    u64::from_le_bytes(seed)
}

pub fn log(level: LogLevel, message: &str) {
    let _ = hostcalls::log(level, message);
}

/// In the format that `wire::pairs` reads.
pub fn header_map(map: MapType) -> Vec<u8> {
    // SAFETY: the host writes a pointer and a size.
    take(|data, size| unsafe { proxy_get_header_map_pairs(map, data, size) })
}

/// `path` has a NUL between its parts. The result is empty if there is no such property.
pub fn property(path: &[u8]) -> Vec<u8> {
    // SAFETY: the host reads the path, and writes a pointer and a size.
    take(|data, size| unsafe { proxy_get_property(path.as_ptr(), path.len(), data, size) })
}

fn take(call: impl FnOnce(*mut *mut u8, *mut usize) -> u32) -> Vec<u8> {
    let (mut data, mut size) = (ptr::null_mut(), 0);
    if call(&raw mut data, &raw mut size) != 0 || data.is_null() {
        return Vec::new();
    }
    // SAFETY: the host got exactly `size` bytes from this module's allocator and filled them.
    unsafe { Vec::from_raw_parts(data, size, size) }
}

/// `details` shows in Envoy's access log as the response code details.
pub fn send_refusal(refusal: &Refusal, details: &str) {
    let headers = wire::serialize_pairs(&refusal.headers);
    // SAFETY: the host only reads the three buffers.
    unsafe {
        proxy_send_local_response(
            refusal.status.into(),
            details.as_ptr(),
            details.len(),
            refusal.body.as_ptr(),
            refusal.body.len(),
            headers.as_ptr(),
            headers.len(),
            refusal.grpc_status.map_or(-1, i32::from),
        )
    };
}

thread_local! {
    static CANCELLED_CALLS: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) };
}

/// Envoy does not cancel a call when its request ends.
pub fn cancel_call(token: u32) {
    let _ = hostcalls::cancel_grpc_call(token);
    CANCELLED_CALLS.with_borrow_mut(|tokens| tokens.push(token));
}

/// The SDK remembers each call until the host closes it, and the host never closes a cancelled
/// one. They can be closed only from outside the SDK's dispatcher, so `rouse-trim` exports this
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
