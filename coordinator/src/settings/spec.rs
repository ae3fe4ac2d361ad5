//! An actor's settings, once its keys have been checked together and the defaults filled in.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rouse_core::{ready::ReadyCheck, sleep::Idle};
use rouse_proto::{ActorId, v1::PassiveRule};

use super::{
    Problem,
    directory::{Listing, Name},
    file::read_text,
    hosts::Claim,
    keys::{Keys, Sleep, WakeOn, Words},
};

const DEFAULT_IDLE: Idle = Idle::After(Duration::from_secs(15 * 60));
pub const DEFAULT_STOP_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_HOLD: Duration = Duration::from_secs(60);
const FAMILY_MAX_AWAKE: usize = 100;
const LARGEST_PAGE: u64 = 256 << 10;

#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    pub platform: Platform,
    pub hosts: Vec<Claim>,
    /// Then the gateway's host pattern does not lead to it.
    pub has_own_hosts: bool,
    pub port: Option<u16>,
    pub tcp: Option<SocketAddr>,
    pub folder: Arc<Path>,
    pub dir: Option<String>,
    pub env: BTreeMap<String, String>,
    pub names: Option<BTreeSet<ActorId>>,
    pub ready: Option<ReadyCheck>,
    pub start_timeout: Option<Duration>,
    pub stop_timeout: Option<Duration>,
    pub hold: Duration,
    /// The first wins over the backend and `--idle`, which win over the second.
    pub own_idle: Option<Idle>,
    pub default_idle: Idle,
    pub sleep: Sleep,
    /// Whether `sleep: stop` is written out, which accepts the loss of what a tmpfs holds.
    pub is_stop_explicit: bool,
    pub busy: Option<Words>,
    /// A family stands for its member of the same name.
    pub needs: Vec<Name>,
    pub group: Option<Group>,
    pub wake_on: WakeOn,
    pub passive: Vec<PassiveRule>,
    pub waiting_page: WaitingPage,
    /// What is wrong with a discovered actor. It is then served while it runs, and is neither woken
    /// nor put to sleep.
    pub problem: Option<String>,
}

/// What runs an actor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Platform {
    Command(Words),
    /// Its name, which may hold `{name}`, or its id.
    Container(String),
    Http(url::Url),
    /// The coordinator's `--backend`.
    Usual,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub name: Arc<str>,
    pub max_awake: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WaitingPage {
    Off,
    Standard,
    Own(Arc<str>),
}

pub type Pages = BTreeMap<PathBuf, Arc<str>>;

/// A key, and what to do about it.
pub type Mistake = (&'static str, String);

fn require(is_right: bool, key: &'static str, fix: &str) -> Result<(), Mistake> {
    is_right.then_some(()).ok_or_else(|| (key, fix.into()))
}

impl Spec {
    /// Where its commands run.
    pub fn dir_of(&self, actor: &ActorId) -> PathBuf {
        let dir = self.dir.as_ref().map(|dir| dir.replace("{name}", actor.name()));
        dir.map_or_else(|| self.folder.to_path_buf(), |dir| self.folder.join(dir))
    }

    pub fn is_command(&self) -> bool {
        matches!(self.platform, Platform::Command(_))
    }

    pub fn container_of(&self, actor: &ActorId) -> Option<String> {
        let Platform::Container(name) = &self.platform else { return None };
        Some(name.replace("{name}", actor.name()))
    }

    pub fn needs_of(&self, actor: &ActorId) -> impl Iterator<Item = ActorId> {
        self.needs.iter().filter_map(|need| match need {
            Name::One(need) => Some(need.clone()),
            Name::Family { space } => ActorId::from_parts(space.as_deref(), actor.name()).ok(),
        })
    }
}

impl Platform {
    /// Whether Rouse itself starts and stops it.
    pub fn is_local(&self) -> bool {
        matches!(self, Self::Command(_) | Self::Container(_))
    }
}

pub fn resolve_all(
    actors: &BTreeMap<String, Keys>,
    defaults: &Keys,
    folder: &Path,
    pages: &mut Pages,
) -> Result<Vec<Listing>, Problem> {
    let (folder, mut specs) = (Arc::from(folder), Vec::new());
    let mut limits = HashMap::new();
    for (key, own) in actors {
        let name: Name = key.parse().map_err(|fix| Problem::new(&["actors", key], fix))?;
        let spec = Resolver { name: &name, own, defaults };
        let spec = spec.platform().and_then(|platform| spec.spec(platform, &folder, pages));
        let spec = spec.map_err(|(at, fix)| Problem::new(&["actors", key, at], fix))?;
        if let Some(Group { name, max_awake }) = &spec.group {
            let least = limits.entry(name.clone()).or_insert(*max_awake);
            *least = (*max_awake).min(*least);
        }
        specs.push((key, name, spec));
    }
    let finish = |(key, name, mut spec): (&String, Name, Spec)| {
        if let Some(group) = &mut spec.group {
            group.max_awake = match (limits[&group.name], &name) {
                (usize::MAX, Name::Family { .. }) => FAMILY_MAX_AWAKE,
                (usize::MAX, Name::One(_)) => {
                    let fix = "give one of the group's actors a `max_awake`";
                    return Err(Problem::new(&["actors", key, "group"], fix));
                }
                (limit, _) => limit,
            };
        }
        Ok(Listing { key: key.clone(), name, spec: Arc::new(spec) })
    };
    specs.into_iter().map(finish).collect()
}

pub struct Resolver<'a> {
    pub name: &'a Name,
    pub own: &'a Keys,
    pub defaults: &'a Keys,
}

