//! From a key's hash to its place in the slab.
//!
//! A general hash table keeps its tags apart from its values, which costs a check of a cold key one
//! more cache miss. Here a slot is four bytes that hold both, and probing is linear.

use super::slab::Place;

const EMPTY: u32 = 0;
/// A removed slot that a probe must pass over.
const VACATED: u32 = 1;
/// Set in every other slot.
const TAKEN: u32 = 1 << 31;

/// Below this many slots, short probes are worth more than the memory.
const SMALL: usize = 1024;

#[repr(C)]
pub(super) struct Index {
    /// A power of two of them, and never all in use. The bits that number the slots hold a place,
    /// and the others are the hash's.
    slots: Box<[u32]>,
    /// How many more empty slots may be used.
    spare: usize,
}

impl Index {
    /// An index of places `0..` with these hashes.
    pub(super) fn of(hashes: impl ExactSizeIterator<Item = u64>) -> Self {
        let len = hashes.len();
        // With room to spare, or keys that come and go would have it built again and again.
        let mut size = 8;
        while capacity(size) <= len + len / 8 {
            size *= 2;
        }
        let slots = vec![EMPTY; size].into();
        let mut index = Self {
            slots,
            spare: capacity(size),
        };
        for (hash, place) in hashes.zip(0..) {
            index.insert(hash, place);
        }
        index
    }

    /// Whether it is far larger than `len` places need.
    pub(super) fn is_oversized(&self, len: usize) -> bool {
        len < capacity(self.slots.len()) / 4 && self.slots.len() > 8
    }

    #[inline(always)]
    fn mask(&self) -> u32 {
        (self.slots.len() - 1) as u32
    }

    /// The first slot of `hash` whose place is the `wanted` one, and that place.
    #[inline(always)]
    fn probe(&self, hash: u64, wanted: impl Fn(Place) -> bool) -> Option<(usize, Place)> {
        let (mask, mut at) = (self.mask(), mixed(hash));
        let tag = at & !mask;
        loop {
            at &= mask;
            let slot = self.slots[at as usize];
            if slot ^ tag <= mask && wanted(slot ^ tag) {
                return Some((at as usize, slot ^ tag));
            }
            if slot == EMPTY {
                return None;
            }
            at += 1;
        }
    }

    #[inline(always)]
    pub(super) fn find(&self, hash: u64, wanted: impl Fn(Place) -> bool) -> Option<Place> {
        Some(self.probe(hash, wanted)?.1)
    }

    /// Whether it must be built again before it takes another place.
    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.spare == 0
    }

    #[inline]
    pub(super) fn insert(&mut self, hash: u64, place: Place) {
        let mask = self.mask();
        let mut at = mixed(hash) & mask;
        while self.slots[at as usize] > VACATED {
            at = (at + 1) & mask;
        }
        let slot = &mut self.slots[at as usize];
        self.spare -= usize::from(*slot == EMPTY);
        *slot = (mixed(hash) & !mask) | place;
    }

    pub(super) fn remove(&mut self, hash: u64, place: Place) {
        if let Some((at, _)) = self.probe(hash, |other| other == place) {
            self.slots[at] = VACATED;
        }
    }

    /// Follows an entry that has moved.
    pub(super) fn repoint(&mut self, hash: u64, from: Place, to: Place) {
        if let Some((at, _)) = self.probe(hash, |other| other == from) {
            self.slots[at] = (mixed(hash) & !self.mask()) | to;
        }
    }
}

/// Linear probing needs a better hash than choosing a shard does. This round of it is worked out
/// while the shard's lock is being taken.
#[inline(always)]
fn mixed(hash: u64) -> u32 {
    (hash.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as u32 | TAKEN
}

/// How many of `size` slots may be other than empty.
fn capacity(size: usize) -> usize {
    if size < SMALL {
        size / 2
    } else {
        size / 10 * 7
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_exactly_the_places_that_it_holds_however_hashes_collide() {
        for bits in [0, 0x7, 0xff00_0003, u64::MAX] {
            let mut rng = fastrand::Rng::with_seed(bits);
            let mut hashes: Vec<u64> = Vec::new();
            let mut index = Index::of(hashes.iter().copied());
            for step in 0..6000 {
                let growing = step < 4000;
                if hashes.is_empty() || rng.u8(..3) < 1 + u8::from(growing) {
                    if index.is_full() || index.is_oversized(hashes.len()) {
                        index = Index::of(hashes.iter().copied());
                    }
                    hashes.push(rng.u64(..) | !bits);
                    index.insert(hashes[hashes.len() - 1], hashes.len() as Place - 1);
                } else {
                    let (place, last) = (rng.usize(..hashes.len()), hashes.len() - 1);
                    index.remove(hashes[place], place as Place);
                    index.repoint(hashes[last], last as Place, place as Place);
                    let gone = hashes.swap_remove(place);
                    assert_eq!(index.find(gone, |at| at as usize >= hashes.len()), None);
                }
            }
            for (&hash, place) in hashes.iter().zip(0..) {
                assert_eq!(index.find(hash, |at| at == place), Some(place));
            }
        }
    }
}
