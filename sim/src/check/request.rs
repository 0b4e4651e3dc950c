//! What the checker is told of each request.

use std::time::Duration;

use super::RuleId;

/// What a request costs under one rule.
#[derive(Clone, Copy, Debug)]
pub struct Charge<'a> {
    /// The rule.
    pub rule: RuleId,
    /// The key.
    pub key: &'a str,
    /// The tokens.
    pub cost: u64,
}

/// A request, which is charged to all of its rules or to none.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// When it arrived, since the start of the run.
    pub time: Duration,
    /// Its charges. A request with none is exempt.
    pub charges: &'a [Charge<'a>],
    /// How long it would hold a concurrency permit, if that is less than the lease.
    pub hold: Duration,
}

impl<'a> Request<'a> {
    /// A request that holds any permit until its lease ends.
    pub fn new(time: Duration, charges: &'a [Charge<'a>]) -> Self {
        Self {
            time,
            charges,
            hold: Duration::MAX,
        }
    }
}

/// What the limiter under test did with a request.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// The answer, or `None` if none came.
    pub allowed: Option<bool>,
    /// The decision fell no earlier than this.
    pub earliest: Duration,
    /// And no later than this. Only an excess that holds for every possible timing counts.
    pub latest: Duration,
    /// How long the check waited, if it did.
    pub waited: Option<Duration>,
    /// The Unix time by which the deciding node numbered fixed windows at `earliest`, if that
    /// is not the true one.
    pub wall: Option<Duration>,
    /// When a permit was released, if that is not the request's `hold` after `earliest`.
    pub released: Option<Duration>,
}

impl Outcome {
    /// A decision whose time is known exactly.
    pub fn at(time: Duration, allowed: bool) -> Self {
        Self::between(time, time, allowed)
    }

    /// A decision that fell between sending a request and getting its reply.
    pub fn between(sent: Duration, replied: Duration, allowed: bool) -> Self {
        Self {
            allowed: Some(allowed),
            earliest: sent,
            latest: replied,
            waited: None,
            wall: None,
            released: None,
        }
    }

    /// A request that got no answer.
    pub fn unanswered(sent: Duration) -> Self {
        Self {
            allowed: None,
            ..Self::at(sent, false)
        }
    }
}
