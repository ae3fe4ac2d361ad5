//! `rouse.v1.Coordinator`, with health and reflection.

use std::{future::ready, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use rouse_core::{Outcome, RequestContext, Wake, sleep::Kept};
use rouse_proto::{
    ActorId, LARGEST_CONTEXT, Reason, SERVICE,
    v1::{
        DESCRIPTORS, Draining, ListAsleepRequest, ListAsleepResponse, Mode, PeekRequest,
        PeekResponse, Refusal, ReportRequest, ReportResponse, ResolveRequest, ResolveResponse,
        Route, SleepRequest, SleepResponse, WakeRequest, WakeResponse,
        coordinator_server::{self, CoordinatorServer},
        wake_response,
    },
};
use tokio::time::Instant;
use tonic::{Request, Response, Status, service::Routes};
use tonic_health::{ServingStatus, server::HealthReporter};

use super::{Replica, access::Peer};
use crate::{settings::WaitingPage, telemetry::trace};

/// For a caller that sets no deadline, such as grpcurl.
const DEFAULT_HOLD: Duration = Duration::from_secs(15);
const LONGEST_HOLD: Duration = Duration::from_secs(86_400);
const LONGEST_ORIGIN: usize = 200;
const LARGEST_REQUEST: usize = 16 << 10;
const ASKED_AT_ONCE: usize = 32;
const NOT_AN_OPERATOR: &str = "only an operator may put an actor to sleep; call from 127.0.0.1 or ::1, \
    show a certificate from its --tls-client-ca, or send the token in its --operator-token-file";

pub async fn routes(replica: Arc<Replica>) -> anyhow::Result<(Routes, HealthReporter)> {
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_service_status(SERVICE, ServingStatus::Serving).await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let routes = Routes::new(
        CoordinatorServer::new(Service(replica)).max_decoding_message_size(LARGEST_REQUEST),
    )
    .add_service(health_service)
    .add_service(reflection().build_v1()?)
    .add_service(reflection().build_v1alpha()?);
    Ok((routes.prepare(), health))
}

pub async fn report_draining(health: &HealthReporter) {
    for service in ["", SERVICE] {
        health.set_service_status(service, ServingStatus::NotServing).await;
    }
}

struct Service(Arc<Replica>);

impl Service {
    fn own_waiting_page(&self, actor: &ActorId) -> Option<String> {
        match &self.0.fleet.as_ref()?.directory().spec(actor)?.waiting_page {
            WaitingPage::Own(page) => Some(page.to_string()),
            WaitingPage::Off | WaitingPage::Standard => None,
        }
    }
}

#[tonic::async_trait]
impl coordinator_server::Coordinator for Service {
    async fn wake(&self, request: Request<WakeRequest>) -> Result<Response<WakeResponse>, Status> {
        let port = request.get_ref().port.clone();
        let wake = read(request);
        let shown =
            wake.as_ref().ok().filter(|wake| wake.comes_back).map(|wake| wake.actor.clone());
        let outcome = match wake {
            Ok(wake) => self.0.coordinator.wake(wake).await,
            Err(reason) => Outcome::Refused { reason, waited: false },
        };
        let outcome = match outcome {
            Outcome::Route { address, identity, valid, usable, waited } => {
                wake_response::Outcome::Route(Route {
                    address: address.to_string(),
                    valid_ms: valid.as_millis() as u64,
                    usable_ms: usable.map_or(0, |time| (time.as_millis() as u64).max(1)),
                    waited,
                    port,
                    identity: identity.as_deref().unwrap_or_default().into(),
                })
            }
            Outcome::Refused { reason, waited } => {
                let waiting_page =
                    shown.and_then(|actor| self.own_waiting_page(&actor)).unwrap_or_default();
                wake_response::Outcome::Refusal(Refusal {
                    reason: reason.name().into(),
                    waited,
                    waiting_page,
                })
            }
            Outcome::Draining => wake_response::Outcome::Draining(Draining {}),
        };
        Ok(Response::new(WakeResponse { outcome: Some(outcome) }))
    }

    async fn peek(&self, request: Request<PeekRequest>) -> Result<Response<PeekResponse>, Status> {
        let reason = match request.into_inner().actor.parse() {
            Ok(actor) => self.0.coordinator.peek(&actor).await,
            Err(_) => Reason::InvalidActor,
        };
        Ok(Response::new(PeekResponse { reason: reason.name().into() }))
    }

    async fn report(
        &self,
        request: Request<ReportRequest>,
    ) -> Result<Response<ReportResponse>, Status> {
        let actors = request.get_ref().actors.iter().flat_map(|actor| actor.parse()).collect();
        Ok(Response::new(ReportResponse { stored: self.0.coordinator.report(actors).await }))
    }

    async fn list_asleep(
        &self,
        request: Request<ListAsleepRequest>,
    ) -> Result<Response<ListAsleepResponse>, Status> {
        let ask = async |name: String| {
            let time = self.0.coordinator.asleep_for(&name.parse().ok()?).await?;
            Some((name, time.as_millis() as u64))
        };
        let answers =
            stream::iter(request.into_inner().actors).map(ask).buffer_unordered(ASKED_AT_ONCE);
        Ok(Response::new(ListAsleepResponse {
            asleep_for_ms: answers.filter_map(ready).collect().await,
        }))
    }

    async fn sleep(
        &self,
        request: Request<SleepRequest>,
    ) -> Result<Response<SleepResponse>, Status> {
        let (metadata, extensions, SleepRequest { actor, force }) = request.into_parts();
        let peer = extensions.get::<Peer>().copied().unwrap_or_default();
        if !peer.is_operator(&metadata.into_headers(), self.0.operator_token.as_ref()) {
            return Err(Status::permission_denied(NOT_AN_OPERATOR));
        }
        let (outcome, cause) = match actor.parse() {
            Err(error) => (Reason::InvalidActor.name(), format!("{error}")),
            Ok(actor) => match self.0.coordinator.sleep(actor, force, "rouse sleep".into()).await {
                Ok(slept) => (slept.name(), String::new()),
                Err(Kept { outcome, cause }) => (outcome.name(), cause),
            },
        };
        Ok(Response::new(SleepResponse { outcome: outcome.into(), cause }))
    }

    async fn resolve(
        &self,
        request: Request<ResolveRequest>,
    ) -> Result<Response<ResolveResponse>, Status> {
        let ResolveRequest { host, actor } = request.into_inner();
        let host =
            host.map(|host| rouse_proto::normalize_host(host.as_bytes()).unwrap_or_default());
        let directory = self.0.fleet.as_ref().map(|fleet| fleet.directory()).unwrap_or_default();
        Ok(Response::new(directory.resolve(host.as_deref(), actor.parse().ok())))
    }
}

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
        // A mode from a later release gets the one that changes nothing.
        mode: Mode::try_from(message.mode).unwrap_or(Mode::NoWake),
        deadline: Instant::now() + hold.min(LONGEST_HOLD),
        failed_address: message.failed_address.parse().ok(),
        unreplayable: message.unreplayable,
        forget_failures: message.forget_failures,
        comes_back: message.shows_waiting_page,
        reports_use: message.reports_use,
        trace,
    })
}
