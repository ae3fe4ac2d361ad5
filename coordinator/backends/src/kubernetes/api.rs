//! This module bounds the time of each call that the backend makes to the API server, and says what
//! a failed call means.

use std::time::Duration;

use kube::api::ListParams;
use rouse_core::{Failure, Fault};
use tokio::time::timeout;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// A call to the API server that failed.
#[derive(Clone, Debug)]
pub struct ApiError {
    /// The HTTP status, or `None` if there was no answer.
    pub status: Option<u16>,
    /// What went wrong, in words for an operator.
    pub cause: String,
}

/// Awaits a request to the API server for at most `CALL_TIMEOUT`.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    call_within(CALL_TIMEOUT, request).await
}

/// Awaits a request to the API server for at most `limit`.
pub async fn call_within<T>(
    limit: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, ApiError> {
    let silent = || ApiError { status: None, cause: "the API server did not answer".into() };
    timeout(limit, request).await.map_err(|_| silent())?.map_err(ApiError::from)
}

/// Returns the parameters that list one object by name. Rouse may list some kinds that it may not
/// get.
pub fn named(name: &str) -> ListParams {
    ListParams::default().fields(&format!("metadata.name={name}"))
}

impl ApiError {
    /// Returns whether the call met a conflict: the object has changed since it was read, or exists
    /// already.
    pub fn is_conflict(&self) -> bool {
        self.status == Some(409)
    }

    /// Returns whether the object does not exist, or has been replaced by another of its name.
    pub fn is_gone(&self) -> bool {
        matches!(self.status, Some(404 | 410))
    }

    /// Returns whether RBAC forbids the call. It does so too in a namespace that has been deleted.
    pub fn is_forbidden(&self) -> bool {
        self.status == Some(403)
    }

    /// Returns whether the API server is sure to have rejected the call, so that nothing was
    /// changed.
    pub fn changed_nothing(&self) -> bool {
        self.status.is_some_and(|status| (400..500).contains(&status) && status != 408)
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        let kube::Error::Api(status) = error else {
            let cause = format!("cannot reach the API server: {:#}", anyhow::Error::new(error));
            return Self { status: None, cause };
        };
        let lead = if status.code == 403 { "Rouse may not do this" } else { "Kubernetes says" };
        Self { status: Some(status.code), cause: format!("{lead}: {}", status.message) }
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        // A missing grant is Rouse's fault and never the client's, so a 403 does not become
        // `Fault::Denied`.
        let is_forbidden = error.is_forbidden();
        let is_invalid = matches!(error.status, Some(400 | 422));
        Self::new(if is_invalid { Fault::Broken } else { Fault::Unavailable }, error.cause)
            .with_advice(is_forbidden)
    }
}
