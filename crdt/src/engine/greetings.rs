//! Heartbeats, and gossiping the census.

use std::sync::Arc;
use std::time::Duration;

use super::membership::Phase;
use super::{Engine, Event};
use crate::ids::NodeId;
use crate::members::{Catalog, Record};
use crate::peers::{Haste, Receipt};
use crate::wire::{CensusNews, Hello, Message, Vote};

impl Engine {
    /// Answers a peer that is heard for the first time, or after a silence.
    pub(super) fn welcome(&mut self, node: NodeId) {
        let unmeasured = self
            .peers
            .get(node)
            .is_some_and(|link| link.round_trip().is_none());
        self.send_hello(node, unmeasured);
        self.membership.review_by(self.now);
    }

    pub(super) fn vote(&self) -> Vote {
        let fits = self.membership.phase == Phase::Seated && self.sharing.fits_at() <= self.now;
        self.membership.agreement.vote(fits)
    }

    pub(super) fn send_hello(&mut self, node: NodeId, wants_reply: bool) {
        let Some(link) = self.peers.get(node) else {
            return;
        };
        self.membership.last_serial += 1;
        let hello = Hello {
            serial: self.membership.last_serial,
            census: self.membership.census.digest(),
            vote: self.vote(),
            has_view: self.sync.has_view,
            wants_reply,
            wants_census: matches!(self.membership.phase, Phase::Joining(_)) && !link.census_heard,
            loss: (link.loss() * 255.0).round() as u8,
            bulletins: self.peers.progress(link),
        };
        self.peers.send(node, Message::Hello(hello), Haste::Now);
    }

    pub(super) fn send_census(&mut self, node: NodeId) {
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

    pub(super) fn broadcast_record(&mut self, record: Record) {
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

    pub(super) fn take_hello(&mut self, from: NodeId, receipt: &Receipt, hello: Hello) {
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
        if receipt.addressed {
            self.peers
                .take_progress(from, hello.bulletins, now.before(receipt.delay));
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

    pub(super) fn merge_record(&mut self, record: &Record) -> bool {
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
    pub(super) fn defend_own_record(&mut self, record: &Record) {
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
            own.is_some_and(|own| own.catalog != Catalog::of(self.sharing.policies()).digest());
        if self.membership.phase == Phase::Seated && stale {
            self.publish(false);
        } else if matches!(self.membership.phase, Phase::Joining(_)) {
            self.membership.agreement.restart();
            self.membership.review_by(self.now);
        }
    }

    pub(super) fn publish(&mut self, left: bool) {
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
            catalog: membership
                .census
                .learn(Catalog::of(self.sharing.policies())),
        };
        membership.census.merge(&record, self.now);
        membership.census_changed = self.now;
        membership.review_by(self.now);
        self.broadcast_record(record);
    }
}
