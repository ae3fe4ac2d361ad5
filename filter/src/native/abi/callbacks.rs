//! This module declares the functions that Envoy offers a module, and wraps them in safe handles
//! for a config and for a request. The rest of `native` reaches Envoy only through these.
//!
//! Envoy reads each argument only during the call, so most functions are safe once their handle is
//! valid, which is what `LiveHandle` stands for.

use std::{
    cell::Cell,
    ffi::c_void,
    ptr::{self, NonNull},
    sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, Ordering::SeqCst},
    thread::{self, ThreadId},
    time::Duration,
};

use super::{Buffer, items};
use crate::{
    Millis,
    local_reply::LocalReply,
    native::{packed_pairs::PackedPairs, timer::now},
    tunnels::Sender,
};

/// A pointer to an object that Envoy has not destroyed, on a thread that may use that object.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(super) struct LiveHandle(NonNull<c_void>);

type Pair<'a> = [Buffer<'a>; 2];

macro_rules! callbacks {
    ($($safety:ident fn $name:ident($($type:ty),*) $(-> $result:ty)?;)*) => {
        unsafe extern "C" {$(
            #[link_name = concat!("envoy_dynamic_module_callback_", stringify!($name))]
            $safety fn $name($(_: $type),*) $(-> $result)?;
        )*}
    };
}

// The functions for metrics take a list of labels, which is always empty here.
callbacks! {
    safe fn http_filter_config_define_counter(LiveHandle, Buffer, Option<&Buffer>, usize, &mut usize) -> u32;
    safe fn http_filter_config_define_gauge(LiveHandle, Buffer, Option<&Buffer>, usize, &mut usize) -> u32;
    safe fn http_filter_increment_counter(LiveHandle, usize, Option<&Buffer>, usize, u64) -> u32;
    safe fn http_filter_increment_gauge(LiveHandle, usize, Option<&Buffer>, usize, u64) -> u32;
    safe fn http_filter_decrement_gauge(LiveHandle, usize, Option<&Buffer>, usize, u64) -> u32;
    safe fn http_filter_config_scheduler_new(LiveHandle) -> Option<LiveHandle>;
    safe fn http_filter_config_scheduler_commit(LiveHandle, u64);
    unsafe fn http_filter_config_scheduler_delete(LiveHandle);
    safe fn http_filter_scheduler_new(LiveHandle) -> Option<LiveHandle>;
    safe fn http_filter_scheduler_commit(LiveHandle, u64);
    unsafe fn http_filter_scheduler_delete(LiveHandle);
    unsafe fn http_filter_config_http_callout(LiveHandle, &mut u64, Buffer, *const Pair, usize, Buffer, u64) -> u32;
    unsafe fn http_filter_http_callout(LiveHandle, &mut u64, Buffer, *const Pair, usize, Buffer, u64) -> u32;
    safe fn http_get_headers_size(LiveHandle, HeaderMapKind) -> usize;
    unsafe fn http_get_headers(LiveHandle, HeaderMapKind, *mut Pair) -> bool;
    safe fn http_set_header(LiveHandle, HeaderMapKind, Buffer, Buffer) -> bool;
    safe fn http_get_metadata_keys_count(LiveHandle, u32, Buffer) -> usize;
    unsafe fn http_get_metadata_keys(LiveHandle, u32, Buffer, *mut Buffer) -> bool;
    safe fn http_get_metadata_string(LiveHandle, u32, Buffer, Buffer, &mut Buffer) -> bool;
    safe fn http_get_metadata_bool(LiveHandle, u32, Buffer, Buffer, &mut bool) -> bool;
    safe fn http_get_cluster_name(LiveHandle, &mut Buffer) -> bool;
    safe fn http_get_body_size(LiveHandle, u32) -> usize;
    safe fn http_get_body_chunks_size(LiveHandle, u32) -> usize;
    unsafe fn http_get_body_chunks(LiveHandle, u32, *mut Buffer) -> bool;
    safe fn http_filter_get_attribute_int(LiveHandle, u32, &mut u64) -> bool;
    safe fn http_filter_get_attribute_string(LiveHandle, u32, &mut Buffer) -> bool;
    safe fn http_set_filter_state_bytes(LiveHandle, Buffer, Buffer) -> bool;
    safe fn http_set_filter_state_typed(LiveHandle, Buffer, Buffer) -> bool;
    safe fn http_clear_route_cache(LiveHandle);
    safe fn http_filter_continue_decoding(LiveHandle);
    safe fn http_filter_continue_encoding(LiveHandle);
    unsafe fn http_send_response(LiveHandle, u32, *const Pair, usize, Buffer, Buffer);
}

