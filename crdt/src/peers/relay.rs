//! Getting bulletins to every peer: straight in a small cluster, through relays in a large one.
//!
//! A *cell* is a region, or a part of a very large one. A node gives its bulletins to its cell's
//! relay, which passes them on in batches to the other relays, and each relay to its own cell.
//! Every node picks the relays by itself. They need not agree, since a bulletin says which hop it
//! is on and the [journal](super::journal) makes up for whatever does not arrive.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::journal::Delivery;
use super::link::fold;
use super::{Haste, Link, PARCEL_BYTES, Peers};
use crate::ids::NodeId;
use crate::members::Census;
use crate::policy::PolicyTag;
use crate::time::Instant;
use crate::wire::{Bulletin, Contents, Hop, Millis, Progress};

/// With fewer members than this, two more hops cost more freshness than they save frames.
const LEAST_RELAYED_MEMBERS: usize = 12;
/// A relay sends every bulletin to each node of its cell, so a cell is no larger than this.
const LARGEST_CELL: usize = 64;

#[derive(Default)]
pub(super) struct Relays {
    /// This cell's relay, which may be this node. `None` if no relays are used.
    own: Option<NodeId>,
    /// The other cells' relays.
    others: Vec<NodeId>,
    /// The other nodes of this cell.
    neighbours: Vec<NodeId>,
    for_others: Vec<Held>,
    for_neighbours: Vec<Held>,
    /// The other relays are not written to again before this.
    rested_at: Instant,
    /// When the cell's batch wants a round.
    cell_due: Option<Instant>,
}

/// A bulletin that waits for the next batch.
#[derive(Clone)]
struct Held {
    /// Without its age and its deltas.
    label: Bulletin<'static>,
    deltas: Arc<[u8]>,
    written: Instant,
}

impl Relays {
    pub(super) fn next_wake(&self) -> Instant {
        self.others_due().min(self.cell_due.unwrap_or(Instant::MAX))
    }

    fn others_due(&self) -> Instant {
        if self.for_others.is_empty() {
            Instant::MAX
        } else {
            self.rested_at
        }
    }
}

impl Link {
    /// How long a bulletin may take between this peer and this node by way of relays.
    fn relay_time(&self, beat: Duration) -> Duration {
        self.round_trip().unwrap_or_default() / 2 + beat * 3
    }
}

impl Peers {
    /// Divides the members into cells, and picks a relay in each. Without a census, and in a small
    /// one, every bulletin goes straight to every peer.
    pub(crate) fn choose_relays(&mut self, census: Option<&Census>, now: Instant) {
        let census = census.filter(|census| {
            census.member(self.own).is_some() && census.members().count() >= LEAST_RELAYED_MEMBERS
        });
        if census.is_none() && self.relays.own.is_none() {
            return;
        }
        let mut regions = BTreeMap::<&str, Vec<NodeId>>::new();
        for (node, member) in census.into_iter().flat_map(Census::members) {
            regions.entry(&member.record.region).or_default().push(node);
        }
        self.relays.own = None;
        self.relays.others.clear();
        for link in self.links.values_mut() {
            link.has_relay = false;
        }
        for members in regions.values() {
            let cells = members.len().div_ceil(LARGEST_CELL);
            for cell in members.chunks(members.len().div_ceil(cells)) {
                let Some(relay) = self.relay_of(cell, now) else {
                    continue;
                };
                if cell.contains(&self.own) {
                    self.relays.own = Some(relay);
                    self.relays.neighbours = cell.to_vec();
                } else {
                    self.relays.others.push(relay);
                }
                for node in cell {
                    if let Some(link) = self.links.get_mut(node) {
                        link.has_relay = true;
                    }
                }
            }
        }
        self.send_direct();
    }

    /// This cell's relay, if relays are used.
    pub(crate) fn relay(&self) -> Option<NodeId> {
        self.relays.own
    }

    /// The first of the cell that is on time with its heartbeats, and about as near as any.
    fn relay_of(&self, cell: &[NodeId], now: Instant) -> Option<NodeId> {
        let round_trip = |node: &NodeId| {
            let link = self.links.get(node)?;
            let alive = !link.suspect && now.since(link.heard) < self.drift_window * 3 / 2;
            link.round_trip().filter(|_| alive)
        };
        let nearest = cell.iter().filter_map(round_trip).min().unwrap_or_default();
        let will_do = |node: &&NodeId| {
            **node == self.own
                || round_trip(node).is_some_and(|trip| trip <= nearest * 2 + self.pacer.beat() / 2)
        };
        cell.iter().find(will_do).copied()
    }

    /// Sends encoded deltas of one policy to every peer until they arrive.
    pub(crate) fn publish(&mut self, policy: PolicyTag, deltas: &[u8], urgent: bool, now: Instant) {
        let bulletin = Bulletin {
            origin: self.own,
            incarnation: fold(self.incarnation),
            number: self.journal.end(),
            age: Millis(0),
            urgent,
            policy,
            deltas,
        };
        let parcel = |hop| Arc::from(Contents::Bulletins(hop, vec![bulletin]).encode());
        self.journal.push(parcel(Hop::Direct), now);
        match self.relays.own {
            Some(relay) if relay == self.own => {
                self.pass_on(Hop::Up, &bulletin, Duration::ZERO, now)
            }
            Some(relay) => self.post(relay, parcel(Hop::Up), Haste::Soon, now),
            None => {}
        }
        self.send_direct();
    }

