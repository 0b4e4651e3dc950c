//! Reading scenarios, and the traffic and bound that follow from them.

mod support;

use std::collections::BTreeSet;

use driftgate_sim::scenario::READY;
use driftgate_sim::{Arrival, Scenario, Simulation};
use support::*;

const VALID: &str = r#"duration = "60s"

[[region]]
name = "us"
nodes = 3

[[policy]]
name = "api"
limit = "100/s"
"#;

#[test]
fn a_wrong_scenario_names_its_line_and_cause() {
    let cases = [
        ("burts = 5", 10, "unknown field `burts`"),
        ("burst = 0", 10, "`burst` of [[policy]] 1"),
        (
            "[cluster]\nfailover_after = \"1s\"",
            11,
            "at least twice `drift_window`",
        ),
        ("[network]\nloss = \"120%\"", 11, "from 0% to 100%"),
        ("[network]\ndelay = 40", 11, "with a unit"),
        ("[[region]]\nname = \"US\"\nnodes = 1", 11, "is taken"),
        (
            "[[region]]\nname = \"eu\"\nnodes = 5000",
            12,
            "at most 1024",
        ),
        (
            "[[link]]\nbetween = [\"us\", \"eu\"]",
            11,
            "\"eu\" is not a region (us)",
        ),
        (
            "[[traffic]]\nrate = \"5/s\"\npolicy = \"apo\"",
            12,
            "not one of the policies (api)",
        ),
        ("[[traffic]]\nkey = \"a\"", 10, "exactly one of"),
        (
            "[[traffic]]\nburst = 5\nzipf = 1.0",
            12,
            "only goes with `keys`",
        ),
        ("[[traffic]]\nrate = \"80\"", 11, "is not a rate"),
        ("[[traffic]]\nrate = \"1000000000/s\"", 10, "the most is"),
        (
            "[[traffic]]\ntrace = \"no-such-trace.csv\"",
            11,
            "no-such-trace.csv",
        ),
        (
            "[[fault]]\nkind = \"flood\"",
            11,
            "expected one of `partition`",
        ),
        ("[[fault]]\nkind = \"crash\"", 10, "needs `nodes`"),
        (
            "[[fault]]\nkind = \"crash\"\nnodes = [\"us-3\"]",
            12,
            "us-0 to us-2",
        ),
        (
            "[[fault]]\nkind = \"lag\"\nloss = \"5%\"",
            12,
            "means nothing for lag",
        ),
        ("[[fault]]\nkind = \"lag\"", 10, "needs `delay`"),
        (
            "[[fault]]\nkind = \"skew\"\nat = \"9s\"\nuntil = \"2s\"",
            13,
            "later than `at`",
        ),
        (
            "[[fault]]\nkind = \"partition\"\nnodes = [\"us\"]",
            12,
            "no other side",
        ),
    ];
    for (added, line, cause) in cases {
        let error = Scenario::parse(&format!("{VALID}{added}")).unwrap_err();
        assert_eq!(error.line(), Some(line), "{error}");
        assert!(error.to_string().contains(cause), "{error}");
    }
}

fn arrivals(traffic: &str) -> Vec<Arrival> {
    let rest = format!(
        "duration = \"10s\"\npolicy = [{{ name = \"api\", limit = \"100/s\" }}]\ntraffic = [{traffic}]"
    );
    simulation(REFERENCE_FLEET, &rest).arrivals().collect()
}

#[test]
fn a_scenario_saved_on_windows_or_typed_in_capitals_reads_the_same() {
    let plain =
        format!("{VALID}[[traffic]]\nrate = \"9/s\"\narrivals = \"poisson\"\nnodes = [\"us-1\"]\n");
    let typed = format!("\u{feff}{plain}")
        .replace('\n', "\r\n")
        .replace("poisson", "Poisson")
        .replace("us-1", "US-1");
    let [plain, typed] = [plain, typed].map(|text| {
        Simulation::new(&Scenario::parse(&text).unwrap())
            .unwrap()
            .arrivals()
            .collect::<Vec<_>>()
    });
    assert!(!plain.is_empty());
    assert_eq!(plain, typed);
}

