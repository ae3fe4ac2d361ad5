//! The gRPC service `rouse.v1.Coordinator`, with the standard health and reflection services. The
//! filter, `rouse wake` and `rouse sleep` call it. Each handler converts its messages to and from
//! the types of the core, except that `Resolve` is answered from the catalog and the backend.

use std::{future::ready, net::IpAddr, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use rouse_catalog::WaitingPage;
use rouse_core::{
    Fault, Outcome, RequestContext, UseReport, Wake, WorkerCall, sleep::SleepFailure,
};
use rouse_proto::{
    ActorId, Endpoint, LARGEST_CONTEXT, Reason, SERVICE,
    v1::{
        AwaitRecallRequest, AwaitRecallResponse, DESCRIPTORS, Draining, ListAsleepRequest,
        ListAsleepResponse, Mode, PeekRequest, PeekResponse, Presence, Refusal, ReportRequest,
        ReportResponse, ResolveRequest, ResolveResponse, ReviewTunnelsRequest,
        ReviewTunnelsResponse, Route, SleepRequest, SleepResponse, WakeRequest, WakeResponse,
        coordinator_server::{self, CoordinatorServer},
        wake_response,
    },
};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, service::Routes};
use tonic_health::{ServingStatus, server::HealthReporter};

use tracing::warn;

use super::{
    ServerState,
    access::Peer,
    actions::{SleepOptions, put_to_sleep},
};
use crate::telemetry::trace;

/// The hold of a `Wake` call that sets no deadline, such as one from grpcurl.
const DEFAULT_HOLD: Duration = Duration::from_secs(15);
const LONGEST_HOLD: Duration = Duration::from_secs(86_400);
/// The most bytes that are kept of a call's `origin`, which is shown as the cause of a wake.
const LONGEST_ORIGIN: usize = 200;
const LARGEST_REQUEST: usize = 16 << 10;
/// The most actors that one `ListAsleep` or `ReviewTunnels` call checks concurrently.
const ASKED_AT_ONCE: usize = 32;
const NOT_AN_OPERATOR: &str = "only an operator may put an actor to sleep; call from 127.0.0.1 or ::1 \
    (as root or as Rouse's user, if any actor has a `user`), show a certificate from its --tls-client-ca, or send the token in its --operator-token-file";

