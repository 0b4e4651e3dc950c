//! The ideal central limiter: one process, no delay, exact arithmetic.

use super::Nanos;
use super::outstanding::Outstanding;
use super::rule::{Exact, Kind, Units};

/// One key's state in the central limiter.
pub(super) enum Central {
    /// The value of [`Exact::refill`] at which the bucket is full again.
    Bucket(Units),
    Window {
        number: u64,
        spent: u64,
    },
    Out(Outstanding),
}

impl Central {
    pub fn new(kind: Kind) -> Self {
        match kind {
            Kind::Bucket => Self::Bucket(0),
            Kind::FixedWindow => Self::Window {
                number: 0,
                spent: 0,
            },
            Kind::SlidingWindow | Kind::Concurrency => Self::Out(Outstanding::default()),
        }
    }

    /// How much of the burst is in use at `now`. `epoch` is the Unix time of time 0.
    pub fn used(&mut self, rule: &Exact, now: Nanos, epoch: Nanos) -> Units {
        match self {
            Self::Bucket(full_at) => (*full_at - rule.refill(now)).max(0),
            Self::Window { number, spent } => {
                let current = epoch.saturating_add(now) / rule.period;
                if current > *number {
                    (*number, *spent) = (current, 0);
                }
                rule.units(*spent)
            }
            Self::Out(out) => rule.units(out.at(now)),
        }
    }

    /// Spends tokens, after [`Self::used`] showed at the same `now` that they are there.
    pub fn spend(&mut self, rule: &Exact, now: Nanos, cost: u64, hold: Nanos) {
        match self {
            Self::Bucket(full_at) => *full_at = rule.refill(now).max(*full_at) + rule.units(cost),
            Self::Window { spent, .. } => *spent += cost,
            Self::Out(out) if rule.kind == Kind::Concurrency => {
                out.add(cost, now.saturating_add(hold.min(rule.period)));
            }
            Self::Out(out) => out.add(cost, now.saturating_add(rule.period)),
        }
    }
}
