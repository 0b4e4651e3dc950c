//! The ways in which distributed limiters are known to go wrong.

mod support;

use driftgate_crdt::{Policies, PolicySpec};
use driftgate_sim::Cluster;
use support::*;

const ALL_NINE: [usize; 9] = [0, 1, 2, 3, 4, 5, 6, 7, 8];

#[test]
fn one_of_two_simultaneous_requests_gets_the_only_token() {
    for key in 0..8 {
        let rest = format!(
            r#"duration = "5s"
            network = {{ delay = "20ms" }}
            policy = [{{ name = "api", limit = "1/30s" }}]
            traffic = [{{ burst = 2, at = "1s", key = "k{key}" }}]"#
        );
        assert_eq!(
            simulation(&one_region(2), &rest)
                .run()
                .measures
                .requests
                .admitted,
            1
        );
    }
}

#[test]
fn a_spend_beyond_what_a_peer_believed_was_left_is_still_counted() {
    let simulation = simulation(
        &one_region(2),
        r#"duration = "1min"
        network = { delay = "50ms" }
        policy = [{ name = "api", limit = "100/h", overshoot = "20%" }]"#,
    );
    let mut cluster = Cluster::new(&simulation);
    assert!(cluster.check(0, &[("api", "k", 60)]));
    assert!(cluster.check(1, &[("api", "k", 60)]));
    cluster.run_until(secs(2.0));
    for node in 0..2 {
        assert!((view(&cluster, node, "api", "k") + 20.0).abs() < 0.1);
    }
}

#[test]
fn a_delta_that_arrives_twice_is_counted_once() {
    let simulation = simulation(
        REFERENCE_FLEET,
        r#"duration = "1min"
        policy = [{ name = "api", limit = "100/day" }]
        fault = [{ kind = "duplicate", duplicate = "100%" }, { kind = "reorder", delay = "20ms" }]"#,
    );
    let mut cluster = Cluster::new(&simulation);
    assert_eq!(
        admitted(&mut cluster, &ALL_NINE, 40, &[("api", "k", 1)]),
        40
    );
    cluster.run_until(secs(10.0));
    for node in ALL_NINE {
        assert_eq!(view(&cluster, node, "api", "k").round(), 60.0);
    }
}

#[test]
fn a_full_burst_on_every_node_at_once_admits_burst_plus_overshoot_at_most() {
    for algorithm in [
        "token-bucket",
        "leaky-bucket",
        "fixed-window",
        "sliding-window",
    ] {
        let rest = format!(
            r#"duration = "5s"
            policy = [{{ name = "api", limit = "100/h", algorithm = "{algorithm}" }}]
            traffic = [{{ burst = 900, at = "1s" }}]"#
        );
        let admitted = simulation(REFERENCE_FLEET, &rest)
            .run()
            .measures
            .requests
            .admitted;
        assert!((100..=110).contains(&admitted), "{algorithm}: {admitted}");
    }
}

#[test]
fn three_a_second_on_five_nodes_is_three_a_second() {
    let simulation = simulation(
        &one_region(5),
        r#"duration = "60s"
        policy = [{ name = "api", limit = "3/s" }]
        traffic = [{ rate = "50/s" }]"#,
    );
    let admitted = admitted_between(&simulation, &[(10.0, 60.0)])[0];
    assert!((148..=152).contains(&admitted), "{admitted}");
}

#[test]
fn three_a_second_hammered_for_ten_seconds_admits_thirty_three_at_most() {
    let simulation = simulation(
        REFERENCE_FLEET,
        r#"duration = "10s"
        policy = [{ name = "api", limit = "3/s", burst = 3 }]
        traffic = [{ rate = "1000/s" }]"#,
    );
    let admitted = admitted_between(&simulation, &[(0.0, 10.0)])[0];
    assert!((31..=33).contains(&admitted), "{admitted}");
}

#[test]
fn a_client_just_under_its_limit_on_one_node_of_many_is_never_refused() {
    let simulation = simulation(
        REFERENCE_FLEET,
        r#"duration = "60s"
        policy = [{ name = "api", limit = "50/s" }]
        traffic = [{ rate = "49/s", nodes = ["ap-1"] }]"#,
    );
    assert_eq!(simulation.run().measures.requests.admitted, 49 * 60);
}

#[test]
fn service_goes_on_when_a_long_partition_heals() {
    for mode in ["majority", "hold", "open"] {
        let rest = format!(
            r#"duration = "80s"
            cluster = {{ on_partition = "{mode}" }}
            policy = [{{ name = "api", limit = "100/s" }}]
            traffic = [{{ rate = "400/s" }}]
            fault = [{{ kind = "partition", nodes = ["ap"], at = "5s", until = "65s" }}]"#
        );
        let seconds: Vec<_> = (65..79)
            .map(|second| (f64::from(second), f64::from(second + 1)))
            .collect();
        let admitted = admitted_between(&simulation(REFERENCE_FLEET, &rest), &seconds);
        assert!(
            admitted.iter().all(|&count| count >= 40),
            "{mode}: {admitted:?}"
        );
        let settled: u64 = admitted[6..].iter().sum();
        assert!((780..=820).contains(&settled), "{mode}: {admitted:?}");
    }
}

