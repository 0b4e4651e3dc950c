//! Real processes hold one limit.

use std::{
    thread,
    time::{Duration, Instant},
};

use driftgate_tests::{Cluster, Daemon, Link, Relay, WallClock, wait_until};

/// The waits are long so that a loaded machine does not turn into refusals.
const POLICIES: &str = r#"
[[policy]]
name = "daily"
limit = "100/day"
max_wait = "5s"

[[policy]]
name = "hourly"
limit = "10/h"
max_wait = "5s"

[[policy]]
name = "steady"
limit = "50/s"
max_wait = "5s"

[[policy]]
name = "flow"
limit = "50/s"
burst = 20
"#;

/// Sends `each` checks to every one of `nodes` at once, and counts those admitted.
fn burst(nodes: &[Daemon], policy: &str, key: &str, each: usize) -> usize {
    thread::scope(|scope| {
        let senders: Vec<_> = (nodes.iter())
            .map(|node| scope.spawn(move || node.admitted(policy, key, each)))
            .collect();
        senders.into_iter().map(|one| one.join().unwrap()).sum()
    })
}

/// Waits until a new key gets its whole burst on `node`.
fn wait_for_whole_burst(node: &Daemon) {
    let mut keys = (0..).map(|number| format!("key-{number}"));
    wait_until("a whole burst is admitted", || {
        node.admitted("daily", &keys.next().unwrap(), 100) == 100
    });
}

#[test]
fn a_full_burst_on_every_node_at_once_admits_at_most_burst_plus_overshoot() {
    let cluster = Cluster::start(3, POLICIES);
    for key in ["alice", "bob", "carol"] {
        let admitted = burst(&cluster.nodes, "daily", key, 100);
        assert!((100..=110).contains(&admitted), "{admitted}");
    }
}

#[test]
fn a_client_at_four_fifths_of_its_limit_on_one_node_is_never_refused() {
    let cluster = Cluster::start(3, POLICIES);
    for number in 0..200 {
        let reply = cluster.nodes[0].check("steady", "alice");
        assert_eq!(reply.status, 200, "request {number}");
        thread::sleep(Duration::from_millis(25));
    }
}

#[test]
fn the_survivors_of_a_crash_reach_the_full_rate_again() {
    let mut cluster = Cluster::builder(3, POLICIES)
        .cluster_keys("failover_after = \"2s\"")
        .start();
    cluster.nodes[2].kill();
    let survivors = &cluster.nodes[..2];
    wait_until("two nodes admit nine tenths of the rate", || {
        burst(survivors, "flow", "alice", 20);
        let (start, mut admitted) = (Instant::now(), 0);
        while start.elapsed() < Duration::from_secs(2) {
            admitted += burst(survivors, "flow", "alice", 2);
            thread::sleep(Duration::from_millis(10));
        }
        admitted as f64 >= 45.0 * start.elapsed().as_secs_f64()
    });
    assert_eq!(survivors[0].members(), 2);
}

#[test]
fn one_seed_is_enough_to_find_every_member() {
    let mut cluster = Cluster::builder(4, POLICIES).prepare();
    let seed = cluster.nodes[0].quic;
    for node in &mut cluster.nodes {
        node.set_env("DRIFTGATE_CLUSTER_SEEDS", seed);
    }
    cluster.start_all();
    wait_for_whole_burst(&cluster.nodes[3]);
}

#[test]
fn a_node_that_finds_itself_among_its_seeds_counts_once() {
    let mut cluster = Cluster::builder(2, POLICIES).prepare();
    // Each node advertises an address of the relay, so it knows the other by two addresses.
    let relay = Relay::between(&mut cluster);
    let [first, second] = [0, 1].map(|index| cluster.nodes[index].quic.port());
    let seeds = format!("{},localhost:{first},localhost:{second}", relay.seeds());
    for node in &mut cluster.nodes {
        node.set_env("DRIFTGATE_CLUSTER_SEEDS", &seeds);
    }
    cluster.start_all();
    assert_eq!(cluster.nodes[0].admitted("daily", "alice", 40), 40);
    assert_eq!(cluster.nodes[1].admitted("daily", "alice", 60), 60);
    assert!(burst(&cluster.nodes, "daily", "alice", 20) <= 10);
}

