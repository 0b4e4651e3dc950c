//! Reading the table from outside: for status, for operators and for the state file.

use std::sync::atomic::Ordering;
use std::time::Duration;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::Table;
use super::access::Cursor;
use super::snapshot::Level;
use crate::amount::Amount;
use crate::ids::PolicyId;
use crate::policy::{Algorithm, Policy};
use crate::time::{Clock, Instant};
use crate::wire::Millis;

/// One key as this node sees it. Amounts are in tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyReport {
    /// What the view has left; negative in debt.
    pub view: f64,
    /// The spends in the key's G-counter, and this node's that are not in it yet. It starts again
    /// when the key has been idle.
    pub counted: u64,
    /// What this node can admit without borrowing.
    pub on_hand: f64,
    /// This node's share of burst + overshoot.
    pub share: f64,
    /// Room that it has borrowed.
    pub borrowed: f64,
    /// Room that it has lent.
    pub lent: f64,
    /// The cost of the checks that wait here.
    pub waiting: u64,
    /// How often this node has refused the key since it was last forgotten.
    pub refusals: u64,
}

/// The decisions made under one policy or plan since the node started.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PolicyCounts {
    /// The policy.
    pub policy: String,
    /// Its plan, if any.
    pub plan: Option<String>,
    /// Charges that were made.
    pub allowed: u64,
    /// Charges that were refused.
    pub refused: u64,
}

/// A key that is refused often. The key is whole, and may be a secret.
#[derive(Clone, PartialEq, Eq)]
pub struct RefusedKey {
    /// The policy.
    pub policy: String,
    /// The key.
    pub key: String,
    /// How often this node has refused it since it was last forgotten.
    pub refusals: u64,
}

/// The table's size and counts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableStats {
    /// Keys in the table. One of over 128 bytes counts as several.
    pub keys: usize,
    /// The most that it takes.
    pub max_keys: usize,
    /// Keys that were dropped to make room before they were full again.
    pub evictions: u64,
    /// The decisions of each policy in force.
    pub decisions: Vec<PolicyCounts>,
}

/// What is spent of one key, as a state file keeps it. Its serde form is a stored format.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedKey {
    policy: CompactString,
    plan: Option<CompactString>,
    key: CompactString,
    /// 0 for a bucket, 1 for a sliding window, and 3 more than its number for a fixed window.
    era: u64,
    /// In 720,720ths of a token.
    spent: i64,
    /// For a sliding window: in how many milliseconds how much comes back.
    returns: Vec<(u64, i64)>,
}

impl Table {
    /// One key's state, or `None` if it is exempt or its policy is gone.
    pub fn inspect(&self, clock: &impl Clock, policy: PolicyId, key: &str) -> Option<KeyReport> {
        self.look(clock.fine(), policy, key, |bucket| KeyReport {
            view: bucket.view_level().tokens(),
            counted: bucket
                .slots()
                .fold(bucket.entry.unsent.max(0) as u64, |sum, slot| {
                    sum.saturating_add(slot.totals.spent)
                }),
            on_hand: bucket.quota.tokens(bucket.on_hand()),
            share: bucket.quota.tokens(bucket.quota.room(bucket.share())),
            borrowed: bucket
                .pool()
                .map_or(0.0, |pool| pool.borrowed.room.tokens()),
            lent: bucket.pool().map_or(0.0, |pool| pool.lent.room.tokens()),
            waiting: bucket.pool().map_or(0, |pool| pool.waiting),
            refusals: bucket.entry.refusals.into(),
        })
    }

    /// The policies in force, by id.
    fn by_id(&self) -> Vec<Option<Policy>> {
        let registry = self.registry.read();
        let mut policies = vec![None; registry.ids.len()];
        for policy in registry.policies.with_plans() {
            policies[registry.ids[&policy.tag].index()] = Some(policy.clone());
        }
        policies
    }

