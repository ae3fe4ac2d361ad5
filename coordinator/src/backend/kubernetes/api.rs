//! One call to the API server, and what its failure means.

use std::time::Duration;

use rouse_core::backend::{Failure, Fault};
use tokio::time::timeout;

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct ApiError {
    /// `None` if there was no answer.
    pub status: Option<u16>,
    pub cause: String,
}

pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    let silent = || ApiError { status: None, cause: "the API server did not answer".into() };
    timeout(PATIENCE, request).await.map_err(|_| silent())?.map_err(ApiError::from)
}

impl ApiError {
    /// The object has changed since it was read.
    pub fn is_conflict(&self) -> bool {
        self.status == Some(409)
    }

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
        // A missing grant is Rouse's fault, never the client's.
        let is_invalid = matches!(error.status, Some(400 | 422));
        Self::new(if is_invalid { Fault::Broken } else { Fault::Unavailable }, error.cause)
    }
}
