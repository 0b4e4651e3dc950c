//! Agreeing on who holds the shares. Shares shrink at once, and grow only by agreement.

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::HashMap;
use xxhash_rust::xxh3::Xxh3;

use super::census::Catalog;
use super::deal::{Deal, Seat, Seating};
use crate::ids::NodeId;
use crate::policy::{Policies, PolicyTag};
use crate::wire::Vote;

/// Past this many rosters in question, a node uses no share until one is agreed.
const MOST_IN_QUESTION: usize = 64;

/// A seat, with the catalog of the member in it and that catalog's digest.
pub(crate) type Occupied<'a> = (Seat, u64, &'a Catalog);

/// The members that limits are dealt to, as one node proposes them.
#[derive(Debug)]
pub(crate) struct Roster {
    pub(crate) digest: u64,
    pub(crate) seats: Vec<Seat>,
    deals: HashMap<PolicyTag, Deal>,
    nobody: Deal,
}

impl Roster {
    pub(crate) fn digest_of(seats: &[Occupied<'_>]) -> u64 {
        let mut hasher = Xxh3::new();
        for (seat, catalog, _) in seats {
            for number in [seat.node.0, seat.region, seat.silent.into(), *catalog] {
                hasher.update(&number.to_le_bytes());
            }
        }
        hasher.digest()
    }

    /// Deals each of this node's `policies` to the seats that run some version of it.
    pub(crate) fn new(seats: &[Occupied<'_>], own: NodeId, policies: &Policies) -> Self {
        let catalogs: BTreeMap<u64, &Catalog> = seats
            .iter()
            .map(|&(_, digest, catalog)| (digest, catalog))
            .collect();
        let mut seatings: HashMap<Vec<u64>, Arc<Seating>> = HashMap::new();
        let deals = policies.with_plans().iter().map(|policy| {
            let versions = catalogs
                .iter()
                .filter_map(|(&digest, catalog)| Some((digest, catalog.version(policy.tag)?)));
            let (running, versions): (Vec<u64>, Vec<u32>) = versions.unzip();
            let seating = seatings.entry(running).or_insert_with_key(|running| {
                let seats = seats
                    .iter()
                    .filter(|(_, catalog, _)| running.contains(catalog));
                Arc::new(Seating::new(
                    seats.map(|occupied| occupied.0).collect(),
                    own,
                ))
            });
            let uniform = versions.iter().all(|&version| version == policy.digest);
            (
                policy.tag,
                Deal {
                    seating: Arc::clone(seating),
                    policy: uniform.then(|| policy.clone()),
                },
            )
        });
        Self {
            digest: Self::digest_of(seats),
            deals: deals.collect(),
            seats: seats.iter().map(|occupied| occupied.0).collect(),
            nobody: Deal {
                seating: Arc::new(Seating::new(Vec::new(), own)),
                policy: None,
            },
        }
    }

    pub(crate) fn deal(&self, policy: PolicyTag) -> &Deal {
        self.deals.get(&policy).unwrap_or(&self.nobody)
    }

    /// Whether `node` has a seat on this side of any split.
    pub(crate) fn has_voter(&self, node: NodeId) -> bool {
        self.seats
            .binary_search_by_key(&node, |seat| seat.node)
            .is_ok_and(|at| !self.seats[at].silent)
    }
}

/// The rosters that this node has voted for since the last agreement.
#[derive(Debug, Default)]
pub(crate) struct Agreement {
    /// The last that was agreed comes first, and the one proposed now last.
    rosters: Vec<Roster>,
    epoch: u64,
    agreed: bool,
    /// No share may be used before the next agreement.
    barred: bool,
}

impl Agreement {
    pub(crate) fn rosters(&self) -> &[Roster] {
        &self.rosters
    }

    pub(crate) fn proposed(&self) -> Option<&Roster> {
        self.rosters.last()
    }

    pub(crate) fn is_agreed(&self) -> bool {
        self.agreed
    }

    pub(crate) fn is_barred(&self) -> bool {
        self.barred || self.rosters.is_empty()
    }

    pub(crate) fn bar(&mut self) {
        (self.barred, self.agreed) = (true, false);
    }

    /// Drops the rosters of a node that has no share, so that they are dealt anew.
    pub(crate) fn restart(&mut self) {
        self.rosters.clear();
        self.bar();
    }

    pub(crate) fn propose(&mut self, roster: Roster) {
        self.barred = self.is_barred() || self.rosters.len() >= MOST_IN_QUESTION;
        // With no share to protect, only the first is kept: its holders are the ones to ask.
        let kept = if self.barred { 1 } else { usize::MAX };
        self.rosters.truncate(kept);
        self.rosters
            .retain(|earlier| earlier.digest != roster.digest);
        self.rosters.push(roster);
        self.epoch += 1;
        self.agreed = false;
    }

    pub(crate) fn vote(&self, fits: bool) -> Vote {
        let roster = self.proposed().map_or(0, |roster| roster.digest);
        Vote {
            roster,
            epoch: self.epoch,
            fits,
            agreed: self.agreed,
        }
    }

    /// Joins a peer that votes for the same roster in a later epoch.
    pub(crate) fn hear(&mut self, vote: Vote) {
        if vote.roster == self.vote(false).roster {
            self.epoch = self.epoch.max(vote.epoch);
        }
    }

    /// Settles on the proposed roster if every other voter fits it, or one has seen that all do.
    pub(crate) fn count(&mut self, own: NodeId, vote_of: impl Fn(NodeId) -> Option<Vote>) -> bool {
        let Some(roster) = self
            .proposed()
            .filter(|roster| !self.agreed && roster.has_voter(own))
        else {
            return false;
        };
        let voters = roster
            .seats
            .iter()
            .filter(|seat| !seat.silent && seat.node != own);
        let mut votes = voters.map(|seat| {
            vote_of(seat.node)
                .filter(|vote| (vote.roster, vote.epoch) == (roster.digest, self.epoch))
        });
        if votes.clone().all(|vote| vote.is_some_and(|vote| vote.fits))
            || votes.any(|vote| vote.is_some_and(|vote| vote.agreed))
        {
            self.rosters.drain(..self.rosters.len() - 1);
            (self.agreed, self.barred) = (true, false);
        }
        self.agreed
    }
}
