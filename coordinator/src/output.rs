//! Text for people.

use std::{
    io::{ErrorKind, Write},
    time::Duration,
};

/// A reader that has had enough, such as `head`, is no error.
pub fn print(text: &str) -> anyhow::Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Text from outside must not drive the terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Like `80ms`, `4s` or `2m 5s`.
pub fn span(millis: u64) -> String {
    let rounded = if millis < 2000 { millis } else { millis - millis % 1000 };
    humantime::format_duration(Duration::from_millis(rounded)).to_string()
}

/// Many programs colour their output even in a pipe.
pub fn without_colours(text: &str) -> String {
    anstream::adapter::strip_str(text).to_string()
}
