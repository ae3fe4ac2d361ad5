//! This module matches requests against an actor's passive rules. A passive request, such as a
//! health check, neither wakes its actor nor keeps it awake. The rules come from the directory, and
//! admission applies them.

use std::cell::LazyCell;

use rouse_proto::v1::PassiveRule;

use crate::{host::Pairs, path::NormalizedPath};

/// A passive rule with its paths normalized, ready for matching.
#[derive(Debug, PartialEq, Eq)]
pub struct PassiveMatcher {
    method: Option<String>,
    path: Option<NormalizedPath>,
    prefix: Option<NormalizedPath>,
    header: Option<String>,
    contains: String,
    /// The HTTP status to answer with while the actor sleeps, or `None` for the usual refusal.
    pub asleep: Option<u16>,
}

impl From<PassiveRule> for PassiveMatcher {
    fn from(rule: PassiveRule) -> Self {
        let given = |text: String| (!text.is_empty()).then_some(text);
        let path = |text| given(text).map(|text| NormalizedPath::normalized(text.as_bytes()));
        Self {
            method: given(rule.method),
            path: path(rule.path),
            prefix: path(rule.prefix),
            header: given(rule.header),
            contains: rule.contains,
            asleep: rule.asleep.try_into().ok().filter(|status| (200..600).contains(status)),
        }
    }
}

/// Returns the first rule whose conditions the request meets. The path is normalized only if a rule
/// needs it.
#[inline(never)]
pub fn first_match<'a>(
    rules: &'a [PassiveMatcher],
    method: &[u8],
    path: &[u8],
    headers: &impl Pairs,
) -> Option<&'a PassiveMatcher> {
    let path = LazyCell::new(|| NormalizedPath::normalized(path));
    rules.iter().find(|rule| {
        let has_header = |wanted: &String| {
            let mut all = headers.pairs();
            all.any(|(name, value)| name == wanted.as_bytes() && contains(value, &rule.contains))
        };
        rule.method.as_ref().is_none_or(|wanted| wanted.as_bytes() == method)
            && rule.path.as_ref().is_none_or(|exact| *path == *exact)
            && rule.prefix.as_ref().is_none_or(|prefix| path.is_under(prefix))
            && rule.header.as_ref().is_none_or(has_header)
    })
}

/// Returns whether a header's value contains the text, ignoring ASCII case.
pub fn contains(value: &[u8], text: &str) -> bool {
    text.is_empty()
        || value.windows(text.len()).any(|part| part.eq_ignore_ascii_case(text.as_bytes()))
}