#[test]
fn generated_traffic_has_the_size_and_shape_asked_for() {
    assert_eq!(arrivals(r#"{ rate = "80%" }"#).len(), 800);
    assert_eq!(
        arrivals(r#"{ rate = "80%", cost = 2, max_cost = 6 }"#).len(),
        200
    );
    assert_eq!(arrivals(r#"{ rate = "0/s" }"#).len(), 0);
    assert_eq!(
        arrivals(r#"{ burst = 7, every = "2s", at = "1s", until = "6s" }"#).len(),
        21
    );
    assert!(
        (9700..10_300).contains(&arrivals(r#"{ rate = "1000/s", arrivals = "poisson" }"#).len())
    );

    let ramp = arrivals(r#"{ rate = "0/s", ramp_to = "200/s" }"#);
    assert_eq!(ramp.len(), 1000);
    assert_eq!(
        ramp.iter()
            .filter(|arrival| arrival.time < secs(5.0))
            .count(),
        250
    );

    let zipf = arrivals(r#"{ rate = "1000/s", keys = 100, zipf = 1 }"#);
    let count = |key: &str| zipf.iter().filter(|arrival| arrival.key == key).count() as f64;
    assert!((1.8..2.2).contains(&(count("client-0") / count("client-1"))));

    let merged = arrivals(r#"{ rate = "7/s" }, { rate = "11/s", arrivals = "poisson" }"#);
    assert!(merged.is_sorted_by_key(|arrival| arrival.time));
}

#[test]
fn each_route_reaches_the_nodes_that_it_should() {
    let nodes = |traffic| {
        Vec::from_iter(
            arrivals(traffic)
                .iter()
                .map(|arrival| arrival.node)
                .collect::<BTreeSet<_>>(),
        )
    };
    assert_eq!(
        nodes(r#"{ rate = "90/s", nodes = ["eu", "ap-2"] }"#),
        [3, 4, 5, 8]
    );
    assert_eq!(nodes(r#"{ rate = "90/s", route = "sticky" }"#).len(), 1);
    assert_eq!(nodes(r#"{ rate = "90/s", route = "region" }"#).len(), 3);
    assert_eq!(
        nodes(r#"{ rate = "90/s", route = "moving", move_every = "3s" }"#),
        [0, 1, 3, 6]
    );
}

#[test]
fn a_printed_scenario_reads_back_as_itself() {
    let ready = READY
        .iter()
        .map(|ready| Scenario::parse(ready.text).unwrap());
    for scenario in ready.chain((0..200).map(driftgate_sim::swarm::scenario)) {
        let again = Scenario::parse(&scenario.to_toml().unwrap()).unwrap();
        assert_eq!(format!("{again:?}"), format!("{scenario:?}"));
        assert_eq!(
            Simulation::new(&again)
                .unwrap()
                .notes()
                .iter()
                .filter(|note| note.contains("link"))
                .count(),
            0
        );
    }
}

/// The cause, tokens and extra rate of each term, at a limit of 90 a second with no overshoot.
fn terms(mode: &str, fault: &str) -> Vec<String> {
    let rest = format!(
        r#"duration = "60s"
        cluster = {{ on_partition = "{mode}" }}
        policy = [{{ name = "api", limit = "90/s", overshoot = 0 }}]
        fault = [{{ at = "10s", {fault} }}]"#
    );
    let (checker, rules) = simulation(REFERENCE_FLEET, &rest).checker();
    let terms = checker.rule(rules[0].usual()).terms.iter();
    terms
        .map(|term| format!("{}: {:.0} and {:.2}", term.cause, term.tokens, term.rate))
        .collect()
}

#[test]
fn the_network_adds_nothing_to_the_bound_unless_a_split_outlasts_failover() {
    let long = r#"kind = "partition", nodes = ["ap"]"#;
    assert!(terms("hold", long).is_empty());
    assert!(terms("majority", &format!(r#"{long}, until = "15s""#)).is_empty());
    assert!(terms("majority", r#"kind = "loss", loss = "30%""#).is_empty());
    assert!(terms("majority", r#"kind = "lag", delay = "500ms""#).is_empty());
    assert_eq!(
        terms("majority", long),
        ["a split serves 1.33× the limit: 30 and 0.33"]
    );
    assert_eq!(
        terms("open", long),
        ["a split serves 2.00× the limit: 90 and 1.00"]
    );
}

#[test]
fn each_share_that_changes_hands_and_each_wrong_clock_is_a_term() {
    let crash = r#"kind = "crash", nodes = ["eu-1"], until = "40s""#;
    assert_eq!(terms("hold", crash), ["eu-1 starts: 10 and 0.00"]);
    assert_eq!(
        terms("majority", crash),
        [
            "eu-1 is taken over: 10 and 0.00",
            "eu-1 starts: 10 and 0.00"
        ]
    );
    assert_eq!(
        terms("hold", r#"kind = "leave", nodes = ["eu-1"]"#),
        ["eu-1 leaves: 10 and 0.00"]
    );
    assert_eq!(
        terms("hold", r#"kind = "skew", rate = "+1%""#),
        ["a clock is off by +1.000%: 0 and 0.01"]
    );
    assert!(terms("hold", r#"kind = "skew", offset = "-8h""#).is_empty());
}
