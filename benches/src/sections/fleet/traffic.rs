//! The traffic patterns that a cluster is judged on, each on a key of its own, all at once.

use std::time::Duration;

use driftgate_sim::check::{Charge, Checker, Kind, Outcome, Report, Request, Rule};
use serde::{Deserialize, Serialize};

use crate::support::host;

/// Tokens a second, and the burst.
pub const LIMIT: u32 = 100;
pub const DIAL: f64 = 0.1;

/// When a request is sent, in seconds from the start, and to which node.
pub type Arrival = (f64, usize);

pub struct Pattern {
    pub name: &'static str,
    /// The largest shortfall that meets the target.
    pub shortfall: f64,
    /// Takes the number of nodes and the length of the run.
    pub arrivals: fn(usize, f64) -> Vec<Arrival>,
}

fn steady(load: f64, seconds: f64, node: impl Fn(usize, f64) -> usize) -> Vec<Arrival> {
    let gap = 1.0 / (load * f64::from(LIMIT));
    let times = (0..(seconds / gap) as usize).map(|nth| (nth, nth as f64 * gap));
    times.map(|(nth, time)| (time, node(nth, time))).collect()
}

fn burst(size: u32, time: f64, node: usize) -> Vec<Arrival> {
    vec![(time, node); size as usize]
}

pub const PATTERNS: [Pattern; 8] = [
    Pattern {
        name: "a full burst on every node",
        shortfall: 0.005,
        arrivals: |nodes, _| {
            (0..nodes)
                .flat_map(|node| burst(LIMIT, 1.0, node))
                .collect()
        },
    },
    Pattern {
        name: "a full burst on one node",
        shortfall: 0.0,
        arrivals: |_, _| burst(LIMIT, 2.0, 0),
    },
    Pattern {
        name: "10× the limit, spread",
        shortfall: 0.005,
        arrivals: |nodes, seconds| steady(10.0, seconds, |nth, _| nth % nodes),
    },
    Pattern {
        name: "10× the limit, one node",
        shortfall: 0.005,
        arrivals: |_, seconds| steady(10.0, seconds, |_, _| 1),
    },
    Pattern {
        name: "80%, spread",
        shortfall: 0.001,
        arrivals: |nodes, seconds| steady(0.8, seconds, |nth, _| nth % nodes),
    },
    Pattern {
        name: "80%, one node",
        shortfall: 0.001,
        arrivals: |_, seconds| steady(0.8, seconds, |_, _| 2),
    },
    Pattern {
        name: "80%, moving every 2 s",
        shortfall: 0.001,
        arrivals: |nodes, seconds| steady(0.8, seconds, |_, time| (time / 2.0) as usize % nodes),
    },
    Pattern {
        name: "50% on one node, then the rest at once",
        // One token of the burst, out of the 300 of the whole run.
        shortfall: 1.0 / 299.0,
        arrivals: |_, _| [steady(0.5, 4.0, |_, _| 0), burst(LIMIT - 1, 4.0, 0)].concat(),
    },
];

/// One request and its answer, on the clock that all processes share.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Record {
    pub pattern: usize,
    sent: Duration,
    answered: Duration,
    allowed: bool,
}

/// Sends the requests of every pattern that go to a node that `is_ours`, each in a task of its own.
pub async fn play<F: Future<Output = bool> + Send + 'static>(
    (nodes, seconds, start): (usize, f64, Duration),
    is_ours: impl Fn(usize) -> bool,
    check: impl Fn(usize, &'static str) -> F,
) -> Vec<Record> {
    let mut schedule = Vec::new();
    for (pattern, Pattern { arrivals, .. }) in PATTERNS.iter().enumerate() {
        let ours = arrivals(nodes, seconds)
            .into_iter()
            .filter(|&(_, node)| is_ours(node));
        schedule.extend(ours.map(|(time, node)| (Duration::from_secs_f64(time), node, pattern)));
    }
    schedule.sort();
    let mut checks = tokio::task::JoinSet::new();
    for (time, node, pattern) in schedule {
        sleep_until(start + time).await;
        let check = check(node, PATTERNS[pattern].name);
        checks.spawn(async move {
            let sent = host::now() - start;
            let allowed = check.await;
            Record {
                pattern,
                sent,
                answered: host::now() - start,
                allowed,
            }
        });
    }
    checks.join_all().await
}

pub async fn sleep_until(time: Duration) {
    if let Some(wait) = time.checked_sub(host::now()) {
        tokio::time::sleep(wait).await;
    }
}

/// What the simulator's checker makes of one pattern's decisions.
pub fn judge(records: &[Record], pattern: usize) -> Report {
    let mut records: Vec<_> = records
        .iter()
        .filter(|one| one.pattern == pattern)
        .collect();
    records.sort_by_key(|record| record.sent);
    let (limit, second) = (u64::from(LIMIT), Duration::from_secs(1));
    let rule = Rule::new(
        "api",
        Kind::Bucket,
        limit,
        second,
        limit,
        DIAL * limit as f64,
    );
    let mut checker = Checker::new(Duration::ZERO);
    let charges = [Charge {
        rule: checker.add_rule(rule),
        key: "",
        cost: 1,
    }];
    for record in records {
        let outcome = Outcome::between(record.sent, record.answered, record.allowed);
        checker.record(&Request::new(record.sent, &charges), outcome);
    }
    checker.finish()
}
