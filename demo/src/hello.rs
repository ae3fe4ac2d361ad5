//! The program `rouse-demo hello`, a tiny web server with which to try `rouse run` on a machine that
//! has no other. Its answer shows whether it has been restarted, or only paused.

use std::{
    net::Ipv4Addr,
    sync::atomic::{AtomicU64, Ordering},
};

use anyhow::Context;
use axum::{Router, routing::get};
use tokio::net::TcpListener;

static VISITS: AtomicU64 = AtomicU64::new(0);

/// Answers each `GET /` at a port on loopback with a greeting, until the process is ended.
pub async fn serve(port: u16) -> anyhow::Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    let listener = listener.with_context(|| format!("cannot listen on port {port}"))?;
    println!("Listening on port {port}");
    let greet = async || {
        let (visit, process) = (VISITS.fetch_add(1, Ordering::Relaxed) + 1, std::process::id());
        println!("Answered visit {visit}");
        format!("Hello! This is visit {visit} to process {process}.\n")
    };
    Ok(axum::serve(listener, Router::new().route("/", get(greet))).await?)
}
