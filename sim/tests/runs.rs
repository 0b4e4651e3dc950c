//! The simulator itself: determinism, faults, clients and the decisions file.

mod support;

use std::collections::BTreeSet;
use std::time::Duration;

use driftgate_sim::scenario::READY;
use driftgate_sim::targets::Options;
use driftgate_sim::{DecisionWriter, Scenario, Simulation, Summary, swarm};
use support::*;

fn decisions(simulation: &Simulation) -> (String, Summary) {
    let mut bytes = Vec::new();
    let mut writer = DecisionWriter::new(simulation, &mut bytes).unwrap();
    let summary = simulation.run_with(|decided| writer.write(decided).unwrap());
    writer.finish().unwrap();
    (String::from_utf8(bytes).unwrap(), summary)
}

/// Three nodes under a limit too large to matter, with a request every 100 ms.
fn with_fault(fault: &str) -> Simulation {
    let rest = format!(
        r#"duration = "6s"
        policy = [{{ name = "api", limit = "1000/s" }}]
        traffic = [{{ rate = "10/s", nodes = ["us-1"] }}]
        fault = [{fault}]"#
    );
    simulation(&one_region(4), &rest)
}

#[test]
fn the_same_scenario_and_seed_give_the_same_bytes() {
    for seed in 0..30 {
        let run = || decisions(&Simulation::new(&swarm::scenario(seed)).unwrap());
        assert_eq!(run(), run(), "seed {seed}");
    }
}

#[test]
fn another_seed_gives_another_run() {
    let run = |seed| {
        decisions(
            &Simulation::new(&Scenario {
                seed,
                ..Scenario::open("lag").unwrap()
            })
            .unwrap(),
        )
        .0
    };
    assert_ne!(run(1), run(2));
}

#[test]
fn every_ready_scenario_keeps_its_bound() {
    for ready in READY {
        let summary = Simulation::new(&Scenario::open(ready.name).unwrap())
            .unwrap()
            .run();
        assert!(summary.within_bound(), "{}: {summary}", ready.name);
        assert!(
            summary.measures.requests.admitted > 1000,
            "{}: {summary}",
            ready.name
        );
        let sampled: u64 = summary
            .series
            .samples
            .iter()
            .map(|sample| sample.all.offered)
            .sum();
        assert_eq!(sampled, summary.measures.requests.offered);
    }
}

#[test]
fn the_decisions_file_has_a_row_for_each_request_and_keys_stay_text() {
    let simulation = simulation(
        &one_region(1),
        r#"duration = "2s"
        policy = [{ name = "api", limit = "2/min" }]
        traffic = [{ burst = 2, at = "50ms", cost = 2, key = "a,\"b" }, { burst = 1, at = "2s", key = "=1+1" }]"#,
    );
    let expected = r#"time,decided,node,policy,key,cost,allowed
0.050000000,0.050000000,us-0,api,"a,""b",2,1
0.050000000,0.050000000,us-0,api,"a,""b",2,0
2.000000000,2.000000000,us-0,api,'=1+1,1,1
"#;
    assert_eq!(decisions(&simulation).0, expected);
}

#[test]
fn a_crashed_nodes_requests_go_to_the_next_live_one_and_a_failover_spreads_them() {
    for (kind, heirs) in [("crash", &[2][..]), ("failover", &[0, 2, 3])] {
        let (mut during, mut otherwise) = (BTreeSet::new(), BTreeSet::new());
        with_fault(&format!(
            r#"{{ kind = "{kind}", nodes = ["us-1"], at = "1s", until = "4s" }}"#
        ))
        .run_with(|decided| {
            let is_down = (secs(1.0)..secs(4.0)).contains(&decided.arrival.time);
            if is_down { &mut during } else { &mut otherwise }.insert(decided.node);
        });
        assert_eq!(Vec::from_iter(during), heirs);
        assert_eq!(Vec::from_iter(otherwise), [1]);
    }
}

