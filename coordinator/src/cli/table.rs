//! Text for a terminal.

use std::time::Duration;

/// Each column is as wide as its widest cell.
pub fn table<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows = rows.map(|row| row.map(|cell| printable(&cell)));
    let rows: Vec<_> = [heading.map(String::from)].into_iter().chain(rows).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// A backend's text must not drive the terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Like `80ms`, `4s` or `2m 5s`.
pub fn span(millis: u64) -> String {
    let rounded = if millis < 2000 { millis } else { millis - millis % 1000 };
    humantime::format_duration(Duration::from_millis(rounded)).to_string()
}
