//! This module defines the [`Directory`], a snapshot of the listed actors that can be searched by
//! id, host or container. The `Catalog` publishes one after each change, and the server answers the
//! filter's `Resolve` calls from it.
//!
//! The modules `claims`, `discovered` and `needs` hold more of its methods.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt,
    hash::Hash,
    net::SocketAddr,
    str::FromStr,
    sync::Arc,
};

use prost::Message;
use rouse_proto::{ActorId, v1::ResolveResponse};
use rouse_system::Digest;

use super::{
    Problem,
    actor::{ActorSpec, Platform},
    discovered::FileDefaults,
    hosts::HostTable,
    labels::ActorLabels,
};

/// The name under which settings are listed, which stands for one actor or a whole family.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ListedName {
    /// A single actor, written as `NAME` or `SPACE/NAME`.
    One(ActorId),
    /// A family, written as `{name}` or `SPACE/{name}`, which has an actor for each name.
    Family {
        /// The space that the members are in, or `None` for actors that have no space.
        space: Option<String>,
    },
}

impl ListedName {
    /// Returns the space of the actor or family, if it is in one.
    pub fn space(&self) -> Option<&str> {
        match self {
            Self::One(actor) => actor.space(),
            Self::Family { space } => space.as_deref(),
        }
    }

    /// Returns the host that applies when there is no `hosts` key, with `{name}` still to be filled
    /// in.
    pub fn default_host(&self) -> String {
        self.space()
            .map_or("{name}.localhost".into(), |space| format!("{{name}}.{space}.localhost"))
    }
}

impl FromStr for ListedName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let fix = "write NAME, SPACE/NAME or SPACE/{name}; each part has 1 to 63 letters, digits or inner hyphens";
        match text.strip_suffix("{name}").filter(|rest| rest.is_empty() || rest.ends_with('/')) {
            Some(rest) => {
                let member: ActorId = format!("{rest}member").parse().map_err(|_| fix)?;
                Ok(Self::Family { space: member.space().map(str::to_owned) })
            }
            None => text.parse().map(Self::One).map_err(|_| fix),
        }
    }
}

impl fmt::Display for ListedName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(actor) => actor.fmt(f),
            Self::Family { space: Some(space) } => write!(f, "{space}/{{name}}"),
            Self::Family { space: None } => f.write_str("{name}"),
        }
    }
}

/// One entry of the directory: an actor or a family, with its settings.
#[derive(Clone)]
pub struct Listing {
    /// The name as it was written in the file, which error messages use to find its line.
    pub key: String,
    /// The parsed name, in lower case.
    pub name: ListedName,
    /// The checked settings, which all of a family's members share.
    pub spec: Arc<ActorSpec>,
}

impl Listing {
    /// Returns the one actor, or the members that a family lists in `names`.
    pub(crate) fn actors(&self) -> impl Iterator<Item = &ActorId> {
        let one = if let ListedName::One(actor) = &self.name { Some(actor) } else { None };
        one.into_iter().chain(self.spec.names.iter().flatten())
    }
}

/// A snapshot of the listed actors and their settings, indexed by name, host and container.
#[derive(Clone, Default)]
pub struct Directory {
    pub(crate) listings: BTreeMap<ListedName, Listing>,
    pub(crate) hosts: HostTable,
    /// A hash of all that `resolve` can answer, by which the filter tells that its answers are
    /// current.
    version: u64,
    /// The actors that have the key `awake`, in order. The core asks for them every second.
    scheduled: Vec<ActorId>,
    /// The owner of each container, by the container's name or id. A family's containers are found
    /// through `families` instead.
    pub(crate) containers: HashMap<String, ListedName>,
    /// The listings that are families, which `actor_in` searches one by one.
    pub(crate) families: Vec<Listing>,
    /// The defaults that discovered actors are to get.
    pub(crate) defaults: Arc<FileDefaults>,
    /// The discovered actors that have a `hosts` label, and whether each has been refused a host.
    pub(crate) label_claims: HashMap<ActorId, bool>,
    /// The labels that each discovered actor goes by, once bad ones have been replaced.
    pub(crate) labels: HashMap<ActorId, ActorLabels>,
}

