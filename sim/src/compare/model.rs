//! One event loop for all the models. They differ in where a check is decided, and in who is told.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use compact_str::CompactString;
use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use super::Approach;
use super::level::{Level, Size, Spend};
use super::network::Network;
use crate::check::{Charge, Checker, Nanos, Outcome, Pending, PolicyRules, Report, Request, nanos};
use crate::{Arrival, Simulation};

/// How often the models that talk send what they have gathered.
const BATCH_EVERY: Nanos = 100_000_000;

/// The index of a policy, and a key.
type Key = (usize, CompactString);

enum Event {
    ReachesStore {
        arrival: Arrival,
        pending: Pending,
        round_trip: Nanos,
    },
    SendBatches,
    Spends {
        to: usize,
        spends: Rc<[(Key, Size, Spend)]>,
    },
    Levels {
        to: usize,
        levels: Rc<[(Key, Size, Level)]>,
    },
}

#[derive(Default)]
struct Node {
    levels: HashMap<Key, (Size, Level)>,
    /// The number of levels at which idle ones are next dropped.
    sweep_at: usize,
    unsent: Vec<(Key, Size, Spend)>,
    /// Keys that it owns, and whose level the others have yet to hear.
    changed: HashSet<Key>,
}

struct Model<'a> {
    simulation: &'a Simulation,
    network: Network<'a>,
    approach: Approach,
    store: usize,
    nodes: Vec<Node>,
    /// By time, then in the order scheduled.
    events: BTreeMap<(Nanos, u64), Event>,
    scheduled: u64,
    batches_due: bool,
    messages: u64,
    checker: Checker,
    rules: Vec<PolicyRules>,
}

/// Returns the measures, and the number of messages.
pub(super) fn run(simulation: &Simulation, approach: Approach) -> (Report, u64) {
    let (checker, rules) = simulation.checker();
    let network = Network(simulation);
    let mut model = Model {
        simulation,
        network,
        approach,
        store: network.centre(),
        nodes: (0..network.len()).map(|_| Node::default()).collect(),
        events: BTreeMap::new(),
        scheduled: 0,
        batches_due: false,
        messages: 0,
        checker,
        rules,
    };
    for (turn, arrival) in simulation.arrivals().enumerate() {
        model.run_until(nanos(arrival.time));
        model.arrive(arrival, turn);
    }
    model.run_until(Nanos::MAX);
    (model.checker.finish(), model.messages)
}

