//! Steps of the protocol between a few nodes.

mod support;

use driftgate_crdt::{Degraded, MAX_FRAME, OnPartition, Settings, WireError};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use support::{Cluster, policies, secs};

const WINDOWS: [&str; 3] = ["token-bucket", "fixed-window", "sliding-window"];

fn holding(size: usize, policy: &str) -> Cluster {
    let settings = Settings {
        on_partition: OnPartition::Hold,
        ..Settings::default()
    };
    Cluster::new(size, settings, policies(&[&format!("name = 'p';{policy}")]))
}

#[test]
fn one_node_can_spend_the_whole_limit_and_then_nobody_any_more() {
    for algorithm in WINDOWS {
        for limit in [1, 5, 30, 200] {
            let mut cluster = Cluster::of(
                4,
                &format!("limit = '{limit}/day'; algorithm = '{algorithm}'; overshoot = 0"),
            );
            assert_eq!(cluster.admitted(1, "k", 300), limit, "{algorithm}");
            cluster.run(secs(1.0));
            assert!((0..4).all(
                |node| cluster.remaining(node, "k") == 0 && cluster.admitted(node, "k", 1) == 0
            ));
        }
    }
}

#[test]
fn a_frame_that_arrives_twice_counts_once() {
    let mut cluster = Cluster::of(2, "limit = '100/h'");
    let before = cluster.frames.len();
    cluster.admitted(0, "k", 10);
    cluster.run(secs(1.0));
    let now = cluster.now;
    for frame in cluster.frames.split_off(before) {
        (0..2).for_each(|node| cluster.engine(node).handle_frame(now, &frame).unwrap());
    }
    assert_eq!(
        [cluster.remaining(0, "k"), cluster.remaining(1, "k")],
        [90, 90]
    );
}

#[test]
fn a_key_that_was_forgotten_counts_only_its_new_spends() {
    let mut cluster = Cluster::of(2, "limit = '60/min'");
    cluster.admitted(0, "k", 10);
    cluster.run(secs(30.0));
    assert_eq!([cluster.keys(0), cluster.keys(1)], [0, 0]);
    cluster.admitted(0, "k", 5);
    cluster.run(secs(0.9));
    assert_eq!(cluster.remaining(1, "k"), 55);
}

#[test]
fn both_sides_of_a_long_split_learn_what_the_other_spent() {
    for algorithm in WINDOWS {
        let mut cluster = holding(2, &format!("limit = '100/day'; algorithm = '{algorithm}'"));
        cluster.cut = vec![0];
        assert_eq!(
            [cluster.admitted(0, "k", 10), cluster.admitted(1, "k", 7)],
            [10, 7]
        );
        cluster.run(secs(60.0));
        cluster.cut.clear();
        cluster.run(secs(3.0));
        assert_eq!(
            [cluster.remaining(0, "k"), cluster.remaining(1, "k")],
            [83, 83],
            "{algorithm}"
        );
    }
}

#[test]
fn a_live_change_of_the_limit_keeps_what_the_cluster_spent() {
    for (limit, left) in [(100, 20), (200, 120), (50, 0)] {
        let mut cluster = Cluster::of(3, "limit = '150/day'");
        assert_eq!(cluster.admitted(0, "k", 80), 80);
        for node in 0..3 {
            cluster.reload(node, &format!("limit = '{limit}/day'"));
            cluster.run(secs(1.0));
        }
        assert_eq!(cluster.admitted(2, "k", 300), left);
    }
}

#[test]
fn a_rolling_restart_onto_a_new_policy_keeps_the_cluster_serving() {
    let mut cluster = Cluster::of(3, "limit = '5/s'");
    for node in 0..3 {
        cluster.reload(node, "limit = '30/s'");
        cluster.start(node);
        cluster.run(secs(4.0));
        let spent = cluster.admitted(node, &format!("k{node}"), 5);
        assert_eq!(spent, 5);
    }
    assert_eq!(cluster.admitted(0, "k", 30), 30);
}

#[test]
fn a_node_that_leaves_hands_its_share_and_its_spends_over_at_once() {
    let mut cluster = Cluster::of(3, "limit = '90/day'; overshoot = 0");
    cluster.admitted(2, "k", 3);
    let now = cluster.now;
    cluster.engine(2).leave(now);
    cluster.run(secs(0.1));
    assert!(cluster.engine(2).has_left());
    cluster.nodes[2] = None;
    assert_eq!(cluster.admitted(0, "k", 100), 87);
}

#[test]
fn under_hold_a_dead_share_is_unused_until_its_member_is_forgotten() {
    let mut cluster = holding(3, "limit = '90/day'; overshoot = 0");
    cluster.nodes[2] = None;
    cluster.run(secs(30.0));
    // A restart neither takes the dead share nor loses its own.
    cluster.start(1);
    cluster.run(secs(3.0));
    assert_eq!(cluster.admitted(0, "k", 100), 60);
    let now = cluster.now;
    let stalled = Degraded::Stalled {
        members: vec!["n2".into()],
    };
    assert_eq!(cluster.engine(0).status(now).degraded, [stalled]);

    assert!(!cluster.engine(0).forget_member(now, "n1"));
    assert!(cluster.engine(0).forget_member(now, "n2"));
    cluster.run(secs(1.0));
    assert_eq!(cluster.admitted(1, "k", 100), 30);
}

