//! An ordinary local limiter for one key, of which every model is built.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use driftgate_crdt::{Algorithm, Quota};

use crate::check::{Nanos, nanos};

/// Keeps rounding from refusing a token that is exactly due.
const SLACK: f64 = 1e-6;

/// The part of a quota that one limiter enforces.
#[derive(Clone, Copy)]
pub(super) struct Size {
    algorithm: Algorithm,
    burst: f64,
    /// Tokens a nanosecond.
    rate: f64,
    period: Nanos,
}

/// Tokens that were admitted.
#[derive(Clone, Copy)]
pub(super) struct Spend {
    pub cost: u64,
    /// When it stops counting. A bucket has refilled by then, however empty it was.
    pub until: Nanos,
}

/// What a key has in use. It can be more than the burst, once other nodes' spends are known.
#[derive(Clone, Default)]
pub(super) struct Level {
    used: f64,
    at: Nanos,
    /// Unless it is a bucket: when tokens come back, and how many.
    returns: BinaryHeap<Reverse<(Nanos, u64)>>,
}

impl Size {
    /// One of `parts` equal parts, which holds at least one token if the whole does.
    pub fn new(quota: &Quota, parts: usize) -> Self {
        let burst = quota.burst() as f64;
        Self {
            algorithm: quota.algorithm(),
            burst: (burst / parts as f64).max(burst.min(1.0)),
            rate: quota.limit().per_second() / 1e9 / parts as f64,
            period: nanos(quota.limit().period),
        }
    }

    /// `epoch` is the Unix time at time 0, and `hold` how long a permit is kept.
    pub fn spend(&self, cost: u64, now: Nanos, epoch: Nanos, hold: Nanos) -> Spend {
        let life = match self.algorithm {
            Algorithm::TokenBucket | Algorithm::LeakyBucket => (self.burst / self.rate) as Nanos,
            Algorithm::FixedWindow => self.period - (epoch + now) % self.period,
            Algorithm::SlidingWindow => self.period,
            Algorithm::Concurrency => hold,
        };
        Spend {
            cost,
            until: now.saturating_add(life),
        }
    }
}

impl Level {
    pub fn fits(&mut self, size: &Size, now: Nanos, cost: u64) -> bool {
        self.used(size, now) + cost as f64 <= size.burst + SLACK
    }

    /// News of a spend that has stopped counting is ignored, as when a counter has expired.
    pub fn add(&mut self, size: &Size, now: Nanos, spend: Spend) {
        if spend.until > now {
            self.used = self.used(size, now) + spend.cost as f64;
            if !size.algorithm.is_bucket() {
                self.returns.push(Reverse((spend.until, spend.cost)));
            }
        }
    }

    pub fn used(&mut self, size: &Size, now: Nanos) -> f64 {
        if size.algorithm.is_bucket() {
            self.used = (self.used - size.rate * (now - self.at) as f64).max(0.0);
            self.at = now;
        }
        while let Some(&Reverse((until, cost))) = self.returns.peek()
            && until <= now
        {
            self.returns.pop();
            self.used -= cost as f64;
        }
        self.used
    }
}
