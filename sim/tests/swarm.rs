//! Random fleets, traffic and faults.

mod support;

use driftgate_crdt::{Engine, Flaw};
use driftgate_sim::{Cluster, swarm};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use support::*;

#[test]
fn a_fixed_set_of_seeds_keeps_the_bound_and_recovers() {
    // Each of these once found a fault.
    let found = [
        48, 63, 243, 435, 988, 996, 1271, 1379, 1414, 1453, 1757, 1835, 1903, 3325, 3417, 7811,
        9217, 11840, 12248, 12299, 18148, 22967, 26327,
    ];
    let failures: Vec<_> = (500..800)
        .chain(found)
        .filter_map(|seed| swarm::run(seed).err())
        .map(|failure| failure.to_string())
        .collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn the_bound_holds_under_random_delay_loss_duplication_reordering_and_restarts() {
    for seed in 0..60 {
        let mut rng = Pcg64Mcg::seed_from_u64(seed);
        let mut draw = |most: u32| rng.random_range(0..most);
        let (nodes, overshoot) = (2 + draw(4), draw(2) * 10);
        let restarts = seed % 2 == 1;
        let mut faults = format!(r#"{{ kind = "reorder", delay = "{}ms" }}"#, draw(1500));
        for _ in 0..if restarts { 3 } else { 0 } {
            let (node, at) = (draw(nodes), draw(12_000));
            let until = at + 1 + draw(3000);
            faults += &format!(
                r#", {{ kind = "crash", nodes = ["us-{node}"], at = "{at}ms", until = "{until}ms" }}"#
            );
        }
        let rest = format!(
            r#"seed = {seed}
            duration = "15s"
            cluster = {{ on_partition = "hold" }}
            network = {{ delay = "{}ms", jitter = "50%", loss = "{}%", duplicate = "{}%" }}
            policy = [{{ name = "api", limit = "40/{}s", overshoot = "{overshoot}%" }}]
            traffic = [
                {{ rate = "60%", arrivals = "poisson", nodes = ["us-0"] }},
                {{ burst = 80, every = "{}ms", route = "random" }},
            ]
            fault = [{faults}]"#,
            draw(150),
            draw(40),
            draw(50),
            1 + draw(4),
            500 + draw(4000),
        );
        let summary = simulation(&one_region(nodes as usize), &rest).run();
        assert!(
            summary.within_bound() && summary.measures.requests.admitted >= 40,
            "{rest}\n{summary}"
        );
        // Whatever the network does, only a restart can add to the dial.
        assert!(
            restarts || summary.measures.overshoot() <= f64::from(overshoot) / 100.0,
            "{rest}\n{summary}"
        );
    }
}

#[test]
fn the_swarm_catches_a_lender_that_frees_its_room_too_early() {
    let flawed = |engine: &mut Engine| engine.set_flaw(Some(Flaw::LenderFreesEarly));
    let mut failures = (1..=200).filter_map(|seed| swarm::run_with_engines(seed, &flawed).err());
    let failure = failures
        .find(|failure| failure.cause.starts_with("the bound broke"))
        .unwrap();
    assert!(
        failure
            .to_string()
            .ends_with(&format!("driftgate sim --swarm 1 --seed {}", failure.seed))
    );
}

#[test]
fn the_swarm_catches_a_delta_that_is_counted_twice() {
    let flawed = |engine: &mut Engine| engine.set_flaw(Some(Flaw::DeltaCountedTwice));
    let mut failures = (1..=200).filter_map(|seed| swarm::run_with_engines(seed, &flawed).err());
    assert!(failures.any(|failure| failure.cause.starts_with("views disagree")));
}

#[test]
fn a_delta_that_is_counted_twice_shows_as_shortfall() {
    let simulation = simulation(
        REFERENCE_FLEET,
        r#"duration = "20s"
        policy = [{ name = "api", limit = "100/h" }]
        traffic = [{ rate = "4/s" }]"#,
    );
    let shortfall = |flaw| {
        let flawed = move |engine: &mut Engine| engine.set_flaw(flaw);
        let mut cluster = Cluster::with_engines(&simulation, &flawed);
        simulation.run_on(&mut cluster, |_| {}).measures.shortfall()
    };
    assert_eq!(shortfall(None), 0.0);
    assert!(shortfall(Some(Flaw::DeltaCountedTwice)) > 0.1);
}
