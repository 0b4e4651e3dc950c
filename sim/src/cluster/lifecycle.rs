//! Starts, stops, pauses and clocks, and a model of the failure detector.

use driftgate_crdt::{Engine, Setup};
use foldhash::HashMap;
use rand::RngExt;

use super::clock::ClockFault;
use super::{Cluster, Process};
use crate::check::Nanos;
use crate::faults::{Absence, HANDSHAKE_DELAYS, NEVER, NOTICE_DEATH, NOTICE_LIFE};

#[derive(Clone, Copy)]
pub(super) enum Change {
    Start(usize),
    Crash(usize),
    Leave(usize),
    Pause(usize),
    Resume(usize),
    Links,
    Clocks,
    /// A node that has just started completes its handshake with a seed, if it can.
    Connect(usize, usize),
    /// The detectors notice who is alive, or who is not.
    Notice {
        alive: bool,
    },
}

impl Cluster<'_> {
    pub(super) fn plan_changes(&mut self) {
        let faults = &self.simulation.faults;
        self.apply(Change::Clocks);
        for node in faults.seeds() {
            // Nodes never boot in step, so their heartbeats do not either.
            let time = self.rng.random_range(0..NOTICE_DEATH);
            self.changes.push(time, Change::Start(node));
        }
        let mut plan = |time: Nanos, change| {
            if time != NEVER {
                self.changes.push(self.origin.saturating_add(time), change);
            }
        };
        plan(0, Change::Links);
        for fault in &faults.links {
            plan(fault.during.from, Change::Links);
            plan(fault.during.until, Change::Links);
        }
        for skew in &faults.skews {
            plan(skew.during.from, Change::Clocks);
            plan(skew.during.until, Change::Clocks);
        }
        for (node, outages) in faults.outages.iter().enumerate() {
            for outage in outages.iter().filter(|outage| outage.during.until > 0) {
                match outage.cause {
                    Absence::NotJoined => {}
                    Absence::Crashed => plan(outage.during.from, Change::Crash(node)),
                    Absence::Left => plan(outage.during.from, Change::Leave(node)),
                }
                plan(outage.during.until, Change::Start(node));
            }
            for pause in &faults.pauses[node] {
                plan(pause.from, Change::Pause(node));
                plan(pause.until, Change::Resume(node));
            }
        }
    }

    pub(super) fn apply(&mut self, change: Change) {
        match change {
            Change::Notice { alive } => return self.notice(alive),
            Change::Connect(node, seed) => return self.connect(node, seed),
            Change::Clocks => return self.set_clocks(),
            Change::Start(node) => self.start(node),
            Change::Crash(node) => self.stop(node),
            Change::Leave(node) => self.leave(node),
            Change::Pause(node) => self.hosts[node].paused = true,
            Change::Resume(node) => self.resume(node),
            Change::Links => {
                let now = self.elapsed();
                let links = self.simulation.faults.links.iter();
                self.network.faults = links.filter(|fault| fault.during.contains(now)).collect();
                self.network.lossless = false;
            }
        }
        self.changes
            .push(self.now + NOTICE_LIFE, Change::Notice { alive: true });
        self.changes
            .push(self.now + NOTICE_DEATH, Change::Notice { alive: false });
    }

    fn start(&mut self, node: usize) {
        self.stop(node);
        let simulation = self.simulation;
        let (count, this) = (self.hosts.len(), &simulation.fleet.nodes[node]);
        let host = &mut self.hosts[node];
        host.starts += 1;
        let setup = Setup {
            name: this.name.clone(),
            region: simulation.fleet.regions[this.region].clone(),
            // Real incarnations are start times, and take as many bytes on the wire.
            incarnation: simulation.epoch().as_millis() as u64 + host.starts,
            seed: self.rng.random(),
            settings: simulation.settings.clone(),
            policies: simulation.policy_set.clone(),
            clustered: true,
            sharded: false,
            unix_time: host.clock.wall(self.now),
        };
        let now = host.clock.at(self.now);
        let mut engine = Engine::new(setup, now);
        (self.adjust)(&mut engine);
        let mut members = 1;
        for seed in simulation.faults.seeds().filter(|&seed| seed != node) {
            members += 1;
            let handshake = HANDSHAKE_DELAYS * simulation.fleet.path(node, seed).delay;
            self.changes
                .push(self.now + handshake, Change::Connect(node, seed));
        }
        engine.expect(now, members);
        let policies = (simulation.policies().iter())
            .map(|policy| engine.table().policy_id(policy.name(), None))
            .collect::<Option<_>>()
            .expect("an engine knows the policies that it was given");
        host.process = Some(Box::new(Process {
            engine,
            policies,
            wake: Nanos::MAX,
            leaving: false,
            alive: vec![false; count],
            waiters: HashMap::default(),
            queued: Vec::new(),
            backlog: Vec::new(),
        }));
        if !host.paused {
            self.drive(node);
        }
    }

    fn leave(&mut self, node: usize) {
        if let Some(process) = &mut self.hosts[node].process {
            process.leaving = true;
        }
        if self.operate(node, Engine::leave).is_none() {
            self.stop(node);
        }
    }

    pub(super) fn stop(&mut self, node: usize) {
        self.abandon_requests(node);
        if let Some(process) = self.hosts[node].process.take() {
            self.dropped_keys += process.engine.table().stats().evictions;
        }
    }

    /// How many keys full tables have dropped while they were in use.
    pub(crate) fn dropped_keys(&self) -> u64 {
        let running = (self.hosts.iter())
            .filter_map(|host| Some(host.process.as_ref()?.engine.table().stats().evictions));
        self.dropped_keys + running.sum::<u64>()
    }

    fn resume(&mut self, node: usize) {
        self.hosts[node].paused = false;
        let Some(process) = &mut self.hosts[node].process else {
            return;
        };
        process.wake = Nanos::MAX;
        let backlog = std::mem::take(&mut process.backlog);
        // Requests go first: they meet the stalest state, which is the hardest case.
        self.serve_queued(node);
        backlog.into_iter().for_each(|event| self.handle(event));
        self.drive(node);
    }

    fn set_clocks(&mut self) {
        let mut wrong = vec![ClockFault::default(); self.hosts.len()];
        // A skew that begins at time 0 has been there since the node booted.
        let now = self.elapsed();
        for skew in self
            .simulation
            .faults
            .skews
            .iter()
            .filter(|skew| skew.during.contains(now))
        {
            for &node in &skew.nodes {
                let wrong = &mut wrong[node];
                wrong.offset = wrong.offset.saturating_add(skew.offset);
                wrong.rate += skew.rate;
                wrong.tick = wrong.tick.max(skew.tick);
            }
        }
        for (node, wrong) in wrong.into_iter().enumerate() {
            self.hosts[node].clock.set_fault(self.now, wrong);
            self.set_timer(node, 0);
        }
    }

    fn hears(&self, node: usize, peer: usize) -> bool {
        self.engine(peer).is_some() && !self.network.is_cut(peer, node)
    }

    fn connect(&mut self, node: usize, seed: usize) {
        if self.hears(node, seed) && self.hears(seed, node) {
            for (node, peer) in [(node, seed), (seed, node)] {
                self.tell(node, peer, true);
                self.drive(node);
            }
        }
    }

    fn notice(&mut self, alive: bool) {
        for node in 0..self.hosts.len() {
            let Some(process) = self.hosts[node]
                .process
                .as_ref()
                .filter(|_| !self.hosts[node].paused)
            else {
                continue;
            };
            let is_news = |&peer: &usize| {
                peer != node && process.alive[peer] != alive && self.hears(node, peer) == alive
            };
            for peer in Vec::from_iter((0..self.hosts.len()).filter(is_news)) {
                self.tell(node, peer, alive);
            }
            self.drive(node);
        }
    }

    fn tell(&mut self, node: usize, peer: usize, alive: bool) {
        let (id, host) = (self.hosts[peer].id, &mut self.hosts[node]);
        if let Some(process) = &mut host.process {
            process.alive[peer] = alive;
            if alive {
                process.engine.discover(host.clock.at(self.now), id);
            }
            process.engine.suspect(id, !alive);
        }
    }
}
