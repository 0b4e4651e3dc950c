//! A node with no cluster is an exact limiter.

mod support;

use std::time::Duration;

use driftgate_crdt::{Charge, Clock, Instant, Refusal, Settings};
use support::{Cluster, policies, secs};

#[test]
fn readings_of_the_clock_applied_out_of_order_refill_nothing() {
    let node = Cluster::lone("limit = '10/s'");
    let (table, policy) = (node.table(0), node.id(0, "p"));
    let (early, late) = (Instant::ZERO + secs(5.0), Instant::ZERO + secs(6.0));
    let readings = [late, early].into_iter().cycle().take(100);
    let admitted =
        readings.filter(|now| table.try_check(now, policy, "k", 1).unwrap().is_allowed());
    assert_eq!(admitted.count(), 10);
}

#[test]
fn fractions_of_a_token_accumulate_between_requests() {
    let mut node = Cluster::lone("limit = '3/s'");
    let mut admitted = 0;
    for _ in 0..=10_000 {
        admitted += node.admitted(0, "k", 1);
        node.run(Duration::from_millis(1));
    }
    assert_eq!(admitted, 33);
}

#[test]
fn a_long_idle_fills_the_bucket_and_no_more() {
    let mut node = Cluster::lone("limit = '1/s'; burst = 5");
    assert_eq!(node.admitted(0, "k", 9), 5);
    node.run(secs(3600.0));
    assert_eq!(node.admitted(0, "k", 9), 5);
}

#[test]
fn the_slowest_and_the_fastest_limits_are_exact() {
    let mut slow = Cluster::lone("limit = '5/year'");
    assert_eq!(slow.admitted(0, "k", 5), 5);
    let wait = slow.check(0, "k").retry_after().unwrap();
    assert_eq!(wait, Duration::from_secs(31_557_600 / 5));
    slow.now = slow.now + (wait - Duration::from_nanos(1));
    slow.run(Duration::ZERO);
    assert_eq!(slow.admitted(0, "k", 1), 0);
    slow.run(Duration::from_nanos(1));
    assert_eq!(slow.admitted(0, "k", 2), 1);

    let mut fast = Cluster::lone("limit = '10000000/s'");
    fast.now = Instant::ZERO + Duration::from_secs(100 * 31_557_600);
    assert!(fast.charge(0, "k", 10_000_000, false).is_allowed());
    fast.run(Duration::from_micros(1));
    assert_eq!(fast.admitted(0, "k", 20), 10);
}

#[test]
fn a_cost_above_the_burst_never_fits_and_is_not_charged() {
    let mut node = Cluster::lone("limit = '10/s'");
    for cost in [11, u64::MAX] {
        let verdict = node.charge(0, "k", cost, false);
        assert_eq!(
            (verdict.refusal(), verdict.retry_after()),
            (Some(Refusal::NeverFits), None)
        );
    }
    assert_eq!(node.remaining(0, "k"), 10);
}

#[test]
fn refusals_use_no_quota() {
    for algorithm in [
        "token-bucket",
        "leaky-bucket",
        "fixed-window",
        "sliding-window",
    ] {
        let mut node = Cluster::lone(&format!("limit = '5/10s'; algorithm = '{algorithm}'"));
        assert_eq!(node.admitted(0, "k", 1000), 5);
        node.run(secs(10.0));
        assert_eq!(node.admitted(0, "k", 1000), 5, "{algorithm}");
    }
}

#[test]
fn a_policy_and_a_key_never_run_together() {
    let both = policies(&["name = 'a'; limit = '1/h'", "name = 'a:b'; limit = '1/h'"]);
    let node = Cluster::new(1, Settings::default(), both);
    let check = |policy, key| {
        node.table(0)
            .try_check(&node.now, node.id(0, policy), key, 1)
            .unwrap()
            .is_allowed()
    };
    assert_eq!(
        [check("a", "b:c"), check("a:b", "c"), check("a", "b:c")],
        [true, true, false]
    );
}

