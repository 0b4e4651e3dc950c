//! Finds the worst interval of one key, one admission at a time.

use std::collections::VecDeque;

use super::Nanos;
use super::outstanding::Outstanding;
use super::rule::{Exact, Kind, Units};

/// Windows remembered for a key. Nodes with different wall clocks are in different windows.
const WINDOWS_KEPT: usize = 256;

/// Tokens that were admitted at some time from `earliest` to `latest`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Admission {
    pub latest: Nanos,
    pub earliest: Nanos,
    pub cost: u64,
    /// The Unix time that the deciding node's windows had at `earliest`.
    pub wall: Nanos,
    pub released: Nanos,
}

/// The worst interval that ends with an admission.
pub(super) struct Reading {
    /// What it admitted beyond its refill, and when it began.
    pub raw: (Units, Nanos),
    /// The same, less the terms that overlap it.
    pub net: (Units, Nanos),
}

/// One key's admissions, as far as they can still matter.
pub(super) enum Meter {
    Bucket {
        raw: Backlog,
        net: Option<Box<Backlog>>,
        /// The refill at which the bucket is full again, if its debt stops at the overshoot.
        full_at: Units,
    },
    Windows(VecDeque<Window>),
    Out(Outstanding),
}

pub(super) struct Window {
    number: u64,
    spent: u64,
    first: Nanos,
    last: Nanos,
}

impl Meter {
    pub fn new(rule: &Exact) -> Self {
        match rule.kind {
            Kind::Bucket => Self::Bucket {
                raw: Backlog::default(),
                net: rule.has_terms().then(Box::default),
                full_at: 0,
            },
            Kind::FixedWindow => Self::Windows(VecDeque::new()),
            Kind::SlidingWindow | Kind::Concurrency => Self::Out(Outstanding::default()),
        }
    }

    /// Admissions come in the order of `latest`, and none still to come began before `horizon`.
    pub fn admit(&mut self, rule: &Exact, admission: Admission, horizon: Nanos) -> Option<Reading> {
        let Admission {
            earliest,
            latest,
            cost,
            ..
        } = admission;
        let reading = |spent: u64, from: Nanos, touched_from: Nanos| Reading {
            raw: (rule.units(spent), from),
            net: (
                rule.units(spent) - (rule.begun(latest) - rule.ended(touched_from)),
                from,
            ),
        };
        match self {
            Self::Bucket { raw, net, full_at } => {
                let (cost, refill) = (rule.units(cost), rule.refill(latest));
                let deepest = refill + rule.units(rule.burst) + rule.overshoot;
                *full_at = deepest.min(refill.max(*full_at) + cost);
                let last = raw.add(rule.refill(earliest), cost, earliest, horizon, |at| {
                    rule.refill(at)
                });
                let raw = (last.end - refill, last.began);
                let net = net.as_mut().map_or(raw, |net| {
                    let before = |at| rule.stretched_refill(at) + rule.ended(at);
                    let last = net.add(before(earliest), cost, earliest, horizon, before);
                    let supply = rule.stretched_refill(latest) + rule.begun(latest);
                    (last.end - supply, last.began)
                });
                Some(Reading { raw, net })
            }
            Self::Windows(windows) => {
                let number = admission.wall / rule.period;
                // A decision that may have fallen on either side of a boundary proves nothing.
                if admission.wall.saturating_add(latest - earliest) / rule.period != number {
                    return None;
                }
                let known = windows.iter().rposition(|window| window.number == number);
                let mut window = known.and_then(|i| windows.remove(i)).unwrap_or(Window {
                    number,
                    spent: 0,
                    first: earliest,
                    last: latest,
                });
                window.spent = window.spent.saturating_add(cost);
                window.first = window.first.min(earliest);
                window.last = latest;
                let reading = reading(window.spent, window.first, window.first);
                if windows.len() == WINDOWS_KEPT {
                    windows.pop_front();
                }
                windows.push_back(window);
                Some(reading)
            }
            Self::Out(out) => {
                let mut back = earliest.saturating_add(rule.shortest_period);
                let mut from = latest.saturating_sub(rule.shortest_period);
                if rule.kind == Kind::Concurrency {
                    back = back.min(admission.released);
                    from = latest;
                }
                out.add(cost, back);
                let touched_from = latest.saturating_sub(rule.period);
                Some(reading(out.at(latest), from, touched_from))
            }
        }
    }

    /// How much of the burst the admissions so far use at `now`. `wall` is the Unix time then.
    pub fn used(&self, rule: &Exact, now: Nanos, wall: Nanos) -> Units {
        match self {
            Self::Bucket { full_at, .. } => (full_at - rule.refill(now)).max(0),
            Self::Windows(windows) => (windows.iter())
                .rfind(|window| window.number == wall / rule.period)
                .map_or(0, |window| rule.units(window.spent)),
            Self::Out(out) => rule.units(out.peek(now)),
        }
    }

    /// Like [`Self::used`], but with all of a bucket's debt.
    pub fn owed(&self, rule: &Exact, now: Nanos, wall: Nanos) -> Units {
        match self {
            Self::Bucket { raw, .. } => (raw.last.end - rule.refill(now)).max(0),
            _ => self.used(rule, now, wall),
        }
    }

    /// Whether no interval that begins before `horizon` can be the worst of a later admission.
    pub fn is_spent(&mut self, rule: &Exact, horizon: Nanos) -> bool {
        match self {
            Self::Bucket { raw, net, .. } => {
                let supply = rule.stretched_refill(horizon) + rule.ended(horizon);
                raw.last.end <= rule.refill(horizon)
                    && net.as_ref().is_none_or(|net| net.last.end <= supply)
            }
            Self::Windows(windows) => (windows.back())
                .is_none_or(|window| window.last.saturating_add(rule.period) < horizon),
            Self::Out(out) => out.at(horizon) == 0,
        }
    }
}

/// The refill that a bucket's admissions have claimed.
///
/// Lay all refill out on a line. Each admission claims the first unclaimed stretch from its
/// earliest time on. The last unbroken run of claims is then the worst interval that ends now,
/// and it overhangs the refill so far by exactly that interval's excess.
#[derive(Default)]
pub(super) struct Backlog {
    /// Earlier runs, kept while a decision in flight could still claim the gaps between them.
    earlier: VecDeque<Run>,
    last: Run,
}

#[derive(Clone, Copy, Default)]
struct Run {
    start: Units,
    end: Units,
    began: Nanos,
}

impl Backlog {
    fn add(
        &mut self,
        start: Units,
        cost: Units,
        began: Nanos,
        horizon: Nanos,
        supply_before: impl Fn(Nanos) -> Units,
    ) -> Run {
        let mut run = Run {
            start,
            end: start + cost,
            began,
        };
        if start >= self.last.end {
            if horizon < began {
                self.earlier.push_back(self.last);
            }
            self.last = run;
        } else if start >= self.last.start {
            self.last.end += cost;
        } else {
            self.earlier.push_back(self.last);
            let at = self.earlier.partition_point(|other| other.end < start);
            while let Some(&other) = self.earlier.get(at)
                && other.start <= run.end
            {
                self.earlier.remove(at);
                let first = if other.start <= run.start { other } else { run };
                run = Run {
                    end: first.start + (run.end - run.start) + (other.end - other.start),
                    ..first
                };
            }
            self.earlier.insert(at, run);
            self.last = self.earlier.pop_back().unwrap_or(run);
        }
        while (self.earlier.front()).is_some_and(|run| run.end <= supply_before(horizon)) {
            self.earlier.pop_front();
        }
        self.last
    }
}
