//! What a case measures, and what it aims for.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use crate::check::Tally;
use crate::{Cluster, Decided, Scenario, ScenarioError, Simulation, Summary};

/// A figure beside its target.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Measure {
    /// What it is.
    pub name: &'static str,
    /// What was measured.
    pub value: f64,
    /// The most that it should be, unless it is only reported.
    pub target: Option<f64>,
    /// The unit of both.
    pub unit: &'static str,
}

impl Measure {
    /// Whether it is within its target.
    pub fn is_met(&self) -> bool {
        // 10 tokens in 100 must count as 10%, whichever way the division rounded.
        self.target.is_none_or(|target| self.value <= target + 1e-9)
    }
}

impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, unit, .. } = self;
        let round = |value: f64| (value * 1e3).round() / 1e3;
        write!(f, "{name} {}{unit}", round(self.value))?;
        match self.target.map(round) {
            Some(target) if self.is_met() => write!(f, " ≤ {target}{unit}"),
            Some(target) => write!(f, " > {target}{unit} MISSED"),
            None => Ok(()),
        }
    }
}

/// A target. Bare numbers are percentages.
#[derive(Clone, Debug)]
pub(super) enum Goal {
    /// Overshoot, against the scenario's documented bound.
    Bound,
    Overshoot(f64),
    Shortfall(f64),
    Waits(Option<f64>),
    /// Checks that waited as long as a round trip to another region.
    FarWaits(f64),
    LongestWait(Duration),
    /// How much of the last stream was refused.
    BurstRefused(f64),
    /// How soon after the first fault the cluster stopped falling behind the central limiter.
    Recovery(Duration),
    Differing,
    NoLoans,
    MessagesPerRequest(f64),
    BytesPerRequest(f64),
    /// The messages of a node, as a multiple of those in another scenario.
    ChatterOver(Box<Scenario>, &'static str, f64),
    NodeMessages,
    CrossRegionBytes,
    Heartbeats,
}

impl Goal {
    pub fn measure(
        &self,
        summary: &Summary,
        watch: &Watch,
        cluster: &Cluster<'_>,
    ) -> Result<Measure, ScenarioError> {
        let Summary {
            measures, chatter, ..
        } = summary;
        let percent = |part: u64, all: u64| 100.0 * part as f64 / all.max(1) as f64;
        let (name, value, target, unit) = match *self {
            Self::Bound => (
                "overshoot",
                measures.overshoot() * 100.0,
                Some(measures.rules[0].bound * 100.0),
                "%",
            ),
            Self::Overshoot(most) => ("overshoot", measures.overshoot() * 100.0, Some(most), "%"),
            Self::Shortfall(most) => ("shortfall", measures.shortfall() * 100.0, Some(most), "%"),
            Self::Waits(most) => ("waits", measures.waits.share * 100.0, most, "%"),
            Self::FarWaits(most) => (
                "waits on another region",
                percent(watch.far_waits, measures.requests.offered),
                Some(most),
                "%",
            ),
            Self::LongestWait(most) => (
                "longest wait",
                measures.waits.max_ms,
                Some(most.as_secs_f64() * 1e3),
                " ms",
            ),
            Self::BurstRefused(most) => {
                let Tally {
                    offered, admitted, ..
                } = watch.last_stream;
                (
                    "burst refused",
                    percent(offered - admitted, offered),
                    Some(most),
                    "%",
                )
            }
            Self::Recovery(most) => (
                "full rate after",
                watch.recovery(),
                Some(most.as_secs_f64()),
                " s",
            ),
            Self::Differing => {
                let differing = measures.refused_unlike_central + measures.admitted_unlike_central;
                ("decisions that differ", differing as f64, None, "")
            }
            Self::NoLoans => {
                let engines = (0..summary.nodes).filter_map(|node| cluster.engine(node));
                let loans: u64 = engines
                    .map(|(engine, now)| engine.status(now).loan_totals.lent)
                    .sum();
                ("loans", loans as f64, Some(0.0), "")
            }
            Self::MessagesPerRequest(most) => (
                "messages a request",
                chatter.messages_per_request,
                Some(most),
                "",
            ),
            Self::BytesPerRequest(most) => {
                ("bytes a request", chatter.bytes_per_request, Some(most), "")
            }
            Self::ChatterOver(ref other, name, most) => {
                let other = Simulation::new(other)?
                    .run()
                    .chatter
                    .messages_per_node_second;
                (
                    name,
                    chatter.messages_per_node_second / other.max(1e-3),
                    Some(most),
                    "×",
                )
            }
            Self::NodeMessages => (
                "messages a node-second",
                chatter.messages_per_node_second,
                None,
                "",
            ),
            Self::CrossRegionBytes => (
                "cross-region bytes a node-second",
                chatter.cross_region_bytes_per_node_second.round(),
                None,
                "",
            ),
            Self::Heartbeats => {
                let messages = chatter.sent.membership.messages + chatter.sent.limiter.messages;
                (
                    "messages a node-second",
                    messages as f64 / summary.nodes as f64 / summary.duration,
                    None,
                    "",
                )
            }
        };
        Ok(Measure {
            name,
            value,
            target,
            unit,
        })
    }
}

/// What the goals need to know of the decisions, beyond the summary.
pub(super) struct Watch {
    far: Duration,
    far_waits: u64,
    streams: usize,
    last_stream: Tally,
    first_fault: f64,
    /// The requests that the central limiter is ahead by, and each time that set a record.
    behind: i64,
    records: Vec<(Duration, i64)>,
    /// How far apart the two drift in normal service.
    noise: i64,
}

impl Watch {
    pub fn new(simulation: &Simulation) -> Self {
        let nodes = simulation.nodes();
        let pairs = (0..nodes.len()).flat_map(|a| (0..a).map(move |b| (a, b)));
        let apart = pairs.filter(|&(a, b)| nodes[a].region != nodes[b].region);
        let nearest = apart.map(|(a, b)| simulation.delay(a, b)).min();
        Self {
            // Jitter shortens a round trip by a tenth at most.
            far: nearest.map_or(Duration::MAX, |delay| delay * 18 / 10),
            far_waits: 0,
            streams: simulation.streams.len(),
            last_stream: Tally::default(),
            first_fault: simulation.faults().first().map_or(0.0, |fault| fault.at),
            behind: 0,
            records: Vec::new(),
            noise: simulation.policies()[0].quota().overshoot().ceil() as i64,
        }
    }

    pub fn observe(&mut self, decided: &Decided<'_>) {
        self.far_waits += u64::from(decided.waited() >= self.far);
        if decided.arrival.traffic + 1 == self.streams {
            self.last_stream.add(1, decided.allowed, decided.central);
        }
        self.behind += i64::from(decided.central) - i64::from(decided.allowed);
        if self.behind > self.records.last().map_or(0, |record| record.1) {
            self.records.push((decided.decided, self.behind));
        }
    }

    fn recovery(&self) -> f64 {
        let furthest = self.records.last().map_or(0, |record| record.1);
        if furthest <= self.noise {
            return 0.0;
        }
        let reached = self
            .records
            .iter()
            .find(|record| record.1 >= furthest - self.noise);
        reached.map_or(0.0, |record| {
            (record.0.as_secs_f64() - self.first_fault).max(0.0)
        })
    }
}
