//! A few engines on a perfect network, for tests that reach into one step of the protocol.
//! Faults and long runs are the simulator's job.
#![allow(dead_code, reason = "each test file uses its own part")]

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use driftgate_crdt::{
    Charge, Engine, Instant, NodeId, Policies, PolicyId, PolicySpec, Settings, Setup, Table,
    Verdict, Verdicts,
};

pub const DELAY: Duration = Duration::from_millis(2);

pub fn secs(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

/// Policies from the bodies of `[[policy]]` tables, with `;` between lines.
pub fn policies(tables: &[&str]) -> Policies {
    let spec = |table: &&str| toml::from_str::<PolicySpec>(&table.replace(';', "\n")).unwrap();
    Policies::new(tables.iter().map(spec).collect()).unwrap()
}

pub struct Cluster {
    pub now: Instant,
    pub nodes: Vec<Option<Engine>>,
    /// Every frame that was sent.
    pub frames: Vec<Vec<u8>>,
    /// Nodes whose frames are dropped, both ways.
    pub cut: Vec<usize>,
    settings: Settings,
    policies: Policies,
    wire: BTreeMap<(Instant, usize), (usize, Vec<u8>)>,
    ids: HashMap<NodeId, usize>,
}

impl Cluster {
    /// One node with no cluster, and one policy `p`.
    pub fn lone(policy: &str) -> Self {
        Self::of(1, policy)
    }

    /// `size` nodes that have formed, and one policy `p`.
    pub fn of(size: usize, policy: &str) -> Self {
        Self::new(
            size,
            Settings::default(),
            policies(&[&format!("name = 'p';{policy}")]),
        )
    }

    pub fn new(size: usize, settings: Settings, policies: Policies) -> Self {
        let mut cluster = Self {
            now: Instant::ZERO,
            nodes: (0..size).map(|_| None).collect(),
            frames: Vec::new(),
            cut: Vec::new(),
            settings,
            policies,
            wire: BTreeMap::new(),
            ids: (0..size)
                .map(|node| (NodeId::of(&format!("n{node}")), node))
                .collect(),
        };
        (0..size).for_each(|node| cluster.start(node));
        if size > 1 {
            cluster.run(secs(3.0));
            assert!(cluster.nodes.iter().flatten().all(Engine::is_ready));
        }
        cluster
    }

    pub fn start(&mut self, node: usize) {
        let setup = Setup {
            name: format!("n{node}"),
            region: "here".into(),
            incarnation: self.now.as_nanos() + 1,
            seed: node as u64,
            settings: self.settings.clone(),
            policies: self.policies.clone(),
            clustered: self.nodes.len() > 1,
            sharded: false,
            unix_time: self.now.since(Instant::ZERO),
        };
        let mut engine = Engine::new(setup, self.now);
        engine.expect(self.now, self.nodes.len());
        (0..self.nodes.len())
            .for_each(|peer| engine.discover(self.now, NodeId::of(&format!("n{peer}"))));
        self.nodes[node] = Some(engine);
    }

    pub fn engine(&mut self, node: usize) -> &mut Engine {
        self.nodes[node].as_mut().unwrap()
    }

    pub fn table(&self, node: usize) -> &Table {
        self.nodes[node].as_ref().unwrap().table()
    }

    pub fn id(&self, node: usize, policy: &str) -> PolicyId {
        self.table(node).policy_id(policy, None).unwrap()
    }

    pub fn reload(&mut self, node: usize, policy: &str) {
        self.policies = policies(&[&format!("name = 'p';{policy}")]);
        let (now, policies) = (self.now, self.policies.clone());
        self.engine(node).set_policies(now, policies).unwrap();
    }

    pub fn run(&mut self, span: Duration) {
        let end = self.now + span;
        while self.step(end) {}
        self.now = end;
    }

    /// Does the next thing that is due by `end`, if there is one.
    fn step(&mut self, end: Instant) -> bool {
        let wakes = self.nodes.iter().flatten().map(Engine::next_wake);
        let next = wakes
            .chain(self.wire.keys().next().map(|key| key.0))
            .min()
            .unwrap_or(Instant::MAX);
        if next > end {
            return false;
        }
        self.now = self.now.max(next);
        while let Some(arrival) = self
            .wire
            .first_entry()
            .filter(|first| first.key().0 <= self.now)
        {
            let (to, frame) = arrival.remove();
            if let Some(engine) = &mut self.nodes[to] {
                engine.handle_frame(self.now, &frame).unwrap();
            }
        }
        for (from, engine) in self.nodes.iter_mut().enumerate() {
            let Some(engine) = engine
                .as_mut()
                .filter(|engine| engine.next_wake() <= self.now)
            else {
                continue;
            };
            engine.advance(self.now);
            while let Some(transmit) = engine.poll_transmit() {
                let Some(&to) = self.ids.get(&transmit.to) else {
                    continue;
                };
                self.frames.push(transmit.frame.clone());
                if self.cut.contains(&from) == self.cut.contains(&to) {
                    self.wire
                        .insert((self.now + DELAY, self.frames.len()), (to, transmit.frame));
                }
            }
        }
        true
    }

    /// Decides a request, waiting if it has to.
    pub fn check_all(&mut self, node: usize, charges: &[Charge<'_>]) -> Verdicts {
        if let Some(verdicts) = self.table(node).try_check_all(&self.now, charges) {
            return verdicts;
        }
        let now = self.now;
        self.engine(node).enqueue(now, charges, None);
        loop {
            match self.engine(node).poll_decided() {
                Some((_, verdicts)) => return verdicts,
                None => self.step(Instant::MAX),
            };
        }
    }

    pub fn charge(&mut self, node: usize, key: &str, cost: u64, reserve: bool) -> Verdict {
        let policy = self.id(node, "p");
        self.check_all(
            node,
            &[Charge {
                policy,
                key,
                cost,
                reserve,
            }],
        )[0]
    }

    pub fn check(&mut self, node: usize, key: &str) -> Verdict {
        self.charge(node, key, 1, false)
    }

    /// How many of `count` requests in a row are admitted.
    pub fn admitted(&mut self, node: usize, key: &str, count: usize) -> usize {
        (0..count)
            .filter(|_| self.check(node, key).is_allowed())
            .count()
    }

    pub fn settle(&self, node: usize, key: &str, verdict: Verdict, actual: u64) {
        self.table(node).settle(
            &self.now,
            self.id(node, "p"),
            key,
            verdict.claim().unwrap(),
            actual,
        );
    }

    pub fn remaining(&self, node: usize, key: &str) -> u64 {
        self.table(node)
            .peek(&self.now, self.id(node, "p"), key, 1)
            .remaining()
    }

    pub fn keys(&self, node: usize) -> usize {
        self.table(node).stats().keys
    }
}
