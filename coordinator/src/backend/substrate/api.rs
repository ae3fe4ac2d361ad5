//! What differs between versions of Substrate. A new version is a variant here and a message
//! in `ateapi.proto`.

use std::{fmt, net::IpAddr};

use prost::Message;
use rouse_core::backend::{Failure, Fault, Page};
use rouse_proto::ActorId;

use super::wire;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Api {
    #[value(name = "2026-07")]
    V2026_07,
    #[default]
    #[value(name = "2026-08")]
    V2026_08,
    V1,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// With the name in its worker's certificate, if that is known.
    Running(IpAddr, Option<String>),
    /// Resuming, suspended or paused: a resume can go ahead.
    Stopped,
    /// Only a call to SuspendActor ends this, so it lasts if one was cut off.
    Suspending,
    /// Pausing or reverting.
    Changing,
    /// Crashed or being deleted.
    Broken(String),
}

impl Api {
    /// Whether workers speak mTLS and turn away requests for other actors. Only then may a
    /// route be cached or a connection reused.
    pub fn workers_check_identity(self) -> bool {
        self != Self::V2026_07
    }

    pub fn worker_port(self) -> u16 {
        if self.workers_check_identity() { 443 } else { 80 }
    }

    pub fn service(self) -> &'static str {
        if self == Self::V1 { "substrate.ateapi.v1.Control" } else { "ateapi.Control" }
    }

    /// One whose service has the other name.
    pub(super) fn other_generation(self) -> Self {
        if self == Self::V1 { Self::V2026_08 } else { Self::V1 }
    }

    /// What FAILED_PRECONDITION means for an actor that is not changing.
    pub(super) fn failed_precondition(self) -> Fault {
        if self == Self::V2026_07 { Fault::Full } else { Fault::Broken }
    }

    pub fn decode_actor(self, bytes: &[u8]) -> Result<State, Failure> {
        self.read_actor(bytes).map_err(|what| {
            let fits =
                |other: &Self| other.service() == self.service() && other.read_actor(bytes).is_ok();
            self.misfit([Self::V2026_07, Self::V2026_08].into_iter().find(fits), what)
        })
    }

    fn read_actor(self, bytes: &[u8]) -> Result<State, String> {
        let fields = match self {
            Self::V1 => return read_v1(wire::ActorV1::decode(bytes).map_err(|e| e.to_string())?),
            Self::V2026_07 => wire::Actor202607::decode(bytes).map(|a| (a.state, a.worker_ip)),
            Self::V2026_08 => wire::Actor202608::decode(bytes).map(|actor| {
                let status = actor.status.unwrap_or_default();
                (status.state, status.worker.unwrap_or_default().ip)
            }),
        };
        let (state, ip) = fields.map_err(|error| error.to_string())?;
        match state {
            2 => running(&[ip], String::new()),
            1 | 4 | 6 => Ok(State::Stopped),
            3 => Ok(State::Suspending),
            5 => Ok(State::Changing),
            7 => Ok(State::Broken("CRASHED".into())),
            8 if self == Self::V2026_08 => Ok(State::Broken("DELETING".into())),
            9 if self == Self::V2026_08 => Ok(State::Changing),
            other => Err(format!("its state is {other}")),
        }
    }

    /// The reply to ResumeActor or SuspendActor.
    pub fn decode_response(self, bytes: &[u8]) -> Result<State, Failure> {
        let response =
            wire::ActorResponse::decode(bytes).map_err(|error| self.misfit(None, error))?;
        self.decode_actor(&response.actor)
    }

    /// The running actors in a reply to ListActors, which only `v1` is asked for.
    pub fn decode_page(self, bytes: &[u8]) -> Result<Page, Failure> {
        let page =
            wire::ListActorsResponse::decode(bytes).map_err(|error| self.misfit(None, error))?;
        let id_if_running = |mut actor: wire::ActorV1| {
            let wire::ObjectRef { atespace, name } = actor.metadata.take()?;
            let runs = matches!(read_v1(actor), Ok(State::Running(..)));
            ActorId::from_parts(Some(&atespace), &name).ok().filter(|_| runs)
        };
        let cursor = Some(page.next_page_token).filter(|token| !token.is_empty());
        Ok(Page { actors: page.actors.into_iter().filter_map(id_if_running).collect(), cursor })
    }

    /// `right` is the version that the reply does fit, if that is known.
    pub(super) fn misfit(self, right: Option<Self>, what: impl fmt::Display) -> Failure {
        let fix = match right {
            Some(right) => format!("use --substrate-api {right}, for both serve and envoy-config"),
            None => "set it to the version that ateapi runs".into(),
        };
        Failure::new(
            Fault::Broken,
            format!("ateapi does not fit --substrate-api {self}; {fix} ({what})"),
        )
    }
}

fn read_v1(actor: wire::ActorV1) -> Result<State, String> {
    let status = actor.status.unwrap_or_default();
    let (worker, crash) = (status.worker.unwrap_or_default(), status.crash.unwrap_or_default());
    match status.state {
        2 => running(&worker.ips, worker.identity),
        1 | 4 => Ok(State::Stopped),
        3 => Ok(State::Suspending),
        5 if crash.message.is_empty() => Ok(State::Broken("CRASHED".into())),
        5 => Ok(State::Broken(format!("CRASHED: {}", crash.message))),
        6 => Ok(State::Broken("DELETING".into())),
        7 => Ok(State::Changing),
        other => Err(format!("its state is {other}")),
    }
}

fn running(ips: &[String], identity: String) -> Result<State, String> {
    let ip = ips.iter().find_map(|ip| ip.parse().ok()).ok_or("it runs but has no worker IP")?;
    // Envoy reads it as a list.
    if identity.contains(',') {
        return Err("its worker's identity has a comma".into());
    }
    Ok(State::Running(ip, Some(identity).filter(|identity| !identity.is_empty())))
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = clap::ValueEnum::to_possible_value(self).ok_or(fmt::Error)?;
        f.write_str(value.get_name())
    }
}
