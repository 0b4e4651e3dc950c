//! Telling peers what was spent here, and counting what they spent.

use std::time::Duration;

use super::{Engine, WORK_PER_STEP};
use crate::ids::{NodeId, PolicyId, Run};
use crate::policy::PolicyTag;
use crate::table::{Arrival, Mark};
use crate::time::Instant;
use crate::wire::{Contents, Delta};

/// About how many bytes of deltas make one parcel.
const PARCEL_BYTES: usize = 32 << 10;

#[derive(Default)]
pub(super) struct Gossip {
    /// The shards still to flush in this round, and for which mark.
    shards: Vec<(u16, Mark)>,
    /// When the spends that can wait must go.
    quiet_due: Option<Instant>,
    /// A round costs a frame to every peer, so a large cluster leaves longer between them.
    rested_at: Instant,
    /// Rises with each round, so that a key that is met again counts in a later epoch.
    epoch: u32,
}

impl Engine {
    pub(super) fn next_flush(&self) -> Instant {
        let gossip = &self.gossip;
        if !gossip.shards.is_empty()
            || (gossip.quiet_due.is_none() && self.table.has_marked(Mark::Unsent))
        {
            return self.now;
        }
        let news = if self.table.has_marked(Mark::News) {
            self.peers.pacer.next_round().max(gossip.rested_at)
        } else {
            Instant::MAX
        };
        news.min(gossip.quiet_due.unwrap_or(Instant::MAX))
    }

    /// Whether every spend has been handed to the links.
    pub(super) fn is_flushed(&self) -> bool {
        self.gossip.shards.is_empty() && !self.table.has_marked(Mark::Unsent)
    }

    /// Has even the spends that could wait go with the next step.
    pub(super) fn flush_everything(&mut self) {
        self.gossip.quiet_due = Some(self.now);
    }

    /// Turns the spends that are due into parcels, and says whether a round must go for them.
    pub(super) fn flush_deltas(&mut self) -> bool {
        if self.gossip.shards.is_empty() {
            self.start_round();
        }
        if self.gossip.shards.is_empty() {
            return false;
        }
        let mut batch = Batch::default();
        let mut done = 0;
        let epoch = self.gossip.epoch;
        while done < WORK_PER_STEP
            && let Some((shard, mark)) = self.gossip.shards.pop()
        {
            done += 1 + self.table.drain_marked(self.now, mark, shard, |bucket| {
                batch
                    .deltas
                    .extend(bucket.publish(epoch).map(|delta| (bucket.policy(), delta)));
            });
        }
        for contents in batch.into_parcels(|policy| self.sharing.tag(policy)) {
            self.peers.broadcast(&contents, self.now);
        }
        true
    }

    fn start_round(&mut self) {
        let (now, gossip) = (self.now, &mut self.gossip);
        if gossip.quiet_due.is_none() && self.table.has_marked(Mark::Unsent) {
            // Within half a drift window, which leaves the other half for the way.
            gossip.quiet_due = Some(
                self.peers
                    .pacer
                    .next_beat(now + self.peers.pacer.beat() * 3),
            );
        }
        let quiet = gossip.quiet_due.take_if(|due| *due <= now).is_some();
        let news = self.table.has_marked(Mark::News)
            && (quiet || self.peers.pacer.next_round().max(gossip.rested_at) <= now);
        let mut shards = Vec::new();
        for (mark, due) in [(Mark::Unsent, quiet), (Mark::News, news)] {
            if due {
                self.table.take_marked_shards(mark, &mut shards);
                gossip
                    .shards
                    .extend(shards.drain(..).map(|shard| (shard, mark)));
            }
        }
        if !gossip.shards.is_empty() {
            gossip.epoch = gossip.epoch.wrapping_add(1);
            gossip.rested_at =
                now + self.peers.pacer.beat() * (self.peers.len() as u32 / 32).min(4);
            self.peers.want_round();
        }
    }

    pub(super) fn take_deltas(
        &mut self,
        from: NodeId,
        run: Run,
        deltas: Vec<(PolicyTag, Vec<Delta>)>,
        delay: Duration,
    ) {
        let missed = self
            .peers
            .get(from)
            .map_or(Duration::ZERO, |link| link.gap.max(link.lag(self.now)));
        let arrival = Arrival {
            run,
            delay,
            gap: missed.max(self.settings.drift_window),
        };
        for (tag, deltas) in deltas {
            let Some(policy) = self.sharing.id(tag) else {
                continue;
            };
            for delta in &deltas {
                self.table.with_key(self.now, policy, &delta.key, |bucket| {
                    bucket.merge(delta, arrival);
                    #[cfg(feature = "flaws")]
                    if self.flaw == Some(super::Flaw::DeltaCountedTwice) {
                        bucket.merge(
                            delta,
                            Arrival {
                                run: Run(!run.0),
                                ..arrival
                            },
                        );
                    }
                });
            }
        }
    }

    /// Gives a key its whole limit again, on every node that is reached within a few drift windows.
    pub fn reset_key(&mut self, now: Instant, policy: PolicyId, key: &str) {
        self.tick(now);
        if let Some(tag) = self
            .sharing
            .tag(policy)
            .filter(|_| key.len() <= crate::MAX_KEY_LEN)
        {
            self.take_reset(tag, key);
            self.peers
                .broadcast(&Contents::Reset(tag, key.into()), self.now);
        }
    }

    pub(super) fn take_reset(&mut self, tag: PolicyTag, key: &str) {
        if let Some(policy) = self.sharing.id(tag) {
            self.table
                .with_key(self.now, policy, key, |bucket| bucket.reset());
        }
    }
}

#[derive(Default)]
struct Batch {
    deltas: Vec<(PolicyId, Delta)>,
}

impl Batch {
    fn into_parcels(mut self, tag_of: impl Fn(PolicyId) -> Option<PolicyTag>) -> Vec<Contents> {
        if !self.deltas.is_sorted_by_key(|(policy, _)| *policy) {
            self.deltas.sort_by_key(|(policy, _)| *policy);
        }
        let mut parcels = Vec::new();
        let mut groups: Vec<(PolicyTag, Vec<Delta>)> = Vec::new();
        let mut bytes = 0;
        for (policy, delta) in self.deltas {
            let Some(tag) = tag_of(policy) else { continue };
            bytes += delta.key.len() + 24;
            match groups.last_mut() {
                Some((last, deltas)) if *last == tag => deltas.push(delta),
                _ => groups.push((tag, vec![delta])),
            }
            if bytes >= PARCEL_BYTES {
                parcels.push(Contents::Deltas(std::mem::take(&mut groups)));
                bytes = 0;
            }
        }
        parcels.extend((!groups.is_empty()).then_some(Contents::Deltas(groups)));
        parcels
    }
}
