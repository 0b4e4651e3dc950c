//! What the probe found.

use std::fmt;

use serde::Serialize;

#[derive(Serialize)]
pub struct Report {
    pub requests: u32,
    pub max_requests: u32,
    pub checks: Vec<Check>,
}

#[derive(Serialize)]
pub struct Check {
    /// Stable, for scripts.
    name: &'static str,
    result: Finding,
    /// Text from the server appears only in escaped form, since this goes to a terminal.
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Finding {
    Pass,
    Fail,
    Skip,
}

impl Check {
    /// A check that passed or failed, with what was seen either way.
    pub fn new(name: &'static str, seen: Result<String, String>) -> Self {
        let (result, detail) = match seen {
            Ok(detail) => (Finding::Pass, detail),
            Err(detail) => (Finding::Fail, detail),
        };
        Self {
            name,
            result,
            detail,
        }
    }

    /// A check that could not be made.
    pub fn skipped(name: &'static str, why: impl Into<String>) -> Self {
        Self {
            name,
            result: Finding::Skip,
            detail: why.into(),
        }
    }
}

impl Report {
    pub fn failures(&self) -> usize {
        self.count(Finding::Fail)
    }

    fn count(&self, finding: Finding) -> usize {
        let found = |check: &&Check| check.result == finding;
        self.checks.iter().filter(found).count()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for check in &self.checks {
            let result = match check.result {
                Finding::Pass => "ok",
                Finding::Fail => "FAIL",
                Finding::Skip => "skip",
            };
            writeln!(f, "{result:<5} {:<17} {}", check.name, check.detail)?;
        }
        write!(
            f,
            "\n{} passed, {} failed, {} skipped; sent {} of at most {} requests",
            self.count(Finding::Pass),
            self.failures(),
            self.count(Finding::Skip),
            self.requests,
            self.max_requests,
        )
    }
}
