//! What the module calls. Envoy reads each argument only during the call, so a function is safe once
//! its handle is: `Live` is one that Envoy has not destroyed, on a thread that may use it.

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
    native::{alarm::now, texts::Texts},
    refusal::Refusal,
};

#[repr(transparent)]
#[derive(Clone, Copy)]
pub(super) struct Live(NonNull<c_void>);

type Pair<'a> = [Buffer<'a>; 2];

macro_rules! callbacks {
    ($($safety:ident fn $name:ident($($type:ty),*) $(-> $result:ty)?;)*) => {
        unsafe extern "C" {$(
            #[link_name = concat!("envoy_dynamic_module_callback_", stringify!($name))]
            $safety fn $name($(_: $type),*) $(-> $result)?;
        )*}
    };
}

// Metrics take a list of labels, which is always empty here.
callbacks! {
    safe fn http_filter_config_define_counter(Live, Buffer, Option<&Buffer>, usize, &mut usize) -> u32;
    safe fn http_filter_config_define_gauge(Live, Buffer, Option<&Buffer>, usize, &mut usize) -> u32;
    safe fn http_filter_increment_counter(Live, usize, Option<&Buffer>, usize, u64) -> u32;
    safe fn http_filter_increment_gauge(Live, usize, Option<&Buffer>, usize, u64) -> u32;
    safe fn http_filter_decrement_gauge(Live, usize, Option<&Buffer>, usize, u64) -> u32;
    safe fn http_filter_config_scheduler_new(Live) -> Option<Live>;
    safe fn http_filter_config_scheduler_commit(Live, u64);
    unsafe fn http_filter_config_scheduler_delete(Live);
    safe fn http_filter_scheduler_new(Live) -> Option<Live>;
    safe fn http_filter_scheduler_commit(Live, u64);
    unsafe fn http_filter_scheduler_delete(Live);
    unsafe fn http_filter_config_http_callout(Live, &mut u64, Buffer, *const Pair, usize, Buffer, u64) -> u32;
    unsafe fn http_filter_http_callout(Live, &mut u64, Buffer, *const Pair, usize, Buffer, u64) -> u32;
    safe fn http_get_headers_size(Live, Headers) -> usize;
    unsafe fn http_get_headers(Live, Headers, *mut Pair) -> bool;
    safe fn http_set_header(Live, Headers, Buffer, Buffer) -> bool;
    safe fn http_get_metadata_keys_count(Live, u32, Buffer) -> usize;
    unsafe fn http_get_metadata_keys(Live, u32, Buffer, *mut Buffer) -> bool;
    safe fn http_get_metadata_string(Live, u32, Buffer, Buffer, &mut Buffer) -> bool;
    safe fn http_get_metadata_bool(Live, u32, Buffer, Buffer, &mut bool) -> bool;
    safe fn http_get_cluster_name(Live, &mut Buffer) -> bool;
    safe fn http_get_body_size(Live, u32) -> usize;
    safe fn http_filter_get_attribute_int(Live, u32, &mut u64) -> bool;
    safe fn http_set_filter_state_bytes(Live, Buffer, Buffer) -> bool;
    safe fn http_set_filter_state_typed(Live, Buffer, Buffer) -> bool;
    safe fn http_clear_route_cache(Live);
    safe fn http_filter_continue_decoding(Live);
    safe fn http_filter_continue_encoding(Live);
    unsafe fn http_send_response(Live, u32, *const Pair, usize, Buffer, Buffer);
}

const SUCCESS: u32 = 0;
const ROUTE_METADATA: u32 = 1;
const BUFFERED_REQUEST_BODY: u32 = 1;
const RESPONSE_FLAGS: u32 = 17;
const CONNECTION_ID: u32 = 28;

/// Every call that a config makes has timed out by then.
const LONGEST_CALL: Millis = 6000;
/// Envoy still uses the config for a moment after it has delivered an answer.
const AFTER_AN_ANSWER: Millis = 20;

#[repr(u32)]
#[derive(Clone, Copy)]
pub enum Headers {
    Request = 0,
    Response = 2,
}

#[repr(u32)]
pub enum Level {
    Warn = 3,
    Error = 4,
}

