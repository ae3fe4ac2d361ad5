//! This module is the backend for Agent Substrate, which `substrate://` chooses. It turns the
//! core's calls into gRPC calls to Substrate's control plane, `ateapi`, which has a lock of its own
//! and takes no fencing token.
//!
//! This file makes the calls and classifies their errors. `config` has the flags, `api` decodes
//! each version's replies, and `replicas` chooses which replica of ateapi gets a call. The messages
//! are generated from `ateapi.proto`.

mod api;
mod config;
mod replicas;

mod wire {
    include!(concat!(env!("OUT_DIR"), "/substrate.rs"));
}

use std::{net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use prost::Message;
use rouse_catalog::values::SubstrateApi;
use rouse_core::{Backend, Failure, Fault, Page, Route, SuspendError, Trace};
use rouse_proto::ActorId;
use tonic::{Code, Status};

use self::{
    api::{
        SubstrateState, decode_actor, decode_page, decode_response, failed_precondition,
        other_generation, service, version_mismatch,
    },
    replicas::{AteapiReplicas, GrpcCall},
};
use super::{LARGEST_REPLY, credentials::Credentials};

pub use self::config::{SubstrateConfig, SubstrateKind};

const GET: &str = "GetActor";
const RESUME: &str = "ResumeActor";
const SUSPEND: &str = "SuspendActor";
const LIST: &str = "ListActors";
const PAGE_SIZE: i32 = 1000;
/// The largest reply to ListActors, in bytes.
const LARGEST_PAGE: usize = 64 << 20;
/// The largest reply about one actor on v1, in bytes. An actor there may carry 32 volumes with
/// 40 KiB of context each.
const LARGEST_V1_REPLY: usize = 2 << 20;

/// The point at which SuspendActor answers. The numbers are those on the wire.
#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum SuspendMode {
    /// Once the snapshot is in durable storage
    #[default]
    Synchronous = 1,
    /// Once the snapshot is on the worker's node
    Asynchronous = 2,
}

/// The Substrate flags after they have been checked, with their defaults filled in.
pub(crate) struct SubstrateOptions {
    pub api: SubstrateApi,
    /// The port to send requests to on a worker, since ateapi gives only the worker's IP address.
    pub worker_port: u16,
    /// How long each route is promised for. It is zero if workers do not check whom a request is
    /// for.
    pub route_ttl: Duration,
    pub suspend_mode: SuspendMode,
}

/// The backend that calls Substrate's `ateapi`.
pub(crate) struct SubstrateBackend {
    options: SubstrateOptions,
    replicas: Arc<AteapiReplicas>,
    credentials: Credentials,
}

impl SubstrateBackend {
    fn call(
        &self,
        api: SubstrateApi,
        method: &str,
        message: &impl Message,
        trace: &Trace,
    ) -> GrpcCall {
        GrpcCall {
            path: format!("/{}/{method}", service(api)),
            message: message.encode_to_vec(),
            headers: self.credentials.call_headers(trace),
            largest_reply: match (method, api) {
                (LIST, _) => LARGEST_PAGE,
                (_, SubstrateApi::V1) => LARGEST_V1_REPLY,
                _ => LARGEST_REPLY,
            },
        }
    }

    /// Calls GetActor, which takes no lock, and so works while a crashed ateapi's lock is stuck.
    async fn get(
        &self,
        api: SubstrateApi,
        actor: &ActorId,
        trace: &Trace,
    ) -> Result<Bytes, Status> {
        self.replicas.read(&self.call(api, GET, &request(actor), trace)).await
    }

    async fn state(&self, actor: &ActorId, trace: &Trace) -> Result<SubstrateState, Failure> {
        if actor.space().is_none() {
            return Err(Failure::new(Fault::BadName, "a Substrate actor is named atespace/name"));
        }
        let api = self.options.api;
        match self.get(api, actor, trace).await {
            Ok(reply) => decode_actor(api, &reply),
            Err(status) if status.code() == Code::Unimplemented => {
                Err(version_mismatch(api, self.find_version(actor, trace).await, status.message()))
            }
            Err(status) => Err(self.failure(GET, &status)),
        }
    }