    /// The table's size and counts. The work follows the shards, not the keys.
    pub fn stats(&self) -> TableStats {
        let policies = self.by_id();
        let mut totals = vec![[0; 2]; policies.len()];
        let mut evictions = 0;
        for shard in &self.shards {
            let shard = shard.lock();
            evictions += shard.stats.apart.evictions;
            for (total, counts) in totals.iter_mut().zip(shard.stats.decisions()) {
                *total = [total[0] + counts[0], total[1] + counts[1]];
            }
        }
        let counts = |(policy, [refused, allowed]): (Option<Policy>, [u64; 2])| {
            policy.map(|policy| PolicyCounts {
                policy: policy.name().to_owned(),
                plan: policy.plan().map(str::to_owned),
                allowed,
                refused,
            })
        };
        TableStats {
            keys: self.common.keys.0.load(Ordering::Relaxed),
            max_keys: self.common.max_keys,
            evictions,
            decisions: policies
                .into_iter()
                .zip(totals)
                .filter_map(counts)
                .collect(),
        }
    }

    /// Up to `count` of the keys that this node refuses most, most first.
    pub fn refused_most(&self, count: usize) -> Vec<RefusedKey> {
        let mut found = Vec::new();
        for shard in &self.shards {
            let shard = shard.lock();
            let mut places = shard.stats.apart.loudest.to_vec();
            places.retain(|&place| place < shard.slab.len());
            places.sort_unstable();
            places.dedup();
            let entries = places.into_iter().map(|place| shard.slab.get(place));
            let refused = entries.filter(|entry| entry.refusals > 0);
            found.extend(refused.map(|entry| {
                (
                    std::cmp::Reverse(entry.refusals),
                    entry.policy,
                    entry.key.clone(),
                )
            }));
        }
        found.sort_unstable();
        let policies = self.by_id();
        let named = found.into_iter().filter_map(|(refusals, policy, key)| {
            let policy = policies.get(policy.index())?.as_ref()?.name().to_owned();
            Some(RefusedKey {
                policy,
                key: key.into(),
                refusals: refusals.0.into(),
            })
        });
        named.take(count).collect()
    }

    /// How many parts [`export`](Self::export) reads the table in.
    pub fn shards(&self) -> usize {
        self.shards.len()
    }

    /// The keys of one shard that are not full. Permits are left out: they end with the process.
    pub fn export(&self, now: Instant, shard: usize) -> Vec<SavedKey> {
        let policies = self.by_id();
        let mut saved = Vec::new();
        let mut next = Some(Cursor::start_of(shard as u32));
        while let Some(cursor) = next.filter(|cursor| cursor.shard() == shard) {
            next = self.walk(now, cursor, |bucket| {
                let level = bucket
                    .level(false)
                    .filter(|_| bucket.quota.algorithm() != Algorithm::Concurrency);
                if let (Some(level), Some(Some(policy))) =
                    (level, policies.get(bucket.policy().index()))
                {
                    saved.push(SavedKey {
                        policy: policy.name().into(),
                        plan: policy.plan().map(Into::into),
                        key: bucket.key().clone(),
                        era: level.era,
                        spent: level.deficit.0,
                        returns: level
                            .returns
                            .iter()
                            .map(|(left, amount)| (left.0, amount.0))
                            .collect(),
                    });
                }
                true
            });
        }
        saved
    }

    /// Loads a key that was exported `age` ago, and says whether its policy is still in force.
    /// It takes the larger of what is saved and what is known, so no spend counts twice.
    pub fn import(&self, now: Instant, saved: &SavedKey, age: Duration) -> bool {
        let Some(policy) = self.policy_id(&saved.policy, saved.plan.as_deref()) else {
            return false;
        };
        let level = Level {
            era: saved.era,
            deficit: Amount(saved.spent),
            returns: saved
                .returns
                .iter()
                .map(|&(left, amount)| (Millis(left), Amount(amount)))
                .collect(),
        };
        self.with_key(now, policy, &saved.key, |bucket| {
            bucket.merge_level(&level, std::iter::empty(), age, None);
            if bucket.quota.algorithm() != Algorithm::Concurrency {
                bucket.lower_hand_to_view();
            }
        });
        true
    }
}
