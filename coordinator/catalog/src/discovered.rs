//! This module merges discovered actors into the file's directory, whenever the `Catalog` builds a
//! new one.
//!
//! A mistake in a label affects only its own actor, and takes down nothing that runs. The bad label
//! is replaced by its last good value, or else by the default. `hosts` has no such default, since
//! the default host could reach further than was meant: only the good entries of its list are kept.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
    sync::Arc,
};

use rouse_system::printable;

use super::{
    ActorSpec, AllowedHosts, Directory, Discovered, ListedName, Listing, Platform,
    actor::ActorKeys,
    claims::ClaimRules,
    labels::ActorLabels,
    resolve::{Resolver, WaitingPages},
};

/// The most characters of a problem's text that are kept. The text may quote a long label.
const LONGEST_PROBLEM: usize = 400;
/// The most entries that are tried one by one, to find the good ones in a list that has a bad
/// entry.
const MOST_ENTRIES_KEPT: usize = 100;

/// The parts of the file that apply to discovered actors.
#[derive(PartialEq)]
pub struct FileDefaults {
    /// The keys under `defaults`.
    pub keys: Arc<ActorKeys>,
    /// The file's folder, at which relative paths start.
    pub folder: Arc<Path>,
    /// The waiting pages that were read with the file.
    pub pages: WaitingPages,
}

impl Default for FileDefaults {
    fn default() -> Self {
        Self { keys: Arc::default(), folder: Path::new(".").into(), pages: WaitingPages::default() }
    }
}

