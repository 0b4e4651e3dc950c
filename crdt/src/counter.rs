//! The G-counter of one key: what each run has spent, and what it has refunded.
//!
//! A run only ever raises its own slot, and slots merge by `max`, so merging is idempotent,
//! commutative and associative. A node that forgets a key and meets it again counts in a new
//! *epoch*, which outranks every earlier one: an old total is never counted twice, and a new
//! spend is never hidden behind it.

use serde::{Deserialize, Serialize};

use crate::ids::Run;
use crate::time::Instant;

/// One run's absolute totals for a key, in whole tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub(crate) epoch: u32,
    pub(crate) spent: u64,
    pub(crate) refunded: u64,
}

impl Totals {
    fn join(self, other: Self) -> Self {
        match self.epoch.cmp(&other.epoch) {
            std::cmp::Ordering::Less => other,
            std::cmp::Ordering::Greater => self,
            std::cmp::Ordering::Equal => Self {
                epoch: self.epoch,
                spent: self.spent.max(other.spent),
                refunded: self.refunded.max(other.refunded),
            },
        }
    }

    /// What is spent and not refunded.
    pub(crate) fn outstanding(self) -> u64 {
        self.spent.saturating_sub(self.refunded)
    }
}

/// What a merge added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Growth {
    pub(crate) spent: u64,
    pub(crate) refunded: u64,
    /// The run had no slot, so part of its totals may have been counted before and forgotten.
    pub(crate) first: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    pub(crate) run: Run,
    pub(crate) totals: Totals,
    /// When the run last reported, for slots that expire; otherwise [`Instant::MAX`].
    pub(crate) heard: Instant,
}

/// Most keys are spent on one node and never refunded, and that case takes no allocation.
#[derive(Clone, Debug, Default)]
#[expect(
    clippy::box_collection,
    reason = "keeps every key's counter at 16 bytes"
)]
pub(crate) enum GCounter {
    #[default]
    Empty,
    One {
        run: Run,
        epoch: u32,
        spent: u64,
    },
    /// Sorted by run.
    Many(Box<Vec<Slot>>),
}

impl GCounter {
    pub(crate) fn get(&self, run: Run) -> Option<Totals> {
        match self {
            Self::Many(slots) => {
                let found = slots.binary_search_by_key(&run, |slot| slot.run);
                found.ok().map(|at| slots[at].totals)
            }
            _ => self
                .slots()
                .find(|slot| slot.run == run)
                .map(|slot| slot.totals),
        }
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = Slot> + '_ {
        let (one, many) = match *self {
            Self::Empty => (None, &[][..]),
            Self::One { run, epoch, spent } => {
                let totals = Totals {
                    epoch,
                    spent,
                    refunded: 0,
                };
                (
                    Some(Slot {
                        run,
                        totals,
                        heard: Instant::MAX,
                    }),
                    &[][..],
                )
            }
            Self::Many(ref slots) => (None, &slots[..]),
        };
        one.into_iter().chain(many.iter().copied())
    }

    /// Joins `news` into its run's slot.
    pub(crate) fn merge(&mut self, news: Slot) -> Growth {
        let (known, totals) = match self.slot_mut(news.run) {
            Some(slot) => {
                let known = slot.totals;
                (slot.totals, slot.heard) = (known.join(news.totals), news.heard);
                (Some(known), slot.totals)
            }
            None => {
                let known = self.get(news.run);
                let totals = known.map_or(news.totals, |known| known.join(news.totals));
                self.put(Slot { totals, ..news });
                (known, totals)
            }
        };
        let base = known
            .filter(|known| known.epoch == totals.epoch)
            .unwrap_or_default();
        Growth {
            spent: totals.spent - base.spent,
            refunded: totals.refunded - base.refunded,
            first: known.is_none(),
        }
    }

    /// The run's slot, if it is one of many.
    fn slot_mut(&mut self, run: Run) -> Option<&mut Slot> {
        let Self::Many(slots) = self else { return None };
        let at = slots.binary_search_by_key(&run, |slot| slot.run).ok()?;
        Some(&mut slots[at])
    }

    pub(crate) fn is_empty(&self) -> bool {
        matches!(self, Self::Empty)
    }

    /// Retires the slots that `keep` turns down.
    pub(crate) fn retain(&mut self, keep: impl FnMut(&Slot) -> bool) {
        let kept: Vec<Slot> = self.slots().filter(keep).collect();
        *self = Self::Empty;
        kept.into_iter().for_each(|slot| self.put(slot));
    }

    /// Whether the counter holds memory of its own.
    pub(crate) fn is_large(&self) -> bool {
        matches!(self, Self::Many(_))
    }

    fn put(&mut self, slot: Slot) {
        let Slot { run, totals, heard } = slot;
        let plain = totals.refunded == 0 && heard == Instant::MAX;
        match self {
            Self::Many(slots) => match slots.binary_search_by_key(&run, |slot| slot.run) {
                Ok(at) => slots[at] = slot,
                Err(at) => slots.insert(at, slot),
            },
            _ if plain && self.slots().all(|other| other.run == run) => {
                *self = Self::One {
                    run,
                    epoch: totals.epoch,
                    spent: totals.spent,
                };
            }
            _ => {
                *self = Self::Many(Box::new(self.slots().collect()));
                self.put(slot);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn slots() -> impl Strategy<Value = Vec<Slot>> {
        let slot =
            (0..4u16, 0..3u32, 0..50u64, 0..3u64).prop_map(|(run, epoch, spent, refunded)| Slot {
                run: Run(run),
                totals: Totals {
                    epoch,
                    spent,
                    refunded,
                },
                heard: Instant::MAX,
            });
        prop::collection::vec(slot, 0..12)
    }

    fn counter(slots: impl IntoIterator<Item = Slot>) -> GCounter {
        let mut counter = GCounter::default();
        for slot in slots {
            counter.merge(slot);
        }
        counter
    }

    fn join(a: &GCounter, b: &GCounter) -> GCounter {
        counter(a.slots().chain(b.slots()))
    }

    fn state(counter: &GCounter) -> Vec<(Run, Totals)> {
        counter
            .slots()
            .map(|slot| (slot.run, slot.totals))
            .collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn merging_is_idempotent_commutative_and_associative(a in slots(), b in slots(), c in slots()) {
            let (a, b, c) = (counter(a), counter(b), counter(c));
            prop_assert_eq!(state(&join(&a, &a)), state(&a));
            prop_assert_eq!(state(&join(&a, &b)), state(&join(&b, &a)));
            prop_assert_eq!(state(&join(&join(&a, &b), &c)), state(&join(&a, &join(&b, &c))));
        }

        #[test]
        fn growth_adds_up_to_the_totals_in_any_order_and_with_repeats(mut deltas in slots()) {
            deltas.iter_mut().for_each(|slot| slot.totals.epoch = 0);
            let mut counter = GCounter::default();
            let counted: u64 = deltas.iter().chain(&deltas).map(|&slot| counter.merge(slot).spent).sum();
            prop_assert_eq!(counted, counter.slots().map(|slot| slot.totals.spent).sum::<u64>());
        }
    }

    #[test]
    fn a_new_epoch_counts_from_zero_and_silences_the_old_one() {
        let slot = |epoch, spent| Slot {
            run: Run(1),
            totals: Totals {
                epoch,
                spent,
                refunded: 0,
            },
            heard: Instant::MAX,
        };
        let mut counter = counter([slot(1, 100)]);
        assert_eq!(counter.merge(slot(2, 3)).spent, 3);
        assert_eq!(counter.merge(slot(1, 120)).spent, 0);
    }
}
