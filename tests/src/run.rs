//! A real `rouse run`, in a folder of its own.

use std::{
    env, fs,
    net::SocketAddr,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    time::Instant,
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    client::{Call, host_of},
    ports::Port,
    process::{Finished, Process, in_repository, rouse, run, tool},
    wait::{PATIENCE, ms, until, until_some},
};

/// Serves its folder, and adds its process id to the file `NAME.starts`.
pub const SERVER: &str =
    "echo $$ >>{name}.starts; exec python3 -m http.server {port} --bind 127.0.0.1";
const DOWNLOAD_BYTES: u64 = 64 << 20;

/// With the examples' programs, and a Python that starts quickly, first.
pub fn program_path() -> std::ffi::OsString {
    let own = [".tools/example-programs/bin", ".tools/bin"].map(in_repository);
    assert!(own[0].exists(), "{} is missing; `make test` provides it", own[0].display());
    let usual = env::var_os("PATH").unwrap_or_default();
    env::join_paths(own.into_iter().chain(env::split_paths(&usual))).expect("a path")
}

pub struct Folder(TempDir);

impl Default for Folder {
    fn default() -> Self {
        Self(TempDir::new().expect("a folder"))
    }
}

impl Folder {
    /// `SERVER` in the text stands for that command. If the text names `server.py` or `echo.py`, the
    /// folder gets that fixture.
    pub fn with(file: &str) -> Self {
        let folder = Self::default();
        if file.contains("server.py") {
            folder.write("server.py", include_str!("../fixtures/programs/server.py"));
        }
        if file.contains("echo.py") {
            folder.write("echo.py", include_str!("../fixtures/programs/echo.py"));
        }
        folder.save(file);
        folder
    }

    pub async fn of_example(name: &str) -> Self {
        let (folder, mut copy) = (Self::default(), Command::new("cp"));
        copy.arg("-R").arg(in_repository("examples").join(name).join(".")).arg(folder.0.path());
        assert!(run(copy).await.succeeded);
        folder
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().expect("a folder")).expect("it is made");
        fs::write(path, text).expect("it is written");
    }

    /// Writes a shell script that can be run.
    pub fn write_script(&self, name: &str, script: &str) {
        self.write(name, &format!("#!/bin/sh\n{script}\n"));
        fs::set_permissions(self.path(name), PermissionsExt::from_mode(0o755)).expect("its mode");
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn save(&self, file: &str) {
        self.write("rouse.yaml", &file.replace("SERVER", SERVER));
    }

    /// The process ids in a file, one on each line.
    pub fn pids(&self, name: &str) -> Vec<Pid> {
        self.read(name).lines().flat_map(|line| Pid::from_raw(line.parse().ok()?)).collect()
    }

    /// As a user in this folder would run it.
    pub fn rouse(&self, words: &[&str]) -> Command {
        let mut command = rouse(words[0]);
        command.args(&words[1..]);
        self.as_typed_here(command)
    }

    pub fn as_typed_here(&self, mut command: Command) -> Command {
        command.current_dir(self.0.path()).env("PATH", program_path());
        command.env("HOME", self.path("home")).env_remove("XDG_STATE_HOME");
        command.env("ENVOY_BIN", tool("envoy").get_program()).env("ROUSE_SECRET", "hidden");
        command
    }

    pub async fn finish(&self, words: &[&str]) -> Finished {
        run(self.rouse(words)).await
    }

    pub async fn run(self, flags: &[&str]) -> Run {
        self.run_under(&[], flags).await
    }

    /// For programs that will not run as root. It is then the user `ordinary`, in a namespace.
    pub async fn run_as_ordinary_user(self, flags: &[&str]) -> Run {
        if !rustix::process::geteuid().is_root() {
            return self.run(flags).await;
        }
        self.write("passwd", "ordinary:x:1000:1000::/:/bin/sh\n");
        let script = "mount --bind passwd /etc/passwd && exec unshare --map-user=1000 --map-group=1000 \"$@\"";
        self.run_under(&["unshare", "--mount", "--map-root-user", "sh", "-c", script, "-"], flags)
            .await
    }

    /// `wrapper` is words for `env`: variables, or a program that runs the rest.
    pub async fn run_under(self, wrapper: &[&str], flags: &[&str]) -> Run {
        let listen = Port::free();
        let fixed = ["run", "--state-dir=state", &format!("--listen={listen}")];
        let build: &[&str] = if crate::envoy::is_native() { &["--filter=native"] } else { &[] };
        let rouse = self.rouse(&[&fixed, build, flags].concat());
        let mut command = Command::new("env");
        command.args(wrapper).arg(rouse.get_program()).args(rouse.get_args());
        let process = Process::start(self.as_typed_here(command));
        let run = Run { process, listen, folder: self };
        run.until_serving(1).await;
        run
    }
}

