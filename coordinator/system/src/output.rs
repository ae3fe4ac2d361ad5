//! Helpers that format and print text for people. The command line and the plain log format use
//! them.

use std::{
    io::{ErrorKind, Write},
    time::Duration,
};

/// Writes text to standard output. A reader that closes the pipe early, as `head` does, is not an
/// error.
pub fn print(text: &str) -> anyhow::Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Returns the text with each control character replaced by a space, so that text from outside
/// cannot drive the terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Formats a number of milliseconds like `80ms`, `4s` or `2m 5s`. From two seconds on, it is
/// rounded down to whole seconds.
pub fn span(millis: u64) -> String {
    let rounded = if millis < 2000 { millis } else { millis - millis % 1000 };
    humantime::format_duration(Duration::from_millis(rounded)).to_string()
}

/// Returns the text without ANSI escape sequences. Many programs colour their output even when they
/// write to a pipe.
pub fn without_colours(text: &str) -> String {
    anstream::adapter::strip_str(text).to_string()
}

/// Returns a program's output as text that cannot drive a terminal. It keeps line breaks and tabs.
/// A carriage return, with which a progress bar is drawn again, becomes a line break.
pub fn plain_output(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes).replace("\r\n", "\n").replace('\r', "\n");
    // Each line is stripped by itself, so that an escape sequence that never ends hides no other.
    let lines: Vec<_> = text.split('\n').map(without_colours).collect();
    lines.join("\n").replace(|letter: char| letter.is_control() && !"\n\t".contains(letter), " ")
}
