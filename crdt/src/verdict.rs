//! What a check asks, and what it is told.

use std::num::NonZeroU64;
use std::time::Duration;

use smallvec::SmallVec;

use crate::amount::Grains;
use crate::ids::PolicyId;
use crate::policy::{Algorithm, Scale};
use crate::time::COARSE_STEP;

/// Refusals that follow each other within this time mark a key as hammered.
pub(crate) const MOMENT: Duration = Duration::from_millis(100);

/// One limit that a request is charged to.
#[derive(Clone, Copy)]
pub struct Charge<'a> {
    /// The policy.
    pub policy: PolicyId,
    /// Whose limit it is.
    pub key: &'a str,
    /// How many tokens.
    pub cost: u64,
    /// Whether the cost is an estimate, to be settled through the verdict's [`Claim`].
    pub reserve: bool,
}

/// One verdict for each charge of a request. The request is admitted if all of them allow it.
pub type Verdicts = SmallVec<[Verdict; 2]>;

/// Why a charge was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Refusal {
    /// The key has spent its limit.
    Exhausted,
    /// The view has the tokens, but this node has none on hand and got none in time.
    NotOnHand,
    /// The cost is above the burst, so no wait helps.
    NeverFits,
    /// The key is longer than [`MAX_KEY_LEN`](crate::MAX_KEY_LEN).
    KeyTooLong,
    /// A reload removed the policy.
    PolicyRemoved,
}

impl Refusal {
    /// Whether the same request can succeed later.
    pub fn is_retryable(self) -> bool {
        matches!(self, Self::Exhausted | Self::NotOnHand)
    }
}

/// An admitted charge that is not final: a concurrency permit, or a reservation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub(crate) id: NonZeroU64,
    pub(crate) cost: u64,
}

impl Claim {
    /// What was charged.
    pub fn cost(self) -> u64 {
        self.cost
    }
}

/// The answer to one charge. It holds the raw level, and divides only for what is asked of it.
#[derive(Clone, Copy, Debug)]
pub struct Verdict {
    /// How far the view is below the burst, this charge included if it was made.
    pub(crate) deficit: Grains,
    pub(crate) scale: Scale,
    pub(crate) cost: u64,
    /// In nanoseconds. For a bucket the least wait; otherwise the whole wait.
    pub(crate) wait: u64,
    /// In nanoseconds, for windows.
    pub(crate) reset: u64,
    pub(crate) claim: Option<NonZeroU64>,
    pub(crate) refusal: Option<Refusal>,
    pub(crate) charged: bool,
    pub(crate) exempt: bool,
    /// The client's next try will be judged by the coarse clock, which may lag.
    pub(crate) hammered: bool,
}

impl Verdict {
    /// A verdict that consulted no bucket.
    #[inline]
    pub(crate) fn outright(scale: Scale, refusal: Option<Refusal>) -> Self {
        Self {
            deficit: Grains::ZERO,
            scale,
            cost: 0,
            wait: 0,
            reset: 0,
            claim: None,
            refusal,
            charged: false,
            exempt: refusal.is_none(),
            hammered: false,
        }
    }

    /// Whether this limit allows the request.
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.refusal.is_none()
    }

    /// Whether the key is exempt, in which case nothing was counted.
    #[inline]
    pub fn is_exempt(&self) -> bool {
        self.exempt
    }

    /// Why this limit refuses the request, if it does.
    #[inline]
    pub fn refusal(&self) -> Option<Refusal> {
        self.refusal
    }

    /// The algorithm of the key's policy.
    #[inline]
    pub fn algorithm(&self) -> Algorithm {
        self.scale.algorithm
    }

    /// The tokens that the key gets in each [`window`](Self::window).
    #[inline]
    pub fn limit(&self) -> u64 {
        self.scale.count
    }

    /// The period of the limit. It is zero for a concurrency limit.
    #[inline]
    pub fn window(&self) -> Duration {
        Duration::from_nanos(self.scale.period)
    }

    /// The most that [`remaining`](Self::remaining) can be.
    #[inline]
    pub fn burst(&self) -> u64 {
        self.scale.burst
    }

    /// The cost that was asked for.
    #[inline]
    pub fn cost(&self) -> u64 {
        self.cost
    }

    /// The whole tokens left, by this node's view.
    #[inline]
    pub fn remaining(&self) -> u64 {
        let left = (self.scale.grains(self.scale.burst) - self.deficit)
            .0
            .max(0) as u128;
        (left / self.scale.grains(1).0 as u128) as u64
    }

    /// How long until the key has its whole burst again, if nothing more is spent.
    #[inline]
    pub fn reset(&self) -> Duration {
        if self.algorithm().is_bucket() {
            self.scale.refill_time(self.deficit)
        } else {
            Duration::from_nanos(self.reset)
        }
    }

    /// How long a refused client should wait. `None` if it was allowed, or if no wait helps.
    #[inline]
    pub fn retry_after(&self) -> Option<Duration> {
        self.refusal.filter(|refusal| refusal.is_retryable())?;
        let mut wait = Duration::from_nanos(self.wait);
        if self.algorithm().is_bucket() {
            let spare = self.scale.grains(self.scale.burst - self.cost.max(1));
            wait = wait.max(self.scale.refill_time(self.deficit - spare));
        }
        Some(if self.hammered && wait < MOMENT + COARSE_STEP {
            wait + COARSE_STEP
        } else {
            wait
        })
    }

    /// How long to hold an admitted request back, so that a leaky bucket's leave at an even pace.
    #[inline]
    pub fn delay(&self) -> Duration {
        if self.algorithm() == Algorithm::LeakyBucket && self.charged {
            self.scale
                .refill_time(self.deficit - self.scale.grains(self.cost))
        } else {
            Duration::ZERO
        }
    }

    /// The permit or reservation, to be ended with [`Table::settle`](crate::Table::settle).
    #[inline]
    pub fn claim(&self) -> Option<Claim> {
        self.claim.map(|id| Claim {
            id,
            cost: self.cost,
        })
    }
}
