//! Checks of a deployment. They use the code that `rouse serve` does, so they fail where it would.

pub mod backend;
pub mod valkey;

use std::time::Duration;

use rouse_proto::ActorId;

use crate::{cli::print, lease::Claim};

#[derive(Default)]
pub struct Report {
    failures: usize,
}

impl Report {
    /// Prints one line. The error says what is wrong and what to change.
    fn check<T>(&mut self, what: &str, result: Result<T, impl std::fmt::Display>) -> Option<T> {
        let line = match &result {
            Ok(_) => format!("ok    {what}\n"),
            Err(problem) => {
                self.failures += 1;
                format!("FAIL  {what}: {}\n", problem.to_string().replace(char::is_control, " "))
            }
        };
        let _ = print(&line);
        result.ok()
    }

    fn note(&self, text: &str) {
        let _ = print(&format!("note  {text}\n"));
    }

    pub fn conclude(self) -> anyhow::Result<()> {
        anyhow::ensure!(self.failures == 0, "{} of the checks failed", self.failures);
        Ok(())
    }
}

fn unused_actor() -> ActorId {
    let name = format!("probe-{:016x}", fastrand::u64(..));
    ActorId::from_parts(Some("rouse-doctor"), &name).expect("both parts are DNS labels")
}

fn claim(actor: &ActorId) -> Claim {
    Claim {
        actor: actor.clone(),
        owner: format!("{:032x}", fastrand::u128(..)),
        node: "rouse doctor".into(),
        ttl: Duration::from_secs(2),
    }
}

fn require(holds: bool, problem: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem.to_owned()) }
}
