//! Which hosts a discovered actor may have.

use std::{collections::HashMap, str::FromStr};

use rouse_proto::{ActorId, normalize_host};

use super::{Directory, Found, Name, hosts::Claim};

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

/// What limits the claims of discovered actors, beside the claims that have been granted.
pub(super) struct ClaimRules<'a> {
    /// Every actor, by its default host.
    default_hosts: HashMap<String, Name>,
    allowed: &'a [AllowedHosts],
}

impl<'a> ClaimRules<'a> {
    pub fn new(directory: &Directory, allowed: &'a [AllowedHosts]) -> Self {
        let with_host = |actor: &ActorId| {
            let name = Name::One(actor.clone());
            (name.default_host().replace("{name}", actor.name()), name)
        };
        Self { default_hosts: directory.actors().map(with_host).collect(), allowed }
    }
}

impl Directory {
    /// Gives the actor a host or a wildcard. The error says why it cannot have it.
    pub(super) fn grant(
        &mut self,
        found: &Found,
        claim: &Claim,
        rules: &ClaimRules,
    ) -> Result<(), String> {
        let Found { actor, prefix, labels, .. } = found;
        let (name, by_default) =
            (Name::One(actor.clone()), rules.default_hosts.get(&claim.to_string()));
        let is_free_to_claim = rules.allowed.is_empty()
            || !labels.contains_key("hosts")
            || by_default == Some(&name)
            || rules.allowed.iter().any(|hosts| hosts.covers(claim, actor));
        let is_claimant =
            |other: &&Name| matches!(other, Name::One(actor) if self.claimants.contains_key(actor));
        let rival = by_default
            .into_iter()
            .chain(self.hosts.rival(claim))
            .chain(self.hosts.beneath(claim).filter(is_claimant))
            .find(|other| **other != name);
        let fix = match rival {
            _ if *claim == Claim::Suffix(String::new()) => "only the file can give that".into(),
            _ if !is_free_to_claim => "--allow-hosts does not cover it".into(),
            Some(other) => format!("`{other}` has it"),
            None => {
                let _ = self.hosts.add(claim, &name);
                return Ok(());
            }
        };
        Err(format!("{prefix}hosts: {claim}: {fix}"))
    }

    pub fn has_lost_a_claim(&self, actor: &ActorId) -> bool {
        self.claimants.get(actor) == Some(&true)
    }
}
