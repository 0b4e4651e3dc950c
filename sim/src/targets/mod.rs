//! The accuracy and cost that Driftgate aims for, as scenarios that anyone can run.

mod accuracy;
mod cost;
mod goal;
mod table;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use driftgate_crdt::Algorithm;
use serde::Serialize;

pub use self::goal::Measure;
use self::goal::{Goal, Watch};
use crate::trace::Trace;
use crate::{Cluster, Scenario, ScenarioError, Simulation};

/// The fleet and the rest that the targets are measured on. The default is the reference fleet.
#[derive(Clone, Debug)]
pub struct Options {
    /// The seed of every case.
    pub seed: u64,
    /// How many nodes there are. They are dealt evenly to the regions.
    pub nodes: usize,
    /// The one-way delays between regions: first to second, then first and second to third, and
    /// so on. Their number gives the number of regions.
    pub delays: Vec<Duration>,
    /// The algorithm of every policy.
    pub algorithm: Algorithm,
    /// Real traces, by name.
    pub traces: Vec<(String, Arc<Trace>)>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            seed: 1,
            nodes: 9,
            delays: [40, 75, 110].map(Duration::from_millis).into(),
            algorithm: Algorithm::TokenBucket,
            traces: Vec::new(),
        }
    }
}

impl Options {
    /// Every case of every row.
    pub fn cases(&self) -> Result<Vec<Case>, ScenarioError> {
        table::all(self)
    }
}

/// One row of the targets, at one limit and with one kind of traffic.
#[derive(Clone, Debug)]
pub struct Case {
    name: String,
    scenario: Scenario,
    goals: Vec<Goal>,
}

impl Case {
    /// Its words: the row, the variant, the limit and the kind of arrivals.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The first of them.
    pub fn row(&self) -> &str {
        self.name.split(' ').next().unwrap_or_default()
    }

    /// Whether its name has every one of these words.
    pub fn matches(&self, words: &[impl AsRef<str>]) -> bool {
        let has = |word: &str| {
            self.name
                .split(' ')
                .any(|own| own.eq_ignore_ascii_case(word))
        };
        words
            .iter()
            .flat_map(|words| words.as_ref().split_whitespace())
            .all(has)
    }

    /// What it runs.
    pub fn scenario(&self) -> &Scenario {
        &self.scenario
    }

    /// Runs it.
    pub fn measure(&self) -> Result<Finding, ScenarioError> {
        let simulation = Simulation::new(&self.scenario)?;
        let mut cluster = Cluster::new(&simulation);
        let mut watch = Watch::new(&simulation);
        let summary = simulation.run_on(&mut cluster, |decided| watch.observe(decided));
        let mut measures = Vec::new();
        for goal in &self.goals {
            measures.push(goal.measure(&summary, &watch, &cluster)?);
        }
        Ok(Finding {
            name: self.name.clone(),
            met: summary.within_bound() && measures.iter().all(Measure::is_met),
            within_bound: summary.within_bound(),
            measures,
        })
    }
}

/// What a case measured.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    /// The case's name.
    pub name: String,
    /// Whether it kept the bound and met all of its targets.
    pub met: bool,
    /// Whether it kept the bound.
    pub within_bound: bool,
    /// Its figures, each with its target.
    pub measures: Vec<Measure>,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:4} {:48}",
            if self.met { "ok" } else { "MISS" },
            self.name
        )?;
        for (index, measure) in self.measures.iter().enumerate() {
            write!(f, "{}{measure}", if index == 0 { " " } else { "; " })?;
        }
        if !self.within_bound {
            f.write_str("; THE BOUND BROKE")?;
        }
        Ok(())
    }
}