    /// Hands the journal to the links of the peers that no relay serves.
    fn send_direct(&mut self) {
        let mut owed = self.journal.end();
        self.direct = 0;
        for link in self.links.values_mut() {
            if link.incarnation.is_none() {
                link.delivery = Delivery::new(&self.journal);
            } else if !link.has_relay || link.delivery.bypasses_relays() {
                self.direct += 1;
                if link.delivery.send_direct(&self.journal, &mut link.outbound) {
                    link.haste = link.haste.max(Haste::Soon);
                    self.round_wanted = true;
                }
            }
            owed = owed.min(link.delivery.owed);
        }
        self.journal.trim(owed);
    }

    /// How many peers get this node's bulletins straight from it.
    pub(crate) fn direct_peers(&self) -> usize {
        self.direct
    }

    /// Notes a bulletin that was written `age` ago. Gives its origin's link if it is new.
    pub(crate) fn receive_bulletin(
        &mut self,
        hop: Hop,
        bulletin: &Bulletin<'_>,
        age: Duration,
    ) -> Option<&Link> {
        let link = self.links.get_mut(&bulletin.origin)?;
        if link.incarnation.map(fold) != Some(bulletin.incarnation) {
            return None;
        }
        let in_time = hop != Hop::Direct && age <= link.relay_time(self.pacer.beat());
        let new = link.bulletins.receive(bulletin.number, in_time);
        new.then_some(link)
    }

    /// Queues a bulletin that has made `hop`, and is `age` old, for the hops that follow.
    pub(crate) fn pass_on(
        &mut self,
        hop: Hop,
        bulletin: &Bulletin<'_>,
        age: Duration,
        now: Instant,
    ) {
        if matches!(hop, Hop::Direct | Hop::Down) {
            return;
        }
        let held = Held {
            label: Bulletin {
                deltas: &[],
                ..*bulletin
            },
            deltas: bulletin.deltas.into(),
            written: now.before(age),
        };
        if hop == Hop::Up && !self.relays.others.is_empty() {
            self.relays.for_others.push(held.clone());
        }
        self.relays.for_neighbours.push(held);
        let due = if bulletin.urgent {
            now
        } else {
            self.pacer.next_beat(now + self.pacer.beat())
        };
        self.relays.cell_due = Some(self.relays.cell_due.map_or(due, |other| other.min(due)));
    }

    /// Posts the batches that are due. The relays are few and are written to several times a beat.
    /// The cell waits for a `round`, and if nothing is urgent, for every other beat.
    pub(super) fn post_batches(&mut self, round: bool, now: Instant) {
        if self.relays.cell_due.take_if(|due| *due <= now).is_some() {
            self.round_wanted = true;
        }
        if self.relays.others_due() <= now {
            self.relays.rested_at = now + self.pacer.beat() / 4;
            let held = std::mem::take(&mut self.relays.for_others);
            let to = self.relays.others.clone();
            self.post_batch(Hop::Across, &held, &to, Haste::Now, now);
        }
        if round && self.relays.cell_due.is_none() && !self.relays.for_neighbours.is_empty() {
            let held = std::mem::take(&mut self.relays.for_neighbours);
            let mut to = self.relays.neighbours.clone();
            to.retain(|&node| held.iter().any(|held| held.label.origin != node));
            self.post_batch(Hop::Down, &held, &to, Haste::Soon, now);
        }
    }

    fn post_batch(&mut self, hop: Hop, held: &[Held], to: &[NodeId], haste: Haste, now: Instant) {
        let (mut bulletins, mut bytes) = (Vec::new(), 0);
        for (index, one) in held.iter().enumerate() {
            bytes += one.deltas.len() + 48;
            bulletins.push(Bulletin {
                age: Millis::of(now.since(one.written)),
                deltas: &one.deltas,
                ..one.label
            });
            if bytes >= PARCEL_BYTES || index + 1 == held.len() {
                let contents = Contents::Bulletins(hop, std::mem::take(&mut bulletins));
                let parcel: Arc<[u8]> = contents.encode().into();
                for &node in to {
                    self.post(node, Arc::clone(&parcel), haste, now);
                }
                bytes = 0;
            }
        }
    }

    fn post(&mut self, node: NodeId, parcel: Arc<[u8]>, haste: Haste, now: Instant) {
        let link = self.links.get_mut(&node);
        if let Some(link) = link.filter(|link| link.is_up(now, self.drift_window)) {
            link.outbound.push(parcel, now);
            link.flush_now |= haste == Haste::Now;
            self.hurry(node, haste);
        }
    }

    /// What a heartbeat to `link`'s peer says of bulletins.
    pub(crate) fn progress(&self, link: &Link) -> Progress {
        link.delivery.progress(&self.journal, &link.bulletins)
    }

    /// Takes what a heartbeat that was `written` then says of bulletins.
    pub(crate) fn take_progress(&mut self, node: NodeId, progress: Progress, written: Instant) {
        let Some(link) = self.links.get_mut(&node) else {
            return;
        };
        link.bulletins.skip_to(progress.floor);
        link.delivery.acknowledge(&self.journal, progress);
        if link.delivery.owed == self.journal.end() {
            return;
        }
        let due = written.before(link.relay_time(self.pacer.beat()));
        link.delivery.expect(&self.journal, due);
        if link.delivery.bypasses_relays()
            && link.delivery.send_direct(&self.journal, &mut link.outbound)
        {
            self.hurry(node, Haste::Soon);
        }
    }

    /// Gives up on the relays for the peers that have not even said what they lack.
    pub(super) fn tidy_journal(&mut self, now: Instant) {
        self.journal.note_heartbeat();
        if self.relays.own.is_some() {
            let due = now.before(self.drift_window * 2);
            for link in self.links.values_mut() {
                link.delivery.expect(&self.journal, due);
            }
            self.send_direct();
        }
    }
}
