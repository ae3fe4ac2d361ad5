//! This module finds commands that the shell would read in another way than their writer meant.
//!
//! People paste commands from llama-swap and from READMEs, where a line break or a comment means
//! something else than it does under `sh -c`. `Settings::parse` refuses the forms that cannot work,
//! and `rouse check` warns of variables that nothing sets.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_saphyr::Spanned;

use crate::{ActorKeys, Problem, Source, Words, file};

/// The advice that every refusal of a command's form ends with.
pub const FOLDED_FORM: &str = "write `command: >` and then the lines, all indented alike, with no `#` and no `\\` among them; or write `command: |` and end every line but the last with ` \\`";

/// The parts of a script that the shell does not take as words of a command.
#[derive(Default)]
struct Outline<'a> {
    /// The lines at whose start a new command begins.
    command_lines: Vec<&'a str>,
    /// The comments, each from its `#` to the end of its line.
    comments: Vec<&'a str>,
    /// What stands between `${` and `}`, wherever the shell would expand that.
    expansions: Vec<&'a str>,
    /// Whether a no-break space stands outside quotes, where it does not part two words.
    has_bare_no_break_space: bool,
}

impl<'a> Outline<'a> {
    /// Follows the script's quotes, backslashes, comments and here-documents.
    fn of(script: &'a str) -> Self {
        let (mut outline, mut lines) = (Self::default(), script.lines());
        let (mut quote, mut is_escaped) = (None, false);
        while let Some(line) = lines.next() {
            if quote.is_none() && !is_escaped {
                outline.command_lines.push(line.trim());
            }
            is_escaped = false;
            let (mut document_end, mut last) = (None, ' ');
            for (at, letter) in line.char_indices() {
                let rest = &line[at..];
                match (quote, letter) {
                    _ if is_escaped => is_escaped = false,
                    (Some(open), _) if letter == open => quote = None,
                    (Some('\''), _) => {}
                    (_, '\\') => is_escaped = true,
                    (_, '$') if rest.starts_with("${") => {
                        outline
                            .expansions
                            .extend(rest[2..].split_once('}').map(|(inner, _)| inner));
                    }
                    (Some(_), _) => {}
                    (None, '\'' | '"') => quote = Some(letter),
                    (None, '\u{a0}') => outline.has_bare_no_break_space = true,
                    (None, '#') if last.is_whitespace() || ";&|(".contains(last) => {
                        outline.comments.push(rest);
                        break;
                    }
                    (None, '<') if rest.starts_with("<<") => {
                        let word = rest.trim_start_matches(['<', '-']).split_whitespace().next();
                        document_end = word.map(|word| word.replace(['\'', '"', '\\', ';'], ""));
                    }
                    (None, _) => {}
                }
                last = letter;
            }
            // A `<<` that no such line follows is a shift in arithmetic.
            let mut after_document = lines.clone();
            if document_end.is_some_and(|end| after_document.any(|line| line.trim() == end)) {
                lines = after_document;
            }
        }
        outline
    }
}

/// Fails if a line of the script starts with a flag, which would run as a command of its own.
/// It also fails for a no-break space, as text that is copied from a web page often has.
pub fn check_lines(script: &str) -> Result<(), String> {
    // A pattern in a `case`, such as `-h | --help)`, is the one thing that may start with a hyphen.
    let is_pattern = |line: &str| script.contains("esac") && line.contains(')');
    let Outline { command_lines: lines, has_bare_no_break_space, .. } = Outline::of(script);
    if has_bare_no_break_space {
        return Err("replace the no-break space with an ordinary one, or put it in quotes".into());
    }
    let Some(at) = lines.iter().position(|line| line.starts_with('-') && !is_pattern(line)) else {
        return Ok(());
    };
    // The message leaves out the flag's value, which may be a secret.
    let flag = lines[at].split([' ', '=']).next().unwrap_or_default();
    Err(match at {
        0 => format!("it starts with `{flag:.40}`; write a program first, with no `-` before it"),
        _ => format!(
            "the line that starts with `{flag:.40}` would run as a command of its own; {FOLDED_FORM}"
        ),
    })
}

