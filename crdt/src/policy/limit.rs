//! The words of a policy: limits, algorithms and the overshoot dial.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::text::{ParseError, Percent, Typed, keywords, parse_count, parse_duration, typed};

/// A count per period, such as `600/min` or `1/30s`; for a concurrency limit, a count alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limit {
    /// How many tokens.
    pub count: u64,
    /// In how long. It is zero for a count alone.
    pub period: Duration,
}

typed!(
    Limit,
    "a limit such as \"600/min\", \"100/s\", \"1/30s\" or \"10000/day\" (for concurrency, \"20\")"
);

impl Limit {
    /// `count` tokens every `period`.
    pub const fn new(count: u64, period: Duration) -> Self {
        Self { count, period }
    }

    /// Tokens a second; zero for a count alone.
    pub fn per_second(self) -> f64 {
        if self.period.is_zero() {
            0.0
        } else {
            self.count as f64 / self.period.as_secs_f64()
        }
    }
}

impl FromStr for Limit {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let lower = text.to_lowercase();
        let read = || match lower.split_once('/').or_else(|| lower.split_once(" per ")) {
            None => Some(Self::new(parse_count(&lower)?, Duration::ZERO)),
            Some((count, period)) => {
                let period = period.trim();
                let one = if period.starts_with(char::is_alphabetic) {
                    "1"
                } else {
                    ""
                };
                let period = parse_duration(&format!("{one}{period}")).ok()?;
                (!period.is_zero()).then_some(Self::new(parse_count(count)?, period))
            }
        };
        read().ok_or_else(|| ParseError::new(text, Self::EXPECTED))
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SECOND: u128 = 1_000_000_000;
        const UNITS: [(&str, u128); 8] = [
            ("year", 31_557_600 * SECOND),
            ("day", 86_400 * SECOND),
            ("h", 3_600 * SECOND),
            ("min", 60 * SECOND),
            ("s", SECOND),
            ("ms", 1_000_000),
            ("us", 1_000),
            ("ns", 1),
        ];
        let (count, period) = (self.count, self.period.as_nanos());
        let unit = UNITS
            .iter()
            .find(|(_, size)| period > 0 && period % size == 0);
        f.pad(&match unit {
            None => count.to_string(),
            Some((unit, size)) if period == *size => format!("{count}/{unit}"),
            Some((unit, size)) => format!("{count}/{}{unit}", period / size),
        })
    }
}

/// When a spent token comes back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// At the refill rate.
    #[default]
    TokenBucket,
    /// At the refill rate; admitted requests are also delayed to an even pace.
    LeakyBucket,
    /// At the next boundary of the period, counted from the Unix epoch.
    FixedWindow,
    /// One period after it was spent.
    SlidingWindow,
    /// When its permit is dropped or its lease ends.
    Concurrency,
}

keywords!(
    Algorithm,
    "one of token-bucket, leaky-bucket, fixed-window, sliding-window and concurrency",
    TokenBucket = "token-bucket",
    LeakyBucket = "leaky-bucket",
    FixedWindow = "fixed-window",
    SlidingWindow = "sliding-window",
    Concurrency = "concurrency"
);

impl Algorithm {
    /// Whether tokens come back at a rate.
    #[inline]
    pub fn is_bucket(self) -> bool {
        matches!(self, Self::TokenBucket | Self::LeakyBucket)
    }
}

/// The operator's dial: how much more than the burst the whole cluster may admit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Overshoot {
    /// A percentage of the burst.
    Percent(Percent),
    /// A number of tokens.
    Count(u64),
}

typed!(Overshoot, "a percentage such as \"10%\", or a whole count");

impl Default for Overshoot {
    fn default() -> Self {
        Self::Percent(Percent::from_fraction(0.1))
    }
}

impl FromStr for Overshoot {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let percent = || {
            text.parse()
                .ok()
                .filter(|part: &Percent| part.fraction() >= 0.0)
        };
        parse_count(text)
            .map(Self::Count)
            .or_else(|| percent().map(Self::Percent))
            .ok_or_else(|| ParseError::new(text, Self::EXPECTED))
    }
}

impl fmt::Display for Overshoot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Percent(percent) => percent.fmt(f),
            Self::Count(count) => count.fmt(f),
        }
    }
}

/// What a token stands for, as told to HTTP clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    /// Requests, weighted by their cost.
    Requests,
    /// Bytes of request body.
    ContentBytes,
    /// Requests in flight.
    ConcurrentRequests,
}

keywords!(
    Unit,
    "one of requests, content-bytes and concurrent-requests",
    Requests = "requests",
    ContentBytes = "content-bytes",
    ConcurrentRequests = "concurrent-requests"
);
