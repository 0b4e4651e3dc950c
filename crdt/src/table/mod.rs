//! The key table, and the request path through it.

mod access;
mod bucket;
mod claims;
mod entry;
mod hand;
mod index;
mod ledger;
mod lock;
mod plain;
mod rebase;
mod report;
mod shard;
mod signals;
mod slab;
mod snapshot;
mod spill;
mod stats;
mod terms;
mod upkeep;
mod view;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize};

use foldhash::SharedSeed;
use hashbrown::HashMap;
use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;

pub(crate) use access::Cursor;
pub(crate) use bucket::{Assessment, Bucket, Turn};
pub(crate) use entry::Mark;
use entry::SHORT_KEY;
pub(crate) use hand::Slice;
use lock::{Guard, Lock};
pub use report::{KeyReport, PolicyCounts, RefusedKey, SavedKey, TableStats};
use shard::{Common, Padded, Shard};
use signals::Signals;
use slab::Place;
pub(crate) use snapshot::Level;
pub(crate) use terms::{Rule, Terms};
pub(crate) use view::Arrival;

use crate::ids::PolicyId;
use crate::policy::{Algorithm, MAX_TOKENS, Policies, PolicyTag};
use crate::time::{Clock, Instant};
use crate::verdict::{Charge, Claim, Verdict, Verdicts};

/// A full shard is rehashed in well under a millisecond.
const KEYS_PER_SHARD: usize = 16_384;
const MOST_SHARDS: usize = 16_384;

/// The policies in force, and the id that each name has ever had.
#[derive(Clone, Default)]
pub(crate) struct Registry {
    pub(crate) policies: Policies,
    pub(crate) ids: HashMap<PolicyTag, PolicyId>,
}

/// Every key that a node knows, shared by the threads that check requests.
///
/// A check of a known key takes one lock, allocates nothing and sends nothing.
pub struct Table {
    /// A power of two of them.
    shards: Box<[Lock<Shard>]>,
    common: Common,
    pub(crate) registry: RwLock<Registry>,
}

/// What to do about a request that is short of tokens on hand.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfShort {
    Wait,
    Refuse,
}

impl Table {
    pub(crate) fn new(
        terms: &Arc<Terms>,
        max_keys: usize,
        sharded: bool,
        seed: u64,
        now: Instant,
    ) -> Self {
        let count = if sharded {
            (max_keys / KEYS_PER_SHARD)
                .clamp(1, MOST_SHARDS)
                .next_power_of_two()
        } else {
            1
        };
        let mut rng = fastrand::Rng::with_seed(seed);
        let seeds = (rng.u64(..), SharedSeed::from_u64(rng.u64(..)));
        let shard = |number| {
            Lock::new(Shard::new(
                number as u16,
                Arc::clone(terms),
                seed.rotate_left(32),
                now,
            ))
        };
        Self {
            shards: (0..count).map(shard).collect(),
            common: Common {
                seeds,
                unix_offset: AtomicI64::new(0),
                max_keys,
                signals: Signals::new(count),
                keys: Padded(AtomicUsize::new(0)),
            },
            registry: RwLock::default(),
        }
    }

    /// Has `waker` called whenever a check leaves the engine new work. It is called on the
    /// checking thread, under a lock, and must only signal.
    pub fn wake_with(&self, waker: impl Fn() + Send + Sync + 'static) {
        self.common.signals.wake_with(Box::new(waker));
    }

    /// How many keys there are, counting a long one as several. It takes no lock.
    pub fn key_count(&self) -> usize {
        self.len()
    }

    /// The policies in force.
    pub fn policies(&self) -> Policies {
        self.registry.read().policies.clone()
    }

    /// The id of the policy called `name`, or of one of its plans.
    pub fn policy_id(&self, name: &str, plan: Option<&str>) -> Option<PolicyId> {
        let registry = self.registry.read();
        registry
            .ids
            .get(&registry.policies.get(name, plan)?.tag)
            .copied()
    }

    /// The middle bits of a folded product are the best mixed.
    #[inline(always)]
    fn shard_of(&self, hash: u64) -> usize {
        (hash >> 24) as usize & (self.shards.len() - 1)
    }