impl Directory {
    /// Merges the discovered actors into the file's directory, and settles their claims. `found`
    /// has the oldest first, and `previous` is the directory that this one replaces, which has the
    /// last good labels. The second result is the actors that were left out, since their names are
    /// taken.
    pub fn with_discovered<'a>(
        &self,
        found: impl IntoIterator<Item = &'a Discovered>,
        allowed: &[AllowedHosts],
        previous: &Self,
    ) -> (Self, Vec<&'a Discovered>) {
        let mut names = HashSet::new();
        let (kept, left_out): (Vec<_>, _) = found
            .into_iter()
            .partition(|one| self.find(&one.actor).is_none() && names.insert(&one.actor));
        let kept: Vec<_> =
            kept.iter().map(|one| self.repair(one, previous.labels_in_force(one))).collect();
        let first = self.merge(&kept, allowed);

        // An actor that has been refused its new hosts goes back to those that it had. It claims
        // them ahead of everyone, or a rival that has been waiting for one would get it.
        let fall_back = |(one, _): &(Discovered, ActorSpec)| {
            let last =
                previous.labels_in_force(one).filter(|_| first.has_lost_a_claim(&one.actor))?;
            let mut one =
                Discovered { problem: first.spec(&one.actor)?.problem.clone(), ..one.clone() };
            one.labels.remove("hosts");
            one.labels.extend(last.get("hosts").map(|hosts| ("hosts".into(), hosts.clone())));
            Some(self.repair(&one, None))
        };
        let mut again: Vec<_> = kept.iter().filter_map(fall_back).collect();
        if again.is_empty() {
            return (first, left_out);
        }
        let fallen: Vec<_> = again.iter().map(|(one, _)| one.actor.clone()).collect();
        again.extend(kept.into_iter().filter(|(one, _)| !fallen.contains(&one.actor)));
        let mut second = self.merge(&again, allowed);
        second.label_claims.extend(fallen.into_iter().map(|actor| (actor, true)));
        (second, left_out)
    }

    /// Returns the labels that this directory goes by for the same container or Service.
    fn labels_in_force(&self, found: &Discovered) -> Option<&ActorLabels> {
        let is_same = self.spec(&found.actor)?.platform == found.platform;
        self.labels.get(&found.actor).filter(|_| is_same)
    }

    /// Returns the actor with each bad label replaced, and the settings that it then has.
    fn repair(
        &self,
        found: &Discovered,
        last_good: Option<&ActorLabels>,
    ) -> (Discovered, ActorSpec) {
        let mut repaired = found.clone();
        if let Ok(spec) = self.resolve_found(found, &self.defaults.keys) {
            return (repaired, spec);
        }
        let bare = Arc::default();
        let check = |key: &str, text: &str| self.resolve_found(&found.with_only(key, text), &bare);
        for (key, text) in &found.labels {
            let Err(problem) = check(key, text) else { continue };
            repaired.problem.get_or_insert(problem);
            let good_entries = || {
                let entries = Discovered::list(text).take(MOST_ENTRIES_KEPT);
                entries.filter(|entry| check(key, entry).is_ok()).collect::<Vec<_>>().join(",")
            };
            let replacement = match last_good {
                Some(labels) => labels.get(key).cloned(),
                None => matches!(key.as_str(), "hosts" | "needs").then(good_entries),
            };
            repaired.labels.remove(key);
            repaired.labels.extend(replacement.map(|text| (key.clone(), text)));
        }
        // What can still fail is one of the file's defaults, or a last good label that has become
        // invalid.
        let spec = self.resolve_found(&repaired, &self.defaults.keys).or_else(|problem| {
            repaired.problem.get_or_insert(problem);
            self.resolve_found(&repaired, &bare)
        });
        let spec = spec.or_else(|_| check("hosts", "")).expect("an actor with no keys is valid");
        (repaired, spec)
    }

    /// Returns the settings that a discovered actor's labels give on top of `defaults`, or the
    /// first mistake.
    fn resolve_found(
        &self,
        found: &Discovered,
        defaults: &Arc<ActorKeys>,
    ) -> Result<ActorSpec, String> {
        let FileDefaults { folder, pages, .. } = &*self.defaults;
        let name = ListedName::One(found.actor.clone());
        let resolver =
            Resolver { name: &name, own: &found.keys()?, defaults, folder, is_discovered: true };
        let spec = resolver.spec(found.platform.clone(), &mut pages.clone());
        let mut spec = spec.map_err(|(key, fix)| format!("{}{key}: {fix}", found.prefix))?;
        // A label must not reach one of the file's actors, which it could otherwise do by naming a
        // neighbouring container that has the same name.
        let is_the_files =
            |need: &_| found.labels.contains_key("needs") && self.find(need).is_some();
        if let Some(need) = spec.needs_of(&found.actor).find(is_the_files) {
            return Err(format!("{}needs: `{need}` is the file's", found.prefix));
        }
        let group = spec.group.as_ref().map(|group| &group.name);
        let is_in_group =
            |one: &&Listing| one.spec.group.as_ref().is_some_and(|own| Some(&own.name) == group);
        if let Some(Listing { spec: member, .. }) = self.listings().find(is_in_group) {
            if found.labels.contains_key("group") {
                return Err(format!("{}group: that group is the file's", found.prefix));
            }
            (spec.group, spec.max_paused) = (member.group.clone(), member.max_paused);
        }
        Ok(ActorSpec { tcp: None, is_private: found.is_private, ..spec })
    }

    /// Adds the actors to a copy of this directory. If two claim the same host, the first gets it.
    fn merge(&self, actors: &[(Discovered, ActorSpec)], allowed: &[AllowedHosts]) -> Self {
        let (mut all, actors) = (self.clone(), with_shared_limits(actors));
        actors.iter().for_each(|(found, spec)| all.put(found.clone(), spec.clone()));

        let (rules, mut in_order) = (ClaimRules::new(&all, allowed), actors);
        // Default hosts are granted first, so that no wildcard can block one.
        in_order.sort_by_key(|(_, spec)| spec.has_own_hosts());
        for (mut found, mut spec) in in_order {
            if let Some(Err(fix)) = all.find(&found.actor).map(|listing| all.check_needs(listing)) {
                found.problem.get_or_insert(format!("{}needs: {fix}", found.prefix));
            }
            let mut refusal = None;
            spec.hosts.retain(|claim| {
                let granted = all.grant(&found, claim, &rules);
                granted.map_err(|why| _ = refusal.get_or_insert(why)).is_ok()
            });
            if let Some(hosts) = found.labels.get_mut("hosts") {
                all.label_claims.insert(found.actor.clone(), refusal.is_some());
                *hosts = spec.hosts.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
            }
            found.problem = found.problem.or(refusal);
            all.put(found, spec);
        }
        all.finished()
    }

    fn put(&mut self, found: Discovered, spec: ActorSpec) {
        let Discovered { actor, platform, labels, problem, .. } = found;
        let name = ListedName::One(actor.clone());
        if let Platform::Container(id) = platform {
            self.containers.insert(id, name.clone());
        }
        let problem =
            problem.map(|text| printable(&text.chars().take(LONGEST_PROBLEM).collect::<String>()));
        let spec = Arc::new(ActorSpec { problem, ..spec });
        self.listings.insert(name.clone(), Listing { key: name.to_string(), name, spec });
        self.labels.insert(actor, labels);
    }
}

/// Gives the members of each group that a label names the least of their limits.
fn with_shared_limits(actors: &[(Discovered, ActorSpec)]) -> Vec<(Discovered, ActorSpec)> {
    let mut limits = HashMap::new();
    for group in actors.iter().filter_map(|(_, spec)| spec.group.as_ref()) {
        let least = limits.entry(&group.name).or_insert(group.max_awake);
        *least = group.max_awake.min(*least);
    }
    let mut actors = actors.to_vec();
    for (found, spec) in actors.iter_mut().filter(|(found, _)| found.labels.contains_key("group")) {
        let Some(group) = &mut spec.group else { continue };
        group.max_awake = limits[&group.name];
        if group.max_awake == usize::MAX {
            let fix =
                format!("{0}group: give one of the group's containers {0}max_awake", found.prefix);
            found.problem.get_or_insert(fix);
        }
    }
    actors
}

#[cfg(test)]
#[path = "discovered_tests.rs"]
mod tests;