    /// Finds out which version ateapi runs, after it has said that it lacks the service that was
    /// called. The answer only serves to tell the operator which `--substrate-api` to use.
    async fn find_version(&self, actor: &ActorId, trace: &Trace) -> Option<SubstrateApi> {
        let other = other_generation(self.options.api);
        match self.get(other, actor, trace).await {
            Ok(reply) => [other, SubstrateApi::V2026_07]
                .into_iter()
                .find(|api| decode_actor(*api, &reply).is_ok()),
            Err(status) => {
                matches!(status.code(), Code::NotFound | Code::PermissionDenied).then_some(other)
            }
        }
    }

    fn route(&self, state: &SubstrateState) -> Result<Option<Route>, Failure> {
        match state {
            SubstrateState::Running(ip, identity) => {
                let address = SocketAddr::new(ip.to_canonical(), self.options.worker_port);
                let identity = identity.as_deref().map(Arc::from);
                Ok(Some(Route { identity, ..Route::new(address, self.options.route_ttl) }))
            }
            SubstrateState::Stopped | SubstrateState::Suspending | SubstrateState::Changing => {
                Ok(None)
            }
            SubstrateState::Broken(state) => {
                Err(Failure::new(Fault::Broken, format!("the actor is {state}")))
            }
        }
    }

    /// Turns the gRPC status of a failed call to `method` into a failure for the core.
    fn failure(&self, method: &str, status: &Status) -> Failure {
        let api = self.options.api;
        let (fault, hint) = match status.code() {
            Code::NotFound => (Fault::NotFound, String::new()),
            // On v1, ateapi judges only Rouse's identity and never sees the client, so a denial
            // means that Rouse lacks a grant.
            Code::PermissionDenied if api == SubstrateApi::V1 => {
                (Fault::Unavailable, format!("Rouse may not call {method}; {}. ", missing_grant(method)))
            }
            Code::PermissionDenied => (Fault::Denied, String::new()),
            Code::Unauthenticated => (
                Fault::Unavailable,
                "ateapi rejected Rouse's credentials; check --backend-token-file and --backend-cert. ".into(),
            ),
            Code::Aborted => (Fault::Locked, String::new()),
            Code::FailedPrecondition => (failed_precondition(api), String::new()),
            Code::ResourceExhausted => (Fault::Full, String::new()),
            Code::Unavailable | Code::DeadlineExceeded | Code::Internal => (Fault::Unavailable, String::new()),
            Code::Unimplemented => return version_mismatch(api, None, status.message()),
            _ => (Fault::Broken, String::new()),
        };
        Failure::new(fault, format!("{hint}{:?}: {}", status.code(), status.message()))
            .with_advice(status.code() == Code::PermissionDenied && api == SubstrateApi::V1)
    }

    async fn call_suspend(&self, actor: &ActorId) -> Result<Bytes, Status> {
        let options =
            wire::suspend_actor_request::Options { mode: self.options.suspend_mode as i32 };
        let request =
            wire::SuspendActorRequest { actor: request(actor).actor, options: Some(options) };
        let call = self.call(SubstrateApi::V1, SUSPEND, &request, &Trace::default());
        self.replicas.write(&call).await
    }

    /// Works out why ResumeActor gave FAILED_PRECONDITION, and returns the route if the actor runs
    /// after all. ateapi gives that status for several things, and only the actor's state tells
    /// which.
    async fn explain(
        &self,
        status: &Status,
        actor: &ActorId,
        trace: &Trace,
    ) -> Result<Route, Failure> {
        let (state, failure) = (self.state(actor, trace).await?, self.failure(RESUME, status));
        match state {
            // Rouse finishes the suspend, whoever began it. That is safe, because a suspend that is
            // still going holds a lock that turns this call down.
            SubstrateState::Suspending if self.options.api == SubstrateApi::V1 => {
                let is_denial =
                    |code| matches!(code, Code::PermissionDenied | Code::Unauthenticated);
                let outcome = match self.call_suspend(actor).await {
                    Ok(_) => "Rouse has finished it".into(),
                    Err(status) if is_denial(status.code()) => {
                        return Err(self.failure(SUSPEND, &status));
                    }
                    Err(status) => self.failure(SUSPEND, &status).cause,
                };
                Err(Failure::new(Fault::Locked, format!("a suspend was unfinished. {outcome}")))
            }
            SubstrateState::Suspending | SubstrateState::Changing => {
                Err(Failure::new(Fault::Locked, failure.cause))
            }
            _ => self.route(&state)?.ok_or(failure),
        }
    }
}

