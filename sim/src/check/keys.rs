//! The checker's table of keys, which forgets those that no longer matter.

use std::cmp::Reverse;
use std::ops::{Index, IndexMut};

use compact_str::CompactString;
use foldhash::HashMap;

use super::central::Central;
use super::meter::Meter;
use super::report::Tally;
use super::rule::Exact;
use super::{Nanos, RuleId};

/// Up to this many keys nothing is forgotten, so the tally of each is exact.
const KEPT: usize = 1 << 16;

pub(super) type Slot = u32;

pub(super) struct Key {
    pub rule: RuleId,
    pub name: CompactString,
    pub central: Central,
    pub meter: Meter,
    pub requests: Tally,
    /// Requests that have arrived and are not metered yet.
    pub pins: u32,
}

impl Key {
    pub fn refused(&self) -> u64 {
        self.requests.offered - self.requests.admitted
    }
}

#[derive(Default)]
pub(super) struct Keys {
    by_name: Vec<HashMap<CompactString, Slot>>,
    slots: Vec<Option<Key>>,
    free: Vec<Slot>,
    survivors: usize,
}

impl Keys {
    pub fn add_rule(&mut self) {
        self.by_name.push(HashMap::default());
    }

    pub fn find(&self, rule: RuleId, name: &str) -> Option<Slot> {
        self.by_name[rule.0].get(name).copied()
    }

    pub fn find_or_add(&mut self, rule: RuleId, exact: &Exact, name: &str) -> Slot {
        if let Some(slot) = self.find(rule, name) {
            return slot;
        }
        let name: CompactString = name.into();
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            (self.slots.len() - 1) as Slot
        });
        self.by_name[rule.0].insert(name.clone(), slot);
        self.slots[slot as usize] = Some(Key {
            rule,
            name,
            central: Central::new(exact.kind),
            meter: Meter::new(exact),
            requests: Tally::default(),
            pins: 0,
        });
        slot
    }

    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub fn is_crowded(&self) -> bool {
        self.len() >= KEPT.max(2 * self.survivors)
    }

    /// Forgets the keys that were at rest by `horizon`, except those refused most.
    pub fn sweep(&mut self, rules: &[Exact], horizon: Nanos, epoch: Nanos) {
        let mut idle: Vec<_> = (self.slots.iter_mut().zip(0..))
            .filter_map(|(key, slot): (_, Slot)| {
                let key = key.as_mut()?;
                let rule = &rules[key.rule.0];
                let at_rest = key.pins == 0
                    && key.central.used(rule, horizon, epoch) == 0
                    && key.meter.is_spent(rule, horizon);
                at_rest.then(|| (Reverse(key.refused()), slot))
            })
            .collect();
        idle.sort_unstable();
        let notable = idle.partition_point(|(refused, _)| refused.0 > 0);
        for &(_, slot) in &idle[notable.min(KEPT / 4)..] {
            if let Some(key) = self.slots[slot as usize].take() {
                self.by_name[key.rule.0].remove(&key.name);
                self.free.push(slot);
            }
        }
        self.survivors = self.len();
    }

    pub fn iter(&self) -> impl Iterator<Item = &Key> {
        self.slots.iter().flatten()
    }
}

impl Index<Slot> for Keys {
    type Output = Key;

    fn index(&self, slot: Slot) -> &Key {
        (self.slots[slot as usize].as_ref()).expect("a pinned key is never swept")
    }
}

impl IndexMut<Slot> for Keys {
    fn index_mut(&mut self, slot: Slot) -> &mut Key {
        (self.slots[slot as usize].as_mut()).expect("a pinned key is never swept")
    }
}
