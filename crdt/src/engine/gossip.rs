//! Telling peers what was spent here, and counting what they spent.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Engine, WORK_PER_STEP};
use crate::ids::PolicyId;
use crate::peers::PARCEL_BYTES;
use crate::policy::PolicyTag;
use crate::table::{Arrival, Mark};
use crate::time::Instant;
use crate::wire::{Bulletin, Contents, Delta, Hop, WireError};

#[derive(Default)]
pub(super) struct Gossip {
    /// The shards still to flush in this round, and for which mark.
    shards: Vec<(u16, Mark)>,
    /// Whether the round is for news.
    urgent: bool,
    /// When the spends that can wait must go.
    quiet_due: Option<Instant>,
    /// A round costs a frame to every peer that no relay serves, so with many it is left longer.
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

    /// Turns the spends that are due into bulletins, and says whether a round must go for them.
    pub(super) fn flush_deltas(&mut self) -> bool {
        if self.gossip.shards.is_empty() {
            self.start_round();
        }
        if self.gossip.shards.is_empty() {
            return false;
        }
        let mut batches = BTreeMap::<PolicyId, Vec<Vec<u8>>>::new();
        let mut done = 0;
        let epoch = self.gossip.epoch;
        while done < WORK_PER_STEP
            && let Some((shard, mark)) = self.gossip.shards.pop()
        {
            done += 1 + self.table.drain_marked(self.now, mark, shard, |bucket| {
                let policy = bucket.policy();
                if let Some(delta) = bucket.publish(epoch) {
                    let batches = batches.entry(policy).or_default();
                    match batches.last_mut().filter(|last| last.len() < PARCEL_BYTES) {
                        Some(last) => delta.append_to(last),
                        None => delta.append_to(batches.push_mut(Vec::with_capacity(256))),
                    }
                }
            });
        }
        for (policy, batches) in batches {
            let Some(tag) = self.sharing.tag(policy) else {
                continue;
            };
            for deltas in batches {
                self.peers
                    .publish(tag, &deltas, self.gossip.urgent, self.now);
            }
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
            gossip.urgent = news;
            gossip.rested_at =
                now + self.peers.pacer.beat() * (self.peers.direct_peers() as u32 / 32).min(4);
            self.peers.want_round();
        }
    }

    /// Counts a bulletin that was written `age` ago, and passes it on if it came for that.
    pub(super) fn take_bulletin(
        &mut self,
        hop: Hop,
        bulletin: &Bulletin<'_>,
        age: Duration,
    ) -> Result<(), WireError> {
        let (now, window) = (self.now, self.settings.drift_window);
        if let Some(link) = self.peers.receive_bulletin(hop, bulletin, age)
            && let Some(policy) = self.sharing.id(bulletin.policy)
        {
            let arrival = Arrival {
                run: link.run,
                delay: age,
                gap: link.gap.max(link.lag(now)).max(window),
            };
            let mut deltas = bulletin.deltas;
            while !deltas.is_empty() {
                let delta = Delta::take_from(&mut deltas)?;
                self.table.with_key(now, policy, delta.key, |bucket| {
                    bucket.merge(&delta, arrival);
                    #[cfg(feature = "flaws")]
                    if self.flaw == Some(super::Flaw::DeltaCountedTwice) {
                        let run = crate::ids::Run(!arrival.run.0);
                        bucket.merge(&delta, Arrival { run, ..arrival });
                    }
                });
            }
        }
        // The origin of an older one has sent it straight to those that lack it.
        if age < window * 2 {
            self.peers.pass_on(hop, bulletin, age, now);
        }
        Ok(())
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
            // Until it arrives, a peer can still send back spends and spent loans from before it.
            self.peers.hurry_all();
        }
    }

    pub(super) fn take_reset(&mut self, tag: PolicyTag, key: &str) {
        if let Some(policy) = self.sharing.id(tag) {
            self.table
                .with_key(self.now, policy, key, |bucket| bucket.reset());
        }
    }
}
