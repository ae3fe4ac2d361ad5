//! `Host`, as a dynamic module's callbacks.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    rc::Rc,
    sync::{
        Arc, Weak,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
};

use rouse_proto::SERVICE;
use slab::Slab;

use super::{
    abi::{self, Callout, Filter, Headers, Level},
    alarm,
    plugin::{Metric, Plugin},
    stream::Stream,
    texts::Texts,
};
use crate::{
    Millis,
    cache::Target,
    config::Coordinator,
    headers::{GRPC_TIMEOUT, TICKET},
    hold::format_grpc_timeout,
    host::{BodyProgress, Call, CallId, Cluster, Host, MetricId, StreamId},
    refusal::Refusal,
    wire::CONNECT_FAILURE_FLAG,
};

/// The value of the filter's one gauge, which Envoy does not let a module read.
static GAUGE: AtomicI64 = AtomicI64::new(0);

pub struct NativeHost {
    plugin: Weak<Plugin>,
    coordinator: Coordinator,
    pub streams: RefCell<Slab<Rc<Stream>>>,
    pub current: RefCell<Option<Rc<Stream>>>,
    /// By their request, and Envoy's number for them there.
    pub calls: RefCell<BTreeMap<(Option<StreamId>, u64), CallId>>,
    last_call: Cell<CallId>,
    pub put_off: RefCell<Vec<(Rc<Stream>, Act)>>,
    metrics: RefCell<Vec<Metric>>,
}

pub enum Act {
    Resume,
    Refuse(Refusal, String),
    ResumeResponse,
}

impl NativeHost {
    pub fn new(plugin: &Arc<Plugin>, coordinator: &Coordinator) -> Self {
        Self {
            plugin: Arc::downgrade(plugin),
            coordinator: coordinator.clone(),
            streams: RefCell::default(),
            current: RefCell::default(),
            calls: RefCell::default(),
            last_call: Cell::default(),
            put_off: RefCell::default(),
            metrics: RefCell::default(),
        }
    }

    pub fn stream(&self, id: StreamId) -> Option<Rc<Stream>> {
        self.streams.borrow().get(id as usize).cloned()
    }

    fn ask<T: Default>(&self, question: impl FnOnce(&Filter) -> T) -> T {
        self.current.borrow().as_ref().map(|stream| question(&stream.envoy)).unwrap_or_default()
    }

    /// As in Wasm, no route stays chosen by a value that the client gave and the filter has replaced.
    fn change_request_header(&self, name: &str, value: Option<&str>) {
        self.ask(|envoy| {
            envoy.set_header(Headers::Request, name, value);
            if name != TICKET {
                envoy.choose_route_again();
            }
        });
    }

    fn put_off(&self, act: Act) {
        self.put_off.borrow_mut().extend(self.current.borrow().clone().map(|one| (one, act)));
    }

    fn define(&self, name: &str, is_gauge: bool) -> Option<MetricId> {
        let plugin = self.plugin.upgrade()?;
        let (mut all, mut own) = (plugin.metrics.lock(), self.metrics.borrow_mut());
        if !all.iter().any(|(known, _)| known == name) {
            all.push((name.into(), Metric { id: plugin.envoy.define(name, is_gauge)?, is_gauge }));
        }
        own.push(all.iter().find(|(known, _)| known == name)?.1);
        (own.len() - 1).try_into().ok()
    }
}

impl Host for Rc<NativeHost> {
    type Pairs = Texts;

    fn now(&self) -> Millis {
        alarm::now()
    }

    fn random_seed(&self) -> u64 {
        RandomState::new().hash_one(0)
    }

    fn warn(&self, message: &str) {
        abi::log(Level::Warn, message);
    }

    fn set_ticking(&self, _: bool) {}

    fn define_counter(&self, name: &str) -> Option<MetricId> {
        self.define(name, false)
    }

    fn define_gauge(&self, name: &str) -> Option<MetricId> {
        self.define(name, true)
    }

    fn add_to_metric(&self, metric: MetricId, amount: i64) {
        if let Some(&Metric { id, is_gauge }) = self.metrics.borrow().get(metric as usize) {
            if is_gauge {
                GAUGE.fetch_add(amount, Relaxed);
            }
            self.ask(|envoy| envoy.add_to_metric(id, is_gauge, amount));
        }
    }

