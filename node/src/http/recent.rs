//! A bounded memory of recent requests.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::digest::Digest;

const SHARDS: usize = 16;

/// With two generations a shard, the table holds at least 224,000 entries and at most twice that.
const GENERATION_SIZE: usize = 14_000;

/// Keeps each value for at least its `ttl`, unless a flood pushes it out, and at most three times
/// as long. Whole generations are dropped at once, so there is no sweep.
pub(super) struct Recent<V> {
    shards: [Mutex<Shard<V>>; SHARDS],
}

struct Shard<V> {
    young: HashMap<Digest, V>,
    old: HashMap<Digest, V>,
    turned: Instant,
}

impl<V> Default for Recent<V> {
    fn default() -> Self {
        let shard = |_| {
            Mutex::new(Shard {
                young: HashMap::new(),
                old: HashMap::new(),
                turned: Instant::now(),
            })
        };
        Self {
            shards: std::array::from_fn(shard),
        }
    }
}

impl<V: Copy> Recent<V> {
    /// Lets `change` see and set the value of `id`, atomically. A value cannot be unset.
    pub(super) fn update<R>(
        &self,
        id: Digest,
        now: Instant,
        ttl: Duration,
        change: impl FnOnce(&mut Option<V>) -> R,
    ) -> R {
        let shard = &mut *self.shards[usize::from(id[0]) % SHARDS].lock();
        let age = now.saturating_duration_since(shard.turned);
        if age >= ttl || shard.young.len() >= GENERATION_SIZE {
            shard.old = std::mem::take(&mut shard.young);
            shard.turned = now;
            if age >= ttl * 2 {
                shard.old = HashMap::new();
            }
        }
        let generation = if shard.old.contains_key(&id) {
            &mut shard.old
        } else {
            &mut shard.young
        };
        let mut value = generation.get(&id).copied();
        let result = change(&mut value);
        if let Some(value) = value {
            generation.insert(id, value);
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TTL: Duration = Duration::from_secs(10);

    #[test]
    fn a_value_outlives_its_ttl_and_is_then_forgotten() {
        let (recent, start) = (Recent::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        recent.update([1; 16], at(9), TTL, |value| *value = Some(7));
        assert_eq!(recent.update([1; 16], at(19), TTL, |value| *value), Some(7));
        assert_eq!(recent.update([1; 16], at(39), TTL, |value| *value), None);
    }

    #[test]
    fn a_flood_does_not_grow_the_table() {
        let (recent, now) = (Recent::default(), Instant::now());
        for n in 0..5 * GENERATION_SIZE as u128 {
            recent.update(n.to_be_bytes(), now, TTL, |value| *value = Some(()));
        }
        let shard = recent.shards[0].lock();
        assert!(shard.young.len() + shard.old.len() <= 2 * GENERATION_SIZE);
    }
}
