//! This module has the queue through which a backend tells the core what has happened to its actors.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream};
use rouse_core::BackendEvent;
use tokio::sync::{Mutex, mpsc};

/// A queue of one backend's events. It keeps those that are sent before the core starts reading.
#[derive(Clone)]
pub struct EventQueue {
    sender: mpsc::UnboundedSender<BackendEvent>,
    receiver: Arc<Mutex<mpsc::UnboundedReceiver<BackendEvent>>>,
}

impl Default for EventQueue {
    fn default() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self { sender, receiver: Arc::new(Mutex::new(receiver)) }
    }
}

impl EventQueue {
    /// Queues an event for the core, without waiting.
    pub fn send(&self, event: BackendEvent) {
        let _ = self.sender.send(event);
    }

    /// Returns the stream for `Backend::events`. If there are several streams, each event goes to
    /// only one of them.
    pub fn stream(&self) -> BoxStream<'static, BackendEvent> {
        Box::pin(stream::unfold(self.receiver.clone(), async |receiver| {
            let event = receiver.lock().await.recv().await?;
            Some((event, receiver))
        }))
    }
}
