//! Joining, leaving, heartbeats, and what to do about members that go silent.

use std::sync::Arc;
use std::time::Duration;

use super::{Engine, Event};
use crate::amount::Part;
use crate::ids::NodeId;
use crate::loans::lender_term;
use crate::members::{Agreement, Census, Record};
use crate::settings::{MAX_MEMBERS, Settings};
use crate::time::Instant;
use crate::wire::{Hello, Vote};

/// How long finding a peer and shaking hands can take, however short the drift window.
const LEAST_DISCOVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// It has no record in the census, and borrows. It takes a seat once it has the view, and not
    /// before this time, by which any loan of its last run has ended.
    Joining(Instant),
    Seated,
    /// It has given up its share, and is telling its last spends until this time at the latest.
    Leaving(Instant),
    /// It has said that it left, and waits until this time at the latest to be heard.
    Left(Instant),
}

pub(super) struct Membership {
    pub(super) name: Arc<str>,
    pub(super) region: Arc<str>,
    pub(super) started: Instant,
    pub(super) phase: Phase,
    pub(super) census: Census,
    pub(super) agreement: Agreement,
    /// How many members to assume, until `formed`.
    pub(super) expected: usize,
    pub(super) formed: bool,
    /// The expected members that it has not met.
    pub(super) unseen: usize,
    /// The part of its shares that it may use, with those members' parts left out.
    pub(super) scale: Part,
    pub(super) ready: bool,
    pub(super) minority: bool,
    /// Since when the proposed roster has not been agreed.
    pub(super) proposed_at: Instant,
    /// The longest round trip to a peer.
    pub(super) farthest: Duration,
    pub(super) census_changed: Instant,
    unsettled_until: Instant,
    heartbeat_at: Instant,
    review_at: Instant,
    /// Every change of mind is told to every member, so a large cluster gathers changes longer.
    rested_at: Instant,
    last_vote: Vote,
    pub(super) last_serial: u64,
}

impl Membership {
    pub(super) fn new(name: String, region: String, settings: &Settings, now: Instant) -> Self {
        Self {
            name: name.into(),
            region: region.into(),
            started: now,
            phase: Phase::Joining(now + lender_term(settings.drift_window)),
            census: Census::default(),
            agreement: Agreement::default(),
            expected: settings.expected_nodes,
            formed: false,
            unseen: 0,
            scale: Part::ZERO,
            ready: false,
            minority: false,
            proposed_at: now,
            farthest: Duration::ZERO,
            census_changed: now,
            unsettled_until: now,
            heartbeat_at: now,
            review_at: now,
            rested_at: now,
            last_vote: Vote::default(),
            last_serial: 0,
        }
    }

    pub(super) fn next_wake(&self) -> Instant {
        self.review_at.max(self.rested_at).min(self.heartbeat_at)
    }

    pub(super) fn next_heartbeat(&self) -> Instant {
        self.heartbeat_at
    }

    pub(super) fn review_by(&mut self, at: Instant) {
        self.review_at = self.review_at.min(at);
    }

    /// Whether some member may have missed deltas, and may yet catch up from the counters.
    pub(super) fn is_unsettled(&self, now: Instant) -> bool {
        now < self.unsettled_until
    }

    /// Whether `node` is a member in another region.
    pub(super) fn is_abroad(&self, node: NodeId) -> bool {
        (self.census.record(node)).is_some_and(|record| record.region != self.region)
    }

    /// How much of its shares the node may use.
    pub(super) fn usable(&self) -> Part {
        if self.phase == Phase::Seated && !self.agreement.is_barred() {
            self.scale
        } else {
            Part::ZERO
        }
    }
}

impl Engine {
    /// Tells the engine that the transport can reach `node`. It may be this node.
    pub fn discover(&mut self, now: Instant, node: NodeId) {
        self.tick(now);
        if !self.clustered {
            return;
        }
        let (now, window) = (self.now, self.settings.drift_window);
        self.peers.add(node, now);
        // A peer that was forgotten a moment ago still has a link, which must not be dropped now.
        if let Some(link) = (self.peers.get_mut(node)).filter(|link| !link.is_up(now, window)) {
            link.discovered = now;
            self.send_hello(node, true);
        }
    }

    /// Assumes at least `members` members until they have been met, so that nodes that start
    /// apart do not each take the whole limit. Call it within a drift window of the start.
    pub fn expect(&mut self, now: Instant, members: usize) {
        self.tick(now);
        self.membership.expected = members.clamp(self.settings.expected_nodes, MAX_MEMBERS);
        self.membership.review_by(self.now);
    }

