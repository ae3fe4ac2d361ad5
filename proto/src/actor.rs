//! This module defines the id by which the filter, the coordinator and the backends all name an
//! actor. An id is checked when it is parsed, so code that has one need not check it again.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

/// An actor's id, which is `space/name` or `name` in lower case. Each part is a DNS label, so an id
/// is safe in a Valkey key, a header and a log line. A clone shares the text.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ActorId(Arc<str>);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "an actor id is `space/name` or `name`; each part has 1 to 63 letters, digits or inner hyphens"
)]
/// The error for text that does not name an actor. Its message gives the syntax of an id.
pub struct InvalidActor;

impl ActorId {
    /// Builds an id in lower case. Fails unless each part is a DNS label.
    pub fn from_parts(space: Option<&str>, name: &str) -> Result<Self, InvalidActor> {
        if !is_label(name) || !space.is_none_or(is_label) {
            return Err(InvalidActor);
        }
        let mut id = match space {
            Some(space) => [space, "/", name].concat(),
            None => name.to_owned(),
        };
        id.make_ascii_lowercase();
        Ok(Self(id.into()))
    }

    /// Returns the whole id, as `space/name` or `name`.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the part before the slash, or `None` if the actor is in no space.
    pub fn space(&self) -> Option<&str> {
        self.0.split_once('/').map(|(space, _)| space)
    }

    /// Returns the id without its space.
    pub fn name(&self) -> &str {
        self.0.split_once('/').map_or(&self.0, |(_, name)| name)
    }
}

/// Returns whether the text is a DNS label: 1 to 63 letters, digits or inner hyphens.
pub(crate) fn is_label(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && !text.starts_with('-')
        && !text.ends_with('-')
        && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
}

impl FromStr for ActorId {
    type Err = InvalidActor;

    fn from_str(text: &str) -> Result<Self, InvalidActor> {
        match text.split_once('/') {
            Some((space, name)) => Self::from_parts(Some(space), name),
            None => Self::from_parts(None, text),
        }
    }
}

impl TryFrom<String> for ActorId {
    type Error = InvalidActor;

    fn try_from(text: String) -> Result<Self, InvalidActor> {
        text.parse()
    }
}

impl From<ActorId> for String {
    fn from(actor: ActorId) -> Self {
        actor.as_str().to_owned()
    }
}

impl fmt::Display for ActorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_makes_no_difference() {
        let actor: ActorId = "Demo/A-1".parse().unwrap();
        assert_eq!((actor.space(), actor.name()), (Some("demo"), "a-1"));
    }

    #[test]
    fn only_dns_labels_are_parts() {
        let long = "a".repeat(64);
        for bad in ["", "/", "a/", "/a", "a/b/c", "-a", "a-", "a.b", "a_b", "{a}", "é", &long] {
            assert_eq!(bad.parse::<ActorId>(), Err(InvalidActor), "{bad:?}");
        }
        assert!(long[1..].parse::<ActorId>().is_ok());
    }
}
