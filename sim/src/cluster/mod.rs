//! A fleet of real engines on a simulated network.

mod clock;
mod lifecycle;
mod network;
mod requests;

use std::collections::VecDeque;
use std::time::Duration;

use driftgate_crdt::{Engine, Instant, NodeId, PolicyId, Ticket};
use foldhash::HashMap;

use self::clock::NodeClock;
use self::lifecycle::Change;
use self::network::Network;
pub use self::network::{Sent, Volume};
pub(crate) use self::requests::{Answer, Ask};
use self::requests::{Permit, Queued, Waiter};
use crate::Simulation;
use crate::check::{Nanos, nanos};
use crate::faults::NOTICE_DEATH;
use crate::queue::Queue;
use crate::random::{Rng, rng};

/// An engine does large jobs in steps. One that still has work after this many is spinning, and
/// sleeps a little so that time moves on.
const MOST_STEPS: usize = 16;
const LEAST_SLEEP: Nanos = 100_000;

/// The most frames that wait for a paused node. The rest are dropped, as by a full socket.
const MAX_BACKLOG: usize = 4096;

/// A scenario's fleet and faults without its traffic, for tests that drive it by hand.
///
/// ```
/// use std::time::Duration;
/// use driftgate_sim::{Cluster, Scenario, Simulation};
///
/// let scenario = Scenario::parse(r#"
///     duration = "1min"
///     region = [{ name = "eu", nodes = 3 }]
///     policy = [{ name = "login", limit = "1/30s" }]
/// "#)?;
/// let simulation = Simulation::new(&scenario)?;
/// let mut cluster = Cluster::new(&simulation);
/// assert!(cluster.check(0, &[("login", "alice", 1)]));
/// assert!(!cluster.check(1, &[("login", "alice", 1)]));
/// cluster.run_until(Duration::from_secs(31));
/// assert!(cluster.check(2, &[("login", "alice", 1)]));
/// # Ok::<(), driftgate_sim::ScenarioError>(())
/// ```
pub struct Cluster<'a> {
    simulation: &'a Simulation,
    /// True time, counted from when the cluster began to form.
    now: Nanos,
    /// The true time of the scenario's time 0.
    origin: Nanos,
    /// Everything up to this time had happened when the latest request came.
    caught_up: Nanos,
    hosts: Vec<Host>,
    by_id: HashMap<NodeId, usize>,
    network: Network<'a>,
    rng: Rng,
    events: Queue<Event>,
    changes: Queue<Change>,
    answers: VecDeque<(u64, Answer)>,
    last_request: u64,
    /// Keys that full tables of processes now gone had dropped while in use.
    dropped_keys: u64,
    adjust: &'a (dyn Fn(&mut Engine) + Sync),
}

/// A machine, which outlives the processes that run on it.
struct Host {
    id: NodeId,
    clock: NodeClock,
    starts: u64,
    process: Option<Box<Process>>,
    paused: bool,
}

struct Process {
    engine: Engine,
    policies: Vec<PolicyId>,
    /// When its timer is set for.
    wake: Nanos,
    leaving: bool,
    /// Which peers its failure detector takes to be alive.
    alive: Vec<bool>,
    waiters: HashMap<Ticket, Waiter>,
    /// What has come while it was paused.
    queued: Vec<Queued>,
    backlog: Vec<Event>,
}

enum Event {
    Wake(usize),
    Frame(usize, Vec<u8>),
    Release(usize, Box<Permit>),
}

impl<'a> Cluster<'a> {
    /// A cluster that has formed, at time 0.
    pub fn new(simulation: &'a Simulation) -> Self {
        Self::with_engines(simulation, &|_| {})
    }

    /// The same, with something done to each engine as it starts.
    pub fn with_engines(
        simulation: &'a Simulation,
        adjust: &'a (dyn Fn(&mut Engine) + Sync),
    ) -> Self {
        let Simulation { fleet, seed, .. } = simulation;
        let delay = fleet
            .paths()
            .iter()
            .map(|path| path.delay)
            .max()
            .unwrap_or(0);
        let origin = 2 * NOTICE_DEATH + 5 * nanos(simulation.settings.drift_window) + 16 * delay;
        let unix = simulation.epoch().as_nanos() as i128 - i128::from(origin);
        let hosts: Vec<_> = (fleet.nodes.iter().zip(0..))
            .map(|(node, index): (_, u64)| Host {
                id: NodeId::of(&node.name),
                // No two monotonic clocks have the same origin.
                clock: NodeClock::new(0, index * 98_765_432_109_877, unix),
                starts: 0,
                process: None,
                paused: false,
            })
            .collect();
        let mut cluster = Self {
            simulation,
            now: 0,
            origin,
            caught_up: 0,
            by_id: hosts.iter().map(|host| host.id).zip(0..).collect(),
            hosts,
            network: Network {
                fleet,
                rng: rng(*seed, "network", 0),
                faults: Vec::new(),
                lossless: true,
                sent: Sent::default(),
                budget: u64::MAX,
            },
            rng: rng(*seed, "nodes", 0),
            events: Queue::new(),
            changes: Queue::new(),
            answers: VecDeque::new(),
            last_request: 0,
            dropped_keys: 0,
            adjust,
        };
        cluster.plan_changes();
        cluster.run_until(Duration::ZERO);
        cluster.network.sent = Sent::default();
        cluster
    }

