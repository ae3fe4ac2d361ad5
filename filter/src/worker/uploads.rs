//! Keeping the bodies of held and replayed requests within their budget.

use rouse_proto::{ActorId, Reason};

use super::state::{Held, Worker};
use crate::{
    Millis,
    budget::{self, Weight},
    host::{Host, StreamId},
    refusal::Form,
};

/// By then a small body of no stated length has ended.
const FIRST_WEIGHING: Millis = 20;
const WEIGHING_INTERVAL: Millis = 100;

impl<H: Host> Worker<H> {
    /// For a request that is about to be held.
    pub(super) fn admit_body(
        &mut self,
        stream: StreamId,
        held: &mut Held,
        now: Millis,
    ) -> Result<(), Reason> {
        let request = &held.wait.request;
        if let Some(bytes) = request.body_bytes {
            return self.charge(held, bytes);
        }
        let most = budget::cost(u64::MAX, self.config.buffer_bytes());
        if request.form != Form::Grpc && !self.has_room(&request.actor, most) {
            return Err(Reason::GatewayFull);
        }
        self.weighings.insert((*held.weigh_at.insert(now + FIRST_WEIGHING), stream));
        Ok(())
    }

    /// For the current request, if its size is still in doubt.
    pub(super) fn weigh_body(
        &mut self,
        stream: StreamId,
        held: &mut Held,
        now: Millis,
    ) -> Result<(), Reason> {
        let Some(due) = held.weigh_at.take() else { return Ok(()) };
        self.weighings.remove(&(due, stream));
        let Weight { bytes, may_grow } =
            budget::weigh(&held.wait.request, self.host.body_progress());
        held.wait.request.body_bytes = Some(bytes);
        if may_grow {
            self.weighings.insert((*held.weigh_at.insert(now + WEIGHING_INTERVAL), stream));
        }
        self.charge(held, bytes)
    }

    fn charge(&mut self, held: &mut Held, body_bytes: u64) -> Result<(), Reason> {
        let actor = &held.wait.request.actor;
        let more = budget::cost(body_bytes, self.config.buffer_bytes()).saturating_sub(held.cost);
        if more > 0 && !self.has_room(actor, more) {
            return Err(Reason::GatewayFull);
        }
        self.add_to_budget(actor, more.cast_signed());
        held.cost += more;
        Ok(())
    }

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
