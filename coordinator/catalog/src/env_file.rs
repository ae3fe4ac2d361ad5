//! This module parses a file of variables as Docker Compose does, for the `env_file` key.
//!
//! The dotenv crates have other dialects, in which an unquoted space or `${A:-b}` is an error, and
//! their errors quote the line. An error here names only the line's number, since values are
//! secrets.

use std::collections::BTreeMap;

/// The most bytes in one value. Linux starts no program that has a longer variable.
const LONGEST_VALUE: usize = 128 << 10;
/// The most levels of `${A:-${B:-…}}`.
const DEEPEST_NESTING: usize = 16;

/// A function that returns a variable's value, if it is set.
type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Adds the variables in `text` to `variables`. `outer` is the environment, which wins where a value
/// refers to another variable. The error is a line's number and what to change there.
pub fn parse(
    text: &str,
    outer: Lookup,
    variables: &mut BTreeMap<String, String>,
) -> Result<(), (usize, String)> {
    let text = text.replace("\r\n", "\n");
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let line = || 1 + text[..text.len() - rest.len()].matches('\n').count();
        rest = match rest.starts_with('#') {
            true => split_line(rest).1,
            false => statement(rest, outer, variables).map_err(|fix| (line(), fix))?,
        }
        .trim_start();
    }
    Ok(())
}

fn split_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

/// Reads one `NAME=value` from the start of `text`, and returns what follows it.
fn statement<'a>(
    text: &'a str,
    outer: Lookup,
    variables: &mut BTreeMap<String, String>,
) -> Result<&'a str, String> {
    let text = text.strip_prefix("export ").unwrap_or(text);
    let (name, after_name) = text.split_at(text.find(['=', ':', '\n']).unwrap_or(text.len()));
    let name = name.trim();
    if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "_.-[]".contains(c)) {
        return Err("write NAME=value, with only letters, digits and `_` in the name".into());
    }
    let Some(value) = after_name.strip_prefix(['=', ':']) else {
        variables.extend(outer(name).map(|value| (name.into(), value)));
        return Ok(after_name);
    };
    let lookup = |name: &str| outer(name).or_else(|| variables.get(name).cloned());
    let value = value.trim_start_matches([' ', '\t', '\u{a0}']);
    let (value, rest) = match value.chars().next() {
        Some('\'') => quoted(&value[1..], '\'')?,
        Some('"') => {
            let (inner, rest) = quoted(&value[1..], '"')?;
            (expand(&inner, &lookup, 0)?, rest)
        }
        _ => {
            let (line, rest) = split_line(value);
            (expand(line.split(" #").next().unwrap_or_default().trim_end(), &lookup, 0)?, rest)
        }
    };
    variables.insert(name.into(), value);
    Ok(rest)
}

/// Returns the text up to the closing quote with its escapes resolved, and what follows the quote.
fn quoted(text: &str, quote: char) -> Result<(String, &str), String> {
    let (mut value, mut letters) = (String::new(), text.chars());
    let unclosed = || format!("the value has no closing {quote}");
    loop {
        match letters.next().ok_or_else(unclosed)? {
            letter if letter == quote => return Ok((value, letters.as_str())),
            '\\' => match (quote, letters.next().ok_or_else(unclosed)?) {
                (_, next) if next == quote => value.push(quote),
                ('"', 'n') => value.push('\n'),
                ('"', 'r') => value.push('\r'),
                ('"', 't') => value.push('\t'),
                ('"', '\\') => value.push('\\'),
                ('"', '$') => value.push_str("$$"),
                (_, next) => value.extend(['\\', next]),
            },
            letter => value.push(letter),
        }
    }
}