    /// The time since time 0.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.elapsed())
    }

    /// What the nodes have sent since time 0.
    pub fn sent(&self) -> Sent {
        self.network.sent
    }

    /// Lets time pass.
    pub fn run_until(&mut self, time: Duration) {
        while self.next_answer(nanos(time)).is_some() {}
    }

    /// A node's engine and the time on its clock, unless it is down or paused.
    pub fn engine(&self, node: usize) -> Option<(&Engine, Instant)> {
        let host = &self.hosts[node];
        let process = host.process.as_ref().filter(|_| !host.paused)?;
        Some((&process.engine, host.clock.at(self.now)))
    }

    /// Acts on a node's engine as an operator would, unless it is down or paused.
    pub fn operate<T>(
        &mut self,
        node: usize,
        act: impl FnOnce(&mut Engine, Instant) -> T,
    ) -> Option<T> {
        let (_, now) = self.engine(node)?;
        let result = act(&mut self.hosts[node].process.as_mut()?.engine, now);
        self.drive(node);
        Some(result)
    }

    /// Cuts every link after this many of the limiter's messages, so that a storm ends.
    pub(crate) fn set_message_budget(&mut self, budget: u64) {
        self.network.budget = budget;
    }

    pub(crate) fn elapsed(&self) -> Nanos {
        self.now.saturating_sub(self.origin)
    }

    /// Lets time pass until a waiting request is answered, or else until `time`.
    #[inline]
    pub(crate) fn next_answer(&mut self, time: Nanos) -> Option<(u64, Answer)> {
        let until = self.origin.saturating_add(time).min(Nanos::MAX - 1);
        // Requests of one instant all come before whatever the first of them sets off.
        while self.answers.is_empty() && until > self.caught_up {
            let (change, event) = (self.changes.next_time(), self.events.next_time());
            self.now = until.min(change).min(event);
            if self.now == change {
                let change = self.changes.pop()?;
                self.apply(change);
            } else if self.now == event {
                let event = self.events.pop()?;
                self.handle(event);
            } else {
                self.caught_up = until;
            }
        }
        self.answers.pop_front()
    }

    fn handle(&mut self, event: Event) {
        let (Event::Wake(node) | Event::Frame(node, _) | Event::Release(node, _)) = event;
        let host = &mut self.hosts[node];
        let Some(process) = &mut host.process else {
            return;
        };
        match event {
            Event::Wake(_) if host.paused || process.wake != self.now => return,
            Event::Wake(_) => process.wake = Nanos::MAX,
            Event::Frame(..) if host.paused && process.backlog.len() >= MAX_BACKLOG => return,
            _ if host.paused => return process.backlog.push(event),
            Event::Frame(_, frame) => {
                (process.engine.handle_frame(host.clock.at(self.now), &frame))
                    .expect("an engine reads every frame that an engine wrote")
            }
            Event::Release(_, permit) => self.release(node, &permit),
        }
        self.drive(node);
    }

    /// Does what a node's driver does after anything has happened to its engine.
    fn drive(&mut self, node: usize) {
        let host = &mut self.hosts[node];
        let Some(process) = &mut host.process else {
            return;
        };
        let (engine, now) = (&mut process.engine, host.clock.at(self.now));
        for _ in 0..MOST_STEPS {
            if engine.next_wake() > now {
                break;
            }
            if !self.simulation.faults.skews.is_empty() {
                engine.set_unix_time(now, host.clock.wall(self.now));
            }
            engine.advance(now);
        }
        while let Some(transmit) = engine.poll_transmit() {
            let (to, mut frame) = (self.by_id[&transmit.to], transmit.frame);
            let mut delays = self
                .network
                .send(node, to, frame.len(), transmit.membership);
            while let Some(delay) = delays.pop() {
                let copy = if delays.is_empty() {
                    std::mem::take(&mut frame)
                } else {
                    frame.clone()
                };
                self.events.push(self.now + delay, Event::Frame(to, copy));
            }
        }
        while engine.poll_event().is_some() {}
        let has_left = process.leaving && engine.has_left();
        self.collect_answers(node);
        if has_left {
            self.stop(node);
        } else {
            self.set_timer(node, LEAST_SLEEP);
        }
    }

    /// Sets a node's timer; for `overdue` from now if its engine has work already.
    #[inline]
    fn set_timer(&mut self, node: usize, overdue: Nanos) {
        let host = &mut self.hosts[node];
        let Some(process) = &mut host.process else {
            return;
        };
        let wake = match host.clock.when(process.engine.next_wake()) {
            wake if wake > self.now => wake,
            _ => self.now + overdue,
        };
        if wake < process.wake {
            process.wake = wake;
            self.events.push(wake, Event::Wake(node));
        }
    }
}
