//! The engine's way into the table. No call holds a lock for more than a few hundred keys,
//! except a change of terms, which takes a whole shard.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};

use super::Table;
use super::bucket::Bucket;
use super::entry::Mark;
use super::terms::Terms;
use crate::ids::PolicyId;
use crate::time::Instant;

const KEYS_PER_LOCK: usize = 128;

/// How far a walk over the table has got. A shard is walked from its end, which is where keys
/// move from, so none that was there at the start is missed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cursor {
    shard: u32,
    below: u32,
}

impl Cursor {
    pub(crate) const START: Self = Self::start_of(0);

    pub(super) const fn start_of(shard: u32) -> Self {
        Self {
            shard,
            below: u32::MAX,
        }
    }

    pub(super) fn shard(self) -> usize {
        self.shard as usize
    }
}

impl Bucket<'_> {
    pub(crate) fn now(&self) -> Instant {
        self.now
    }

    pub(crate) fn key(&self) -> &compact_str::CompactString {
        &self.entry.key
    }

    pub(crate) fn policy(&self) -> PolicyId {
        self.entry.policy
    }
}

impl Table {
    /// How many keys there are, counting a long one as several.
    pub(crate) fn len(&self) -> usize {
        self.common.keys.0.load(Ordering::Relaxed)
    }

    /// Runs `work` on a key, which is stored if it is new. `None` if it has no bucket.
    #[inline]
    pub(crate) fn with_key<R>(
        &self,
        now: Instant,
        policy: PolicyId,
        key: &str,
        work: impl FnOnce(&mut Bucket<'_>) -> R,
    ) -> Option<R> {
        let hash = self.common.hash(policy, key);
        let mut shard = self.lock(self.shard_of(hash), now);
        let place = shard.place(&self.common, hash, policy, key)?;
        shard.sweep_soon(place);
        Some(shard.visit(&self.common, place, work))
    }

    /// Reads a key, which is not stored if it is new. `None` if it has no bucket.
    pub(super) fn look<R>(
        &self,
        now: Instant,
        policy: PolicyId,
        key: &str,
        read: impl FnOnce(&Bucket<'_>) -> R,
    ) -> Option<R> {
        let hash = self.common.hash(policy, key);
        let mut shard = self.lock(self.shard_of(hash), now);
        if let Some(place) = shard.find(hash, policy, key) {
            return Some(shard.visit(&self.common, place, |bucket| read(bucket)));
        }
        let mut entry = shard.fresh_entry(policy, key)?;
        let shard = &mut *shard;
        let quota = shard.terms.rule(policy)?.policy.tier(entry.tier);
        Some(read(&self.common.bucket(
            &shard.terms,
            quota,
            &mut entry,
            &mut shard.time,
        )))
    }

    #[inline]
    pub(crate) fn has_marked(&self, mark: Mark) -> bool {
        self.common.signals.is_raised(mark)
    }

    /// Adds the shards that have keys with `mark` to `shards`.
    pub(crate) fn take_marked_shards(&self, mark: Mark, shards: &mut Vec<u16>) {
        self.common.signals.take(mark, shards);
    }

    /// Takes `mark` off each key of one of those shards, and runs `work` on it.
    pub(crate) fn drain_marked(
        &self,
        now: Instant,
        mark: Mark,
        number: u16,
        mut work: impl FnMut(&mut Bucket<'_>),
    ) -> usize {
        let (mut from, mut done) = (0, 0);
        let mut shard = self.lock(number.into(), now);
        shard.signalled &= !mark.bit();
        while let Some(place) = shard.slab.take_marked(mark, from) {
            shard.slab.get_mut(place).marks &= !mark.bit();
            shard.visit(&self.common, place, &mut work);
            shard.sweep_soon(place);
            (from, done) = (place, done + 1);
            if done % KEYS_PER_LOCK == 0 {
                drop(shard);
                shard = self.lock_for_upkeep(number.into(), now);
            }
        }
        done
    }

    /// Reads some keys from `cursor` on, or until `read` has had enough, and says where to go on from.
    pub(crate) fn walk(
        &self,
        now: Instant,
        cursor: Cursor,
        mut read: impl FnMut(&Bucket<'_>) -> bool,
    ) -> Option<Cursor> {
        self.shards.get(cursor.shard())?;
        let mut shard = self.lock_for_upkeep(cursor.shard(), now);
        let end = cursor.below.min(shard.slab.len());
        let start = end.saturating_sub(KEYS_PER_LOCK as u32);
        let last = (start..end)
            .rev()
            .find(|&place| !shard.visit(&self.common, place, |bucket| read(bucket)));
        let below = last.unwrap_or(start);
        self.next(cursor, (below > 0).then_some(below))
    }

    /// Sweeps some keys from `cursor` on, passing over shards with none due, and says where to go
    /// on from.
    pub(crate) fn sweep(
        &self,
        now: Instant,
        mut cursor: Cursor,
        keep_counters: bool,
    ) -> Option<Cursor> {
        for _ in 0..KEYS_PER_LOCK {
            let mut shard = self.lock_for_upkeep(cursor.shard(), now);
            if shard.sweep_at <= shard.time.now {
                let below = shard.sweep(&self.common, cursor.below, keep_counters);
                // One `free` can hand megabytes to the kernel, which no check should wait for.
                let unused = (
                    shard.slab.take_spare(),
                    below.is_none().then(|| shard.shrink(&self.common)),
                );
                drop(shard);
                drop(unused);
                return self.next(cursor, below);
            }
            cursor = self.next(cursor, None)?;
        }
        Some(cursor)
    }

    fn next(&self, cursor: Cursor, below: Option<u32>) -> Option<Cursor> {
        match below {
            Some(below) => Some(Cursor { below, ..cursor }),
            None => {
                (cursor.shard() + 1 < self.shards.len()).then(|| Cursor::start_of(cursor.shard + 1))
            }
        }
    }

    /// Moves one shard to `terms`. Says how many keys that took, and whether any has more on
    /// loan than its new share.
    pub(crate) fn adopt(&self, now: Instant, shard: usize, terms: &Arc<Terms>) -> (usize, bool) {
        let mut shard = self.lock(shard, now);
        (shard.slab.len() as usize, shard.adopt(&self.common, terms))
    }

    /// The Unix time by which this node numbers fixed windows.
    pub fn unix_time(&self, clock: &impl crate::time::Clock) -> std::time::Duration {
        std::time::Duration::from_nanos(
            clock
                .fine()
                .as_nanos()
                .saturating_add_signed(self.unix_offset()),
        )
    }

    pub(crate) fn unix_offset(&self) -> i64 {
        self.common.unix_offset.load(Ordering::Relaxed)
    }

    pub(crate) fn set_unix_offset(&self, offset: i64) {
        self.common.unix_offset.store(offset, Ordering::Relaxed);
    }
}
