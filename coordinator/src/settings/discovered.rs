//! Adding discovered actors to the directory.
//!
//! A mistake in a label costs only its own actor, and takes down nothing that runs. The bad label
//! gives way to its last good value, or else to the default. `hosts` has no such default, since the
//! default host could reach further than was meant: only the good entries of its list are kept.

use std::{collections::HashSet, hash::BuildHasher, path::Path, sync::Arc};

use fnv::FnvBuildHasher;

use super::{
    AllowedHosts, Directory, Found, Listing, Name, Platform, Spec,
    claims::ClaimRules,
    keys::Keys,
    labels::Labels,
    spec::{Pages, Resolver},
};
use crate::output::printable;

const LONGEST_PROBLEM: usize = 400;
/// Of a list with a bad entry, no more entries than this are tried one by one.
const MOST_ENTRIES_KEPT: usize = 100;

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

impl Directory {
    /// Returns the file's actors together with those in `found`, which has the oldest first. Also
    /// returns those that were left out, since their names are taken. `previous` is the directory
    /// that this one replaces, and has the last good labels.
    pub fn with_discovered<'a>(
        &self,
        found: &'a [Found],
        allowed: &[AllowedHosts],
        previous: &Self,
    ) -> (Self, Vec<&'a Found>) {
        let mut names = HashSet::new();
        let (kept, left_out): (Vec<_>, _) = found
            .iter()
            .partition(|one| self.find(&one.actor).is_none() && names.insert(&one.actor));
        let kept: Vec<_> =
            kept.iter().map(|one| self.mend(one, previous.labels_in_force(one))).collect();
        let first = self.merge(&kept, allowed);

        // An actor that has been refused its new hosts goes back to those that it had. It claims
        // them ahead of everyone, or a rival that has been waiting for one would get it.
        let fall_back = |(one, _): &(Found, Spec)| {
            let last =
                previous.labels_in_force(one).filter(|_| first.has_lost_a_claim(&one.actor))?;
            let mut one = Found { problem: first.spec(&one.actor)?.problem.clone(), ..one.clone() };
            one.labels.remove("hosts");
            one.labels.extend(last.get("hosts").map(|hosts| ("hosts".into(), hosts.clone())));
            Some(self.mend(&one, None))
        };
        let mut again: Vec<_> = kept.iter().filter_map(fall_back).collect();
        if again.is_empty() {
            return (first, left_out);
        }
        let fallen: Vec<_> = again.iter().map(|(one, _)| one.actor.clone()).collect();
        again.extend(kept.into_iter().filter(|(one, _)| !fallen.contains(&one.actor)));
        let mut second = self.merge(&again, allowed);
        second.claimants.extend(fallen.into_iter().map(|actor| (actor, true)));
        (second, left_out)
    }

    /// Returns the labels that this directory goes by for the same container or Service.
    fn labels_in_force(&self, found: &Found) -> Option<&Labels> {
        let is_same = self.spec(&found.actor)?.platform == found.platform;
        self.labels.get(&found.actor).filter(|_| is_same)
    }

    /// Returns the actor with each bad label replaced, and the settings that it then has.
    fn mend(&self, found: &Found, last_good: Option<&Labels>) -> (Found, Spec) {
        let mut mended = found.clone();
        if let Ok(spec) = self.resolve_found(found, &self.defaults.keys) {
            return (mended, spec);
        }
        let bare = Keys::default();
        let check = |key: &str, text: &str| self.resolve_found(&found.with_only(key, text), &bare);
        for (key, text) in &found.labels {
            let Err(problem) = check(key, text) else { continue };
            mended.problem.get_or_insert(problem);
            let good_entries = || {
                let entries = Found::list(text).take(MOST_ENTRIES_KEPT);
                entries.filter(|entry| check(key, entry).is_ok()).collect::<Vec<_>>().join(",")
            };
            let replacement = match last_good {
                Some(labels) => labels.get(key).cloned(),
                None => matches!(key.as_str(), "hosts" | "needs").then(good_entries),
            };
            mended.labels.remove(key);
            mended.labels.extend(replacement.map(|text| (key.clone(), text)));
        }
        // What can still fail is one of the file's defaults, or a last good label that no longer is.
        let spec = self.resolve_found(&mended, &self.defaults.keys).or_else(|problem| {
            mended.problem.get_or_insert(problem);
            self.resolve_found(&mended, &bare)
        });
        let spec = spec.or_else(|_| check("hosts", "")).expect("an actor with no keys is valid");
        (mended, spec)
    }

    fn resolve_found(&self, found: &Found, defaults: &Keys) -> Result<Spec, String> {
        let Defaults { folder, pages, .. } = &*self.defaults;
        let resolver =
            Resolver { name: &Name::One(found.actor.clone()), own: &found.keys()?, defaults };
        let spec = resolver.spec(found.platform.clone(), folder, &mut pages.clone());
        let mut spec = spec.map_err(|(key, fix)| format!("{}{key}: {fix}", found.prefix))?;
        // A label could name one of the file's actors, after a neighbour that has the same name.
        let is_the_files =
            |need: &_| found.labels.contains_key("needs") && self.find(need).is_some();
        if let Some(need) = spec.needs_of(&found.actor).find(is_the_files) {
            return Err(format!("{}needs: `{need}` is the file's", found.prefix));
        }
        if let Some(group) = &mut spec.group {
            let mut others = self.listings().filter_map(|one| one.spec.group.as_ref());
            group.max_awake = others
                .find(|other| other.name == group.name)
                .map_or(group.max_awake, |other| other.max_awake);
        }
        Ok(Spec { tcp: None, ..spec })
    }

    /// Adds the actors to a copy of this directory. Of two that claim a host, the first gets it.
    fn merge(&self, actors: &[(Found, Spec)], allowed: &[AllowedHosts]) -> Self {
        let found: Vec<_> = actors.iter().map(|(found, _)| found).collect();
        let content_hash = FnvBuildHasher::default().hash_one((self.content_hash, found));
        let mut all = Self { content_hash, ..self.clone() };
        actors.iter().for_each(|(found, spec)| all.put(found.clone(), spec.clone()));

        let (rules, mut in_order) = (ClaimRules::new(&all, allowed), actors.to_vec());
        // Default hosts come first, so that no wildcard is in their way.
        in_order.sort_by_key(|(_, spec)| spec.has_own_hosts);
        for (mut found, mut spec) in in_order {
            if let Some(Err(fix)) = all.find(&found.actor).map(|listing| all.check_needs(listing)) {
                found.problem.get_or_insert(format!("{}needs: {fix}", found.prefix));
            }
            let mut refusal = None;
            spec.hosts.retain(|claim| {
                all.grant(&found, claim, &rules)
                    .map_err(|why| _ = refusal.get_or_insert(why))
                    .is_ok()
            });
            if let Some(hosts) = found.labels.get_mut("hosts") {
                all.claimants.insert(found.actor.clone(), refusal.is_some());
                *hosts = spec.hosts.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
            }
            found.problem = found.problem.or(refusal);
            all.put(found, spec);
        }
        all
    }

    fn put(&mut self, Found { actor, platform, labels, problem, .. }: Found, spec: Spec) {
        let name = Name::One(actor.clone());
        if let Platform::Container(id) = platform {
            self.containers.insert(id, name.clone());
        }
        let problem =
            problem.map(|text| printable(&text.chars().take(LONGEST_PROBLEM).collect::<String>()));
        let spec = Arc::new(Spec { problem, ..spec });
        self.listings.insert(name.clone(), Listing { key: name.to_string(), name, spec });
        self.labels.insert(actor, labels);
    }
}

#[cfg(test)]
#[path = "discovered_tests.rs"]
mod tests;
