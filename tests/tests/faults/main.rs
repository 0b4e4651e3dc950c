//! Five real nodes under load and faults, judged by the simulator's checker.
//!
//! For a long run, with a report of throughput and resources over time:
//!
//! ```text
//! SOAK_FOR=30min cargo test --release --workspace --test cli --test faults -- --ignored --nocapture soak
//! ```

mod faults;
mod fleet;
mod load;
mod usage;

use std::time::Duration;

use driftgate::{OnPartition, Span};

use crate::{faults::Fault, fleet::Fleet, load::Load, usage::Usage};

#[test]
fn every_fault_leaves_the_bound_intact_under_hold() {
    run(OnPartition::Hold, &Fault::WITHOUT_TOOLS, Duration::ZERO);
}

#[test]
#[ignore = "needs libfaketime"]
fn soak_with_failover_and_clock_steps() {
    let length = std::env::var("SOAK_FOR").map_or(Span::default(), |text| text.parse().unwrap());
    let faults = [&Fault::WITHOUT_TOOLS[..], &[Fault::ClockStep]].concat();
    run(OnPartition::Majority, &faults, length.0);
}

/// Goes through `faults` in rounds, once at least and until `length` has passed.
fn run(mode: OnPartition, faults: &[Fault], length: Duration) {
    let mut fleet = Fleet::start(mode, faults.contains(&Fault::ClockStep));
    let load = Load::start(&fleet);
    let mut usage = Usage::default();
    let mut random = fastrand::Rng::with_seed(1);
    usage.sample("start", &fleet, &load);
    loop {
        for fault in faults {
            fault.inflict(&mut fleet, &mut random);
            fleet.wait_until_well();
            usage.sample(&format!("{fault:?}"), &fleet, &load);
        }
        if fleet.elapsed() >= length {
            break;
        }
    }
    let decisions = load.stop();
    println!("{usage}");

    let report = decisions.judge(&fleet.rules());
    for rule in &report.rules {
        println!(
            "{}: admitted {} of {}, a central bucket {}; overshoot {:.1}%, worst interval {:?}",
            rule.name,
            rule.requests.admitted,
            rule.requests.offered,
            rule.requests.central,
            rule.overshoot * 100.0,
            rule.worst,
        );
        assert_eq!(rule.breach, None, "{} broke its bound", rule.name);
        assert!(rule.shortfall < 0.5, "{} served too little", rule.name);
    }

    // The load is heavy enough for the checker to notice a limiter that admits too much.
    let mut halved = fleet.rules();
    halved.iter_mut().for_each(|rule| rule.period *= 2);
    assert!(!decisions.judge(&halved).within_bound());

    fleet.wait_for_full_service();
    usage.assert_level();
}
