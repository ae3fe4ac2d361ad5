//! This module turns an actor's keys into its `ActorSpec`, by checking them against each other and
//! filling in the file's defaults.
//!
//! `Settings::parse` calls it for the file's actors, and the `discovered` module for labelled ones.
//! Checks that compare hosts, ports or needs between actors are in `Directory::new`.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::{Path, PathBuf},
    sync::Arc,
};

use rouse_core::{Group, ReadyCheck};
use rouse_proto::ActorId;

use super::{
    Problem,
    actor::{ActorKeys, ActorSpec, Platform, WaitingPage},
    busy::BusyCheck,
    directory::{ListedName, Listing},
    discovered::FileDefaults,
    environment::expand_home,
    file::read_text,
    hosts::HostClaim,
    key_types::Words,
    shell, values,
};

/// The `max_awake` of a family for which no key gives one.
const FAMILY_MAX_AWAKE: usize = 100;
/// The largest waiting page, in bytes.
const LARGEST_PAGE: u64 = 256 << 10;

/// The waiting pages that have been read. Actors that name the same file share one copy.
#[derive(Clone, Default, PartialEq)]
pub struct WaitingPages {
    /// Each page's HTML, or `None` if it could not be read.
    pub by_path: BTreeMap<PathBuf, Option<Arc<str>>>,
    /// Whether the standard page stands in for one that cannot be read, which is otherwise a
    /// mistake.
    pub may_be_missing: bool,
}

/// The name of a key that is wrong, and what to do about it.
pub type Mistake = (&'static str, String);

fn require(is_right: bool, key: &'static str, fix: &str) -> Result<(), Mistake> {
    is_right.then_some(()).ok_or_else(|| (key, fix.into()))
}

/// Resolves each of the file's actors, and gives the members of a group the least of their limits.
/// Any waiting page that is read is added to `pages`.
pub fn resolve_all(
    actors: BTreeMap<String, Option<ActorKeys>>,
    FileDefaults { keys: defaults, folder, pages }: &mut FileDefaults,
) -> Result<Vec<Listing>, Problem> {
    let mut specs = Vec::new();
    let (mut limits, mut paused_limits) = (HashMap::new(), HashMap::new());
    for (key, own) in actors {
        let name: ListedName = key.parse().map_err(|fix| Problem::new(&["actors", &key], fix))?;
        let resolver = Resolver {
            name: &name,
            own: &own.unwrap_or_default(),
            defaults,
            folder,
            is_discovered: false,
        };
        let spec = resolver.platform().and_then(|platform| resolver.spec(platform, pages));
        let spec = spec.map_err(|(at, fix)| Problem::new(&["actors", &key, at], fix))?;
        if let Some(Group { name, max_awake }) = &spec.group {
            let least = limits.entry(name.clone()).or_insert(*max_awake);
            *least = (*max_awake).min(*least);
            let least: &mut Option<usize> = paused_limits.entry(name.clone()).or_default();
            *least = spec.max_paused.into_iter().chain(*least).min();
        }
        specs.push((key, name, spec));
    }
    let finish = |(key, name, mut spec): (String, ListedName, ActorSpec)| {
        if let Some(group) = &mut spec.group {
            spec.max_paused = paused_limits[&group.name];
            group.max_awake = match (limits[&group.name], &name) {
                (usize::MAX, ListedName::Family { .. }) => FAMILY_MAX_AWAKE,
                (usize::MAX, ListedName::One(_)) => {
                    let fix = "give one of the group's actors a `max_awake`";
                    return Err(Problem::new(&["actors", &key, "group"], fix));
                }
                (limit, _) => limit,
            };
        }
        Ok(Listing { key, name, spec: Arc::new(spec) })
    };
    specs.into_iter().map(finish).collect()
}

/// The inputs from which one actor's or family's `ActorSpec` is worked out.
pub struct Resolver<'a> {
    pub name: &'a ListedName,
    /// The keys that are written on the actor itself.
    pub own: &'a ActorKeys,
    pub defaults: &'a Arc<ActorKeys>,
    /// The file's folder, at which relative paths start.
    pub folder: &'a Arc<Path>,
    /// Whether the keys come from labels, and not from the file.
    pub is_discovered: bool,
}

impl<'a> Resolver<'a> {
    fn get<T>(&self, key: impl Fn(&'a ActorKeys) -> &'a Option<T>) -> Option<&'a T> {
        key(self.own).as_ref().or(key(self.defaults).as_ref())
    }

    fn is_job(&self) -> bool {
        self.get(|keys| &keys.ready).is_some_and(|ready| ready.0 == ReadyCheck::Exit)
    }

