//! This module decides which hosts a discovered actor may have. The `discovered` module asks it
//! about each claim as it merges actors into the directory.
//!
//! A claim is refused if it is `*`, lies outside `--allow-hosts`, or would take a host from another
//! actor.

use std::{collections::HashMap, str::FromStr};

use rouse_proto::{ActorId, normalize_host};

use super::{Directory, Discovered, ListedName, hosts::HostClaim};

/// One value of `--allow-hosts`: a domain in which discovered actors may claim hosts. It covers the
/// domain itself and every host beneath it, and `{space}` in it stands for the actor's space.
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
    fn covers(&self, claim: &HostClaim, actor: &ActorId) -> bool {
        let suffix = actor.space().map_or(self.0.clone(), |space| self.0.replace("{space}", space));
        format!(".{claim}").ends_with(&format!(".{suffix}"))
    }
}

/// The limits on discovered actors' claims, other than the claims that have been granted already.
pub(crate) struct ClaimRules<'a> {
    /// Every actor, by its default host.
    default_hosts: HashMap<String, ListedName>,
    allowed: &'a [AllowedHosts],
}

impl<'a> ClaimRules<'a> {
    /// Creates the rules for a directory, which must already list every discovered actor so that
    /// their default hosts are protected.
    pub fn new(directory: &Directory, allowed: &'a [AllowedHosts]) -> Self {
        let with_host = |actor: &ActorId| {
            let name = ListedName::One(actor.clone());
            (name.default_host().replace("{name}", actor.name()), name)
        };
        Self { default_hosts: directory.actors().map(with_host).collect(), allowed }
    }
}

impl Directory {
    /// Gives the actor a host or a wildcard. The error says why it cannot have it.
    pub(crate) fn grant(
        &mut self,
        found: &Discovered,
        claim: &HostClaim,
        rules: &ClaimRules,
    ) -> Result<(), String> {
        let Discovered { actor, prefix, labels, .. } = found;
        let (name, by_default) =
            (ListedName::One(actor.clone()), rules.default_hosts.get(&claim.to_string()));
        let is_free_to_claim = rules.allowed.is_empty()
            || !labels.contains_key("hosts")
            || by_default == Some(&name)
            || rules.allowed.iter().any(|hosts| hosts.covers(claim, actor));
        let has_label_claim = |other: &&ListedName| matches!(other, ListedName::One(actor) if self.label_claims.contains_key(actor));
        let rival = by_default
            .into_iter()
            .chain(self.hosts.rival(claim))
            .chain(self.hosts.beneath(claim).filter(has_label_claim))
            .find(|other| **other != name);
        let fix = match rival {
            _ if *claim == HostClaim::Suffix(String::new()) => "only the file can give that".into(),
            _ if !is_free_to_claim => "--allow-hosts does not cover it".into(),
            Some(other) => format!("`{other}` has it"),
            None => {
                let _ = self.hosts.add(claim, &name);
                return Ok(());
            }
        };
        Err(format!("{prefix}hosts: {claim}: {fix}"))
    }

    /// Returns whether a discovered actor was refused a host that its `hosts` label asks for.
    pub fn has_lost_a_claim(&self, actor: &ActorId) -> bool {
        self.label_claims.get(actor) == Some(&true)
    }
}