#[test]
fn what_was_spent_survives_a_restart_of_every_node_in_turn() {
    let clean = r#"{ kind = "restart", at = "5s", every = "10s" }"#.to_owned();
    let crash = |node| {
        format!(
            r#"{{ kind = "crash", nodes = ["us-{node}"], at = "{node}5s", until = "{node}6s" }}"#
        )
    };
    for faults in [clean, [0, 1, 2].map(crash).join(", ")] {
        let rest = format!(
            r#"duration = "1min"
            policy = [{{ name = "api", limit = "10/h" }}]
            fault = [{faults}]"#
        );
        let simulation = simulation(&one_region(3), &rest);
        let mut cluster = Cluster::new(&simulation);
        assert_eq!(admitted(&mut cluster, &[0, 1, 2], 4, &[("api", "k", 1)]), 4);
        cluster.run_until(secs(40.0));
        let mut more = 0;
        for turn in 0..15 {
            more += admitted(&mut cluster, &[turn % 3], 1, &[("api", "k", 1)]);
            cluster.run_until(cluster.now() + secs(1.0));
        }
        assert_eq!(more, 6, "{faults}");
    }
}

#[test]
fn a_restarted_node_counts_the_spends_of_far_regions_once() {
    let simulation = simulation(
        REFERENCE_FLEET,
        r#"duration = "1min"
        policy = [{ name = "api", limit = "1000/30days" }]
        fault = [{ kind = "leave", nodes = ["ap-2"], at = "1s", until = "3s" }]"#,
    );
    let mut cluster = Cluster::new(&simulation);
    let charges = [("api", "k", 1)];
    assert_eq!(admitted(&mut cluster, &ALL_NINE[..8], 80, &charges), 80);
    cluster.run_until(secs(10.0));
    assert_eq!(view(&cluster, 8, "api", "k").round(), 920.0);
}

#[test]
fn messages_and_memory_return_to_normal_after_thousands_of_restarts() {
    let simulation = simulation(
        &one_region(3),
        r#"duration = "2h"
        cluster = { drift_window = "100ms", failover_after = "1s", forget_after = "10s" }
        policy = [{ name = "fast", limit = "10/s" }]
        fault = [{ kind = "restart", at = "20s", until = "4020s", every = "2s", downtime = "100ms" }]"#,
    );
    let mut cluster = Cluster::new(&simulation);
    let mut bytes_over = |seconds: u32| {
        let before = cluster.sent();
        for _ in 0..seconds {
            admitted(&mut cluster, &[0, 1, 2], 3, &[("fast", "k", 1)]);
            cluster.run_until(cluster.now() + secs(1.0));
        }
        let after = cluster.sent();
        after.limiter.bytes + after.membership.bytes
            - before.limiter.bytes
            - before.membership.bytes
    };
    let normal = bytes_over(10);
    bytes_over(4030);
    let later = bytes_over(10);
    assert!(
        later < normal * 3 / 2,
        "{normal} bytes before and {later} after"
    );

    cluster.run_until(cluster.now() + secs(120.0));
    for node in 0..3 {
        let (engine, now) = cluster.engine(node).unwrap();
        assert_eq!(engine.table().stats().keys, 0);
        assert_eq!(engine.status(now).members.len(), 3);
    }
}

#[test]
fn a_wall_clock_that_jumps_eight_hours_gives_no_tokens_and_locks_nobody_out() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window"] {
        for offset in ["+8h", "-8h"] {
            let rest = format!(
                r#"duration = "60s"
                policy = [{{ name = "api", limit = "100/10s", algorithm = "{algorithm}", overshoot = 0 }}]
                traffic = [{{ rate = "40/s" }}]
                fault = [{{ kind = "skew", nodes = ["us-0", "us-1"], at = "25s", offset = "{offset}" }}]"#
            );
            let admitted = admitted_between(&simulation(&one_region(3), &rest), &[(19.5, 59.5)])[0];
            assert!(
                (390..=405).contains(&admitted),
                "{algorithm}, {offset}: {admitted}"
            );
        }
    }
}

#[test]
fn requests_that_the_user_limit_refuses_cost_the_tenant_nothing() {
    let simulation = simulation(
        REFERENCE_FLEET,
        r#"duration = "1min"
        policy = [{ name = "user", limit = "5/day", overshoot = 0 }, { name = "tenant", limit = "10/day", overshoot = 0 }]"#,
    );
    let mut cluster = Cluster::new(&simulation);
    assert_eq!(
        admitted(
            &mut cluster,
            &ALL_NINE,
            20,
            &[("tenant", "acme", 1), ("user", "ann", 1)]
        ),
        5
    );
    cluster.run_until(cluster.now() + secs(5.0));
    assert_eq!(
        admitted(&mut cluster, &ALL_NINE, 20, &[("tenant", "acme", 1)]),
        5
    );
}

#[test]
fn a_live_change_of_the_limit_keeps_what_was_spent() {
    let simulation = simulation(
        &one_region(3),
        r#"duration = "1min"
        policy = [{ name = "api", limit = "100/day", overshoot = 0 }]"#,
    );
    for (limit, left) in [(100, 20), (200, 120), (50, 0)] {
        let mut cluster = Cluster::new(&simulation);
        assert_eq!(
            admitted(&mut cluster, &[0, 1, 2], 80, &[("api", "k", 1)]),
            80
        );
        let spec = PolicySpec {
            limit: format!("{limit}/day").parse().unwrap(),
            ..(**simulation.policies()[0].spec()).clone()
        };
        let changed = Policies::new(vec![spec]).unwrap();
        for node in 0..3 {
            cluster.run_until(cluster.now() + secs(2.0));
            cluster
                .operate(node, |engine, now| {
                    engine.set_policies(now, changed.clone()).unwrap()
                })
                .unwrap();
        }
        cluster.run_until(cluster.now() + secs(10.0));
        assert_eq!(
            admitted(&mut cluster, &[0, 1, 2], 300, &[("api", "k", 1)]),
            left,
            "to {limit}"
        );
    }
}
