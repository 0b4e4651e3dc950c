//! The scenario's fleet as the models see it.

use crate::Simulation;
use crate::check::{Nanos, nanos};
use crate::faults::{Effect, LinkFault, NEVER};

#[derive(Clone, Copy)]
pub(super) struct Network<'a>(pub &'a Simulation);

impl<'a> Network<'a> {
    pub fn len(self) -> usize {
        self.0.nodes().len()
    }

    /// The node with the least delay to all others.
    pub fn centre(self) -> usize {
        let total = |&node: &usize| {
            (0..self.len())
                .map(|other| self.0.delay(node, other))
                .sum::<std::time::Duration>()
        };
        (0..self.len()).min_by_key(total).unwrap_or(0)
    }

    /// The node that stands in for `node` while it is away. `turn` spreads a region's traffic.
    pub fn live(self, node: usize, now: Nanos, turn: usize) -> Option<usize> {
        let faults = &self.0.faults;
        let Some(outage) = faults
            .outage_from(node, now)
            .filter(|outage| outage.during.contains(now))
        else {
            return Some(node);
        };
        let heirs = outage
            .heirs
            .iter()
            .copied()
            .cycle()
            .skip(turn % outage.heirs.len().max(1))
            .take(outage.heirs.len());
        let next = (1..self.len()).map(|step| (node + step) % self.len());
        heirs
            .chain(next)
            .find(|&other| faults.absence(other, now).is_none())
    }

    /// How long a message takes, unless the link is cut.
    pub fn delay(self, from: usize, to: usize, now: Nanos) -> Option<Nanos> {
        self.faults(from, to, now)
            .try_fold(nanos(self.0.delay(from, to)), |delay, fault| {
                match fault.effect {
                    _ if cuts(fault) => None,
                    Effect::Delay(least, most) => Some(delay + least.midpoint(most)),
                    _ => Some(delay),
                }
            })
    }

    /// When a message arrives that is sent again until it does.
    pub fn delivery(self, from: usize, to: usize, mut now: Nanos) -> Option<Nanos> {
        while let Some(cut) = self.faults(from, to, now).find(|fault| cuts(fault)) {
            now = Some(cut.during.until).filter(|&until| until != NEVER)?;
        }
        Some(now + self.delay(from, to, now)?)
    }

    fn faults(self, from: usize, to: usize, now: Nanos) -> impl Iterator<Item = &'a LinkFault> {
        let links = self.0.faults.links.iter();
        links.filter(move |fault| {
            from != to && fault.during.contains(now) && fault.affects(from, to)
        })
    }
}

fn cuts(fault: &LinkFault) -> bool {
    matches!(fault.effect, Effect::Cut | Effect::Loss(1.0..))
}
