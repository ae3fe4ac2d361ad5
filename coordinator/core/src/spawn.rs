//! The hook through which the core starts background tasks. The core never calls `tokio::spawn`
//! itself, so that the simulation can control each replica's tasks.

use std::sync::Arc;

use futures_util::future::BoxFuture;

/// A function that runs a task in the background. The simulation supplies one that can freeze or
/// kill a whole replica.
pub type Spawn = Arc<dyn Fn(BoxFuture<'static, ()>) + Send + Sync>;
