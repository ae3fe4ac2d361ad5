//! Names for the log events that the plain log, which a person watches, shows in a form of its own.
//! The core and the backends put a [`LogKind`] on an event, and the server's log formatter reads
//! it.

use tracing::Metadata;

/// The kind of a log event. An event states it as its `name`, so its message can be reworded
/// freely.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogKind {
    /// The event is a step that another event tells better, so the plain log leaves it out.
    Routine,
    /// The event is a line that an actor's program has written.
    Output,
    /// An actor has become ready.
    Woke,
    /// An actor has been put to sleep.
    Slept,
    /// A try at waking an actor has failed.
    WakeFailed,
}

impl LogKind {
    /// Returns the `name` to give an event of this kind.
    pub const fn name(self) -> &'static str {
        ["routine", "output", "woke", "slept", "wake_failed"][self as usize]
    }

    /// Returns the kind that an event states, if it states one.
    pub fn of(event: &Metadata) -> Option<Self> {
        let all = [Self::Routine, Self::Output, Self::Woke, Self::Slept, Self::WakeFailed];
        all.into_iter().find(|kind| kind.name() == event.name())
    }
}