pub fn log(level: Level, message: &str) {
    callbacks! { safe fn log(Level, Buffer); }
    log(level, Buffer::of(message));
}

pub struct Callout<'a> {
    pub cluster: &'a str,
    pub headers: &'a [(&'a str, &'a [u8])],
    pub body: &'a [u8],
    pub timeout: Millis,
}

type Sender = unsafe extern "C" fn(Live, &mut u64, Buffer, *const Pair, usize, Buffer, u64) -> u32;

impl Callout<'_> {
    fn send(&self, from: Live, send: Sender) -> Option<u64> {
        let (headers, mut id) = (pairs(self.headers), 0);
        let (cluster, body) = (Buffer::of(self.cluster), Buffer::of(self.body));
        // SAFETY: the list has that length.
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
pub struct FilterConfig {
    pointer: AtomicPtr<c_void>,
    main_thread: ThreadId,
    calls_under_way: AtomicUsize,
    last_answer: AtomicU64,
}

impl FilterConfig {
    pub(super) fn new(live: Live) -> Self {
        let (calls_under_way, last_answer) = Default::default();
        Self {
            pointer: live.0.as_ptr().into(),
            main_thread: thread::current().id(),
            calls_under_way,
            last_answer,
        }
    }

    /// Runs as Envoy begins to destroy the config, and returns once it may safely go on.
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

    /// Takes note that one of the config's calls has ended.
    pub(super) fn note_answer(&self) {
        self.last_answer.store(now(), SeqCst);
        let _ = self.calls_under_way.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }

    fn is_on_main_thread(&self) -> bool {
        thread::current().id() == self.main_thread
    }

    fn live(&self) -> Option<Live> {
        NonNull::new(self.pointer.load(SeqCst)).filter(|_| self.is_on_main_thread()).map(Live)
    }

    pub fn define(&self, name: &str, is_gauge: bool) -> Option<usize> {
        let (live, name, mut id) = (self.live()?, Buffer::of(name), 0);
        let result = match is_gauge {
            true => http_filter_config_define_gauge(live, name, None, 0, &mut id),
            false => http_filter_config_define_counter(live, name, None, 0, &mut id),
        };
        (result == SUCCESS).then_some(id)
    }

    pub fn scheduler(&self) -> Option<Scheduler> {
        let live = http_filter_config_scheduler_new(self.live()?)?;
        Some(Scheduler(
            live,
            http_filter_config_scheduler_commit,
            http_filter_config_scheduler_delete,
        ))
    }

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

/// With how to ring it, and how to delete it.
pub struct Scheduler(Live, extern "C" fn(Live, u64), unsafe extern "C" fn(Live));

// SAFETY: Envoy makes schedulers for use on any thread, even once their subject has ended.
unsafe impl Send for Scheduler {}

impl Scheduler {
    pub fn ring(&self) {
        self.1(self.0, 0);
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        // SAFETY: this is its only owner.
        unsafe { self.2(self.0) }
    }
}

/// One request's. It cannot leave its thread, and does nothing once Envoy has destroyed it.
pub struct Filter(pub(super) Cell<Option<Live>>);

impl Filter {
    fn with<T: Default>(&self, call: impl FnOnce(Live) -> T) -> T {
        self.0.get().map(call).unwrap_or_default()
    }

    pub fn scheduler(&self) -> Option<Scheduler> {
        let live = http_filter_scheduler_new(self.0.get()?)?;
        Some(Scheduler(live, http_filter_scheduler_commit, http_filter_scheduler_delete))
    }

    pub fn call(&self, callout: &Callout) -> Option<u64> {
        callout.send(self.0.get()?, http_filter_http_callout)
    }

    pub fn add_to_metric(&self, id: usize, is_gauge: bool, amount: i64) {
        let change = match (is_gauge, amount < 0) {
            (false, _) => http_filter_increment_counter,
            (true, false) => http_filter_increment_gauge,
            (true, true) => http_filter_decrement_gauge,
        };
        self.with(|live| change(live, id, None, 0, amount.unsigned_abs()));
    }

    /// A copy, since the worker changes them while it reads them.
    pub fn headers(&self, which: Headers) -> Texts {
        let mut texts = Texts::for_headers();
        self.with(|live| {
            let count = http_get_headers_size(live, which);
            let mut all = Vec::<Pair>::with_capacity(count);
            // SAFETY: there is room for each, and Envoy fills them all or says that it has not.
            let all = unsafe {
                let is_filled = http_get_headers(live, which, all.as_mut_ptr());
                items(all.as_ptr(), if is_filled { count } else { 0 })
            };
            all.as_flattened().iter().for_each(|text| texts.push(text.as_ref()));
        });
        texts
    }

    /// `None` removes it.
    pub fn set_header(&self, which: Headers, name: &str, value: Option<&str>) {
        let value = value.map_or(Buffer::NULL, Buffer::of);
        self.with(|live| http_set_header(live, which, Buffer::of(name), value));
    }

    pub fn route_metadata(&self, namespace: &str) -> Texts {
        let space = Buffer::of(namespace);
        self.with(|live| match http_get_metadata_keys_count(live, ROUTE_METADATA, space) {
            0 => Texts::default(),
            count => copy_metadata(live, space, count),
        })
    }

    pub fn has_cluster(&self) -> bool {
        let mut name = Buffer::NULL;
        self.with(|live| http_get_cluster_name(live, &mut name))
    }

    pub fn buffered_bytes(&self) -> usize {
        self.with(|live| http_get_body_size(live, BUFFERED_REQUEST_BODY))
    }

    pub fn response_flags(&self) -> u64 {
        let mut flags = 0;
        self.with(|live| http_filter_get_attribute_int(live, RESPONSE_FLAGS, &mut flags));
        flags
    }

    pub fn connection_id(&self) -> Option<u64> {
        let mut id = 0;
        self.with(|live| http_filter_get_attribute_int(live, CONNECTION_ID, &mut id)).then_some(id)
    }

    pub fn set_text_state(&self, key: &str, value: &str) {
        self.with(|live| http_set_filter_state_bytes(live, Buffer::of(key), Buffer::of(value)));
    }

    pub fn set_typed_state(&self, key: &str, value: &str) -> bool {
        self.with(|live| http_set_filter_state_typed(live, Buffer::of(key), Buffer::of(value)))
    }

    pub fn choose_route_again(&self) {
        self.with(|live| http_clear_route_cache(live));
    }

    pub fn resume(&self) {
        self.with(|live| http_filter_continue_decoding(live));
    }

    pub fn resume_response(&self) {
        self.with(|live| http_filter_continue_encoding(live));
    }

    /// Fails the request with a 500, because the module has panicked over it.
    pub fn refuse_after_panic(&self) {
        const INTERNAL: u8 = 13;
        self.refuse(
            &Refusal { grpc_status: Some(INTERNAL), ..Refusal::empty(500) },
            "rouse_panicked",
        );
    }

    pub fn refuse(&self, refusal: &Refusal, details: &str) {
        // Envoy would tell a gRPC client that all is well.
        let grpc_status = refusal.grpc_status.map(|status| status.to_string());
        let mut headers = pairs(&refusal.headers);
        headers.extend(grpc_status.iter().map(|it| [Buffer::of("grpc-status"), Buffer::of(it)]));
        let (status, body) = (refusal.status.into(), Buffer::of(&refusal.body));
        // SAFETY: the list has that length.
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

/// A value that is neither text nor a boolean is left empty.
#[cold]
fn copy_metadata(live: Live, space: Buffer, count: usize) -> Texts {
    let (mut texts, mut keys) = (Texts::default(), vec![Buffer::NULL; count]);
    // SAFETY: there is room for each.
    if !unsafe { http_get_metadata_keys(live, ROUTE_METADATA, space, keys.as_mut_ptr()) } {
        return texts;
    }
    for key in keys {
        let (mut text, mut is_true) = (Buffer::NULL, false);
        if !http_get_metadata_string(live, ROUTE_METADATA, space, key, &mut text)
            && http_get_metadata_bool(live, ROUTE_METADATA, space, key, &mut is_true)
        {
            text = Buffer::of(if is_true { &[1] } else { &[0] });
        }
        texts.push(key.as_ref());
        texts.push(text.as_ref());
    }
    texts
}
