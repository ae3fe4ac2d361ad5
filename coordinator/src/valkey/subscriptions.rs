//! The sharded channels that one link is subscribed to. Replies are matched to requests here,
//! because the redis crate's connection loses its place after SUNSUBSCRIBE.

use std::{
    collections::{HashMap, VecDeque},
    convert::Infallible,
    io,
    sync::Arc,
};

use parking_lot::Mutex;
use redis::{Cmd, PushKind, RedisResult, Value, cmd, parse_redis_value_async};
use rouse_core::lease::{NOTICE_BACKLOG, Notice, Subscription};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    sync::{Notify, mpsc, oneshot},
};

use super::replies::within_reply_timeout;
use crate::net::Stream;

pub struct Subscriptions {
    /// `None` once the link has broken.
    table: Mutex<Option<Table>>,
    has_unsent: Notify,
}

#[derive(Default)]
struct Table {
    channels: HashMap<String, Vec<(u64, mpsc::Sender<Notice>)>>,
    added: u64,
    unsent: Vec<u8>,
    /// In the order sent. It cannot grow for long: a server that stops answering fails its ping.
    unanswered: VecDeque<Request>,
}

enum Request {
    Answered(oneshot::Sender<Value>),
    Unsubscribe(String),
}

impl Subscriptions {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { table: Mutex::new(Some(Table::default())), has_unsent: Notify::new() })
    }

    /// Resolves once the server has confirmed it.
    pub async fn add(self: Arc<Self>, channel: String) -> RedisResult<Subscription> {
        let (sender, notices) = mpsc::channel(NOTICE_BACKLOG);
        let guard = self.table.lock().as_mut().map(|table| {
            table.added += 1;
            table.channels.entry(channel.clone()).or_default().push((table.added, sender));
            Guard { subscriptions: self.clone(), channel: channel.clone(), number: table.added }
        });
        within_reply_timeout(self.ask(cmd("SSUBSCRIBE").arg(channel))).await?;
        Ok(Subscription::new(notices, guard))
    }

    /// For any command that has one reply and is not SUNSUBSCRIBE.
    pub async fn ask(&self, command: &Cmd) -> RedisResult<Value> {
        let (sender, reply) = oneshot::channel();
        let request = Request::Answered(sender);
        self.table
            .lock()
            .as_mut()
            .map(|table| self.send(table, command, request))
            .ok_or_else(closed)?;
        reply.await.map_err(|_| closed())?.extract_error()
    }

    fn send(&self, table: &mut Table, command: &Cmd, request: Request) {
        table.unsent.extend(command.get_packed_command());
        table.unanswered.push_back(request);
        self.has_unsent.notify_one();
    }

    /// Ends every subscription, which tells its flight to subscribe again.
    pub fn close(&self) {
        self.table.lock().take();
    }

    /// Returns when the connection breaks.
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

impl Table {
    fn receive(&mut self, value: Value) {
        let text = |index: usize| match &value {
            Value::Push { data, .. } => match data.get(index) {
                Some(Value::BulkString(bytes)) => str::from_utf8(bytes).unwrap_or_default(),
                _ => "",
            },
            _ => "",
        };
        match &value {
            // The first Redis 7.0 sends the second kind.
            Value::Push { kind: PushKind::SMessage | PushKind::Message, .. } => {
                for (_, listener) in self.channels.get(text(0)).into_iter().flatten() {
                    let _ = listener.try_send(Notice::parse(text(1)));
                }
            }
            Value::Push { kind: PushKind::SUnsubscribe, .. } => match self.unanswered.front() {
                Some(Request::Unsubscribe(channel)) if channel == text(0) => {
                    drop(self.unanswered.pop_front())
                }
                // Unasked: the channel's slot has moved to another server.
                _ => drop(self.channels.remove(text(0))),
            },
            _ => {
                if let Some(Request::Answered(asker)) = self.unanswered.pop_front() {
                    let _ = asker.send(value);
                }
            }
        }
    }
}

fn closed() -> io::Error {
    io::Error::other("the connection was closed")
}

struct Guard {
    subscriptions: Arc<Subscriptions>,
    channel: String,
    number: u64,
}

impl Drop for Guard {
    fn drop(&mut self) {
        let mut table = self.subscriptions.table.lock();
        let Some(table) = table.as_mut() else { return };
        let Some(listeners) = table.channels.get_mut(&self.channel) else { return };
        listeners.retain(|(number, _)| *number != self.number);
        if listeners.is_empty() {
            table.channels.remove(&self.channel);
            let request = Request::Unsubscribe(self.channel.clone());
            self.subscriptions.send(table, cmd("SUNSUBSCRIBE").arg(&self.channel), request);
        }
    }
}
