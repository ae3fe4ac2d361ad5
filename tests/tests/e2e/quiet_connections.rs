//! `quiet_connections: sleep`, which lets an actor sleep under open WebSockets and TCP connections.

use futures_util::{SinkExt, StreamExt, future::join_all};
use rouse_tests::{
    client::{WebSocket, connect_http2},
    ports::Port,
    run::Run,
    stack::{Plan, envoy_for},
    wait::{PATIENCE, ms, until},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};
use tokio_tungstenite::tungstenite::Message;

use crate::{
    A, B, C,
    protocols::random_bytes,
    sleep::{open_stream, outlast_idle},
};

/// Returns a file whose actors run `echo.py`, and are paused after two quiet seconds.
fn file_of(actors: &[(&str, &str)]) -> String {
    let entry = |(name, keys): &(&str, &str)| {
        format!("  {name}: {{ command: exec python3 echo.py {name}, {keys} }}\n")
    };
    let entries: String = actors.iter().chain(&[("clock", "")]).map(entry).collect();
    format!("defaults: {{ idle: 2s, sleep: pause, quiet_connections: sleep }}\nactors:\n{entries}")
}

async fn receive(socket: &mut WebSocket) -> Option<Message> {
    timeout(PATIENCE, socket.next()).await.expect("a message or the end")?.ok()
}

async fn assert_echoes(socket: &mut WebSocket) {
    socket.send(Message::text("hello")).await.unwrap();
    assert_eq!(receive(socket).await, Some(Message::text("hello")));
}

async fn assert_bytes_echo(tcp: &mut TcpStream, sent: &[u8]) {
    let ((mut reader, mut writer), mut echo) = (tcp.split(), vec![0; sent.len()]);
    let exchange = async { tokio::try_join!(writer.write_all(sent), reader.read_exact(&mut echo)) };
    timeout(PATIENCE, exchange).await.unwrap().unwrap();
    assert!(echo == sent);
}

async fn assert_awake_throughout(run: &Run, actor: &str) {
    assert_eq!(run.why(actor).await["state"], "awake", "{actor}");
    assert_eq!(run.wakes(actor), 1, "{actor}");
}

#[tokio::test]
async fn a_paused_program_keeps_its_connections_and_a_clients_next_bytes_wake_it() {
    let port = Port::free();
    let tcp = format!("tcp: '{port}'");
    let actors = [("one", "wake_on: navigation"), ("two", ""), ("raw", &tcp)];
    let run = Run::start(&file_of(&actors)).await;
    run.command(&["wake", "one"]).await;
    let http2 = connect_http2(run.listen.address).await;
    let mut over_http1 = run.get("one").websocket().open_websocket().await;
    let mut over_http2 = run.get("two").websocket().over(&http2).open_websocket().await;
    let mut tcp = TcpStream::connect(port.address).await.unwrap();
    assert_bytes_echo(&mut tcp, b"hello").await;
    // The larger size is more than a paused program's socket and Envoy's buffer take together.
    for size in [1, 16 << 20] {
        join_all(actors.iter().map(|(actor, _)| run.until_paused(actor))).await;
        let bytes = random_bytes(size);
        tokio::join!(
            assert_echoes(&mut over_http1),
            assert_echoes(&mut over_http2),
            assert_bytes_echo(&mut tcp, &bytes)
        );
    }
    for (actor, _) in actors {
        run.until_wakes(actor, 3).await;
        assert_eq!(run.starts(actor).len(), 1, "{actor}");
    }
}

#[tokio::test]
async fn bytes_at_every_moment_around_the_pause_are_answered() {
    let run =
        Run::start(&file_of(&[("'{name}'", "")]).replace("echo.py '{name}'", "echo.py n")).await;
    let race = async |number: u64| {
        let mut socket = run.get(&format!("n{number}")).websocket().open_websocket().await;
        assert_echoes(&mut socket).await;
        sleep(ms(2000 + number * 250)).await;
        if number.is_multiple_of(2) {
            return assert_echoes(&mut socket).await;
        }
        socket.send(Message::Ping("there?".into())).await.unwrap();
        assert_eq!(receive(&mut socket).await, Some(Message::Pong("there?".into())));
    };
    join_all((0..24).map(race)).await;
}

#[tokio::test]
async fn data_in_either_direction_and_malformed_frames_are_use_and_a_servers_pings_are_not() {
    let actors = ["talks", "listens", "garbles", "pings"].map(|name| (name, ""));
    let run = Run::start(&file_of(&actors)).await;
    let open = async |actor, order: &str| {
        let mut socket = run.get(actor).websocket().open_websocket().await;
        socket.send(Message::text(order)).await.unwrap();
        socket
    };
    let (talks, mut listens) = (open("talks", "talk").await, open("listens", "listen").await);
    let pings = open("pings", "ping").await;
    let mut garbles = run.get("garbles").websocket().path("/raw").open_websocket().await;
    let send = async {
        // This is a ping that lacks its final bit, which no control frame may.
        let (malformed, mut echo) = ([0x09, 0x80, 1, 2, 3, 4], [0; 6]);
        loop {
            listens.send(Message::text("more")).await.unwrap();
            garbles.get_mut().write_all(&malformed).await.unwrap();
            garbles.get_mut().read_exact(&mut echo).await.unwrap();
            assert_eq!(echo, malformed);
            sleep(ms(200)).await;
        }
    };
    let check = async {
        run.until_paused("pings").await;
        run.outlast_idle("clock").await;
        for actor in ["talks", "listens", "garbles"] {
            assert_awake_throughout(&run, actor).await;
            run.until_printed(&["why", actor], &["a WebSocket uses it"]).await;
        }
    };
    // Reading a WebSocket answers its pings.
    tokio::select! {
        () = check => {}
        () = send => {}
        _ = talks.count() => panic!("`talks` has closed its connection"),
        _ = pings.count() => panic!("`pings` has closed its connection"),
    }
}

