//! Forgetting idle keys, once a drift window.

use super::{Engine, WORK_PER_STEP};
use crate::table::Cursor;
use crate::time::Instant;

#[derive(Default)]
pub(super) struct Sweep {
    /// How far the one under way has got.
    cursor: Option<Cursor>,
    next_start: Instant,
}

impl Sweep {
    pub(super) fn next_wake(&self) -> Instant {
        self.cursor.map_or(self.next_start, |_| Instant::ZERO)
    }
}

impl Engine {
    /// Takes a step of the sweep. It skips every shard and chunk that has nothing due.
    pub(super) fn sweep(&mut self) {
        let now = self.now;
        if self.sweep.cursor.is_none() && self.sweep.next_start <= now {
            self.sweep.cursor = (self.table.len() > 0).then_some(Cursor::START);
            // On the heartbeat, which saves an idle node a wake.
            self.sweep.next_start = if self.clustered {
                self.membership.next_heartbeat()
            } else {
                now + self.settings.drift_window
            };
            self.answers.expire(now);
        }
        let keep_counters = self.membership.is_unsettled(now);
        for _ in 0..WORK_PER_STEP / 16 {
            let Some(cursor) = self.sweep.cursor else {
                break;
            };
            self.sweep.cursor = self.table.sweep(now, cursor, keep_counters);
        }
    }
}