/// Returns the routes of the gRPC port, and the handle that sets their health status.
pub async fn routes(server: Arc<ServerState>) -> anyhow::Result<(Routes, HealthReporter)> {
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_service_status(SERVICE, ServingStatus::Serving).await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let coordinator = CoordinatorServer::new(GrpcService(server));
    let routes = Routes::new(coordinator.max_decoding_message_size(LARGEST_REQUEST))
        .add_service(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    Ok((routes.prepare(), health))
}

/// Makes health checks answer `NOT_SERVING`, so that Envoy sends new calls to other replicas.
pub async fn report_draining(health: &HealthReporter) {
    for service in ["", SERVICE] {
        health.set_service_status(service, ServingStatus::NotServing).await;
    }
}

type GrpcResult<T> = Result<Response<T>, Status>;

struct GrpcService(Arc<ServerState>);

impl GrpcService {
    /// Returns whether the directory gives a host to another actor than the one that it has named.
    fn has_moved(&self, host: &str, actor: &ActorId) -> bool {
        let host = rouse_proto::normalize_host(host.as_bytes()).unwrap_or_default();
        let owner = self.0.catalog.directory().resolve(Some(&host), None).actor;
        !owner.is_empty() && owner != actor.as_str()
    }

    /// Answers `Resolve` for an intercepted call. A failure that may pass becomes a gRPC error, so
    /// that the filter asks again.
    async fn resolve_intercepted(
        &self,
        port: u16,
        caller: IpAddr,
    ) -> Result<ResolveResponse, Status> {
        let no_actor = ResolveResponse { version: 1, ..ResolveResponse::default() };
        let Endpoint { actor, port } = match self.0.backend.intercepted(port, caller).await {
            Ok(endpoint) => endpoint,
            Err(failure) if failure.reason().is_transient() => {
                return Err(Status::unavailable(failure.cause));
            }
            Err(failure) => {
                warn!(%caller, port, cause = failure.cause, "refused an intercepted call");
                return Ok(ResolveResponse {
                    is_denied: failure.fault == Fault::Denied,
                    ..no_actor
                });
            }
        };
        Ok(ResolveResponse {
            version: 1,
            actor: actor.to_string(),
            port: port.map(|port| port.to_string()).unwrap_or_default(),
            // The caller is a program, even if it passes on a browser's headers.
            waiting_page: Some(false),
            ..self.0.catalog.spec(&actor).map(|spec| spec.for_filter()).unwrap_or_default()
        })
    }

    /// Returns the actor's custom waiting page, if its settings give one.
    fn own_waiting_page(&self, actor: &ActorId) -> Option<String> {
        match &self.0.catalog.spec(actor)?.waiting_page {
            WaitingPage::Own(page) => Some(page.to_string()),
            WaitingPage::Off | WaitingPage::Standard => None,
        }
    }
}

#[tonic::async_trait]
impl coordinator_server::Coordinator for GrpcService {
    async fn wake(&self, request: Request<WakeRequest>) -> GrpcResult<WakeResponse> {
        let port = request.get_ref().port.clone();
        let wake = read(request);
        let named = wake
            .as_ref()
            .ok()
            .and_then(|wake| Some((wake.actor.clone(), wake.trace.host.clone()?)));
        let shown =
            wake.as_ref().ok().filter(|wake| wake.comes_back).map(|wake| wake.actor.clone());
        let outcome = match wake {
            Ok(wake) => self.0.coordinator.wake(wake).await,
            Err(reason) => Outcome::Refused { reason, waited: false },
        };
        let outcome = match outcome {
            Outcome::Route {
                address,
                pool,
                identity,
                cache_for,
                send_within,
                is_recallable,
                waited,
                since_wake,
                ready_path,
            } => {
                let others =
                    pool.iter().flat_map(|pool| &pool.addresses).filter(|other| **other != address);
                wake_response::Outcome::Route(Route {
                    address: address.to_string(),
                    other_addresses: others.map(ToString::to_string).collect(),
                    is_sticky: pool.as_ref().is_some_and(|pool| pool.is_sticky),
                    speaks_http2: pool.as_ref().is_some_and(|pool| pool.speaks_http2),
                    valid_ms: cache_for.as_millis() as u64,
                    usable_ms: send_within.map_or(0, |time| (time.as_millis() as u64).max(1)),
                    waited,
                    woke_ms_ago: since_wake.map_or(0, |time| (time.as_millis() as u64).max(1)),
                    ready_path: ready_path.unwrap_or_default(),
                    is_recallable,
                    port,
                    identity: identity.as_deref().unwrap_or_default().into(),
                })
            }
            Outcome::Refused { reason, waited } => {
                let own_page = shown.and_then(|actor| self.own_waiting_page(&actor));
                let waiting_page = own_page.unwrap_or_default();
                let has_moved = reason == Reason::ActorNotFound
                    && named.is_some_and(|(actor, host)| self.has_moved(&host, &actor));
                let reason = reason.name().into();
                wake_response::Outcome::Refusal(Refusal { reason, waited, waiting_page, has_moved })
            }
            Outcome::Draining => wake_response::Outcome::Draining(Draining {}),
        };
        Ok(Response::new(WakeResponse { outcome: Some(outcome) }))
    }

    async fn peek(&self, request: Request<PeekRequest>) -> GrpcResult<PeekResponse> {
        let (PeekRequest { actor, looks_up }, coordinator) =
            (request.into_inner(), &self.0.coordinator);
        let (reason, presence) = match actor.parse() {
            Ok(actor) if looks_up => (None, coordinator.presence(&actor).await),
            Ok(actor) => (Some(coordinator.peek(&actor).await), Presence::Unknown),
            Err(_) => (Some(Reason::InvalidActor), Presence::NoActor),
        };
        let reason = reason.map(|reason| reason.name().into()).unwrap_or_default();
        Ok(Response::new(PeekResponse { reason, presence: presence.into() }))
    }

    async fn report(&self, request: Request<ReportRequest>) -> GrpcResult<ReportResponse> {
        let (_, mut extensions, ReportRequest { actors, worker, released }) = request.into_parts();
        let released =
            released.into_iter().filter_map(|(actor, call)| Some((actor.parse().ok()?, call)));
        let report = UseReport {
            worker,
            connection: extensions.remove::<CancellationToken>().unwrap_or_default(),
            used: actors.iter().flat_map(|actor| actor.parse()).collect(),
            released: released.collect(),
        };
        let (stored, recalled) = self.0.coordinator.report(report).await;
        let recalled =
            recalled.into_iter().map(|(actor, call)| (actor.to_string(), call)).collect();
        Ok(Response::new(ReportResponse { stored, recalled }))
    }

    async fn await_recall(
        &self,
        request: Request<AwaitRecallRequest>,
    ) -> GrpcResult<AwaitRecallResponse> {
        let recalled = self.0.coordinator.await_recall(request.into_inner().worker).await;
        let recalled =
            recalled.into_iter().map(|(actor, call)| (actor.to_string(), call)).collect();
        Ok(Response::new(AwaitRecallResponse { recalled }))
    }

    async fn list_asleep(
        &self,
        request: Request<ListAsleepRequest>,
    ) -> GrpcResult<ListAsleepResponse> {
        let ask = async |name: String| {
            let time = self.0.coordinator.asleep_for(&name.parse().ok()?).await?;
            Some((name, time.as_millis() as u64))
        };
        let answers =
            stream::iter(request.into_inner().actors).map(ask).buffer_unordered(ASKED_AT_ONCE);
        let asleep_for_ms = answers.filter_map(ready).collect().await;
        Ok(Response::new(ListAsleepResponse { asleep_for_ms }))
    }

    async fn review_tunnels(
        &self,
        request: Request<ReviewTunnelsRequest>,
    ) -> GrpcResult<ReviewTunnelsResponse> {
        let review = async |(name, in_use): (String, _)| {
            let rule = self.0.coordinator.review_tunnels(&name.parse().ok()?, in_use).await?;
            Some((name, rule.into()))
        };
        let rules =
            stream::iter(request.into_inner().actors).map(review).buffer_unordered(ASKED_AT_ONCE);
        Ok(Response::new(ReviewTunnelsResponse { rules: rules.filter_map(ready).collect().await }))
    }

    async fn sleep(&self, request: Request<SleepRequest>) -> GrpcResult<SleepResponse> {
        let (metadata, extensions, SleepRequest { actor, force, stop }) = request.into_parts();
        let peer = extensions.get::<Peer>().copied().unwrap_or_default();
        if !peer.is_operator(&metadata.into_headers(), &self.0) {
            return Err(Status::permission_denied(NOT_AN_OPERATOR));
        }
        let trigger = if stop { "rouse restart" } else { "rouse sleep" };
        let order = SleepOptions { force, stop, trigger };
        let (outcome, cause) = match actor.parse() {
            Err(error) => (Reason::InvalidActor.name(), format!("{error}")),
            Ok(actor) => match put_to_sleep(&self.0, actor, order).await {
                Ok(slept) => (slept.name(), String::new()),
                Err(SleepFailure { outcome, cause }) => (outcome.name(), cause),
            },
        };
        Ok(Response::new(SleepResponse { outcome: outcome.into(), cause }))
    }

    async fn resolve(&self, request: Request<ResolveRequest>) -> GrpcResult<ResolveResponse> {
        let ResolveRequest { host, actor, intercept_port, caller } = request.into_inner();
        if intercept_port > 0 {
            let call = intercept_port.try_into().ok().zip(caller.parse().ok());
            let (port, caller) =
                call.ok_or_else(|| Status::invalid_argument("give a port and an IP address"))?;
            return self.resolve_intercepted(port, caller).await.map(Response::new);
        }
        let host =
            host.map(|host| rouse_proto::normalize_host(host.as_bytes()).unwrap_or_default());
        let directory = self.0.catalog.directory();
        Ok(Response::new(directory.resolve(host.as_deref(), actor.parse().ok())))
    }
}

/// Converts a `Wake` call into the core's request, or returns the reason to refuse it.
fn read(request: Request<WakeRequest>) -> Result<Wake, Reason> {
    let (metadata, _, message) = request.into_parts();
    let headers = metadata.into_headers();
    let hold = match headers.get("grpc-timeout") {
        Some(value) => {
            rouse_proto::parse_grpc_timeout(value.as_bytes()).ok_or(Reason::InvalidDeadline)?
        }
        None => DEFAULT_HOLD,
    };
    let mut trace = trace::from_headers(&headers);
    let origin = &message.origin[..message.origin.floor_char_boundary(LONGEST_ORIGIN)];
    trace.origin = (!origin.is_empty()).then(|| origin.into());
    trace.host = rouse_proto::normalize_host(message.host.as_bytes()).map(|_| message.host.into());
    let size: usize = message.context.iter().map(|(name, value)| name.len() + value.len()).sum();
    if size > LARGEST_CONTEXT {
        return Err(Reason::HeadersTooLarge);
    }
    trace.context = (size > 0).then(|| Arc::new(RequestContext(message.context)));
    let port = Some(message.port).filter(|port| !port.is_empty());
    Ok(Wake {
        actor: message.actor.parse().map_err(|_| Reason::InvalidActor)?,
        port: port.map(|port| port.parse()).transpose().map_err(|_| Reason::InvalidActor)?,
        // A mode from a later release is read as `NoWake`, the mode that changes nothing.
        mode: Mode::try_from(message.mode).unwrap_or(Mode::NoWake),
        deadline: Instant::now() + hold.min(LONGEST_HOLD),
        failed_address: message.failed_address.parse().ok(),
        unreplayable: message.unreplayable,
        is_by_hand: message.forget_failures,
        comes_back: message.shows_waiting_page,
        caller: WorkerCall { worker: message.worker, sent: message.sent_ms },

        trace,
    })
}