#[test]
fn a_request_under_two_limits_is_charged_to_both_or_neither() {
    let both = policies(&["name = 'user'; limit = '5/h'", "name = 'p'; limit = '10/h'"]);
    let mut node = Cluster::new(1, Settings::default(), both);
    let charge = |policy, key| Charge {
        policy,
        key,
        cost: 1,
        reserve: false,
    };
    let charges = [
        charge(node.id(0, "user"), "alice"),
        charge(node.id(0, "p"), "acme"),
    ];
    let admitted = (0..20).filter(|_| {
        node.check_all(0, &charges)
            .iter()
            .all(|one| one.is_allowed())
    });
    assert_eq!(admitted.count(), 5);
    assert_eq!(node.remaining(0, "acme"), 5);

    let twice = [Charge {
        cost: 3,
        ..charges[1]
    }; 2];
    assert!(!node.check_all(0, &twice)[1].is_allowed());
    assert_eq!(node.remaining(0, "acme"), 5);
}

#[test]
fn a_flood_of_one_off_keys_neither_resets_exhausted_keys_nor_locks_out_new_ones() {
    let settings = Settings {
        max_keys: 1000,
        ..Settings::default()
    };
    let mut node = Cluster::new(1, settings, policies(&["name = 'p'; limit = '5/h'"]));
    let abusers: Vec<String> = (0..900).map(|n| format!("abuser-{n}")).collect();
    assert!(abusers.iter().all(|key| node.admitted(0, key, 6) == 5));
    assert!((0..10_000_000).all(|n| node.check(0, &n.to_string()).is_allowed()));
    assert_eq!(node.keys(0), 1000);
    assert!(abusers.iter().all(|key| node.admitted(0, key, 1) == 0));
    assert_eq!(node.admitted(0, "newcomer", 9), 5);
    assert!(node.table(0).stats().evictions > 9_000_000);
}

#[test]
fn keys_are_forgotten_once_full_and_idle_and_not_before() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window"] {
        let mut node = Cluster::lone(&format!("limit = '1/min'; algorithm = '{algorithm}'"));
        (0..500).for_each(|n| assert!(node.check(0, &n.to_string()).is_allowed()));
        node.run(secs(58.0));
        assert_eq!(node.keys(0), 500, "{algorithm}");
        node.run(secs(4.0));
        assert_eq!(node.keys(0), 0, "{algorithm}");
    }
}

#[test]
fn a_live_change_of_the_limit_keeps_what_was_spent() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window"] {
        for (limit, left) in [(100, 20), (200, 120), (50, 0)] {
            let mut node = Cluster::lone(&format!("limit = '150/day'; algorithm = '{algorithm}'"));
            assert_eq!(node.admitted(0, "k", 80), 80);
            node.reload(
                0,
                &format!("limit = '{limit}/day'; algorithm = '{algorithm}'"),
            );
            assert_eq!(node.admitted(0, "k", 300), left, "{algorithm} to {limit}");
        }
    }
}

#[test]
fn a_change_of_algorithm_keeps_what_was_spent() {
    let mut node = Cluster::lone("limit = '10/day'");
    for (algorithm, left) in [
        ("sliding-window", 9),
        ("fixed-window", 8),
        ("leaky-bucket", 7),
    ] {
        node.check(0, "k");
        node.reload(0, &format!("limit = '10/day'; algorithm = '{algorithm}'"));
        assert_eq!(node.remaining(0, "k"), left);
    }
}

#[test]
fn a_sliding_window_gives_each_token_back_one_window_after_it_was_spent() {
    let mut node = Cluster::lone("limit = '3/10s'; algorithm = 'sliding-window'");
    node.admitted(0, "k", 1);
    node.run(secs(4.0));
    assert_eq!(node.admitted(0, "k", 2), 2);
    assert_eq!(node.check(0, "k").retry_after(), Some(secs(6.0)));
    node.run(secs(6.0));
    assert_eq!(node.admitted(0, "k", 3), 1);
    node.run(secs(4.0));
    assert_eq!(node.admitted(0, "k", 3), 2);
}

#[test]
fn a_step_of_the_wall_clock_neither_skips_a_fixed_window_nor_repeats_one() {
    for step in [0.0, 16.0 * 3600.0] {
        let mut node = Cluster::lone("limit = '2/h'; algorithm = 'fixed-window'");
        node.run(secs(8.0 * 3600.0 + 600.0));
        assert_eq!(node.admitted(0, "k", 3), 2);
        let now = node.now;
        node.engine(0).set_unix_time(now, secs(step));
        let wait = node.check(0, "k").retry_after().unwrap();
        assert_eq!(wait.as_secs_f64().round(), 3000.0);
    }
}

