//! Gossip by way of one relay in each region.

mod support;

use driftgate_sim::{Cluster, Simulation};
use support::*;

const NODES: usize = 18;

/// Eighteen nodes, with a quota that refills too slowly to hide a spend that was missed.
fn fleet(faults: &str) -> Simulation {
    simulation(
        &REFERENCE_FLEET.replace("nodes = 3", "nodes = 6"),
        &format!(
            r#"duration = "1min"
            policy = [{{ name = "api", limit = "1000/30days" }}]
            fault = [{faults}]"#
        ),
    )
}

fn relay_of(cluster: &Cluster<'_>, node: usize) -> Option<String> {
    let (engine, now) = cluster.engine(node)?;
    engine.status(now).relay
}

/// The relays of the three regions, and a node of the first region that is not one.
fn cast() -> ([String; 3], usize) {
    let simulation = fleet("");
    let cluster = Cluster::new(&simulation);
    let relays = [0, 6, 12].map(|node| relay_of(&cluster, node).unwrap());
    let origin = usize::from(relays[0] == "us-0");
    (relays, origin)
}

/// What each running node has heard to be spent.
fn heard(cluster: &Cluster<'_>) -> Vec<u64> {
    let running = (0..NODES).filter(|&node| cluster.engine(node).is_some());
    let spent = |node| (1000.0 - view(cluster, node, "api", "k")).round() as u64;
    running.map(spent).collect()
}

fn spend(cluster: &mut Cluster<'_>, node: usize, at: f64) {
    cluster.run_until(secs(at));
    assert!(cluster.check(node, &[("api", "k", 1)]));
}

#[test]
fn a_small_cluster_has_no_relay_and_a_large_one_has_one_in_each_region() {
    let small = simulation(
        REFERENCE_FLEET,
        r#"duration = "1s"
        policy = [{ name = "api", limit = "1/s" }]"#,
    );
    assert_eq!(relay_of(&Cluster::new(&small), 0), None);

    let large = fleet("");
    let cluster = Cluster::new(&large);
    for (node, this) in large.nodes().iter().enumerate() {
        let relay = relay_of(&cluster, node).unwrap();
        assert_eq!(relay[..2], this.name[..2]);
        assert_eq!(Some(relay), relay_of(&cluster, node / 6 * 6));
    }
}

#[test]
fn a_spend_crosses_to_each_region_once_and_reaches_every_view_within_the_drift_window() {
    let (simulation, (_, origin)) = (fleet(""), cast());
    let mut cluster = Cluster::new(&simulation);
    spend(&mut cluster, origin, 1.0);
    cluster.run_until(secs(2.0));
    assert_eq!(heard(&cluster), [1; NODES]);

    cluster.run_until(secs(10.0));
    assert_eq!(cluster.sent().cross_region.messages, 2);
    let engines = (0..NODES).filter_map(|node| cluster.engine(node));
    let reported = engines.map(|(engine, now)| engine.status(now).cross_region_bytes);
    assert_eq!(reported.sum::<u64>(), cluster.sent().cross_region.bytes);
}

#[test]
fn a_spend_that_dies_with_a_relay_is_sent_again_and_another_relay_takes_over() {
    let (relays, origin) = cast();
    for relay in &relays {
        let simulation = fleet(&format!(
            r#"{{ kind = "crash", nodes = ["{relay}"], at = "5s" }}"#
        ));
        let mut cluster = Cluster::new(&simulation);
        spend(&mut cluster, origin, 4.99);
        cluster.run_until(secs(5.8));
        assert!(heard(&cluster).contains(&0), "{relay} was not on the way");
        cluster.run_until(secs(7.5));
        assert_eq!(heard(&cluster), [1; NODES - 1], "{relay}");

        // The first spend by way of the new relay shows the origin that it can stop going round.
        spend(&mut cluster, origin, 8.0);
        cluster.run_until(secs(11.0));
        assert!((0..NODES).all(|node| relay_of(&cluster, node).as_ref() != Some(relay)));
        let before = cluster.sent().cross_region.messages;
        spend(&mut cluster, origin, 11.0);
        cluster.run_until(secs(12.0));
        assert_eq!(heard(&cluster), [3; NODES - 1], "{relay}");
        assert_eq!(cluster.sent().cross_region.messages, before + 2, "{relay}");
    }
}

#[test]
fn every_spend_is_counted_once_whatever_befalls_the_relays() {
    let ([us, eu, ap], _) = cast();
    let during = r#"at = "2s", until = "8s""#;
    let faults = [
        format!(r#"{{ kind = "partition", nodes = ["{us}"], peers = ["{eu}", "{ap}"] }}"#),
        format!(
            r#"{{ kind = "partition", nodes = ["{eu}"], peers = ["eu"], direction = "out", {during} }}"#
        ),
        r#"{ kind = "partition", nodes = ["ap"], at = "2s", until = "4s" }"#.to_owned(),
        format!(r#"{{ kind = "pause", nodes = ["{eu}"], {during} }}"#),
        format!(r#"{{ kind = "leave", nodes = ["{eu}"], {during} }}"#),
        format!(r#"{{ kind = "lag", nodes = ["{us}"], delay = "700ms" }}"#),
        r#"{ kind = "loss", loss = "30%" }, { kind = "duplicate", duplicate = "50%" }"#.to_owned(),
    ];
    for fault in faults {
        let simulation = fleet(&fault);
        let mut cluster = Cluster::new(&simulation);
        let spenders = (0..NODES).filter(|&node| simulation.nodes()[node].name != eu);
        for (turn, node) in (0..51).zip(spenders.cycle()) {
            spend(&mut cluster, node, 1.0 + 0.2 * f64::from(turn));
        }
        cluster.run_until(secs(18.0));
        assert_eq!(heard(&cluster), [51; NODES], "{fault}");
    }
}
