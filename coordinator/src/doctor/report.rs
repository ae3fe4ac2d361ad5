//! The findings, printed as they come or as JSON at the end.

use serde::Serialize;
use serde_json::json;

use crate::output::print;

#[derive(Serialize)]
struct Check {
    check: String,
    ok: bool,
    problem: Option<String>,
}

pub struct Report {
    as_json: bool,
    checks: Vec<Check>,
    notes: Vec<String>,
}

impl Report {
    pub fn new(as_json: bool) -> Self {
        Self { as_json, checks: Vec::new(), notes: Vec::new() }
    }

    /// The error says what is wrong and what to change.
    pub fn check<T>(&mut self, what: &str, result: Result<T, impl std::fmt::Display>) -> Option<T> {
        let problem = result.as_ref().err().map(|error| format!("{error:#}"));
        self.print(&match &problem {
            None => format!("ok    {what}\n"),
            Some(problem) => format!("FAIL  {what}: {}\n", problem.replace(char::is_control, " ")),
        });
        self.checks.push(Check { check: what.to_owned(), ok: problem.is_none(), problem });
        result.ok()
    }

    pub(super) fn note(&mut self, text: &str) {
        self.print(&format!("note  {text}\n"));
        self.notes.push(text.to_owned());
    }

    fn print(&self, line: &str) {
        if !self.as_json {
            let _ = print(line);
        }
    }

    pub fn conclude(self) -> anyhow::Result<()> {
        let failures = self.checks.iter().filter(|check| !check.ok).count();
        if self.as_json {
            let report = json!({"ok": failures == 0, "checks": self.checks, "notes": self.notes});
            print(&format!("{report}\n"))?;
        }
        anyhow::ensure!(failures == 0, "{failures} of the checks failed");
        Ok(())
    }
}

pub(super) fn require(holds: bool, problem: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem.to_owned()) }
}
