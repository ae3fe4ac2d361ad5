//! This module maps between host names and actors. The filter and the coordinator's directory both
//! use it, so they agree on which actor a host names.

use std::{fmt, net::Ipv4Addr, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{ActorId, Endpoint, actor::is_label};

/// Returns the DNS name in an authority, in lower case, with no port and no trailing dot. Returns
/// `None` for an IP address and for anything else that is not a name.
pub fn normalize_host(authority: &[u8]) -> Option<String> {
    let authority = str::from_utf8(authority).ok()?;
    let (host, port) = authority.split_once(':').unwrap_or((authority, ""));
    let host = host.strip_suffix('.').unwrap_or(host);
    let is_name_byte = |b: u8| b.is_ascii_alphanumeric() || matches!(b, b'-' | b'.' | b'_');
    let is_name = (1..=253).contains(&host.len())
        && host.bytes().all(is_name_byte)
        && port.bytes().all(|b| b.is_ascii_digit())
        && !(host.ends_with(|c: char| c.is_ascii_digit()) && host.parse::<Ipv4Addr>().is_ok());
    is_name.then(|| host.to_ascii_lowercase())
}

/// A host name with the placeholder `{name}` in it, and optionally `{space}` and `{port}`. A label
/// holds at most one placeholder, so a host can match in only one way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostPattern {
    text: String,
    labels: Vec<PatternLabel>,
}

/// One of the parts between the dots of a pattern.
#[derive(Clone, Debug, PartialEq, Eq)]
enum PatternLabel {
    Fixed(String),
    Variable { placeholder: Placeholder, prefix: String, suffix: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Placeholder {
    Name,
    Space,
    Port,
}

/// The error for text that is not a [`HostPattern`]. Its message says which rule was broken.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}; write a pattern like `{{name}}.{{space}}.example.com`")]
pub struct InvalidPattern(&'static str);

impl HostPattern {
    /// The text of the pattern that applies when none is configured.
    pub const DEFAULT: &str = "{name}.{space}.localhost";

    /// Returns the actor that a normalized host names, or `None` if the host does not match.
    pub fn actor(&self, host: &str) -> Option<ActorId> {
        self.endpoint(host).map(|endpoint| endpoint.actor)
    }

    /// Returns the actor and the port that a normalized host names, or `None` if the host does not
    /// match.
    pub fn endpoint(&self, host: &str) -> Option<Endpoint> {
        let (mut name, mut space, mut port) = (None, None, None);
        let mut given = host.split('.');
        for label in &self.labels {
            let given = given.next()?;
            match label {
                PatternLabel::Fixed(fixed) if fixed == given => {}
                PatternLabel::Fixed(_) => return None,
                PatternLabel::Variable { placeholder, prefix, suffix } => {
                    let value =
                        given.strip_prefix(prefix.as_str())?.strip_suffix(suffix.as_str())?;
                    match placeholder {
                        Placeholder::Name => name = Some(value),
                        Placeholder::Space => space = Some(value),
                        Placeholder::Port => port = Some(value),
                    }
                }
            }
        }
        if given.next().is_some() {
            return None;
        }
        Endpoint::from_parts(space, name?, port)
    }

    /// Returns the host that names an actor. Returns `None` if the pattern needs a port, or a space
    /// that the actor lacks.
    pub fn host(&self, actor: &ActorId) -> Option<String> {
        let host = self.text.replace("{name}", actor.name());
        let host = host.replace("{space}", actor.space().unwrap_or("{space}"));
        (!host.contains('{')).then_some(host)
    }
}

impl PatternLabel {
    fn parse(text: &str) -> Result<Self, InvalidPattern> {
        let found = [
            (Placeholder::Name, "{name}"),
            (Placeholder::Space, "{space}"),
            (Placeholder::Port, "{port}"),
        ]
        .into_iter()
        .find_map(|(placeholder, mark)| Some((placeholder, text.split_once(mark)?)));
        match found {
            None if is_label(text) => Ok(Self::Fixed(text.to_owned())),
            Some((placeholder, (prefix, suffix))) if is_label(&[prefix, "a", suffix].concat()) => {
                Ok(Self::Variable { placeholder, prefix: prefix.into(), suffix: suffix.into() })
            }
            _ => Err(InvalidPattern(
                "each part between dots must be a DNS label with at most one of {name}, {space} and {port}, and no :PORT",
            )),
        }
    }
}

impl FromStr for HostPattern {
    type Err = InvalidPattern;

    fn from_str(text: &str) -> Result<Self, InvalidPattern> {
        let text = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let count = |mark| text.matches(mark).count();
        if count("{name}") != 1 || count("{space}") > 1 || count("{port}") > 1 {
            return Err(InvalidPattern(
                "it needs {name} once, and {space} and {port} at most once",
            ));
        }
        let labels = text.split('.').map(PatternLabel::parse).collect::<Result<_, _>>()?;
        Ok(Self { text, labels })
    }
}

impl TryFrom<String> for HostPattern {
    type Error = InvalidPattern;

    fn try_from(text: String) -> Result<Self, InvalidPattern> {
        text.parse()
    }
}

impl From<HostPattern> for String {
    fn from(pattern: HostPattern) -> Self {
        pattern.text
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn actor(pattern: &str, authority: &str) -> Option<String> {
        let pattern: HostPattern = pattern.parse().unwrap();
        pattern.actor(&normalize_host(authority.as_bytes())?).map(String::from)
    }

    #[test]
    fn case_port_and_trailing_dot_make_no_difference() {
        for host in [
            "a.demo.localhost",
            "A.Demo.localhost:8080",
            "a.demo.localhost.",
            "a.demo.localhost.:1",
        ] {
            assert_eq!(actor(HostPattern::DEFAULT, host).as_deref(), Some("demo/a"));
        }
    }

    #[test]
    fn other_hosts_name_no_actor() {
        for host in [
            "",
            "localhost",
            "x.a.demo.localhost",
            "a.demo.localhost.x",
            "a..localhost",
            "a.demo.localhost..",
            "a.demo.localhost:x",
            "[::1]:80",
        ] {
            assert_eq!(actor(HostPattern::DEFAULT, host), None, "{host}");
        }
        assert_eq!(actor("{name}.{space}.0.1", "127.0.0.1"), None);
    }

    #[test]
    fn a_part_may_sit_inside_a_label() {
        assert_eq!(actor("app-{name}.example.com", "app-x-y.example.com").as_deref(), Some("x-y"));
        assert_eq!(actor("app-{name}.example.com", "app-.example.com"), None);
    }

    #[test]
    fn ambiguous_patterns_are_refused() {
        for bad in [
            "",
            "example.com",
            "{space}.x",
            "{name}.{name}",
            "{name}-{space}.x",
            "{name}.x:80",
            "{name}.{team}",
            "*.{name}",
        ] {
            assert!(bad.parse::<HostPattern>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_host_is_rendered_only_with_every_part() {
        let pattern: HostPattern = HostPattern::DEFAULT.parse().unwrap();
        assert_eq!(pattern.host(&"demo/a".parse().unwrap()).as_deref(), Some("a.demo.localhost"));
        assert_eq!(pattern.host(&"a".parse().unwrap()), None);
    }
}
