//! This module shares Envoy's memory among the bodies that it keeps for held and replayed requests.
//! It works out what a body costs and whether its actor has room. `worker::body_budget` applies
//! those decisions.

use std::collections::BTreeMap;

use rouse_proto::ActorId;

use crate::{host::BodyProgress, local_reply::ReplyForm, request::ActorRequest};

/// A body of up to this size is not charged, since it costs less than its request does anyway.
const FREE: u64 = 16 << 10;
/// A buffer may grow this far past its limit, since Envoy stops reading only after the read that
/// passes the limit.
const OVERSHOOT: u64 = 256 << 10;
/// The internal listener sees little more than this much of a paused replay's body, however large
/// the body is.
const SEEN_IN_A_REPLAY: u64 = 64 << 10;

/// An estimate of the size of a body that has no stated length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BodySize {
    /// The size so far, or `u64::MAX` for a body that has to be taken as large.
    pub bytes: u64,
    /// Whether the size has to be checked again later.
    pub may_grow: bool,
}

/// Estimates the size of a body that has no stated length. Most gRPC bodies stay open and small, so
/// they count as the bytes that have arrived. Any other body that has not ended by the time of this
/// call counts as large.
pub fn estimate_size(request: &ActorRequest, progress: BodyProgress) -> BodySize {
    let is_seen_whole = request.replays == 0 || progress.bytes < SEEN_IN_A_REPLAY;
    match progress {
        BodyProgress { bytes, is_complete: true } => BodySize { bytes, may_grow: false },
        BodyProgress { bytes, .. } if request.form == ReplyForm::Grpc && is_seen_whole => {
            BodySize { bytes, may_grow: true }
        }
        _ => BodySize { bytes: u64::MAX, may_grow: false },
    }
}

/// Returns how many bytes of the budget a body takes. A small body is free, and a large one costs
/// only as much as Envoy buffers of it.
pub fn cost(body_bytes: u64, buffer_bytes: u64) -> u64 {
    if body_bytes <= FREE { 0 } else { body_bytes.min(buffer_bytes.saturating_add(OVERSHOOT)) }
}

/// The bytes of the budget that each actor and each space has taken.
#[derive(Default)]
pub struct BodyLedger {
    actors: BTreeMap<ActorId, u64>,
    spaces: BTreeMap<String, u64>,
}

impl BodyLedger {
    /// Returns whether an actor may take `bytes` more, when `in_use` of the `budget` is taken in
    /// the whole Envoy.
    ///
    /// An actor may take as much as it leaves free, and a space three times that. Each Wasm worker
    /// has its own ledger and so allows as much again. The last part of the budget is therefore
    /// reserved for actors and spaces that have taken nothing.
    pub fn has_room(&self, actor: &ActorId, bytes: u64, budget: u64, in_use: u64) -> bool {
        let Some(left) = budget.saturating_sub(in_use).checked_sub(bytes) else { return false };
        let may_take = |taken: Option<&u64>, times: u64, reserve: u64| {
            taken.is_none_or(|taken| taken / times <= left && left >= reserve)
        };
        may_take(self.actors.get(actor), 1, budget / 8)
            && may_take(self.spaces.get(space_of(actor)), 3, budget / 16)
    }

    /// Charges `bytes` to an actor and its space. A negative amount is a refund.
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
