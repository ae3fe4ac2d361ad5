//! This module collects the results of the doctor's checks. It prints each one as it comes, or with
//! `--json` all of them at the end.

use rouse_system::print;
use serde::Serialize;
use serde_json::json;

#[derive(Serialize)]
struct CheckResult {
    check: String,
    ok: bool,
    problem: Option<String>,
}

/// The results and notes of one `rouse doctor`, in the order in which they came.
pub struct DoctorReport {
    as_json: bool,
    checks: Vec<CheckResult>,
    notes: Vec<String>,
}

impl DoctorReport {
    /// Starts an empty report. With `as_json`, nothing is printed until [`Self::conclude`].
    pub fn new(as_json: bool) -> Self {
        Self { as_json, checks: Vec::new(), notes: Vec::new() }
    }

    /// Records the result of the check named `what`, and returns its value if it passed. The error
    /// should say what is wrong and what to change.
    pub fn check<T>(&mut self, what: &str, result: Result<T, impl std::fmt::Display>) -> Option<T> {
        let problem = result.as_ref().err().map(|error| format!("{error:#}"));
        self.print(&match &problem {
            None => format!("ok    {what}\n"),
            Some(problem) => format!("FAIL  {what}: {}\n", problem.replace(char::is_control, " ")),
        });
        self.checks.push(CheckResult { check: what.to_owned(), ok: problem.is_none(), problem });
        result.ok()
    }

    /// Records a remark that is neither a pass nor a failure.
    pub(super) fn note(&mut self, text: &str) {
        self.print(&format!("note  {text}\n"));
        self.notes.push(text.to_owned());
    }

    fn print(&self, line: &str) {
        if !self.as_json {
            let _ = print(line);
        }
    }

    /// Prints the JSON, if that was asked for, and returns an error if any check failed.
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

/// Turns a condition into a check's result, with `problem` as the error if it is false.
pub(super) fn require(holds: bool, problem: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem.to_owned()) }
}
