//! A Lua script that works on one actor's keys.

use std::sync::{Arc, OnceLock};

use redis::{FromRedisValue, RedisResult, cmd};
use rouse_core::lease::StoreResult;
use rouse_proto::ActorId;

use super::{link::Link, topology::Topology};

pub const KEY_START: &str = "rouse:v1:{";

/// An actor's keys and channels share a hash tag, and so a cluster slot.
pub fn name_for(actor: &ActorId, kind: &str) -> String {
    format!("{KEY_START}{actor}}}:{kind}")
}

/// A script's first two arguments are always the server's `run_id`, and for how many milliseconds
/// the server is known to have lost nothing.
pub struct Script {
    lua: &'static str,
    key_kinds: &'static [&'static str],
    hash: OnceLock<String>,
}

impl Script {
    pub const fn new(lua: &'static str, key_kinds: &'static [&'static str]) -> Self {
        Self { lua, key_kinds, hash: OnceLock::new() }
    }

    pub async fn run<T: FromRedisValue>(
        &self,
        topology: &Topology,
        actor: &ActorId,
        arguments: &[&[u8]],
    ) -> StoreResult<T> {
        topology.on_owner(actor, |link, asking| self.run_on(link, asking, actor, arguments)).await
    }

    async fn run_on<T: FromRedisValue>(
        &self,
        link: Arc<Link>,
        asking: bool,
        actor: &ActorId,
        arguments: &[&[u8]],
    ) -> RedisResult<T> {
        let command = |name: &str, script: &str| {
            let mut command = cmd(name);
            command.arg(script).arg(self.key_kinds.len());
            self.key_kinds.iter().for_each(|kind| _ = command.arg(name_for(actor, kind)));
            command.arg(link.server.as_ref().map_or("", |server| &server.run_id));
            command.arg(link.opened.elapsed().as_millis() as u64).arg(arguments);
            command
        };
        let hash = self.hash.get_or_init(|| redis::Script::new(self.lua).get_hash().to_owned());
        match link.query(command("EVALSHA", hash), asking).await {
            Err(error) if error.code() == Some("NOSCRIPT") => {
                link.query(command("EVAL", self.lua), asking).await
            }
            result => result,
        }
    }
}
