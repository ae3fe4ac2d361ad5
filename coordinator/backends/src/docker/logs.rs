//! This module reads a container's output from the daemon, for `rouse logs` and `rouse why`.

use std::{
    collections::VecDeque,
    time::{Duration, UNIX_EPOCH},
};

use bollard::query_parameters::LogsOptions;
use futures_util::TryStreamExt;
use rouse_core::{Failure, LogPart};
use rouse_system::plain_output;
use tokio::time::timeout;

use super::{Daemon, daemon::failure};

/// The most lines that are read at once.
const MOST_LINES: usize = 10_000;
/// The most bytes that are kept of one read. Older lines make way for newer ones.
const LARGEST_PART: usize = 2 << 20;
/// A follower asks for this many lines first, since the daemon decodes all that are asked for.
const USUAL_LINES: usize = 100;
/// How long a read for `rouse logs` may take, which is less than that command waits.
const LOGS_TIMEOUT: Duration = Duration::from_secs(4);
const LINES_FOR_WHY: usize = 30;
const LONGEST_LINE_FOR_WHY: usize = 2000;

/// One line of a container's log, or a piece of a long one.
struct LogEntry {
    /// When the daemon got the line, as text that sorts by time.
    time: String,
    text: Vec<u8>,
}

impl Daemon {
    /// Returns a container's last `lines` lines, or those after `cursor`. A cursor is a line's time,
    /// so it holds for a container that replaces this one too.
    pub async fn logs(
        &self,
        container: &str,
        lines: usize,
        cursor: Option<&str>,
    ) -> Result<LogPart, Failure> {
        let read = async {
            let Some(cursor) = cursor else {
                return self.tail(container, lines.clamp(1, MOST_LINES), "").await;
            };
            let entries = self.tail(container, USUAL_LINES, cursor).await?;
            let may_have_gap = entries.len() >= USUAL_LINES;
            if may_have_gap { self.tail(container, MOST_LINES, cursor).await } else { Ok(entries) }
        };
        let entries = timeout(LOGS_TIMEOUT, read).await;
        let entries = entries
            .unwrap_or_else(|_| Err(Failure::unavailable("Docker is too slow to give its log")))?;
        let end = entries
            .iter()
            .map(|entry| entry.time.as_str())
            .max()
            .or(cursor)
            .unwrap_or_default()
            .to_owned();
        let shown = entries.into_iter().filter(|_| lines > 0 || cursor.is_some());
        Ok(LogPart { bytes: shown.flat_map(|entry| entry.text).collect(), cursor: end })
    }

    /// Returns those of a container's last `lines` lines that are later than the time `after`.
    async fn tail(
        &self,
        container: &str,
        lines: usize,
        after: &str,
    ) -> Result<VecDeque<LogEntry>, Failure> {
        let since = humantime::parse_rfc3339(after)
            .ok()
            .and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let since = since.and_then(|since| since.as_secs().try_into().ok()).unwrap_or_default();
        let options = LogsOptions {
            stdout: true,
            stderr: true,
            timestamps: true,
            since,
            tail: lines.to_string(),
            ..LogsOptions::default()
        };
        let (mut stream, mut entries, mut size) =
            (self.client.logs(container, Some(options)), VecDeque::new(), 0);
        while let Some(output) = stream.try_next().await.map_err(failure)? {
            let mut parts = output.as_ref().splitn(2, |byte| *byte == b' ');
            let time = String::from_utf8_lossy(parts.next().unwrap_or_default()).into_owned();
            let text = parts.next().unwrap_or_default().to_vec();
            if time.as_str() > after {
                size += text.len();
                entries.push_back(LogEntry { time, text });
            }
            while size > LARGEST_PART
                && let Some(oldest) = entries.pop_front()
            {
                size -= oldest.text.len();
            }
        }
        Ok(entries)
    }

    /// Returns the last lines of a container's log, or `None` if they cannot be read within a
    /// second.
    pub async fn output(&self, container: &str) -> Option<Vec<String>> {
        let part = timeout(Duration::from_secs(1), self.logs(container, LINES_FOR_WHY, None))
            .await
            .ok()?
            .ok()?;
        let text = plain_output(&part.bytes);
        let earlier = text.lines().count().saturating_sub(LINES_FOR_WHY);
        Some(
            text.lines()
                .skip(earlier)
                .map(|line| line.chars().take(LONGEST_LINE_FOR_WHY).collect())
                .collect(),
        )
    }
}