pub struct Run {
    pub process: Process,
    pub listen: Port,
    pub folder: Folder,
}

impl Run {
    pub async fn start(file: &str) -> Self {
        Folder::with(file).run(&[]).await
    }

    /// For the `count`th time.
    pub async fn until_serving(&self, count: usize) {
        until("it serves", async || {
            self.process.log().matches("Rouse is serving").count() == count
        })
        .await;
    }

    pub fn get(&self, actor: &str) -> Call {
        self.at(&host_of(actor, "localhost"))
    }

    pub fn at(&self, host: &str) -> Call {
        Call::new(self.listen.address, &format!("{host}:{}", self.listen.number()))
    }

    pub fn url(&self, actor: &str) -> String {
        format!("http://{}:{}/", host_of(actor, "localhost"), self.listen.number())
    }

    pub fn admin(&self) -> SocketAddr {
        let record: Value =
            serde_json::from_str(&self.folder.read("state/run.json")).expect("JSON");
        record["admin"].as_str().and_then(|text| text.parse().ok()).expect("an address")
    }

    /// Returns the operator's token that the run has made.
    pub fn token(&self) -> String {
        self.folder.read("state/operator-token")
    }

    /// Returns a call to the admin port that has the operator's token.
    pub fn as_operator(&self, path: &str) -> Call {
        Call::get(self.admin(), path).header("authorization", format!("Bearer {}", self.token()))
    }

    /// What `rouse why` shows.
    pub async fn why(&self, actor: &str) -> Value {
        self.as_operator(&format!("/actors/{actor}")).send().await.json()
    }

    pub async fn until_state(&self, actor: &str, state: &str) {
        until(&format!("{actor} is {state}"), async || self.why(actor).await["state"] == state)
            .await;
    }

    /// Waits until the actor's last use has been reported. Envoy reports in batches, so only then
    /// does the next use of another actor surely count as the later one.
    pub async fn until_unused(&self, actor: &str) {
        let unused = async || self.why(actor).await["unused_ms"].as_u64();
        let is_unused = async || unused().await > Some(rouse_proto::timing::IN_USE);
        until(&format!("{actor} is no longer in use"), is_unused).await;
    }

    /// Waits until the actor is asleep, and its newest process is frozen.
    pub async fn until_paused(&self, actor: &str) {
        let is_frozen = || self.starts(actor).pop().and_then(process_state) == Some('T');
        let is_paused = async || is_frozen() && self.why(actor).await["state"] == "asleep";
        until(&format!("{actor} is paused"), is_paused).await;
    }

    /// Uses an actor and waits until it sleeps, by when any other with its `idle` would have too.
    pub async fn outlast_idle(&self, clock: &str) {
        self.get(clock).send().await.assert_served();
        self.until_state(clock, "asleep").await;
    }

    /// Returns how often the actor has been started or thawed.
    pub fn wakes(&self, actor: &str) -> usize {
        self.process.log().matches(&format!("{actor}: woke")).count()
    }

    /// Waits for exactly this many wakes. A program can answer on an open connection before its wake
    /// is logged.
    pub async fn until_wakes(&self, actor: &str, count: usize) {
        until(&format!("{actor} has had {count} wakes"), async || self.wakes(actor) == count).await;
    }

    /// `envoy` or `coordinator`.
    pub fn child(&self, name: &str) -> Pid {
        *self.folder.pids(&format!("state/{name}.pid")).first().expect("it has started")
    }

