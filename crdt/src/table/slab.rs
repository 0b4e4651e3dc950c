//! Dense storage for entries, with a note on each chunk of the work that it holds.
//!
//! Growing adds a chunk and moves nothing, so it never pauses a check. Removing moves the last
//! entry into the hole, so memory goes back as keys do.

use smallvec::SmallVec;

use super::entry::{Entry, Mark};
use crate::time::Instant;

const CHUNK: usize = 64;

/// Where an entry is, until an entry of its shard is removed.
pub(super) type Place = u32;

#[derive(Clone, Copy)]
struct Notes {
    /// A bit for each entry that may have the mark.
    marked: [u64; Mark::ALL.len()],
    /// No entry needs sweeping before this.
    sweep_at: Instant,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Slab {
    /// Entries past `len` are vacant. A small table finds its chunks without a cache miss.
    chunks: SmallVec<[Box<[Entry; CHUNK]>; 3]>,
    notes: Vec<Notes>,
    len: u32,
    /// The chunk that was last emptied.
    spare: Option<Box<[Entry; CHUNK]>>,
}

#[inline]
fn split(place: Place) -> (usize, usize) {
    (place as usize / CHUNK, place as usize % CHUNK)
}

impl Slab {
    #[inline]
    pub(super) fn len(&self) -> u32 {
        self.len
    }

    #[inline(always)]
    pub(super) fn get(&self, place: Place) -> &Entry {
        &self.chunks[place as usize / CHUNK][place as usize % CHUNK]
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, place: Place) -> &mut Entry {
        &mut self.chunks[place as usize / CHUNK][place as usize % CHUNK]
    }

    #[inline]
    pub(super) fn push(&mut self, entry: Entry) -> Place {
        let (chunk, _) = split(self.len);
        if chunk == self.chunks.len() {
            let fresh = || Box::new([const { Entry::vacant() }; CHUNK]);
            self.chunks.push(self.spare.take().unwrap_or_else(fresh));
            self.notes.push(Notes {
                marked: Default::default(),
                sweep_at: Instant::MAX,
            });
        }
        *self.get_mut(self.len) = entry;
        self.len += 1;
        self.len - 1
    }

    /// Removes an entry. The last one takes its place.
    pub(super) fn swap_remove(&mut self, place: Place) -> Entry {
        self.len -= 1;
        let (chunk, offset) = split(self.len);
        let sweep_at = self.notes[chunk].sweep_at;
        let mut entry = std::mem::replace(self.get_mut(self.len), Entry::vacant());
        if offset == 0 {
            self.spare = self.chunks.pop();
            self.notes.pop();
        }
        if place < self.len {
            self.sweep_by(place, sweep_at);
            std::mem::swap(self.get_mut(place), &mut entry);
        }
        entry
    }

    /// Gives up the spare chunk, for the caller to free.
    pub(super) fn take_spare(&mut self) -> impl Sized + use<> {
        self.spare.take()
    }

    /// Fits the lists to the chunks, and gives the old ones for the caller to free.
    pub(super) fn shrink(&mut self) -> impl Sized + use<> {
        let fitted = (self.chunks.drain(..).collect(), self.notes.clone());
        (
            std::mem::replace(&mut self.chunks, fitted.0),
            std::mem::replace(&mut self.notes, fitted.1),
        )
    }

    #[inline]
    pub(super) fn note_marks(&mut self, place: Place, marks: u8) {
        let (chunk, offset) = split(place);
        for (mark, marked) in Mark::ALL.into_iter().zip(&mut self.notes[chunk].marked) {
            *marked |= u64::from(marks & mark.bit() != 0) << offset;
        }
    }

    /// The next place from `from` on whose entry has `mark`. The note of it is taken.
    pub(super) fn take_marked(&mut self, mark: Mark, from: Place) -> Option<Place> {
        for chunk in split(from).0..self.notes.len() {
            let marked = &mut self.notes[chunk].marked[mark as usize];
            while *marked != 0 {
                let offset = marked.trailing_zeros() as usize;
                *marked &= *marked - 1;
                if self.chunks[chunk][offset].marks & mark.bit() != 0 {
                    return Some((chunk * CHUNK + offset) as Place);
                }
            }
        }
        None
    }

    #[inline]
    pub(super) fn sweep_by(&mut self, place: Place, at: Instant) {
        let sweep_at = &mut self.notes[split(place).0].sweep_at;
        *sweep_at = at.min(*sweep_at);
    }

    /// The places of the last chunk below `below` that is due for sweeping. Its note is taken.
    pub(super) fn take_due(
        &mut self,
        now: Instant,
        below: Place,
    ) -> Option<std::ops::Range<Place>> {
        let chunks = (below.min(self.len) as usize).div_ceil(CHUNK);
        let chunk = self.notes[..chunks]
            .iter()
            .rposition(|notes| notes.sweep_at <= now)?;
        self.notes[chunk].sweep_at = Instant::MAX;
        let first = (chunk * CHUNK) as Place;
        Some(first..self.len.min(first + CHUNK as Place))
    }

    pub(super) fn next_sweep(&self) -> Instant {
        self.notes
            .iter()
            .map(|notes| notes.sweep_at)
            .min()
            .unwrap_or(Instant::MAX)
    }
}
