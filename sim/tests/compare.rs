//! Each model shows the weakness that its approach is known for, and no other.

use driftgate_sim::compare::{Approach, Row, compare};
use driftgate_sim::{Scenario, Simulation};

const FLEET: &str = r#"
duration = "10s"
region = [{ name = "us", nodes = 2 }, { name = "eu", nodes = 2 }]
link = [{ between = ["us", "eu"], delay = "40ms" }]
"#;

fn rows(policy: &str, rest: &str) -> impl Fn(Approach) -> Row + use<> {
    let scenario = Scenario::parse(&format!(
        "{FLEET}policy = [{{ name = 'api', {policy} }}]\n{rest}"
    ))
    .unwrap();
    let rows = compare(&scenario, &Simulation::new(&scenario).unwrap().run()).unwrap();
    move |approach| {
        rows.iter()
            .find(|row| row.approach == approach)
            .unwrap()
            .clone()
    }
}

#[test]
fn a_burst_on_every_node_passes_all_that_only_talk_afterwards() {
    let row = rows("limit = '100/s'", "traffic = [{ burst = 400, at = '1s' }]");
    for approach in [
        Approach::Independent,
        Approach::CounterGossip,
        Approach::OwnerNode,
    ] {
        assert_eq!(
            (row(approach).admitted, row(approach).overshoot),
            (400, 3.0)
        );
    }
    assert_eq!(row(Approach::EvenSplit).admitted, 100);
    assert_eq!(
        (
            row(Approach::CentralStore).overshoot,
            row(Approach::CentralStore).waited
        ),
        (0.0, 1.0)
    );
    assert!(row(Approach::Driftgate).overshoot <= 0.1);
}

#[test]
fn only_an_even_split_refuses_a_burst_on_one_node() {
    let row = rows(
        "limit = '100/s'",
        "traffic = [{ burst = 100, nodes = ['us-0'] }]",
    );
    assert_eq!(row(Approach::EvenSplit).shortfall, 0.75);
    for approach in [
        Approach::CentralStore,
        Approach::Independent,
        Approach::CounterGossip,
        Approach::OwnerNode,
    ] {
        assert_eq!(row(approach).admitted, 100);
    }
}

#[test]
fn news_holds_a_long_overload_near_the_limit_under_every_algorithm() {
    for (policy, ideal) in [
        ("limit = '100/2s'", 600),
        ("limit = '100/2s', algorithm = 'fixed-window'", 500),
        ("limit = '100/2s', algorithm = 'sliding-window'", 500),
        (
            "limit = '100', algorithm = 'concurrency', lease = '2s'",
            500,
        ),
    ] {
        let row = rows(policy, "traffic = [{ rate = '160/s', hold = '2s' }]");
        assert!(
            row(Approach::CentralStore).admitted.abs_diff(ideal) <= 5,
            "{policy}: {:?}",
            row(Approach::CentralStore)
        );
        assert_eq!(row(Approach::Independent).admitted, 1600, "{policy}");
        for approach in [Approach::CounterGossip, Approach::OwnerNode] {
            assert!(
                (ideal * 8 / 10..ideal * 13 / 10).contains(&row(approach).admitted),
                "{policy}: {:?}",
                row(approach)
            );
        }
    }
}

#[test]
fn a_partition_cuts_off_the_store_and_the_gossip() {
    let cut = "fault = [{ kind = 'partition', nodes = ['eu'], at = '0s' }]";
    assert_eq!(
        rows(
            "limit = '100/s'",
            &format!("traffic = [{{ rate = '80/s' }}]\n{cut}")
        )(Approach::CentralStore)
        .shortfall,
        0.5
    );
    assert!(
        rows(
            "limit = '100/s'",
            &format!("traffic = [{{ rate = '400/s' }}]\n{cut}")
        )(Approach::CounterGossip)
        .overshoot
            > 10.0
    );
}

#[test]
fn retries_are_left_out_of_every_row() {
    let [plain, retrying] = ["", ", retry = 'backoff'"].map(|retry| {
        rows(
            "limit = '10/s'",
            &format!("traffic = [{{ burst = 40{retry} }}]"),
        )
    });
    assert_eq!(plain(Approach::Driftgate), retrying(Approach::Driftgate));
}
