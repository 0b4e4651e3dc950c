//! The links to all peers: batching, pacing and repairing what is sent over them.

mod arrivals;
mod gauge;
mod journal;
mod link;
mod pacer;
mod parcels;
mod relay;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use journal::{Delivery, Journal};
pub(crate) use link::Link;
use link::{Ends, fold};
use pacer::Pacer;
use relay::Relays;

use crate::ids::{NodeId, Run};
use crate::settings::MAX_MEMBERS;
use crate::time::Instant;
use crate::wire::{Contents, Header, Message, Parcel, Report};

/// For how many drift windows a parcel is kept for a peer that has not acknowledged it.
const PARCEL_LIFE: u32 = 4;
/// About how many bytes of deltas make one parcel.
pub(crate) const PARCEL_BYTES: usize = 32 << 10;

/// A frame to send. It may be lost, repeated or reordered on the way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transmit {
    /// The receiver.
    pub to: NodeId,
    /// The bytes for its [`Engine::handle_frame`](crate::Engine::handle_frame).
    pub frame: Vec<u8>,
    /// It carries only heartbeats and the list of members, and nothing about any key.
    pub membership: bool,
}

/// How soon something must go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Haste {
    Never,
    /// With the next round.
    Soon,
    Now,
}

impl Haste {
    pub(crate) fn now_if(urgent: bool) -> Self {
        if urgent { Self::Now } else { Self::Soon }
    }
}

/// What a frame's header told.
pub(crate) struct Receipt {
    pub(crate) run: Run,
    /// The frame is for this run of this node, not for an earlier one or a stranger.
    pub(crate) addressed: bool,
    /// About how long it travelled.
    pub(crate) delay: Duration,
    /// It is the run's first frame, or the first after a silence.
    pub(crate) is_back: bool,
    /// Parcels of the peer are lost for good.
    pub(crate) lost_parcels: bool,
}

pub(crate) struct Peers {
    pub(crate) own: NodeId,
    pub(crate) incarnation: u64,
    pub(crate) drift_window: Duration,
    pub(crate) pacer: Pacer,
    links: BTreeMap<NodeId, Link>,
    journal: Journal,
    relays: Relays,
    /// How many peers no relay serves.
    direct: usize,
    last_run: Run,
    /// Above every parcel number of a link that was dropped, in case the peer remembers it.
    first_parcel: u64,
    now: Vec<NodeId>,
    round_wanted: bool,
    repair_at: Instant,
    transmits: VecDeque<Transmit>,
}

impl Peers {
    pub(crate) fn new(own: NodeId, incarnation: u64, drift_window: Duration) -> Self {
        Self {
            own,
            incarnation,
            drift_window,
            pacer: Pacer::new(drift_window),
            links: BTreeMap::new(),
            journal: Journal::default(),
            relays: Relays::default(),
            direct: 0,
            last_run: Run::OWN,
            first_parcel: 0,
            now: Vec::new(),
            round_wanted: false,
            repair_at: Instant::MAX,
            transmits: VecDeque::new(),
        }
    }

    pub(crate) fn get(&self, node: NodeId) -> Option<&Link> {
        self.links.get(&node)
    }

    pub(crate) fn get_mut(&mut self, node: NodeId) -> Option<&mut Link> {
        self.links.get_mut(&node)
    }

