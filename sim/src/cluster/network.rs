//! What becomes of each message, and how many there were.

use rand::RngExt;
use serde::Serialize;
use smallvec::SmallVec;

use crate::check::Nanos;
use crate::faults::{Effect, LinkFault};
use crate::fleet::Fleet;
use crate::random::Rng;

/// Messages, and the bytes in them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Volume {
    /// Frames sent, whether or not they arrived.
    pub messages: u64,
    /// Their size, without that of QUIC, UDP and IP.
    pub bytes: u64,
}

impl Volume {
    fn add(&mut self, bytes: usize) {
        self.messages += 1;
        self.bytes += bytes as u64;
    }
}

/// Everything that the nodes have sent since time 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Sent {
    /// About keys: deltas and loans.
    pub limiter: Volume,
    /// The part of that which went to another region.
    pub cross_region: Volume,
    /// Heartbeats and rosters.
    pub membership: Volume,
    /// The size of the largest frame.
    pub largest_frame: usize,
}

pub(super) struct Network<'a> {
    pub fleet: &'a Fleet,
    pub rng: Rng,
    /// The faults in force.
    pub faults: Vec<&'a LinkFault>,
    /// The cluster forms before time 0 without loss, so that it has formed by then.
    pub lossless: bool,
    pub sent: Sent,
    /// Once the limiter has sent this many messages, nothing more gets through.
    pub budget: u64,
}

impl Network<'_> {
    /// The delay of each copy of a message that arrives.
    pub fn send(
        &mut self,
        from: usize,
        to: usize,
        bytes: usize,
        membership: bool,
    ) -> SmallVec<[Nanos; 2]> {
        self.sent.largest_frame = self.sent.largest_frame.max(bytes);
        if membership {
            self.sent.membership.add(bytes);
        } else {
            self.sent.limiter.add(bytes);
            if self.fleet.nodes[from].region != self.fleet.nodes[to].region {
                self.sent.cross_region.add(bytes);
            }
        }

        let path = self.fleet.path(from, to);
        let rng = &mut self.rng;
        let faults = || {
            self.faults
                .iter()
                .filter(|fault| fault.affects(from, to))
                .map(|fault| fault.effect)
        };
        let mut happens = |odds: f64| odds > 0.0 && rng.random_bool(odds);
        let mut lost = !self.lossless && happens(path.loss);
        lost |= self.sent.limiter.messages >= self.budget;
        let mut copies = 1 + usize::from(happens(path.duplicate));
        for effect in faults() {
            match effect {
                Effect::Cut => lost = true,
                Effect::Loss(odds) => lost |= happens(odds),
                Effect::Duplicate(odds) => copies += usize::from(happens(odds)),
                Effect::Delay(..) => {}
            }
        }
        let delay = |_| {
            let spread = (path.delay as f64 * path.jitter) as Nanos;
            let mut delay =
                rng.random_range(path.delay.saturating_sub(spread)..=path.delay + spread);
            for effect in faults() {
                if let Effect::Delay(least, most) = effect {
                    delay += rng.random_range(least..=most);
                }
            }
            // Time must move, or two nodes could answer each other for ever within one instant.
            delay.max(1)
        };
        (0..if lost { 0 } else { copies }).map(delay).collect()
    }

    pub fn is_cut(&self, from: usize, to: usize) -> bool {
        let cuts = |effect| matches!(effect, Effect::Cut | Effect::Loss(1.0));
        (self.faults.iter()).any(|fault| cuts(fault.effect) && fault.affects(from, to))
    }
}
