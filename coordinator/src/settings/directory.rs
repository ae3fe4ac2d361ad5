//! The listed actors, by id and by host.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    hash::{BuildHasher, Hash},
    net::SocketAddr,
    str::FromStr,
    sync::Arc,
};

use fnv::FnvBuildHasher;
use rouse_proto::{ActorId, v1::ResolveResponse};

use super::{
    Problem,
    discovered::Defaults,
    hosts::Hosts,
    keys::WakeOn,
    labels::Labels,
    spec::{Platform, Spec, WaitingPage},
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Name {
    One(ActorId),
    Family { space: Option<String> },
}

impl Name {
    pub fn space(&self) -> Option<&str> {
        match self {
            Self::One(actor) => actor.space(),
            Self::Family { space } => space.as_deref(),
        }
    }

    pub fn default_host(&self) -> String {
        self.space()
            .map_or("{name}.localhost".into(), |space| format!("{{name}}.{space}.localhost"))
    }
}

impl FromStr for Name {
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

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(actor) => actor.fmt(f),
            Self::Family { space: Some(space) } => write!(f, "{space}/{{name}}"),
            Self::Family { space: None } => f.write_str("{name}"),
        }
    }
}

#[derive(Clone)]
pub struct Listing {
    /// As it was written.
    pub key: String,
    pub name: Name,
    pub spec: Arc<Spec>,
}

#[derive(Clone, Default)]
pub struct Directory {
    pub(super) listings: BTreeMap<Name, Listing>,
    pub(super) hosts: Hosts,
    pub(super) content_hash: u64,
    /// Whose each container is, unless it is a family's.
    pub(super) containers: HashMap<String, Name>,
    pub(super) families: Vec<Listing>,
    pub(super) defaults: Arc<Defaults>,
    /// The discovered actors that claim hosts, and whether each has lost one to another.
    pub(super) claimants: HashMap<ActorId, bool>,
    /// The labels that each discovered actor goes by, once bad ones have been replaced.
    pub(super) labels: HashMap<ActorId, Labels>,
}

impl Directory {
    /// `content` is all that the listings were made from.
    pub fn new(listings: Vec<Listing>, content: impl Hash) -> Result<Self, Problem> {
        let content_hash = FnvBuildHasher::default().hash_one(content);
        let (mut directory, mut ports) = (Self { content_hash, ..Self::default() }, HashMap::new());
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
            let own_port = spec.port.filter(|_| spec.is_command());
            if let Some(other) = own_port.and_then(|port| ports.insert(port, name.clone())) {
                let fix = format!("`{other}` has it too; remove it, and use {{port}}");
                return Err(Problem::new(&["actors", key, "port"], fix));
            }
            if let Some(other) = spec.tcp.and_then(|listen| listeners.insert(listen, name.clone()))
            {
                return Err(Problem::new(
                    &["actors", key, "tcp"],
                    format!("`{other}` has it too; choose another"),
                ));
            }
            if let Platform::Container(container) = &spec.platform
                && let Some(other) = directory.containers.insert(container.clone(), name.clone())
            {
                let fix = format!("`{other}` has it too; give each container to one actor");
                return Err(Problem::new(&["actors", key, "container"], fix));
            }
            if let Name::Family { .. } = name {
                directory.families.push(listing.clone());
            }
            directory.listings.insert(name.clone(), listing);
        }
        for listing in directory.listings() {
            let explain = |fix| Problem::new(&["actors", &listing.key, "needs"], fix);
            directory.check_needs(listing).map_err(explain)?;
        }
        Ok(directory)
    }

    pub(super) fn with_defaults(self, defaults: Defaults) -> Self {
        Self { defaults: Arc::new(defaults), ..self }
    }

    pub fn has_containers(&self) -> bool {
        !self.containers.is_empty()
    }

    /// By the container's name or id.
    pub fn actor_in(&self, container: &str) -> Option<ActorId> {
        if let Some(Name::One(actor)) = self.containers.get(container) {
            return Some(actor.clone());
        }
        self.families.iter().find_map(|Listing { name, spec, .. }| {
            let Platform::Container(pattern) = &spec.platform else { return None };
            let (before, after) = pattern.split_once("{name}")?;
            let own = container.strip_prefix(before)?.strip_suffix(after)?;
            let actor = ActorId::from_parts(name.space(), own).ok()?;
            let is_named = spec.names.as_ref().is_none_or(|names| names.contains(&actor));
            (is_named && self.spec(&actor)?.container_of(&actor)? == container).then_some(actor)
        })
    }

    /// Never 0.
    pub fn version(&self) -> u64 {
        self.content_hash.max(1)
    }

    pub fn listings(&self) -> impl Iterator<Item = &Listing> {
        self.listings.values()
    }

    pub fn tcp_listeners(&self) -> Vec<(SocketAddr, &Name)> {
        self.listings().filter_map(|listing| Some((listing.spec.tcp?, &listing.name))).collect()
    }

    /// Every actor that is named, in order.
    pub fn actors(&self) -> impl Iterator<Item = &ActorId> {
        self.listings().flat_map(|Listing { name, spec, .. }| {
            let one = if let Name::One(actor) = name { Some(actor) } else { None };
            one.into_iter().chain(spec.names.iter().flatten())
        })
    }

    /// Its own, or else its family's, even if `names` leaves it out.
    pub fn find(&self, actor: &ActorId) -> Option<&Listing> {
        let family = || Name::Family { space: actor.space().map(str::to_owned) };
        self.listings.get(&Name::One(actor.clone())).or_else(|| self.listings.get(&family()))
    }

    pub fn spec(&self, actor: &ActorId) -> Option<&Arc<Spec>> {
        self.find(actor).map(|listing| &listing.spec)
    }

    /// `guess` is what the gateway takes the request for, from the host if that is given.
    pub fn resolve(&self, host: Option<&str>, guess: Option<ActorId>) -> ResolveResponse {
        let is_open = |actor: &ActorId| {
            host.is_none() || self.spec(actor).is_none_or(|spec| !spec.has_own_hosts)
        };
        // A family's pattern is no way to a member that is listed with hosts of its own.
        let is_its_claim = |actor: &ActorId, by: &Name| {
            self.find(actor).is_some_and(|listing| listing.name == *by) || is_open(actor)
        };
        let claimed = host.and_then(|host| self.hosts.actor(host));
        let claimed = claimed.filter(|(actor, by)| is_its_claim(actor, by)).map(|(actor, _)| actor);
        let guess = guess.filter(is_open);
        // The gateway's own pattern makes that host the guessed actor's default one.
        let is_default = guess.as_ref().is_some_and(|actor| self.find(actor).is_some());
        let actor =
            claimed.filter(|actor| !is_default || !self.claimants.contains_key(actor)).or(guess);
        let bare = ResolveResponse {
            version: self.version(),
            actor: actor.as_ref().map(ActorId::to_string).unwrap_or_default(),
            ..ResolveResponse::default()
        };
        let Some(spec) = actor.and_then(|actor| self.spec(&actor)) else { return bare };
        ResolveResponse {
            hold_ms: Some(spec.hold.as_millis() as u64),
            waiting_page: Some(spec.waiting_page != WaitingPage::Off),
            wakes_only_on_navigation: spec.wake_on == WakeOn::Navigation,
            passive: spec.passive.clone(),
            ..bare
        }
    }
}