    #[inline(always)]
    fn lock(&self, shard: usize, now: Instant) -> Guard<'_, Shard> {
        let mut shard = self.shards[shard].lock();
        shard.advance(now);
        shard
    }

    /// Like [`Self::lock`], for the engine's long walks.
    fn lock_for_upkeep(&self, shard: usize, now: Instant) -> Guard<'_, Shard> {
        let mut shard = self.shards[shard].lock_after_waiters();
        shard.advance(now);
        shard
    }

    /// Decides a request from local state. `None` means that the view has the tokens and the
    /// node has none on hand: [`Engine::enqueue`](crate::Engine::enqueue) will borrow them.
    #[inline(always)]
    pub fn try_check(
        &self,
        clock: &impl Clock,
        policy: PolicyId,
        key: &str,
        cost: u64,
    ) -> Option<Verdict> {
        // Only what is nearly always enough is inlined. It makes no call that much has to outlive.
        let mut held = None;
        if key.len() <= SHORT_KEY {
            // In this order the processor works the hash out while it reads the clock.
            let hash = self.common.hash(policy, key);
            let now = clock.coarse();
            if let Some(mut shard) = self.shards[self.shard_of(hash)].try_lock() {
                shard.advance(now);
                let place = shard.find_first(hash, policy, key);
                if let Some(place) = place
                    && let Some(verdict) = shard.check_plain(&self.common, policy, place, cost)
                {
                    return Some(verdict);
                }
                held = Some((shard, place));
            }
        }
        std::hint::cold_path();
        let charge = Charge {
            policy,
            key,
            cost,
            reserve: false,
        };
        // Unwrapped and wrapped again, so that only this way's verdict has to pass through memory.
        let verdict = self.check_any(held, clock, &charge)?;
        Some(verdict)
    }

    /// The rest of [`Self::try_check`]: keys that are new, long or not plain, and busy shards.
    /// `held` is the key's shard if that is locked already, and its place if that is known.
    #[inline(never)]
    fn check_any(
        &self,
        held: Option<(Guard<'_, Shard>, Option<Place>)>,
        clock: &impl Clock,
        charge: &Charge<'_>,
    ) -> Option<Verdict> {
        let (common, &Charge { policy, key, .. }) = (&self.common, charge);
        let shard = match held {
            Some((mut shard, Some(place))) => return shard.check(common, clock, place, charge),
            held => held.map(|(shard, _)| shard),
        };
        let hash = common.hash(policy, key);
        let mut shard = shard.unwrap_or_else(|| self.lock(self.shard_of(hash), clock.coarse()));
        let Some(place) = shard.place(common, hash, policy, key) else {
            return Some(shard.outright(policy, key));
        };
        if !charge.reserve
            && let Some(verdict) = shard.check_plain(common, policy, place, charge.cost)
        {
            return Some(verdict);
        }
        shard.check(common, clock, place, charge)
    }

    /// Like [`try_check`](Self::try_check) for a request under several limits, which is charged
    /// to all of them or to none.
    #[inline]
    pub fn try_check_all(&self, clock: &impl Clock, charges: &[Charge<'_>]) -> Option<Verdicts> {
        let verdict = match charges {
            [only] if !only.reserve => self.try_check(clock, only.policy, only.key, only.cost),
            [only] if only.cost > 0 => self.check_any(None, clock, only),
            _ => return self.attempt(clock, charges, Turn::Arriving, IfShort::Wait),
        };
        verdict.map(|verdict| smallvec::smallvec![verdict])
    }

    /// Holds every lock at once, so that all limits are charged at one instant.
    pub(crate) fn attempt(
        &self,
        clock: &impl Clock,
        charges: &[Charge<'_>],
        turn: Turn,
        if_short: IfShort,
    ) -> Option<Verdicts> {
        let common = &self.common;
        let hashes: SmallVec<[u64; 4]> = charges
            .iter()
            .map(|one| common.hash(one.policy, one.key))
            .collect();
        // Locks are always taken in order, so two requests cannot wait for each other.
        let mut numbers: SmallVec<[usize; 4]> =
            hashes.iter().map(|&hash| self.shard_of(hash)).collect();
        numbers.sort_unstable();
        numbers.dedup();
        let now = clock.coarse();
        let mut shards: SmallVec<[_; 4]> = numbers
            .iter()
            .map(|&number| self.lock(number, now))
            .collect();
        let held = |hash| numbers.partition_point(|&number| number < self.shard_of(hash));

        let mut assessments: SmallVec<[Assessment; 4]> = SmallVec::new();
        let mut waits = if_short == IfShort::Wait;
        for (nth, (charge, &hash)) in charges.iter().zip(&hashes).enumerate() {
            let shard = &mut shards[held(hash)];
            // A request can name one key twice.
            let twins = charges.iter().zip(&hashes).take(nth + 1);
            let twins = twins.filter(|&(other, &h)| {
                h == hash && other.policy == charge.policy && other.key == charge.key
            });
            let cost = twins.fold(0u64, |sum, (twin, _)| sum.saturating_add(twin.cost));
            let (assessment, patient) = match shard.place(common, hash, charge.policy, charge.key) {
                // A cost that is only known afterwards must not get past an exhausted key.
                Some(place) if cost == 0 && charge.reserve => {
                    match shard.assess(common, clock, place, 1, turn).0 {
                        Assessment::Short => (Assessment::Admit, false),
                        assessment => (assessment, false),
                    }
                }
                Some(place) => shard.assess(common, clock, place, cost, turn),
                None => (
                    shard
                        .outright(charge.policy, charge.key)
                        .refusal
                        .map_or(Assessment::Admit, Assessment::Refuse),
                    false,
                ),
            };
            waits &=
                assessment == Assessment::Admit || (assessment == Assessment::Short && patient);
            assessments.push(assessment);
        }

        let admitted = assessments
            .iter()
            .all(|&assessment| assessment == Assessment::Admit);
        if waits && !admitted {
            return None;
        }
        // Tokens that are merely elsewhere are not what stops a request that some limit refuses.
        let refused = assessments
            .iter()
            .any(|assessment| matches!(assessment, Assessment::Refuse(_)));
        let conclude = |((charge, &hash), assessment): ((&Charge<'_>, &u64), Assessment)| {
            let shard: &mut Guard<'_, Shard> = &mut shards[held(hash)];
            let assessment = if refused && assessment == Assessment::Short {
                Assessment::Admit
            } else {
                assessment
            };
            match shard.place(common, hash, charge.policy, charge.key) {
                Some(place) => shard.conclude(common, place, charge, assessment, admitted),
                None => shard.outright(charge.policy, charge.key),
            }
        };
        Some(
            charges
                .iter()
                .zip(&hashes)
                .zip(assessments)
                .map(conclude)
                .collect(),
        )
    }

    /// What the view says of a request, without charging it or storing its key.
    pub fn peek(&self, clock: &impl Clock, policy: PolicyId, key: &str, cost: u64) -> Verdict {
        let verdict = self.look(clock.fine(), policy, key, |bucket| {
            let refusal = match bucket.assess(cost, Turn::Arriving) {
                Assessment::Refuse(refusal) => Some(refusal),
                Assessment::Admit | Assessment::Short => None,
            };
            bucket.verdict(cost, refusal)
        });
        verdict.unwrap_or_else(|| self.lock(0, Instant::ZERO).outright(policy, key))
    }

    /// Ends a permit, or settles a reservation at what it really cost.
    ///
    /// A lower cost is refunded, as far as refill has not already made up for it. A higher one is
    /// charged, even into debt. Settle each claim once.
    pub fn settle(
        &self,
        clock: &impl Clock,
        policy: PolicyId,
        key: &str,
        claim: Claim,
        actual: u64,
    ) {
        let extra = actual.saturating_sub(claim.cost);
        self.with_key(clock.coarse(), policy, key, |bucket| {
            bucket.end_claim(claim.id, actual);
            if extra > 0 && bucket.quota.algorithm() != Algorithm::Concurrency {
                let owed = (bucket.view_deficit().0 / bucket.quota.token.0) as u64;
                bucket.spend(extra.min(MAX_TOKENS.saturating_sub(owed)));
            }
        });
    }

    /// Gives a key tokens without a claim, as far as this node has room for them. The bound does
    /// not cover what is credited. A concurrency limit takes no credit.
    pub fn credit(&self, clock: &impl Clock, policy: PolicyId, key: &str, tokens: u64) -> Verdict {
        self.with_key(clock.fine(), policy, key, |bucket| {
            if bucket.quota.algorithm() != Algorithm::Concurrency {
                bucket.give_back(tokens.min(MAX_TOKENS), Instant::MAX);
            }
        });
        self.peek(clock, policy, key, 0)
    }
}

impl std::fmt::Debug for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Table")
            .field("keys", &self.len())
            .finish_non_exhaustive()
    }
}
