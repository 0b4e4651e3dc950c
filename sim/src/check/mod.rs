//! Judges a limiter by its decisions alone.
//!
//! The checker shares no code with the limiter. It reads a stream of requests and their outcomes,
//! finds the worst interval of every key, and runs one ideal central limiter beside them. Its
//! arithmetic is exact, and its memory follows the keys in use, not the length of the stream.
//!
//! ```
//! use std::time::Duration;
//! use driftgate_sim::check::{Charge, Checker, Kind, Outcome, Request, Rule};
//!
//! let second = Duration::from_secs(1);
//! let mut checker = Checker::new(Duration::ZERO);
//! let api = checker.add_rule(Rule::new("api", Kind::Bucket, 10, second, 10, 1.0));
//! let charges = [Charge { rule: api, key: "alice", cost: 1 }];
//! for _ in 0..12 {
//!     checker.record(&Request::new(second, &charges), Outcome::at(second, true));
//! }
//! let report = checker.finish();
//! assert_eq!(report.overshoot(), 0.2);
//! assert!(!report.within_bound());
//! ```

mod central;
mod keys;
mod meter;
mod outstanding;
mod policy;
mod report;
mod request;
mod rule;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use smallvec::SmallVec;

use self::keys::{Keys, Slot};
use self::meter::Admission;
pub use self::policy::PolicyRules;
pub use self::report::{Client, Durations, Peak, Report, RuleReport, Spread, Tally};
pub use self::request::{Charge, Outcome, Request};
use self::rule::{Exact, Units};
pub use self::rule::{Kind, Rule, Term};

/// How many of the clients refused most a report lists.
const CLIENTS_LISTED: usize = 10;

pub(crate) type Nanos = u64;

/// Saturates, after 584 years.
pub(crate) fn nanos(duration: Duration) -> Nanos {
    Nanos::try_from(duration.as_nanos()).unwrap_or(Nanos::MAX)
}

/// Names a rule of one [`Checker`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RuleId(usize);

impl RuleId {
    /// The rule's place in [`Report::rules`].
    pub fn index(self) -> usize {
        self.0
    }
}

/// A request that has arrived and awaits its [`Outcome`].
#[derive(Debug)]
#[must_use = "hand it to Checker::decide"]
pub struct Pending {
    charges: SmallVec<[(Slot, u64); 2]>,
    hold: Nanos,
    central: bool,
}

impl Pending {
    /// Whether the central limiter admitted the request.
    pub fn central(&self) -> bool {
        self.central
    }
}

/// One rule's report so far, with the exact heights of its peaks.
struct Score {
    rule: Rule,
    report: RuleReport,
    worst: Units,
    breach: Units,
}

/// The streaming checker.
pub struct Checker {
    epoch: Nanos,
    rules: Vec<Exact>,
    scores: Vec<Score>,
    keys: Keys,
    /// Admissions that a later one may still precede in the order of `latest`.
    in_flight: BinaryHeap<Reverse<(Admission, Slot)>>,
    /// The widest gap between `earliest` and `latest` so far.
    widest: Nanos,
    arrived: Nanos,
    decided: Nanos,
    waits: Durations,
    report: Report,
}

impl Checker {
    /// `epoch` is the Unix time at the start of the run, which places fixed windows.
    pub fn new(epoch: Duration) -> Self {
        Self {
            epoch: nanos(epoch),
            rules: Vec::new(),
            scores: Vec::new(),
            keys: Keys::default(),
            in_flight: BinaryHeap::new(),
            widest: 0,
            arrived: 0,
            decided: 0,
            waits: Durations::default(),
            report: Report::default(),
        }
    }

    /// Adds a limit to check.
    pub fn add_rule(&mut self, rule: Rule) -> RuleId {
        self.rules.push(Exact::new(&rule));
        self.keys.add_rule();
        self.scores.push(Score {
            rule,
            report: RuleReport::default(),
            worst: 0,
            breach: 0,
        });
        RuleId(self.rules.len() - 1)
    }

    /// The rule that was added under this id.
    pub fn rule(&self, id: RuleId) -> &Rule {
        &self.scores[id.0].rule
    }

