//! This module is a mock `Host`, which only records what the worker tells it, and a driver through
//! which tests send the worker requests, answers and ticks.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use prost::Message;
use rouse_proto::v1::{
    PeekResponse, Presence, ReportRequest, ReportResponse, ReviewTunnelsRequest,
    ReviewTunnelsResponse, TunnelRule, WakeRequest, WakeResponse, wake_response::Outcome,
};

use super::{Millis, NOW, Value, parse_config};
use crate::{
    cache::RouteTarget,
    host::{
        BodyProgress, CallId, CoordinatorCluster, GrpcCall, Host, MetricId, Pairs, ProbeCall,
        StreamId,
    },
    local_reply::LocalReply,
    tunnels::Sender,
    worker::{Deployments, Flow, SharedState, Worker},
};

thread_local! {
    static DEPLOYMENTS: Deployments = Deployments::default();
}

pub type Headers = BTreeMap<String, String>;

impl Pairs for Headers {
    fn pairs(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes()))
    }
}

pub fn headers(pairs: &[(&str, &str)]) -> Headers {
    pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
}

#[derive(Clone, Debug, Default)]
pub struct MockStream {
    pub request: Headers,
    pub response: Headers,
    pub state: Headers,
    pub body: BodyProgress,
    pub upstream: Option<(String, Vec<u8>)>,
    /// The values of all the filter state that chooses the connection.
    pub upstream_state: Vec<String>,
    pub is_paused: bool,
    pub is_lingering: bool,
    pub refusal: Option<String>,
    pub answer: Option<(u16, Headers, String)>,
}

#[derive(Clone, Debug)]
pub struct SentCall {
    pub id: CallId,
    pub cluster: CoordinatorCluster,
    pub method: &'static str,
    pub message: WakeRequest,
    pub timeout: Millis,
    /// The request that was current when the call was made.
    pub stream: Option<StreamId>,
}

#[derive(Default)]
pub struct MockRecord {
    pub now: Millis,
    pub is_ticking: bool,
    /// The connection that the next request comes on.
    pub connection: u64,
    /// The address that the next request comes from.
    pub client_address: String,
    pub streams: BTreeMap<StreamId, MockStream>,
    pub route_metadata: Headers,
    /// The cluster that every route leads to, which is none if this is empty.
    pub cluster: String,
    pub route_name: String,
    pub route_resource: Vec<u8>,
    /// The probes that have not been answered yet, each with its cluster and its headers.
    pub probes: Vec<(CallId, String, Headers)>,
    pub calls: Vec<SentCall>,
    /// The reports that have not been answered yet.
    pub reports: Vec<(CallId, ReportRequest)>,
    /// The calls to `AwaitRecall` that have not been answered yet.
    pub recall_waits: Vec<CallId>,
    /// The reviews of tunnels that have not been answered yet.
    pub reviews: Vec<(CallId, ReviewTunnelsRequest)>,
    /// The part of a body that is passing.
    passing: Vec<u8>,
    pub clusters_down: Vec<CoordinatorCluster>,
    pub metrics: Vec<(String, i64)>,
    pub warnings: Vec<String>,
    current: Option<StreamId>,
    last_id: u32,
}

#[derive(Clone)]
pub struct Mock(Rc<RefCell<MockRecord>>);

impl Mock {
    fn current<T>(&self, act: impl FnOnce(&mut MockStream) -> T) -> T {
        let record = &mut *self.0.borrow_mut();
        act(record.streams.get_mut(&record.current.unwrap()).unwrap())
    }
}

impl Host for Mock {
    type Pairs = Headers;

    fn now(&self) -> Millis {
        self.0.borrow().now
    }

    fn random_seed(&self) -> u64 {
        0
    }

    fn warn(&self, message: &str) {
        self.0.borrow_mut().warnings.push(message.into());
    }

    fn warn_once(&self, message: &str) {
        self.warn(message);
    }

    fn set_ticking(&self, is_on: bool) {
        self.0.borrow_mut().is_ticking = is_on;
    }

    fn sees_bodies(&self) -> bool {
        true
    }

    fn define_counter(&self, name: &str) -> Option<MetricId> {
        let metrics = &mut self.0.borrow_mut().metrics;
        metrics.push((name.into(), 0));
        Some(metrics.len() as u32 - 1)
    }

    fn define_gauge(&self, name: &str) -> Option<MetricId> {
        self.define_counter(name)
    }

    fn add_to_metric(&self, metric: MetricId, amount: i64) {
        self.0.borrow_mut().metrics[metric as usize].1 += amount;
    }

    fn read_metric(&self, metric: MetricId) -> u64 {
        self.0.borrow().metrics[metric as usize].1.try_into().unwrap()
    }

