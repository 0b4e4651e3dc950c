//! Scenarios in a few words.
#![allow(dead_code, reason = "each test file uses some of these")]

use std::time::Duration;

use driftgate_sim::{Cluster, Scenario, Simulation};

/// Nine nodes in three regions, 40, 75 and 110 ms apart.
pub const REFERENCE_FLEET: &str = r#"
    region = [{ name = "us", nodes = 3 }, { name = "eu", nodes = 3 }, { name = "ap", nodes = 3 }]
    link = [
        { between = ["us", "eu"], delay = "40ms" },
        { between = ["us", "ap"], delay = "75ms" },
        { between = ["eu", "ap"], delay = "110ms" },
    ]
"#;

/// This many nodes in the region `us`.
pub fn one_region(nodes: usize) -> String {
    format!("region = [{{ name = \"us\", nodes = {nodes} }}]")
}

pub fn scenario(fleet: &str, rest: &str) -> Scenario {
    Scenario::parse(&format!("{fleet}\n{rest}")).unwrap_or_else(|error| panic!("{error}"))
}

pub fn simulation(fleet: &str, rest: &str) -> Simulation {
    Simulation::new(&scenario(fleet, rest)).unwrap()
}

pub fn secs(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

/// How many of `count` requests, sent one after another to `nodes` in turn, are admitted.
pub fn admitted(
    cluster: &mut Cluster<'_>,
    nodes: &[usize],
    count: usize,
    charges: &[(&str, &str, u64)],
) -> usize {
    let turns = nodes.iter().cycle().take(count);
    turns.filter(|&&node| cluster.check(node, charges)).count()
}

/// A node's view of a key.
pub fn view(cluster: &Cluster<'_>, node: usize, policy: &str, key: &str) -> f64 {
    let (engine, now) = cluster.engine(node).unwrap();
    let policy = engine.table().policy_id(policy, None).unwrap();
    engine.table().inspect(&now, policy, key).unwrap().view
}

/// The requests admitted from one second to another.
pub fn admitted_between(simulation: &Simulation, spans: &[(f64, f64)]) -> Vec<u64> {
    let mut counts = vec![0; spans.len()];
    let summary = simulation.run_with(|decided| {
        for (count, &(from, until)) in counts.iter_mut().zip(spans) {
            *count +=
                u64::from(decided.allowed && (secs(from)..secs(until)).contains(&decided.decided));
        }
    });
    assert!(summary.within_bound(), "{summary}");
    counts
}