    /// Passes on a failure detector's opinion. It decides whom to borrow from and relay through,
    /// and no more.
    pub fn suspect(&mut self, node: NodeId, suspect: bool) {
        if let Some(link) = self.peers.get_mut(node) {
            link.suspect = suspect;
            self.membership.review_by(self.now);
        }
    }

    /// Whether the node has joined, or has given up waiting for the members that it expects.
    pub fn is_ready(&self) -> bool {
        !self.clustered || self.membership.ready
    }

    /// Drops a silent member, so that its share is dealt again. Says whether `name` was one; a
    /// member that is being heard is not dropped.
    pub fn forget_member(&mut self, now: Instant, name: &str) -> bool {
        self.tick(now);
        let node = NodeId::of(name);
        let heard = node == self.peers.own || self.peers.up(self.now).any(|(up, _)| up == node);
        let member = self.membership.census.member(node).filter(|_| !heard);
        let Some(record) = member.map(|member| Record {
            left: true,
            ..member.record.clone()
        }) else {
            return false;
        };
        self.merge_record(&record);
        self.broadcast_record(record);
        true
    }

    /// Gives up the node's share and its loans, flushes its counters, and tells the others. Keep
    /// driving the engine until [`has_left`](Self::has_left).
    pub fn leave(&mut self, now: Instant) {
        self.tick(now);
        if self.clustered && matches!(self.membership.phase, Phase::Joining(_) | Phase::Seated) {
            self.membership.phase = Phase::Leaving(self.now + self.settings.drift_window);
            self.renew_terms();
        }
    }

    /// Whether the peers have heard that the node left, or it has waited long enough for that.
    pub fn has_left(&self) -> bool {
        let Phase::Left(deadline) = self.membership.phase else {
            return !self.clustered;
        };
        let digest = self.membership.census.digest();
        let knows = |hello: Hello| hello.census == digest;
        deadline <= self.now
            || self
                .peers
                .up(self.now)
                .all(|(_, link)| link.is_flushed() && link.hello.is_some_and(knows))
    }

    pub(super) fn excuse(&mut self, pause: Duration) {
        self.peers.excuse(pause, self.now);
        for (_, member) in self.membership.census.members_mut() {
            member.heard = (member.heard + pause).min(self.now);
        }
    }

    pub(super) fn tend_membership(&mut self) {
        let (now, window) = (self.now, self.settings.drift_window);
        if self.membership.next_wake() > now {
            return;
        }
        self.membership.review_at = Instant::MAX;
        let peers = self.peers.len() as u32;
        self.membership.rested_at = now
            + (Duration::from_micros(20) * peers * peers)
                .clamp(Duration::from_millis(1), window / 8);
        let heartbeat = self.membership.heartbeat_at <= now;
        if heartbeat {
            self.membership.heartbeat_at = self.peers.pacer.next_beat(now + window * 7 / 8);
            self.tidy_links();
        }
        self.note_silences();
        self.step_phase();
        self.propose();
        self.count_votes();
        // A node that is leaving cannot stay to make up for a relay.
        let seated = self.membership.phase == Phase::Seated;
        self.peers
            .choose_relays(seated.then_some(&self.membership.census), now);

        let vote = self.vote();
        let changed = std::mem::replace(&mut self.membership.last_vote, vote) != vote;
        let failover = self.settings.failover_after + window;
        let joining = matches!(self.membership.phase, Phase::Joining(_));
        let mut hellos = Vec::new();
        for (node, link) in self.peers.iter() {
            // A peer that is overdue is probed, so that loss is not taken for silence.
            let overdue = (window * 3 / 2..failover).contains(&now.since(link.heard));
            let stalled = !vote.agreed && self.membership.proposed_at + window / 2 < now;
            let disagrees = stalled
                && link.is_up(now, window)
                && link
                    .hello
                    .is_some_and(|hello| !hello.vote.agreed && hello.vote != vote);
            let uninformed =
                joining && !link.census_heard && link.hello.is_some_and(|hello| hello.census != 0);
            let probe = (overdue || disagrees || uninformed) && link.probed + window / 4 <= now;
            if heartbeat || changed || probe {
                hellos.push((node, probe));
            }
            if overdue || disagrees {
                self.membership.review_by(now + window / 4);
            }
        }
        for (node, probe) in hellos {
            self.send_hello(node, probe);
            if let Some(link) = self.peers.get_mut(node).filter(|_| probe) {
                link.probed = now;
            }
        }
        let fits_at = self.sharing.fits_at();
        if fits_at > now {
            self.membership.review_by(fits_at);
        }
    }

