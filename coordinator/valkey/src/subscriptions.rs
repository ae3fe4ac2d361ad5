//! This module speaks to a server on the second socket of a `connection`, which carries the
//! subscriptions to sharded channels. Replies are matched to requests here, because the redis
//! crate's connection loses its place after `SUNSUBSCRIBE`.

use std::{
    collections::{HashMap, VecDeque},
    convert::Infallible,
    io,
    sync::Arc,
};

use parking_lot::Mutex;
use redis::{Cmd, PushKind, RedisResult, Value, cmd, parse_redis_value_async};
use rouse_core::lease::{NOTICE_BACKLOG, Notice, Subscription};
use rouse_system::Stream;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    sync::{Notify, mpsc, oneshot},
};

use super::replies::within_reply_timeout;

/// The channels that one connection is subscribed to, and the commands queued on its socket.
pub struct Subscriptions {
    /// The channels and the queues, or `None` once the connection has broken.
    table: Mutex<Option<ChannelTable>>,
    has_unsent: Notify,
}

#[derive(Default)]
struct ChannelTable {
    /// The listeners of each channel, each with the number by which its guard removes it.
    channels: HashMap<String, Vec<(u64, mpsc::Sender<Notice>)>>,
    /// The number of listeners added so far, from which each gets its number.
    added: u64,
    unsent: Vec<u8>,
    /// The commands that await a reply, in the order sent. The queue cannot grow for long, since a
    /// server that stops answering fails its ping.
    unanswered: VecDeque<PendingRequest>,
}

/// A command that has been queued, and what to do with its reply.
enum PendingRequest {
    /// The reply goes to a caller that waits for it.
    Answered(oneshot::Sender<Value>),
    /// The command is a `SUNSUBSCRIBE` from this channel, and nobody waits for its reply.
    Unsubscribe(String),
}

impl Subscriptions {
    /// Returns an empty set. Nothing is sent until [`Self::carry_traffic`] is polled.
    pub fn new() -> Arc<Self> {
        let table = Mutex::new(Some(ChannelTable::default()));
        Arc::new(Self { table, has_unsent: Notify::new() })
    }

    /// Subscribes to a channel, and returns once the server has confirmed it. The channel is
    /// unsubscribed from when its last subscription is dropped.
    pub async fn add(self: Arc<Self>, channel: String) -> RedisResult<Subscription> {
        let (sender, notices) = mpsc::channel(NOTICE_BACKLOG);
        let guard = self.table.lock().as_mut().map(|table| {
            table.added += 1;
            let number = table.added;
            table.channels.entry(channel.clone()).or_default().push((number, sender));
            SubscriptionGuard { subscriptions: self.clone(), channel: channel.clone(), number }
        });
        within_reply_timeout(self.ask(cmd("SSUBSCRIBE").arg(channel))).await?;
        Ok(Subscription::new(notices, guard))
    }

    /// Sends a command and waits for its reply, with no time limit. The command must have exactly
    /// one reply, and must not be `SUNSUBSCRIBE`.
    pub async fn ask(&self, command: &Cmd) -> RedisResult<Value> {
        let (sender, reply) = oneshot::channel();
        let request = PendingRequest::Answered(sender);
        self.send(self.table.lock().as_mut().ok_or_else(closed)?, command, request);
        reply.await.map_err(|_| closed())?.extract_error()
    }

    fn send(&self, table: &mut ChannelTable, command: &Cmd, request: PendingRequest) {
        table.unsent.extend(command.get_packed_command());
        table.unanswered.push_back(request);
        self.has_unsent.notify_one();
    }

    /// Ends every subscription, which tells its flight to subscribe again.
    pub fn close(&self) {
        self.table.lock().take();
    }

    /// Writes the queued commands to `stream`, and delivers replies and messages from it. Returns
    /// when the connection breaks.
    pub async fn carry_traffic(self: Arc<Self>, stream: Stream) {
        let (reader, writer) = tokio::io::split(stream);
        tokio::select! {
            _ = self.read(reader) => {}
            _ = self.write(writer) => {}
        }
    }

    async fn write(&self, mut writer: impl AsyncWrite + Unpin) -> io::Result<Infallible> {
        loop {
            self.has_unsent.notified().await;
            let unsent = self.table.lock().as_mut().map(|table| std::mem::take(&mut table.unsent));
            writer.write_all(&unsent.ok_or_else(closed)?).await?;
            writer.flush().await?;
        }
    }

    async fn read(&self, mut reader: impl AsyncRead + Unpin) -> RedisResult<Infallible> {
        let mut decoder = Default::default();
        loop {
            let value = parse_redis_value_async(&mut decoder, &mut reader).await?;
            self.table.lock().as_mut().ok_or_else(closed)?.receive(value);
        }
    }
}

impl ChannelTable {
    fn receive(&mut self, value: Value) {
        let pushed = if let Value::Push { data, .. } = &value { data.as_slice() } else { &[] };
        let text = |index: usize| match pushed.get(index) {
            Some(Value::BulkString(bytes)) => str::from_utf8(bytes).unwrap_or_default(),
            _ => "",
        };
        match &value {
            // The first release of Redis 7.0 sends a sharded message as a plain `message`.
            Value::Push { kind: PushKind::SMessage | PushKind::Message, .. } => {
                for (_, listener) in self.channels.get(text(0)).into_iter().flatten() {
                    let _ = listener.try_send(Notice::parse(text(1)));
                }
            }
            Value::Push { kind: PushKind::SUnsubscribe, .. } => match self.unanswered.front() {
                Some(PendingRequest::Unsubscribe(channel)) if channel == text(0) => {
                    drop(self.unanswered.pop_front())
                }
                // When the server unsubscribes unasked, the channel's slot has moved to another
                // server. Dropping the listeners ends their subscriptions.
                _ => drop(self.channels.remove(text(0))),
            },
            _ => {
                if let Some(PendingRequest::Answered(asker)) = self.unanswered.pop_front() {
                    let _ = asker.send(value);
                }
            }
        }
    }
}

fn closed() -> io::Error {
    io::Error::other("the connection was closed")
}

/// A guard that removes one listener when it is dropped, and unsubscribes if that was the last.
struct SubscriptionGuard {
    subscriptions: Arc<Subscriptions>,
    channel: String,
    number: u64,
}

impl Drop for SubscriptionGuard {
    fn drop(&mut self) {
        let mut table = self.subscriptions.table.lock();
        let Some(table) = table.as_mut() else { return };
        let Some(listeners) = table.channels.get_mut(&self.channel) else { return };
        listeners.retain(|(number, _)| *number != self.number);
        if listeners.is_empty() {
            table.channels.remove(&self.channel);
            let request = PendingRequest::Unsubscribe(self.channel.clone());
            self.subscriptions.send(table, cmd("SUNSUBSCRIBE").arg(&self.channel), request);
        }
    }
}