impl<'a> Resolver<'a> {
    fn get<T>(&self, key: impl Fn(&'a Keys) -> &'a Option<T>) -> Option<&'a T> {
        key(self.own).as_ref().or(key(self.defaults).as_ref())
    }

    fn is_family(&self) -> bool {
        matches!(self.name, Name::Family { .. })
    }

    pub fn spec(
        &self,
        platform: Platform,
        folder: &Arc<Path>,
        pages: &mut Pages,
    ) -> Result<Spec, Mistake> {
        let is_local = platform.is_local();
        self.check_fit(&platform)?;
        let passive = self.get(|keys| &keys.passive).into_iter().flatten();
        Ok(Spec {
            platform,
            hosts: self.hosts()?,
            has_own_hosts: self.get(|keys| &keys.hosts).is_some(),
            port: self.get(|keys| &keys.port).filter(|_| is_local).map(|port| port.get()),
            tcp: self.get(|keys| &keys.tcp).map(|listen| listen.0),
            folder: folder.clone(),
            dir: self.get(|keys| &keys.dir).cloned(),
            env: self.env()?,
            names: self.names()?,
            ready: self.get(|keys| &keys.ready).map(|ready| ready.0.clone()),
            start_timeout: self.get(|keys| &keys.start_timeout).map(|time| time.0),
            stop_timeout: self.get(|keys| &keys.stop_timeout).map(|time| time.0),
            hold: self.get(|keys| &keys.hold).map_or(DEFAULT_HOLD, |hold| hold.0),
            own_idle: self.own.idle.as_ref().map(|idle| idle.0),
            default_idle: self.defaults.idle.as_ref().map_or(DEFAULT_IDLE, |idle| idle.0),
            sleep: self.get(|keys| &keys.sleep).copied().unwrap_or_default(),
            is_stop_explicit: self.get(|keys| &keys.sleep) == Some(&Sleep::Stop),
            busy: self.get(|keys| &keys.busy).map(|busy| command("busy", busy)).transpose()?,
            needs: if is_local { self.needs()? } else { Vec::new() },
            group: self.group().filter(|_| is_local),
            wake_on: self.get(|keys| &keys.wake_on).copied().unwrap_or_default(),
            passive: passive.map(|rule| rule.0.clone()).collect(),
            waiting_page: self.waiting_page(folder, pages)?,
            problem: None,
        })
    }

    fn platform(&self) -> Result<Platform, Mistake> {
        let given = |keys: &Keys| {
            let command = keys.command.as_ref().map(|words| command("command", words));
            let all = [
                ("command", command.map(|words| words.map(Platform::Command))),
                ("container", keys.container.as_deref().map(|name| self.container(name))),
                ("backend", keys.backend.as_deref().map(|url| http_url(url).map(Platform::Http))),
            ];
            let mut all = all.into_iter().filter_map(|(key, platform)| Some((key, platform?)));
            let (first, fix) =
                (all.next()?.1, "keep only one of `command`, `container` and `backend`");
            Some(all.next().map_or(first, |(key, _)| Err((key, fix.into()))))
        };
        given(self.own).or_else(|| given(self.defaults)).unwrap_or(Ok(Platform::Usual))
    }

    fn container(&self, name: &str) -> Result<Platform, Mistake> {
        let filled = name.replacen("{name}", "x", 1);
        let is_name = filled.starts_with(|c: char| c.is_ascii_alphanumeric())
            && filled.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
        require(is_name, "container", "write a container's name, as `docker ps` shows it")?;
        let is_own = !self.is_family() || name.contains("{name}");
        require(is_own, "container", "a family cannot share one; put {name} in it")?;
        Ok(Platform::Container(match self.name {
            Name::One(actor) => name.replace("{name}", actor.name()),
            Name::Family { .. } => name.into(),
        }))
    }

