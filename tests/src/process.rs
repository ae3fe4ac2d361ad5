//! Child processes that end with their owner.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    time::Duration,
};

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use tempfile::NamedTempFile;
use tokio::net::TcpStream;

use crate::{
    client::Call,
    ports::Port,
    wait::{until, until_some},
};

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the workspace").join(path)
}

tokio::task_local! {
    /// A folder with another build's binary and module, which stands in for `dist` within its scope.
    pub static OTHER_BUILD: PathBuf;
}

fn built(variable: &str, name: &str) -> PathBuf {
    let other = OTHER_BUILD.try_with(|folder| folder.join(name));
    other.unwrap_or_else(|_| required(variable, &format!("dist/{name}")))
}

/// `variable` overrides the path.
fn required(variable: &str, path: &str) -> PathBuf {
    env::var_os(variable).map(PathBuf::from).unwrap_or_else(|| {
        let path = in_repository(path);
        assert!(path.exists(), "{} is missing; `make test` provides it", path.display());
        path
    })
}

pub fn tool(name: &str) -> Command {
    let variable = format!("{}_BIN", name.to_uppercase().replace('-', "_"));
    Command::new(required(&variable, &format!(".tools/bin/{name}")))
}

pub fn rouse(subcommand: &str) -> Command {
    let mut command = Command::new(built("ROUSE_BIN", "rouse"));
    command.arg(subcommand);
    command
}

pub fn rouse_with_descriptors(count: u32, subcommand: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!(r#"ulimit -n {count} && exec "$0" "$@""#)]);
    command.arg(rouse(subcommand).get_program()).arg(subcommand);
    command
}

pub fn filter_module() -> PathBuf {
    built("FILTER_WASM", "rouse_filter.wasm")
}

/// For this process and its children: each held HTTP/1 request takes a descriptor at both ends.
pub fn raise_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

pub struct Finished {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a command that ends by itself.
pub async fn run(command: Command) -> Finished {
    let mut command = tokio::process::Command::from(command);
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(crate::wait::PATIENCE, output).await;
    let output = output.expect("the command ends").expect("the command starts");
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
    Finished { succeeded: output.status.success(), stdout, stderr }
}

pub struct Process {
    command: Command,
    child: Child,
    log: NamedTempFile,
}

impl Process {
    pub fn start(mut command: Command) -> Self {
        raise_file_limit();
        let log = tempfile::Builder::new().append(true).tempfile().expect("a log file");
        let output = || log.as_file().try_clone().expect("a descriptor");
        command.stdin(Stdio::null()).stdout(output()).stderr(output());
        let child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self { command, child, log }
    }

    /// Kills it first if it still runs. The log goes on.
    pub fn restart(&mut self) {
        self.kill();
        self.child = self.command.spawn().expect("it started before");
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn terminate(&mut self) {
        self.signal(Signal::TERM);
    }

    /// Sends SIGTERM and blocks until the process has ended, so that it can stop what it has started.
    pub fn shut_down(&mut self) {
        let give_up = std::time::Instant::now() + crate::wait::PATIENCE;
        if self.is_running() {
            self.terminate();
        }
        while self.is_running() && std::time::Instant::now() < give_up {
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn freeze(&mut self) {
        self.signal(Signal::STOP);
    }

    /// A signal stops each thread only when that thread next runs.
    pub async fn freeze_every_thread(&mut self) {
        self.freeze();
        let is_stopped = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(") T "))
        };
        until("it has stopped", async || threads(self.pid()).all(is_stopped)).await;
    }

    pub fn thaw(&mut self) {
        self.signal(Signal::CONT);
    }

    pub fn signal(&mut self, signal: Signal) {
        // Once it has been reaped, its id may be another process's.
        assert!(self.is_running(), "it has exited");
        kill_process(self.pid(), signal).expect("the signal is sent");
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub async fn exit(&mut self) -> ExitStatus {
        until_some("it exits", async || self.child.try_wait().expect("its status")).await
    }

    pub async fn until_listening(&mut self, port: &Port) {
        self.until_up(async || TcpStream::connect(port.address).await.is_ok()).await;
    }

    /// Until `path` answers 200.
    pub async fn until_ready(&mut self, port: &Port, path: &str) {
        let ask = async || Call::get(port.address, path).try_send().await;
        self.until_up(async || ask().await.is_ok_and(|reply| reply.status == 200)).await;
    }

    /// Fails at once if it exits instead.
    async fn until_up(&mut self, mut is_up: impl AsyncFnMut() -> bool) {
        until("it is up", async || {
            assert!(self.is_running(), "{:?} has exited", self.command.get_program());
            is_up().await
        })
        .await;
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap_or_default()).into_owned()
    }

    /// The first line that has all the words.
    pub async fn logs(&self, words: &[&str]) -> String {
        let has_all = |line: &&str| words.iter().all(|word| line.contains(word));
        let find = async || self.log().lines().find(has_all).map(str::to_owned);
        until_some(&format!("it logs {words:?}"), find).await
    }

    pub fn resident_bytes(&self) -> u64 {
        resident_bytes(self.pid())
    }

    pub fn peak_resident_bytes(&self) -> u64 {
        let status =
            fs::read_to_string(format!("/proc/{}/status", self.child.id())).expect("it runs");
        let kibibytes =
            status.split_once("VmHWM:").and_then(|(_, rest)| rest.split_whitespace().next());
        kibibytes.and_then(|number| number.parse::<u64>().ok()).expect("a figure") << 10
    }

    pub fn cpu_time(&self) -> Duration {
        cpu_time(self.pid())
    }
}

fn threads(pid: Pid) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(format!("/proc/{}/task", pid.as_raw_pid())).expect("it runs").flatten()
}

pub fn resident_bytes(pid: Pid) -> u64 {
    let pages = number_in(format!("/proc/{}/statm", pid.as_raw_pid()).as_ref(), 1);
    pages.expect("it runs") * rustix::param::page_size() as u64
}

/// Of the threads that it has now. The process's own total counts only whole ticks.
pub fn cpu_time(pid: Pid) -> Duration {
    let nanos = threads(pid).filter_map(|thread| number_in(&thread.path().join("schedstat"), 0));
    Duration::from_nanos(nanos.sum())
}

fn number_in(file: &Path, index: usize) -> Option<u64> {
    fs::read_to_string(file).ok()?.split(' ').nth(index)?.parse().ok()
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(25)..].join("\n");
            eprintln!("--- {}\n{tail}", self.command.get_program().display());
        }
    }
}
