//! The bare calls that a wake needs, made by a program that decides nothing.

use std::{net::SocketAddr, time::Duration};

use axum::body::Body;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use rustix::time::{ClockId, clock_gettime};
use tokio::{net::TcpStream, task::spawn_blocking};

use crate::rig::{Rig, UNDER_WAY};

/// A wake sends Valkey this many requests.
const VALKEY_REQUESTS: usize = 4;

/// Returns the processor time for each actor that one thread takes to make a wake's calls: a
/// lookup, a resume, a connection to the actor, and the requests to Valkey. It serves no gRPC call.
pub async fn cpu_of_bare_calls(rig: &Rig, actors: Vec<String>) -> Duration {
    let (backend, actor, valkey) =
        (rig.backend.port.address, rig.actor.port.address, rig.valkey.url());
    let measure = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let before = thread_cpu();
        runtime.expect("a runtime").block_on(make_calls(backend, actor, &valkey, &actors));
        (thread_cpu() - before) / actors.len() as u32
    };
    spawn_blocking(measure).await.expect("every call succeeds")
}

fn thread_cpu() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().expect("a time")
}

async fn make_calls(backend: SocketAddr, address: SocketAddr, valkey: &str, actors: &[String]) {
    let http = Client::builder(TokioExecutor::new()).build_http();
    let valkey = redis::Client::open(valkey).expect("a URL");
    let valkey = valkey.get_multiplexed_async_connection().await.expect("a connection");
    let wake = async |actor: &String| {
        for path in ["lookup", "resume"] {
            let request = http::Request::post(format!("http://{backend}/{path}"));
            let request = request.body(Body::from(format!(r#"{{"actor":"{actor}"}}"#)));
            let response = http.request(request.expect("a request")).await.expect("a reply");
            response.into_body().collect().await.expect("its body");
        }
        TcpStream::connect(address).await.expect("the actor listens");
        for _ in 0..VALKEY_REQUESTS {
            redis::cmd("PING").exec_async(&mut valkey.clone()).await.expect("a reply");
        }
    };
    stream::iter(actors).for_each_concurrent(UNDER_WAY, wake).await;
}
