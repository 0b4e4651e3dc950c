//! Draws a whole scenario from one seed.
//!
//! Times are drawn in drift windows, so a run costs about the same whatever the window is.

use std::ops::Range;
use std::time::Duration;

use driftgate_crdt::text::{Percent, Span};
use driftgate_crdt::{Algorithm, Limit, OnPartition, Overshoot, PolicySpec};
use rand::RngExt;

use crate::Scenario;
use crate::random::{Rng, rng};
use crate::scenario::{
    Also, Arrivals, ClusterSettings, Direction, Fault, FaultKind, Link, Load, Network, Region,
    Retry, Route, Traffic,
};

/// About the most requests that one stream makes.
const REQUESTS: f64 = 400.0;

/// The scenario of a seed. All of its faults are over when its traffic ends.
pub fn scenario(seed: u64) -> Scenario {
    let mut draw = Draw {
        rng: rng(seed, "swarm", 0),
        window: Duration::ZERO,
        end: Duration::ZERO,
        scenario: Scenario {
            seed,
            ..Scenario::default()
        },
    };
    draw.window = Duration::from_millis(draw.pick(&[100, 250, 1000, 1000, 3000]));
    draw.end = draw.windows(6.0..24.0);
    draw.scenario.duration = Some(Span(draw.end));
    draw.fleet();
    for index in 0..draw.pick(&[1, 1, 1, 2, 2, 3]) {
        draw.policy(index);
    }
    for _ in 0..draw.rng.random_range(1..=4) {
        draw.traffic();
    }
    // Each run has its own few kinds of fault, so that no kind always hides another.
    let kinds: Vec<_> = (0..draw.rng.random_range(1..=4))
        .map(|_| draw.kind())
        .collect();
    for _ in 0..draw.rng.random_range(0..=5) {
        let kind = draw.pick(&kinds);
        draw.fault(kind);
    }
    draw.scenario
}

struct Draw {
    rng: Rng,
    window: Duration,
    end: Duration,
    scenario: Scenario,
}

impl Draw {
    fn pick<T: Clone>(&mut self, from: &[T]) -> T {
        from[self.rng.random_range(0..from.len())].clone()
    }

    fn chance(&mut self, odds: f64) -> bool {
        self.rng.random_bool(odds)
    }

    fn percent(&mut self, from: &[f64]) -> Percent {
        Percent::from_fraction(self.pick(from) / 100.0)
    }

    /// So many drift windows, in whole milliseconds.
    fn windows(&mut self, range: Range<f64>) -> Duration {
        let millis = self.window.as_millis() as f64 * self.rng.random_range(range);
        Duration::from_millis(millis.ceil().max(1.0) as u64)
    }

    fn moment(&mut self) -> Duration {
        Duration::from_millis(self.rng.random_range(0..self.end.as_millis() as u64))
    }

    fn node(&mut self) -> String {
        let region = self.pick(&self.scenario.regions.clone());
        format!("{}-{}", region.name, self.rng.random_range(0..region.nodes))
    }

    /// A node, or a region if that is not the whole fleet.
    fn place(&mut self) -> Vec<String> {
        let regions = self.scenario.regions.clone();
        vec![if regions.len() > 1 && self.chance(0.4) {
            self.pick(&regions).name
        } else {
            self.node()
        }]
    }

