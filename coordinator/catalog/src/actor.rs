//! This module defines an actor's settings: the keys that users write ([`ActorKeys`]), and the
//! checked form that the rest of Rouse reads ([`ActorSpec`]).
//!
//! A new key is a field of [`ActorKeys`], which any backend can then read with [`ActorSpec::key`].
//! The field's doc comment describes the key in the manual and in the JSON Schema. If the core or
//! the filter acts on the key, [`ActorSpec::policy`] or [`ActorSpec::for_filter`] passes it on.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    num::NonZero,
    path::Path,
    sync::Arc,
    time::Duration,
};

use rouse_core::{Group, Idle, Policy, ReadyCheck};
use rouse_proto::{ActorId, timing::millis, v1::ResolveResponse};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    awake::Awake,
    directory::ListedName,
    hosts::HostClaim,
    key_types::{
        self, Hold, IdleTime, Listen, Listener, Number, Passive, QuietConnections, Ready, Scalar,
        SleepMode, StopSignal, Time, WakeOn, Words,
    },
};

/// How long a stop may take before it becomes a kill, unless the actor or its platform says
/// otherwise.
pub const DEFAULT_STOP_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_START_TIMEOUT: Duration = Duration::from_secs(300);
const DEFAULT_IDLE: Idle = Idle::After(Duration::from_secs(15 * 60));
const DEFAULT_HOLD: Duration = Duration::from_secs(60);
/// A timeout that is too long ever to be reached. The core needs no real limit on a local backend's
/// calls, since the actor's own timeouts bound them.
const NO_LIMIT: Duration = Duration::from_secs(3 * 86_400);

/// The settings of one actor or family, as they are written in rouse.yaml.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an actor's keys, such as `command:`")]
#[schemars(rename = "Keys")]
pub struct ActorKeys {
    /// The program to run. A string runs under `sh -c`, and a list runs as it is. `{port}` and
    /// `{name}` are filled in.
    pub command: Option<Words>,
    /// The name of a Docker container that exists already. A family's has `{name}` in it.
    pub container: Option<String>,
    /// The URL of an HTTP backend that runs the actor. It gets the `--backend-*` credentials,
    /// unless `--backend` names another server. An actor that has no `command`, `container` or
    /// `backend` is run by the coordinator's own backend.
    pub backend: Option<String>,
    /// The hosts that lead to the actor: exact names, a family's `{name}` patterns, `"*.suffix"` or
    /// `"*"`. They win in that order, and all win over `--host-pattern`, which does not lead to an
    /// actor that has this key. Default: `NAME.localhost`, or `NAME.SPACE.localhost`.
    pub hosts: Option<Words>,
    /// The port that the actor listens on. Default: a free one, or a container's only exposed one.
    #[serde(default, deserialize_with = "key_types::port")]
    #[schemars(with = "Option<Number>")]
    pub port: Option<NonZero<u16>>,
    /// Whose socket may listen on a program's port. Default: `own`.
    pub listener: Option<Listener>,
    /// An address at which a TCP connection wakes and reaches the actor. A change needs a restart.
    pub tcp: Option<Listen>,
    /// The folder that the actor's commands run in. In a family of programs, a name whose folder
    /// does not exist gets `actor_not_found`. Default: this file's folder.
    #[serde(default, deserialize_with = "key_types::folder")]
    #[schemars(with = "Option<String>")]
    pub dir: Option<String>,
    /// The user that the actor's commands run as, or `USER:GROUP`. `{name}` is filled in. Default:
    /// Rouse's own.
    pub user: Option<String>,
    /// One or more files of variables for the actor's commands, as Compose reads them. `env` wins
    /// over them.
    pub env_file: Option<Words>,
    /// Environment variables for the actor's commands.
    #[schemars(with = "Option<BTreeMap<String, Scalar>>")]
    pub env: Option<BTreeMap<String, String>>,
    /// The names of a family's members. Default: any.
    pub names: Option<Words>,
    /// How Rouse tells that the actor is ready for requests: `tcp`, `http`, `http:/PATH`, `none`,
    /// `exec:COMMAND`, which must exit with 0, or `exit` for a job. Default: `tcp`, and a
    /// container's health check too.
    pub ready: Option<Ready>,
    /// How long the actor may take to become ready. For a backend's actor, it takes the place of
    /// `--resume-timeout`. Default: `5m`.
    pub start_timeout: Option<Time>,
    /// A command that stops the program, in place of the signal. `{pid}` is filled in too.
    pub stop: Option<Words>,
    /// The signal that stops the program. Default: `TERM`.
    pub stop_signal: Option<StopSignal>,
    /// How long the actor has to exit once it is told to stop, before it is killed. Default: `10s`.
    pub stop_timeout: Option<Time>,
    /// How long a request waits for the actor, up to an hour. `--max-hold` caps it, though under
    /// `rouse run` only if that is set. Default: `60s`.
    pub hold: Option<Hold>,
    /// How long the actor may go unused before it sleeps: `2s` or more, or `never`. An actor that
    /// lacks this key takes its backend's `idle_ms` (which is read only if `--idle` is given), or
    /// else `--idle`, or else the key under `defaults`. Default: `15m`.
    pub idle: Option<IdleTime>,
    /// How the actor is put to sleep. Writing `stop` out also accepts that a container's tmpfs is
    /// emptied. Default: `stop`.
    pub sleep: Option<SleepMode>,
    /// Whether a WebSocket or a TCP connection keeps the actor awake while no data passes. Default:
    /// `keep_awake`.
    pub quiet_connections: Option<QuietConnections>,
    /// How the actor is asked, just before a sleep, whether it has work in the background:
    /// `http:/PATH`, where 409 or 423 means busy, or a command that exits with 0 while it is busy,
    /// or `none`.
    pub busy: Option<Words>,
    /// Text that makes a 2xx answer to `busy: http:/PATH` mean busy too.
    #[schemars(with = "Option<Scalar>")]
    pub busy_if: Option<String>,
    /// When the actor is kept awake with no request: `always`, or a list of windows.
    pub awake: Option<Awake>,
    /// Actors that are made ready first, and stay awake while this one is.
    pub needs: Option<Words>,
    /// How many actors of the family or group may run at once, not counting paused ones.
    /// Default: 100 for a family.
    #[serde(default, deserialize_with = "key_types::count")]
    #[schemars(with = "Option<Number>")]
    pub max_awake: Option<NonZero<u32>>,
    /// How many actors of the family or group may stay paused in memory. Default: 100 programs, and
    /// any number of containers.
    #[serde(default, deserialize_with = "key_types::count_or_zero")]
    #[schemars(with = "Option<Number>")]
    pub max_paused: Option<u32>,
    /// A name. Actors with the same group share `max_awake` and `max_paused`.
    pub group: Option<String>,
    /// Which requests wake the actor. Default: `request`.
    pub wake_on: Option<WakeOn>,
    /// Rules for requests that neither wake the actor nor keep it awake.
    pub passive: Option<Vec<Passive>>,
    /// The page that a browser sees while the actor starts: `true`, `false`, or the path of an HTML
    /// file. Default: `true`.
    #[schemars(with = "Option<Scalar>")]
    pub waiting_page: Option<Words>,
}

