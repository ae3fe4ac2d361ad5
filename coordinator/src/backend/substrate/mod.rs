//! Agent Substrate's control plane, `ateapi`, as a backend. It has a lock of its own, and takes no
//! fencing token.

mod api;
mod replicas;

mod wire {
    include!(concat!(env!("OUT_DIR"), "/substrate.rs"));
}

use std::{net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use prost::Message;
use rouse_core::{
    Trace,
    backend::{Backend, Failure, Fault, Page, Route, SuspendError},
};
use rouse_proto::ActorId;
use tonic::{Code, Status};

pub use self::api::{Api, State};
use self::replicas::{Call, Replicas};
use super::{LARGEST_REPLY, credentials::Credentials};
use crate::net::HostPort;

const GET: &str = "GetActor";
const RESUME: &str = "ResumeActor";
const SUSPEND: &str = "SuspendActor";
const LIST: &str = "ListActors";
const PAGE_SIZE: i32 = 1000;
const LARGEST_PAGE: usize = 64 << 20;
/// An actor may carry 32 volumes with 40 KiB of context each.
const LARGEST_V1_REPLY: usize = 2 << 20;

/// When SuspendActor answers. The numbers are those on the wire.
#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum SuspendMode {
    /// Once the snapshot is in durable storage
    #[default]
    Synchronous = 1,
    /// Once it is on the worker's node
    Asynchronous = 2,
}

pub(crate) struct Options {
    pub api: Api,
    pub worker_port: u16,
    pub route_ttl: Duration,
    pub suspend_mode: SuspendMode,
}

pub(crate) struct SubstrateBackend {
    options: Options,
    replicas: Arc<Replicas>,
    credentials: Credentials,
}

impl SubstrateBackend {
    pub fn new(peer: HostPort, credentials: Credentials, options: Options) -> anyhow::Result<Self> {
        Ok(Self {
            options,
            replicas: Replicas::new(peer, credentials.dialer.clone())?,
            credentials,
        })
    }

    fn call(&self, api: Api, method: &str, message: &impl Message, trace: &Trace) -> Call {
        Call {
            path: format!("/{}/{method}", api.service()),
            message: message.encode_to_vec(),
            headers: self.credentials.call_headers(trace),
            largest_reply: match (method, api) {
                (LIST, _) => LARGEST_PAGE,
                (_, Api::V1) => LARGEST_V1_REPLY,
                _ => LARGEST_REPLY,
            },
        }
    }

    /// Takes no lock, so it works while a crashed ateapi's lock is stuck.
    async fn get(&self, api: Api, actor: &ActorId, trace: &Trace) -> Result<Bytes, Status> {
        self.replicas.read(&self.call(api, GET, &request(actor), trace)).await
    }

    async fn state(&self, actor: &ActorId, trace: &Trace) -> Result<State, Failure> {
        if actor.space().is_none() {
            return Err(Failure::new(Fault::BadName, "a Substrate actor is named atespace/name"));
        }
        let api = self.options.api;
        match self.get(api, actor, trace).await {
            Ok(reply) => api.decode_actor(&reply),
            Err(status) if status.code() == Code::Unimplemented => {
                Err(api.misfit(self.find_version(actor, trace).await, status.message()))
            }
            Err(status) => Err(self.failure(GET, &status)),
        }
    }

    /// For an ateapi that does not have the service that was called.
    async fn find_version(&self, actor: &ActorId, trace: &Trace) -> Option<Api> {
        let other = self.options.api.other_generation();
        match self.get(other, actor, trace).await {
            Ok(reply) => {
                [other, Api::V2026_07].into_iter().find(|api| api.decode_actor(&reply).is_ok())
            }
            Err(status) => {
                matches!(status.code(), Code::NotFound | Code::PermissionDenied).then_some(other)
            }
        }
    }

    fn route(&self, state: &State) -> Result<Option<Route>, Failure> {
        match state {
            State::Running(ip, identity) => {
                let address = SocketAddr::new(ip.to_canonical(), self.options.worker_port);
                let identity = identity.as_deref().map(Arc::from);
                Ok(Some(Route { identity, ..Route::new(address, self.options.route_ttl) }))
            }
            State::Stopped | State::Suspending | State::Changing => Ok(None),
            State::Broken(state) => {
                Err(Failure::new(Fault::Broken, format!("the actor is {state}")))
            }
        }
    }