    fn fleet(&mut self) {
        let failover = self.windows(2.0..7.0);
        let modes = [
            OnPartition::Majority,
            OnPartition::Majority,
            OnPartition::Hold,
            OnPartition::Hold,
            OnPartition::Open,
        ];
        self.scenario.cluster = ClusterSettings {
            drift_window: Some(Span(self.window)),
            on_partition: Some(self.pick(&modes)),
            failover_after: Some(Span(failover)),
            forget_after: self.chance(0.1).then_some(Span(failover * 2)),
            ..ClusterSettings::default()
        };
        // One seed in ten draws a fleet that is large enough for relays.
        let nodes: usize = match self.scenario.seed % 10 {
            2 => self.pick(&[12, 13, 14, 16]),
            _ => self.pick(&[2, 2, 3, 3, 3, 4, 4, 5, 5, 6, 7, 9]),
        };
        let names = &["us", "eu", "ap"][..self.rng.random_range(1..=nodes.min(3))];
        for (index, name) in names.iter().enumerate() {
            let nodes = (nodes - index).div_ceil(names.len());
            self.scenario.regions.push(Region {
                name: (*name).to_owned(),
                nodes,
            });
            for other in &names[..index] {
                let between = vec![(*other).to_owned(), (*name).to_owned()];
                let delay = Some(Span(self.windows(0.005..0.12)));
                self.scenario.links.push(Link {
                    between,
                    delay,
                    ..Link::default()
                });
            }
        }
        self.scenario.network = Network {
            jitter: self.percent(&[0.0, 10.0, 50.0]),
            duplicate: self.percent(&[0.0, 0.0, 0.0, 10.0]),
            ..Network::default()
        };
    }

    fn policy(&mut self, index: usize) {
        use Algorithm::*;
        let algorithm = self.pick(&[
            TokenBucket,
            TokenBucket,
            TokenBucket,
            LeakyBucket,
            FixedWindow,
            SlidingWindow,
            Concurrency,
        ]);
        let count = self.pick(&[1, 3, 5, 10, 20, 20, 50, 100, 100, 1000, 1_000_000]);
        let period = match self.rng.random_range(0..8) {
            _ if algorithm == Concurrency => Duration::ZERO,
            0 => Duration::from_secs(3600),
            1 => self.windows(0.05..0.5),
            2..5 => self.window,
            _ => self.windows(1.0..12.0),
        };
        let overshoot = match self.chance(0.1) {
            true => Overshoot::Count(self.pick(&[1, 5])),
            false => Overshoot::Percent(self.percent(&[0.0, 0.0, 10.0, 10.0, 50.0])),
        };
        let burst = (count as f64 * self.pick(&[0.1, 0.5, 2.0])).ceil() as u64;
        let policy = PolicySpec {
            algorithm,
            burst: (algorithm.is_bucket() && self.chance(0.3)).then_some(burst),
            overshoot,
            max_wait: Span(self.window * self.pick(&[0, 1, 3, 3, 3, 3, 15]) / 10),
            lease: Span(self.windows(0.5..6.0)),
            ..PolicySpec::new(format!("p{index}"), Limit::new(count, period))
        };
        self.scenario.policies.push(policy);
    }

