//! What a node stores for one key.

use std::time::Duration;

use compact_str::CompactString;

use super::claims::Claims;
use super::hand::Pool;
use super::ledger::Ledger;
use super::spill::Spill;
use crate::amount::{Grains, Part};
use crate::counter::GCounter;
use crate::ids::PolicyId;
use crate::policy::Tier;
use crate::time::Instant;

/// A key of up to this many bytes is compared without a call or a loop.
pub(super) const SHORT_KEY: usize = 64;

/// A key's state. Each level is stored as the position, on a line along which refill moves, at
/// which it will be full: so time passing writes nothing, and a stale reading gains nothing.
///
/// What a check reads comes together, and then what it writes, to touch the fewest cache lines.
#[repr(C)]
pub(crate) struct Entry {
    pub(super) counter: GCounter,
    pub(crate) key: CompactString,
    pub(super) more: Option<Box<More>>,
    pub(super) tier: Tier,
    pub(super) share: Part,
    pub(super) unsent_since: Tick,
    pub(super) refusals: u32,
    pub(crate) policy: PolicyId,
    pub(super) marks: u8,
    /// Recent refusals, less recent admissions.
    pub(super) strikes: u8,
    pub(super) touched: Tick,
    /// Tokens spent here, less those refunded, that the counter does not have yet.
    pub(super) unsent: i64,
    /// Where the view is full.
    pub(super) view: Grains,
    /// Where the tokens on hand fill their room.
    pub(super) hand: Grains,
}

// With its place in the index, a quiet key takes less than 128 bytes.
const _: () = assert!(size_of::<Entry>() <= 112);

impl Entry {
    /// A key that nothing has been spent of.
    #[inline]
    pub(super) fn new(policy: PolicyId, key: &str, tier: Tier, share: Part, now: Instant) -> Self {
        Self {
            key: CompactString::new(key),
            policy,
            tier,
            share,
            touched: Tick::of(now),
            unsent_since: Tick::of(now),
            ..Self::vacant()
        }
    }

    /// What fills a place that no key has.
    pub(super) const fn vacant() -> Self {
        Self {
            key: CompactString::const_new(""),
            policy: PolicyId(0),
            marks: 0,
            strikes: 0,
            tier: Tier::USUAL,
            view: Grains::ZERO,
            hand: Grains::ZERO,
            more: None,
            share: Part::ZERO,
            touched: Tick(0),
            unsent: 0,
            unsent_since: Tick(0),
            refusals: 0,
            counter: GCounter::Empty,
        }
    }

    /// Compares keys of the usual lengths in two overlapping loads.
    #[inline(always)]
    pub(super) fn is(&self, policy: PolicyId, key: &str) -> bool {
        #[inline(always)]
        fn ends_match<const N: usize>(own: &[u8], key: &[u8]) -> bool {
            let last = key.len() - N;
            (own[..N] == key[..N]) & (own[last..][..N] == key[last..][..N])
        }
        let (own, key) = (self.key.as_bytes(), key.as_bytes());
        self.policy == policy
            && own.len() == key.len()
            && match key.len() {
                8..=16 => ends_match::<8>(own, key),
                17..=32 => ends_match::<16>(own, key),
                33..=SHORT_KEY => ends_match::<32>(own, key),
                4..8 => ends_match::<4>(own, key),
                2..4 => ends_match::<2>(own, key),
                0..2 => own.first() == key.first(),
                _ => own == key,
            }
    }

    /// Whether a loan, waiter, permit or reservation depends on the entry.
    pub(super) fn is_pinned(&self) -> bool {
        self.more
            .as_ref()
            .is_some_and(|more| more.pool.is_some() || !more.claims.is_empty())
    }

    /// Whether it has a loan, which only the fine clock can tell to be still good.
    #[inline]
    pub(super) fn has_borrowed(&self) -> bool {
        let pool = self.more.as_ref().and_then(|more| more.pool.as_ref());
        pool.is_some_and(|pool| pool.valid_until != Instant::MAX)
    }

    /// How many keys it counts as: a long key takes the memory of several.
    #[inline]
    pub(super) fn weight(&self) -> usize {
        1 + self.key.len() / 128
    }

    pub(super) fn more(&mut self) -> &mut More {
        self.more.get_or_insert_default()
    }
}

/// What only busy keys, sliding windows and keys with claims need.
#[derive(Default)]
pub(super) struct More {
    pub(super) pool: Option<Box<Pool>>,
    pub(super) spill: Option<Spill>,
    pub(super) claims: Claims,
    pub(super) view_ledger: Ledger,
    pub(super) hand_ledger: Ledger,
    /// When the permits that some other node last reported must all have ended.
    pub(super) permits_end: Option<Instant>,
}

impl More {
    /// Whether it has nothing that time could bring back.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.claims.is_empty()
            && self.permits_end.is_none()
            && self.view_ledger.end().is_none()
            && self.hand_ledger.end().is_none()
    }
}

/// Work that the request path leaves for the engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mark {
    /// There is a spend to gossip within the drift window.
    Unsent,
    /// There is a spend to gossip at once.
    News,
    /// The tokens on hand are running low.
    Low,
}

impl Mark {
    pub(crate) const ALL: [Self; 3] = [Self::Unsent, Self::News, Self::Low];

    #[inline]
    pub(crate) const fn bit(self) -> u8 {
        1 << self as u8
    }
}

/// An instant in four bytes. It wraps every three days, so it serves only for recent events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tick(u32);

impl Tick {
    const SHIFT: u32 = 16;

    #[inline]
    pub(super) fn of(now: Instant) -> Self {
        Self((now.as_nanos() >> Self::SHIFT) as u32)
    }

    #[inline]
    pub(super) fn age(self, now: Instant) -> Duration {
        Duration::from_nanos(self.age_nanos(now))
    }

    #[inline]
    pub(super) fn age_nanos(self, now: Instant) -> u64 {
        u64::from(Self::of(now).0.wrapping_sub(self.0)) << Self::SHIFT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_of_any_length_differs_from_one_with_any_other_byte_length_or_policy() {
        for len in 0..80 {
            let key = "k".repeat(len);
            let entry = Entry::new(PolicyId(1), &key, Tier::USUAL, Part::ZERO, Instant::ZERO);
            assert!(entry.is(PolicyId(1), &key) && !entry.is(PolicyId(0), &key));
            assert!(
                (0..80).all(|other| entry.is(PolicyId(1), &"k".repeat(other)) == (other == len))
            );
            for at in 0..len {
                let mut other = key.clone();
                other.replace_range(at..=at, "x");
                assert!(!entry.is(PolicyId(1), &other), "{other}");
            }
        }
    }
}
