//! A run's results together with `--compare`, and as the file of `--report`.

use std::fmt;
use std::path::Path;

use anyhow::Context;
use driftgate_sim::compare::Row;
use driftgate_sim::report::Report;
use driftgate_sim::{Simulation, Summary};
use serde::Serialize;

use crate::table::Table;

#[derive(Serialize)]
pub struct Results<'a> {
    #[serde(flatten)]
    pub summary: &'a Summary,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub comparison: &'a [Row],
}

impl Results<'_> {
    pub fn write_report(
        &self,
        file: &Path,
        scenario: &Path,
        simulation: &Simulation,
    ) -> anyhow::Result<()> {
        let title = scenario.file_stem().unwrap_or_default().to_string_lossy();
        let report = Report {
            title: &title,
            simulation,
            summary: self.summary,
            comparison: self.comparison,
        };
        let is_picture = file
            .extension()
            .is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
        let text = if is_picture {
            report.picture()
        } else {
            report.page()
        };
        std::fs::write(file, text).with_context(|| format!("cannot write {}", file.display()))
    }
}

impl fmt::Display for Results<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.summary.fmt(f)?;
        if !self.comparison.is_empty() {
            let rows = Table::of_figures(Row::HEADINGS, 1, self.comparison.iter().map(Row::cells));
            write!(f, "\n\nThe same arrivals, without retries:\n\n{rows}")?;
        }
        Ok(())
    }
}