#[tokio::test]
async fn a_clients_ping_wakes_a_program_only_to_answer_unless_data_follows() {
    let run = Run::start(&file_of(&[("a", "idle: 10m")])).await;
    let mut socket = run.get("a").websocket().open_websocket().await;
    run.command(&["sleep", "a"]).await;
    let ping = async |socket: &mut WebSocket| {
        run.until_paused("a").await;
        socket.send(Message::Ping("there?".into())).await.unwrap();
        assert_eq!(receive(socket).await, Some(Message::Pong("there?".into())));
    };
    ping(&mut socket).await;
    ping(&mut socket).await;
    assert_echoes(&mut socket).await;
    run.outlast_idle("clock").await;
    assert_eq!(run.why("a").await["state"], "awake");
    let why = run.command(&["why", "a"]).await;
    assert!(why.contains("a ping or a close on an open connection"), "{why}");
}

#[tokio::test]
async fn a_client_that_sends_and_leaves_at_once_still_wakes_the_program() {
    let port = Port::free();
    let run = Run::start(&file_of(&[("web", ""), ("raw", &format!("tcp: '{port}'"))])).await;
    let mut socket = run.get("web").websocket().open_websocket().await;
    let mut tcp = TcpStream::connect(port.address).await.unwrap();
    // A connection that is closed with this echo unread is reset.
    tcp.write_all(b"unread").await.unwrap();
    tokio::join!(run.until_paused("web"), run.until_paused("raw"));
    socket.send(Message::text("save")).await.unwrap();
    tcp.write_all(b"save").await.unwrap();
    drop((socket, tcp));
    tokio::join!(run.until_wakes("web", 2), run.until_wakes("raw", 2));
}

#[tokio::test]
async fn a_change_of_the_file_reaches_connections_that_are_open() {
    let port = Port::free();
    let file = |rule| file_of(&[("a", &format!("tcp: '{port}', quiet_connections: {rule}"))]);
    let run = Run::start(&file("keep_awake")).await;
    let mut tcp = TcpStream::connect(port.address).await.unwrap();
    assert_bytes_echo(&mut tcp, b"hello").await;
    run.outlast_idle("clock").await;
    assert_awake_throughout(&run, "a").await;
    run.until_printed(&["ls"], &["a TCP connection uses it"]).await;

    run.folder.save(&file("sleep"));
    run.until_paused("a").await;
    // The new actor shows when the file has been read.
    run.folder.save(&(file("keep_awake") + "  new: { command: never-run }"));
    run.until_printed(&["ls"], &["new"]).await;
    assert_bytes_echo(&mut tcp, b"hello").await;
    run.outlast_idle("clock").await;
    assert_eq!((run.why("a").await["state"].as_str(), run.wakes("a")), (Some("awake"), 2));
}

#[tokio::test]
async fn a_stop_closes_the_connections_and_so_does_a_pause_under_wake_on_never() {
    let actors = [("stopped", "sleep: stop"), ("manual", "wake_on: never"), ("needy", "needs: db")];
    let run =
        Run::start(&file_of(&[&actors[..], &[("db", "wake_on: never, idle: never")]].concat()))
            .await;
    run.command(&["wake", "db"]).await;
    let is_closed = async |actor| {
        run.command(&["wake", actor]).await;
        let mut socket = run.get(actor).websocket().open_websocket().await;
        assert_echoes(&mut socket).await;
        assert_eq!(receive(&mut socket).await, None, "{actor}");
        run.outlast_idle("clock").await;
        assert_eq!((run.why(actor).await["state"].as_str(), run.wakes(actor)), (Some("asleep"), 1));
    };
    join_all(actors.map(|(actor, _)| is_closed(actor))).await;
}

#[tokio::test]
async fn only_a_watched_tunnel_is_quiet_and_its_wake_outlasts_the_loss_of_every_coordinator() {
    let (serve, envoy) = (&["--idle=2s", "--quiet-connections=sleep"], &["--watch-tunnels"]);
    let mut stack = Plan { serve, envoy, envoy_workers: 2, ..Plan::default() }.start().await;
    let (unwatched, platform) = (envoy_for(&stack.replicas, &[]).await, stack.platform.clone());
    let mut quiet = stack.get(A).websocket().open_websocket().await;
    let _unseen = unwatched.get(B).websocket().open_websocket().await;
    let _events = open_stream(&stack.envoy, &platform, C).await;
    platform.until_asleep(A).await;
    outlast_idle(&stack).await;
    assert_eq!([B, C].map(|actor| platform.suspend_calls(actor)), [0, 0]);

    stack.replicas.iter_mut().for_each(|replica| replica.process.kill());
    // The platform's stop leaves a WebSocket served, so only the resume shows the wake.
    assert_echoes(&mut quiet).await;
    stack.replicas[1].restart().await;
    until("it is woken", async || platform.host(A).is_some()).await;
    assert_eq!(platform.resumes(A).len(), 2);
}
