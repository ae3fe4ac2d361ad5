//! This module defines [`Host`], the trait through which a worker does everything that involves
//! Envoy. The `wasm` and `native` modules implement it, and so does the tests' mock. An
//! implementation decides nothing by itself.

use crate::{Millis, cache::RouteTarget, local_reply::LocalReply, tunnels::Sender};

/// The host's number for an open request. It may be used again once the request has ended.
pub type StreamId = u32;
/// The host's number for a gRPC call or a probe that is under way.
pub type CallId = u32;
/// The host's number for a counter or a gauge.
pub type MetricId = u32;

/// A copy of a list of header names and values, or of the keys and values of route metadata.
pub trait Pairs {
    /// Returns each name with its value. A name may occur more than once.
    fn pairs(&self) -> impl Iterator<Item = (&[u8], &[u8])>;

    /// Returns whether the list has no pairs.
    fn is_empty(&self) -> bool {
        self.pairs().next().is_none()
    }
}

/// Which of the configured Envoy clusters a call to a coordinator goes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CoordinatorCluster {
    /// The cluster that the key `coordinator.cluster` names.
    Usual,
    /// The cluster that `coordinator.fallback_cluster` names, for when the usual one takes no
    /// calls.
    Fallback,
}

/// A unary gRPC call to a coordinator.
pub struct GrpcCall<'a> {
    /// The cluster to send the call through.
    pub cluster: CoordinatorCluster,
    /// The request that the call is made for, if any. The host may end the call with that request.
    pub request: Option<StreamId>,
    /// The name of a method of `rouse.v1.Coordinator`, like `Wake`.
    pub method: &'static str,
    /// The encoded protobuf message, with no gRPC framing.
    pub message: &'a [u8],
    /// The gRPC metadata to send with the call.
    pub metadata: &'a [(&'static str, Vec<u8>)],
    /// The time after which the call fails, which is also sent as its `grpc-timeout`.
    pub timeout: Millis,
}

/// An HTTP request with no body, which shows whether a cluster leads to an actor.
pub struct ProbeCall<'a> {
    /// The name of the cluster to send the probe through.
    pub cluster: &'a str,
    /// A request that waits for the probe. The host may end the probe with that request.
    pub request: StreamId,
    /// The probe's headers, including `:method`, `:path` and `:authority`.
    pub headers: &'a [(&'a str, &'a str)],
    /// The time after which the probe fails.
    pub timeout: Millis,
}

/// How much of a request's body Envoy has received.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BodyProgress {
    /// The number of bytes so far.
    pub bytes: u64,
    /// Whether the body has ended.
    pub is_complete: bool,
}

/// The services that a worker needs from Envoy. No method calls back into the worker.
pub trait Host {
    /// The form in which this host returns headers and metadata.
    type Pairs: Pairs;

    /// Returns the time on a monotonic clock that all the workers of an Envoy share.
    fn now(&self) -> Millis;
    /// Returns a random number that clients cannot predict.
    fn random_seed(&self) -> u64;
    /// Writes a warning to Envoy's log.
    fn warn(&self, message: &str);
    /// Writes a warning to Envoy's log, unless one of its threads has written the same one before.
    fn warn_once(&self, message: &str);
    /// Turns the tick on or off. While it is on, the host runs the worker's `on_tick` about every
    /// 10 ms. A host may instead run the parts of `on_tick` by itself, when each is due.
    fn set_ticking(&self, is_on: bool);
    /// Returns whether Envoy gives this build of the filter the bodies that pass.
    fn sees_bodies(&self) -> bool;

    /// Defines a counter in Envoy's stats. Returns `None` if Envoy refuses it.
    fn define_counter(&self, name: &str) -> Option<MetricId>;
    /// Defines a gauge, whose value all the workers of an Envoy share. Returns `None` if Envoy
    /// refuses it.
    fn define_gauge(&self, name: &str) -> Option<MetricId>;
    /// Adds to a counter or a gauge. The amount may be negative only for a gauge.
    fn add_to_metric(&self, metric: MetricId, amount: i64);
    /// Returns the value of a gauge.
    fn read_metric(&self, metric: MetricId) -> u64;

    /// Starts a call, whose result the host later passes to the worker's `on_answer`. Returns
    /// `None` if Envoy turns the call down at once, because there is no such cluster or no healthy
    /// host in it.
    fn call(&self, call: &GrpcCall) -> Option<CallId>;
    /// Cancels a call whose request no longer waits for it.
    fn cancel_call(&self, call: CallId);
    /// Sends a probe, whose result the host later passes to the worker's `on_probe_answer`. Returns
    /// `None` if Envoy turns it down at once, as it does while the cluster has no endpoint.
    fn probe(&self, probe: &ProbeCall) -> Option<CallId>;

    /// Makes a request the current one, which is the request that all the methods below act on. In
    /// a request's own callbacks it is current already. Returns `false` if the request has ended.
    fn enter(&self, stream: StreamId) -> bool;
    /// Returns a copy of the request's headers, including the pseudo-headers.
    fn request_headers(&self) -> Self::Pairs;
    /// Returns what the request's Envoy route has under `filter_metadata.rouse`.
    fn route_metadata(&self) -> Self::Pairs;
    /// Returns what the request's virtual host has under `filter_metadata.rouse`.
    fn virtual_host_metadata(&self) -> Self::Pairs;
    /// Returns Envoy Gateway's description of the HTTPRoute that the request's route was made from,
    /// in the format that `wire::pairs` reads. It is empty for any other route.
    fn route_resource(&self) -> Vec<u8>;
    /// Returns the name of the request's route, which may be empty.
    fn route_name(&self) -> Vec<u8>;
    /// Returns the name of the cluster that the request's route leads to. It is empty if Envoy is
    /// going to answer by itself, with a direct response, a redirect or a 404.
    fn cluster_name(&self) -> Vec<u8>;
    /// Returns how much of the request's body has arrived.
    fn body_progress(&self) -> BodyProgress;
    /// Returns a copy of `length` bytes at `offset`, in the part of a body that is passing just now.
    fn body_part(&self, sender: Sender, offset: usize, length: usize) -> Vec<u8>;
    /// Returns Envoy's number for the client's connection, which no other connection ever has.
    fn connection_id(&self) -> Option<u64>;
    /// Returns the client's address as `IP:port`, or an empty text if Envoy gives none. Behind trusted
    /// proxies, it is the address that those have passed on.
    fn client_address(&self) -> String;
    /// Sets a request header, in place of any values that it had.
    fn set_request_header(&self, name: &str, value: &str);
    /// Removes every value of a request header.
    fn remove_request_header(&self, name: &str);
    /// Sets the filter state `wasm.NAME`, for the rest of Envoy to read.
    fn set_state(&self, name: &str, value: &str);
    /// Sets the filter state that sends the request to the target. Returns `false` if this Envoy
    /// cannot do that.
    fn set_upstream(&self, target: &RouteTarget) -> bool;
    /// Lets a paused request go on to the next filter.
    fn resume(&self);
    /// Answers the request with the filter's own reply. `details` shows in Envoy's access log.
    fn refuse(&self, reply: &LocalReply, details: &str);

    /// Returns a copy of the response's headers, including `:status`.
    fn response_headers(&self) -> Self::Pairs;
    /// Sets a response header, in place of any values that it had.
    fn set_response_header(&self, name: &str, value: &str);
    /// Lets a response end, after the worker has answered its headers with `Flow::Linger`.
    fn resume_response(&self);
    /// Returns whether Envoy has flagged the response as a failure to connect upstream.
    fn could_not_connect(&self) -> bool;
}
