//! Actors that describe themselves, by labels. Tenants and images write those, so they can set
//! only harmless keys, and a mistake costs only its own actor.

use std::{
    collections::{BTreeMap, HashMap},
    hash::BuildHasher,
    path::Path,
    str::FromStr,
    sync::Arc,
};

use fnv::FnvBuildHasher;
use rouse_core::ready::ReadyCheck;
use rouse_proto::{ActorId, normalize_host};
use serde_json::{Map, Value, json};

use super::{
    Directory, Listing, Name, Platform, Spec,
    hosts::Claim,
    keys::Keys,
    spec::{Pages, Resolver},
};

const LONGEST_LABEL: usize = 16 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Found {
    pub actor: ActorId,
    pub platform: Platform,
    /// What each label starts with, for messages.
    pub prefix: &'static str,
    /// Without that.
    pub labels: BTreeMap<String, String>,
    pub problem: Option<String>,
}

/// What a file gives the actors that it does not list.
pub struct Defaults {
    pub keys: Keys,
    pub folder: Arc<Path>,
    pub pages: Pages,
}

impl Default for Defaults {
    fn default() -> Self {
        Self { keys: Keys::default(), folder: Path::new(".").into(), pages: Pages::new() }
    }
}

/// A host, with all those beneath it. It may hold `{space}`.
#[derive(Clone, Debug)]
pub struct AllowedHosts(String);

impl FromStr for AllowedHosts {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let suffix = text.trim_start_matches(['*', '.']).trim_end_matches('.').to_lowercase();
        let sample = suffix.replace("{space}", "x");
        let is_name = normalize_host(sample.as_bytes()).is_some_and(|host| host == sample);
        is_name.then_some(Self(suffix)).ok_or("write a domain, like {space}.example.com")
    }
}

impl AllowedHosts {
    fn covers(&self, claim: &Claim, actor: &ActorId) -> bool {
        let suffix = actor.space().map_or(self.0.clone(), |space| self.0.replace("{space}", space));
        format!(".{claim}").ends_with(&format!(".{suffix}"))
    }
}

impl Found {
    const KEYS: [&str; 11] = [
        "hosts",
        "port",
        "ready",
        "start_timeout",
        "stop_timeout",
        "hold",
        "idle",
        "sleep",
        "wake_on",
        "passive",
        "needs",
    ];

    pub fn list(text: &str) -> impl Iterator<Item = &str> {
        text.split(',').map(str::trim).filter(|word| !word.is_empty())
    }

    pub fn reads(&self, key: &str) -> bool {
        Self::KEYS.contains(&key) && (key != "needs" || self.platform.is_local())
    }

    fn keys(&self) -> Result<Keys, String> {
        let mut all = Map::new();
        for (key, text) in self.labels.iter().filter(|(key, _)| self.reads(key)) {
            let explain = |fix: &dyn ToString| format!("{}{key}: {}", self.prefix, fix.to_string());
            let value = match (key.as_str(), text.trim()) {
                _ if text.len() > LONGEST_LABEL => return Err(explain(&"it is over 16 KiB")),
                ("hosts" | "needs", text) => json!(Self::list(text).collect::<Vec<_>>()),
                ("port", text) => match text.parse::<u16>() {
                    Ok(port @ 1..) => json!(port),
                    _ => return Err(explain(&"write a whole number from 1 to 65535")),
                },
                ("passive", text) => serde_json::from_str(text).map_err(|error| {
                    explain(&format!("write a list of rules as JSON ({error})"))
                })?,
                (_, text) => json!(text),
            };
            let alone: Keys =
                serde_json::from_value(json!({key: value})).map_err(|fix| explain(&fix))?;
            if let Some(ReadyCheck::Exec(_)) = alone.ready.map(|ready| ready.0) {
                return Err(explain(
                    &"a label cannot run a command; write tcp, http or http:/PATH",
                ));
            }
            all.insert(key.clone(), value);
        }
        serde_json::from_value(Value::Object(all)).map_err(|error| error.to_string())
    }
}

