//! This module lets the start of a request's path name its actor. The filter matches each request
//! against the pattern, and refuses a path whose `..` segments would lead out of that start.

use std::{fmt, str::FromStr};

use percent_encoding::percent_decode;
use serde::{Deserialize, Serialize};

use crate::{Endpoint, InvalidActor};

/// A pattern for the start of a path. It has the placeholder `{name}`, and optionally `{space}` and
/// `{port}`, each as a whole segment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PathPattern(Vec<String>);

/// The error for text that is not a [`PathPattern`]. Its message says which rule was broken.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}; write a pattern like `/sandboxes/{{space}}/{{name}}`")]
pub struct InvalidPathPattern(&'static str);

const MARKS: [&str; 3] = ["{space}", "{name}", "{port}"];

/// The segment that a path has in the place of each of `MARKS`, in the same order.
type Parts<'a> = [Option<&'a [u8]>; MARKS.len()];
/// The start of a target that matches the pattern, and the rest of the target.
type Halves<'a> = (&'a [u8], &'a [u8]);

impl PathPattern {
    /// Returns the endpoint that a request's target names, and all that follows the pattern in the
    /// target. Returns `None` if the target does not start like the pattern, and an error if the
    /// names are not valid or the rest climbs out of the start with `..`.
    pub fn endpoint<'a>(
        &self,
        target: &'a [u8],
    ) -> Option<Result<(Endpoint, &'a [u8]), InvalidActor>> {
        let (parts, rest) = self.parts(target)?;
        let [space, name, port] = parts.map(|part| Some(str::from_utf8(part?).unwrap_or_default()));
        let endpoint = Endpoint::from_parts(space, name?, port).filter(|_| !climbs_out(rest));
        Some(endpoint.map(|endpoint| (endpoint, rest)).ok_or(InvalidActor))
    }

    /// Splits a target into the start that matches the pattern and the rest. It works like
    /// [`Self::endpoint`], but leaves the start as it is, so the names in it are not checked.
    pub fn split<'a>(&self, target: &'a [u8]) -> Option<Result<Halves<'a>, InvalidActor>> {
        let (_, rest) = self.parts(target)?;
        let halves = target.split_at(target.len() - rest.len());
        Some(if climbs_out(rest) { Err(InvalidActor) } else { Ok(halves) })
    }

    fn parts<'a>(&self, target: &'a [u8]) -> Option<(Parts<'a>, &'a [u8])> {
        let (mut rest, mut parts) = (target, [None; MARKS.len()]);
        for expected in &self.0 {
            let after_slash = rest.strip_prefix(b"/")?;
            let end = after_slash.iter().position(|byte| matches!(byte, b'/' | b'?' | b'#'));
            let segment;
            (segment, rest) = after_slash.split_at(end.unwrap_or(after_slash.len()));
            match MARKS.iter().position(|mark| mark == expected) {
                Some(_) if segment.is_empty() => return None,
                Some(part) => parts[part] = Some(segment),
                None if segment == expected.as_bytes() => {}
                None => return None,
            }
        }
        Some((parts, rest))
    }
}

/// Returns whether `..` segments take a path above its start, as the most lenient server would read
/// them.
fn climbs_out(rest: &[u8]) -> bool {
    let path = rest.split(|byte| *byte == b'?').next().unwrap_or_default();
    if !path.contains(&b'%') && !path.windows(2).any(|pair| pair == b"..") {
        return false;
    }
    // An escaped slash may or may not begin a segment, so only a plain slash is counted as a step
    // down.
    let depth = path.split(|byte| *byte == b'/').try_fold(0usize, |depth, segment| {
        let decoded: Vec<u8> = percent_decode(segment).collect();
        let pieces = decoded.split(|byte| matches!(byte, b'/' | b'\\'));
        let pieces = pieces.map(|piece| {
            piece.split(|byte| matches!(byte, b';' | b'#')).next().unwrap_or_default()
        });
        match pieces.clone().filter(|piece| *piece == b"..").count() {
            0 => {
                Some(depth + usize::from(pieces.clone().any(|piece| !matches!(piece, b"" | b"."))))
            }
            ups => depth.checked_sub(ups),
        }
    });
    depth.is_none()
}

impl FromStr for PathPattern {
    type Err = InvalidPathPattern;

    fn from_str(text: &str) -> Result<Self, InvalidPathPattern> {
        let path = text.strip_prefix('/').ok_or(InvalidPathPattern("it must start with /"))?;
        let segments: Vec<_> = path.strip_suffix('/').unwrap_or(path).split('/').collect();
        let is_plain = |segment: &str| {
            !matches!(segment, "" | "." | "..")
                && segment.chars().all(|c| c.is_ascii_alphanumeric() || "-._~@+,=:".contains(c))
        };
        if !segments.iter().all(|segment| MARKS.contains(segment) || is_plain(segment)) {
            return Err(InvalidPathPattern(
                "each segment is plain text, or {space}, {name} or {port} alone",
            ));
        }
        let count = |mark: &str| segments.iter().filter(|segment| **segment == mark).count();
        if count("{name}") == 0 || MARKS.iter().any(|mark| count(mark) > 1) {
            return Err(InvalidPathPattern(
                "it needs {name} once, and {space} and {port} at most once",
            ));
        }
        Ok(Self(segments.into_iter().map(str::to_owned).collect()))
    }
}

impl TryFrom<String> for PathPattern {
    type Error = InvalidPathPattern;

    fn try_from(text: String) -> Result<Self, InvalidPathPattern> {
        text.parse()
    }
}

impl From<PathPattern> for String {
    fn from(pattern: PathPattern) -> Self {
        pattern.to_string()
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|segment| write!(f, "/{segment}"))
    }
}