    fn read_metric(&self, _: MetricId) -> u64 {
        GAUGE.load(Relaxed).try_into().unwrap_or(0)
    }

    fn call(&self, call: &Call) -> Option<CallId> {
        let cluster = match call.cluster {
            Cluster::Usual => &self.coordinator.cluster,
            Cluster::Fallback => self.coordinator.fallback_cluster.as_ref()?,
        };
        let path = ["/", SERVICE, "/", call.method].concat();
        let deadline = format_grpc_timeout(call.timeout);
        let own = [
            (":method", "POST"),
            (":path", &path),
            (":authority", self.coordinator.authority()),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
            (GRPC_TIMEOUT, &deadline),
        ];
        let metadata = call.metadata.iter().map(|(name, value)| (*name, &value[..]));
        let own = own.into_iter().map(|(name, value)| (name, value.as_bytes()));
        let headers: Vec<_> = own.chain(metadata).collect();
        let size = u32::try_from(call.message.len()).ok()?.to_be_bytes();
        let body = [&[0], &size[..], call.message].concat();
        let callout = Callout { cluster, headers: &headers, body: &body, timeout: call.timeout };
        let number = match call.request {
            Some(id) => {
                let stream = self.stream(id)?;
                stream.has_called.set(true);
                stream.envoy.call(&callout)?
            }
            None => self.plugin.upgrade()?.envoy.call(&callout)?,
        };
        self.last_call.set(self.last_call.get().wrapping_add(1));
        self.calls.borrow_mut().insert((call.request, number), self.last_call.get());
        Some(self.last_call.get())
    }

    /// The worker cancels a call only as its request ends, and Envoy then does so by itself.
    fn cancel_call(&self, _: CallId) {}

    fn enter(&self, stream: StreamId) -> bool {
        self.stream(stream).map(|stream| self.current.replace(Some(stream))).is_some()
    }

    fn request_headers(&self) -> Texts {
        self.ask(|envoy| envoy.headers(Headers::Request))
    }

    fn route_metadata(&self) -> Texts {
        self.ask(|envoy| envoy.route_metadata("rouse"))
    }

    /// `Plugin::new` refuses a config that asks for it.
    fn virtual_host_metadata(&self) -> Texts {
        Texts::default()
    }

    fn leads_to_a_cluster(&self) -> bool {
        self.ask(Filter::has_cluster)
    }

    fn body_progress(&self) -> BodyProgress {
        let is_complete = self.current.borrow().as_ref().is_some_and(|it| it.has_whole_body.get());
        BodyProgress { bytes: self.ask(Filter::buffered_bytes) as u64, is_complete }
    }

    fn connection_id(&self) -> Option<u64> {
        self.ask(Filter::connection_id)
    }

    fn set_request_header(&self, name: &str, value: &str) {
        self.change_request_header(name, Some(value));
    }

    fn remove_request_header(&self, name: &str) {
        self.change_request_header(name, None);
    }

    #[inline(never)]
    fn set_state(&self, name: &str, value: &str) {
        self.ask(|envoy| envoy.set_text_state(&["wasm.", name].concat(), value));
    }

    fn set_upstream(&self, target: &Target) -> bool {
        let mut states = target.filter_state.iter();
        self.ask(|envoy| states.all(|state| envoy.set_typed_state(state.key, &state.value)))
    }

    fn resume(&self) {
        self.put_off(Act::Resume);
    }

    fn refuse(&self, refusal: &Refusal, details: &str) {
        self.put_off(Act::Refuse(refusal.clone(), details.into()));
    }

    fn response_headers(&self) -> Texts {
        self.ask(|envoy| envoy.headers(Headers::Response))
    }

    fn set_response_header(&self, name: &str, value: &str) {
        self.ask(|envoy| envoy.set_header(Headers::Response, name, Some(value)));
    }

    fn resume_response(&self) {
        self.put_off(Act::ResumeResponse);
    }

    fn could_not_connect(&self) -> bool {
        self.ask(Filter::response_flags) & u64::from(CONNECT_FAILURE_FLAG) != 0
    }
}