/// Returns the first `${…}` in the script that looks like a macro of another tool, since nothing
/// sets its variable. `is_set` knows the script's environment.
pub fn unset_variable(script: &str, is_set: impl Fn(&str) -> bool) -> Option<&str> {
    let is_in_name = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    // A script that reads other files can get any variable from them.
    if script.split_whitespace().any(|word| [".", "source", "eval"].contains(&word)) {
        return None;
    }
    Outline::of(script).expansions.into_iter().find(|inner| {
        let (name, rest) = inner.split_at(inner.find(|c| !is_in_name(c)).unwrap_or(inner.len()));
        let is_macro = rest.starts_with(['-', '.']) && name.chars().any(char::is_lowercase);
        let is_used_bare = |(at, _): (usize, &str)| {
            !script[..at].ends_with(|c| is_in_name(c) || "${-/".contains(c))
                && !script[at + name.len()..].starts_with(is_in_name)
        };
        let is_assigned = || script.match_indices(name).any(is_used_bare);
        name.starts_with(|c: char| !c.is_ascii_digit())
            && (rest.is_empty() || is_macro)
            && !is_set(name)
            && !is_assigned()
    })
}

/// The commands of a file, each with the place at which it is written.
#[derive(Deserialize)]
struct PlacedCommands {
    defaults: Option<PlacedKeys>,
    actors: Option<BTreeMap<String, Option<PlacedKeys>>>,
}

#[derive(Deserialize)]
struct PlacedKeys {
    command: Option<Spanned<Words>>,
    stop: Option<Spanned<Words>>,
    busy: Option<Spanned<Words>>,
}

/// Fails for a command whose lines YAML has joined across a comment or a backslash. Only the file's
/// text shows that, so the file is parsed once more if any command has such a character.
pub fn check_folding(file: &file::File, source: &Source) -> Result<(), Problem> {
    let is_suspect = |keys: &ActorKeys| {
        let mut commands = [&keys.command, &keys.stop, &keys.busy].into_iter().flatten();
        commands.any(|words| matches!(words, Words::One(text) if text.contains(['#', '\\'])))
    };
    let mut all = file.actors.iter().flat_map(BTreeMap::values).chain([&file.defaults]).flatten();
    let parse =
        || serde_saphyr::from_str_with_options::<PlacedCommands>(&source.text, file::options());
    let Some(Ok(placed)) = all.any(is_suspect).then(parse) else { return Ok(()) };
    let actors = placed.actors.iter().flatten().map(|(name, keys)| (vec!["actors", name], keys));
    for (path, keys) in actors.chain([(vec!["defaults"], &placed.defaults)]) {
        let Some(PlacedKeys { command, stop, busy }) = keys else { continue };
        for (key, value) in [("command", command), ("stop", stop), ("busy", busy)] {
            let Some(Spanned { value: Words::One(script), defined, .. }) = value else { continue };
            let (start, length) = (defined.span().byte_offset(), defined.span().byte_len());
            let range =
                start.zip(length).map(|(start, length)| start as usize..(start + length) as usize);
            let written = range.and_then(|range| source.text.get(range)).unwrap_or_default();
            if let Some(harm) = harm_of_folding(script, written) {
                return Err(Problem::new(
                    &[&path[..], &[key]].concat(),
                    format!("{harm}; {FOLDED_FORM}"),
                ));
            }
        }
    }
    Ok(())
}

