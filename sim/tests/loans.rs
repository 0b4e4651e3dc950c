//! What loans cost, and how well they serve a client that keeps to its limit.

mod support;

use driftgate_sim::Cluster;
use support::*;

#[test]
fn a_client_that_comes_exactly_when_its_token_is_due_is_served_on_any_node() {
    let simulation = simulation(
        REFERENCE_FLEET,
        r#"duration = "10min"
        policy = [{ name = "api", limit = "5/min", burst = 1 }]
        traffic = [{ rate = "5/min", key = "a", nodes = ["ap-0"] }, { rate = "5/min", key = "b" }]"#,
    );
    let measures = simulation.run().measures;
    assert!(measures.waits.share > 0.5);
    assert_eq!(measures.requests.admitted, 100);
}

#[test]
fn a_lone_holder_that_has_part_of_a_token_is_not_asked_again_and_again() {
    let simulation = simulation(
        REFERENCE_FLEET,
        r#"duration = "1min"
        policy = [{ name = "api", limit = "5/min" }]
        traffic = [{ rate = "100/s", arrivals = "poisson", keys = 10 }]"#,
    );
    let summary = simulation.run();
    assert_eq!(summary.measures.shortfall(), 0.0);
    assert!(summary.chatter.messages_per_request < 0.22, "{summary}");
}

#[test]
fn holders_that_all_spend_their_own_refill_stop_asking_each_other() {
    let simulation = simulation(
        REFERENCE_FLEET,
        r#"duration = "1min"
        policy = [{ name = "api", limit = "100/s" }]
        traffic = [{ rate = "400%", arrivals = "poisson" }]"#,
    );
    let mut cluster = Cluster::new(&simulation);
    let summary = simulation.run_on(&mut cluster, |_| {});
    assert!(summary.measures.shortfall() < 0.005, "{summary}");
    let engines = (0..9).filter_map(|node| cluster.engine(node));
    let asks: u64 = engines
        .map(|(engine, now)| engine.status(now).loan_totals.asked)
        .sum();
    assert!(
        asks < 72 * 60,
        "{asks} asks: more than one a second on each link"
    );
}

#[test]
fn a_moving_client_seldom_waits_even_where_shares_are_small() {
    let simulation = simulation(
        &REFERENCE_FLEET.replace("nodes = 3", "nodes = 8"),
        r#"duration = "20s"
        policy = [{ name = "api", limit = "100/s" }]
        traffic = [{ rate = "80%", arrivals = "poisson", route = "moving" }]"#,
    );
    let summary = simulation.run();
    assert_eq!(summary.measures.shortfall(), 0.0);
    assert!(summary.measures.waits.share < 0.02, "{summary}");
}
