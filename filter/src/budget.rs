//! Shares Envoy's memory among the bodies that it keeps for held and replayed requests.

use std::collections::BTreeMap;

use rouse_proto::ActorId;

use crate::{host::BodyProgress, refusal::Form, request::Request};

/// A body this small costs less than its request does anyway.
const FREE: u64 = 16 << 10;
/// Envoy stops reading only after the read that passes its limit.
const OVERSHOOT: u64 = 256 << 10;
/// A replay's hop shows little more than this of a body while it is paused.
const SEEN_IN_A_REPLAY: u64 = 64 << 10;

/// How large a body is, as far as can be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Weight {
    pub bytes: u64,
    pub may_grow: bool,
}

/// For a body with no stated length. Most of gRPC's stay open and small, so they count as what has
/// come. Any other that has not ended by now counts as large.
pub fn weigh(request: &Request, progress: BodyProgress) -> Weight {
    let is_seen_whole = request.replays == 0 || progress.bytes < SEEN_IN_A_REPLAY;
    match progress {
        BodyProgress { bytes, is_complete: true } => Weight { bytes, may_grow: false },
        BodyProgress { bytes, .. } if request.form == Form::Grpc && is_seen_whole => {
            Weight { bytes, may_grow: true }
        }
        _ => Weight { bytes: u64::MAX, may_grow: false },
    }
}

pub fn cost(body_bytes: u64, buffer_bytes: u64) -> u64 {
    if body_bytes <= FREE { 0 } else { body_bytes.min(buffer_bytes.saturating_add(OVERSHOOT)) }
}

/// What each actor and each space has taken.
#[derive(Default)]
pub struct Ledger {
    actors: BTreeMap<ActorId, u64>,
    spaces: BTreeMap<String, u64>,
}

impl Ledger {
    /// An actor may take as much as it leaves free in the whole Envoy, and a space three times that.
    /// Each Wasm worker allows as much again, so the last of the budget is kept for those that have none.
    pub fn has_room(&self, actor: &ActorId, bytes: u64, budget: u64, in_use: u64) -> bool {
        let Some(left) = budget.saturating_sub(in_use).checked_sub(bytes) else { return false };
        let may_take = |taken: Option<&u64>, times: u64, kept: u64| {
            taken.is_none_or(|taken| taken / times <= left && left >= kept)
        };
        may_take(self.actors.get(actor), 1, budget / 8)
            && may_take(self.spaces.get(space_of(actor)), 3, budget / 16)
    }

    pub fn add(&mut self, actor: &ActorId, bytes: i64) {
        add_to(&mut self.actors, actor.clone(), bytes);
        add_to(&mut self.spaces, space_of(actor).to_owned(), bytes);
    }
}

fn space_of(actor: &ActorId) -> &str {
    actor.space().unwrap_or_default()
}

fn add_to<K: Ord>(table: &mut BTreeMap<K, u64>, key: K, bytes: i64) {
    match table.get(&key).copied().unwrap_or(0).saturating_add_signed(bytes) {
        0 => table.remove(&key),
        sum => table.insert(key, sum),
    };
}