#[test]
fn nodes_that_start_apart_do_not_multiply_the_limit() {
    let mut cluster = holding(3, "limit = '90/day'; overshoot = 0");
    cluster.nodes = vec![None, None, None];
    cluster.run(secs(1.0));
    cluster.cut = vec![0];
    (0..3).for_each(|node| cluster.start(node));
    cluster.run(secs(30.0));
    let admitted = [0, 1].map(|node| cluster.admitted(node, "k", 100));
    assert_eq!(admitted, [30, 60]);
    cluster.cut.clear();
    let now = cluster.now;
    cluster
        .engine(0)
        .discover(now, driftgate_crdt::NodeId::of("n1"));
    cluster.run(secs(5.0));
    assert_eq!(cluster.admitted(2, "k", 100), 0);
    assert_eq!(cluster.admitted(2, "other", 100), 90);
}

#[test]
fn permits_held_on_borrowed_room_outlast_the_drift_window_and_come_back() {
    let mut cluster = Cluster::of(3, "limit = 12; algorithm = 'concurrency'; overshoot = 0");
    let permits: Vec<_> = (0..12).map(|_| cluster.check(0, "k")).collect();
    assert!(permits.iter().all(|permit| permit.is_allowed()));
    cluster.run(secs(20.0));
    assert_eq!(cluster.admitted(1, "k", 1), 0);
    permits
        .into_iter()
        .for_each(|permit| cluster.settle(0, "k", permit, 0));
    cluster.run(secs(0.05));
    assert_eq!(cluster.admitted(1, "k", 20), 12);
}

#[test]
fn the_permits_of_a_dead_node_come_back_after_their_lease() {
    let mut cluster = Cluster::of(3, "limit = 12; algorithm = 'concurrency'; lease = '20s'");
    assert_eq!(cluster.admitted(0, "k", 12), 12);
    cluster.run(secs(1.0));
    cluster.nodes[0] = None;
    cluster.run(secs(26.0));
    assert_eq!(cluster.admitted(1, "k", 20), 12);
}

#[test]
fn a_refund_of_borrowed_tokens_can_be_spent_on_another_node() {
    for algorithm in WINDOWS {
        let mut cluster = Cluster::of(
            3,
            &format!("limit = '900/day'; algorithm = '{algorithm}'; overshoot = 0"),
        );
        let reservation = cluster.charge(0, "k", 800, true);
        cluster.run(secs(10.0));
        cluster.settle(0, "k", reservation, 100);
        cluster.run(secs(1.0));
        assert_eq!(cluster.remaining(1, "k"), 800, "{algorithm}");
        assert!(
            cluster.charge(1, "k", 800, false).is_allowed(),
            "{algorithm}"
        );
    }
}

#[test]
fn a_reset_on_one_node_reaches_them_all() {
    let mut cluster = Cluster::of(3, "limit = '30/day'");
    assert_eq!(cluster.admitted(0, "k", 40), 30);
    cluster.run(secs(1.0));
    let (now, policy) = (cluster.now, cluster.id(1, "p"));
    cluster.engine(1).reset_key(now, policy, "k");
    cluster.run(secs(1.0));
    assert_eq!(cluster.admitted(2, "k", 40), 30);
}

#[test]
fn a_key_that_uses_under_a_third_of_a_share_takes_no_loan() {
    let mut cluster = Cluster::of(3, "limit = '90/h'");
    assert_eq!(cluster.admitted(0, "k", 11), 11);
    cluster.run(secs(5.0));
    let now = cluster.now;
    assert_eq!(cluster.engine(0).status(now).loan_totals.asked, 0);
}

#[test]
fn frames_that_are_too_large_or_of_another_version_are_named() {
    let mut cluster = Cluster::of(2, "limit = '1/s'");
    let now = cluster.now;
    assert_eq!(
        cluster.engine(0).handle_frame(now, &[200, 1]),
        Err(WireError::UnknownVersion(200))
    );
    let large = vec![1; MAX_FRAME + 1];
    assert_eq!(
        cluster.engine(0).handle_frame(now, &large),
        Err(WireError::TooLarge(large.len()))
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn a_node_outlives_damaged_frames(damage in prop::collection::vec(any::<(prop::sample::Index, prop::sample::Index, u8)>(), 200), size in prop::sample::select(&[3, 3, 3, 12][..])) {
        // Twelve nodes use a relay.
        let mut cluster = Cluster::of(size, "limit = '100/s'");
        cluster.admitted(0, "k", 300);
        cluster.run(secs(1.0));
        let frames = std::mem::take(&mut cluster.frames);
        for (frame, at, byte) in damage {
            let mut frame = frame.get(&frames).clone();
            *at.get_mut(&mut frame) = byte;
            let now = cluster.now;
            // Some damage still decodes, so either answer will do.
            let _ = cluster.engine(1).handle_frame(now, &frame);
            cluster.engine(1).advance(now);
            while cluster.engine(1).poll_transmit().is_some() {}
        }
        let policy = cluster.id(1, "p");
        prop_assert_eq!(cluster.table(1).peek(&cluster.now, policy, "fresh", 1).remaining(), 100);
    }
}
