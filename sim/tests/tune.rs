//! The tuner's answers hold when they are run.

use std::sync::Mutex;

use driftgate_sim::tune::{Goal, tune};
use driftgate_sim::{Scenario, Simulation};

/// A full burst on one node needs loans from a region that is 200 ms away and back.
const FAR_BURST: &str = r#"
duration = "3s"
region = [{ name = "us", nodes = 1 }, { name = "ap", nodes = 1 }]
link = [{ between = ["us", "ap"], delay = "100ms" }]
policy = [{ name = "api", limit = "100/min" }, { name = "other", limit = "1/s" }]
traffic = [{ policy = "api", burst = 100, at = "1s", nodes = ["us"] }]
"#;

fn goal(wait: &str) -> Goal {
    Goal {
        overshoot: "10%".parse().unwrap(),
        shortfall: "0%".parse().unwrap(),
        wait: wait.parse().unwrap(),
        waiting: "100%".parse().unwrap(),
        policy: Some("api".to_owned()),
        seeds: 2,
    }
}

#[test]
fn the_chosen_setting_gives_what_was_asked_and_touches_one_policy() {
    let scenario = Scenario::parse(FAR_BURST).unwrap();
    let furthest = Mutex::new((0, 0));
    let tuning = tune(&scenario, &goal("300ms"), |done, planned| {
        let mut furthest = furthest.lock().unwrap();
        *furthest = (done, planned).max(*furthest);
    })
    .unwrap();
    let runs = tuning.trials.iter().map(|trial| trial.seeds).sum();
    assert_eq!(furthest.into_inner().unwrap(), (runs, runs));

    let best = tuning.best();
    assert!(best.meets_goal && best.seeds == 8);
    assert_eq!(best.setting.max_wait.to_string(), "300ms");
    let tuned = best.setting.apply(&scenario, Some("api"));
    assert_eq!(tuned.policies[1], scenario.policies[1]);
    assert_eq!(
        Simulation::new(&tuned)
            .unwrap()
            .run()
            .measures
            .requests
            .admitted,
        100
    );
}

#[test]
fn a_wait_below_the_round_trip_cannot_be_met_and_the_nearest_says_so() {
    let tuning = tune(
        &Scenario::parse(FAR_BURST).unwrap(),
        &goal("100ms"),
        |_, _| (),
    )
    .unwrap();
    assert!(tuning.trials.iter().all(|trial| !trial.meets_goal));
    let excesses: Vec<_> = tuning
        .best()
        .excesses(&tuning.goal)
        .map(|excess| excess.0)
        .collect();
    assert_eq!(excesses, ["wait"]);
}

#[test]
fn an_unknown_policy_is_named() {
    let goal = Goal {
        policy: Some("apj".to_owned()),
        ..goal("1s")
    };
    let error = tune(&Scenario::parse(FAR_BURST).unwrap(), &goal, |_, _| ()).unwrap_err();
    assert!(
        error
            .to_string()
            .contains("no policy \"apj\"; the scenario has api, other")
    );
}