    fn traffic(&mut self) {
        let policies = self.scenario.policies.clone();
        let policy = self.pick(&policies);
        let burst = policy.burst.unwrap_or(policy.limit.count);
        let mut traffic = Traffic {
            policy: Some(policy.name.clone()),
            keys: Some(self.pick(&[1, 1, 1, 2, 3])),
            route: self.pick(&[
                Route::Even,
                Route::Random,
                Route::Random,
                Route::Sticky,
                Route::Region,
                Route::Moving,
            ]),
            retry: self.pick(&[
                Retry::Never,
                Retry::Never,
                Retry::Never,
                Retry::Never,
                Retry::AtOnce,
                Retry::AsTold,
            ]),
            hold: Some(Span(self.windows(0.02..2.5))),
            ..Traffic::default()
        };
        traffic.attempts = (traffic.retry != Retry::Never).then_some(2);
        traffic.move_every = (traffic.route == Route::Moving).then(|| Span(self.windows(0.2..4.0)));
        if self.chance(0.4) {
            traffic.nodes = self.place();
        }
        if self.chance(0.4) {
            traffic.at = Span(self.moment());
        }

        // A large limit is spent in large requests, so that it too runs out.
        let cost = burst.div_ceil(self.pick(&[20, 50]));
        traffic.cost = Some(cost);
        if self.chance(0.3) {
            traffic.max_cost = Some(cost.max(self.pick(&[cost * 3, burst / 2, burst + 1])));
        }
        if self.chance(0.35) {
            let size = burst.div_ceil(cost) * self.pick(&[1, 1, 2, 4]);
            let often = self.end.mul_f64(size as f64 / REQUESTS).as_millis() as u64;
            traffic.burst = Some(size);
            traffic.every = Some(Span(
                self.windows(0.3..6.0).max(Duration::from_millis(often)),
            ));
        } else {
            let cycle = match policy.algorithm {
                Algorithm::Concurrency => traffic.hold.unwrap_or_default().0,
                _ => policy.limit.period,
            };
            let fits = (burst as f64
                + policy.limit.count as f64 * self.end.div_duration_f64(cycle))
                / cost as f64;
            let count = (fits * self.pick(&[0.3, 0.8, 1.2, 3.0, 10.0])).clamp(10.0, REQUESTS);
            traffic.rate = Some(Load::Requests(Limit::new(count as u64, self.end)));
            traffic.arrivals = self.pick(&[Arrivals::Even, Arrivals::Poisson, Arrivals::Poisson]);
        }

        for other in policies.iter().filter(|other| other.name != policy.name) {
            if self.chance(0.4) {
                traffic.also.push(Also {
                    policy: other.name.clone(),
                    key: self.chance(0.5).then(|| "client-0".to_owned()),
                    cost: Some(other.burst.unwrap_or(other.limit.count).div_ceil(30)),
                });
            }
        }
        self.scenario.traffic.push(traffic);
    }

    fn kind(&mut self) -> FaultKind {
        use FaultKind::*;
        self.pick(&[
            Partition, Partition, Crash, Crash, Pause, Lag, Loss, Loss, Skew, Duplicate, Reorder,
            Join, Leave, Restart, Failover,
        ])
    }

    fn fault(&mut self, kind: FaultKind) {
        use FaultKind::*;
        let at = self.moment();
        let length = if self.chance(0.5) {
            self.windows(0.05..2.0)
        } else {
            self.windows(2.0..16.0)
        };
        let mut fault = Fault::new(kind, self.place(), at, Some(self.end.min(at + length)));
        if matches!(kind, Partition | Lag | Loss | Duplicate | Reorder) {
            fault.direction = self.pick(&[
                Direction::Both,
                Direction::Both,
                Direction::Both,
                Direction::In,
                Direction::Out,
            ]);
            match self.rng.random_range(0..4) {
                0 => fault.peers = self.place(),
                1 if kind != Partition => fault.nodes.clear(),
                _ => {}
            }
        }
        match kind {
            Lag => {
                (fault.delay, fault.jitter) = (
                    Some(Span(self.windows(0.05..1.5))),
                    Some(self.percent(&[0.0, 20.0])),
                )
            }
            Reorder => fault.delay = Some(Span(self.windows(0.05..2.5))),
            Loss => fault.loss = Some(self.percent(&[5.0, 30.0, 30.0, 70.0])),
            Duplicate => fault.duplicate = Some(self.percent(&[20.0, 100.0])),
            Skew => {
                let seconds: i64 = self.pick(&[0, 1, -3, 28_800, -28_800]);
                fault.offset = Some(seconds * 1_000_000_000);
                fault.rate = Some(self.percent(&[0.0, 0.0, 0.01, 1.0, -1.0, 5.0, -5.0]));
                fault.tick = self.chance(0.3).then_some(Span(Duration::from_millis(4)));
            }
            Join => fault.until = None,
            Restart => {
                fault.nodes.clear();
                (fault.every, fault.downtime) = (
                    Some(Span(self.windows(0.5..4.0))),
                    Some(Span(self.windows(0.05..1.0))),
                );
            }
            Partition | Crash | Pause | Leave | Failover => {}
        }
        self.scenario.faults.push(fault);
    }
}
