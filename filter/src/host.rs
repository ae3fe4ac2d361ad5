//! What a worker needs from Envoy. Nothing here decides anything.

use crate::{Millis, cache::Target, refusal::Refusal};

pub type StreamId = u32;
pub type CallId = u32;
pub type MetricId = u32;

/// Header names and values, or the keys and values of route metadata.
pub trait Pairs {
    fn pairs(&self) -> impl Iterator<Item = (&[u8], &[u8])>;

    fn is_empty(&self) -> bool {
        self.pairs().next().is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cluster {
    Usual,
    Fallback,
}

pub struct Call<'a> {
    pub cluster: Cluster,
    /// The one that it is for, and may end with.
    pub request: Option<StreamId>,
    pub method: &'static str,
    pub message: &'a [u8],
    pub metadata: &'a [(&'static str, Vec<u8>)],
    pub timeout: Millis,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BodyProgress {
    pub bytes: u64,
    pub is_complete: bool,
}

/// No method calls back into the worker.
pub trait Host {
    type Pairs: Pairs;

    fn now(&self) -> Millis;
    fn random_seed(&self) -> u64;
    fn warn(&self, message: &str);
    /// While it is on, the worker's `on_tick` runs about every 10 ms. A host may instead run the
    /// parts of that by itself, when each is due.
    fn set_ticking(&self, is_on: bool);

    fn define_counter(&self, name: &str) -> Option<MetricId>;
    /// All the workers of an Envoy share its value.
    fn define_gauge(&self, name: &str) -> Option<MetricId>;
    fn add_to_metric(&self, metric: MetricId, amount: i64);
    fn read_metric(&self, metric: MetricId) -> u64;

    /// `None` if Envoy turned it down at once: no such cluster, or no healthy host in it.
    fn call(&self, call: &Call) -> Option<CallId>;
    fn cancel_call(&self, call: CallId);

    /// Makes a request the current one, which all the methods below are about. In a request's own
    /// callbacks it is current already. `false` if it has ended.
    fn enter(&self, stream: StreamId) -> bool;
    fn request_headers(&self) -> Self::Pairs;
    fn route_metadata(&self) -> Self::Pairs;
    fn virtual_host_metadata(&self) -> Self::Pairs;
    /// Not if Envoy is going to answer by itself: with a direct response, a redirect or a 404.
    fn leads_to_a_cluster(&self) -> bool;
    fn body_progress(&self) -> BodyProgress;
    /// Returns Envoy's number for the client's connection, which no other connection ever has.
    fn connection_id(&self) -> Option<u64>;
    fn set_request_header(&self, name: &str, value: &str);
    fn remove_request_header(&self, name: &str);
    /// For the rest of Envoy to read, as `wasm.NAME` in filter state.
    fn set_state(&self, name: &str, value: &str);
    /// `false` if this Envoy cannot do that.
    fn set_upstream(&self, target: &Target) -> bool;
    fn resume(&self);
    /// `details` shows in Envoy's access log.
    fn refuse(&self, refusal: &Refusal, details: &str);

    fn response_headers(&self) -> Self::Pairs;
    fn set_response_header(&self, name: &str, value: &str);
    /// Lets a response end, after the worker has answered its headers with `Flow::Linger`.
    fn resume_response(&self);
    fn could_not_connect(&self) -> bool;
}