    pub(crate) fn len(&self) -> usize {
        self.links.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (NodeId, &Link)> {
        self.links.iter().map(|(&node, link)| (node, link))
    }

    /// The peers that are being heard.
    pub(crate) fn up(&self, now: Instant) -> impl Iterator<Item = (NodeId, &Link)> {
        self.iter()
            .filter(move |(_, link)| link.is_up(now, self.drift_window))
    }

    /// Makes a link to `node` if there is none, and says whether it did.
    pub(crate) fn add(&mut self, node: NodeId, now: Instant) -> bool {
        let new = node != self.own
            && !self.links.contains_key(&node)
            && self.links.len() < 2 * MAX_MEMBERS;
        if new {
            self.last_run = self.last_run.next();
            let delivery = Delivery::new(&self.journal);
            let link = Link::new(self.last_run, self.first_parcel, delivery, now);
            self.links.insert(node, link);
        }
        new
    }

    /// The run that another peer knows by `incarnation`, unless this node knows a different one.
    /// It need not have been heard yet: a joining node gets its view before far peers answer.
    pub(crate) fn run_of(&mut self, node: NodeId, incarnation: u64, now: Instant) -> Option<Run> {
        self.add(node, now);
        let link = self.links.get_mut(&node)?;
        let known = (link.incarnation).unwrap_or_else(|| *link.rumoured.get_or_insert(incarnation));
        (known == incarnation).then_some(link.run)
    }

    pub(crate) fn remove(&mut self, node: NodeId) {
        if let Some(link) = self.links.remove(&node) {
            self.first_parcel = self.first_parcel.max(link.outbound.end() + 1);
        }
    }

    /// Does not count a time for which this node itself stood still as its peers' silence.
    pub(crate) fn excuse(&mut self, pause: Duration, now: Instant) {
        for link in self.links.values_mut() {
            link.heard = (link.heard + pause).min(now);
        }
    }

    /// Takes in a header. `None` if the frame is this node's own or a dead run's.
    pub(crate) fn receive(&mut self, header: &Header, now: Instant) -> Option<Receipt> {
        let window = self.drift_window;
        if let Some(link) = self.links.get(&header.from)
            && let Some(known) =
                (link.incarnation.or(link.rumoured)).filter(|&known| known != header.incarnation)
        {
            // A later run has a higher incarnation, unless its wall clock was set back.
            if header.incarnation < known && link.is_up(now, window) {
                return None;
            }
            self.remove(header.from);
        }
        self.add(header.from, now);
        let link = self.links.get_mut(&header.from)?;
        let is_back = link.incarnation.is_none() || now.since(link.heard) > window * 2;
        (link.incarnation, link.heard, link.asked) = (Some(header.incarnation), now, None);
        let addressed = header.to == Some(fold(self.incarnation));
        let delay = link.gauge.receive(
            header.serial,
            header.stamp,
            header.echo.filter(|_| addressed),
            now,
        );
        let mut lost_parcels = false;
        if addressed {
            link.outbound.acknowledge(header.received);
            lost_parcels = link.inbound.learn_span(header.first_kept, header.kept, now);
            if lost_parcels {
                link.gap = link.gap.max(link.lag(now));
            }
        }
        Some(Receipt {
            run: link.run,
            addressed,
            delay,
            is_back,
            lost_parcels,
        })
    }

    /// Says whether a parcel of that frame is new.
    pub(crate) fn receive_parcel(&mut self, header: &Header, parcel: &Parcel<'_>) -> bool {
        let number = header.first_kept + u64::from(parcel.offset);
        self.get_mut(header.from)
            .is_some_and(|link| link.inbound.receive(number, parcel.contents.len()))
    }

    /// Acts on what a frame left open, once its parcels are in.
    pub(crate) fn received(&mut self, node: NodeId, now: Instant) {
        let Some(link) = self.links.get_mut(&node) else {
            return;
        };
        if link.inbound.check_complete(now) {
            link.repair_at = Instant::MAX;
        } else if link.repair_at == Instant::MAX {
            // They may only be overtaken.
            link.repair_at = now + link.patience() / 2;
            self.repair_at = self.repair_at.min(link.repair_at);
        }
        if link.inbound.owes_ack() {
            self.hurry(node, Haste::Now);
        } else if link.outbound.has_due() {
            self.hurry(node, Haste::Soon);
        }
    }

    /// Sends parcels again that `node` lacks, unless they may still be on their way.
    pub(crate) fn repeat(&mut self, node: NodeId, numbers: &[u64], now: Instant) {
        if let Some(link) = self.links.get_mut(&node) {
            link.outbound.repeat(numbers, now.before(link.patience()));
            self.hurry(node, Haste::Soon);
        }
    }

    fn hurry(&mut self, node: NodeId, haste: Haste) {
        let Some(link) = self.links.get_mut(&node).filter(|link| link.haste < haste) else {
            return;
        };
        link.haste = haste;
        match haste {
            Haste::Now => self.now.push(node),
            _ => self.round_wanted = true,
        }
    }

    pub(crate) fn send(&mut self, node: NodeId, message: Message, haste: Haste) {
        if let Some(link) = self.links.get_mut(&node) {
            (if haste == Haste::Now {
                &mut link.urgent
            } else {
                &mut link.unhurried
            })
            .push(message);
            self.hurry(node, haste);
        }
    }

    /// Sends a report until it arrives, if the run that lent is still the one on the link.
    pub(crate) fn report(&mut self, node: NodeId, run: Run, report: Report, haste: Haste) {
        if let Some(link) = self.links.get_mut(&node).filter(|link| link.run == run) {
            link.reports.push(report);
            link.flush_now |= haste == Haste::Now;
            self.hurry(node, haste);
        }
    }

    /// Sends `contents` to every peer until it arrives.
    pub(crate) fn broadcast(&mut self, contents: &Contents<'_>, now: Instant) {
        let bytes: Arc<[u8]> = contents.encode().into();
        for link in self
            .links
            .values_mut()
            .filter(|link| link.incarnation.is_some())
        {
            link.outbound.push(Arc::clone(&bytes), now);
            link.haste = link.haste.max(Haste::Soon);
            self.round_wanted = true;
        }
    }

    /// Has what is queued for each peer go at once, and not with the next round.
    pub(crate) fn hurry_all(&mut self) {
        let nodes: Vec<NodeId> = self.links.keys().copied().collect();
        for node in nodes {
            self.hurry(node, Haste::Now);
        }
    }

    /// Has a round go even if it turns out empty, so that the work for it keeps to the pace.
    pub(crate) fn want_round(&mut self) {
        self.round_wanted = true;
    }

    /// Gives up on the parcels and relays that have taken too long. Call it on each heartbeat.
    pub(crate) fn tidy(&mut self, now: Instant) {
        self.tidy_journal(now);
        for link in self.links.values_mut() {
            link.outbound
                .drop_older_than(now.before(self.drift_window * PARCEL_LIFE));
        }
    }

    pub(crate) fn next_wake(&self) -> Instant {
        let timers = self.repair_at.min(self.relays.next_wake());
        match (self.now.is_empty(), self.round_wanted) {
            (false, _) => Instant::ZERO,
            (true, true) => timers.min(self.pacer.next_round()),
            (true, false) => timers,
        }
    }

    /// Writes the frames that are due. With `round`, that is all of them, whatever the pace.
    pub(crate) fn write(&mut self, now: Instant, round: bool) {
        if self.repair_at <= now {
            self.ask_for_repairs(now);
        }
        let ends = Ends {
            own: self.own,
            incarnation: self.incarnation,
            peer: self.own,
            drift_window: self.drift_window,
        };
        let round = round || self.pacer.next_round() <= now;
        self.post_batches(round, now);
        if round && self.round_wanted {
            self.round_wanted = false;
            self.now.clear();
            self.pacer.sent_round(now);
            for (&peer, link) in self
                .links
                .iter_mut()
                .filter(|(_, link)| link.haste > Haste::Never)
            {
                link.write(Ends { peer, ..ends }, true, now, &mut self.transmits);
                link.haste = Haste::Never;
            }
        }
        for peer in self.now.drain(..) {
            let Some(link) = self.links.get_mut(&peer) else {
                continue;
            };
            let all = link.flush_now;
            link.write(Ends { peer, ..ends }, all, now, &mut self.transmits);
            let more = !link.unhurried.is_empty()
                || (link.outbound.has_due() && link.is_up(now, ends.drift_window));
            link.haste = if more { Haste::Soon } else { Haste::Never };
            self.round_wanted |= more;
        }
    }

    fn ask_for_repairs(&mut self, now: Instant) {
        let due = self
            .links
            .iter_mut()
            .filter(|(_, link)| link.repair_at <= now);
        let due: Vec<_> = due
            .map(|(&node, link)| {
                let up = link.is_up(now, self.drift_window);
                link.repair_at = if up {
                    now + link.patience() * 2 + self.pacer.beat()
                } else {
                    Instant::MAX
                };
                (node, Message::Missing(link.inbound.missing()))
            })
            .collect();
        self.repair_at = self
            .links
            .values()
            .map(|link| link.repair_at)
            .min()
            .unwrap_or(Instant::MAX);
        for (node, missing) in due {
            self.send(node, missing, Haste::Soon);
        }
    }

    pub(crate) fn poll_transmit(&mut self) -> Option<Transmit> {
        self.transmits.pop_front()
    }
}
