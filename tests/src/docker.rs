//! Containers on the real daemon, in a project and a network of their own. Rouse reaches the daemon
//! through a tap, which can count and break its connections.

use std::{
    env,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream, unix::ReadHalf, unix::WriteHalf},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    process::run,
    run::{Folder, Run},
    wait::until,
};

/// Answers with its `NAME`.
pub const SERVE: &str = "echo $NAME >index.html; exec python3 -m http.server 80";

/// A variable that `scripts/test-in-docker` sets.
pub fn setting(name: &str) -> String {
    env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set; run this test through its Make target"))
}

pub async fn docker(words: &[&str]) -> String {
    let mut command = Command::new("docker");
    command.args(words);
    let finished = run(command).await;
    assert!(finished.succeeded, "docker {words:?}: {}", finished.stderr);
    finished.stdout.trim().to_owned()
}

#[derive(Default)]
pub struct Tap {
    /// How often Rouse has written to the daemon.
    pub calls: AtomicUsize,
    /// Containers seem to be on networks that this machine is not on.
    pub hides_networks: AtomicBool,
    /// Event streams stay open, and carry nothing.
    pub mutes_events: AtomicBool,
    /// Calls to run a command in a container get 403, as from a filtering proxy.
    pub denies_exec: AtomicBool,
    cut: Mutex<CancellationToken>,
}

pub struct Project {
    pub name: String,
    pub tap: Arc<Tap>,
    folder: TempDir,
    _tapping: AbortOnDropHandle<()>,
}

impl Project {
    pub async fn start() -> Self {
        let name = format!("{}-{}", setting("TEST_NAME"), fastrand::u32(..));
        docker(&["network", "create", &name]).await;
        let (folder, tap) = (TempDir::new().expect("a folder"), Arc::<Tap>::default());
        let (listener, shared) =
            (UnixListener::bind(folder.path().join("tap")).expect("a socket"), tap.clone());
        let tapping = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(shared.clone().connect(client));
            }
        });
        Self { name, tap, folder, _tapping: AbortOnDropHandle::new(tapping) }
    }

    pub fn container(&self, name: &str) -> String {
        format!("{}-{name}", self.name)
    }

    /// An actor of this name, by its labels.
    pub async fn enable(&self, name: &str, flags: &[&str], script: &str) {
        let labels = ["--label=rouse.enabled=true", &format!("--label=rouse.name={name}")];
        self.create(name, &[&labels, flags].concat(), script).await;
    }

    pub async fn create(&self, name: &str, flags: &[&str], script: &str) {
        let own = [
            format!("--name={}", self.container(name)),
            format!("--network={}", self.name),
            format!("--label=com.docker.compose.project={}", self.name),
            format!("--env=NAME={name}"),
        ];
        let usual = ["create", "--expose=80", "--stop-signal=INT", "--workdir=/tmp"];
        let program = [&setting("PYTHON_IMAGE"), "sh", "-c", script];
        docker(&[&usual[..], &own.each_ref().map(String::as_str), flags, &program].concat()).await;
    }

    /// Like `stop`, or `rm --force`.
    pub async fn command(&self, words: &str, name: &str) -> String {
        let container = self.container(name);
        docker(&words.split(' ').chain([container.as_str()]).collect::<Vec<_>>()).await
    }

    /// Like `State.Status`.
    pub async fn inspect(&self, name: &str, field: &str) -> String {
        docker(&["inspect", &format!("--format={{{{.{field}}}}}"), &self.container(name)]).await
    }

    pub async fn ip(&self, name: &str) -> String {
        let format = "--format={{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}";
        docker(&["inspect", format, &self.container(name)]).await
    }

    pub async fn until_status(&self, name: &str, status: &str) {
        let is_so = async || self.inspect(name, "State.Status").await == status;
        until(&format!("{name} is {status}"), is_so).await;
    }

    /// `PROJECT` in the file stands for its name.
    pub async fn run(&self, file: &str, flags: &[&str]) -> Run {
        let socket = format!("DOCKER_HOST=unix://{}", self.folder.path().join("tap").display());
        let backend = format!("--backend=docker://{}", self.name);
        let folder = if file.is_empty() {
            Folder::default()
        } else {
            Folder::with(&file.replace("PROJECT", &self.name))
        };
        folder.run_under(&[&socket], &[&[backend.as_str()], flags].concat()).await
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        let script = r#"docker ps -aq --filter "name=$0-" | xargs -r docker rm -fv
            docker network ls -q --filter "name=$0" | xargs -r docker network rm"#;
        let _ = Command::new("sh").args(["-c", script, &self.name]).output();
    }
}

impl Tap {
    /// Closes its connections, and each new one, until it is mended.
    pub fn cut(&self) {
        self.cut.lock().cancel();
    }

    pub fn mend(&self) {
        *self.cut.lock() = CancellationToken::new();
    }

    async fn connect(self: Arc<Self>, mut client: UnixStream) {
        let host = env::var("DOCKER_HOST").unwrap_or("/var/run/docker.sock".into());
        let mut daemon =
            UnixStream::connect(host.trim_start_matches("unix://")).await.expect("Docker");
        let (cut, (asks, answers), (replies, calls)) =
            (self.cut.lock().clone(), client.split(), daemon.split());
        let is_event_stream = AtomicBool::new(false);
        let is_denied = CancellationToken::new();
        let note_call = |bytes: &mut [u8]| {
            self.calls.fetch_add(1, SeqCst);
            if self.denies_exec.load(SeqCst)
                && String::from_utf8_lossy(bytes).contains("/exec HTTP")
            {
                is_denied.cancel();
                return false;
            }
            is_event_stream.fetch_or(String::from_utf8_lossy(bytes).contains("/events?"), SeqCst);
            true
        };
        let note_reply = |bytes: &mut [u8]| {
            self.hide_networks(bytes);
            !(is_event_stream.load(SeqCst) && self.mutes_events.load(SeqCst))
        };
        tokio::select! {
            biased;
            () = cut.cancelled() => {}
            () = is_denied.cancelled() => {}
            _ = carry(asks, calls, note_call) => {}
            _ = carry(replies, answers, note_reply) => {}
        }
        if is_denied.is_cancelled() {
            let _ = client
                .write_all(
                    b"HTTP/1.1 403 Forbidden\r\nconnection: close\r\ncontent-length: 0\r\n\r\n",
                )
                .await;
        }
    }

    fn hide_networks(&self, bytes: &mut [u8]) {
        const KEY: &[u8] = b"\"IPPrefixLen\":";
        for at in (0..bytes.len().saturating_sub(KEY.len() + 2))
            .filter(|_| self.hides_networks.load(SeqCst))
        {
            if bytes[at..].starts_with(KEY) && bytes[at + KEY.len() + 1].is_ascii_digit() {
                bytes[at + KEY.len()..][..2].copy_from_slice(b"32");
            }
        }
    }
}

/// Copies bytes, except those for which `passes` is false.
async fn carry(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    passes: impl Fn(&mut [u8]) -> bool,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    while let size @ 1.. = from.read(&mut buffer).await? {
        if passes(&mut buffer[..size]) {
            to.write_all(&buffer[..size]).await?;
        }
    }
    Ok(())
}