impl Model<'_> {
    fn arrive(&mut self, arrival: Arrival, turn: usize) {
        let charges = self
            .simulation
            .charges(&arrival)
            .filter_map(|(policy, key, cost)| {
                Some(Charge {
                    rule: self.rules[policy].for_key(key)?,
                    key,
                    cost,
                })
            });
        let charges: SmallVec<[_; 2]> = charges.collect();
        let request = Request {
            time: arrival.time,
            charges: &charges,
            hold: self.simulation.hold(&arrival),
        };
        let pending = self.checker.arrive(&request);
        drop(charges);

        let now = nanos(arrival.time);
        let Some(node) = self.network.live(arrival.node, now, turn) else {
            return self
                .checker
                .decide(pending, Outcome::unanswered(arrival.time));
        };
        if self.approach != Approach::CentralStore {
            let allowed = self.decide(node, now, &arrival);
            return self
                .checker
                .decide(pending, Outcome::at(arrival.time, allowed));
        }
        // The store is a machine of its own, so it is one hop from the node beside it too.
        let hop = self.simulation.fleet.path(node, node).delay;
        let delay = |from, to| {
            if from == to {
                Some(hop)
            } else {
                self.network.delay(from, to, now)
            }
        };
        match delay(node, self.store).zip(delay(self.store, node)) {
            Some((there, back)) => {
                self.messages += 2;
                self.schedule(
                    now + there,
                    Event::ReachesStore {
                        arrival,
                        pending,
                        round_trip: there + back,
                    },
                );
            }
            None => self
                .checker
                .decide(pending, Outcome::at(arrival.time, false)),
        }
    }

    /// Charges a node's own levels, all or none.
    fn decide(&mut self, node: usize, now: Nanos, arrival: &Arrival) -> bool {
        let simulation = self.simulation;
        let parts = if self.approach == Approach::EvenSplit {
            self.nodes.len()
        } else {
            1
        };
        let spends = simulation
            .charges(arrival)
            .filter_map(|(index, key, cost)| {
                let policy = &simulation.policies()[index];
                let size = Size::new(policy.quota_for(key)?, parts);
                let hold = simulation.hold(arrival).min(policy.spec().lease.0);
                Some((
                    (index, key.into()),
                    size,
                    size.spend(cost, now, nanos(simulation.epoch()), nanos(hold)),
                ))
            });
        let spends: SmallVec<[(Key, Size, Spend); 2]> = spends.collect();
        let node = &mut self.nodes[node];
        if !spends
            .iter()
            .all(|(key, size, spend)| node.level(key, size, now).fits(size, now, spend.cost))
        {
            return false;
        }
        for (key, size, spend) in &spends {
            node.level(key, size, now).add(size, now, *spend);
        }
        if matches!(self.approach, Approach::CounterGossip | Approach::OwnerNode) {
            node.unsent.extend(spends);
            self.schedule_batches(now);
        }
        true
    }

    fn run_until(&mut self, time: Nanos) {
        while let Some(first) = self
            .events
            .first_entry()
            .filter(|first| first.key().0 <= time)
        {
            let ((now, _), event) = first.remove_entry();
            match event {
                Event::ReachesStore {
                    arrival,
                    pending,
                    round_trip,
                } => {
                    let decided = Outcome::at(
                        Duration::from_nanos(now),
                        self.decide(self.store, now, &arrival),
                    );
                    self.checker.decide(
                        pending,
                        Outcome {
                            waited: Some(Duration::from_nanos(round_trip)),
                            ..decided
                        },
                    );
                }
                Event::SendBatches => {
                    self.batches_due = false;
                    for from in 0..self.nodes.len() {
                        self.send_spends(from, now);
                        self.send_levels(from, now);
                    }
                }
                Event::Spends { to, spends } => {
                    for (key, size, spend) in spends.iter() {
                        self.nodes[to].level(key, size, now).add(size, now, *spend);
                    }
                    if self.approach == Approach::OwnerNode {
                        self.nodes[to]
                            .changed
                            .extend(spends.iter().map(|(key, ..)| key.clone()));
                        self.schedule_batches(now);
                    }
                }
                Event::Levels { to, levels } => {
                    for (key, size, level) in levels.iter() {
                        self.nodes[to].level(key, size, now).clone_from(level);
                    }
                }
            }
        }
    }

    fn send_spends(&mut self, from: usize, now: Nanos) {
        let spends = std::mem::take(&mut self.nodes[from].unsent);
        let mut batches: Vec<(usize, Rc<[_]>)> = Vec::new();
        if self.approach == Approach::OwnerNode {
            let mut by_owner: BTreeMap<usize, Vec<_>> = BTreeMap::new();
            for spend in spends {
                let usual = xxh3_64(spend.0.1.as_bytes()) as usize % self.nodes.len();
                by_owner
                    .entry(self.network.live(usual, now, 0).unwrap_or(usual))
                    .or_default()
                    .push(spend);
            }
            self.nodes[from].changed.extend(
                by_owner
                    .remove(&from)
                    .into_iter()
                    .flatten()
                    .map(|(key, ..)| key),
            );
            batches.extend(
                by_owner
                    .into_iter()
                    .map(|(owner, spends)| (owner, spends.into())),
            );
        } else if !spends.is_empty() {
            let spends: Rc<[_]> = spends.into();
            batches.extend(self.others(from).map(|to| (to, Rc::clone(&spends))));
        }
        for (to, spends) in batches {
            self.messages += 1;
            if let Some(at) = self.network.delivery(from, to, now) {
                self.schedule(at, Event::Spends { to, spends });
            }
        }
    }

    fn send_levels(&mut self, from: usize, now: Nanos) {
        let Node {
            changed, levels, ..
        } = &mut self.nodes[from];
        let levels = changed.drain().filter_map(|key| {
            let (size, level) = levels.get(&key)?.clone();
            Some((key, size, level))
        });
        let levels: Rc<[_]> = levels.collect();
        for to in self.others(from).filter(|_| !levels.is_empty()) {
            self.messages += 1;
            if let Some(delay) = self.network.delay(from, to, now) {
                self.schedule(
                    now + delay,
                    Event::Levels {
                        to,
                        levels: Rc::clone(&levels),
                    },
                );
            }
        }
    }

    fn others(&self, node: usize) -> impl Iterator<Item = usize> + use<> {
        (0..self.nodes.len()).filter(move |&other| other != node)
    }

    fn schedule_batches(&mut self, now: Nanos) {
        if !std::mem::replace(&mut self.batches_due, true) {
            self.schedule((now + 1).next_multiple_of(BATCH_EVERY), Event::SendBatches);
        }
    }

    fn schedule(&mut self, at: Nanos, event: Event) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), event);
    }
}

impl Node {
    fn level(&mut self, key: &Key, size: &Size, now: Nanos) -> &mut Level {
        if self.levels.len() >= self.sweep_at {
            self.levels
                .retain(|_, (size, level)| level.used(size, now) > 0.0);
            self.sweep_at = (2 * self.levels.len()).max(1024);
        }
        &mut self
            .levels
            .entry(key.clone())
            .or_insert_with(|| (*size, Level::default()))
            .1
    }
}