impl ActorKeys {
    /// Returns a key that is given here and that only a program can have.
    pub(crate) fn program_only_key(&self) -> Option<&'static str> {
        let keys = [
            ("stop", self.stop.is_some()),
            ("stop_signal", self.stop_signal.is_some()),
            ("listener", self.listener.is_some()),
        ];
        keys.into_iter().find(|(_, is_given)| *is_given).map(|(key, _)| key)
    }
    /// Returns a key that is given here and that only a program or a container can have.
    pub(crate) fn local_only_key(&self) -> Option<&'static str> {
        let keys = [
            ("port", self.port.is_some()),
            ("stop_timeout", self.stop_timeout.is_some()),
            ("sleep", self.sleep.is_some()),
            ("max_awake", self.max_awake.is_some()),
            ("max_paused", self.max_paused.is_some()),
            ("group", self.group.is_some()),
        ];
        keys.into_iter().find(|(_, is_given)| *is_given).map(|(key, _)| key)
    }
}

/// The checked settings of one actor or one family. The fields hold what had to be worked out from
/// several keys or actors, and every other key is read through [`Self::key`].
#[derive(Clone, Debug, PartialEq)]
pub struct ActorSpec {
    /// The keys that are written on the actor itself.
    pub(crate) own: ActorKeys,
    /// The keys under `defaults`, which stand in for those that the actor lacks.
    pub(crate) defaults: Arc<ActorKeys>,
    /// Whether these are the settings of a family, whose members' names come from clients.
    pub(crate) is_family: bool,
    /// What runs the actor.
    pub platform: Platform,
    /// The hosts that lead to the actor, without any that it has lost to another.
    pub hosts: Vec<HostClaim>,
    /// Whether a gateway leads to the actor only by its `hosts`, and by no other way of naming it.
    pub(crate) is_private: bool,
    /// The address at which a TCP connection wakes the actor.
    pub tcp: Option<SocketAddr>,
    /// The settings file's folder, at which a relative `dir` starts.
    pub(crate) folder: Arc<Path>,
    /// The variables for the actor's commands, which are those of the defaults merged with its own.
    pub env: BTreeMap<String, String>,
    /// The only members that a family has, if it lists them.
    pub names: Option<BTreeSet<ActorId>>,
    /// The actors that this one needs. A family here stands for its member of the same name.
    pub needs: Vec<ListedName>,
    /// The group that the actor counts against, with the least `max_awake` of the group's actors.
    pub group: Option<Group>,
    /// The least `max_paused` of the actors in the group, if any of them has that key.
    pub max_paused: Option<usize>,
    /// What a browser is shown while the actor starts.
    pub waiting_page: WaitingPage,
    /// What is wrong with a discovered actor. An actor that has a problem is served while it runs,
    /// and is neither woken nor put to sleep.
    pub problem: Option<String>,
}

