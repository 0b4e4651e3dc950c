//! Dealing a key's limit to its holders.

use std::sync::Arc;

use smallvec::SmallVec;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::amount::Part;
use crate::ids::NodeId;
use crate::policy::Policy;

/// One member's place in a deal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Seat {
    pub(crate) region: u64,
    pub(crate) node: NodeId,
    /// It keeps its share, but cannot be reached from this side of a split.
    pub(crate) silent: bool,
}

/// The members that a policy is dealt to.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Seating {
    /// The seats of each region.
    regions: Vec<Vec<Seat>>,
    size: usize,
    own: Option<Seat>,
    any_silent: bool,
}

impl Seating {
    pub(crate) fn new(mut seats: Vec<Seat>, own: NodeId) -> Self {
        seats.sort();
        Self {
            regions: seats
                .chunk_by(|a, b| a.region == b.region)
                .map(<[Seat]>::to_vec)
                .collect(),
            size: seats.len(),
            own: seats.iter().copied().find(|seat| seat.node == own),
            any_silent: seats.iter().any(|seat| seat.silent),
        }
    }

    /// Every seat, in the order in which they hold `key`: the regions take turns, and rendezvous
    /// hashing orders both the regions and each region's nodes. So a member that comes or goes
    /// moves one share of the key at most.
    fn ranking(&self, key: u64) -> Vec<Seat> {
        let mut ranked = Vec::with_capacity(self.size);
        for region in &self.regions {
            let mut seats: SmallVec<[_; 16]> = region
                .iter()
                .map(|seat| (score(key, seat.node.0), *seat))
                .collect();
            seats.sort_unstable();
            let turn = score(key, region[0].region);
            ranked.extend(
                seats
                    .iter()
                    .enumerate()
                    .map(|(round, &(_, seat))| (round, turn, seat)),
            );
        }
        ranked.sort_unstable();
        ranked.into_iter().map(|(.., seat)| seat).collect()
    }

    /// Where `seat` stands in [`Self::ranking`], found without building it.
    fn rank(&self, key: u64, seat: Seat) -> usize {
        let own = (score(key, seat.node.0), seat);
        let neighbours = self
            .regions
            .iter()
            .filter(|seats| seats[0].region == seat.region)
            .flatten();
        let round = neighbours
            .filter(|other| (score(key, other.node.0), **other) < own)
            .count();
        let turn = (score(key, seat.region), seat.region);
        let ahead = |seats: &Vec<Seat>| {
            let earlier = (score(key, seats[0].region), seats[0].region) < turn;
            seats.len().min(round + usize::from(earlier))
        };
        self.regions.iter().map(ahead).sum()
    }
}

fn score(key: u64, id: u64) -> u64 {
    xxh3_64_with_seed(&id.to_le_bytes(), key)
}

/// One way of dealing a policy, which some members may be following.
#[derive(Clone, Debug)]
pub(crate) struct Deal {
    pub(crate) seating: Arc<Seating>,
    /// The version that all seats run. While versions differ the seats could not agree on a
    /// key's number of holders, so each of them holds every key.
    pub(crate) policy: Option<Policy>,
}

impl Deal {
    fn holder_count(&self, key: &str) -> usize {
        let quota = self
            .policy
            .as_ref()
            .and_then(|policy| policy.quota_for(key));
        quota.map_or(self.seating.size, |quota| quota.holders(self.seating.size))
    }

    /// The holders of `key` on this side of any split. If all of them are silent, the next node
    /// in line stands in with one share.
    pub(crate) fn holders(&self, key: &str) -> Vec<NodeId> {
        let ranking = self.seating.ranking(xxh3_64(key.as_bytes()));
        let count = self.holder_count(key);
        let heard = ranking.iter().enumerate().filter(|(_, seat)| !seat.silent);
        let holders = heard
            .enumerate()
            .take_while(|(nth, (rank, _))| *rank < count || *nth == 0);
        holders.map(|(_, (_, seat))| seat.node).collect()
    }

    /// The size of each holder's share of `key`.
    pub(crate) fn share_size(&self, key: &str) -> Part {
        Part::one_of(self.holder_count(key))
    }

    /// This node's share of `key`.
    pub(crate) fn share(&self, key: &str) -> Part {
        let Some(own) = self.seating.own else {
            return Part::ZERO;
        };
        let count = self.holder_count(key);
        let holds = count == self.seating.size
            || self.seating.rank(xxh3_64(key.as_bytes()), own) < count
            || (self.seating.any_silent && self.holders(key).contains(&own.node));
        if holds {
            Part::one_of(count)
        } else {
            Part::ZERO
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Policies, PolicySpec};

    fn deal(limit: &str, sizes: &[usize], own: usize, silent: impl Fn(u64) -> bool) -> Deal {
        let regions = sizes
            .iter()
            .zip(0..)
            .flat_map(|(&size, region)| vec![region; size]);
        let seats = regions.zip(0..).map(|(region, node)| Seat {
            region,
            node: NodeId(node),
            silent: silent(region),
        });
        let policies = Policies::new(vec![PolicySpec::new("p", limit.parse().unwrap())]).unwrap();
        Deal {
            seating: Arc::new(Seating::new(seats.collect(), NodeId(own as u64))),
            policy: policies.get("p", None).cloned(),
        }
    }

    #[test]
    fn the_nodes_that_hold_a_key_are_those_that_the_others_ask() {
        for limit in ["5/min", "20/s", "1000/s"] {
            for key in (0..50).map(|n| n.to_string()) {
                let shares = (0..11).map(|own| deal(limit, &[1, 4, 6], own, |_| false).share(&key));
                let shares: Vec<Part> = shares.collect();
                let mut asked = deal(limit, &[1, 4, 6], 0, |_| false).holders(&key);
                asked.sort();
                let holding = (0..11)
                    .filter(|&node| shares[node as usize] > Part::ZERO)
                    .map(NodeId);
                assert_eq!(holding.collect::<Vec<_>>(), asked);
                assert_eq!(shares.into_iter().sum::<Part>(), Part::WHOLE);
            }
        }
    }

    #[test]
    fn three_holders_sit_in_three_regions() {
        for key in (0..50).map(|n| n.to_string()) {
            let holders = deal("12/min", &[5, 5, 5], 0, |_| false).holders(&key);
            let mut regions: Vec<u64> = holders.iter().map(|node| node.0 / 5).collect();
            regions.sort_unstable();
            assert_eq!(regions, [0, 1, 2]);
        }
    }

    #[test]
    fn a_side_with_no_holder_gets_exactly_one_share() {
        for key in (0..50).map(|n| n.to_string()) {
            let shares =
                (0..3).map(|own| deal("5/min", &[3, 6], own, |region| region == 1).share(&key));
            assert_eq!(shares.sum::<Part>(), Part::WHOLE);
        }
    }
}
