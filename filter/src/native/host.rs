//! This module implements `Host` with the callbacks that Envoy offers a dynamic module.
//!
//! Envoy resumes or answers a request at once, and calls further hooks while it does so. `Host`
//! must not call back into the worker, so those actions are only queued here, and `WorkerThread`
//! runs them once the worker has returned.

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

use rouse_proto::{SERVICE, filter_config::CoordinatorClusters};
use slab::Slab;

use super::{
    abi::{self, Callout, EnvoyFilterHandle, HeaderMapKind, Level},
    packed_pairs::PackedPairs,
    plugin::{EnvoyMetric, Plugin},
    stream::NativeStream,
    timer,
};
use crate::{
    Millis,
    cache::RouteTarget,
    headers::{GRPC_TIMEOUT, REPLAY, TARGET},
    hold::format_grpc_timeout,
    host::{
        BodyProgress, CallId, CoordinatorCluster, GrpcCall, Host, MetricId, ProbeCall, StreamId,
    },
    local_reply::LocalReply,
    tunnels::Sender,
    wire::CONNECT_FAILURE_FLAG,
};

/// The value of the filter's one gauge, which Envoy does not let a module read.
static GAUGE: AtomicI64 = AtomicI64::new(0);

/// The `Host` of one worker in the native module.
pub struct NativeHost {
    plugin: Weak<Plugin>,
    coordinator: CoordinatorClusters,
    /// The open requests on this thread, each at the index that is its `StreamId`.
    pub streams: RefCell<Slab<Rc<NativeStream>>>,
    /// The request that the `Host` methods act on, while the worker is running.
    pub current: RefCell<Option<Rc<NativeStream>>>,
    /// The worker's id for each call under way. The key is the request that made the call, or
    /// `None` for the config, with Envoy's number for the call there.
    pub calls: RefCell<BTreeMap<(Option<StreamId>, u64), CallId>>,
    last_call: Cell<CallId>,
    /// The actions to run once the worker has returned, each with its request.
    pub deferred: RefCell<Vec<(Rc<NativeStream>, DeferredAction)>>,
    /// The metrics that the worker has defined, each at the index that is its `MetricId`.
    metrics: RefCell<Vec<EnvoyMetric>>,
}

/// An action on a request that has to wait until the worker has returned.
pub enum DeferredAction {
    /// The paused request goes on.
    Resume,
    /// The request gets this reply, with these details for the access log.
    Refuse(LocalReply, String),
    /// The delayed answer to an upload goes on.
    ResumeResponse,
}

impl NativeHost {
    /// Makes a host that has no requests yet. It does not keep the plugin alive.
    pub fn new(plugin: &Arc<Plugin>, coordinator: &CoordinatorClusters) -> Self {
        Self {
            plugin: Arc::downgrade(plugin),
            coordinator: coordinator.clone(),
            streams: RefCell::default(),
            current: RefCell::default(),
            calls: RefCell::default(),
            last_call: Cell::default(),
            deferred: RefCell::default(),
            metrics: RefCell::default(),
        }
    }

    /// Returns an open request, or `None` if it has ended.
    pub fn stream(&self, id: StreamId) -> Option<Rc<NativeStream>> {
        self.streams.borrow().get(id as usize).cloned()
    }

    /// Runs `call` on Envoy's side of the current request. Returns the default if no request is
    /// current.
    fn with_envoy<T: Default>(&self, call: impl FnOnce(&EnvoyFilterHandle) -> T) -> T {
        self.current.borrow().as_ref().map(|stream| call(&stream.envoy)).unwrap_or_default()
    }

    /// Sets or removes a request header, and has Envoy choose the route again. As in Wasm, no route
    /// stays chosen by a value that the client gave and the filter has replaced.
    fn change_request_header(&self, name: &str, value: Option<&str>) {
        self.with_envoy(|envoy| {
            envoy.set_header(HeaderMapKind::Request, name, value);
            if name != REPLAY && name != TARGET {
                envoy.choose_route_again();
            }
        });
    }

    /// Sends a callout through a request, or else through the config, and gives it an id.
    fn send(&self, callout: &Callout, request: Option<StreamId>) -> Option<CallId> {
        let number = match request {
            Some(id) => {
                let stream = self.stream(id)?;
                stream.has_called.set(true);
                stream.envoy.call(callout)?
            }
            None => self.plugin.upgrade()?.envoy.call(callout)?,
        };
        self.last_call.set(self.last_call.get().wrapping_add(1));
        self.calls.borrow_mut().insert((request, number), self.last_call.get());
        Some(self.last_call.get())
    }

    fn defer(&self, action: DeferredAction) {
        self.deferred.borrow_mut().extend(self.current.borrow().clone().map(|one| (one, action)));
    }

    /// Gives the worker an id for a metric. Only the plugin's first worker defines the metric in
    /// Envoy, and the others find it by name.
    fn define(&self, name: &str, is_gauge: bool) -> Option<MetricId> {
        let plugin = self.plugin.upgrade()?;
        let (mut all, mut own) = (plugin.metrics.lock(), self.metrics.borrow_mut());
        if !all.iter().any(|(known, _)| known == name) {
            let id = plugin.envoy.define(name, is_gauge)?;
            all.push((name.into(), EnvoyMetric { id, is_gauge }));
        }
        own.push(all.iter().find(|(known, _)| known == name)?.1);
        (own.len() - 1).try_into().ok()
    }
}