    fn is_family(&self) -> bool {
        matches!(self.name, ListedName::Family { .. })
    }

    /// Checks the keys, and returns the settings of an actor that `platform` runs. A waiting page
    /// is read from `folder` unless `pages` has it already.
    pub fn spec(&self, platform: Platform, pages: &mut WaitingPages) -> Result<ActorSpec, Mistake> {
        let is_local = platform.is_local();
        self.check_fit(&platform)?;
        self.check_busy()?;
        self.get(|keys| &keys.stop).map(|stop| command("stop", stop)).transpose()?;
        Ok(ActorSpec {
            is_family: self.is_family(),
            own: self.own.clone(),
            defaults: self.defaults.clone(),
            platform,
            hosts: self.hosts()?,
            is_private: false,
            tcp: self.get(|keys| &keys.tcp).map(|listen| listen.0),
            folder: self.folder.clone(),
            env: self.env()?,
            names: self.names()?,
            needs: if is_local || self.own.needs.is_some() { self.needs()? } else { Vec::new() },
            group: self.group().filter(|_| is_local),
            max_paused: self.get(|keys| &keys.max_paused).map(|limit| *limit as usize),
            waiting_page: self.waiting_page(pages)?,
            problem: None,
        })
    }

    /// Returns what runs the actor. The defaults count only if the actor has none of `command`,
    /// `container` and `backend` itself.
    fn platform(&self) -> Result<Platform, Mistake> {
        let given = |keys: &ActorKeys| {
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
        given(self.own).or_else(|| given(self.defaults)).unwrap_or(Ok(Platform::Default))
    }

    fn container(&self, name: &str) -> Result<Platform, Mistake> {
        let name = &name.replace("${name}", "{name}");
        let filled = name.replacen("{name}", "x", 1);
        let is_name = filled.starts_with(|c: char| c.is_ascii_alphanumeric())
            && filled.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
        require(is_name, "container", "write a container's name, as `docker ps` shows it")?;
        let is_own = !self.is_family() || name.contains("{name}");
        require(is_own, "container", "a family cannot share one; put {name} in it")?;
        Ok(Platform::Container(match self.name {
            ListedName::One(actor) => name.replace("{name}", actor.name()),
            ListedName::Family { .. } => name.into(),
        }))
    }

    /// Refuses keys that do not fit this kind of actor, such as `names` on one that is not a
    /// family. A default that does not fit is generally passed over, but a family can share neither
    /// a `tcp` nor a command's `port`, wherever that is written.
    fn check_fit(&self, platform: &Platform) -> Result<(), Mistake> {
        let (own, is_command) = (self.own, matches!(platform, Platform::Command(_)));
        // Only a backend that discovers its actors can tell which of them are up, as `needs` requires.
        let needs = own.needs.as_ref().filter(|_| !self.is_discovered).map(|_| "needs");
        if let Some(key) = own.local_only_key().or(needs).filter(|_| !platform.is_local()) {
            return Err((key, "remove it; an actor's backend decides that".into()));
        }
        if let Some(key) = own.program_only_key().filter(|_| !is_command) {
            return Err((key, "remove it; only a `command` can have that".into()));
        }
        let fix = "only a command or a container can be a job";
        require(platform.is_local() || !self.is_job(), "ready", fix)?;
        let has_hosts = own.hosts.as_ref().is_some_and(|hosts| !hosts.all().is_empty());
        let fix =
            "a job has exited once it is ready, so it takes no requests; remove `hosts` and `tcp`";
        require(!self.is_job() || (!has_hosts && own.tcp.is_none()), "ready", fix)?;
        let has_port = is_command && self.get(|keys| &keys.port).is_some();
        require(!self.is_family() || !has_port, "port", "a family cannot share one; use {port}")?;
        let has_tcp = self.get(|keys| &keys.tcp).is_some();
        let fix = "a connection names no actor, so a family cannot have one";
        require(!self.is_family() || !has_tcp, "tcp", fix)?;
        let fix = "only a family has them; end the actor's name in {name}";
        require(self.is_family() || own.names.is_none(), "names", fix)?;
        let is_open_family = self.is_family() && self.get(|keys| &keys.names).is_none();
        let has_awake = own.awake.as_ref().is_some_and(|awake| awake.is_ever());
        let fix = "a family can have it only if it lists its `names`";
        require(!is_open_family || !has_awake, "awake", fix)?;
        let fix = "give the actors that share it the same `group`";
        require(own.max_paused.is_none() || self.group().is_some(), "max_paused", fix)?;
        require(own.max_awake.is_none() || self.group().is_some(), "max_awake", fix)
    }

    /// Checks `busy`, and that a `busy_if` of the actor's own has an answer to look at.
    fn check_busy(&self) -> Result<(), Mistake> {
        let check = self.get(|keys| &keys.busy).map(|busy| BusyCheck::parse(busy, None));
        let check = check.transpose().map_err(|fix| ("busy", fix.into()))?;
        if let Some(BusyCheck::Command(words)) = &check {
            command("busy", words)?;
        }
        let text = self.get(|keys| &keys.busy_if).map(|text| values::busy_text(text));
        text.transpose().map_err(|fix| ("busy_if", fix.into()))?;
        let is_fit = self.own.busy_if.is_none() || matches!(check, Some(BusyCheck::Http(_)));
        require(is_fit, "busy_if", "it needs `busy` with a path, like http:/busy")
    }

    /// Returns the actor's hosts. A job has none, not even those of the defaults.
    fn hosts(&self) -> Result<Vec<HostClaim>, Mistake> {
        if self.is_job() {
            return Ok(Vec::new());
        }
        let default_hosts = [self.name.default_host()];
        let hosts = self.get(|keys| &keys.hosts).map_or(&default_hosts[..], Words::all);
        let claim = |host: &String| {
            HostClaim::parse(host, self.name).map_err(|fix| ("hosts", format!("`{host}`: {fix}")))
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
        let ListedName::Family { space } = self.name else { return Ok(None) };
        let member = |name: &String| {
            ActorId::from_parts(space.as_deref(), name).map_err(|_| {
                ("names", format!("`{name}`: write 1 to 63 letters, digits or inner hyphens"))
            })
        };
        let names = self.get(|keys| &keys.names);
        names.map(|names| names.all().iter().map(member).collect()).transpose()
    }

    /// Returns the actor's needs. An actor that the defaults name as a need gets none of the
    /// default needs, so that it is not made to need itself.
    fn needs(&self) -> Result<Vec<ListedName>, Mistake> {
        let need = |text: &String| {
            let need = text.parse().map_err(|fix| ("needs", format!("`{text}`: {fix}")))?;
            let is_fit = self.is_family() || matches!(need, ListedName::One(_));
            require(is_fit, "needs", "only a family can need {name}").map(|()| need)
        };
        let needs = self.get(|keys| &keys.needs).map(Words::all).unwrap_or_default();
        let needs: Vec<_> = needs.iter().map(need).collect::<Result<_, _>>()?;
        Ok(if self.own.needs.is_none() && needs.contains(self.name) { Vec::new() } else { needs })
    }

    /// Returns the actor's group. A family with no `group` key is a group of its own. With no
    /// `max_awake` the limit is `usize::MAX`, which `resolve_all` replaces.
    fn group(&self) -> Option<Group> {
        let family = self.is_family().then(|| self.name.to_string());
        let name = self.get(|keys| &keys.group).cloned().or(family)?.into();
        let limit = self.get(|keys| &keys.max_awake);
        Some(Group { name, max_awake: limit.map_or(usize::MAX, |limit| limit.get() as usize) })
    }

    fn waiting_page(&self, pages: &mut WaitingPages) -> Result<WaitingPage, Mistake> {
        let path = match self.get(|keys| &keys.waiting_page) {
            None => return Ok(WaitingPage::Standard),
            Some(Words::One(word)) if word == "true" => return Ok(WaitingPage::Standard),
            Some(Words::One(word)) if word == "false" => return Ok(WaitingPage::Off),
            Some(Words::One(file)) => self.folder.join(expand_home(file, None)),
            Some(_) => return Err(("waiting_page", "write true, false or a file's name".into())),
        };
        if !pages.by_path.contains_key(&path) {
            match read_text(&path, LARGEST_PAGE) {
                Ok(page) => pages.by_path.insert(path.clone(), Some(page.into())),
                Err(_) if pages.may_be_missing => pages.by_path.insert(path.clone(), None),
                Err(error) => return Err(("waiting_page", format!("{error:#}"))),
            };
        }
        Ok(pages.by_path[&path].clone().map_or(WaitingPage::Standard, WaitingPage::Own))
    }
}

fn command(key: &'static str, words: &Words) -> Result<Words, Mistake> {
    let has_program = words.all().first().is_some_and(|first| !first.trim().is_empty());
    let is_fit = has_program && !words.all().iter().any(|word| word.contains('\0'));
    require(is_fit, key, "write a program, and then its arguments")?;
    if let Words::One(script) = words {
        shell::check_lines(script).map_err(|fix| (key, fix))?;
    }
    Ok(words.clone())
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