    fn call(
        &self,
        &GrpcCall { cluster, method, message, timeout, .. }: &GrpcCall,
    ) -> Option<CallId> {
        let record = &mut *self.0.borrow_mut();
        if record.clusters_down.contains(&cluster) {
            return None;
        }
        record.last_id += 1;
        if method == "Report" {
            record.reports.push((record.last_id, ReportRequest::decode(message).unwrap()));
            return Some(record.last_id);
        }
        if method == "AwaitRecall" {
            record.recall_waits.push(record.last_id);
            return Some(record.last_id);
        }
        if method == "ReviewTunnels" {
            record.reviews.push((record.last_id, ReviewTunnelsRequest::decode(message).unwrap()));
            return Some(record.last_id);
        }
        let message = if method == "Resolve" { &[] } else { message };
        let (id, message) = (record.last_id, WakeRequest::decode(message).unwrap());
        record.calls.push(SentCall {
            id,
            cluster,
            method,
            message,
            timeout,
            stream: record.current,
        });
        Some(id)
    }

    fn cancel_call(&self, call: CallId) {
        self.0.borrow_mut().calls.retain(|sent| sent.id != call);
    }

    fn probe(&self, probe: &ProbeCall) -> Option<CallId> {
        let record = &mut *self.0.borrow_mut();
        record.last_id += 1;
        record.probes.push((record.last_id, probe.cluster.into(), headers(probe.headers)));
        Some(record.last_id)
    }

    fn enter(&self, stream: StreamId) -> bool {
        let record = &mut *self.0.borrow_mut();
        record.current = record.streams.contains_key(&stream).then_some(stream);
        record.current.is_some()
    }

    fn request_headers(&self) -> Headers {
        self.current(|stream| stream.request.clone())
    }

    fn route_metadata(&self) -> Headers {
        self.0.borrow().route_metadata.clone()
    }

    fn virtual_host_metadata(&self) -> Headers {
        Headers::new()
    }

    fn route_resource(&self) -> Vec<u8> {
        self.0.borrow().route_resource.clone()
    }

    fn route_name(&self) -> Vec<u8> {
        self.0.borrow().route_name.clone().into()
    }

    fn cluster_name(&self) -> Vec<u8> {
        self.0.borrow().cluster.clone().into()
    }

    fn body_progress(&self) -> BodyProgress {
        self.current(|stream| stream.body)
    }

    fn body_part(&self, _: Sender, offset: usize, length: usize) -> Vec<u8> {
        self.0.borrow().passing[offset..offset + length].to_vec()
    }

    fn connection_id(&self) -> Option<u64> {
        Some(self.0.borrow().connection)
    }

    fn client_address(&self) -> String {
        self.0.borrow().client_address.clone()
    }

    fn set_request_header(&self, name: &str, value: &str) {
        self.current(|stream| stream.request.insert(name.into(), value.into()));
    }

    fn remove_request_header(&self, name: &str) {
        self.current(|stream| stream.request.remove(name));
    }

    fn set_state(&self, name: &str, value: &str) {
        self.current(|stream| stream.state.insert(name.into(), value.into()));
    }

    fn set_upstream(&self, target: &RouteTarget) -> bool {
        let pool = target.filter_state.get(1).map(|state| state.encoded.clone());
        let upstream = (target.address.clone(), pool.unwrap_or_default());
        let values = target.filter_state.iter().map(|state| state.value.clone());
        self.current(|stream| stream.upstream_state = values.collect());
        self.current(|stream| stream.upstream.replace(upstream).is_none())
    }

    fn resume(&self) {
        self.current(|stream| assert!(std::mem::take(&mut stream.is_paused)));
    }

    fn refuse(&self, LocalReply { status, headers, body, .. }: &LocalReply, details: &str) {
        let headers = headers.iter().map(|(name, value)| (name.to_string(), value.clone()));
        self.current(|stream| stream.answer = Some((*status, headers.collect(), body.clone())));
        self.current(|stream| assert_eq!(stream.refusal.replace(details.into()), None));
    }

    fn response_headers(&self) -> Headers {
        self.current(|stream| stream.response.clone())
    }

    fn set_response_header(&self, name: &str, value: &str) {
        self.current(|stream| stream.response.insert(name.into(), value.into()));
    }

    fn resume_response(&self) {
        self.current(|stream| assert!(std::mem::take(&mut stream.is_lingering)));
    }

    fn could_not_connect(&self) -> bool {
        false
    }
}

/// A worker on a mock host, with methods that play Envoy's part.
pub struct Envoy {
    worker: Worker<Mock>,
    host: Mock,
}

impl Envoy {
    pub fn with(keys: Value) -> Self {
        let host = Mock(Rc::new(RefCell::new(MockRecord {
            now: NOW,
            cluster: "actors".into(),
            ..MockRecord::default()
        })));
        let config = parse_config(keys).unwrap();
        let shared = DEPLOYMENTS.with(|all| SharedState::find(all, &config));
        Self { worker: Worker::new(host.clone(), config, shared), host }
    }