    /// The rules, in the order added.
    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.scores.iter().map(|score| &score.rule)
    }

    /// [`Self::arrive`] and [`Self::decide`] in one, for requests in the order sent. Returns
    /// whether the central limiter admitted the request.
    pub fn record(&mut self, request: &Request<'_>, outcome: Outcome) -> bool {
        let pending = self.arrive(request);
        let central = pending.central;
        self.decide(pending, outcome);
        central
    }

    /// Puts a request to the central limiter.
    ///
    /// # Panics
    /// If it arrived before the previous one.
    pub fn arrive(&mut self, request: &Request<'_>) -> Pending {
        let now = nanos(request.time);
        assert!(now >= self.arrived, "requests must come in order of time");
        self.arrived = now;
        if self.keys.is_crowded() {
            self.keys.sweep(&self.rules, self.horizon(), self.epoch);
        }

        let mut charges = SmallVec::<[(Slot, u64); 2]>::new();
        for charge in request.charges {
            let rule = &self.rules[charge.rule.0];
            let slot = self.keys.find_or_add(charge.rule, rule, charge.key);
            match charges.iter_mut().find(|(known, _)| *known == slot) {
                Some((_, cost)) => *cost = cost.saturating_add(charge.cost),
                None => charges.push((slot, charge.cost)),
            }
        }
        let central = charges.iter().all(|&(slot, cost)| {
            let key = &mut self.keys[slot];
            let rule = &self.rules[key.rule.0];
            cost <= rule.burst
                && key.central.used(rule, now, self.epoch) <= rule.units(rule.burst - cost)
        });
        let hold = nanos(request.hold);
        for &(slot, cost) in &charges {
            let key = &mut self.keys[slot];
            key.pins += 1;
            if central {
                key.central.spend(&self.rules[key.rule.0], now, cost, hold);
            }
        }
        Pending {
            charges,
            hold,
            central,
        }
    }

    /// Records what became of a request.
    ///
    /// # Panics
    /// If its `earliest` is before that of the previous outcome.
    pub fn decide(&mut self, pending: Pending, outcome: Outcome) {
        let earliest = nanos(outcome.earliest);
        let latest = nanos(outcome.latest).max(earliest);
        assert!(
            earliest >= self.decided,
            "outcomes must come in order of time"
        );
        self.meter_until(earliest);
        self.decided = earliest;

        let (admitted, central) = (outcome.allowed == Some(true), pending.central);
        self.report.requests.add(1, admitted, central);
        self.report.unanswered += u64::from(outcome.allowed.is_none());
        self.report.refused_unlike_central += u64::from(central && outcome.allowed == Some(false));
        self.report.admitted_unlike_central += u64::from(admitted && !central);
        if let Some(waited) = outcome.waited {
            self.waits.record(waited);
        }
        for (slot, cost) in pending.charges {
            let key = &mut self.keys[slot];
            key.requests.add(1, admitted, central);
            let report = &mut self.scores[key.rule.0].report;
            report.requests.add(1, admitted, central);
            report.tokens.add(cost, admitted, central);
            if !admitted {
                key.pins -= 1;
                continue;
            }
            let admission = Admission {
                earliest,
                latest,
                cost,
                wall: (outcome.wall).map_or(self.epoch.saturating_add(earliest), nanos),
                released: (outcome.released).map_or(earliest.saturating_add(pending.hold), nanos),
            };
            if latest == earliest {
                self.meter(slot, admission);
            } else {
                self.widest = self.widest.max(latest - earliest);
                self.in_flight.push(Reverse((admission, slot)));
            }
        }
    }

    /// The true level of a key at `now`: its burst, less what the admissions so far still use.
    /// Debt stops at the overshoot, as it does in a node's view.
    pub fn level(&self, rule: RuleId, key: &str, now: Duration) -> f64 {
        let (exact, now) = (&self.rules[rule.0], nanos(now));
        let wall = self.epoch.saturating_add(now);
        let used = (self.keys.find(rule, key))
            .map_or(0, |slot| self.keys[slot].meter.used(exact, now, wall));
        exact.tokens((exact.units(exact.burst) - used).max(-exact.overshoot))
    }

    /// What the worst interval of a key that ends `now` admitted beyond its refill. This is what
    /// the bound limits, so no debt is forgiven.
    pub(crate) fn in_use(&self, rule: RuleId, key: &str, now: Duration) -> f64 {
        let (exact, now) = (&self.rules[rule.0], nanos(now));
        let owed = |slot| {
            self.keys[slot]
                .meter
                .owed(exact, now, self.epoch.saturating_add(now))
        };
        exact.tokens(self.keys.find(rule, key).map_or(0, owed))
    }

    /// How many keys the checker holds in memory.
    pub fn keys_held(&self) -> usize {
        self.keys.len()
    }

    /// Ends the run.
    pub fn finish(mut self) -> Report {
        self.meter_until(Nanos::MAX);
        let mut refused: Vec<_> = self.keys.iter().filter(|key| key.refused() > 0).collect();
        refused.sort_unstable_by_key(|&key| (Reverse(key.refused()), key.rule.0, &key.name));
        let refused_most = (refused.iter().take(CLIENTS_LISTED))
            .map(|key| Client {
                rule: self.scores[key.rule.0].rule.name.clone(),
                key: key.name.to_string(),
                requests: key.requests,
            })
            .collect();
        let run = Duration::from_nanos(self.decided.saturating_add(self.widest));
        let rules = (self.scores.into_iter())
            .map(|Score { rule, report, .. }| {
                let burst = rule.burst.max(1) as f64;
                RuleReport {
                    overshoot: report.worst.as_ref().map_or(0.0, |peak| peak.excess) / burst,
                    bound: rule.ceiling(run) / burst,
                    shortfall: report.tokens.shortfall(),
                    name: rule.name,
                    ..report
                }
            })
            .collect();
        Report {
            waits: self.waits.spread(self.report.requests.offered),
            rules,
            refused_most,
            ..self.report
        }
    }

    /// No admission that is yet to be metered began before this.
    fn horizon(&self) -> Nanos {
        self.decided.saturating_sub(self.widest)
    }

    fn meter_until(&mut self, time: Nanos) {
        while let Some(&Reverse((admission, slot))) = self.in_flight.peek()
            && admission.latest <= time
        {
            self.in_flight.pop();
            self.meter(slot, admission);
        }
    }

    fn meter(&mut self, slot: Slot, admission: Admission) {
        let horizon = self.horizon();
        let key = &mut self.keys[slot];
        key.pins -= 1;
        let (rule, score) = (&self.rules[key.rule.0], &mut self.scores[key.rule.0]);
        let Some(reading) = key.meter.admit(rule, admission, horizon) else {
            return;
        };
        let peak = |excess, from: Nanos| Peak {
            key: key.name.to_string(),
            from: from as f64 / 1e9,
            until: admission.latest as f64 / 1e9,
            excess: rule.tokens(excess),
        };
        let excess = reading.raw.0 - rule.units(rule.burst);
        if excess > score.worst {
            (score.worst, score.report.worst) = (excess, Some(peak(excess, reading.raw.1)));
        }
        let excess = reading.net.0 - rule.units(rule.burst) - rule.overshoot;
        if excess > score.breach {
            (score.breach, score.report.breach) = (excess, Some(peak(excess, reading.net.1)));
        }
    }
}
