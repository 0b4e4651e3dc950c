//! Starts, stops, pauses and clocks, and a model of the failure detector.

use driftgate_crdt::{Engine, Setup};
use foldhash::HashMap;
use rand::RngExt;

use super::clock::ClockFault;
use super::{Cluster, Process};
use crate::check::Nanos;
use crate::faults::{Absence, NEVER, NOTICE_DEATH, NOTICE_LIFE};

#[derive(Clone, Copy)]
pub(super) enum Change {
    Start(usize),
    Crash(usize),
    Leave(usize),
    Pause(usize),
    Resume(usize),
    Links,
    Clocks,
    /// The detectors notice who is alive, or who is not.
    Notice {
        alive: bool,
    },
}

impl Cluster<'_> {
    pub(super) fn plan_changes(&mut self) {
        let faults = &self.simulation.faults;
        self.apply(Change::Clocks);
        for node in 0..self.hosts.len() {
            if faults.absence(node, 0) != Some(Absence::NotJoined) {
                // Nodes never boot in step, so their heartbeats do not either.
                let time = self.rng.random_range(0..NOTICE_DEATH);
                self.changes.push(time, Change::Start(node));
            }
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
        // The seeds are the nodes that the cluster began with.
        let is_seed =
            |&node: &usize| simulation.faults.absence(node, 0) != Some(Absence::NotJoined);
        engine.expect(now, (0..count).filter(is_seed).count());
        let policies = (simulation.policies().iter())
            .map(|policy| engine.table().policy_id(policy.name(), None))
            .collect::<Option<_>>()
            .expect("an engine knows the policies that it was given");
        host.process = Some(Box::new(Process {
            engine,
            policies,
            wake: Nanos::MAX,
            leaving: false,
            peers: vec![None; count],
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

    fn notice(&mut self, alive: bool) {
        for node in 0..self.hosts.len() {
            let Some((_, now)) = self.engine(node) else {
                continue;
            };
            for peer in (0..self.hosts.len()).filter(|&peer| peer != node) {
                let heard = self.engine(peer).is_some() && !self.network.is_cut(peer, node);
                let id = self.hosts[peer].id;
                let Some(process) = self.hosts[node].process.as_mut().filter(|_| heard == alive)
                else {
                    continue;
                };
                match process.peers[peer] {
                    None if alive => process.engine.discover(now, id),
                    Some(was) if was != alive => {
                        process.engine.suspect(id, !alive);
                        if alive {
                            process.engine.discover(now, id);
                        }
                    }
                    _ => continue,
                }
                process.peers[peer] = Some(alive);
            }
            self.drive(node);
        }
    }
}
