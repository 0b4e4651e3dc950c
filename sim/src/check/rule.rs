//! What a limit promises, in the checker's own terms.

use std::time::Duration;

use super::{Nanos, nanos};

/// An amount of tokens times the rule's period in nanoseconds, so that refill is a whole number.
pub(super) type Units = i128;

/// When a spent token comes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// At the refill rate. A leaky bucket is judged as this too, at the time of the decision.
    Bucket,
    /// At the next boundary of the deciding node's wall clock.
    FixedWindow,
    /// One period after it was spent.
    SlidingWindow,
    /// When the permit is released, or one period (the lease) later.
    Concurrency,
}

/// One limit, which holds for each of its keys separately.
#[derive(Clone, Debug)]
pub struct Rule {
    /// The name under which the rule is reported.
    pub name: String,
    /// When a spent token comes back.
    pub kind: Kind,
    /// Tokens per `period`. Only a bucket reads it.
    pub count: u64,
    /// The refill period, the window or the longest lease.
    pub period: Duration,
    /// What a key can spend at once: a bucket's burst, or the limit of any other kind.
    pub burst: u64,
    /// The tokens above `burst` that the operator allows.
    pub overshoot: f64,
    /// What faults may add to that.
    pub terms: Vec<Term>,
    /// How much faster than true time a node's clock may run (0.01 is 1%), which shortens a
    /// sliding window or a lease by as much. A bucket takes it as a [`Term::rate`] instead.
    pub fast_clock: f64,
}

/// Something that adds to the bound, but only for intervals that overlap it.
#[derive(Clone, Debug, PartialEq)]
pub struct Term {
    /// The cause, in words.
    pub cause: String,
    /// When it begins.
    pub from: Duration,
    /// When it is over; `Duration::MAX` for never.
    pub until: Duration,
    /// Tokens that it adds once.
    pub tokens: f64,
    /// Refill that it adds to a bucket while it lasts, as a fraction of the rule's rate.
    pub rate: f64,
}

impl Rule {
    /// A rule with no terms besides the operator's `overshoot`, in tokens.
    pub fn new(
        name: impl Into<String>,
        kind: Kind,
        count: u64,
        period: Duration,
        burst: u64,
        overshoot: f64,
    ) -> Self {
        Self {
            name: name.into(),
            kind,
            count,
            period,
            burst,
            overshoot,
            terms: Vec::new(),
            fast_clock: 0.0,
        }
    }

    /// The most that the bound lets any interval of a run of this length exceed `burst` by.
    pub fn ceiling(&self, run: Duration) -> f64 {
        let terms = self.terms.iter().filter(|term| term.from <= run);
        self.overshoot + terms.map(|term| self.worth(term, run)).sum::<f64>()
    }

    /// The tokens that a term adds to an interval that spans a run of this length.
    pub fn worth(&self, term: &Term, run: Duration) -> f64 {
        let periods = term
            .until
            .min(run)
            .saturating_sub(term.from)
            .div_duration_f64(self.period);
        match self.kind {
            Kind::Bucket => term.tokens + term.rate * self.count as f64 * periods,
            _ => term.tokens,
        }
    }
}

/// A rule in whole numbers.
pub(super) struct Exact {
    pub kind: Kind,
    pub period: Nanos,
    /// The true length of a window or lease on the fastest clock.
    pub shortest_period: Nanos,
    pub burst: u64,
    pub overshoot: Units,
    count: u64,
    /// Running totals of the terms' tokens, by when they begin and by when they end.
    begun: Vec<(Nanos, Units)>,
    ended: Vec<(Nanos, Units)>,
    /// Each change in the extra refill: when, the total until then, and the slope from then on.
    /// The last two are in billionths of a nanosecond of refill.
    stretch: Vec<(Nanos, i128, i128)>,
}

const BILLION: i128 = 1_000_000_000;

impl Exact {
    pub fn new(rule: &Rule) -> Self {
        let period = nanos(rule.period).max(1);
        // Fractions of a token are read to a millionth, which makes "10% of 3" exactly 0.3.
        let units = |tokens: f64| {
            let millionths = (tokens.fract() * 1e6).round() as i128;
            let period = Units::from(period);
            tokens.trunc() as Units * period + millionths * period / 1_000_000
        };
        let totals = |edge: fn(&Term) -> Duration| {
            let mut steps: Vec<_> = (rule.terms.iter())
                .map(|term| (nanos(edge(term)), units(term.tokens)))
                .collect();
            steps.sort_unstable();
            for i in 1..steps.len() {
                steps[i].1 += steps[i - 1].1;
            }
            steps
        };

        let mut bends: Vec<_> = (rule.terms.iter().filter(|term| term.rate > 0.0))
            .flat_map(|term| {
                let slope = (term.rate * 1e9).ceil() as i128;
                [(nanos(term.from), slope), (nanos(term.until), -slope)]
            })
            .collect();
        bends.sort_unstable();
        let mut stretch: Vec<(Nanos, i128, i128)> = Vec::new();
        for (at, change) in bends {
            let (since, total, slope) = stretch.last().copied().unwrap_or_default();
            stretch.push((at, total + slope * i128::from(at - since), slope + change));
        }

        let lost = (period as f64 * rule.fast_clock / (1.0 + rule.fast_clock)).ceil() as Nanos;
        Self {
            kind: rule.kind,
            period,
            shortest_period: period - lost.min(period - 1),
            burst: rule.burst,
            overshoot: units(rule.overshoot),
            count: rule.count,
            begun: totals(|term| term.from),
            ended: totals(|term| term.until),
            stretch,
        }
    }

    pub fn has_terms(&self) -> bool {
        !self.begun.is_empty()
    }

    pub fn units(&self, tokens: u64) -> Units {
        Units::from(tokens) * Units::from(self.period)
    }

    pub fn tokens(&self, units: Units) -> f64 {
        units as f64 / self.period as f64
    }

    /// What a bucket has refilled between time 0 and `at`.
    pub fn refill(&self, at: Nanos) -> Units {
        Units::from(self.count) * Units::from(at)
    }

    /// The same with the refill that the terms add.
    pub fn stretched_refill(&self, at: Nanos) -> Units {
        let passed = self.stretch.partition_point(|bend| bend.0 <= at);
        let extra = passed.checked_sub(1).map_or(0, |i| {
            let (since, total, slope) = self.stretch[i];
            (total + slope * i128::from(at - since)) / BILLION
        });
        self.refill(at) + Units::from(self.count) * extra
    }

    /// The tokens of the terms that began by `at`. Those that overlap `[a, b]` are worth
    /// `begun(b) - ended(a)`.
    pub fn begun(&self, at: Nanos) -> Units {
        total_of(&self.begun, |edge| edge <= at)
    }

    /// The tokens of the terms that were over before `at`.
    pub fn ended(&self, at: Nanos) -> Units {
        total_of(&self.ended, |edge| edge < at)
    }
}

fn total_of(steps: &[(Nanos, Units)], passed: impl Fn(Nanos) -> bool) -> Units {
    let count = steps.partition_point(|step| passed(step.0));
    count.checked_sub(1).map_or(0, |i| steps[i].1)
}