/// Fills in `$NAME`, `${NAME}` and `${NAME:-default}` with its relatives. `$$` is a dollar sign.
fn expand(mut text: &str, lookup: Lookup, depth: usize) -> Result<String, String> {
    let mut result = String::new();
    while result.len() <= LONGEST_VALUE
        && let Some((before, after)) = text.split_once('$')
    {
        let (value, rest) = match (after.strip_prefix('{'), split_name(after)) {
            (Some(braced), _) => expand_braces(braced, lookup, depth)?,
            (None, ("", _)) => ("$".into(), after.strip_prefix('$').unwrap_or(after)),
            (None, (name, rest)) => (lookup(name).unwrap_or_default(), rest),
        };
        result.extend([before, &value]);
        text = rest;
    }
    let is_short = result.len() + text.len() <= LONGEST_VALUE;
    is_short.then(|| result + text).ok_or("the value is over 128 KiB".into())
}

/// Expands what follows a `${`, and returns its value and the text after the closing brace.
fn expand_braces<'a>(
    text: &'a str,
    lookup: Lookup,
    depth: usize,
) -> Result<(String, &'a str), String> {
    let malformed =
        || "write ${NAME} or ${NAME:-default}, or put the value in single quotes".to_owned();
    let mut open = 1;
    let end = text.find(|letter| {
        open += i32::from(letter == '{') - i32::from(letter == '}');
        open == 0
    });
    let end = end.filter(|_| depth < DEEPEST_NESTING).ok_or_else(malformed)?;
    let (name, rule) = split_name(&text[..end]);
    // With a colon, a variable that is empty counts as one that is not set.
    let value = lookup(name).filter(|value| !(rule.starts_with(':') && value.is_empty()));
    let value = match (rule.strip_prefix(':').unwrap_or(rule).split_at_checked(1), value) {
        _ if name.is_empty() => return Err(malformed()),
        (_, value) if rule.is_empty() => value.unwrap_or_default(),
        (Some(("-" | "?", _)), Some(value)) => value,
        (Some(("-", other)), None) | (Some(("+", other)), Some(_)) => {
            expand(other, lookup, depth + 1)?
        }
        (Some(("+", _)), None) => String::new(),
        (Some(("?", _)), None) => {
            return Err("a variable that the value requires is not set".into());
        }
        _ => return Err(malformed()),
    };
    Ok((value, &text[end + 1..]))
}

/// Splits a variable's name off the start of the text. The name is empty if none starts there.
fn split_name(text: &str) -> (&str, &str) {
    let is_in_name = |(at, c): &(usize, char)| {
        c.is_ascii_alphabetic() || *c == '_' || (*at > 0 && c.is_ascii_digit())
    };
    text.split_at(text.char_indices().take_while(is_in_name).count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_is_named_by_its_line_and_shows_no_value() {
        let doubling = "A=secret\n".to_owned() + &"A=$A$A\n".repeat(40);
        let nested = format!("A={}secret{}", "${B:-".repeat(100), "}".repeat(100));
        for (text, line, cause) in [
            ("A=1\n\nmy secret", 3, "NAME=value"),
            ("# Note\r\n=secret", 2, "NAME=value"),
            ("A='one\ntwo'\nB=\"secret\nC=1", 3, "no closing \""),
            ("A=${secret", 1, "single quotes"),
            ("A=${secret/x}", 1, "single quotes"),
            ("A=${B:?secret}", 1, "not set"),
            (&doubling, 16, "128 KiB"),
            (&nested, 1, "single quotes"),
        ] {
            let (at, fix) = parse(text, &|_| None, &mut BTreeMap::new()).unwrap_err();
            assert!(
                at == line && fix.contains(cause) && !fix.contains("secret"),
                "{text}: {at}: {fix}"
            );
        }
    }

    #[test]
    fn no_text_makes_the_parser_panic() {
        let mut rng = fastrand::Rng::with_seed(1);
        let parts =
            ["A", "=", ":", "$", "{", "}", "-", "'", "\"", "\\", "\n", " ", "#", "é", "\u{a0}"];
        for _ in 0..20_000 {
            let text: String =
                (0..rng.usize(..12)).map(|_| parts[rng.usize(..parts.len())]).collect();
            let text = format!("A={text}");
            if let Err((line, _)) = parse(&text, &|_| None, &mut BTreeMap::new()) {
                assert!(line <= text.lines().count(), "{text}");
            }
        }
    }
}
