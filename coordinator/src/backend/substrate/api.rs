//! What differs between versions of Substrate. A new version is a variant here and a message
//! in `ateapi.proto`.

use std::{fmt, net::IpAddr};

use prost::Message;
use rouse_core::backend::{Failure, Fault};

use super::wire;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Api {
    #[value(name = "2026-07")]
    V2026_07,
    #[default]
    #[value(name = "2026-08")]
    V2026_08,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Running(IpAddr),
    /// Resuming, suspended or paused: a resume can go ahead.
    Stopped,
    /// Suspending or pausing.
    Stopping,
    /// Crashed or being deleted.
    Broken(&'static str),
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

    /// What FAILED_PRECONDITION means for an actor that is not stopping.
    pub(super) fn failed_precondition(self) -> Fault {
        match self {
            Self::V2026_07 => Fault::Full,
            Self::V2026_08 => Fault::Broken,
        }
    }

    pub fn decode_actor(self, bytes: &[u8]) -> Result<State, Failure> {
        let fields = match self {
            Self::V2026_07 => wire::Actor202607::decode(bytes).map(|a| (a.state, a.worker_ip)),
            Self::V2026_08 => wire::Actor202608::decode(bytes).map(|actor| {
                let status = actor.status.unwrap_or_default();
                (status.state, status.worker.unwrap_or_default().ip)
            }),
        };
        let (state, ip) = fields.map_err(|error| self.misfit(error))?;
        match state {
            2 => ip
                .parse()
                .map(State::Running)
                .map_err(|_| self.misfit("it runs but has no worker IP")),
            1 | 4 | 6 => Ok(State::Stopped),
            3 | 5 => Ok(State::Stopping),
            7 => Ok(State::Broken("CRASHED")),
            8 if self != Self::V2026_07 => Ok(State::Broken("DELETING")),
            other => Err(self.misfit(format_args!("its state is {other}"))),
        }
    }

    pub fn decode_resumed(self, bytes: &[u8]) -> Result<State, Failure> {
        let response =
            wire::ResumeActorResponse::decode(bytes).map_err(|error| self.misfit(error))?;
        self.decode_actor(&response.actor)
    }

    pub(super) fn misfit(self, what: impl fmt::Display) -> Failure {
        let fix = "set it to the version that ateapi runs";
        Failure::new(
            Fault::Broken,
            format!("the reply does not fit --substrate-api {self}; {fix} ({what})"),
        )
    }
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = clap::ValueEnum::to_possible_value(self).ok_or(fmt::Error)?;
        f.write_str(value.get_name())
    }
}