impl Host for Rc<NativeHost> {
    type Pairs = PackedPairs;

    fn now(&self) -> Millis {
        timer::now()
    }

    fn random_seed(&self) -> u64 {
        RandomState::new().hash_one(0)
    }

    fn warn(&self, message: &str) {
        abi::log(Level::Warn, message);
    }

    /// Writes the warning. Only `name_by: route` has any such, and `Plugin::new` refuses that.
    fn warn_once(&self, message: &str) {
        self.warn(message);
    }

    fn set_ticking(&self, _: bool) {}

    fn sees_bodies(&self) -> bool {
        true
    }

    fn define_counter(&self, name: &str) -> Option<MetricId> {
        self.define(name, false)
    }

    fn define_gauge(&self, name: &str) -> Option<MetricId> {
        self.define(name, true)
    }

    fn add_to_metric(&self, metric: MetricId, amount: i64) {
        if let Some(&EnvoyMetric { id, is_gauge }) = self.metrics.borrow().get(metric as usize) {
            if is_gauge {
                GAUGE.fetch_add(amount, Relaxed);
            }
            self.with_envoy(|envoy| envoy.add_to_metric(id, is_gauge, amount));
        }
    }

    fn read_metric(&self, _: MetricId) -> u64 {
        GAUGE.load(Relaxed).try_into().unwrap_or(0)
    }

    fn call(&self, call: &GrpcCall) -> Option<CallId> {
        let cluster = match call.cluster {
            CoordinatorCluster::Usual => &self.coordinator.cluster,
            CoordinatorCluster::Fallback => self.coordinator.fallback_cluster.as_ref()?,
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
        self.send(&callout, call.request)
    }

    fn probe(
        &self,
        &ProbeCall { cluster, request, headers, timeout }: &ProbeCall,
    ) -> Option<CallId> {
        let headers: Vec<_> =
            headers.iter().map(|(name, value)| (*name, value.as_bytes())).collect();
        self.send(&Callout { cluster, headers: &headers, body: &[], timeout }, Some(request))
    }

    /// Does nothing. Envoy cancels a call by itself when its request ends, and until then the worker
    /// ignores its answer.
    fn cancel_call(&self, _: CallId) {}

    fn enter(&self, stream: StreamId) -> bool {
        self.stream(stream).map(|stream| self.current.replace(Some(stream))).is_some()
    }

    fn request_headers(&self) -> PackedPairs {
        self.with_envoy(|envoy| envoy.headers(HeaderMapKind::Request))
    }

    fn route_metadata(&self) -> PackedPairs {
        self.with_envoy(|envoy| envoy.route_metadata("rouse"))
    }

    /// Returns nothing, since Envoy hides this metadata from a module. `Plugin::new` refuses a
    /// config that asks for it.
    fn virtual_host_metadata(&self) -> PackedPairs {
        PackedPairs::default()
    }

    /// Returns nothing, since a module cannot read nested metadata. `Plugin::new` refuses a config
    /// that needs it.
    fn route_resource(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Returns nothing, since only `name_by: route` needs it, which `Plugin::new` refuses.
    fn route_name(&self) -> Vec<u8> {
        Vec::new()
    }

    fn cluster_name(&self) -> Vec<u8> {
        self.with_envoy(EnvoyFilterHandle::cluster_name)
    }

    fn body_progress(&self) -> BodyProgress {
        let is_complete = self.current.borrow().as_ref().is_some_and(|it| it.has_whole_body.get());
        let bytes = self.with_envoy(EnvoyFilterHandle::buffered_bytes) as u64;
        BodyProgress { bytes, is_complete }
    }

    fn body_part(&self, sender: Sender, offset: usize, length: usize) -> Vec<u8> {
        self.with_envoy(|envoy| envoy.received_part(sender, offset, length))
    }

    fn connection_id(&self) -> Option<u64> {
        self.with_envoy(EnvoyFilterHandle::connection_id)
    }

    fn client_address(&self) -> String {
        self.with_envoy(EnvoyFilterHandle::source_address)
    }

    fn set_request_header(&self, name: &str, value: &str) {
        self.change_request_header(name, Some(value));
    }

    fn remove_request_header(&self, name: &str) {
        self.change_request_header(name, None);
    }

    #[inline(never)]
    fn set_state(&self, name: &str, value: &str) {
        self.with_envoy(|envoy| envoy.set_text_state(&["wasm.", name].concat(), value));
    }

    fn set_upstream(&self, target: &RouteTarget) -> bool {
        let mut states = target.filter_state.iter();
        self.with_envoy(|envoy| states.all(|state| envoy.set_typed_state(state.key, &state.value)))
    }

    fn resume(&self) {
        self.defer(DeferredAction::Resume);
    }

    fn refuse(&self, reply: &LocalReply, details: &str) {
        self.defer(DeferredAction::Refuse(reply.clone(), details.into()));
    }

    fn response_headers(&self) -> PackedPairs {
        self.with_envoy(|envoy| envoy.headers(HeaderMapKind::Response))
    }

    fn set_response_header(&self, name: &str, value: &str) {
        self.with_envoy(|envoy| envoy.set_header(HeaderMapKind::Response, name, Some(value)));
    }

    fn resume_response(&self) {
        self.defer(DeferredAction::ResumeResponse);
    }

    fn could_not_connect(&self) -> bool {
        self.with_envoy(EnvoyFilterHandle::response_flags) & u64::from(CONNECT_FAILURE_FLAG) != 0
    }
}
