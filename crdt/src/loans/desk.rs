//! The engine's record of each key that has loans or waiters.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use hashbrown::HashMap;

use super::borrow::Borrowing;
use super::demand::Demand;
use super::lend::Lending;
use super::plan::Stance;
use super::sources::Sources;
use crate::engine::Ticket;
use crate::ids::Name;
use crate::policy::PolicyTag;
use crate::time::Instant;

/// A desk's number, which its loans carry.
pub(crate) type DeskId = u32;

/// One key's loans and waiters.
pub(crate) struct Desk {
    pub(crate) id: DeskId,
    pub(crate) name: Name,
    pub(crate) tag: PolicyTag,
    /// The checks that wait, oldest first, each with its cost. Some may have been decided.
    pub(crate) queue: VecDeque<(Ticket, u64)>,
    pub(super) borrowing: Borrowing,
    pub(super) lending: Lending,
    pub(super) sources: Sources,
    pub(super) demand: Demand,
    pub(super) stance: Stance,
    due: Instant,
}

impl Desk {
    /// How many loans it has borrowed, and how many lent.
    pub(crate) fn loans(&self) -> (usize, usize) {
        (self.borrowing.count(), self.lending.count())
    }
}

/// All desks, and when each wants attention.
#[derive(Default)]
pub(crate) struct Desks {
    by_id: HashMap<DeskId, Box<Desk>>,
    by_name: HashMap<Name, DeskId>,
    /// A desk's entry is stale unless it matches the desk's `due`.
    timers: BinaryHeap<Reverse<(Instant, DeskId)>>,
    last_id: DeskId,
}

impl Desks {
    pub(crate) fn get_mut(&mut self, id: DeskId) -> Option<&mut Desk> {
        self.by_id.get_mut(&id).map(|desk| &mut **desk)
    }

    pub(crate) fn find(&self, name: &Name) -> Option<DeskId> {
        self.by_name.get(name).copied()
    }

    /// The key's desk, which is made if there is none, and is due at `now`.
    pub(crate) fn open(&mut self, name: Name, tag: PolicyTag, now: Instant) -> DeskId {
        let id = self.find(&name).unwrap_or_else(|| {
            self.last_id = self.last_id.wrapping_add(1);
            while self.by_id.contains_key(&self.last_id) {
                self.last_id = self.last_id.wrapping_add(1);
            }
            let desk = Desk {
                id: self.last_id,
                name: name.clone(),
                tag,
                queue: VecDeque::new(),
                borrowing: Borrowing::default(),
                lending: Lending::default(),
                sources: Sources::default(),
                demand: Demand::new(now),
                stance: Stance::default(),
                due: Instant::MAX,
            };
            self.by_name.insert(name, desk.id);
            self.by_id.insert(desk.id, Box::new(desk));
            self.last_id
        });
        self.wake(id, now);
        id
    }

    pub(crate) fn close(&mut self, id: DeskId) {
        if let Some(desk) = self.by_id.remove(&id) {
            self.by_name.remove(&desk.name);
        }
        if self.by_id.capacity() > 1024 + 8 * self.by_id.len() {
            self.by_id.shrink_to_fit();
            self.by_name.shrink_to_fit();
            self.timers.shrink_to_fit();
        }
    }

    /// Makes the desk due by `at`.
    pub(crate) fn wake(&mut self, id: DeskId, at: Instant) {
        if let Some(desk) = self.by_id.get_mut(&id).filter(|desk| at < desk.due) {
            desk.due = at;
            self.timers.push(Reverse((at, id)));
        }
    }

    pub(crate) fn next_due(&self) -> Instant {
        self.timers.peek().map_or(Instant::MAX, |timer| timer.0.0)
    }

    pub(crate) fn pop_due(&mut self, now: Instant) -> Option<DeskId> {
        while self.next_due() <= now {
            let Reverse((at, id)) = self.timers.pop()?;
            if let Some(desk) = self.by_id.get_mut(&id).filter(|desk| desk.due == at) {
                desk.due = Instant::MAX;
                return Some(id);
            }
        }
        None
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Desk> {
        self.by_id.values().map(|desk| &**desk)
    }

    /// In a fixed order, whatever the hasher's.
    pub(crate) fn ids(&self) -> Vec<DeskId> {
        let mut ids: Vec<DeskId> = self.by_id.keys().copied().collect();
        ids.sort_unstable();
        ids
    }
}