impl Directory {
    /// `found` has the oldest first. Also returns those that were left out, since their names are taken.
    pub fn with_discovered<'a>(
        &self,
        found: &'a [Found],
        allowed: &[AllowedHosts],
    ) -> (Self, Vec<&'a Found>) {
        let content_hash = FnvBuildHasher::default().hash_one((self.content_hash, found));
        let mut all = Self { content_hash, ..self.clone() };
        let (mut kept, mut left_out) = (Vec::new(), Vec::new());
        for one in found {
            if self.find(&one.actor).is_some() || all.find(&one.actor).is_some() {
                left_out.push(one);
                continue;
            }
            let keys = one.problem.clone().map_or_else(|| one.keys(), Err);
            let spec = keys.and_then(|keys| self.resolve_found(one, &keys, &self.defaults.keys));
            match spec.and_then(|spec| self.keep_from_files_actors(one, spec)) {
                Ok(spec) => all.put(one, spec),
                Err(problem) => all.fail(one, problem, self, true),
            }
            kept.push(one);
        }
        let default_hosts: HashMap<_, _> =
            all.actors().map(|actor| (default_host(actor), actor.clone())).collect();
        // Default hosts first, so that no wildcard is in their way.
        kept.sort_by_key(|one| all.spec(&one.actor).is_some_and(|spec| spec.has_own_hosts));
        for one in &kept {
            let sound = all.find(&one.actor).filter(|listing| listing.spec.problem.is_none());
            if let Some(Err(fix)) = sound.map(|listing| all.check_needs(listing)) {
                all.fail(one, format!("{}needs: {fix}", one.prefix), self, true);
            }
            let claimed = all.claim_hosts(one, &default_hosts, allowed);
            if one.labels.contains_key("hosts") {
                all.claimants.insert(one.actor.clone(), claimed.is_err());
            }
            if let Err(lost) = claimed {
                let earlier = all.spec(&one.actor).and_then(|spec| spec.problem.clone());
                all.fail(one, earlier.unwrap_or(lost), self, false);
            }
        }
        (all, left_out)
    }

    pub fn has_lost_a_claim(&self, actor: &ActorId) -> bool {
        self.claimants.get(actor) == Some(&true)
    }

    /// A label could name one of them after a neighbour that was left out for having its name.
    fn keep_from_files_actors(&self, found: &Found, spec: Spec) -> Result<Spec, String> {
        let mut own = spec.needs_of(&found.actor).filter(|_| found.labels.contains_key("needs"));
        let taken = own.find(|need| self.find(need).is_some());
        drop(own);
        taken.map_or(Ok(spec), |need| Err(format!("{}needs: `{need}` is the file's", found.prefix)))
    }

    fn resolve_found(&self, found: &Found, own: &Keys, defaults: &Keys) -> Result<Spec, String> {
        let Defaults { folder, pages, .. } = &*self.defaults;
        let resolver = Resolver { name: &Name::One(found.actor.clone()), own, defaults };
        let spec = resolver.spec(found.platform.clone(), folder, &mut pages.clone());
        let mut spec = spec.map_err(|(key, fix)| format!("{}{key}: {fix}", found.prefix))?;
        if let Some(group) = &mut spec.group {
            let mut others = self.listings().filter_map(|one| one.spec.group.as_ref());
            group.max_awake = others
                .find(|other| other.name == group.name)
                .map_or(group.max_awake, |other| other.max_awake);
        }
        Ok(Spec { tcp: None, ..spec })
    }

    fn is_claimant(&self, name: &Name) -> bool {
        matches!(name, Name::One(actor) if self.claimants.get(actor) == Some(&false))
    }

    fn put(&mut self, found: &Found, spec: Spec) {
        let name = Name::One(found.actor.clone());
        if let Platform::Container(id) = &found.platform {
            self.containers.insert(id.clone(), name.clone());
        }
        let listing = Listing { key: name.to_string(), name: name.clone(), spec: Arc::new(spec) };
        self.listings.insert(name, listing);
    }

    /// Its clients are told so, at its default host or at those that it `may_claim`. If it let go
    /// of those, a passing fault would hand them to a rival for good.
    fn fail(&mut self, found: &Found, problem: String, file: &Self, may_claim: bool) {
        let (bare, mut hosts) = (Keys::default(), found.clone());
        hosts.labels.retain(|key, _| key == "hosts" && may_claim);
        let own = hosts.keys().and_then(|keys| file.resolve_found(found, &keys, &bare));
        let Ok(spec) = own.or_else(|_| file.resolve_found(found, &bare, &bare)) else { return };
        let usual = Claim::Exact(default_host(&found.actor));
        if file.hosts.rival(&usual).is_none() {
            let _ = self.hosts.add(&usual, &Name::One(found.actor.clone()));
        }
        let problem = crate::output::printable(&problem.chars().take(400).collect::<String>());
        self.put(found, Spec { problem: Some(problem), ..spec });
    }

    /// All or none of them.
    fn claim_hosts(
        &mut self,
        found: &Found,
        default_hosts: &HashMap<String, ActorId>,
        allowed: &[AllowedHosts],
    ) -> Result<(), String> {
        let Found { actor, prefix, labels, .. } = found;
        let Some(listing) = self.find(actor).cloned() else { return Ok(()) };
        for claim in &listing.spec.hosts {
            let by_default = default_hosts.get(&claim.to_string()).cloned().map(Name::One);
            let is_free_to_claim = allowed.is_empty()
                || !labels.contains_key("hosts")
                || by_default.as_ref() == Some(&listing.name)
                || allowed.iter().any(|hosts| hosts.covers(claim, actor));
            let rival = by_default
                .iter()
                .chain(self.hosts.rival(claim))
                .chain(self.hosts.beneath(claim).filter(|other| self.is_claimant(other)))
                .find(|other| **other != listing.name);
            let fix = match rival {
                _ if *claim == Claim::Suffix(String::new()) => "only the file can give that".into(),
                _ if !is_free_to_claim => "--allow-hosts does not cover it".into(),
                Some(other) => format!("`{other}` has it"),
                None => continue,
            };
            return Err(format!("{prefix}hosts: {claim}: {fix}"));
        }
        for claim in &listing.spec.hosts {
            let _ = self.hosts.add(claim, &listing.name);
        }
        Ok(())
    }
}

