//! Runs a scenario's arrivals through models of the other ways to share a limit.
//!
//! The models are simple and err in their own favour. They feel the scenario's delays, lag,
//! partitions and absent nodes, but lose no message, never pause, have true clocks and keep their
//! state over a restart.

mod level;
mod model;
mod network;

use rayon::prelude::*;
use serde::Serialize;

use crate::check::Report;
use crate::scenario::{Retry, Scenario, ScenarioError};
use crate::{Simulation, Summary};

/// A way to enforce one limit on many nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Approach {
    /// The real protocol.
    Driftgate,
    /// Every check goes to one store at the best-placed node, and is refused if that is cut off.
    CentralStore,
    /// Every node enforces the whole limit alone.
    Independent,
    /// Every node enforces an equal part of the limit alone.
    EvenSplit,
    /// Every node keeps a copy of the bucket, and tells all others its spends every 100 ms.
    CounterGossip,
    /// Every node answers from a copy. Every 100 ms it sends its spends to the key's owner, and
    /// the owner sends out its level.
    OwnerNode,
}

impl Approach {
    const ALL: [Self; 6] = [
        Self::Driftgate,
        Self::CentralStore,
        Self::Independent,
        Self::EvenSplit,
        Self::CounterGossip,
        Self::OwnerNode,
    ];

    /// Its name in a table, which says so if it is a model.
    pub fn label(self) -> &'static str {
        match self {
            Self::Driftgate => "Driftgate",
            Self::CentralStore => "central store (model)",
            Self::Independent => "independent nodes (model)",
            Self::EvenSplit => "even split (model)",
            Self::CounterGossip => "counter gossip (model)",
            Self::OwnerNode => "owner node (model)",
        }
    }
}

/// How one approach did.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Row {
    /// The approach.
    pub approach: Approach,
    /// Whether the figures come from a model rather than from real code.
    pub model: bool,
    /// The requests admitted.
    pub admitted: u64,
    /// The worst overshoot of any key, as a fraction of its burst.
    pub overshoot: f64,
    /// The worst shortfall of any policy, as a fraction of what one ideal limiter admits.
    pub shortfall: f64,
    /// The fraction of checks that waited for another node.
    pub waited: f64,
    /// The 99th percentile of those waits, in milliseconds.
    pub wait_p99_ms: f64,
    /// The messages sent, divided by the requests.
    pub messages_per_request: f64,
}

impl Row {
    /// The headings of [`Self::cells`].
    pub const HEADINGS: [&str; 7] = [
        "approach",
        "admitted",
        "overshoot",
        "shortfall",
        "checks waiting",
        "p99 wait",
        "messages/request",
    ];

    fn new(approach: Approach, measures: &Report, messages: u64) -> Self {
        Self {
            approach,
            model: approach != Approach::Driftgate,
            admitted: measures.requests.admitted,
            overshoot: measures.overshoot(),
            shortfall: measures.shortfall(),
            waited: measures.waits.share,
            wait_p99_ms: measures.waits.p99_ms,
            messages_per_request: messages as f64 / measures.requests.offered.max(1) as f64,
        }
    }

    /// The row as text.
    pub fn cells(&self) -> [String; 7] {
        use crate::report::{milliseconds, percent};
        [
            self.approach.label().to_owned(),
            self.admitted.to_string(),
            percent(self.overshoot),
            percent(self.shortfall),
            percent(self.waited),
            milliseconds(self.wait_p99_ms),
            format!("{:.3}", self.messages_per_request),
        ]
    }
}

/// One row for Driftgate, then one for each model. `summary` is that of the scenario's own run.
///
/// No client retries here, in Driftgate's row either: retries follow from refusals, so they would
/// give each approach different arrivals.
pub fn compare(scenario: &Scenario, summary: &Summary) -> Result<Vec<Row>, ScenarioError> {
    let retries = scenario
        .traffic
        .iter()
        .any(|traffic| traffic.retry != Retry::default());
    let mut scenario = scenario.clone();
    for traffic in &mut scenario.traffic {
        (traffic.retry, traffic.attempts) = Default::default();
    }
    let simulation = Simulation::new(&scenario)?;
    let real = |summary: &Summary| {
        Row::new(
            Approach::Driftgate,
            &summary.measures,
            summary.chatter.sent.limiter.messages,
        )
    };
    let rows = Approach::ALL.par_iter().map(|&approach| match approach {
        Approach::Driftgate if retries => real(&simulation.run()),
        Approach::Driftgate => real(summary),
        _ => {
            let (measures, messages) = model::run(&simulation, approach);
            Row::new(approach, &measures, messages)
        }
    });
    Ok(rows.collect())
}
