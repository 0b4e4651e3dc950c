//! Proposing who holds the shares, and counting the votes on it.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::membership::Phase;
use super::{Engine, Event};
use crate::amount::Part;
use crate::members::{Roster, Seat};
use crate::settings::OnPartition;
use crate::time::Instant;

impl Engine {
    /// Proposes the roster that follows from the census, the silences and `on_partition`.
    pub(super) fn propose(&mut self) {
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
                self.sharing.policies(),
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

    pub(super) fn count_votes(&mut self) {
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