    pub fn record(&self) -> std::cell::RefMut<'_, MockRecord> {
        self.host.0.borrow_mut()
    }

    pub fn stream(&self, id: StreamId) -> MockStream {
        self.record().streams[&id].clone()
    }

    pub fn metric(&self, name: &str) -> i64 {
        let name = format!("rouse.filter.{name}");
        self.record().metrics.iter().find(|(known, _)| *known == name).unwrap().1
    }

    /// Sends the worker a request with these headers. The request has a body if it is a POST.
    pub fn request(&mut self, pairs: &[(&str, &str)]) -> StreamId {
        let id = {
            let mut record = self.record();
            record.last_id += 1;
            let id = record.last_id;
            record
                .streams
                .insert(id, MockStream { request: headers(pairs), ..MockStream::default() });
            id
        };
        self.host.enter(id);
        let flow = self.worker.on_request_headers(id, !pairs.contains(&(":method", "POST")));
        self.host.current(|stream| stream.is_paused = flow == Flow::Pause);
        id
    }

    pub fn respond(&mut self, id: StreamId, pairs: &[(&str, &str)]) {
        self.host.enter(id);
        self.host.current(|stream| stream.response = headers(pairs));
        let flow = self.worker.on_response_headers(id);
        self.host.current(|stream| stream.is_lingering = flow == Flow::Linger);
    }

    /// Passes some bytes through an open stream.
    pub fn send(&mut self, id: StreamId, sender: Sender, bytes: &[u8]) {
        self.host.enter(id);
        self.record().passing = bytes.to_vec();
        if self.worker.watches_body(id) {
            self.worker.on_tunnel_bytes(id, sender, bytes.len(), false);
        }
    }

    /// Answers every open review with one rule for all its actors, or fails it.
    pub fn answer_reviews(&mut self, rule: Option<TunnelRule>) {
        let reviews = std::mem::take(&mut self.record().reviews);
        for (id, ReviewTunnelsRequest { actors }) in reviews {
            let rules =
                |rule: TunnelRule| actors.into_keys().map(|actor| (actor, rule.into())).collect();
            let body =
                rule.map(|rule| ReviewTunnelsResponse { rules: rules(rule) }.encode_to_vec());
            self.worker.on_answer(id, body.as_deref());
        }
    }

    pub fn end(&mut self, id: StreamId) {
        self.record().streams.remove(&id);
        self.worker.on_stream_end(id);
    }

    /// Answers the oldest call, or fails it.
    pub fn answer(&mut self, outcome: Option<Outcome>) -> SentCall {
        let body = outcome.map(|outcome| WakeResponse { outcome: Some(outcome) }.encode_to_vec());
        self.answer_at(0, body)
    }

    /// Answers every open `Peek` with this presence, and returns how many there were.
    pub fn answer_peeks(&mut self, presence: Presence) -> usize {
        let body = PeekResponse { presence: presence.into(), ..PeekResponse::default() };
        let mut count = 0;
        while let Some(at) = { self.record().calls.iter().position(|call| call.method == "Peek") } {
            self.answer_at(at, Some(body.encode_to_vec()));
            count += 1;
        }
        count
    }

    pub fn answer_at(&mut self, index: usize, body: Option<Vec<u8>>) -> SentCall {
        let call = self.record().calls.remove(index);
        self.record().current = None;
        self.worker.on_answer(call.id, body.as_deref());
        call
    }

    /// Answers the oldest probe with these headers, or fails it if there are none.
    pub fn answer_probe(&mut self, response: &[(&str, &str)]) -> Headers {
        let (id, _, sent) = self.record().probes.remove(0);
        self.record().current = None;
        self.worker.on_probe_answer(id, &headers(response));
        sent
    }

    /// Answers every open report, and returns the actors that those reports named.
    pub fn answer_reports(&mut self, stored: bool) -> Vec<String> {
        let reports =
            self.answer_reports_with(ReportResponse { stored, ..ReportResponse::default() });
        reports.into_iter().flat_map(|report| report.actors).collect()
    }

    pub fn answer_reports_with(&mut self, response: ReportResponse) -> Vec<ReportRequest> {
        let reports = std::mem::take(&mut self.record().reports);
        for (id, _) in &reports {
            self.worker.on_answer(*id, Some(&response.encode_to_vec()));
        }
        reports.into_iter().map(|(_, report)| report).collect()
    }

    /// Ends the one open wait for a recall, with a recall of `demo/a` if a call's time is given.
    pub fn answer_recall_wait(&mut self, newest_call: Option<Millis>) {
        let [id] = std::mem::take(&mut self.record().recall_waits).try_into().unwrap();
        let recalled = newest_call.map(|call| ("demo/a".into(), call)).into_iter().collect();
        let response = rouse_proto::v1::AwaitRecallResponse { recalled };
        self.worker.on_answer(id, Some(&response.encode_to_vec()));
    }

    pub fn pass(&mut self, time: Millis) {
        for _ in 0..time / 10 {
            self.record().now += 10;
            self.record().current = None;
            if self.record().is_ticking {
                self.worker.on_tick();
            }
        }
    }
}