fn default_host(actor: &ActorId) -> String {
    Name::One(actor.clone()).default_host().replace("{name}", actor.name())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::{Settings, Source};

    const FILE: &str = "
defaults: { idle: 5m }
actors:
  shop: { command: x, hosts: [shop.test, '*.shop.test'] }
  lab/{name}: { command: x, hosts: '{name}.labs.test' }
  rest: { command: x, hosts: '*' }";

    fn found(actor: &str, labels: &[(&str, &str)]) -> Found {
        Found {
            actor: actor.parse().unwrap(),
            platform: Platform::Container(format!("id-of-{actor}")),
            prefix: "rouse.",
            labels: labels
                .iter()
                .map(|(key, value)| (key.to_string(), value.to_string()))
                .collect(),
            problem: None,
        }
    }

    fn discover(found: &[Found], allowed: &[&str]) -> Directory {
        let file =
            Settings::parse(Source::new(Path::new("rouse.yaml"), FILE.into()).unwrap()).unwrap();
        let allowed: Vec<_> = allowed.iter().map(|text| text.parse().unwrap()).collect();
        file.directory.with_discovered(found, &allowed).0
    }

    fn spec(directory: &Directory, actor: &str) -> Arc<Spec> {
        directory.spec(&actor.parse().unwrap()).unwrap().clone()
    }

    #[test]
    fn a_bad_label_fails_its_own_actor_and_takes_nothing_from_another() {
        let older = found("old", &[("hosts", " old.test , *.old.test,")]);
        for (key, value, cause) in [
            ("idle", "1s", "too short"),
            ("port", "http", "whole number"),
            ("sleep", "freeze", "`stop` or `pause`"),
            ("ready", "exec:touch x", "cannot run a command"),
            ("passive", "/healthz", "as JSON"),
            ("passive", r#"[{"pth": "/"}]"#, "pth"),
            ("needs", "nobody", "no actor `nobody`"),
            ("needs", "new", "circle"),
            ("hosts", &"a.test,".repeat(3000), "16 KiB"),
            ("hosts", "http://x", "no scheme"),
            ("hosts", "free.test,*", "only the file"),
            ("hosts", "free.test,SHOP.test.", "`shop` has it"),
            ("hosts", "a.shop.test", "`shop` has it"),
            ("hosts", "*.a.shop.test", "`shop` has it"),
            ("hosts", "ann.labs.test", "`lab/{name}` has it"),
            ("hosts", "shop.localhost", "`shop` has it"),
            ("hosts", "younger.localhost", "`younger` has it"),
            ("hosts", "old.test", "`old` has it"),
            ("hosts", "www.old.test", "`old` has it"),
            ("hosts", "*.test", "`old` has it"),
            ("needs", "shop", "`shop` is the file's"),
            ("needs", "lab/ann", "`lab/ann` is the file's"),
        ] {
            let all = discover(
                &[older.clone(), found("new", &[(key, value)]), found("younger", &[])],
                &[],
            );
            let problem = spec(&all, "new").problem.clone().unwrap_or_default();
            assert!(
                problem.starts_with(&format!("rouse.{key}: ")) && problem.contains(cause),
                "{value:.40}: {problem}"
            );
            let hosts =
                ["www.old.test", "younger.localhost", "a.shop.test", "free.test", "new.localhost"];
            assert_eq!(
                hosts.map(|host| all.resolve(Some(host), None).actor),
                ["old", "younger", "shop", "rest", "new"]
            );
        }
    }

    #[test]
    fn an_actor_that_fails_for_another_cause_keeps_its_hosts() {
        let claim = ("hosts", "mine.test");
        let all = discover(&[found("a", &[claim, ("idle", "soon")]), found("b", &[claim])], &[]);
        assert_eq!(all.resolve(Some("mine.test"), None).actor, "a");
        assert!(spec(&all, "a").problem.as_ref().unwrap().starts_with("rouse.idle"));
        let has_lost = |actor: &str| all.has_lost_a_claim(&actor.parse().unwrap());
        assert_eq!(["a", "b"].map(has_lost), [false, true]);
    }

    #[test]
    fn a_host_that_the_gateways_pattern_gives_to_an_actor_stays_its_own() {
        let all = discover(&[found("s/a", &[("hosts", "*.s.test")]), found("s/b", &[])], &[]);
        for (name, actor) in [("b", "s/b"), ("c", "s/a")] {
            let guess = format!("s/{name}").parse().ok();
            assert_eq!(all.resolve(Some(&format!("{name}.s.test")), guess).actor, actor);
        }
    }

    #[test]
    fn only_harmless_keys_are_read_and_the_file_keeps_its_names() {
        let labels = ["command", "busy", "container", "backend", "tcp", "waiting_page", "dir"]
            .map(|key| (key, "x"));
        let all = discover(&[found("a", &labels), found("shop", &[]), found("lab/ann", &[])], &[]);
        assert_eq!(spec(&all, "a"), spec(&discover(&[found("a", &[])], &[]), "a"));
        assert_eq!(spec(&all, "a").default_idle, 300_000.into());
        assert!(spec(&all, "shop").is_command() && spec(&all, "lab/ann").is_command());
        assert_eq!(all.actor_in("id-of-shop"), None);
    }

    #[test]
    fn allowed_hosts_keep_each_space_to_its_own() {
        for (host, is_allowed) in [
            ("red.apps.test", true),
            ("*.x.red.apps.test", true),
            ("a.red.localhost", true),
            ("x.blue.apps.test", false),
            ("tired.apps.test", false),
            ("*.apps.test", false),
        ] {
            let all = discover(&[found("red/a", &[("hosts", host)])], &["{space}.apps.test"]);
            assert_eq!(spec(&all, "red/a").problem.is_none(), is_allowed, "{host}");
        }
    }
}
