//! This module keeps the bodies of held and replayed requests within `max_held_bytes`. `holding`
//! calls it to charge and refund each body, and [`crate::budget`] has the rules. The total for the
//! whole Envoy is kept in a gauge, which every worker can read.

use rouse_proto::{ActorId, Reason};

use super::state::{HeldRequest, Worker};
use crate::{
    Millis,
    budget::{self, BodySize},
    host::{Host, StreamId},
    local_reply::ReplyForm,
};

/// A body with no stated length is first measured after this long, by when a small one has ended.
const FIRST_SIZE_CHECK: Millis = 20;
const SIZE_CHECK_INTERVAL: Millis = 100;

impl<H: Host> Worker<H> {
    /// Charges the body of a request that is about to be held, or fails with `gateway_full`. A body
    /// with no stated length is charged at a later size check, and unless it is gRPC it needs room
    /// for a large body already.
    pub(super) fn admit_body(
        &mut self,
        stream: StreamId,
        held: &mut HeldRequest,
        now: Millis,
    ) -> Result<(), Reason> {
        let request = &held.wait.request;
        if let Some(bytes) = request.body_bytes {
            return self.charge(held, bytes);
        }
        let most = budget::cost(u64::MAX, self.config.buffer_bytes());
        if request.form != ReplyForm::Grpc && !self.has_room(&request.actor, most) {
            return Err(Reason::GatewayFull);
        }
        self.size_checks.insert((*held.size_check_at.insert(now + FIRST_SIZE_CHECK), stream));
        Ok(())
    }

    /// Measures the current request's body if its size is still in doubt, and charges what it has
    /// grown by. Fails with `gateway_full` if there is no room for that.
    pub(super) fn check_body_size(
        &mut self,
        stream: StreamId,
        held: &mut HeldRequest,
        now: Millis,
    ) -> Result<(), Reason> {
        let Some(due) = held.size_check_at.take() else { return Ok(()) };
        self.size_checks.remove(&(due, stream));
        let BodySize { bytes, may_grow } =
            budget::estimate_size(&held.wait.request, self.host.body_progress());
        held.wait.request.body_bytes = Some(bytes);
        if may_grow {
            self.size_checks
                .insert((*held.size_check_at.insert(now + SIZE_CHECK_INTERVAL), stream));
        }
        self.charge(held, bytes)
    }

    /// Raises what a request has taken of the budget to the cost of a body of this size.
    fn charge(&mut self, held: &mut HeldRequest, body_bytes: u64) -> Result<(), Reason> {
        let actor = &held.wait.request.actor;
        let more = budget::cost(body_bytes, self.config.buffer_bytes()).saturating_sub(held.cost);
        if more > 0 && !self.has_room(actor, more) {
            return Err(Reason::GatewayFull);
        }
        self.add_to_budget(actor, more.cast_signed());
        held.cost += more;
        Ok(())
    }

    /// Gives back the bytes that one of the actor's requests had taken of the budget.
    pub(super) fn refund(&mut self, actor: &ActorId, cost: u64) {
        self.add_to_budget(actor, -cost.cast_signed());
    }

    fn has_room(&self, actor: &ActorId, bytes: u64) -> bool {
        let (Some(most), Some(gauge)) = (self.config.max_held_bytes, self.held_bytes) else {
            return true;
        };
        self.shared.lock().ledger.has_room(actor, bytes, most, self.host.read_metric(gauge))
    }

    fn add_to_budget(&mut self, actor: &ActorId, bytes: i64) {
        if let Some(gauge) = self.held_bytes.filter(|_| bytes != 0) {
            self.host.add_to_metric(gauge, bytes);
            self.shared.lock().ledger.add(actor, bytes);
        }
    }
}
