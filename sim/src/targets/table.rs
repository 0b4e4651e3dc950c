//! Builds every case: each row at each limit, on the reference fleet.

use std::time::Duration;

use driftgate_crdt::text::Span;
use driftgate_crdt::{Algorithm, Limit, PolicySpec};

use super::goal::Goal;
use super::{Case, Options, accuracy, cost};
use crate::scenario::{Arrivals, Link, Load, Region, Route, Traffic};
use crate::{Scenario, ScenarioError, Simulation};

pub(super) const SECOND: Duration = Duration::from_secs(1);
pub(super) const MINUTE: Duration = Duration::from_secs(60);

/// Each limit, with its burst.
pub(super) const LIMITS: [(Limit, u64); 4] = [
    (Limit::new(1000, SECOND), 1000),
    (Limit::new(100, SECOND), 100),
    (Limit::new(600, MINUTE), 100),
    (Limit::new(5, MINUTE), 5),
];

pub(super) type Built = Result<(), ScenarioError>;

/// Adds the cases of one row at one limit.
pub(super) type Row = fn(&mut Table<'_>) -> Built;

pub(super) fn all(options: &Options) -> Result<Vec<Case>, ScenarioError> {
    let mut cases = Vec::new();
    for row in accuracy::ROWS.into_iter().chain(cost::ROWS) {
        for (limit, burst) in LIMITS {
            let base = reference(options, options.nodes, limit, burst)?;
            let burst = Simulation::new(&base)?.policies()[0].quota().burst();
            row(&mut Table {
                options,
                base,
                limit,
                burst,
                cases: &mut cases,
            })?;
        }
    }
    Ok(cases)
}

/// The fleet with one policy, for a minute or for 500 tokens of refill.
pub(super) fn reference(
    options: &Options,
    nodes: usize,
    limit: Limit,
    burst: u64,
) -> Result<Scenario, ScenarioError> {
    let regions = (1..=options.delays.len() + 1)
        .find(|regions| regions * (regions - 1) / 2 == options.delays.len())
        .ok_or_else(|| {
            ScenarioError::new(
                "give one delay for each pair of regions: 1 for two, 3 for three, 6 for four",
            )
        })?
        .min(nodes);
    if options.algorithm == Algorithm::Concurrency || nodes < 2 {
        return Err(ScenarioError::new(
            "the targets are for rates, not concurrency, and for at least 2 nodes",
        ));
    }
    let name = |region: usize| {
        ["us", "eu", "ap"]
            .get(region)
            .map_or(format!("r{region}"), |name| (*name).to_owned())
    };
    let pairs = (0..regions).flat_map(|b| (0..b).map(move |a| vec![name(a), name(b)]));
    let policy = PolicySpec {
        algorithm: options.algorithm,
        burst: options.algorithm.is_bucket().then_some(burst),
        ..PolicySpec::new("api", limit)
    };
    Ok(Scenario {
        seed: options.seed,
        duration: Some(Span(MINUTE.max(limit.period * 500 / limit.count as u32))),
        regions: (0..regions)
            .map(|region| Region {
                name: name(region),
                nodes: (nodes - region).div_ceil(regions),
            })
            .collect(),
        links: (pairs.zip(&options.delays))
            .map(|(between, &delay)| Link {
                between,
                delay: Some(Span(delay)),
                ..Link::default()
            })
            .collect(),
        policies: vec![policy],
        ..Scenario::default()
    })
}

/// The cases of one row at one limit.
pub(super) struct Table<'a> {
    pub options: &'a Options,
    pub base: Scenario,
    pub limit: Limit,
    pub burst: u64,
    cases: &'a mut Vec<Case>,
}

impl Table<'_> {
    pub fn duration(&self) -> Duration {
        self.base.duration.unwrap_or_default().0
    }

    pub fn with(&self, traffic: Traffic) -> Scenario {
        Scenario {
            traffic: vec![traffic],
            ..self.base.clone()
        }
    }

    pub fn add(&mut self, name: &str, scenario: Scenario, goals: &[Goal]) {
        let arrivals = match scenario.traffic.first() {
            Some(Traffic {
                arrivals: Arrivals::Poisson,
                ..
            }) => " poisson",
            Some(Traffic { rate: Some(_), .. }) => " even",
            _ => "",
        };
        let name = format!("{name} {}{arrivals}", self.limit);
        self.cases.push(Case {
            name,
            scenario,
            goals: goals.to_vec(),
        });
    }

    /// Adds a case with even arrivals, and again with Poisson arrivals.
    pub fn add_both(&mut self, name: &str, scenario: Scenario, goals: &[Goal]) {
        for scenario in both(scenario) {
            self.add(name, scenario, goals);
        }
    }

    /// The last region, which is the furthest from the others in the reference fleet.
    pub fn far_region(&self) -> Vec<String> {
        Vec::from_iter(self.base.regions.last().map(|region| region.name.clone()))
    }

    pub fn far_node(&self) -> Vec<String> {
        vec![format!("{}-0", self.far_region()[0])]
    }

    /// What is cut off or dies: a region, or a node if there is only one region.
    pub fn victims(&self) -> Vec<String> {
        if self.base.regions.len() > 1 {
            self.far_region()
        } else {
            self.far_node()
        }
    }

    /// This share of the limit: spread, on one node, and moving between regions.
    pub fn placements(&self, share: f64) -> [(&'static str, Traffic); 3] {
        [
            ("spread", load(share)),
            (
                "one-node",
                Traffic {
                    nodes: self.far_node(),
                    ..load(share)
                },
            ),
            (
                "moving",
                Traffic {
                    route: Route::Moving,
                    ..load(share)
                },
            ),
        ]
    }
}

pub(super) fn both(scenario: Scenario) -> [Scenario; 2] {
    let mut poisson = scenario.clone();
    poisson.traffic[0].arrivals = Arrivals::Poisson;
    [scenario, poisson]
}

pub(super) fn load(share: f64) -> Traffic {
    Traffic {
        rate: Some(Load::of_limit(share)),
        ..Traffic::default()
    }
}

pub(super) fn burst(size: u64, at: Duration, nodes: Vec<String>) -> Traffic {
    Traffic {
        burst: Some(size),
        at: Span(at),
        nodes,
        ..Traffic::default()
    }
}