const SUCCESS: u32 = 0;
const ROUTE_METADATA: u32 = 1;
const RECEIVED_REQUEST_BODY: u32 = 0;
const BUFFERED_REQUEST_BODY: u32 = 1;
const RECEIVED_RESPONSE_BODY: u32 = 2;
const RESPONSE_FLAGS: u32 = 17;
const SOURCE_ADDRESS: u32 = 24;
const CONNECTION_ID: u32 = 28;

/// Every call that a config makes has timed out after this long.
const LONGEST_CALL: Millis = 6000;
/// Envoy is allowed this long to finish with a config after it has delivered an answer.
const AFTER_AN_ANSWER: Millis = 20;

/// Which headers a callback acts on. The values are those of Envoy's ABI.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum HeaderMapKind {
    Request = 0,
    Response = 2,
}

/// The levels of Envoy's log that the filter uses. The values are those of Envoy's ABI.
#[repr(u32)]
pub enum Level {
    Warn = 3,
    Error = 4,
}

/// Writes a message to Envoy's log.
pub fn log(level: Level, message: &str) {
    callbacks! { safe fn log(Level, Buffer); }
    log(level, Buffer::of(message));
}

/// An HTTP request for Envoy to send to a cluster. `NativeHost` makes its gRPC calls as callouts.
pub struct Callout<'a> {
    /// The name of the cluster to send the request to.
    pub cluster: &'a str,
    /// The request's headers, including `:method`, `:path` and `:authority`.
    pub headers: &'a [(&'a str, &'a [u8])],
    pub body: &'a [u8],
    pub timeout: Millis,
}

type SendCallout =
    unsafe extern "C" fn(LiveHandle, &mut u64, Buffer, *const Pair, usize, Buffer, u64) -> u32;

impl Callout<'_> {
    fn send(&self, from: LiveHandle, send: SendCallout) -> Option<u64> {
        let (headers, mut id) = (pairs(self.headers), 0);
        let (cluster, body) = (Buffer::of(self.cluster), Buffer::of(self.body));
        // SAFETY: the pointer and the length are both those of `headers`.
        let result = unsafe {
            send(from, &mut id, cluster, headers.as_ptr(), headers.len(), body, self.timeout)
        };
        (result == SUCCESS).then_some(id)
    }
}

fn pairs<'a>(all: &'a [(&str, impl AsRef<[u8]>)]) -> Vec<Pair<'a>> {
    all.iter().map(|(name, value)| [Buffer::of(name), Buffer::of(value)]).collect()
}

/// Envoy's side of a filter config. It works only on the main thread, until Envoy destroys it.
pub struct EnvoyConfigHandle {
    pointer: AtomicPtr<c_void>,
    main_thread: ThreadId,
    calls_under_way: AtomicUsize,
    last_answer: AtomicU64,
}

impl EnvoyConfigHandle {
    /// Wraps the handle of a config that Envoy is loading. The calling thread is taken to be the
    /// main thread.
    pub(super) fn new(live: LiveHandle) -> Self {
        let (calls_under_way, last_answer) = Default::default();
        Self {
            pointer: live.0.as_ptr().into(),
            main_thread: thread::current().id(),
            calls_under_way,
            last_answer,
        }
    }

