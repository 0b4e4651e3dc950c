//! The answer to a check.

use std::{fmt, ops::Deref, sync::Arc, time::Duration};

use compact_str::CompactString;
use driftgate_crdt::{Algorithm, Claim, PolicyId, Refusal, Table, Verdict};
use smallvec::SmallVec;

use crate::clock::SystemClock;

/// Whether a request may go ahead, and what is left of its key's quota.
///
/// A decision owns any concurrency permit or reservation that came with it. Dropping it frees a
/// permit, so keep it for as long as the request runs.
#[must_use = "a request must not go ahead unless it is allowed"]
pub struct Decision {
    pub(crate) verdict: Verdict,
    pub(crate) shadow: bool,
    pub(crate) held: Option<Box<Held>>,
}

impl Decision {
    /// Whether the request may go ahead. Under a shadow policy it always may.
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.verdict.is_allowed() || self.shadow
    }

    /// Why the request may not go ahead.
    #[inline]
    pub fn refusal(&self) -> Option<Refusal> {
        self.verdict.refusal().filter(|_| !self.shadow)
    }

    /// Whether the policy only reports, and refuses nothing.
    #[inline]
    pub fn is_shadow(&self) -> bool {
        self.shadow
    }

    /// Whether the policy refuses the request, or would if it were not a shadow policy.
    #[inline]
    pub fn would_refuse(&self) -> bool {
        !self.verdict.is_allowed()
    }

    /// Whether the key is exempt from the policy, so that it has no quota to tell of.
    #[inline]
    pub fn is_exempt(&self) -> bool {
        self.verdict.is_exempt()
    }

    /// The tokens that the key gets in each [`window`](Self::window).
    #[inline]
    pub fn limit(&self) -> u64 {
        self.verdict.limit()
    }

    /// The most that [`remaining`](Self::remaining) can be.
    #[inline]
    pub fn burst(&self) -> u64 {
        self.verdict.burst()
    }

    /// The algorithm of the policy.
    #[inline]
    pub fn algorithm(&self) -> Algorithm {
        self.verdict.algorithm()
    }

    /// The period of the limit. It is zero for a concurrency limit.
    #[inline]
    pub fn window(&self) -> Duration {
        self.verdict.window()
    }

    /// The whole tokens left in this node's view, which is at most one drift window old.
    #[inline]
    pub fn remaining(&self) -> u64 {
        self.verdict.remaining()
    }

    /// How long until the quota is whole again.
    #[inline]
    pub fn reset(&self) -> Duration {
        self.verdict.reset()
    }

    /// How long until the same request would be allowed. `None` if it is, or if it never will be.
    #[inline]
    pub fn retry_after(&self) -> Option<Duration> {
        self.verdict.retry_after().filter(|_| !self.shadow)
    }

    /// How long a leaky bucket holds the request back. The `check` calls have slept this out
    /// already; after a `try_check` call, that is up to the caller.
    #[inline]
    pub fn delay(&self) -> Duration {
        match self.shadow {
            true => Duration::ZERO,
            false => self.verdict.delay(),
        }
    }

    /// Whether this owns a concurrency permit or a reservation.
    #[inline]
    pub fn is_held(&self) -> bool {
        self.held.is_some()
    }

    /// Ends a reservation at its true cost, which may be more or less than was reserved, or frees
    /// a permit. A reservation that is dropped instead costs what was reserved.
    pub fn settle(mut self, actual: u64) {
        if let Some(held) = &mut self.held {
            held.cost = actual;
        }
    }

    /// Gives back all of a reservation, or frees a permit. For a plain check, which holds
    /// nothing, use [`Limiter::credit`](crate::Limiter::credit).
    pub fn refund(self) {
        self.settle(0);
    }
}

impl fmt::Debug for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decision")
            .field("refusal", &self.verdict.refusal())
            .field("shadow", &self.shadow)
            .field("limit", &self.limit())
            .field("remaining", &self.remaining())
            .field("reset", &self.reset())
            .field("retry_after", &self.retry_after())
            .finish_non_exhaustive()
    }
}

/// A claim, which is settled when this is dropped.
pub(crate) struct Held {
    pub(crate) table: Arc<Table>,
    pub(crate) policy: PolicyId,
    pub(crate) key: CompactString,
    pub(crate) claim: Claim,
    /// What a reservation is settled at. A permit comes back whole regardless.
    pub(crate) cost: u64,
}

impl Drop for Decision {
    /// Keeps the work out of line, so that dropping a plain decision compiles to nothing.
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn end(_: Box<Held>) {}
        if let Some(held) = self.held.take() {
            end(held);
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.table
            .settle(&SystemClock, self.policy, &self.key, self.claim, self.cost);
    }
}

/// The decisions on one request's charges, in their order. All were charged, or none was.
#[derive(Debug, Default)]
#[must_use = "a request must not go ahead unless it is allowed"]
pub struct Decisions(SmallVec<[Decision; 4]>);

impl Decisions {
    /// Whether every limit allows the request.
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.iter().all(Decision::is_allowed)
    }

    /// How long until every limit would allow the request. `None` if they do, or if one never
    /// will.
    pub fn retry_after(&self) -> Option<Duration> {
        let mut refused = self.iter().filter(|decision| !decision.is_allowed());
        let first = refused.next()?.retry_after()?;
        refused.try_fold(first, |longest, next| {
            Some(longest.max(next.retry_after()?))
        })
    }

    /// The longest [`Decision::delay`], or zero if the request is refused.
    #[inline]
    pub fn delay(&self) -> Duration {
        let longest = self.iter().map(Decision::delay).max();
        longest.filter(|_| self.is_allowed()).unwrap_or_default()
    }

    #[inline]
    pub(crate) fn reserve(&mut self, count: usize) {
        self.0.reserve(count);
    }

    #[inline]
    pub(crate) fn push(&mut self, decision: Decision) {
        self.0.push(decision);
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Decision> {
        self.0.iter_mut()
    }
}

impl Deref for Decisions {
    type Target = [Decision];

    #[inline]
    fn deref(&self) -> &[Decision] {
        &self.0
    }
}

impl FromIterator<Decision> for Decisions {
    #[inline]
    fn from_iter<I: IntoIterator<Item = Decision>>(decisions: I) -> Self {
        Self(decisions.into_iter().collect())
    }
}

impl IntoIterator for Decisions {
    type Item = Decision;
    type IntoIter = smallvec::IntoIter<[Decision; 4]>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}