    pub fn keeper(&self, actor: &str) -> Option<Pid> {
        self.folder.pids(&format!("state/actors/@{actor}/keeper.pid")).pop()
    }

    /// Runs a command that has to succeed, and returns what it prints.
    pub async fn command(&self, words: &[&str]) -> String {
        let finished = self.folder.finish(words).await;
        assert!(finished.succeeded, "{words:?}: {}", finished.stderr);
        finished.stdout
    }

    /// Waits until what a command prints has all the words, and returns it.
    pub async fn until_printed(&self, command: &[&str], words: &[&str]) -> String {
        let has_all = |text: &String| words.iter().all(|word| text.contains(word));
        let find = async || Some(self.folder.finish(command).await.stdout).filter(has_all);
        until_some(&format!("{command:?} prints {words:?}"), find).await
    }

    pub fn starts(&self, name: &str) -> Vec<Pid> {
        self.folder.pids(&format!("{name}.starts"))
    }

    /// It stays open until it is finished, since nothing reads it.
    pub async fn open_download(&self, actor: &str) -> Download {
        let file = fs::File::create(self.folder.path("large")).expect("a file");
        file.set_len(DOWNLOAD_BYTES).expect("its length");
        let mut tcp = TcpStream::connect(self.listen.address).await.expect("a connection");
        let host = host_of(actor, "localhost");
        let head = format!("GET /large HTTP/1.1\r\nhost: {host}\r\nconnection: close\r\n\r\n");
        tcp.write_all(head.as_bytes()).await.expect("it is sent");
        let mut status = [0; 12];
        tcp.read_exact(&mut status).await.expect("a response");
        assert_eq!(&status, b"HTTP/1.1 200");
        Download(tcp)
    }
}

pub struct Download(TcpStream);

impl Download {
    pub async fn assert_whole(mut self) {
        let bytes = tokio::io::copy(&mut self.0, &mut tokio::io::sink()).await.expect("it ends");
        assert!(bytes > DOWNLOAD_BYTES, "it was cut after {bytes} bytes");
    }
}

/// Like `S`, or `T` if it is stopped or its cgroup is frozen. `None` once it has ended.
pub fn process_state(pid: Pid) -> Option<char> {
    let read = |file| fs::read_to_string(format!("/proc/{}/{file}", pid.as_raw_pid())).ok();
    let state = read("stat")?.rsplit_once(") ")?.1.chars().next().filter(|state| *state != 'Z')?;
    let is_frozen = |cgroup: PathBuf| {
        fs::read_to_string(cgroup.join("cgroup.events"))
            .is_ok_and(|events| events.contains("frozen 1"))
    };
    Some(if cgroup_of(pid).is_some_and(is_frozen) { 'T' } else { state })
}

/// Waits until all of a process's threads have ended. Its main thread is a zombie before that, while
/// the others still have its sockets open.
pub async fn until_ended(pid: Pid) {
    let threads = || fs::read_dir(format!("/proc/{}/task", pid.as_raw_pid())).map(Iterator::count);
    let has_ended = || process_state(pid).is_none() && threads().unwrap_or(0) <= 1;
    until("it has ended", async || has_ended()).await;
}

/// The folder of a process's cgroup, under cgroup v2.
pub fn cgroup_of(pid: Pid) -> Option<PathBuf> {
    let lines = fs::read_to_string(format!("/proc/{}/cgroup", pid.as_raw_pid())).ok()?;
    let own = lines.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let mut folders = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"]
        .map(|mount| Path::new(mount).join(own))
        .into_iter();
    folders.find(|folder| folder.join("cgroup.procs").exists())
}

pub fn kill(pid: Pid) {
    kill_process(pid, Signal::KILL).expect("it runs");
}

impl Drop for Run {
    fn drop(&mut self) {
        let give_up = Instant::now() + PATIENCE;
        // One that was killed has left things running, which only another run knows how to end.
        if !self.process.is_running() && self.folder.path("state/run.json").exists() {
            let before = self.process.log().matches("Rouse is serving").count();
            self.process.restart();
            while self.process.log().matches("Rouse is serving").count() == before
                && Instant::now() < give_up
            {
                std::thread::sleep(ms(10));
            }
        }
        self.process.shut_down();
    }
}
