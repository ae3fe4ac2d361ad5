//! The record of resume calls.

use std::{
    collections::VecDeque,
    fmt,
    time::{Duration, SystemTime},
};

use rouse_proto::ActorId;
use serde::{Deserialize, Serialize};

const MOST_KEPT: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Started,
    AlreadyStarting,
    AlreadyRunning,
    OldToken,
    Busy,
    NoRoom,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResumeCall {
    pub actor: ActorId,
    pub fencing_token: u64,
    pub effect: Effect,
    pub unix_ms: u64,
}

impl ResumeCall {
    pub fn now(actor: ActorId, fencing_token: u64, effect: Effect) -> Self {
        let unix_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        Self { actor, fencing_token, effect, unix_ms }
    }

    pub fn time_since(&self, earlier: SystemTime) -> Duration {
        let at = SystemTime::UNIX_EPOCH + Duration::from_millis(self.unix_ms);
        at.duration_since(earlier).unwrap_or_default()
    }
}

impl fmt::Display for ResumeCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "resume {} with token {}: {:?}", self.actor, self.fencing_token, self.effect)
    }
}

/// Oldest first.
#[derive(Clone, Default, Serialize)]
pub struct Record(VecDeque<ResumeCall>);

impl Record {
    pub fn add(&mut self, call: ResumeCall) {
        if self.0.len() == MOST_KEPT {
            self.0.pop_front();
        }
        self.0.push_back(call);
    }
}
