//! One lock's worth of keys.

use std::hash::Hasher;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering};
use std::time::Duration;

use foldhash::SharedSeed;
use foldhash::fast::FoldHasher;

use super::bucket::{Assessment, Bucket, Turn};
use super::entry::{Entry, Mark};
use super::index::Index;
use super::signals::Signals;
use super::slab::{Place, Slab};
use super::stats::Stats;
use super::terms::Terms;
use crate::ids::PolicyId;
use crate::policy::{Algorithm, MAX_KEY_LEN, Quota, Scale};
use crate::time::{Clock, Instant};
use crate::verdict::{Charge, Refusal, Verdict};

/// What all shards share.
pub(super) struct Common {
    pub(super) seeds: (u64, SharedSeed),
    /// Unix time less the node's clock, in nanoseconds. Only fixed windows read it.
    pub(super) unix_offset: AtomicI64,
    pub(super) max_keys: usize,
    pub(super) signals: Signals,
    /// The weight of all entries. It has a cache line to itself: every new key writes it.
    pub(super) keys: Padded<AtomicUsize>,
}

#[repr(align(128))]
pub(super) struct Padded<T>(pub(super) T);

impl Common {
    /// Keyed with secret seeds, so that a client cannot choose keys that collide.
    #[inline(always)]
    pub(super) fn hash(&self, policy: PolicyId, key: &str) -> u64 {
        let seed = self.seeds.0 ^ u64::from(policy.0).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let mut hasher = FoldHasher::with_seed(seed, &self.seeds.1);
        hasher.write(key.as_bytes());
        hasher.finish()
    }

    #[inline(always)]
    pub(super) fn bucket<'a>(
        &self,
        terms: &'a Terms,
        quota: &'a Quota,
        entry: &'a mut Entry,
        time: &mut Time,
    ) -> Bucket<'a> {
        let now = time.now;
        let mut window = (0, 0);
        if quota.algorithm() == Algorithm::FixedWindow {
            let unix = now
                .as_nanos()
                .saturating_add_signed(self.unix_offset.load(Ordering::Relaxed));
            time.unix = time.unix.max(unix);
            let (unix, period) = (time.unix, quota.scale.period);
            window = (unix / period, period - unix % period);
        }
        Bucket {
            quota,
            entry,
            now,
            window,
            clustered: terms.clustered,
            drift_window: &terms.drift_window,
        }
    }
}

/// The latest readings of the clocks. Threads bring theirs in any order, and Unix time is slewed
/// either way, but for a shard neither goes back.
pub(super) struct Time {
    pub(super) now: Instant,
    unix: u64,
}

/// What a check writes shares one cache line with the lock, and what it only reads has the next.
#[repr(C)]
pub(super) struct Shard {
    pub(super) time: Time,
    pub(super) stats: Stats,
    pub(super) terms: Arc<Terms>,
    pub(super) index: Index,
    pub(super) slab: Slab,
    /// The marks for which the shard is listed in the signals.
    pub(super) signalled: u8,
    pub(super) number: u16,
    pub(super) sweep_at: Instant,
    pub(super) last_claim: NonZeroU64,
    pub(super) rng: fastrand::Rng,
}

impl Shard {
    pub(super) fn new(number: u16, terms: Arc<Terms>, seed: u64, now: Instant) -> Self {
        Self {
            time: Time { now, unix: 0 },
            index: Index::of(std::iter::empty()),
            terms,
            slab: Slab::default(),
            stats: Stats::default(),
            signalled: 0,
            number,
            sweep_at: Instant::MAX,
            last_claim: NonZeroU64::MIN,
            rng: fastrand::Rng::with_seed(seed ^ u64::from(number)),
        }
    }

    #[inline(always)]
    pub(super) fn advance(&mut self, now: Instant) {
        self.time.now = self.time.now.max(now);
    }

    #[inline(always)]
    pub(super) fn find(&self, hash: u64, policy: PolicyId, key: &str) -> Option<Place> {
        self.index.find(
            hash,
            #[inline(always)]
            |place| self.slab.get(place).is(policy, key),
        )
    }

    /// Like [`Self::find`], but it compares one key only, so it may miss one whose hash is like
    /// another's.
    #[inline(always)]
    pub(super) fn find_first(&self, hash: u64, policy: PolicyId, key: &str) -> Option<Place> {
        let place = self.index.find(hash, |_| true)?;
        self.slab.get(place).is(policy, key).then_some(place)
    }

