//! This module names an actor's keys, and runs a Lua script on them at the server that `topology`
//! chooses. Every change to a lease, a record or a history is made this way.

use std::sync::{Arc, OnceLock};

use redis::{FromRedisValue, RedisResult, cmd};
use rouse_core::lease::StoreResult;
use rouse_proto::ActorId;

use super::{connection::ServerConnection, topology::Topology};

/// The start of every key and channel name, up to the brace that opens the actor's hash tag.
pub const KEY_START: &str = "rouse:v1:{";

/// Returns the name of an actor's key or channel of this kind, such as `lease`. An actor's keys and
/// channels share a hash tag, and so a cluster slot.
pub fn name_for(actor: &ActorId, kind: &str) -> String {
    format!("{KEY_START}{actor}}}:{kind}")
}

/// A Lua script that works on one actor's keys.
///
/// A script's first two arguments are always the server's `run_id`, which is empty if it is
/// unknown, and the number of milliseconds for which the server is known to have lost nothing.
pub struct Script {
    lua: &'static str,
    key_kinds: &'static [&'static str],
    hash: OnceLock<String>,
}

impl Script {
    /// Defines a script whose `KEYS` are the actor's keys of these kinds, in this order.
    pub const fn new(lua: &'static str, key_kinds: &'static [&'static str]) -> Self {
        Self { lua, key_kinds, hash: OnceLock::new() }
    }

    /// Runs the script for an actor, with `arguments` from `ARGV[3]` on. The script's text is sent
    /// only if the server does not know its hash.
    pub async fn run<T: FromRedisValue>(
        &self,
        topology: &Topology,
        actor: &ActorId,
        arguments: &[&[u8]],
    ) -> StoreResult<T> {
        let run = |connection, asking| self.run_on(connection, asking, actor, arguments);
        topology.on_owner(actor, run).await
    }

    async fn run_on<T: FromRedisValue>(
        &self,
        connection: Arc<ServerConnection>,
        asking: bool,
        actor: &ActorId,
        arguments: &[&[u8]],
    ) -> RedisResult<T> {
        let command = |name: &str, script: &str| {
            let mut command = cmd(name);
            command.arg(script).arg(self.key_kinds.len());
            self.key_kinds.iter().for_each(|kind| _ = command.arg(name_for(actor, kind)));
            command.arg(connection.server.as_ref().map_or("", |server| &server.run_id));
            command.arg(connection.opened.elapsed().as_millis() as u64).arg(arguments);
            command
        };
        let hash = self.hash.get_or_init(|| redis::Script::new(self.lua).get_hash().to_owned());
        match connection.query(command("EVALSHA", hash), asking).await {
            Err(error) if error.code() == Some("NOSCRIPT") => {
                connection.query(command("EVAL", self.lua), asking).await
            }
            result => result,
        }
    }
}
