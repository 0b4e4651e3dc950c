//! Joining, leaving, heartbeats, and what to do about members that go silent.

use std::sync::Arc;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use super::{Engine, Event};
use crate::amount::Part;
use crate::ids::NodeId;
use crate::loans::lender_term;
use crate::members::{Agreement, Catalog, Census, Record, Roster, Seat};
use crate::peers::Haste;
use crate::settings::{MAX_MEMBERS, OnPartition, Settings};
use crate::time::Instant;
use crate::wire::{CensusNews, Hello, Message, Vote};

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
    expected: usize,
    pub(super) formed: bool,
    /// The expected members that it has not met.
    pub(super) unseen: usize,
    /// The part of its shares that it may use, with those members' parts left out.
    scale: Part,
    pub(super) ready: bool,
    pub(super) minority: bool,
    /// Since when the proposed roster has not been agreed.
    pub(super) proposed_at: Instant,
    /// The longest round trip to a peer.
    pub(super) farthest: Duration,
    census_changed: Instant,
    unsettled_until: Instant,
    heartbeat_at: Instant,
    review_at: Instant,
    /// Every change of mind is told to every member, so a large cluster gathers changes longer.
    rested_at: Instant,
    last_vote: Vote,
    last_serial: u64,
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
        let unheard = |engine: &Self| {
            engine
                .peers
                .get(node)
                .is_some_and(|link| link.incarnation.is_none())
        };
        if self.clustered && (self.peers.add(node, self.now) || unheard(self)) {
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

    /// Passes on a failure detector's opinion. It decides whom to borrow from, and no more.
    pub fn suspect(&mut self, node: NodeId, suspect: bool) {
        if let Some(link) = self.peers.get_mut(node) {
            link.suspect = suspect;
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

    /// Answers a peer that is heard for the first time, or after a silence.
    pub(super) fn welcome(&mut self, node: NodeId) {
        let unmeasured = self
            .peers
            .get(node)
            .is_some_and(|link| link.round_trip().is_none());
        self.send_hello(node, unmeasured);
        self.membership.review_by(self.now);
    }

    fn vote(&self) -> Vote {
        let fits = self.membership.phase == Phase::Seated && self.sharing.fits_at() <= self.now;
        self.membership.agreement.vote(fits)
    }

    fn send_hello(&mut self, node: NodeId, wants_reply: bool) {
        self.membership.last_serial += 1;
        let hello = Hello {
            serial: self.membership.last_serial,
            census: self.membership.census.digest(),
            vote: self.vote(),
            has_view: self.sync.has_view,
            wants_reply,
            wants_census: matches!(self.membership.phase, Phase::Joining(_))
                && self.peers.get(node).is_some_and(|link| !link.census_heard),
            loss: self
                .peers
                .get(node)
                .map_or(0, |link| (link.loss() * 255.0).round() as u8),
        };
        self.peers.send(node, Message::Hello(hello), Haste::Now);
    }

    fn send_census(&mut self, node: NodeId) {
        let census = &self.membership.census;
        let news = CensusNews {
            records: census.records(),
            catalogs: census.catalogs(),
            formed: Some(self.membership.formed),
        };
        self.peers.send(node, Message::Census(news), Haste::Now);
        if let Some(link) = self.peers.get_mut(node) {
            link.census_sent = Some(self.now);
        }
    }

    fn broadcast_record(&mut self, record: Record) {
        let catalogs =
            Vec::from_iter((!record.left).then(|| self.membership.census.catalog(&record).clone()));
        let news = CensusNews {
            records: vec![record],
            catalogs,
            formed: None,
        };
        for node in self
            .peers
            .up(self.now)
            .map(|(node, _)| node)
            .collect::<Vec<_>>()
        {
            self.peers
                .send(node, Message::Census(news.clone()), Haste::Now);
        }
    }

    pub(super) fn take_hello(&mut self, from: NodeId, hello: Hello) {
        let (now, window) = (self.now, self.settings.drift_window);
        let Some(link) = self.peers.get_mut(from) else {
            return;
        };
        let last = link.hello;
        if last.is_some_and(|last| last.serial >= hello.serial) {
            return;
        }
        link.hello = Some(hello);
        // A difference usually means that news is under way. One that lasts needs repair.
        let settled = self.membership.census_changed + window / 2 <= now;
        let due = link.census_sent.is_none_or(|sent| sent + window / 2 <= now);
        let digest = self.membership.census.digest();
        if due && digest != 0 && (hello.wants_census || (settled && hello.census != digest)) {
            self.send_census(from);
        }
        if hello.wants_reply {
            self.send_hello(from, false);
        }
        if last.is_none() && hello.has_view && self.sync.has_view {
            self.fetch_view_of_stranger(from);
        }
        if last.is_none_or(|last| (last.vote, last.census) != (hello.vote, hello.census)) {
            self.membership.review_by(now);
        }
    }

    pub(super) fn take_census(&mut self, from: NodeId, news: CensusNews) {
        for catalog in news.catalogs {
            self.membership.census.learn(catalog);
        }
        let mut changed = false;
        for record in &news.records {
            changed |= self.merge_record(record);
        }
        if let Some((formed, link)) = news.formed.zip(self.peers.get_mut(from)) {
            self.membership.formed |= formed;
            link.census_heard = true;
        }
        if changed && self.membership.census.member(from).is_none() {
            self.send_hello(from, false);
        }
        self.membership.review_by(self.now);
    }

    fn merge_record(&mut self, record: &Record) -> bool {
        let node = record.node();
        let before = self
            .membership
            .census
            .member(node)
            .map(|member| member.record.incarnation);
        if !self.membership.census.merge(record, self.now) {
            return false;
        }
        self.membership.census_changed = self.now;
        self.membership.review_by(self.now);
        let name = record.name.to_string();
        if node == self.peers.own {
            self.defend_own_record(record);
        } else if record.left {
            before.inspect(|_| self.announce(Event::MemberLeft { name }));
        } else if before != Some(record.incarnation) {
            self.announce(Event::MemberJoined { name });
            if self.peers.add(node, self.now) {
                self.send_hello(node, true);
            }
        }
        true
    }

    /// Answers a record of this node that it did not write.
    fn defend_own_record(&mut self, record: &Record) {
        if self.membership.phase != Phase::Seated {
            return;
        }
        // It was forgotten while it lived, or another run has its name. Either way its share is
        // someone else's by now, and it must join again.
        let clash = !record.left && record.incarnation > self.peers.incarnation;
        if clash {
            self.announce(Event::NameClash);
        }
        let wait = if clash {
            self.settings.failover_after
        } else {
            Duration::ZERO
        };
        self.membership.phase = Phase::Joining(self.now + wait);
        self.membership.agreement.bar();
        self.renew_terms();
    }

    /// Publishes the node's record if its policies have changed.
    pub(super) fn republish(&mut self) {
        let own = self.membership.census.record(self.peers.own);
        let stale =
            own.is_some_and(|own| own.catalog != Catalog::of(&self.sharing.policies).digest());
        if self.membership.phase == Phase::Seated && stale {
            self.publish(false);
        } else if matches!(self.membership.phase, Phase::Joining(_)) {
            self.membership.agreement.restart();
            self.membership.review_by(self.now);
        }
    }

    fn publish(&mut self, left: bool) {
        let membership = &mut self.membership;
        let known = membership
            .census
            .record(self.peers.own)
            .map_or(0, |record| record.version);
        let record = Record {
            name: Arc::clone(&membership.name),
            region: Arc::clone(&membership.region),
            incarnation: self.peers.incarnation,
            version: (known + 1).max(self.peers.incarnation >> 1),
            left,
            catalog: membership.census.learn(Catalog::of(&self.sharing.policies)),
        };
        membership.census.merge(&record, self.now);
        membership.census_changed = self.now;
        membership.review_by(self.now);
        self.broadcast_record(record);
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
        self.peers.drop_stale_parcels(now);
        let gone = self.peers.iter().filter(|&(node, link)| {
            census.member(node).is_none() && link.heard + self.settings.drift_window * 3 <= now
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
    fn gives_up_at(&self) -> Instant {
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

    /// Proposes the roster that follows from the census, the silences and `on_partition`.
    fn propose(&mut self) {
        let (now, membership) = (self.now, &mut self.membership);
        let census = &membership.census;
        let members = census.members().count();
        let heard = census
            .members()
            .filter(|(_, member)| !member.silent)
            .count();
        let met = 1 + self
            .peers
            .iter()
            .filter(|&(node, _)| census.record(node).is_none_or(|record| !record.left))
            .count();
        let unseen = if membership.formed {
            0
        } else {
            membership.expected.max(met).saturating_sub(members)
        };
        let takes_over = match self.settings.on_partition {
            OnPartition::Hold => false,
            OnPartition::Open => true,
            OnPartition::Majority => 2 * heard >= members + unseen,
        };
        let waited = membership.started + self.settings.failover_after <= now;
        membership.formed |=
            membership.phase == Phase::Seated && (unseen == 0 || (takes_over && waited));
        membership.unseen = if membership.formed { 0 } else { unseen };
        membership.minority =
            self.settings.on_partition == OnPartition::Majority && !takes_over && heard < members;

        let seated = census
            .members()
            .filter(|(_, member)| !(takes_over && member.silent));
        let seats = seated.map(|(node, member)| {
            let seat = Seat {
                region: xxh3_64(member.record.region.as_bytes()),
                node,
                silent: membership.minority && member.silent,
            };
            (seat, member.record.catalog, census.catalog(&member.record))
        });
        let seats: Vec<_> = seats.collect();
        let proposed = membership.agreement.proposed().map(|roster| roster.digest);
        let changed = proposed != Some(Roster::digest_of(&seats))
            && !(proposed.is_none() && seats.is_empty());
        if changed {
            if membership.agreement.is_agreed() {
                membership.proposed_at = now;
            }
            membership.agreement.propose(Roster::new(
                &seats,
                self.peers.own,
                &self.sharing.policies,
            ));
        }

        let forgotten = census.members().filter(|(_, member)| {
            takes_over && member.heard + self.settings.forget_after <= now && member.silent
        });
        for name in forgotten
            .map(|(_, member)| Arc::clone(&member.record.name))
            .collect::<Vec<_>>()
        {
            self.forget_member(now, &name);
        }
        if changed {
            self.renew_terms();
            self.adopt_terms();
        }
    }

    fn count_votes(&mut self) {
        let (now, peers, membership) = (self.now, &self.peers, &mut self.membership);
        for vote in peers.iter().filter_map(|(_, link)| Some(link.hello?.vote)) {
            membership.agreement.hear(vote);
        }
        let census = &membership.census;
        let vote_of = |node| {
            let link = peers.get(node).filter(|link| {
                link.incarnation == census.member(node).map(|member| member.record.incarnation)
            })?;
            Some(link.hello?.vote)
        };
        let seated = membership.phase == Phase::Seated;
        let agreed = seated && membership.agreement.count(peers.own, vote_of);
        let seats = membership
            .agreement
            .proposed()
            .map_or(0, |roster| roster.seats.len());
        let scale = Part(
            (i64::from(Part::WHOLE.0) * seats as i64 / (seats + membership.unseen).max(1) as i64)
                as i32,
        );
        let rescaled = membership.agreement.is_agreed()
            && std::mem::replace(&mut membership.scale, scale) != scale;
        if agreed || rescaled {
            self.renew_terms();
            self.adopt_terms();
        }
        if agreed {
            self.announce(Event::SharesDealt { members: seats });
        }

        let gives_up = self.gives_up_at() + self.settings.drift_window;
        let membership = &mut self.membership;
        let joined = membership.agreement.is_agreed()
            && membership.unseen == 0
            && self.sharing.fits_at() != Instant::MAX;
        membership.ready |= seated && (joined || gives_up <= now);
        if !membership.ready && gives_up > now {
            membership.review_by(gives_up);
        }
    }
}