    /// The key's place, made if need be; `None` for a key that has no bucket.
    #[inline(always)]
    pub(super) fn place(
        &mut self,
        common: &Common,
        hash: u64,
        policy: PolicyId,
        key: &str,
    ) -> Option<Place> {
        self.find(hash, policy, key)
            .or_else(|| self.insert(common, hash, policy, key))
    }

    #[inline(never)]
    pub(super) fn insert(
        &mut self,
        common: &Common,
        hash: u64,
        policy: PolicyId,
        key: &str,
    ) -> Option<Place> {
        let entry = self.fresh_entry(policy, key)?;
        if common.keys.0.fetch_add(entry.weight(), Ordering::Relaxed) >= common.max_keys {
            self.make_room(common);
        }
        self.stats.cover(policy);
        if self.index.is_full() {
            self.reindex(common);
        }
        let place = self.slab.push(entry);
        self.index.insert(hash, place);
        self.sweep_soon(place);
        Some(place)
    }

    #[inline]
    pub(super) fn fresh_entry(&self, policy: PolicyId, key: &str) -> Option<Entry> {
        let rule = self
            .terms
            .rule(policy)
            .filter(|_| key.len() <= MAX_KEY_LEN)?;
        Some(Entry::new(
            policy,
            key,
            rule.policy.tier_of(key)?,
            rule.share(key),
            self.time.now,
        ))
    }

    /// The verdict for a key that [`Self::fresh_entry`] turns down.
    #[cold]
    pub(super) fn outright(&self, policy: PolicyId, key: &str) -> Verdict {
        let Some(rule) = self.terms.rule(policy) else {
            let nothing = Scale {
                count: 0,
                period: 1_000_000_000,
                burst: 0,
                algorithm: Algorithm::TokenBucket,
            };
            return Verdict::outright(nothing, Some(Refusal::PolicyRemoved));
        };
        let refusal = (key.len() > MAX_KEY_LEN).then_some(Refusal::KeyTooLong);
        Verdict::outright(rule.policy.quota().scale, refusal)
    }

    #[inline]
    fn hash_at(&self, common: &Common, place: Place) -> u64 {
        let entry = self.slab.get(place);
        common.hash(entry.policy, &entry.key)
    }

    /// Builds the index again, at the size that suits the keys that there are now, and gives
    /// the old one.
    pub(super) fn reindex(&mut self, common: &Common) -> Index {
        let index = Index::of((0..self.slab.len()).map(|place| self.hash_at(common, place)));
        std::mem::replace(&mut self.index, index)
    }

    pub(super) fn remove(&mut self, common: &Common, place: Place) {
        let last = self.slab.len() - 1;
        self.index.remove(self.hash_at(common, place), place);
        if place < last {
            self.index.repoint(self.hash_at(common, last), last, place);
        }
        let entry = self.slab.swap_remove(place);
        if place < last && self.slab.get(place).marks != 0 {
            // It may have moved to where the engine has already looked.
            self.signal(common, place, self.slab.get(place).marks);
        }
        common.keys.0.fetch_sub(entry.weight(), Ordering::Relaxed);
    }