    /// Drops what is kept for peers that are gone.
    fn tidy_links(&mut self) {
        let (now, census) = (self.now, &mut self.membership.census);
        census.tidy(now, self.settings.forget_after);
        self.peers.tidy(now);
        let gone = self.peers.iter().filter(|&(node, link)| {
            let known = link.heard.max(link.discovered);
            census.member(node).is_none() && known + self.settings.drift_window * 3 <= now
        });
        for node in gone.map(|(node, _)| node).collect::<Vec<_>>() {
            self.peers.remove(node);
        }
    }

    fn note_silences(&mut self) {
        let (now, window) = (self.now, self.settings.drift_window);
        // A member may have been last heard a whole heartbeat before it fell silent.
        let failover = self.settings.failover_after + window;
        let (mut events, mut next, mut lagging) = (Vec::new(), Instant::MAX, false);
        for (node, member) in self.membership.census.members_mut() {
            match self.peers.get(node) {
                None if node == self.peers.own => member.heard = now,
                Some(link) if link.incarnation == Some(member.record.incarnation) => {
                    member.heard = member.heard.max(link.heard)
                }
                _ => {}
            }
            let silent = member.heard + failover <= now;
            if std::mem::replace(&mut member.silent, silent) != silent {
                let name = member.record.name.to_string();
                events.push(if silent {
                    Event::MemberSilent { name }
                } else {
                    Event::MemberBack { name }
                });
            }
            lagging |= member.heard + window * 2 <= now;
            next = next.min(if silent {
                Instant::MAX
            } else {
                member.heard + failover
            });
        }
        self.membership.review_by(next);
        if lagging {
            self.membership.unsettled_until = now + window * 10;
        }
        let trips = self.peers.up(now).filter_map(|(_, link)| link.round_trip());
        self.membership.farthest = trips.max().unwrap_or_default().min(window);
        events.into_iter().for_each(|event| self.announce(event));
    }

    /// When the node stops waiting for the members that it expects.
    pub(super) fn gives_up_at(&self) -> Instant {
        self.membership.started + self.settings.drift_window.max(LEAST_DISCOVERY) * 3
    }

    fn step_phase(&mut self) {
        let (now, window) = (self.now, self.settings.drift_window);
        match self.membership.phase {
            Phase::Joining(earliest) => {
                let hellos: Vec<Hello> = self
                    .peers
                    .up(now)
                    .filter_map(|(_, link)| link.hello)
                    .collect();
                let informed = hellos.iter().any(|hello| hello.has_view);
                if !self.sync.has_view
                    && !self.sync.is_busy()
                    && !hellos.is_empty()
                    && (informed || earliest <= now + window / 4)
                {
                    self.fetch_whole_view();
                }
                // It must know the members of any cluster that it has met, or it would deal the
                // limit as if they did not exist.
                let told = |(_, link): (NodeId, &crate::peers::Link)| {
                    link.census_heard || link.hello.is_some_and(|hello| hello.census == 0)
                };
                let prepared = self.peers.up(now).all(told)
                    && (self.sync.has_view || self.peers.up(now).next().is_none());
                // Nor may it start on its own while those that it expects may yet be found.
                let met = 1 + self.peers.up(now).count();
                let complete = self.membership.formed || met >= self.membership.expected.max(2);
                let alone = self.membership.expected == 1
                    && self.membership.started + LEAST_DISCOVERY <= now;
                if earliest <= now && prepared && (complete || alone || self.gives_up_at() <= now) {
                    self.sync.has_view = true;
                    self.membership.phase = Phase::Seated;
                    self.publish(false);
                } else {
                    self.membership.review_by(if earliest > now {
                        earliest.min(now + window / 4)
                    } else {
                        now + window / 8
                    });
                }
            }
            Phase::Seated => {}
            Phase::Leaving(deadline) => {
                self.flush_everything();
                if self.sharing.fits_at() != Instant::MAX && (self.is_flushed() || deadline <= now)
                {
                    self.membership.phase = Phase::Left(now + window);
                    self.publish(true);
                }
                self.membership.review_by(now);
            }
            Phase::Left(deadline) if now < deadline => {
                let unaware = self
                    .peers
                    .up(now)
                    .filter(|(_, link)| link.probed + link.patience() <= now);
                for node in unaware.map(|(node, _)| node).collect::<Vec<_>>() {
                    self.send_census(node);
                    self.send_hello(node, true);
                    self.peers
                        .get_mut(node)
                        .into_iter()
                        .for_each(|link| link.probed = now);
                }
                self.membership.review_by(deadline.min(now + window / 32));
            }
            Phase::Left(_) => {}
        }
    }
}
