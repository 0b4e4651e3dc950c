//! The rows that measure what the cluster costs in messages, loans and waits.

use driftgate_crdt::Limit;
use driftgate_crdt::text::Span;

use super::goal::Goal;
use super::table::{Built, LIMITS, MINUTE, Row, SECOND, Table, both, burst, load, reference};
use crate::scenario::{Load, Route, Traffic};
use crate::{Scenario, ScenarioError, Simulation};

pub(super) const ROWS: [Row; 5] = [quiet, hammer, zipf, idle, large];

const LARGE_FLEET: usize = 100;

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
            Goal::NodeMessages,
            Goal::CrossRegionBytes,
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
                .chain([Goal::NodeMessages, Goal::CrossRegionBytes])
                .collect();
            table.add(&format!("large steady {name}"), scenario, &goals);
        }
    }
    Ok(())
}
