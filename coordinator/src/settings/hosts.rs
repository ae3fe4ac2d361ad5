//! Which actor a host leads to. Exact names win over patterns, those over `*.suffix`, and that
//! over `*`.

use std::{collections::HashMap, fmt};

use rouse_proto::{ActorId, HostPattern, normalize_host};

use super::directory::Name;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Claim {
    Exact(String),
    /// A family's.
    Pattern(HostPattern),
    /// Every host that ends so. It is empty, or starts with a dot.
    Suffix(String),
}

impl Claim {
    pub fn parse(text: &str, owner: &Name) -> Result<Self, String> {
        let text = owner.space().map_or(text.into(), |space| text.replace("{space}", space));
        let Name::One(actor) = owner else {
            if !text.contains("{name}") || text.contains("{space}") || text.contains("{port}") {
                return Err(
                    "a family's host needs {name} and no other part, like \"{name}.example.com\""
                        .into(),
                );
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

    /// `None` for a wildcard.
    pub fn host_of(&self, actor: &ActorId) -> Option<String> {
        match self {
            Self::Exact(host) => Some(host.clone()),
            Self::Pattern(pattern) => pattern.host(actor),
            Self::Suffix(_) => None,
        }
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(host) => f.write_str(host),
            Self::Pattern(pattern) => pattern.fmt(f),
            Self::Suffix(suffix) => write!(f, "*{suffix}"),
        }
    }
}

/// A lookup's cost does not grow with the number of hosts.
#[derive(Clone, Default)]
pub struct Hosts {
    /// By each claim's text.
    owners: HashMap<String, Name>,
    /// By the text with `{}` for the whole label that holds the name. The longest come first.
    patterns: HashMap<String, Vec<HostPattern>>,
}

impl Hosts {
    /// The error is whoever else has it.
    pub fn add(&mut self, claim: &Claim, owner: &Name) -> Result<(), Name> {
        let text = claim.to_string();
        if let Some(other) = self.owners.get(&text) {
            return if other == owner { Ok(()) } else { Err(other.clone()) };
        }
        if let Claim::Pattern(pattern) = claim {
            let labels =
                text.split('.').map(|label| if label.contains('{') { "{}" } else { label });
            let alike = self.patterns.entry(labels.collect::<Vec<_>>().join(".")).or_default();
            let place = alike.partition_point(|other| other.to_string().len() >= text.len());
            alike.insert(place, pattern.clone());
        }
        self.owners.insert(text, owner.clone());
        Ok(())
    }

    /// Whose claim, other than `*`, this one would take hosts from.
    pub fn rival(&self, claim: &Claim) -> Option<&Name> {
        let sample = claim.to_string().replace('*', "any-name-at-all");
        self.claimed(&sample).map(|(_, owner)| owner)
    }

    /// Whose claims a wildcard covers.
    pub fn beneath<'a>(&'a self, claim: &'a Claim) -> impl Iterator<Item = &'a Name> {
        let suffix = if let Claim::Suffix(suffix) = claim { Some(suffix) } else { None };
        let ending_so = |suffix| self.owners.iter().filter(move |(text, _)| text.ends_with(suffix));
        suffix.map(String::as_str).into_iter().flat_map(ending_so).map(|(_, owner)| owner)
    }

    /// `host` is normalised, or empty. Also returns whose claim it is.
    pub fn actor(&self, host: &str) -> Option<(ActorId, &Name)> {
        self.claimed(host).or_else(|| self.one("*"))
    }

    fn claimed(&self, host: &str) -> Option<(ActorId, &Name)> {
        let mut suffixes = host.match_indices('.').map(|(at, _)| &host[at..]);
        self.one(host)
            .or_else(|| self.member(host))
            .or_else(|| suffixes.find_map(|suffix| self.one(&format!("*{suffix}"))))
    }

    fn one(&self, claim: &str) -> Option<(ActorId, &Name)> {
        match self.owners.get(claim)? {
            owner @ Name::One(actor) => Some((actor.clone(), owner)),
            Name::Family { .. } => None,
        }
    }

    fn member(&self, host: &str) -> Option<(ActorId, &Name)> {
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