    /// Runs `work` on the key at `place`, and passes on the marks that it leaves.
    #[inline(always)]
    pub(super) fn visit<R>(
        &mut self,
        common: &Common,
        place: Place,
        work: impl FnOnce(&mut Bucket<'_>) -> R,
    ) -> R {
        let entry = self.slab.get_mut(place);
        let rule = self
            .terms
            .rule(entry.policy)
            .expect("a removed policy's keys go with it");
        let before = entry.marks;
        let mut bucket = common.bucket(
            &self.terms,
            rule.policy.tier(entry.tier),
            entry,
            &mut self.time,
        );
        bucket.catch_up();
        let result = work(&mut bucket);
        let raised = bucket.entry.marks & !before;
        if raised != 0 {
            self.signal(common, place, raised);
        }
        result
    }

    #[inline(never)]
    pub(super) fn signal(&mut self, common: &Common, place: Place, marks: u8) {
        self.slab.note_marks(place, marks);
        let new = marks & !self.signalled;
        self.signalled |= marks;
        for mark in Mark::ALL.into_iter().filter(|mark| new & mark.bit() != 0) {
            common.signals.raise(mark, self.number);
        }
    }

    /// How long a key stays as it is before it is forgotten or trimmed. News that is still on its
    /// way must find the counter that it belongs to.
    pub(super) fn idle_time(&self) -> Duration {
        self.terms.drift_window * 5
    }

    #[inline]
    pub(super) fn sweep_soon(&mut self, place: Place) {
        let at = self.time.now + self.idle_time();
        self.slab.sweep_by(place, at);
        self.sweep_at = self.sweep_at.min(at);
    }

    /// Decides a request under one limit, or gives `None` if it would have to wait.
    #[inline(never)]
    pub(super) fn check(
        &mut self,
        common: &Common,
        clock: &impl Clock,
        place: Place,
        charge: &Charge<'_>,
    ) -> Option<Verdict> {
        let entry = self.slab.get(place);
        let quota = (self.terms.rule(charge.policy)).map(|rule| rule.policy.tier(entry.tier));
        let fine = entry.has_borrowed() || quota.is_some_and(|quota| quota.needs_fine_clock);
        if fine {
            self.advance(clock.fine());
        }
        let (cost, id) = (charge.cost, self.next_claim());
        let quick = self.visit(common, place, |bucket| {
            match bucket.assess(cost, Turn::Arriving) {
                assessment if !fine && bucket.is_doubtful(assessment, cost) => None,
                Assessment::Admit => Some(bucket.admit(charge, id)),
                Assessment::Refuse(refusal) => Some(bucket.refuse(cost, refusal)),
                Assessment::Short => None,
            }
        });
        match &quick {
            Some(verdict) => {
                self.record(place, charge.policy, verdict);
                quick
            }
            None => self.check_carefully(common, clock, place, charge),
        }
    }

    #[inline(never)]
    fn check_carefully(
        &mut self,
        common: &Common,
        clock: &impl Clock,
        place: Place,
        charge: &Charge<'_>,
    ) -> Option<Verdict> {
        let (assessment, patient) = self.assess(common, clock, place, charge.cost, Turn::Arriving);
        (assessment != Assessment::Short || !patient)
            .then(|| self.conclude(common, place, charge, assessment, true))
    }

    /// What the key can do for `cost`, by whichever clock it takes to be sure; and whether a
    /// check that is short of tokens should wait for them.
    pub(super) fn assess(
        &mut self,
        common: &Common,
        clock: &impl Clock,
        place: Place,
        cost: u64,
        turn: Turn,
    ) -> (Assessment, bool) {
        let assess = |bucket: &mut Bucket<'_>| {
            let assessment = bucket.assess(cost, turn);
            let doubtful = bucket.quota.needs_fine_clock || bucket.is_doubtful(assessment, cost);
            let patient =
                turn == Turn::Waiting || !(bucket.is_hammered() || bucket.quota.max_wait.is_zero());
            (assessment, patient && bucket.clustered, doubtful)
        };
        let (mut assessment, mut patient, doubtful) = self.visit(common, place, assess);
        if doubtful {
            self.advance(clock.fine());
            (assessment, patient, _) = self.visit(common, place, assess);
        }
        (assessment, patient)
    }

    /// Acts on an assessment. `request_admitted` is false if another of its limits refuses it.
    pub(super) fn conclude(
        &mut self,
        common: &Common,
        place: Place,
        charge: &Charge<'_>,
        assessment: Assessment,
        request_admitted: bool,
    ) -> Verdict {
        let id = self.next_claim();
        let verdict = self.visit(common, place, |bucket| match assessment {
            Assessment::Admit if request_admitted => bucket.admit(charge, id),
            Assessment::Admit => bucket.verdict(charge.cost, None),
            Assessment::Short => bucket.refuse(charge.cost, Refusal::NotOnHand),
            Assessment::Refuse(refusal) => bucket.refuse(charge.cost, refusal),
        });
        if request_admitted || !verdict.is_allowed() {
            self.record(place, charge.policy, &verdict);
        }
        verdict
    }

    #[inline(always)]
    fn next_claim(&self) -> NonZeroU64 {
        self.last_claim.saturating_add(1)
    }

    /// Counts a decision, and notes any claim that it opened.
    #[inline(always)]
    fn record(&mut self, place: Place, policy: PolicyId, verdict: &Verdict) {
        if let Some(id) = verdict.claim {
            self.last_claim = id;
            self.sweep_soon(place);
        }
        self.stats.count(policy, verdict.is_allowed());
        if !verdict.is_allowed() {
            let refusals = self.slab.get(place).refusals;
            self.stats.note_refusal(place, refusals, &self.slab);
        }
    }
}
