//! This module binds Envoy's C interface for dynamic modules, as released in 1.38, and has all the
//! `unsafe` of the native build. `hooks` has the functions that Envoy calls, and `callbacks` wraps
//! the functions that the module calls.
#![allow(unsafe_code)]

mod callbacks;
mod hooks;

use std::{marker::PhantomData, ptr, slice};

pub use self::callbacks::{
    Callout, EnvoyConfigHandle, EnvoyFilterHandle, HeaderMapKind, Level, Scheduler, log,
};

/// A pointer and a length, for bytes that either Envoy or the module owns. Envoy's bytes last until
/// the hook returns, or until what holds them is changed.
#[repr(C)]
#[derive(Clone, Copy)]
struct Buffer<'a>(*const u8, usize, PhantomData<&'a [u8]>);

impl<'a> Buffer<'a> {
    const NULL: Self = Self(ptr::null(), 0, PhantomData);

    fn of(bytes: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self(bytes.as_ref().as_ptr(), bytes.as_ref().len(), PhantomData)
    }
}

impl AsRef<[u8]> for Buffer<'_> {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the buffer was made from a slice that it borrows, or else by Envoy, and then this
        // module copies the bytes at once.
        unsafe { items(self.0, self.1) }
    }
}

/// Returns a C array as a slice.
///
/// # Safety
///
/// Unless `count` is 0, `first` must point to that many items, which must outlast the result.
unsafe fn items<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller promises that the items are there. Envoy may give a null pointer for an
    // empty array.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(first, count) } }
}