impl Directory {
    /// Builds a directory, and checks the listings against each other. No two may share a name, a
    /// host, a command's port, a `tcp` address or a container, and all needs must be possible to
    /// meet, as must every `awake: always`.
    pub fn new(listings: Vec<Listing>) -> Result<Self, Problem> {
        let (mut directory, mut ports) = (Self::default(), HashMap::new());
        let mut listeners = HashMap::new();
        for listing in listings {
            let Listing { key, name, spec } = &listing;
            if let Some(Listing { key: other, .. }) = directory.listings.get(name) {
                let fix = format!("`{other}` is the same name, since case makes no difference");
                return Err(Problem::new(&["actors", key], fix));
            }
            for claim in &spec.hosts {
                directory.hosts.add(claim, name).map_err(|other| {
                    let fix = format!("`{other}` has {claim} too; give each host to one actor");
                    Problem::new(&["actors", key, "hosts"], fix)
                })?;
            }
            let own_port = spec.command().and(spec.port());
            if let Some(other) = own_port.and_then(|port| ports.insert(port, name.clone())) {
                let fix = format!("`{other}` has it too; remove it, and use {{port}}");
                return Err(Problem::new(&["actors", key, "port"], fix));
            }
            if let Some(other) = spec.tcp.and_then(|listen| listeners.insert(listen, name.clone()))
            {
                let fix = format!("`{other}` has it too; choose another");
                return Err(Problem::new(&["actors", key, "tcp"], fix));
            }
            if let Platform::Container(container) = &spec.platform
                && let Some(other) = directory.containers.insert(container.clone(), name.clone())
            {
                let fix = format!("`{other}` has it too; give each container to one actor");
                return Err(Problem::new(&["actors", key, "container"], fix));
            }
            if let ListedName::Family { .. } = name {
                directory.families.push(listing.clone());
            }
            directory.listings.insert(name.clone(), listing);
        }
        for listing in directory.listings() {
            let explain = |fix| Problem::new(&["actors", &listing.key, "needs"], fix);
            directory.check_needs(listing).map_err(explain)?;
        }
        directory.check_always_awake_fit()?;
        Ok(directory.finished())
    }

    /// Returns whether any listed actor or family is a Docker container.
    pub fn has_containers(&self) -> bool {
        !self.containers.is_empty()
    }

    /// Returns whether any program runs as a user of its own, so that other people have accounts on
    /// this machine.
    pub fn has_other_users(&self) -> bool {
        self.listings().any(|one| one.spec.command().is_some() && one.spec.user().is_some())
    }

    /// Returns the actor that runs in the container with this name or id.
    pub fn actor_in(&self, container: &str) -> Option<ActorId> {
        if let Some(ListedName::One(actor)) = self.containers.get(container) {
            return Some(actor.clone());
        }
        self.families.iter().find_map(|Listing { name, spec, .. }| {
            let Platform::Container(pattern) = &spec.platform else { return None };
            let (before, after) = pattern.split_once("{name}")?;
            let own = container.strip_prefix(before)?.strip_suffix(after)?;
            let actor = ActorId::from_parts(name.space(), own).ok()?;
            (spec.includes(&actor) && self.spec(&actor)?.container_of(&actor)? == container)
                .then_some(actor)
        })
    }

    /// Returns the directory with all that follows from its listings: its scheduled actors and its
    /// version. The version comes from nothing but what `resolve` can answer, so replicas that have
    /// come to the same answers in different ways give the same one.
    pub(crate) fn finished(self) -> Self {
        let add = |digest: Digest, Listing { name, spec, .. }: &Listing| {
            let hosts: Vec<_> = spec.hosts.iter().map(ToString::to_string).collect();
            let has_label_claim =
                matches!(name, ListedName::One(actor) if self.label_claims.contains_key(actor));
            let digest = digest.text(&name.to_string()).texts(&hosts).bytes(&[
                spec.has_own_hosts().into(),
                has_label_claim.into(),
                spec.is_private.into(),
            ]);
            digest.bytes(&spec.for_filter().encode_to_vec())
        };
        let version = self.listings().fold(Digest::default(), add).number();
        let is_scheduled = |actor: &&ActorId| {
            self.spec(actor).is_some_and(|spec| spec.awake().is_some() && spec.problem.is_none())
        };
        let scheduled: BTreeSet<_> = self.actors().filter(is_scheduled).cloned().collect();
        Self { version, scheduled: scheduled.into_iter().collect(), ..self }
    }

