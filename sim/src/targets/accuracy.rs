//! The rows that compare the cluster with one central limiter.

use std::sync::Arc;
use std::time::Duration;

use driftgate_crdt::text::{Percent, Span};
use driftgate_crdt::{OnPartition, Overshoot, Settings};

use super::goal::Goal;
use super::table::{Built, MINUTE, Row, SECOND, Table, both, burst, load};
use crate::check::{Charge, Outcome, Request};
use crate::scenario::{Fault, FaultKind, Route, Traffic};
use crate::{Scenario, ScenarioError, Simulation};

pub(super) const ROWS: [Row; 10] = [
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
];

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