    /// Marks the config as ended when Envoy begins to destroy it, and returns once Envoy may safely
    /// go on.
    ///
    /// Envoy next cancels the config's calls, which belong to the main thread. But a config that
    /// ECDS has replaced is destroyed by whichever thread ends its last request. Such a thread has
    /// to wait here until the main thread has no call left.
    pub(super) fn end(&self) {
        self.pointer.store(ptr::null_mut(), SeqCst);
        let give_up = now() + LONGEST_CALL;
        let is_in_use = || {
            self.calls_under_way.load(SeqCst) > 0
                || now() < self.last_answer.load(SeqCst) + AFTER_AN_ANSWER
        };
        while !self.is_on_main_thread() && is_in_use() && now() < give_up {
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Notes that one of the config's calls has ended, for `end` to see.
    pub(super) fn note_answer(&self) {
        self.last_answer.store(now(), SeqCst);
        let _ = self.calls_under_way.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }

    fn is_on_main_thread(&self) -> bool {
        thread::current().id() == self.main_thread
    }

    fn live(&self) -> Option<LiveHandle> {
        NonNull::new(self.pointer.load(SeqCst)).filter(|_| self.is_on_main_thread()).map(LiveHandle)
    }

    /// Defines a counter or a gauge, and returns Envoy's number for it. Returns `None` unless Envoy
    /// is still loading the config.
    pub fn define(&self, name: &str, is_gauge: bool) -> Option<usize> {
        let (live, name, mut id) = (self.live()?, Buffer::of(name), 0);
        let result = match is_gauge {
            true => http_filter_config_define_gauge(live, name, None, 0, &mut id),
            false => http_filter_config_define_counter(live, name, None, 0, &mut id),
        };
        (result == SUCCESS).then_some(id)
    }

    /// Returns a scheduler that runs the hook `http_filter_config_scheduled` on the main thread.
    pub fn scheduler(&self) -> Option<Scheduler> {
        let live = http_filter_config_scheduler_new(self.live()?)?;
        Some(Scheduler(
            live,
            http_filter_config_scheduler_commit,
            http_filter_config_scheduler_delete,
        ))
    }

    /// Sends a callout that belongs to no request, and returns Envoy's number for it. Returns
    /// `None` if Envoy refuses it, the config has ended, or this is not the main thread.
    pub fn call(&self, callout: &Callout) -> Option<u64> {
        // The call is counted first, so that `end` either sees it or prevents it.
        self.calls_under_way.fetch_add(1, SeqCst);
        let number =
            self.live().and_then(|live| callout.send(live, http_filter_config_http_callout));
        if number.is_none() {
            self.note_answer();
        }
        number
    }
}

/// A handle by which any thread can have Envoy run a hook on the thread of a config or a request.
/// It comes with Envoy's functions to notify it and to delete it, which differ between the two.
pub struct Scheduler(LiveHandle, extern "C" fn(LiveHandle, u64), unsafe extern "C" fn(LiveHandle));

// SAFETY: Envoy makes schedulers for use on any thread, even once their subject has ended.
unsafe impl Send for Scheduler {}

impl Scheduler {
    /// Asks Envoy to run the `scheduled` hook of this scheduler's config or request.
    pub fn notify(&self) {
        self.1(self.0, 0);
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        // SAFETY: this value is the handle's only owner, so the handle is deleted once.
        unsafe { self.2(self.0) }
    }
}

/// Envoy's side of one request. The handle cannot leave its thread, and does nothing once Envoy has
/// destroyed the request.
pub struct EnvoyFilterHandle(pub(super) Cell<Option<LiveHandle>>);

impl EnvoyFilterHandle {
    fn with<T: Default>(&self, call: impl FnOnce(LiveHandle) -> T) -> T {
        self.0.get().map(call).unwrap_or_default()
    }

    /// Returns a scheduler that runs the hook `http_filter_scheduled` on this request's thread.
    pub fn scheduler(&self) -> Option<Scheduler> {
        let live = http_filter_scheduler_new(self.0.get()?)?;
        Some(Scheduler(live, http_filter_scheduler_commit, http_filter_scheduler_delete))
    }

    /// Sends a callout that ends with this request, and returns Envoy's number for it. Returns
    /// `None` if Envoy refuses it or the request has ended.
    pub fn call(&self, callout: &Callout) -> Option<u64> {
        callout.send(self.0.get()?, http_filter_http_callout)
    }

    /// Adds to a metric of the request's config. The amount may be negative only for a gauge.
    pub fn add_to_metric(&self, id: usize, is_gauge: bool, amount: i64) {
        let change = match (is_gauge, amount < 0) {
            (false, _) => http_filter_increment_counter,
            (true, false) => http_filter_increment_gauge,
            (true, true) => http_filter_decrement_gauge,
        };
        self.with(|live| change(live, id, None, 0, amount.unsigned_abs()));
    }

    /// Returns a copy of the headers. The worker needs a copy, since it changes the headers while
    /// it reads them.
    pub fn headers(&self, which: HeaderMapKind) -> PackedPairs {
        let mut copy = PackedPairs::for_headers();
        self.with(|live| {
            let count = http_get_headers_size(live, which);
            let mut all = Vec::<Pair>::with_capacity(count);
            // SAFETY: the vector has room for every header, and Envoy fills them all or says that
            // it has not.
            let all = unsafe {
                let is_filled = http_get_headers(live, which, all.as_mut_ptr());
                items(all.as_ptr(), if is_filled { count } else { 0 })
            };
            all.as_flattened().iter().for_each(|text| copy.push(text.as_ref()));
        });
        copy
    }

    /// Sets a header in place of any values that it had, or removes it if `value` is `None`.
    pub fn set_header(&self, which: HeaderMapKind, name: &str, value: Option<&str>) {
        let value = value.map_or(Buffer::NULL, Buffer::of);
        self.with(|live| http_set_header(live, which, Buffer::of(name), value));
    }

    /// Returns a copy of what the request's route has in this namespace of its filter metadata.
    pub fn route_metadata(&self, namespace: &str) -> PackedPairs {
        let space = Buffer::of(namespace);
        self.with(|live| match http_get_metadata_keys_count(live, ROUTE_METADATA, space) {
            0 => PackedPairs::default(),
            count => copy_metadata(live, space, count),
        })
    }

    /// Returns the name of the cluster that the request's route leads to, or nothing if it has none.
    pub fn cluster_name(&self) -> Vec<u8> {
        let mut name = Buffer::NULL;
        self.with(|live| http_get_cluster_name(live, &mut name));
        name.as_ref().to_vec()
    }

    /// Returns how many bytes of the request's body Envoy has buffered.
    pub fn buffered_bytes(&self) -> usize {
        self.with(|live| http_get_body_size(live, BUFFERED_REQUEST_BODY))
    }

    /// Returns the size of the part of a body that the current hook is for.
    pub fn received_bytes(&self, sender: Sender) -> usize {
        self.with(|live| http_get_body_size(live, received_body(sender)))
    }

    /// Returns a copy of `length` bytes at `offset`, in the part of a body that the current hook is
    /// for.
    pub fn received_part(&self, sender: Sender, mut offset: usize, length: usize) -> Vec<u8> {
        self.with(|live| {
            let body = received_body(sender);
            let mut chunks = vec![Buffer::NULL; http_get_body_chunks_size(live, body)];
            // SAFETY: `chunks` has room for every chunk. If Envoy fills none, they all stay empty.
            unsafe { http_get_body_chunks(live, body, chunks.as_mut_ptr()) };
            let mut copy = Vec::with_capacity(length);
            for chunk in chunks.iter().map(AsRef::as_ref) {
                let rest = chunk.get(offset..).unwrap_or_default();
                copy.extend_from_slice(rest.get(..length - copy.len()).unwrap_or(rest));
                offset = offset.saturating_sub(chunk.len());
            }
            copy
        })
    }

    /// Returns Envoy's response flags as a set of bits, or 0 if Envoy gives none.
    pub fn response_flags(&self) -> u64 {
        let mut flags = 0;
        self.with(|live| http_filter_get_attribute_int(live, RESPONSE_FLAGS, &mut flags));
        flags
    }

    /// Returns Envoy's number for the client's connection, if Envoy gives one.
    pub fn connection_id(&self) -> Option<u64> {
        let mut id = 0;
        self.with(|live| http_filter_get_attribute_int(live, CONNECTION_ID, &mut id)).then_some(id)
    }

    /// Returns the client's address, or an empty text if Envoy gives none.
    pub fn source_address(&self) -> String {
        let mut address = Buffer::NULL;
        self.with(|live| http_filter_get_attribute_string(live, SOURCE_ADDRESS, &mut address));
        String::from_utf8_lossy(address.as_ref()).into_owned()
    }

    /// Sets filter state that is plain text, such as an access log reads.
    pub fn set_text_state(&self, key: &str, value: &str) {
        self.with(|live| http_set_filter_state_bytes(live, Buffer::of(key), Buffer::of(value)));
    }

    /// Sets filter state that Envoy parses into the type that it has registered for the key.
    /// Returns whether that worked.
    pub fn set_typed_state(&self, key: &str, value: &str) -> bool {
        self.with(|live| http_set_filter_state_typed(live, Buffer::of(key), Buffer::of(value)))
    }

    /// Clears the request's cached Envoy route, so that Envoy matches its headers again.
    pub fn choose_route_again(&self) {
        self.with(|live| http_clear_route_cache(live));
    }

    /// Lets the paused request go on. Envoy may call further hooks before this returns.
    pub fn resume(&self) {
        self.with(|live| http_filter_continue_decoding(live));
    }

    /// Lets the paused response go on. Envoy may call further hooks before this returns.
    pub fn resume_response(&self) {
        self.with(|live| http_filter_continue_encoding(live));
    }

    /// Fails the request with a 500, because the module has panicked over it.
    pub fn refuse_after_panic(&self) {
        const INTERNAL: u8 = 13;
        self.refuse(
            &LocalReply { grpc_status: Some(INTERNAL), ..LocalReply::empty(500) },
            "rouse_panicked",
        );
    }

    /// Answers the request with a local reply. `details` shows in Envoy's access log.
    pub fn refuse(&self, reply: &LocalReply, details: &str) {
        // The gRPC status is sent as a header, since Envoy would otherwise tell a gRPC client that
        // all is well.
        let grpc_status = reply.grpc_status.map(|status| status.to_string());
        let mut headers = pairs(&reply.headers);
        headers.extend(grpc_status.iter().map(|it| [Buffer::of("grpc-status"), Buffer::of(it)]));
        let (status, body) = (reply.status.into(), Buffer::of(&reply.body));
        // SAFETY: the pointer and the length are both those of `headers`.
        self.with(|live| unsafe {
            http_send_response(
                live,
                status,
                headers.as_ptr(),
                headers.len(),
                body,
                Buffer::of(details),
            );
        });
    }
}

fn received_body(sender: Sender) -> u32 {
    match sender {
        Sender::Client => RECEIVED_REQUEST_BODY,
        Sender::Actor => RECEIVED_RESPONSE_BODY,
    }
}

/// Copies the `count` keys of a route's metadata in the namespace `space`, with their values. A
/// boolean becomes one byte, as in Wasm, and a value that is neither text nor a boolean is left
/// empty.
#[cold]
fn copy_metadata(live: LiveHandle, space: Buffer, count: usize) -> PackedPairs {
    let (mut copy, mut keys) = (PackedPairs::default(), vec![Buffer::NULL; count]);
    // SAFETY: `keys` has room for all `count` keys.
    if !unsafe { http_get_metadata_keys(live, ROUTE_METADATA, space, keys.as_mut_ptr()) } {
        return copy;
    }
    for key in keys {
        let (mut text, mut is_true) = (Buffer::NULL, false);
        if !http_get_metadata_string(live, ROUTE_METADATA, space, key, &mut text)
            && http_get_metadata_bool(live, ROUTE_METADATA, space, key, &mut is_true)
        {
            text = Buffer::of(if is_true { &[1] } else { &[0] });
        }
        copy.push(key.as_ref());
        copy.push(text.as_ref());
    }
    copy
}
