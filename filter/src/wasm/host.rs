//! This module implements `Host` with proxy-wasm host calls. Where a call's result is dropped, the
//! call fails only for a request that has ended, and then there is nothing left to do.

use std::time::Duration;

use proxy_wasm::{
    hostcalls,
    types::{BufferType, LogLevel, MapType, MetricType},
};
use rouse_proto::{SERVICE, filter_config::CoordinatorClusters};

use super::abi;
use crate::{
    Millis,
    cache::{FilterStateEntry, RouteTarget},
    host::{
        BodyProgress, CallId, CoordinatorCluster, GrpcCall, Host, MetricId, ProbeCall, StreamId,
    },
    local_reply::LocalReply,
    tunnels::Sender,
    wire::{self, CONNECT_FAILURE_FLAG, Serialized},
};

const TICK: Duration = Duration::from_millis(10);

/// The `Host` of the Wasm build. It keeps the coordinators' clusters in the encoded form that a
/// gRPC call takes.
pub struct WasmHost {
    usual_service: String,
    fallback_service: Option<String>,
}

impl WasmHost {
    /// Makes the host. Fails with a message for users if a cluster's name cannot be encoded.
    pub fn new(coordinator: &CoordinatorClusters) -> Result<Self, String> {
        let (usual_service, fallback_service) = wire::grpc_services(coordinator)?;
        Ok(Self { usual_service, fallback_service })
    }
}

impl Host for WasmHost {
    type Pairs = Serialized;

    fn now(&self) -> Millis {
        abi::now()
    }

    fn random_seed(&self) -> u64 {
        abi::random_seed()
    }

    fn warn(&self, message: &str) {
        abi::log(LogLevel::Warn, message);
    }

    fn warn_once(&self, message: &str) {
        // Envoy's threads share this data. A write that names a wrong version fails if the key is
        // there already, and otherwise adds it.
        if hostcalls::set_shared_data(message, Some(&[]), Some(u32::MAX)).is_ok() {
            self.warn(message);
        }
    }

    fn set_ticking(&self, is_on: bool) {
        let _ = hostcalls::set_tick_period(if is_on { TICK } else { Duration::ZERO });
    }

    fn sees_bodies(&self) -> bool {
        abi::sees_bodies()
    }

    fn define_counter(&self, name: &str) -> Option<MetricId> {
        hostcalls::define_metric(MetricType::Counter, name).ok()
    }

    fn define_gauge(&self, name: &str) -> Option<MetricId> {
        hostcalls::define_metric(MetricType::Gauge, name).ok()
    }

    fn add_to_metric(&self, metric: MetricId, amount: i64) {
        // Envoy refuses an increment of 0.
        if amount != 0 {
            let _ = hostcalls::increment_metric(metric, amount);
        }
    }

    fn read_metric(&self, metric: MetricId) -> u64 {
        hostcalls::get_metric(metric).unwrap_or(0)
    }

    fn call(&self, call: &GrpcCall) -> Option<CallId> {
        let service = match call.cluster {
            CoordinatorCluster::Usual => &self.usual_service,
            CoordinatorCluster::Fallback => self.fallback_service.as_ref()?,
        };
        let metadata = call.metadata.iter().map(|(name, value)| (*name, &value[..])).collect();
        let (message, timeout) = (Some(call.message), Duration::from_millis(call.timeout));
        hostcalls::dispatch_grpc_call(service, SERVICE, call.method, metadata, message, timeout)
            .ok()
    }

    fn cancel_call(&self, call: CallId) {
        abi::cancel_call(call);
    }

    fn probe(&self, &ProbeCall { cluster, headers, timeout, .. }: &ProbeCall) -> Option<CallId> {
        let timeout = Duration::from_millis(timeout);
        hostcalls::dispatch_http_call(cluster, headers.to_vec(), None, Vec::new(), timeout).ok()
    }

    fn enter(&self, stream: StreamId) -> bool {
        hostcalls::set_effective_context(stream).is_ok()
    }

    fn request_headers(&self) -> Serialized {
        Serialized(abi::header_map(MapType::HttpRequestHeaders))
    }

    fn route_metadata(&self) -> Serialized {
        Serialized(abi::property(b"xds\0route_metadata\0filter_metadata\0rouse"))
    }

    fn virtual_host_metadata(&self) -> Serialized {
        Serialized(abi::property(b"xds\0virtual_host_metadata\0filter_metadata\0rouse"))
    }

    fn route_resource(&self) -> Vec<u8> {
        abi::property(b"xds\0route_metadata\0filter_metadata\0envoy-gateway\0resources\x000")
    }

    fn route_name(&self) -> Vec<u8> {
        abi::property(b"xds\0route_name")
    }

    fn cluster_name(&self) -> Vec<u8> {
        abi::property(b"xds\0cluster_name")
    }

    fn body_progress(&self) -> BodyProgress {
        let size = abi::property(b"request\0size").first_chunk().copied().unwrap_or_default();
        // A request has a duration once its last byte has come.
        let is_complete = !abi::property(b"request\0duration").is_empty();
        BodyProgress { bytes: u64::from_le_bytes(size), is_complete }
    }

    fn body_part(&self, sender: Sender, offset: usize, length: usize) -> Vec<u8> {
        let body = match sender {
            Sender::Client => BufferType::HttpRequestBody,
            Sender::Actor => BufferType::HttpResponseBody,
        };
        hostcalls::get_buffer(body, offset, length).ok().flatten().unwrap_or_default()
    }

    fn connection_id(&self) -> Option<u64> {
        abi::property(b"connection_id").first_chunk().copied().map(u64::from_le_bytes)
    }

    fn client_address(&self) -> String {
        String::from_utf8(abi::property(b"source\0address")).unwrap_or_default()
    }

    fn set_request_header(&self, name: &str, value: &str) {
        let _ = hostcalls::set_map_value(MapType::HttpRequestHeaders, name, Some(value));
    }

    fn remove_request_header(&self, name: &str) {
        let _ = hostcalls::remove_map_value(MapType::HttpRequestHeaders, name);
    }

    fn set_state(&self, name: &str, value: &str) {
        let _ = hostcalls::set_property(vec![name], Some(value.as_bytes()));
    }

    fn set_upstream(&self, target: &RouteTarget) -> bool {
        let set = |state: &FilterStateEntry| {
            hostcalls::call_foreign_function("set_envoy_filter_state", Some(&state.encoded))
        };
        target.filter_state.iter().all(|state| set(state).is_ok())
    }

    fn resume(&self) {
        let _ = hostcalls::resume_http_request();
    }

    fn refuse(&self, reply: &LocalReply, details: &str) {
        abi::send_refusal(reply, details);
    }

    fn response_headers(&self) -> Serialized {
        Serialized(abi::header_map(MapType::HttpResponseHeaders))
    }

    fn set_response_header(&self, name: &str, value: &str) {
        let _ = hostcalls::set_map_value(MapType::HttpResponseHeaders, name, Some(value));
    }

    fn resume_response(&self) {
        let _ = hostcalls::resume_http_response();
    }

    fn could_not_connect(&self) -> bool {
        let flags = abi::property(b"response\0flags");
        flags.first().is_some_and(|low_byte| low_byte & CONNECT_FAILURE_FLAG != 0)
    }
}
