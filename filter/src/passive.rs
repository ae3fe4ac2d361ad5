//! Rules for requests that neither wake an actor nor keep it awake.

use std::cell::LazyCell;

use rouse_proto::v1::PassiveRule;

use crate::{host::Pairs, path::Path};

#[derive(Debug, PartialEq, Eq)]
pub struct Rule {
    method: Option<String>,
    path: Option<Path>,
    prefix: Option<Path>,
    header: Option<String>,
    contains: String,
    /// The status of the answer while the actor sleeps.
    pub asleep: Option<u16>,
}

impl From<PassiveRule> for Rule {
    fn from(rule: PassiveRule) -> Self {
        let given = |text: String| (!text.is_empty()).then_some(text);
        let path = |text| given(text).map(|text| Path::normalized(text.as_bytes()));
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

#[inline(never)]
pub fn first_match<'a>(
    rules: &'a [Rule],
    method: &[u8],
    path: &[u8],
    headers: &impl Pairs,
) -> Option<&'a Rule> {
    let path = LazyCell::new(|| Path::normalized(path));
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

/// In any case.
pub fn contains(value: &[u8], text: &str) -> bool {
    text.is_empty()
        || value.windows(text.len()).any(|part| part.eq_ignore_ascii_case(text.as_bytes()))
}
