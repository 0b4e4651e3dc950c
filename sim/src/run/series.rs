//! A run over time, in a fixed number of samples.

use std::collections::VecDeque;
use std::time::Duration;

use serde::Serialize;

use super::Decided;
use crate::check::{Checker, Durations, Nanos, PolicyRules, RuleId, Spread, Tally, nanos};
use crate::{Arrival, Cluster, Simulation};

pub(super) const SAMPLES: u64 = 400;

/// How many of the watched key's latest spends are kept, to tell how far back a view lags.
const SPENDS_KEPT: usize = 1 << 14;

/// A run over time, with the busiest key watched closely.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Series {
    /// The index of the watched key's policy.
    pub policy: usize,
    /// The watched key.
    pub key: String,
    /// The time between samples.
    pub step: Duration,
    /// One for each step, in order.
    pub samples: Vec<Sample>,
}

/// What happened in one step of a [`Series`], and the state at its end.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    /// When the step ends.
    pub time: Duration,
    /// The requests of all keys: offered when they arrive, and admitted when they are decided.
    pub all: Tally,
    /// The tokens of the watched key.
    pub key: Tally,
    /// The true level of the watched key.
    pub level: f64,
    /// Its tokens admitted and not yet come back, however far beyond the burst.
    pub in_use: f64,
    /// Each node's view of the watched key less its true level, in tokens; `None` for a node
    /// that is down or paused.
    pub drift: Vec<Option<f64>>,
    /// How many of the requests decided had waited.
    pub waits: u64,
    /// The longest of those waits.
    pub longest_wait: Duration,
    /// The limiter's messages.
    pub messages: u64,
    /// Their bytes.
    pub bytes: u64,
}

/// How far the nodes' views of the busiest key were from the truth.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Drift {
    /// The key's policy.
    pub policy: String,
    /// The key.
    pub key: String,
    /// The median distance, in tokens.
    pub p50: f64,
    /// Its 99th percentile.
    pub p99: f64,
    /// The largest.
    pub max: f64,
    /// How long a spend took to reach every node: in each sample where the stalest view lacked
    /// tokens that had been spent, how far back one must go to find that many.
    pub lag: Spread,
}

pub(super) struct Recorder {
    series: Series,
    policy: String,
    rule: Option<RuleId>,
    nodes: usize,
    current: Sample,
    next: Nanos,
    end: Nanos,
    sent: (u64, u64),
    spends: VecDeque<(Duration, u64)>,
    lags: Durations,
}

impl Recorder {
    pub fn new(simulation: &Simulation, rules: &[PolicyRules], samples: u64) -> Self {
        let busiest = (simulation.streams.iter().rev())
            .map(|stream| (stream.policy, stream.busiest_key()))
            .max_by(|a, b| a.1.1.total_cmp(&b.1.1));
        let (policy, (key, _)) = busiest.unwrap_or_default();
        let end = nanos(simulation.duration());
        let step = end.div_ceil(samples);
        Self {
            policy: simulation.policies()[policy].name().to_owned(),
            rule: rules[policy].for_key(&key),
            nodes: simulation.nodes().len(),
            series: Series {
                policy,
                key: key.into(),
                step: Duration::from_nanos(step),
                samples: Vec::new(),
            },
            current: Sample::default(),
            next: step,
            end,
            sent: (0, 0),
            spends: VecDeque::new(),
            lags: Durations::default(),
        }
    }

    #[inline]
    pub fn next_time(&self) -> Nanos {
        self.next
    }

    /// What a request costs the watched key.
    #[inline]
    fn watched_cost(&self, simulation: &Simulation, arrival: &Arrival) -> u64 {
        let charges = simulation.charges(arrival);
        let watched = charges
            .filter(|&(policy, key, _)| policy == self.series.policy && key == self.series.key);
        watched.fold(0, |sum, (.., cost)| sum.saturating_add(cost))
    }

    #[inline]
    pub fn arrive(&mut self, simulation: &Simulation, arrival: &Arrival, central: bool) {
        let cost = self.watched_cost(simulation, arrival);
        self.current.all.add(1, false, central);
        self.current.key.add(cost, false, central);
    }

    #[inline]
    pub fn record(&mut self, simulation: &Simulation, decided: &Decided<'_>) {
        if decided.allowed {
            let cost = self.watched_cost(simulation, decided.arrival);
            self.current.all.admitted += 1;
            self.current.key.admitted = self.current.key.admitted.saturating_add(cost);
            if cost > 0 {
                self.spends.truncate(SPENDS_KEPT - 1);
                self.spends.push_front((decided.decided, cost));
            }
        }
        let sample = &mut self.current;
        if decided.decided > decided.arrival.time {
            sample.waits += 1;
            sample.longest_wait = sample.longest_wait.max(decided.waited());
        }
    }

    pub fn sample(&mut self, cluster: &Cluster<'_>, checker: &Checker) {
        let (time, key) = (cluster.now(), &self.series.key);
        let level = self.rule.map(|rule| checker.level(rule, key, time));
        let drift = |node| {
            let (engine, now) = cluster.engine(node)?;
            let policy = engine.table().policy_id(&self.policy, None)?;
            Some(engine.table().inspect(&now, policy, key)?.view - level?)
        };
        let sent = cluster.sent().limiter;
        let sample = Sample {
            time,
            level: level.unwrap_or_default(),
            in_use: self
                .rule
                .map_or(0.0, |rule| checker.in_use(rule, key, time)),
            drift: (0..self.nodes).map(drift).collect(),
            messages: sent.messages - self.sent.0,
            bytes: sent.bytes - self.sent.1,
            ..std::mem::take(&mut self.current)
        };
        let mut unheard =
            (sample.drift.iter().flatten()).fold(0.0, |most, drift| drift.round().max(most));
        let is_unheard = |spend: &&(Duration, u64)| {
            unheard -= spend.1 as f64;
            unheard >= 0.0
        };
        if let Some(oldest) = self.spends.iter().take_while(is_unheard).last() {
            self.lags.record(time - oldest.0);
        }
        self.series.samples.push(sample);
        self.sent = (sent.messages, sent.bytes);
        self.next = match self.next < self.end {
            true => self.end.min(self.next + nanos(self.series.step)),
            false => Nanos::MAX,
        };
    }

    pub fn finish(mut self) -> (Series, Drift) {
        // Requests that were still waiting at the end belong to the last step.
        if let Some(last) = self.series.samples.last_mut() {
            last.all += self.current.all;
            last.key += self.current.key;
            last.waits += self.current.waits;
            last.longest_wait = last.longest_wait.max(self.current.longest_wait);
        }
        let drifts = self.series.samples.iter().flat_map(|sample| &sample.drift);
        let mut distances: Vec<_> = drifts.flatten().map(|drift| drift.abs()).collect();
        distances.sort_unstable_by(f64::total_cmp);
        let quantile = |q: f64| {
            let at = (distances.len().saturating_sub(1) as f64 * q).ceil() as usize;
            distances.get(at).copied().unwrap_or_default()
        };
        let drift = Drift {
            policy: self.policy,
            key: self.series.key.clone(),
            p50: quantile(0.5),
            p99: quantile(0.99),
            max: quantile(1.0),
            lag: self.lags.spread(self.series.samples.len() as u64),
        };
        (self.series, drift)
    }
}