/// What runs an actor. The registry of backends maps each of these to a backend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Platform {
    /// Rouse runs this command on its own machine.
    Command(Words),
    /// Docker has a container with this id, or with this name, which may hold `{name}`.
    Container(String),
    /// The HTTP backend at this URL runs the actor.
    Http(url::Url),
    /// The coordinator's `--backend` runs the actor.
    Default,
}

/// What a browser is shown while an actor starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WaitingPage {
    /// The browser's request is held like any other.
    Off,
    /// The browser gets the filter's own page.
    Standard,
    /// The browser gets this HTML.
    Own(Arc<str>),
}

impl Platform {
    /// Returns whether this coordinator itself starts and stops the actor.
    pub fn is_local(&self) -> bool {
        matches!(self, Self::Command(_) | Self::Container(_))
    }
}

impl ActorSpec {
    /// Returns the actor's own value of a key, or else the one under `defaults`.
    pub fn key<T>(&self, field: impl Fn(&ActorKeys) -> &Option<T>) -> Option<&T> {
        field(&self.own).as_ref().or(field(&self.defaults).as_ref())
    }

    /// Returns whether a key is written on the actor itself, and not under `defaults`.
    pub fn has_own<T>(&self, field: impl Fn(&ActorKeys) -> &Option<T>) -> bool {
        field(&self.own).is_some()
    }

    /// Returns how the core is to treat the actor. `base` is what the coordinator's flags say.
    pub fn policy(&self, base: &Policy) -> Policy {
        let default_idle = self.defaults.idle.as_ref().map_or(DEFAULT_IDLE, |idle| idle.0);
        let idle = Some(self.own_idle().or(base.idle).unwrap_or(default_idle));
        let backend = match &self.platform {
            Platform::Command(_) => "command".into(),
            Platform::Container(_) => "container".into(),
            Platform::Http(url) => url.as_str().into(),
            Platform::Default => base.backend.clone(),
        };
        let is_local = self.platform.is_local();
        let base = if is_local { local_policy(base) } else { base.clone() };
        let ready_check = match self.ready() {
            // A local backend has run the actor's own check already, and there may be no port to try.
            ready if is_local && (ready == Some(&ReadyCheck::None) || !self.takes_requests()) => {
                ReadyCheck::None
            }
            Some(own) if !is_local => own.clone(),
            _ => base.ready_check.clone(),
        };
        let start_timeout = self.key(|keys| &keys.start_timeout).filter(|_| !is_local);
        let resume_timeout = start_timeout.map_or(base.resume_timeout, |time| time.0);
        let wakes_only_by_hand = self.key(|keys| &keys.wake_on) == Some(&WakeOn::Never);
        let sleeps_when_quiet = self
            .key(|keys| &keys.quiet_connections)
            .map_or(base.sleeps_when_quiet, |given| *given == QuietConnections::Sleep);
        let sleep_closes_connections = match self.platform {
            Platform::Command(_) | Platform::Container(_) => self.sleep() == SleepMode::Stop,
            Platform::Http(_) => false,
            Platform::Default => base.sleep_closes_connections,
        };
        Policy {
            backend,
            idle,
            ready_check,
            resume_timeout,
            wakes_only_by_hand,
            sleeps_when_quiet,
            sleep_closes_connections,
            ..base
        }
    }

