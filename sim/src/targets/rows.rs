//! The rows of the accuracy and cost tables.

use std::sync::Arc;
use std::time::Duration;

use driftgate_crdt::text::{Percent, Span};
use driftgate_crdt::{Algorithm, Limit, OnPartition, Overshoot, PolicySpec, Settings};

use super::goal::Goal;
use super::{Case, Options};
use crate::check::{Charge, Outcome, Request};
use crate::scenario::{Arrivals, Fault, FaultKind, Link, Load, Region, Route, Traffic};
use crate::{Scenario, ScenarioError, Simulation};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

/// Each limit, with its burst.
const LIMITS: [(Limit, u64); 4] = [
    (Limit::new(1000, SECOND), 1000),
    (Limit::new(100, SECOND), 100),
    (Limit::new(600, MINUTE), 100),
    (Limit::new(5, MINUTE), 5),
];

const LARGE_FLEET: usize = 100;

type Built = Result<(), ScenarioError>;

pub(super) fn all(options: &Options) -> Result<Vec<Case>, ScenarioError> {
    let rows: [fn(&mut Table<'_>) -> Built; 15] = [
        hold,
        burst_everywhere,
        overload,
        partition,
        steady,
        one_burst,
        drain,
        loss,
        failover,
        traces,
        quiet,
        hammer,
        zipf,
        idle,
        large,
    ];
    let mut cases = Vec::new();
    for row in rows {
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
fn reference(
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
struct Table<'a> {
    options: &'a Options,
    base: Scenario,
    limit: Limit,
    burst: u64,
    cases: &'a mut Vec<Case>,
}

impl Table<'_> {
    fn duration(&self) -> Duration {
        self.base.duration.unwrap_or_default().0
    }

    fn with(&self, traffic: Traffic) -> Scenario {
        Scenario {
            traffic: vec![traffic],
            ..self.base.clone()
        }
    }

    fn add(&mut self, name: &str, scenario: Scenario, goals: &[Goal]) {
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
    fn add_both(&mut self, name: &str, scenario: Scenario, goals: &[Goal]) {
        for scenario in both(scenario) {
            self.add(name, scenario, goals);
        }
    }

    /// The last region, which is the furthest from the others in the reference fleet.
    fn far_region(&self) -> Vec<String> {
        Vec::from_iter(self.base.regions.last().map(|region| region.name.clone()))
    }

    fn far_node(&self) -> Vec<String> {
        vec![format!("{}-0", self.far_region()[0])]
    }

    /// What is cut off or dies: a region, or a node if there is only one region.
    fn victims(&self) -> Vec<String> {
        if self.base.regions.len() > 1 {
            self.far_region()
        } else {
            self.far_node()
        }
    }

    /// This share of the limit: spread, on one node, and moving between regions.
    fn placements(&self, share: f64) -> [(&'static str, Traffic); 3] {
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

fn both(scenario: Scenario) -> [Scenario; 2] {
    let mut poisson = scenario.clone();
    poisson.traffic[0].arrivals = Arrivals::Poisson;
    [scenario, poisson]
}

fn load(share: f64) -> Traffic {
    Traffic {
        rate: Some(Load::of_limit(share)),
        ..Traffic::default()
    }
}

fn burst(size: u64, at: Duration, nodes: Vec<String>) -> Traffic {
    Traffic {
        burst: Some(size),
        at: Span(at),
        nodes,
        ..Traffic::default()
    }
}

fn hold(table: &mut Table<'_>) -> Built {
    use FaultKind::*;
    let tenth = table.duration() / 10;
    let fault =
        |kind, nodes, at: u32, until: u32| Fault::new(kind, nodes, tenth * at, Some(tenth * until));
    let mut faults = vec![
        fault(Partition, table.victims(), 1, 4),
        Fault {
            loss: Some(Percent::from_fraction(0.3)),
            ..fault(Loss, Vec::new(), 3, 6)
        },
        Fault {
            delay: Some(Span(SECOND)),
            ..fault(Reorder, table.far_node(), 5, 7)
        },
        Fault {
            duplicate: Some(Percent::from_fraction(0.3)),
            ..fault(Duplicate, Vec::new(), 0, 9)
        },
        fault(Pause, table.far_node(), 7, 8),
    ];
    for name in ["network", "crash"] {
        for dial in [0.1, 0.0] {
            let mut scenario = Scenario {
                faults: faults.clone(),
                ..table.with(load(3.0))
            };
            scenario.traffic.push(Traffic {
                every: Some(Span(tenth)),
                ..burst(table.burst * 2, tenth / 2, Vec::new())
            });
            scenario.cluster.on_partition = Some(OnPartition::Hold);
            let dial = Overshoot::Percent(Percent::from_fraction(dial));
            scenario.policies[0].overshoot = dial;
            table.add_both(
                &format!("hold {name} dial={dial}"),
                scenario,
                &[Goal::Bound],
            );
        }
        faults.push(fault(Crash, vec!["us-0".to_owned()], 2, 5));
    }
    Ok(())
}

fn burst_everywhere(table: &mut Table<'_>) -> Built {
    let size = table.burst * table.options.nodes as u64;
    let scenario = Scenario {
        duration: Some(Span(MINUTE)),
        ..table.with(burst(size, SECOND, Vec::new()))
    };
    table.add("burst-everywhere", scenario, &[Goal::Overshoot(10.0)]);
    Ok(())
}

fn overload(table: &mut Table<'_>) -> Built {
    for (name, traffic) in table.placements(10.0).into_iter().take(2) {
        let goals = [
            Goal::Overshoot(10.0),
            Goal::Shortfall(0.5),
            Goal::Waits(None),
        ];
        table.add_both(&format!("overload {name}"), table.with(traffic), &goals);
    }
    Ok(())
}

fn partition(table: &mut Table<'_>) -> Built {
    for mode in [OnPartition::Majority, OnPartition::Hold, OnPartition::Open] {
        let mut scenario = table.with(load(10.0));
        let during = (table.duration() / 12, table.duration() * 10 / 12);
        scenario.faults = vec![Fault::new(
            FaultKind::Partition,
            table.victims(),
            during.0,
            Some(during.1),
        )];
        scenario.cluster.on_partition = Some(mode);
        table.add_both(&format!("partition {mode}"), scenario, &[Goal::Bound]);
    }
    Ok(())
}

fn steady(table: &mut Table<'_>) -> Built {
    let waits = (table.limit.per_second() >= 100.0).then_some(2.0);
    for (name, traffic) in table.placements(0.8) {
        table.add_both(
            &format!("steady {name}"),
            table.with(traffic),
            &[Goal::Shortfall(0.1), Goal::Waits(waits)],
        );
    }
    Ok(())
}

fn one_burst(table: &mut Table<'_>) -> Built {
    let delays = table.base.links.iter().filter_map(|link| link.delay);
    let longest = delays.max().unwrap_or(table.base.network.delay).0;
    let goals = [Goal::Shortfall(0.0), Goal::LongestWait(longest * 22 / 10)];
    for region in table.base.regions.clone() {
        let node = format!("{}-0", region.name);
        let scenario = Scenario {
            duration: Some(Span(MINUTE)),
            ..table.with(burst(table.burst, SECOND, vec![node.clone()]))
        };
        table.add(&format!("one-burst {node}"), scenario, &goals);
    }
    Ok(())
}

fn drain(table: &mut Table<'_>) -> Built {
    let end = table.duration();
    for share in [0.5, 0.8] {
        for (name, nodes) in [
            ("one-node", table.far_node()),
            ("one-region", table.far_region()),
        ] {
            for steady in both(table.with(Traffic {
                nodes: nodes.clone(),
                ..load(share)
            })) {
                let left = central_level(&steady, end)?;
                for (place, nodes) in [("there", nodes.clone()), ("spread", Vec::new())] {
                    let mut scenario = steady.clone();
                    scenario.traffic.push(burst(left, end, nodes));
                    if left > 0 {
                        let name = format!("drain {}% {name} then-{place}", share * 100.0);
                        table.add(&name, scenario, &[Goal::BurstRefused(1.0)]);
                    }
                }
            }
        }
    }
    Ok(())
}

/// The whole tokens that one central limiter has left after a scenario's traffic.
fn central_level(scenario: &Scenario, at: Duration) -> Result<u64, ScenarioError> {
    let simulation = Simulation::new(scenario)?;
    let (mut checker, rules) = simulation.checker();
    let (rule, mut key) = (rules[0].usual(), Default::default());
    for arrival in simulation.arrivals() {
        key = arrival.key;
        let pending = checker.arrive(&Request::new(
            arrival.time,
            &[Charge {
                rule,
                key: &key,
                cost: 1,
            }],
        ));
        let outcome = Outcome::at(arrival.time, pending.central());
        checker.decide(pending, outcome);
    }
    Ok(checker.level(rule, &key, at) as u64)
}

fn loss(table: &mut Table<'_>) -> Built {
    for (name, traffic) in table.placements(0.8) {
        let mut scenario = table.with(traffic);
        scenario.network.loss = Percent::from_fraction(0.3);
        table.add_both(
            &format!("loss {name}"),
            scenario,
            &[Goal::Shortfall(2.0), Goal::Waits(None)],
        );
    }
    Ok(())
}

fn failover(table: &mut Table<'_>) -> Built {
    let settings = Settings::default();
    let goals = [
        Goal::Recovery(settings.failover_after + 2 * settings.drift_window),
        Goal::Bound,
    ];
    let mut scenario = table.with(load(2.0));
    scenario.faults = vec![Fault::new(
        FaultKind::Failover,
        table.victims(),
        table.duration() / 4,
        None,
    )];
    table.add_both("failover", scenario, &goals);
    Ok(())
}

fn traces(table: &mut Table<'_>) -> Built {
    for (name, trace) in &table.options.traces {
        for (routing, route) in [("sticky", Route::Sticky), ("spread", Route::Even)] {
            let traffic = Traffic {
                trace: Some(name.into()),
                loaded: Some(Arc::clone(trace)),
                route,
                ..Traffic::default()
            };
            let scenario = Scenario {
                duration: None,
                ..table.with(traffic)
            };
            table.add(
                &format!("trace {routing} {name}"),
                scenario,
                &[Goal::Shortfall(0.1), Goal::Differing],
            );
        }
    }
    Ok(())
}

/// How many nodes hold each key.
fn holders(scenario: &Scenario) -> Result<usize, ScenarioError> {
    let simulation = Simulation::new(scenario)?;
    Ok(simulation.policies()[0]
        .quota()
        .holders(simulation.nodes().len()))
}

fn quiet(table: &mut Table<'_>) -> Built {
    // A node that holds no share must borrow, however little it spends.
    if holders(&table.base)? == table.options.nodes {
        let one_node = Traffic {
            nodes: table.far_node(),
            ..load(0.3 / table.options.nodes as f64)
        };
        for (name, traffic) in [("spread", load(0.3)), ("one-node", one_node)] {
            table.add_both(
                &format!("quiet {name}"),
                table.with(traffic),
                &[Goal::Waits(Some(0.0)), Goal::NoLoans],
            );
        }
    }
    Ok(())
}

fn hammer(table: &mut Table<'_>) -> Built {
    // Five million requests are enough to tell.
    let duration = Some(Span(
        table
            .duration()
            .min(SECOND.mul_f64(5000.0 / table.limit.per_second())),
    ));
    for (name, traffic) in table.placements(1000.0).into_iter().take(2) {
        for scenario in both(Scenario {
            duration,
            ..table.with(traffic)
        }) {
            let mut milder = Box::new(scenario.clone());
            milder.traffic[0].rate = Some(Load::of_limit(10.0));
            let goal = Goal::ChatterOver(milder, "messages over those at 10× the limit", 2.0);
            table.add(&format!("hammer {name}"), scenario, &[goal]);
        }
    }
    Ok(())
}

fn zipf(table: &mut Table<'_>) -> Built {
    for (name, route) in [("spread", Route::Even), ("sticky", Route::Sticky)] {
        let rate = Some(Load::Requests(Limit::new(10_000, SECOND)));
        let traffic = Traffic {
            rate,
            keys: Some(10_000),
            zipf: Some(1.0),
            route,
            ..Traffic::default()
        };
        let scenario = Scenario {
            duration: Some(Span(MINUTE)),
            ..table.with(traffic)
        };
        let goals = [
            Goal::MessagesPerRequest(0.1),
            Goal::BytesPerRequest(100.0),
            Goal::Waits(None),
        ];
        table.add_both(&format!("zipf {name}"), scenario, &goals);
    }
    Ok(())
}

fn idle(table: &mut Table<'_>) -> Built {
    if table.limit == LIMITS[0].0 {
        table.add("idle", table.base.clone(), &[Goal::Heartbeats]);
    }
    Ok(())
}

fn large(table: &mut Table<'_>) -> Built {
    // Ten minutes at most: a hundred nodes send ten thousand heartbeats a second.
    let duration = Some(Span(table.duration().min(10 * MINUTE)));
    let fleet = Scenario {
        duration,
        ..reference(table.options, LARGE_FLEET, table.limit, table.burst)?
    };
    let with = |traffic| Scenario {
        traffic: vec![traffic],
        ..fleet.clone()
    };

    let everywhere = with(burst(table.burst * LARGE_FLEET as u64, SECOND, Vec::new()));
    table.add(
        "large burst-everywhere",
        Scenario {
            duration: Some(Span(MINUTE / 6)),
            ..everywhere
        },
        &[Goal::Overshoot(10.0)],
    );
    for (name, traffic) in table.placements(10.0).into_iter().take(2) {
        let goals = [
            Goal::Overshoot(10.0),
            Goal::Shortfall(0.5),
            Goal::Waits(None),
        ];
        table.add_both(&format!("large overload {name}"), with(traffic), &goals);
    }
    let growth = LARGE_FLEET as f64 / table.options.nodes as f64;
    let far_waits = (holders(&fleet)? > 1).then_some(Goal::FarWaits(2.0));
    for (name, traffic) in table.placements(0.8).into_iter().take(2) {
        for scenario in both(with(traffic)) {
            let smaller = Box::new(Scenario {
                duration,
                ..table.with(scenario.traffic[0].clone())
            });
            let chatter = (growth > 1.0).then_some(Goal::ChatterOver(
                smaller,
                "a node's messages grow",
                growth,
            ));
            let goals: Vec<_> = [Some(Goal::Shortfall(0.1)), far_waits.clone(), chatter]
                .into_iter()
                .flatten()
                .collect();
            table.add(&format!("large steady {name}"), scenario, &goals);
        }
    }
    Ok(())
}
