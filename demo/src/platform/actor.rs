//! The program that each actor runs: it counts its requests. `/stream` takes its time.
//!
//! It talks to the platform in lines. It prints its port, and later `idle`. Told `sleep`, it
//! prints its count, which is all its state. It exits when its input closes.

use std::{convert::Infallible, net::IpAddr, sync::Arc, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::State,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use http::{
    HeaderMap, StatusCode, Uri,
    header::{CONTENT_TYPE, HOST},
};
use parking_lot::Mutex;
use rouse_proto::{ActorId, HostPattern, normalize_host};
use serde_json::json;
use tokio::{
    net::TcpListener,
    time::{Instant, sleep, sleep_until},
};

pub const STREAM_SECONDS: usize = 12;

#[derive(clap::Args)]
pub struct Flags {
    id: ActorId,
    ip: IpAddr,
    count: u64,
    idle_ms: Option<u64>,
}

struct Counter {
    id: ActorId,
    hosts: HostPattern,
    count: u64,
    last_request: Instant,
    is_asleep: bool,
}

type Shared = Arc<Mutex<Counter>>;

pub async fn run(flags: Flags) -> anyhow::Result<()> {
    let counter = Arc::new(Mutex::new(Counter {
        id: flags.id,
        hosts: HostPattern::DEFAULT.parse()?,
        count: flags.count,
        last_request: Instant::now(),
        is_asleep: false,
    }));
    let listener = TcpListener::bind((flags.ip, 0)).await?;
    println!("{}", listener.local_addr()?.port());
    if let Some(idle_ms) = flags.idle_ms {
        tokio::spawn(report_idle(counter.clone(), Duration::from_millis(idle_ms)));
    }
    let routes = Router::new().fallback(count).with_state(counter.clone());
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(tokio::task::spawn_blocking(move || obey_platform(&counter)).await?)
}

async fn count(State(counter): State<Shared>, uri: Uri, headers: HeaderMap) -> Response {
    let host = uri.host().map(str::as_bytes).or(headers.get(HOST).map(|host| host.as_bytes()));
    let mut counter = counter.lock();
    let named = host.and_then(normalize_host).and_then(|host| counter.hosts.actor(&host));
    // A cached route may outlive an actor, and the next one may get the same port.
    if counter.is_asleep || named.as_ref() != Some(&counter.id) {
        return (StatusCode::MISDIRECTED_REQUEST, [("x-rouse-stale", "true")]).into_response();
    }
    counter.count += 1;
    counter.last_request = Instant::now();
    if uri.path() == "/stream" {
        let lines = stream::iter(1..=STREAM_SECONDS).then(async |second| {
            sleep(Duration::from_secs(1)).await;
            Ok::<_, Infallible>(format!("{second}\n"))
        });
        return Body::from_stream(lines).into_response();
    }
    let answer = json!({"actor": counter.id, "count": counter.count, "pid": std::process::id()});
    ([(CONTENT_TYPE, "application/json")], format!("{answer}\n")).into_response()
}

async fn report_idle(counter: Shared, idle_time: Duration) {
    loop {
        let idle_at = counter.lock().last_request + idle_time;
        if idle_at <= Instant::now() {
            return println!("idle");
        }
        sleep_until(idle_at).await;
    }
}

fn obey_platform(counter: &Shared) {
    for _sleep in std::io::stdin().lines().map_while(Result::ok) {
        let mut counter = counter.lock();
        counter.is_asleep = true;
        println!("{}", counter.count);
    }
}
