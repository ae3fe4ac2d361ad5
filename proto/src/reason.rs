//! This module has the one table of reasons for which Rouse refuses a request, each with its name,
//! its statuses and its text. The coordinator sends a reason by name, and the filter turns it into
//! a response. `docs/reference/refusals.md` describes the reasons for users.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! reasons {
    ($($variant:ident $name:literal $http:literal $grpc:ident $text:literal,)*) => {
        /// The reason why a request was not served. A reason also names the obstacle that a resume
        /// is waiting on.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum Reason {
            $(#[doc = $text] #[serde(rename = $name)] $variant,)*
        }

        impl Reason {
            /// Every reason, in the order of declaration, so `reason as usize` is its index.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// Returns the name that headers, messages and metrics use, like `actor_locked`.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// Returns the status with which an HTTP client is refused.
            pub fn http_status(self) -> u16 {
                match self { $(Self::$variant => $http,)* }
            }

            /// Returns the status code with which a gRPC client is refused.
            pub fn grpc_status(self) -> u8 {
                match self { $(Self::$variant => $grpc,)* }
            }

            /// Returns a sentence that explains the reason, and that any client may see.
            pub fn text(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }
        }
    };
}

const INVALID_ARGUMENT: u8 = 3;
const DEADLINE_EXCEEDED: u8 = 4;
const NOT_FOUND: u8 = 5;
const PERMISSION_DENIED: u8 = 7;
const RESOURCE_EXHAUSTED: u8 = 8;
const FAILED_PRECONDITION: u8 = 9;
const INTERNAL: u8 = 13;
const UNAVAILABLE: u8 = 14;

reasons! {
    InvalidActor "invalid_actor" 404 NOT_FOUND "The request names no valid actor.",
    InvalidDeadline "invalid_deadline" 400 INVALID_ARGUMENT "The hold or grpc-timeout is malformed.",
    ActorNotFound "actor_not_found" 404 NOT_FOUND "There is no such actor.",
    ActorDenied "actor_denied" 403 PERMISSION_DENIED "The actor may not be woken, or may not be called from here.",
    ActorFailed "actor_failed" 502 FAILED_PRECONDITION "The actor cannot start, and a retry will not help.",
    ActorAsleep "actor_asleep" 503 UNAVAILABLE "The actor is asleep, and this route does not wake it.",
    TooManyWaiters "too_many_waiters" 503 RESOURCE_EXHAUSTED "Too many requests are already waiting.",
    StaleRoute "stale_route" 503 UNAVAILABLE "The actor was not at its address. Nothing was acted on.",
    ResumeInProgress "resume_in_progress" 504 DEADLINE_EXCEEDED "The actor is still starting.",
    ActorLocked "actor_locked" 503 UNAVAILABLE "Another operation on the actor is under way.",
    NoCapacity "no_capacity" 503 UNAVAILABLE "There is no room to start the actor.",
    BackendUnavailable "backend_unavailable" 503 UNAVAILABLE "The platform that runs the actor is not answering.",
    LeaseStoreUnavailable "lease_store_unavailable" 503 UNAVAILABLE "The lease store is not answering.",
    CoordinatorUnavailable "coordinator_unavailable" 503 UNAVAILABLE "No coordinator is answering.",
    LoopDetected "loop_detected" 508 FAILED_PRECONDITION "The actor's address leads back to the gateway.",
    HeadersTooLarge "headers_too_large" 431 RESOURCE_EXHAUSTED "The request has too many headers, or too large ones.",
    GatewayFull "gateway_full" 503 RESOURCE_EXHAUSTED "The gateway has no memory to spare for this request.",
    BadResponse "bad_response" 502 INTERNAL "The actor got the request, and its response was malformed or had too large headers.",
}

impl Reason {
    /// Returns the reason that has this name, or `None` if this release knows of none.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|reason| reason.name() == name)
    }

    /// Returns the body of an HTTP refusal, as `application/problem+json`.
    pub fn problem_json(self) -> String {
        let (name, text, status) = (self.name(), self.text(), self.http_status());
        format!(
            "{{\"type\":\"urn:rouse:{name}\",\"title\":\"{text}\",\"status\":{status},\"reason\":\"{name}\"}}\n"
        )
    }

    /// Returns whether waiting may clear the reason. A request is refused for a transient reason
    /// only at its deadline, and for any other at once.
    pub fn is_transient(self) -> bool {
        matches!(
            self,
            Self::ResumeInProgress
                | Self::ActorLocked
                | Self::NoCapacity
                | Self::BackendUnavailable
                | Self::LeaseStoreUnavailable
                | Self::CoordinatorUnavailable
        )
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