    /// A default that does not fit an actor is passed over, and its own key is a mistake.
    fn check_fit(&self, platform: &Platform) -> Result<(), Mistake> {
        let (own, is_command) = (self.own, matches!(platform, Platform::Command(_)));
        for (key, is_given) in [
            ("port", own.port.is_some()),
            ("stop_timeout", own.stop_timeout.is_some()),
            ("sleep", own.sleep.is_some()),
            ("max_awake", own.max_awake.is_some()),
            ("group", own.group.is_some()),
            ("needs", own.needs.is_some()),
        ] {
            require(
                platform.is_local() || !is_given,
                key,
                "remove it; an actor's backend decides that",
            )?;
        }
        let has_port = is_command && self.get(|keys| &keys.port).is_some();
        require(!self.is_family() || !has_port, "port", "a family cannot share one; use {port}")?;
        let has_tcp = self.get(|keys| &keys.tcp).is_some();
        require(
            !self.is_family() || !has_tcp,
            "tcp",
            "a connection names no actor, so a family cannot have one",
        )?;
        let fix = "only a family has them; end the actor's name in {name}";
        require(self.is_family() || own.names.is_none(), "names", fix)?;
        let fix = "give the actors that share it the same `group`";
        require(own.max_awake.is_none() || self.group().is_some(), "max_awake", fix)
    }

    fn hosts(&self) -> Result<Vec<Claim>, Mistake> {
        let usual = [self.name.default_host()];
        let hosts = self.get(|keys| &keys.hosts).map_or(&usual[..], Words::all);
        let claim = |host: &String| {
            Claim::parse(host, self.name).map_err(|fix| ("hosts", format!("`{host}`: {fix}")))
        };
        hosts.iter().map(claim).collect()
    }

    fn env(&self) -> Result<BTreeMap<String, String>, Mistake> {
        let all = [self.defaults, self.own].into_iter().flat_map(|keys| keys.env.iter().flatten());
        let check = |(name, value): (&String, &String)| {
            let is_fit = !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0');
            require(is_fit, "env", "write each variable as `NAME: value`")?;
            Ok((name.clone(), value.clone()))
        };
        all.map(check).collect()
    }

    fn names(&self) -> Result<Option<BTreeSet<ActorId>>, Mistake> {
        let Name::Family { space } = self.name else { return Ok(None) };
        let member = |name: &String| {
            ActorId::from_parts(space.as_deref(), name).map_err(|_| {
                ("names", format!("`{name}`: write 1 to 63 letters, digits or inner hyphens"))
            })
        };
        self.get(|keys| &keys.names)
            .map(|names| names.all().iter().map(member).collect())
            .transpose()
    }

    /// What the defaults say that all need does not need itself.
    fn needs(&self) -> Result<Vec<Name>, Mistake> {
        let need = |text: &String| {
            let need = text.parse().map_err(|fix| ("needs", format!("`{text}`: {fix}")))?;
            let is_fit = self.is_family() || matches!(need, Name::One(_));
            require(is_fit, "needs", "only a family can need {name}").map(|()| need)
        };
        let needs = self.get(|keys| &keys.needs).map(Words::all).unwrap_or_default();
        let needs: Vec<_> = needs.iter().map(need).collect::<Result<_, _>>()?;
        Ok(if self.own.needs.is_none() && needs.contains(self.name) { Vec::new() } else { needs })
    }

    /// With no limit of its own, the limit is `usize::MAX` for now.
    fn group(&self) -> Option<Group> {
        let family = self.is_family().then(|| self.name.to_string());
        let name = self.get(|keys| &keys.group).cloned().or(family)?.into();
        let limit = self.get(|keys| &keys.max_awake);
        Some(Group { name, max_awake: limit.map_or(usize::MAX, |limit| limit.get() as usize) })
    }

    fn waiting_page(&self, folder: &Path, pages: &mut Pages) -> Result<WaitingPage, Mistake> {
        let path = match self.get(|keys| &keys.waiting_page) {
            None => return Ok(WaitingPage::Standard),
            Some(Words::One(word)) if word == "true" => return Ok(WaitingPage::Standard),
            Some(Words::One(word)) if word == "false" => return Ok(WaitingPage::Off),
            Some(Words::One(file)) => folder.join(file),
            Some(_) => return Err(("waiting_page", "write true, false or a file's name".into())),
        };
        if !pages.contains_key(&path) {
            let page = read_text(&path, LARGEST_PAGE);
            let page = page.map_err(|error| ("waiting_page", format!("{error:#}")))?;
            pages.insert(path.clone(), page.into());
        }
        Ok(WaitingPage::Own(pages[&path].clone()))
    }
}

fn command(key: &'static str, words: &Words) -> Result<Words, Mistake> {
    let has_program = words.all().first().is_some_and(|first| !first.trim().is_empty());
    let is_fit = has_program && !words.all().iter().any(|word| word.contains('\0'));
    require(is_fit, key, "write a program, and then its arguments").map(|()| words.clone())
}

fn http_url(text: &str) -> Result<url::Url, Mistake> {
    let is_fit = |url: &url::Url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && [url.password(), url.query(), url.fragment()] == [None; 3]
    };
    let fix = "write http://HOST:PORT[/PATH] or https://…, with no login or query";
    text.parse().ok().filter(is_fit).ok_or(("backend", fix.into()))
}