#[test]
fn a_paused_node_decides_its_requests_when_it_resumes() {
    let mut held = Vec::new();
    with_fault(r#"{ kind = "pause", nodes = ["us-1"], at = "1s", until = "3s" }"#).run_with(
        |decided| {
            held.extend((decided.waited() > Duration::ZERO).then_some(decided.decided));
        },
    );
    assert_eq!(held, [secs(3.0); 20]);
}

#[test]
fn requests_that_no_node_answers_are_still_counted() {
    for fault in [
        r#"{ kind = "pause", nodes = ["us-1"], at = "1s" }"#,
        r#"{ kind = "crash", nodes = ["us"], at = "1s" }"#,
    ] {
        let measures = with_fault(fault).run().measures;
        assert_eq!(
            (
                measures.requests.offered,
                measures.requests.admitted,
                measures.unanswered
            ),
            (60, 10, 50)
        );
    }
}

#[test]
fn a_one_way_partition_stops_news_in_one_direction_only() {
    let simulation = simulation(
        &one_region(2),
        r#"duration = "9s"
        policy = [{ name = "api", limit = "100/day" }]
        fault = [{ kind = "partition", nodes = ["us-0"], direction = "out" }]"#,
    );
    let mut cluster = driftgate_sim::Cluster::new(&simulation);
    assert!(cluster.check(0, &[("api", "k", 10)]) && cluster.check(1, &[("api", "k", 20)]));
    cluster.run_until(secs(3.0));
    assert_eq!(
        [0, 1].map(|node| view(&cluster, node, "api", "k").round()),
        [70.0, 80.0]
    );
}

#[test]
fn a_client_that_obeys_retry_after_gets_in_and_one_that_retries_at_once_does_not() {
    let run = |retry| {
        let rest = format!(
            r#"duration = "1min"
            policy = [{{ name = "api", limit = "1/20s" }}]
            traffic = [{{ burst = 2, retry = "{retry}" }}]"#
        );
        let requests = simulation(&one_region(3), &rest).run().measures.requests;
        (requests.offered, requests.admitted)
    };
    assert_eq!(run("never"), (2, 1));
    assert_eq!(run("at-once"), (6, 1));
    assert_eq!(run("backoff"), (6, 1));
    assert_eq!(run("retry-after"), (3, 2));
}

#[test]
fn a_lone_node_decides_exactly_as_the_central_limiter_does() {
    for algorithm in [
        "token-bucket",
        "leaky-bucket",
        "fixed-window",
        "sliding-window",
        "concurrency",
    ] {
        let limit = if algorithm == "concurrency" {
            "20"
        } else {
            "20/s"
        };
        let rest = format!(
            r#"duration = "30s"
            policy = [{{ name = "api", limit = "{limit}", algorithm = "{algorithm}" }}]
            traffic = [{{ rate = "150%", arrivals = "poisson", max_cost = 4, hold = "300ms" }}]"#
        );
        let measures = simulation(&one_region(1), &rest).run().measures;
        assert!(measures.requests.admitted < measures.requests.offered);
        assert_eq!(measures.overshoot(), 0.0, "{algorithm}");
        // A sliding window rounds the time of a spend up, to keep its memory small.
        let allowed = if algorithm == "sliding-window" {
            0.03
        } else {
            0.0
        };
        assert!(measures.shortfall() <= allowed, "{algorithm}: {measures:?}");
    }
}

#[test]
fn a_target_that_is_missed_is_reported_as_missed() {
    let measure = |delay| {
        let options = Options {
            nodes: 4,
            delays: vec![Duration::from_millis(delay)],
            ..Options::default()
        };
        let cases = options.cases().unwrap();
        cases
            .iter()
            .find(|case| case.matches(&["one-burst us-0 100/s"]))
            .unwrap()
            .measure()
            .unwrap()
    };
    assert!(measure(20).met);
    // No loan from the other region fits in `max_wait`.
    let finding = measure(400);
    assert!(
        !finding.met && finding.to_string().starts_with("MISS"),
        "{finding}"
    );
}
