//! The measures of a finished run.

use std::ops::AddAssign;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

/// Everything that the checker measured.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Report {
    /// Requests, each counted once however many limits it is under.
    pub requests: Tally,
    /// Requests that got no answer. They count as offered and not admitted.
    pub unanswered: u64,
    /// Requests refused here that the central limiter admitted.
    pub refused_unlike_central: u64,
    /// Requests admitted here that the central limiter refused.
    pub admitted_unlike_central: u64,
    /// How many checks waited, and for how long.
    pub waits: Spread,
    /// One entry for each rule, in the order added.
    pub rules: Vec<RuleReport>,
    /// The clients refused most, worst first.
    pub refused_most: Vec<Client>,
}

impl Report {
    /// Whether every interval of every key kept its rule's bound.
    pub fn within_bound(&self) -> bool {
        self.rules.iter().all(|rule| rule.breach.is_none())
    }

    /// The largest overshoot of any rule, as a fraction of its burst.
    pub fn overshoot(&self) -> f64 {
        (self.rules.iter().map(|rule| rule.overshoot)).fold(0.0, f64::max)
    }

    /// The largest shortfall of any rule, as a fraction of what the central limiter admitted.
    pub fn shortfall(&self) -> f64 {
        (self.rules.iter().map(|rule| rule.shortfall)).fold(0.0, f64::max)
    }
}

/// What was asked for and what was granted, in requests or in tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Tally {
    /// Asked for.
    pub offered: u64,
    /// Granted by the limiter under test.
    pub admitted: u64,
    /// Granted by one ideal central limiter, of the same arrivals.
    pub central: u64,
}

impl Tally {
    /// `max(0, central - admitted) / central`.
    pub fn shortfall(&self) -> f64 {
        self.central.saturating_sub(self.admitted) as f64 / self.central.max(1) as f64
    }

    /// Counts one request, or its cost.
    #[inline]
    pub fn add(&mut self, amount: u64, admitted: bool, central: bool) {
        self.offered = self.offered.saturating_add(amount);
        self.admitted = self.admitted.saturating_add(amount * u64::from(admitted));
        self.central = self.central.saturating_add(amount * u64::from(central));
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.offered = self.offered.saturating_add(other.offered);
        self.admitted = self.admitted.saturating_add(other.admitted);
        self.central = self.central.saturating_add(other.central);
    }
}

/// The measures of one rule, over all its keys.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct RuleReport {
    /// The rule's name.
    pub name: String,
    /// Requests under this rule.
    pub requests: Tally,
    /// Their cost.
    pub tokens: Tally,
    /// The largest `(admitted - rate × T - burst) / burst` of any interval of any key, or 0.
    pub overshoot: f64,
    /// The most that the bound allows that to be: the dial plus every term.
    pub bound: f64,
    /// The shortfall in tokens.
    pub shortfall: f64,
    /// The interval with the largest overshoot, if any had one.
    pub worst: Option<Peak>,
    /// The interval that exceeded its own bound by most, if any did.
    pub breach: Option<Peak>,
}

/// An interval in which one key was admitted too much.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Peak {
    /// The key.
    pub key: String,
    /// Its start, in seconds.
    pub from: f64,
    /// Its end, in seconds.
    pub until: f64,
    /// The tokens too many.
    pub excess: f64,
}

/// The requests of one key under one rule.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Client {
    /// The rule's name.
    pub rule: String,
    /// The key.
    pub key: String,
    /// Its requests.
    pub requests: Tally,
}

/// How often something took time, and how long it took when it did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Spread {
    /// How many took time.
    pub count: u64,
    /// Their fraction of all.
    pub share: f64,
    /// The median, in milliseconds.
    pub p50_ms: f64,
    /// The 99th percentile, in milliseconds.
    pub p99_ms: f64,
    /// The longest, in milliseconds.
    pub max_ms: f64,
}

/// Collects the durations for a [`Spread`].
#[derive(Clone, Debug, Default)]
pub struct Durations {
    /// In microseconds. Made on first use, since most short runs have nothing to record.
    histogram: Option<Histogram<u64>>,
    max: Duration,
}

impl Durations {
    /// Adds one.
    pub fn record(&mut self, duration: Duration) {
        self.max = self.max.max(duration);
        let histogram = (self.histogram)
            .get_or_insert_with(|| Histogram::new(3).expect("three digits are supported"));
        let micros = u64::try_from(duration.as_micros()).unwrap_or(u64::MAX);
        if histogram.record(micros).is_err() {
            histogram.saturating_record(micros);
        }
    }

    /// The figures so far, out of `all` occasions.
    pub fn spread(&self, all: u64) -> Spread {
        let Some(histogram) = &self.histogram else {
            return Spread::default();
        };
        let max_ms = self.max.as_nanos() as f64 / 1e6;
        let quantile = |q| (histogram.value_at_quantile(q) as f64 / 1e3).min(max_ms);
        Spread {
            count: histogram.len(),
            share: histogram.len() as f64 / all.max(1) as f64,
            p50_ms: quantile(0.5),
            p99_ms: quantile(0.99),
            max_ms,
        }
    }
}