    /// Returns whether both directories give the same actors the same settings.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let specs = |one: &Self| {
            one.listings().map(|one| (one.name.clone(), one.spec.clone())).collect::<Vec<_>>()
        };
        self.defaults == other.defaults && specs(self) == specs(other)
    }

    /// Returns every listing in order of name, with single actors before families.
    pub fn listings(&self) -> impl Iterator<Item = &Listing> + Clone {
        self.listings.values()
    }

    /// Returns each `tcp` address, with the actor that a connection to it wakes.
    pub fn tcp_listeners(&self) -> Vec<(SocketAddr, &ActorId)> {
        let listeners = self.listings().filter_map(|listing| match &listing.name {
            ListedName::One(actor) => Some((listing.spec.tcp?, actor)),
            ListedName::Family { .. } => None,
        });
        listeners.collect()
    }

    /// Returns every actor that is listed by name, alone or in a family's `names`, in the order of
    /// the listings.
    pub fn actors(&self) -> impl Iterator<Item = &ActorId> {
        self.listings().flat_map(Listing::actors)
    }

    /// Returns the actors that have the key `awake` and can be woken.
    pub fn scheduled(&self) -> &[ActorId] {
        &self.scheduled
    }

    /// Returns the actor's own listing, or else that of its space's family, even if the family's
    /// `names` leaves the actor out.
    pub fn find(&self, actor: &ActorId) -> Option<&Listing> {
        if self.listings.is_empty() {
            return None;
        }
        let family = || ListedName::Family { space: actor.space().map(str::to_owned) };
        self.listings.get(&ListedName::One(actor.clone())).or_else(|| self.listings.get(&family()))
    }

    /// Returns the settings in the listing that [`Self::find`] returns for the actor.
    pub fn spec(&self, actor: &ActorId) -> Option<&Arc<ActorSpec>> {
        self.find(actor).map(|listing| &listing.spec)
    }

    /// Answers the filter's `Resolve` call with the actor that a request is for, and that actor's
    /// settings. The answer names no actor if nothing matches.
    ///
    /// `guess` is the actor that the gateway takes the request for by its own rules. If `host` is
    /// given, the guess was made from that host.
    pub fn resolve(&self, host: Option<&str>, guess: Option<ActorId>) -> ResolveResponse {
        let is_open = |actor: &ActorId| {
            self.spec(actor)
                .is_none_or(|spec| !spec.is_private && (host.is_none() || !spec.has_own_hosts()))
        };
        // A family's pattern does not lead to a member that is listed with hosts of its own.
        let is_its_claim = |actor: &ActorId, by: &ListedName| {
            self.find(actor).is_some_and(|listing| listing.name == *by) || is_open(actor)
        };
        let claimed = host.and_then(|host| self.hosts.actor(host));
        let claimed = claimed.filter(|(actor, by)| is_its_claim(actor, by)).map(|(actor, _)| actor);
        let guess = guess.filter(is_open);
        // If the gateway's own pattern leads to a listed actor, the host counts as that actor's
        // default host, which no label may take.
        let is_default = guess.as_ref().is_some_and(|actor| self.find(actor).is_some());
        let actor =
            claimed.filter(|actor| !is_default || !self.label_claims.contains_key(actor)).or(guess);
        let settings =
            actor.as_ref().and_then(|actor| self.spec(actor)).map(|spec| spec.for_filter());
        ResolveResponse {
            // The filter takes a version of 0 for no answer.
            version: self.version.max(1),
            actor: actor.map(|actor| actor.to_string()).unwrap_or_default(),
            ..settings.unwrap_or_default()
        }
    }
}
