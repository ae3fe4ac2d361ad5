//! Agent Substrate's control plane, `ateapi`, as a backend.

mod api;
mod replicas;

mod wire {
    include!(concat!(env!("OUT_DIR"), "/substrate.rs"));
}

use std::{net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use prost::Message;
use rouse_core::{
    Trace,
    backend::{Backend, Failure, Fault, Page, Route, SuspendError},
};
use rouse_proto::ActorId;
use tonic::{Code, Status};

pub use self::api::{Api, State};
use self::replicas::{Call, Replicas};
use super::credentials::Credentials;
use crate::net::HostPort;

const GET_ACTOR: &str = "/ateapi.Control/GetActor";
const RESUME_ACTOR: &str = "/ateapi.Control/ResumeActor";

pub(crate) struct Workers {
    pub port: u16,
    pub route_ttl: Duration,
}

pub(crate) struct SubstrateBackend {
    api: Api,
    workers: Workers,
    replicas: Arc<Replicas>,
    credentials: Credentials,
}

impl SubstrateBackend {
    pub fn new(
        peer: HostPort,
        credentials: Credentials,
        api: Api,
        workers: Workers,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            api,
            workers,
            replicas: Replicas::new(peer, credentials.dialer.clone())?,
            credentials,
        })
    }

    fn call(&self, path: &'static str, actor: &ActorId, trace: &Trace) -> Call {
        let (atespace, name) = (actor.space().unwrap_or_default().into(), actor.name().into());
        let request = wire::ActorRequest { actor: Some(wire::ObjectRef { atespace, name }) };
        Call {
            path,
            message: request.encode_to_vec(),
            headers: self.credentials.call_headers(trace),
        }
    }

    /// Takes no lock, so it works while a crashed ateapi's lock is stuck.
    async fn state(&self, actor: &ActorId, trace: &Trace) -> Result<State, Failure> {
        if actor.space().is_none() {
            return Err(Failure::new(Fault::BadName, "a Substrate actor is named atespace/name"));
        }
        let reply = self
            .replicas
            .read(&self.call(GET_ACTOR, actor, trace))
            .await
            .map_err(|status| self.failure(&status))?;
        self.api.decode_actor(&reply)
    }

    fn route(&self, state: State) -> Result<Option<Route>, Failure> {
        match state {
            State::Running(ip) => {
                let address = SocketAddr::new(ip.to_canonical(), self.workers.port);
                Ok(Some(Route { address, ttl: self.workers.route_ttl, idle: None }))
            }
            State::Stopped | State::Stopping => Ok(None),
            State::Broken(state) => {
                Err(Failure::new(Fault::Broken, format!("the actor is {state}")))
            }
        }
    }

    fn failure(&self, status: &Status) -> Failure {
        let (fault, hint) = match status.code() {
            Code::NotFound => (Fault::NotFound, ""),
            Code::PermissionDenied => (Fault::Denied, ""),
            Code::Unauthenticated => (
                Fault::Unavailable,
                "ateapi rejected Rouse's credentials; check --backend-token-file and --backend-cert. ",
            ),
            Code::Aborted => (Fault::Locked, ""),
            Code::FailedPrecondition => (self.api.failed_precondition(), ""),
            Code::ResourceExhausted => (Fault::Full, ""),
            Code::Unavailable | Code::DeadlineExceeded | Code::Internal => (Fault::Unavailable, ""),
            Code::Unimplemented => return self.api.misfit(status.message()),
            _ => (Fault::Broken, ""),
        };
        Failure::new(fault, format!("{hint}{:?}: {}", status.code(), status.message()))
    }

    /// ateapi gives FAILED_PRECONDITION for several things, and only the actor's state tells which.
    async fn explain(
        &self,
        status: &Status,
        actor: &ActorId,
        trace: &Trace,
    ) -> Result<Route, Failure> {
        let state = self.state(actor, trace).await?;
        let failure = self.failure(status);
        match self.route(state)? {
            Some(route) => Ok(route),
            None if state == State::Stopping => Err(Failure::new(Fault::Locked, failure.cause)),
            None => Err(failure),
        }
    }
}

#[async_trait]
impl Backend for SubstrateBackend {
    async fn lookup(&self, actor: &ActorId, trace: &Trace) -> Result<Option<Route>, Failure> {
        self.route(self.state(actor, trace).await?)
    }

    // ateapi has a lock of its own and takes no fencing token.
    async fn resume(&self, actor: &ActorId, _: u64, trace: &Trace) -> Result<Route, Failure> {
        match self.replicas.write(&self.call(RESUME_ACTOR, actor, trace)).await {
            Ok(reply) => self.route(self.api.decode_resumed(&reply)?)?.ok_or_else(|| {
                Failure::new(Fault::Starting, "ResumeActor returned before the actor ran")
            }),
            Err(status) if status.code() == Code::FailedPrecondition => {
                self.explain(&status, actor, trace).await
            }
            Err(status) => Err(self.failure(&status)),
        }
    }

    async fn suspend(&self, _: &ActorId, _: u64) -> Result<(), SuspendError> {
        Err(SuspendError::Refused(format!("Rouse cannot suspend actors on Substrate {}", self.api)))
    }

    async fn list(&self, _: Option<&str>) -> Result<Option<Page>, Failure> {
        Ok(None)
    }
}
