//! Limits, durations and percentages read back as they print, and a policy that is accepted works.
#![no_main]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use driftgate_crdt::text::{Percent, Span};
use driftgate_crdt::{Algorithm, Limit, Overshoot, Policies, PolicySpec, Settings};
use driftgate_fuzz::cluster::{Cluster, secs};
use driftgate_fuzz::seed;

const SEEDS: [&str; 7] = [
    "100/s|10%|300ms|token-bucket|50",
    "5000 per hour|0|1h 30m|fixed-window|",
    "1_000/15min|25|0.5s|sliding-window|",
    "10/2 days|2.5 %|1m|leaky-bucket|3",
    "20|100%|2weeks|concurrency|",
    "1000000000/ms|0%|0s|token-bucket|1",
    "1/10years|1000000|10years|token-bucket|1000000000",
];

fn read<T: FromStr<Err: Debug> + Display + Debug + PartialEq>(text: &str) -> Option<T> {
    let value: T = text.parse().ok()?;
    assert_eq!(value.to_string().parse::<T>().unwrap(), value);
    Some(value)
}

fn policy(text: &str) -> Option<Policies> {
    let mut fields = text.split('|');
    let mut field = || fields.next().unwrap_or_default();
    let (limit, overshoot, wait, algorithm) = (field(), field(), field(), field());
    read::<Percent>(overshoot);
    let parsed = (
        read::<Limit>(limit),
        read::<Overshoot>(overshoot),
        read::<Span>(wait),
        read::<Algorithm>(algorithm),
    );
    let mut spec = PolicySpec::new("p", parsed.0?);
    (spec.overshoot, spec.max_wait, spec.algorithm) = (parsed.1?, parsed.2?, parsed.3?);
    spec.burst = field().parse().ok();
    Policies::new(vec![spec]).ok()
}

libfuzzer_sys::fuzz_target!(init: seed(SEEDS), |text: &str| {
    let Some(policies) = policy(text) else {
        return;
    };
    let mut node = Cluster::new(1, Settings::default(), policies);
    let burst = node.remaining(0, "k");
    assert_eq!(node.check(0, "k").is_allowed(), burst > 0);
    for cost in [node.remaining(0, "k"), 1, u64::MAX] {
        node.charge(0, "k", cost, false).retry_after();
        node.run(secs(0.7));
    }
});
