//! This module reads the keys `busy` and `busy_if`, which say how an actor is asked whether it has
//! work in the background. The backends' `busy` module does the asking.

use crate::{ActorKeys, ActorSpec, Words, values};

/// How an actor is asked whether it is busy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BusyCheck {
    /// The actor is not asked, as `busy: none` says.
    None,
    /// The actor is busy while this command exits with 0.
    Command(Words),
    /// The actor is asked with an HTTP GET.
    Http(HttpBusyCheck),
}

/// A question that goes to the actor's own address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpBusyCheck {
    /// The path to GET, with any query.
    pub path: String,
    /// Text that makes a 2xx answer mean busy, if the answer holds it.
    pub busy_if: Option<String>,
}

impl BusyCheck {
    /// Reads the value of `busy`, which is a command unless it is `none` or starts like a URL. The
    /// error says what to write instead.
    pub(crate) fn parse(busy: &Words, busy_if: Option<&String>) -> Result<Self, &'static str> {
        let Words::One(text) = busy else { return Ok(Self::Command(busy.clone())) };
        let text = text.trim();
        let scheme = text.split(':').next().unwrap_or_default().to_lowercase();
        match scheme.as_str() {
            _ if text == "none" => Ok(Self::None),
            "exec" => Err("write the command alone, without exec:"),
            "http" | "https" => {
                let path = values::busy_path(text)?;
                Ok(Self::Http(HttpBusyCheck { path, busy_if: busy_if.cloned() }))
            }
            _ => Ok(Self::Command(busy.clone())),
        }
    }
}

impl ActorKeys {
    /// Returns whether `busy` is given here as a command.
    pub(crate) fn has_busy_command(&self) -> bool {
        let check = self.busy.as_ref().map(|busy| BusyCheck::parse(busy, None));
        matches!(check, Some(Ok(BusyCheck::Command(_))))
    }
}

impl ActorSpec {
    /// Returns how the actor is asked whether it is busy, or `None` if no key says.
    pub fn busy(&self) -> Option<BusyCheck> {
        BusyCheck::parse(self.key(|keys| &keys.busy)?, self.key(|keys| &keys.busy_if)).ok()
    }
}
