//! The command `rouse logs`, which prints a program's or a container's output. It reads `/logs`
//! from a replica's admin port, again and again if it is to follow the output.

use std::{
    io::{self, ErrorKind, Write},
    time::{Duration, Instant},
};

use anyhow::ensure;
use rouse_proto::ActorId;
use rouse_system::{HostPort, plain_output, printable};
use tokio::time::sleep;

use super::{
    admin_client::{AdminClient, fetch},
    operator_token::OperatorToken,
};
use crate::server::logs::CURSOR;

const POLL: Duration = Duration::from_millis(200);
/// A follower tries for this long while the coordinator is restarted or the container is replaced.
const PATIENCE: Duration = Duration::from_secs(15);
/// The most bytes of an unfinished line that are kept back until the rest has come.
const LONGEST_UNFINISHED_LINE: usize = 64 << 10;

/// The flags of `rouse logs`.
#[derive(clap::Args)]
pub struct LogsFlags {
    /// The actor whose output to print: space/name, or name alone
    actor: ActorId,
    /// Go on printing what it writes, through its sleeps and restarts
    #[arg(long, short)]
    follow: bool,
    /// Begin with this many of its last lines [default: all that are kept]
    #[arg(long, short = 'n', value_name = "LINES")]
    lines: Option<usize>,
    /// Print the bytes as they were written, with colours and other control characters
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    admin: AdminClient,
    #[command(flatten)]
    token: OperatorToken,
}

impl LogsFlags {
    /// Prints the output. With `--follow` it returns only when nobody reads any more, or Rouse has
    /// gone.
    pub async fn run(self) -> anyhow::Result<()> {
        let (admin, lines) = (self.admin.address()?, self.lines.unwrap_or(usize::MAX));
        let (mut unprinted, mut cursor) = self.read(&admin, "lines", &lines.to_string()).await?;
        let (mut last_answer, mut may_go_on) = (Instant::now(), self.follow);
        loop {
            // A part can end in the middle of a character or an escape sequence, so an unfinished
            // line waits for one more part.
            let whole = unprinted.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
            let waits = may_go_on && unprinted.len() - whole < LONGEST_UNFINISHED_LINE;
            let rest = unprinted.split_off(if waits { whole } else { unprinted.len() });
            match self.print(&std::mem::replace(&mut unprinted, rest)) {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
                printed => printed?,
            }
            if !self.follow {
                return Ok(());
            }
            sleep(POLL).await;
            match self.read(&admin, "cursor", &cursor).await {
                Ok((bytes, end)) => {
                    (cursor, last_answer, may_go_on) = (end, Instant::now(), !bytes.is_empty());
                    unprinted.extend(bytes);
                }
                Err(error) if last_answer.elapsed() > PATIENCE => return Err(error),
                Err(_) => {}
            }
        }
    }

    /// Returns one part of the output, and the cursor for the next.
    async fn read(
        &self,
        admin: &HostPort,
        name: &str,
        value: &str,
    ) -> anyhow::Result<(Vec<u8>, String)> {
        let query =
            url::form_urlencoded::Serializer::new(String::new()).append_pair(name, value).finish();
        let response = fetch(
            admin,
            &format!("/logs/{}?{query}", self.actor),
            self.token.headers(Some(admin))?,
        )
        .await?;
        let (status, said) =
            (response.status(), || printable(&String::from_utf8_lossy(response.body())));
        ensure!(status.is_success(), "{}: {:.400} ({status})", self.actor, said());
        let cursor = response.headers().get(CURSOR).and_then(|cursor| cursor.to_str().ok());
        Ok((response.body().to_vec(), cursor.unwrap_or_default().into()))
    }

    fn print(&self, bytes: &[u8]) -> io::Result<()> {
        let mut out = io::stdout().lock();
        match self.raw {
            true => out.write_all(bytes)?,
            false => out.write_all(plain_output(bytes).as_bytes())?,
        }
        out.flush()
    }
}
