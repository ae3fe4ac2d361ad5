//! This module maps a request's host to an actor, for the `Directory`. An exact name wins over a
//! family's pattern, a pattern wins over `*.suffix`, and `*.suffix` wins over `*`.

use std::{collections::HashMap, fmt};

use rouse_proto::{ActorId, HostPattern, normalize_host};

use super::directory::ListedName;

/// One entry of an actor's `hosts`, which claims a host or a set of hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HostClaim {
    /// One host, in normalised form.
    Exact(String),
    /// A family's pattern, in which `{name}` picks the member.
    Pattern(HostPattern),
    /// A wildcard for every host that ends in this text, which starts with a dot or, for `*`, is
    /// empty.
    Suffix(String),
}

impl HostClaim {
    /// Parses an entry of `owner`'s `hosts`, and fills in `{space}` and a single actor's `{name}`.
    /// The error says what to write.
    pub fn parse(text: &str, owner: &ListedName) -> Result<Self, String> {
        let text = owner.space().map_or(text.into(), |space| text.replace("{space}", space));
        let ListedName::One(actor) = owner else {
            if !text.contains("{name}") || text.contains("{space}") || text.contains("{port}") {
                let fix =
                    "a family's host needs {name} and no other part, like \"{name}.example.com\"";
                return Err(fix.into());
            }
            return text.parse().map(Self::Pattern).map_err(|error| error.to_string());
        };
        let name = |text: &str| {
            let is_name =
                |host: &String| !text.contains(':') && !host.split('.').any(str::is_empty);
            normalize_host(text.as_bytes()).filter(is_name).ok_or(
                "write a name with no scheme or port, like app.example.com, \"*.example.com\" or \"*\"",
            )
        };
        let text = text.replace("{name}", actor.name());
        Ok(match text.strip_prefix("*.") {
            _ if text == "*" => Self::Suffix(String::new()),
            Some(rest) => Self::Suffix(format!(".{}", name(rest)?)),
            None => Self::Exact(name(&text)?),
        })
    }

    /// Returns the host at which this claim reaches the actor, or `None` for a wildcard.
    pub fn host_of(&self, actor: &ActorId) -> Option<String> {
        match self {
            Self::Exact(host) => Some(host.clone()),
            Self::Pattern(pattern) => pattern.host(actor),
            Self::Suffix(_) => None,
        }
    }
}

impl fmt::Display for HostClaim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(host) => f.write_str(host),
            Self::Pattern(pattern) => pattern.fmt(f),
            Self::Suffix(suffix) => write!(f, "*{suffix}"),
        }
    }
}

/// All the claims that have been granted, indexed so that a lookup's cost does not grow with their
/// number.
#[derive(Clone, Default)]
pub struct HostTable {
    /// The owner of each claim, by the claim's text.
    owners: HashMap<String, ListedName>,
    /// The families' patterns, by their text with `{}` in place of the whole DNS label that holds
    /// the name. In each list the longest pattern comes first.
    patterns: HashMap<String, Vec<HostPattern>>,
}

impl HostTable {
    /// Gives the claim to `owner`. If another has the very same claim, the error is that other's
    /// name.
    pub fn add(&mut self, claim: &HostClaim, owner: &ListedName) -> Result<(), ListedName> {
        let text = claim.to_string();
        if let Some(other) = self.owners.get(&text) {
            return if other == owner { Ok(()) } else { Err(other.clone()) };
        }
        if let HostClaim::Pattern(pattern) = claim {
            let labels =
                text.split('.').map(|label| if label.contains('{') { "{}" } else { label });
            let alike = self.patterns.entry(labels.collect::<Vec<_>>().join(".")).or_default();
            let place = alike.partition_point(|other| other.to_string().len() >= text.len());
            alike.insert(place, pattern.clone());
        }
        self.owners.insert(text, owner.clone());
        Ok(())
    }

    /// Returns the owner of a claim, other than `*`, from which this claim would take hosts.
    pub fn rival(&self, claim: &HostClaim) -> Option<&ListedName> {
        let sample = claim.to_string().replace('*', "any-name-at-all");
        self.claimed(&sample).map(|(_, owner)| owner)
    }

    /// Returns the owners of the claims that a wildcard covers. Any other kind of claim covers
    /// none.
    pub fn beneath<'a>(&'a self, claim: &'a HostClaim) -> impl Iterator<Item = &'a ListedName> {
        let suffix = if let HostClaim::Suffix(suffix) = claim { Some(suffix) } else { None };
        let ending_so = |suffix| self.owners.iter().filter(move |(text, _)| text.ends_with(suffix));
        suffix.map(String::as_str).into_iter().flat_map(ending_so).map(|(_, owner)| owner)
    }

    /// Returns the actor that a host leads to, and the owner of the claim that matched. `host` must
    /// be normalised, or empty.
    pub fn actor(&self, host: &str) -> Option<(ActorId, &ListedName)> {
        self.claimed(host).or_else(|| self.one("*"))
    }

    /// Looks a host up as `actor` does, but without falling back to `*`.
    fn claimed(&self, host: &str) -> Option<(ActorId, &ListedName)> {
        let mut suffixes = host.match_indices('.').map(|(at, _)| &host[at..]);
        self.one(host)
            .or_else(|| self.member(host))
            .or_else(|| suffixes.find_map(|suffix| self.one(&format!("*{suffix}"))))
    }

    fn one(&self, claim: &str) -> Option<(ActorId, &ListedName)> {
        match self.owners.get(claim)? {
            owner @ ListedName::One(actor) => Some((actor.clone(), owner)),
            ListedName::Family { .. } => None,
        }
    }

    /// Returns the member of a family whose pattern matches the host.
    fn member(&self, host: &str) -> Option<(ActorId, &ListedName)> {
        let labels: Vec<_> = host.split('.').collect();
        let mut candidates = (0..labels.len()).flat_map(|at| {
            let key = [&labels[..at], &["{}"], &labels[at + 1..]].concat().join(".");
            self.patterns.get(&key).into_iter().flatten()
        });
        candidates.find_map(|pattern| {
            let (name, family) = (pattern.actor(host)?, self.owners.get(&pattern.to_string())?);
            Some((ActorId::from_parts(family.space(), name.name()).ok()?, family))
        })
    }
}
