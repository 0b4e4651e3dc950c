//! Things that will happen, in order.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use crate::check::Nanos;

/// Gives events back by time, and in the order added where times are equal.
pub(crate) struct Queue<T> {
    heap: BinaryHeap<Entry<T>>,
    added: u64,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        Self {
            heap: BinaryHeap::new(),
            added: 0,
        }
    }

    pub fn push(&mut self, time: Nanos, event: T) {
        self.added += 1;
        self.heap.push(Entry {
            order: (time, self.added),
            event,
        });
    }

    /// The time of the first event, or the end of time.
    #[inline]
    pub fn next_time(&self) -> Nanos {
        self.heap.peek().map_or(Nanos::MAX, |entry| entry.order.0)
    }

    pub fn pop(&mut self) -> Option<T> {
        self.heap.pop().map(|entry| entry.event)
    }
}

struct Entry<T> {
    order: (Nanos, u64),
    event: T,
}

impl<T> Ord for Entry<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        other.order.cmp(&self.order)
    }
}

impl<T> PartialOrd for Entry<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for Entry<T> {
    fn eq(&self, other: &Self) -> bool {
        self.order == other.order
    }
}

impl<T> Eq for Entry<T> {}