#[test]
fn spend_outlives_a_restart_of_every_node_in_turn() {
    let mut cluster = Cluster::start(3, POLICIES);
    assert_eq!(cluster.nodes[0].admitted("hourly", "alice", 4), 4);
    for index in 0..3 {
        assert!(cluster.nodes[index].terminate().success());
        cluster.nodes[index].spawn();
        cluster.wait_until_formed();
    }
    assert_eq!(cluster.nodes[1].admitted("hourly", "alice", 10), 6);
}

#[test]
fn a_node_that_shuts_down_is_not_waited_for() {
    let mut cluster = Cluster::builder(3, POLICIES)
        .cluster_keys("on_partition = \"hold\"\nfailover_after = \"10min\"")
        .start();
    assert!(cluster.nodes[2].terminate().success());
    cluster.wait_until_formed();
    wait_for_whole_burst(&cluster.nodes[0]);
}

#[test]
fn stalled_gossip_is_reported_while_the_process_looks_healthy() {
    let mut cluster = Cluster::builder(3, POLICIES).prepare();
    let relay = Relay::between(&mut cluster);
    cluster.start_all();
    let node = &cluster.nodes[0];
    let is_degraded = || {
        let in_status = node.status()["degraded"].to_string().contains("node-1");
        let in_metrics = node.metric("driftgate_degraded{code=\"gossip_stalled\"}") == Some(1.0);
        (in_status, in_metrics)
    };
    wait_until("the node is well", || is_degraded() == (false, false));

    relay.set_links(|_, _| Link::CUT);
    wait_until("the node is degraded", || is_degraded() == (true, true));
    assert_eq!(node.get("/healthz").status, 200);

    relay.set_links(|_, _| Link::default());
    wait_until("the node is well again", || is_degraded() == (false, false));
}

#[test]
fn nodes_that_are_cut_off_as_they_first_meet_still_become_one_cluster() {
    let mut cluster = Cluster::builder(2, POLICIES).prepare();
    let relay = Relay::between(&mut cluster);
    cluster.nodes.iter_mut().for_each(Daemon::spawn);
    wait_until("they are connected", || {
        let node = &cluster.nodes[0];
        let heard = "driftgate_gossip_frames_total{direction=\"received\"";
        node.try_get("/healthz").is_ok() && node.metric(heard) > Some(0.0)
    });
    // Long enough for the engines to forget each other, and too short to end the connection.
    relay.set_links(|_, _| Link::CUT);
    thread::sleep(Duration::from_millis(4200));
    relay.set_links(|_, _| Link::default());
    cluster.wait_until_formed();
}

#[test]
#[ignore = "needs libfaketime"]
fn a_wall_clock_that_jumps_neither_frees_tokens_nor_locks_anyone_out() {
    let mut cluster = Cluster::builder(2, POLICIES).prepare();
    let clocks: Vec<_> = cluster.nodes.iter_mut().map(WallClock::of).collect();
    cluster.start_all();
    assert_eq!(cluster.nodes[0].admitted("hourly", "alice", 10), 10);
    let mut extra = 0;
    for hours in [8, -8] {
        // The `Date` header, as far as its hour.
        let hour = || cluster.nodes[0].get("/healthz").headers["date"].as_bytes()[..19].to_vec();
        let before = hour();
        clocks[0].set_hours(hours);
        // A server may keep its `Date` until its clock has passed it again.
        wait_until("the clock has jumped", || hours < 0 || hour() != before);

        cluster.nodes[0].admitted("flow", "bob", 40);
        wait_until("tokens refill", || {
            cluster.nodes[0].check("flow", "bob").status == 200
        });
        extra += burst(&cluster.nodes, "hourly", "alice", 10);
        assert!(extra <= 1, "more than the overshoot: {extra}");
    }

    // It also rejoins when it starts again at what it takes for an earlier time.
    cluster.nodes[0].kill();
    cluster.nodes[0].spawn();
    cluster.wait_until_formed();
    wait_for_whole_burst(&cluster.nodes[0]);
}