    fn failure(&self, method: &str, status: &Status) -> Failure {
        let api = self.options.api;
        let (fault, hint) = match status.code() {
            Code::NotFound => (Fault::NotFound, String::new()),
            // It judges only Rouse, and never sees the client.
            Code::PermissionDenied if api == Api::V1 => {
                (Fault::Unavailable, format!("Rouse may not call {method}; {}. ", missing_grant(method)))
            }
            Code::PermissionDenied => (Fault::Denied, String::new()),
            Code::Unauthenticated => (
                Fault::Unavailable,
                "ateapi rejected Rouse's credentials; check --backend-token-file and --backend-cert. ".into(),
            ),
            Code::Aborted => (Fault::Locked, String::new()),
            Code::FailedPrecondition => (api.failed_precondition(), String::new()),
            Code::ResourceExhausted => (Fault::Full, String::new()),
            Code::Unavailable | Code::DeadlineExceeded | Code::Internal => (Fault::Unavailable, String::new()),
            Code::Unimplemented => return api.misfit(None, status.message()),
            _ => (Fault::Broken, String::new()),
        };
        Failure::new(fault, format!("{hint}{:?}: {}", status.code(), status.message()))
    }

    async fn call_suspend(&self, actor: &ActorId) -> Result<Bytes, Status> {
        let options =
            wire::suspend_actor_request::Options { mode: self.options.suspend_mode as i32 };
        let request =
            wire::SuspendActorRequest { actor: request(actor).actor, options: Some(options) };
        self.replicas.write(&self.call(Api::V1, SUSPEND, &request, &Trace::default())).await
    }

    /// ateapi gives FAILED_PRECONDITION for several things, and only the actor's state tells which.
    async fn explain(
        &self,
        status: &Status,
        actor: &ActorId,
        trace: &Trace,
    ) -> Result<Route, Failure> {
        let (state, failure) = (self.state(actor, trace).await?, self.failure(RESUME, status));
        match state {
            // Whoever began it: while a suspend is still going, its lock turns this one down.
            State::Suspending if self.options.api == Api::V1 => {
                let outcome = match self.call_suspend(actor).await {
                    Ok(_) => "Rouse has finished it".into(),
                    Err(status)
                        if matches!(
                            status.code(),
                            Code::PermissionDenied | Code::Unauthenticated
                        ) =>
                    {
                        return Err(self.failure(SUSPEND, &status));
                    }
                    Err(status) => self.failure(SUSPEND, &status).cause,
                };
                Err(Failure::new(Fault::Locked, format!("a suspend was unfinished. {outcome}")))
            }
            State::Suspending | State::Changing => Err(Failure::new(Fault::Locked, failure.cause)),
            _ => self.route(&state)?.ok_or(failure),
        }
    }
}

fn request(actor: &ActorId) -> wire::ActorRequest {
    let (atespace, name) = (actor.space().unwrap_or_default().into(), actor.name().into());
    wire::ActorRequest { actor: Some(wire::ObjectRef { atespace, name }) }
}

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

    async fn resume(&self, actor: &ActorId, _: u64, trace: &Trace) -> Result<Route, Failure> {
        let api = self.options.api;
        match self.replicas.write(&self.call(api, RESUME, &request(actor), trace)).await {
            Ok(reply) => self.route(&api.decode_response(&reply)?)?.ok_or_else(|| {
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
        if api != Api::V1 {
            return Err(SuspendError::Refused(format!(
                "Rouse cannot suspend actors on Substrate {api}"
            )));
        }
        let status = match self.call_suspend(actor).await.map(|reply| api.decode_response(&reply)) {
            Ok(Ok(State::Stopped)) => return Ok(()),
            Ok(Ok(state)) => {
                return Err(SuspendError::Unknown(format!("SuspendActor left it {state:?}")));
            }
            Ok(Err(failure)) => return Err(SuspendError::Unknown(failure.cause)),
            Err(status) => status,
        };
        let cause = self.failure(SUSPEND, &status).cause;
        match status.code() {
            Code::NotFound => Ok(()),
            // These come before its workflow begins.
            Code::PermissionDenied
            | Code::Unauthenticated
            | Code::InvalidArgument
            | Code::Unimplemented => Err(SuspendError::Refused(cause)),
            _ => match self.state(actor, &Trace::default()).await {
                Ok(State::Broken(_)) => Ok(()),
                Ok(State::Running(..)) if status.code() == Code::Aborted => {
                    Err(SuspendError::Busy(cause))
                }
                _ => Err(SuspendError::Unknown(cause)),
            },
        }
    }

    async fn list(&self, cursor: Option<&str>) -> Result<Option<Page>, Failure> {
        if self.options.api != Api::V1 {
            return Ok(None);
        }
        let page_token = cursor.unwrap_or_default().into();
        let options = Some(wire::list_actors_request::Options { page_size: PAGE_SIZE, page_token });
        let call =
            self.call(Api::V1, LIST, &wire::ListActorsRequest { options }, &Trace::default());
        // To one replica only, since a page may well be slow.
        let reply =
            self.replicas.write(&call).await.map_err(|status| self.failure(LIST, &status))?;
        Api::V1.decode_page(&reply).map(Some)
    }
}