#[test]
fn a_leaky_bucket_spaces_what_it_admits() {
    let mut node = Cluster::lone("limit = '10/s'; burst = 3; algorithm = 'leaky-bucket'");
    let delays: Vec<_> = (0..3)
        .map(|_| node.check(0, "k").delay().as_millis())
        .collect();
    assert_eq!(delays, [0, 100, 200]);
    assert!(!node.check(0, "k").is_allowed());
}

#[test]
fn a_permit_comes_back_when_dropped_or_when_its_lease_ends_and_only_once() {
    let mut node = Cluster::lone("limit = 2; algorithm = 'concurrency'; lease = '5s'");
    let (first, second) = (node.check(0, "k"), node.check(0, "k"));
    assert!(!node.check(0, "k").is_allowed());
    node.settle(0, "k", first, 0);
    assert_eq!(node.remaining(0, "k"), 1);
    node.run(secs(5.0));
    assert_eq!(node.admitted(0, "k", 3), 2);
    node.settle(0, "k", second, 0);
    assert_eq!(node.remaining(0, "k"), 0);
}

#[test]
fn a_refund_after_the_bucket_has_refilled_mints_nothing() {
    let mut node = Cluster::lone("limit = '10/s'");
    let reservation = node.charge(0, "k", 10, true);
    node.run(secs(1.0));
    assert_eq!(node.admitted(0, "k", 10), 10);
    node.settle(0, "k", reservation, 0);
    assert_eq!(node.admitted(0, "k", 10), 0);
}

#[test]
fn a_slow_request_on_a_busy_key_gets_its_whole_refund() {
    let mut node = Cluster::lone("limit = '6000/min'");
    assert!(node.charge(0, "k", 4000, false).is_allowed());
    let reservation = node.charge(0, "k", 1000, true);
    node.run(secs(20.0));
    node.settle(0, "k", reservation, 100);
    assert_eq!(node.remaining(0, "k"), 6000 - 4000 - 100 + 2000);
}

#[test]
fn a_cost_above_its_reservation_is_owed() {
    let mut node = Cluster::lone("limit = '10/s'");
    let reservation = node.charge(0, "k", 0, true);
    node.settle(0, "k", reservation, 30);
    assert_eq!(node.charge(0, "k", 0, true).retry_after(), Some(secs(2.1)));
    assert!(node.charge(0, "k", 0, false).is_allowed());
}

#[test]
fn overrides_plans_and_exemptions_choose_a_keys_limit() {
    let mut node = Cluster::lone(
        "limit = '1/h'; exempt = ['probe']; plans = { pro = '3/h' }
         overrides = { big = { limit = '1/h', burst = 5 }, paid = { plan = 'pro' } }",
    );
    let admitted = ["anyone", "big", "paid", "probe"].map(|key| node.admitted(0, key, 9));
    assert_eq!(admitted, [1, 5, 3, 9]);
    let pro = node.table(0).policy_id("p", Some("pro")).unwrap();
    assert_eq!(
        node.table(0).peek(&node.now, pro, "anyone", 1).remaining(),
        3
    );
}

#[test]
fn a_client_that_waits_as_told_is_admitted_although_the_coarse_clock_lags() {
    struct Lagging(Instant);
    impl Clock for Lagging {
        fn coarse(&self) -> Instant {
            self.0.before(Duration::from_millis(4))
        }
        fn fine(&self) -> Instant {
            self.0
        }
    }
    for refusals in [1, 50] {
        let node = Cluster::lone("limit = '20/s'");
        let (table, policy, now) = (node.table(0), node.id(0, "p"), Instant::ZERO + secs(1.0));
        let last = (0..20 + refusals)
            .filter_map(|_| table.try_check(&now, policy, "k", 1))
            .last();
        let back = Lagging(now + last.unwrap().retry_after().unwrap());
        assert!(table.try_check(&back, policy, "k", 1).unwrap().is_allowed());
    }
}

#[test]
fn a_saved_key_that_is_loaded_twice_counts_once() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window"] {
        let policy = format!("limit = '10/day'; algorithm = '{algorithm}'");
        let (mut old, mut new) = (Cluster::lone(&policy), Cluster::lone(&policy));
        old.admitted(0, "k", 4);
        for saved in old.table(0).export(old.now, 0).iter().cycle().take(2) {
            assert!(new.table(0).import(new.now, saved, secs(1.0)));
        }
        assert_eq!(new.admitted(0, "k", 10), 6, "{algorithm}");
    }
}
