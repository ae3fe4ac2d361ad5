//! Envoy's C interface for dynamic modules, as released in 1.38, and all the `unsafe` that it takes.
#![allow(unsafe_code)]

mod callbacks;
mod hooks;

use std::{marker::PhantomData, ptr, slice};

pub use self::callbacks::{Callout, Filter, FilterConfig, Headers, Level, Scheduler, log};

/// Either side's bytes. Envoy's last until the hook returns, or until what holds them is changed.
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
        // SAFETY: it was made from a slice, or by Envoy, and then this module copies it at once.
        unsafe { items(self.0, self.1) }
    }
}

/// SAFETY: unless there are none, `first` must point to that many, which outlast the result.
unsafe fn items<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise. Envoy may give a null pointer for none.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(first, count) } }
}