fn request(actor: &ActorId) -> wire::ActorRequest {
    let (atespace, name) = (actor.space().unwrap_or_default().into(), actor.name().into());
    wire::ActorRequest { actor: Some(wire::ObjectRef { atespace, name }) }
}

/// Returns what an operator must grant for Rouse to be allowed to call `method`.
fn missing_grant(method: &str) -> &'static str {
    match method {
        GET | LIST => "grant its identity the global role `viewer`",
        RESUME => "run it as atenet-router, or grant its identity `editor` in the atespace",
        _ => "grant its identity `editor` in the atespace",
    }
}

#[async_trait]
impl Backend for SubstrateBackend {
    async fn lookup(&self, actor: &ActorId, trace: &Trace) -> Result<Option<Route>, Failure> {
        self.route(&self.state(actor, trace).await?)
    }

    fn naming_header(&self, actor: &ActorId) -> Option<(&'static str, String)> {
        Some((SubstrateApi::ACTOR_HEADER, actor.to_string()))
    }

    async fn resume(&self, actor: &ActorId, _: u64, trace: &Trace) -> Result<Route, Failure> {
        let api = self.options.api;
        match self.replicas.write(&self.call(api, RESUME, &request(actor), trace)).await {
            Ok(reply) => self.route(&decode_response(api, &reply)?)?.ok_or_else(|| {
                Failure::new(Fault::Starting, "ResumeActor returned before the actor ran")
            }),
            Err(status) if status.code() == Code::FailedPrecondition => {
                self.explain(&status, actor, trace).await
            }
            Err(status) => Err(self.failure(RESUME, &status)),
        }
    }

    async fn suspend(&self, actor: &ActorId, _: u64) -> Result<(), SuspendError> {
        let api = self.options.api;
        if api != SubstrateApi::V1 {
            let cause = format!("Rouse cannot suspend actors on Substrate {api}");
            return Err(SuspendError::Refused(cause));
        }
        let status = match self.call_suspend(actor).await.map(|reply| decode_response(api, &reply))
        {
            Ok(Ok(SubstrateState::Stopped)) => return Ok(()),
            Ok(Ok(state)) => {
                return Err(SuspendError::Unknown(format!("SuspendActor left it {state:?}")));
            }
            Ok(Err(failure)) => return Err(SuspendError::Unknown(failure.cause)),
            Err(status) => status,
        };
        let cause = self.failure(SUSPEND, &status).cause;
        match status.code() {
            Code::NotFound => Ok(()),
            // ateapi gives these errors before its suspend workflow begins, so the actor is
            // untouched.
            Code::PermissionDenied
            | Code::Unauthenticated
            | Code::InvalidArgument
            | Code::Unimplemented => Err(SuspendError::Refused(cause)),
            _ => match self.state(actor, &Trace::default()).await {
                Ok(SubstrateState::Broken(_)) => Ok(()),
                Ok(SubstrateState::Running(..)) if status.code() == Code::Aborted => {
                    Err(SuspendError::Busy(cause))
                }
                _ => Err(SuspendError::Unknown(cause)),
            },
        }
    }

    async fn list(&self, cursor: Option<&str>) -> Result<Option<Page>, Failure> {
        if self.options.api != SubstrateApi::V1 {
            return Ok(None);
        }
        let page_token = cursor.unwrap_or_default().into();
        let options = Some(wire::list_actors_request::Options { page_size: PAGE_SIZE, page_token });
        let request = wire::ListActorsRequest { options };
        let call = self.call(SubstrateApi::V1, LIST, &request, &Trace::default());
        // The call goes through `write` so that only one replica gets it, since a page may well be
        // slow.
        let reply =
            self.replicas.write(&call).await.map_err(|status| self.failure(LIST, &status))?;
        decode_page(SubstrateApi::V1, &reply).map(Some)
    }
}
