//! Follows a guide of the manual as its reader would. CONTRIBUTING.md says how a guide marks its files,
//! its commands and what they print.

use std::{env, fs, path::PathBuf, process::Command};

use regex::Regex;
use tokio::time::{Instant, sleep};

use crate::{
    process::{Process, in_repository, run},
    run::{Folder, program_path},
    wait::{PATIENCE, ms, until},
};

/// Returns the path of every page of the manual, and of the Markdown files at the top of the repository.
pub fn pages() -> Vec<PathBuf> {
    let entries = ["", "docs", "docs/reference"]
        .map(|folder| fs::read_dir(in_repository(folder)).expect("a folder"));
    let paths = entries.into_iter().flatten().map(|entry| entry.expect("an entry").path());
    paths.filter(|path| path.extension().is_some_and(|kind| kind == "md")).collect()
}

/// Returns each of a page's blocks of code, as the text after its opening fence and its content.
pub fn blocks(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'))
}

/// Returns the content of each of a page's blocks of code in one language.
pub fn blocks_in<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    let is_wanted = move |marks: &str| marks.split(' ').next() == Some(language);
    blocks(page).filter(move |(marks, _)| is_wanted(marks)).map(|(_, content)| content)
}

/// Somebody who follows a guide, in a folder of their own. The servers that they have started are ended
/// when this is dropped.
#[derive(Default)]
pub struct Reader {
    /// The `rouse run` that is going, which the next one replaces.
    rouse_run: Option<Process>,
    servers: Vec<Process>,
    /// A process that holds the network namespace in which the commands run, if they have one.
    network: Option<Process>,
    pub folder: Folder,
}

impl Reader {
    /// Returns a reader who has a loopback interface of their own, on which the usual ports are free.
    pub async fn on_own_network() -> Self {
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--net", "sh", "-c"]);
        unshare.arg("PATH=$PATH:/usr/sbin ip link set lo up && echo ready && exec sleep infinity");
        let (network, mut reader) = (Process::start(unshare), Self::default());
        network.logs(&["ready"]).await;
        reader.network = Some(network);
        reader
    }

    /// Saves the page's files and runs its commands, from top to bottom.
    pub async fn follow(&mut self, page: &str) {
        let mut commands = 0;
        for (marks, content) in blocks(page) {
            if let Some((_, name)) = marks.split_once(" title=") {
                self.folder.write(name, content);
            } else if marks == "console" {
                for step in format!("\n{content}").split("\n$ ").skip(1) {
                    let (command, printed) = step.split_once('\n').unwrap_or((step, ""));
                    self.enter(command, printed).await;
                    commands += 1;
                }
            }
        }
        assert!(commands > 0, "the guide has no command");
    }

    /// Runs one command, and waits until it prints each of the expected lines. A command of which nothing
    /// is expected has to succeed.
    async fn enter(&mut self, line: &str, expected: &str) {
        let is_run = line.starts_with("rouse run");
        let mut server = None;
        if is_run || line.ends_with(" &") {
            self.rouse_run
                .take_if(|_| is_run)
                .into_iter()
                .for_each(|mut server| server.shut_down());
            let process =
                Process::start(self.shell(&format!("exec {}", line.trim_end_matches(" &"))));
            server = Some(if is_run {
                self.rouse_run.insert(process)
            } else {
                self.servers.push_mut(process)
            });
        }
        let patterns: Vec<_> = expected.lines().map(pattern_for).collect();
        let has_all = |printed: &str| patterns.iter().all(|pattern| pattern.is_match(printed));
        if let Some(server) = server {
            return until(&format!("`{line}` prints:\n{expected}"), async || {
                has_all(&server.log())
            })
            .await;
        }
        let give_up = Instant::now() + PATIENCE;
        loop {
            let finished = run(self.shell(line)).await;
            let printed = finished.stdout + "\n" + &finished.stderr;
            if has_all(&printed) && (finished.succeeded || !patterns.is_empty()) {
                return;
            }
            assert!(
                Instant::now() < give_up,
                "`{line}` printed:\n{printed}\nThe guide has:\n{expected}"
            );
            sleep(ms(250)).await;
        }
    }

    fn shell(&self, line: &str) -> Command {
        let mut command = Command::new(if self.network.is_some() { "nsenter" } else { "env" });
        if let Some(network) = &self.network {
            command.args(["--user", "--net", "--preserve-credentials", "--target"]);
            command.arg(network.pid().as_raw_pid().to_string());
        }
        command.args(["sh", "-c", line]);
        let path = [in_repository("dist")]
            .into_iter()
            .chain(env::split_paths(&program_path()).collect::<Vec<_>>());
        let mut command = self.folder.as_typed_here(command);
        command.env("PATH", env::join_paths(path).expect("a path"));
        command
    }
}

/// Returns what matches a line of output that a guide shows. Times, ports and process ids may differ.
fn pattern_for(line: &str) -> Regex {
    const TIME: &str = r"(?:\b\d+(?:\.\d)? ?(?:ms|s|m)\b ?)+";
    let parts =
        Regex::new(&format!(r"(?<any>…)|(?<time>{TIME})|(?<number>\d{{4,}})|(?<gap>\s+)|."))
            .expect("a pattern");
    let pattern = parts.replace_all(line.trim(), |part: &regex::Captures| {
        let forms = [("any", ".*"), ("time", TIME), ("number", r"\d+"), ("gap", " *")];
        let form = forms.into_iter().find(|(name, _)| part.name(name).is_some());
        form.map_or_else(|| regex::escape(&part[0]), |(_, form)| form.into())
    });
    Regex::new(&format!(r"(?m)^ *{pattern}\s*$")).expect("a pattern")
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.rouse_run
            .take()
            .into_iter()
            .chain(self.servers.drain(..))
            .for_each(|mut server| server.shut_down());
    }
}
