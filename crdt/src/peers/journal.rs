//! Seeing to it that every peer gets each of this node's bulletins, whatever becomes of a relay.
//!
//! Bulletins are numbered, and heartbeats say how far they have come. One that a relay has not
//! delivered in time is sent straight to the peer, and so are all later ones until the relay
//! delivers in time again.

use std::collections::VecDeque;
use std::sync::Arc;

use super::arrivals::Arrivals;
use super::parcels::Outbound;
use crate::time::Instant;
use crate::wire::Progress;

/// After this many heartbeats no link still keeps a bulletin, so nobody need wait for it.
const HEARTBEATS_AWAITED: usize = 8;

/// This node's bulletins that some peer may yet need from it.
#[derive(Default)]
pub(super) struct Journal {
    /// The number of the first that is kept.
    first: u64,
    /// Each as a parcel for one peer, and when it was written.
    kept: VecDeque<(Arc<[u8]>, Instant)>,
    /// Where the journal ended at the last few heartbeats.
    ends: VecDeque<u64>,
}

impl Journal {
    /// The number of the next bulletin.
    pub(super) fn end(&self) -> u64 {
        self.first + self.kept.len() as u64
    }

    pub(super) fn push(&mut self, parcel: Arc<[u8]>, now: Instant) {
        self.kept.push_back((parcel, now));
    }

    /// Drops the bulletins below `number`.
    pub(super) fn trim(&mut self, number: u64) {
        self.kept.drain(..(number - self.first) as usize);
        self.first = number;
    }

    pub(super) fn note_heartbeat(&mut self) {
        if self.ends.len() == HEARTBEATS_AWAITED {
            self.ends.pop_front();
        }
        self.ends.push_back(self.end());
    }

    fn floor(&self) -> u64 {
        let full = self.ends.len() == HEARTBEATS_AWAITED;
        if full { self.ends[0] } else { 0 }
    }

    fn since(&self, number: u64) -> impl Iterator<Item = &(Arc<[u8]>, Instant)> {
        self.kept.range((number - self.first) as usize..)
    }
}

/// How far this node's bulletins have got with one peer.
pub(super) struct Delivery {
    /// The first that was written while the peer was known.
    first: u64,
    /// Every one below this has arrived, or was handed to the peer's link.
    pub(super) owed: u64,
    /// The relays are bypassed until they deliver this one or a later one in time.
    bypass: Option<u64>,
}

impl Delivery {
    pub(super) fn new(journal: &Journal) -> Self {
        Self {
            first: journal.end(),
            owed: journal.end(),
            bypass: None,
        }
    }

    pub(super) fn bypasses_relays(&self) -> bool {
        self.bypass.is_some()
    }

    /// Hands all that is owed to the peer's own link, and says whether there was any.
    pub(super) fn send_direct(&mut self, journal: &Journal, link: &mut Outbound) -> bool {
        for (parcel, written) in journal.since(self.owed) {
            link.push(Arc::clone(parcel), *written);
        }
        std::mem::replace(&mut self.owed, journal.end()) < journal.end()
    }

    pub(super) fn acknowledge(&mut self, journal: &Journal, progress: Progress) {
        self.owed = progress.heard.clamp(self.owed, journal.end());
        self.bypass.take_if(|from| progress.relayed > *from);
    }

    /// Bypasses the relays if a bulletin that was written by `due` is still owed.
    pub(super) fn expect(&mut self, journal: &Journal, due: Instant) {
        let oldest = journal.since(self.owed).next();
        if oldest.is_some_and(|&(_, written)| written <= due) {
            self.bypass = Some(journal.end());
        }
    }

    /// What to tell the peer in a heartbeat.
    pub(super) fn progress(&self, journal: &Journal, heard: &Heard) -> Progress {
        Progress {
            floor: journal.floor().max(self.first),
            heard: heard.numbers.next(),
            relayed: heard.relayed,
        }
    }
}

/// Which of a peer's bulletins have come, by whatever way.
#[derive(Default)]
pub(super) struct Heard {
    numbers: Arrivals,
    /// One more than the newest that a relay delivered in time.
    relayed: u64,
}

impl Heard {
    /// Says whether the bulletin is new.
    pub(super) fn receive(&mut self, number: u64, relayed_in_time: bool) -> bool {
        if relayed_in_time {
            self.relayed = self.relayed.max(number + 1);
        }
        self.numbers.insert(number)
    }

    /// Stops waiting for the bulletins below `floor`.
    pub(super) fn skip_to(&mut self, floor: u64) {
        self.numbers.skip_to(floor);
    }
}