    /// Returns the settings that the filter acts on, without an actor's name or a version.
    pub fn for_filter(&self) -> ResolveResponse {
        let passive = self.key(|keys| &keys.passive).into_iter().flatten();
        ResolveResponse {
            hold_ms: Some(millis(self.key(|keys| &keys.hold).map_or(DEFAULT_HOLD, |hold| hold.0))),
            waiting_page: Some(self.waiting_page != WaitingPage::Off),
            wakes_only_on_navigation: self.key(|keys| &keys.wake_on) == Some(&WakeOn::Navigation),
            passive: passive.map(|rule| rule.0.clone()).collect(),
            ..ResolveResponse::default()
        }
    }

    /// Returns when the actor is kept awake, or `None` if it never is. The defaults' `awake` does not
    /// apply to a family whose members are not known.
    pub fn awake(&self) -> Option<&Awake> {
        let is_known = !self.is_family || self.names.is_some();
        self.key(|keys| &keys.awake).filter(|awake| is_known && awake.is_ever())
    }

    /// Returns the `idle` that is written on the actor itself, which wins over its backend's.
    pub fn own_idle(&self) -> Option<Idle> {
        self.own.idle.as_ref().map(|idle| idle.0)
    }

    /// Returns the port that the actor listens on, if a key gives one.
    pub fn port(&self) -> Option<u16> {
        self.key(|keys| &keys.port).map(|port| port.get())
    }

    /// Returns the actor's ready check, if a key gives one.
    pub fn ready(&self) -> Option<&ReadyCheck> {
        self.key(|keys| &keys.ready).map(|ready| &ready.0)
    }

    /// Returns how long a program or a container may take to become ready.
    pub fn start_timeout(&self) -> Duration {
        self.key(|keys| &keys.start_timeout).map_or(DEFAULT_START_TIMEOUT, |time| time.0)
    }

    /// Returns how long a stop may take before it becomes a kill, if a key gives that time.
    pub fn stop_timeout(&self) -> Option<Duration> {
        self.key(|keys| &keys.stop_timeout).map(|time| time.0)
    }

    /// Returns whose socket may listen on the program's port.
    pub fn listener(&self) -> Listener {
        self.key(|keys| &keys.listener).copied().unwrap_or_default()
    }

    /// Returns whether the actor is a job, which is ready once it has exited with status 0.
    pub fn is_job(&self) -> bool {
        self.ready() == Some(&ReadyCheck::Exit)
    }

    /// Returns how the actor is put to sleep. A job is never paused, since it runs again at its next
    /// wake.
    pub fn sleep(&self) -> SleepMode {
        self.key(|keys| &keys.sleep).filter(|_| !self.is_job()).copied().unwrap_or_default()
    }

    /// Returns whether `hosts` is given or the actor is a job, in which case the gateway's host
    /// pattern does not lead to the actor.
    pub(crate) fn has_own_hosts(&self) -> bool {
        self.key(|keys| &keys.hosts).is_some() || self.is_job()
    }

    /// Returns whether clients can reach the actor. An actor that they cannot reach is only there
    /// as another's need.
    pub fn takes_requests(&self) -> bool {
        !self.hosts.is_empty() || self.tcp.is_some()
    }

    /// Returns the actor's command, if it is a program.
    pub fn command(&self) -> Option<&Words> {
        if let Platform::Command(words) = &self.platform { Some(words) } else { None }
    }

    /// Returns the name or id of the actor's container, if the actor is a container.
    pub fn container_of(&self, actor: &ActorId) -> Option<String> {
        let Platform::Container(name) = &self.platform else { return None };
        Some(name.replace("{name}", actor.name()))
    }

    /// Returns whether these settings cover the actor, which is false only if a family's `names`
    /// leaves it out.
    pub fn includes(&self, actor: &ActorId) -> bool {
        self.names.as_ref().is_none_or(|names| names.contains(actor))
    }

    /// Returns the actors that this one needs directly.
    pub fn needs_of(&self, actor: &ActorId) -> impl Iterator<Item = ActorId> {
        self.needs.iter().filter_map(|need| match need {
            ListedName::One(need) => Some(need.clone()),
            ListedName::Family { space } => {
                ActorId::from_parts(space.as_deref(), actor.name()).ok()
            }
        })
    }
}

/// Returns the policy of a local actor that has no settings, such as a program that has been
/// removed from the file and has not ended yet.
pub fn local_policy(base: &Policy) -> Policy {
    Policy {
        is_local: true,
        idle: Some(Idle::Never),
        ready_check: ReadyCheck::Tcp,
        resume_timeout: NO_LIMIT,
        suspend_timeout: NO_LIMIT,
        may_stop_unseen: false,
        sleep_closes_connections: true,
        ..base.clone()
    }
}
