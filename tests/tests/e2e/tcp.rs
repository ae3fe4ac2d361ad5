//! Waking on a TCP connection.

use std::{
    net::SocketAddr,
    process::{Command, Stdio},
};

use rouse_tests::{
    platform::Reply,
    ports::Port,
    process,
    run::{Folder, Run},
    stack::{Plan, Stack},
    wait::PATIENCE,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines},
    net::{TcpListener, TcpStream},
    process::{Child, ChildStdout},
    time::timeout,
};

use crate::{A, cli::run_rouse};

async fn stack_at(port: &Port) -> Stack {
    let (serve, envoy) = (&["--ready-check=none"], &[&*format!("--tcp={port}={A}")]);
    Plan { serve, envoy, ..Plan::default() }.start().await
}

async fn read_all(tcp: &mut TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    timeout(PATIENCE, tcp.read_to_end(&mut bytes)).await.unwrap().unwrap();
    bytes
}

#[tokio::test]
async fn what_a_held_client_sent_arrives_whole_and_so_does_its_half_close() {
    let (port, server) = (Port::free(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let stack = stack_at(&port).await;
    stack.platform.on_resume(A, Reply::Stall);
    let sent: Vec<u8> = (0..8_000_000u32).map(|number| (number % 251) as u8).collect();
    let mut client = TcpStream::connect(port.address).await.unwrap();
    let send = async {
        client.write_all(&sent).await.unwrap();
        client.shutdown().await.unwrap();
        read_all(&mut client).await
    };
    let serve = async {
        stack.until_waiters(1).await;
        let route = serde_json::json!({"address": server.local_addr().unwrap()});
        stack.platform.on_resume(A, Reply::Body(route.to_string()));
        let (mut tcp, _) = timeout(PATIENCE, server.accept()).await.unwrap().unwrap();
        assert!(read_all(&mut tcp).await == sent);
        tcp.write_all(b"got it all").await.unwrap();
    };
    assert_eq!(tokio::join!(send, serve).0, b"got it all");
}

#[tokio::test]
async fn a_refused_connection_is_closed_logged_and_counted() {
    let port = Port::free();
    let stack = stack_at(&port).await;
    stack.platform.on_resume(A, Reply::Status(403, ""));
    assert_eq!(read_all(&mut TcpStream::connect(port.address).await.unwrap()).await, b"");
    stack.envoy.process.logs(&["closed a TCP connection", A, "actor_denied"]).await;
    stack.envoy.until_sample(r#"{reason="actor_denied"} 1"#).await;
}

#[tokio::test]
async fn a_bad_listener_or_pattern_is_named() {
    for flags in [
        "--path-pattern=/s/{name} --preset=substrate",
        "--host-pattern={port}.{name}.{space}.test --preset=substrate",
        "--tls-cert=any --parts",
        "--tcp=5432",
        "--tcp=127.0.0.1:1=a_b",
        "--tcp=127.0.0.1:1=a:",
        "--tcp=0.0.0.0:8080=a",
        "--path-pattern=/s/{space}",
        "--path-pattern=s/{name}",
        "--host-pattern={port}.test",
        "--pass-header=a:b",
    ] {
        let finished =
            run_rouse(&["envoy-config"].into_iter().chain(flags.split(' ')).collect::<Vec<_>>())
                .await;
        let name = flags.split('=').next().unwrap();
        assert!(
            !finished.succeeded && finished.stderr.contains(name),
            "{flags}: {}",
            finished.stderr
        );
    }
}

/// At a free port in place of the example's own.
async fn start_example(name: &str, own_port: &str, address: SocketAddr) -> Run {
    let folder = Folder::of_example(name).await;
    folder.save(&folder.read("rouse.yaml").replace(own_port, &address.to_string()));
    folder.run_as_ordinary_user(&["--idle=2s"]).await
}

async fn shell(run: &Run, script: &str) -> String {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    let finished = process::run(run.folder.as_typed_here(command)).await;
    assert!(finished.succeeded, "{script}: {}", finished.stderr);
    finished.stdout
}

/// A client that a test types lines into, and that stays connected between them.
struct Session {
    client: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Session {
    fn open(run: &Run, script: &str) -> Self {
        let mut command = Command::new("sh");
        command.args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut command = tokio::process::Command::from(run.folder.as_typed_here(command));
        let mut client = command.kill_on_drop(true).spawn().unwrap();
        Self { output: BufReader::new(client.stdout.take().unwrap()).lines(), client }
    }

    async fn ask(&mut self, line: &str) -> String {
        let input = self.client.stdin.as_mut().unwrap();
        input.write_all(format!("{line}\n").as_bytes()).await.unwrap();
        timeout(PATIENCE, self.output.next_line()).await.unwrap().unwrap().expect("it is connected")
    }
}

#[tokio::test]
async fn a_psql_session_outlives_a_pause_and_a_silent_query_keeps_its_database_awake() {
    let port = Port::free();
    let run = start_example("postgres", "127.0.0.1:15432", port.address).await;
    run.folder.write("password", "s3cr3t\n");
    let mut psql =
        Session::open(&run, &format!("exec psql -qAt postgres://postgres:s3cr3t@{port}"));
    // A temporary table lasts only as long as its session.
    assert_eq!(psql.ask("create temporary table notes as select 42; table notes;").await, "42");
    run.until_state("db", "asleep").await;
    assert_eq!(psql.ask("select notes.* from notes, pg_sleep(8);").await, "42");
    run.process.logs(&["db: kept awake", "says so"]).await;
    run.until_state("db", "asleep").await;
    assert_eq!(run.wakes("db"), 2);
}

#[tokio::test]
async fn an_ssh_session_outlives_a_pause() {
    let port = Port::free();
    let run = start_example("ssh", "127.0.0.1:2222", port.address).await;
    shell(&run, "ssh-keygen -q -N '' -f key && cp key.pub authorized_keys").await;
    let ssh = format!(
        "user=$(id -un); [ -e passwd ] && user=ordinary
        exec ssh -F none -i key -o StrictHostKeyChecking=no -o UserKnownHostsFile=known -p {} $user@127.0.0.1 sh",
        port.number()
    );
    let mut ssh = Session::open(&run, &ssh);
    assert_eq!(ssh.ask("word=hello; echo $word").await, "hello");
    for _ in 0..2 {
        run.until_state("shell", "asleep").await;
        assert_eq!(ssh.ask("echo $word again").await, "hello again");
    }
    run.until_wakes("shell", 3).await;
}