/// Compares a script with the lines in which it is `written`, and says what joining them has broken.
fn harm_of_folding(script: &str, written: &str) -> Option<&'static str> {
    let lines: Vec<_> = written.trim_matches(['"', '\'']).lines().map(str::trim).collect();
    let joined = |pair: &[&str]| format!("{} {}", pair[0], pair[1]);
    let hides_code = |comment: &&str| {
        let is_hidden = |pair: &[&str]| {
            let line_end = pair[0].rsplit(' ').next().unwrap_or_default();
            !pair[1].is_empty()
                && !pair[1].starts_with('#')
                && comment.contains(&joined(&[line_end, pair[1]]))
        };
        !written.contains(comment) && lines.windows(2).any(is_hidden)
    };
    if Outline::of(script).comments.iter().any(hides_code) {
        return Some("its lines are joined into one, so the `#` would hide all that follows it");
    }
    let keeps_backslash =
        |pair: &[&str]| pair[0].ends_with(" \\") && script.contains(&joined(pair));
    let harm = "its lines are joined into one, so a `\\` at a line's end would escape a space";
    lines.windows(2).any(keeps_backslash).then_some(harm)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::parse;

    fn judge(command: &str) -> String {
        let indented = command.replace('\n', "\n      ");
        let refusals = [
            format!("# é\nactors:\n  a:\n    command: {indented}\n    idle: 5m\n"),
            format!("x-a: &a\n    stop: {indented}\nactors:\n  a: {{ <<: *a, command: x }}\n"),
            format!("defaults:\n    busy: {indented}\nactors: {{ a: {{ command: x }} }}")
                .replace('\n', "\r\n"),
        ];
        let said = refusals.map(|text| parse(&text).err().map(|error| error.to_string()));
        assert!(said.iter().all(|one| one.is_some() == said[0].is_some()), "{command}: {said:?}");
        said[0].clone().unwrap_or_default()
    }

    #[test]
    fn a_command_that_the_shell_would_misread_is_refused_with_the_form_that_works() {
        for (command, cause) in [
            ("|\n./server\n--api-key=secret\n-m a.gguf", "starts with `--api-key` would run"),
            ("|\n# A note\n./server \\\n  -m a.gguf\n  --port {port}", "`--port`"),
            ("|\n./server \\ \n  -m a.gguf", "`-m`"),
            ("|\n./server \\\n  # -m old.gguf \\\n  -m a.gguf", "`-m`"),
            ("|\nX=$((1<<2)) ./server\n-m a.gguf", "`-m`"),
            (">\ndocker run\n  --rm\nimage", "`--rm`"),
            (">\n./server\n# --model old.gguf\n--model a.gguf", "the `#` would hide"),
            (">-\n./server -c 4096 # context\n-m a.gguf", "the `#` would hide"),
            (">\n# The big one\n./server", "the `#` would hide"),
            ("'./server # note\n-m a.gguf'", "the `#` would hide"),
            (">\n./server \\\n-m a.gguf", "would escape a space"),
            ("./server \\\n-m a.gguf", "would escape a space"),
            ("./server\n# note\n--model a.gguf", ""),
        ] {
            let said = judge(command);
            assert!(said.contains(cause) && said.contains(FOLDED_FORM), "{command}: {said}");
            assert!(!said.contains("secret"), "{said}");
        }
        assert!(judge("./server\u{a0}-m a.gguf").contains("no-break space"));
        assert!(judge("-/usr/bin/server").contains("write a program first"));
    }

    #[test]
    fn a_script_that_works_is_not_refused() {
        for command in [
            ">\n./server\n--model a.gguf\n--port {port}",
            ">\n./server\n--port {port} # The port\n# More about it",
            ">\n./server --colour '# fff'\n--url http://a/#b $#",
            ">\ncd site # First\n\n./server",
            "|\n# Note\n./server \\\n  --model a.gguf # It's new\necho done",
            "|\n./server --prompt '\n- be brief\n' --json \"\n-1\"",
            "|\ncat >list <<'END'\n- it's one\nEND\n./server",
            "|\ncase $1 in\n-h | --help) exit ;;\nesac",
            "\"./server \\\n-m a.gguf\"",
            "'./server # A note'",
            "./server --title 'a\u{a0}b'",
            "[sh, '-c', \"a\\n-b\"]",
        ] {
            assert_eq!(judge(command), "", "{command}");
        }
    }

    #[test]
    fn a_macro_is_told_from_a_variable() {
        let unset = |script| unset_variable(script, |name| name == "PORT");
        assert_eq!(unset("run --name ${MODEL_ID} -p ${PORT}"), Some("MODEL_ID"));
        assert_eq!(unset("${latest-llama} -m a"), Some("latest-llama"));
        assert_eq!(unset("run --host ${host} \"${env.HOME}\""), Some("host"));
        for script in
            ["A=1; echo ${A} ${1} ${#} ${B:-x} ${C-x} '${D}' # ${E}", ". ./env; echo ${A}"]
        {
            assert_eq!(unset(script), None, "{script}");
        }
    }
}
