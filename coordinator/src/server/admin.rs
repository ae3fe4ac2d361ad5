//! The admin port.

use std::sync::Arc;

use axum::{Router, response::Html, routing::get};
use http::{
    StatusCode,
    header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE},
};

use super::{Replica, status::StatusReader};

const PAGE_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn routes(replica: Arc<Replica>) -> Router {
    let status = Arc::new(StatusReader::new(replica.clone()));
    let coordinator = replica.coordinator.clone();
    let readiness = async move || {
        if coordinator.is_draining() {
            (StatusCode::SERVICE_UNAVAILABLE, "draining\n")
        } else {
            (StatusCode::OK, "ready\n")
        }
    };
    let metrics = async move || {
        let text = replica.metrics.render(&replica.coordinator, replica.store.health().is_ok());
        ([(CONTENT_TYPE, OPEN_METRICS)], text)
    };
    let status = async move || {
        ([(CONTENT_TYPE, "application/json"), (CACHE_CONTROL, "no-store")], status.json().await)
    };
    Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .route("/status", get(status))
        .route(
            "/",
            get(([(CONTENT_SECURITY_POLICY, PAGE_POLICY)], Html(include_str!("page.html")))),
        )
        .route("/page.js", get(([(CONTENT_TYPE, "text/javascript")], include_str!("page.js"))))
}
