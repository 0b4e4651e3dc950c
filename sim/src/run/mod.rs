//! Runs a scenario: its clients against its cluster, with the checker looking on.

mod decisions;
mod series;
mod summary;

use std::time::Duration;

use foldhash::HashMap;
use rand::RngExt;
use smallvec::SmallVec;

pub use self::decisions::DecisionWriter;
use self::series::Recorder;
pub use self::series::{Drift, Sample, Series};
pub use self::summary::{BoundTerm, Chatter, Summary};
use crate::check::{Charge, Checker, Nanos, Outcome, Pending, PolicyRules, Request, nanos};
use crate::cluster::{Answer, Ask, Cluster};
use crate::queue::Queue;
use crate::random::{Rng, rng};
use crate::scenario::Retry;
use crate::{Arrival, Simulation};

/// How long a client takes to hear of a refusal and send again.
const CLIENT_ROUND_TRIP: Duration = Duration::from_millis(10);
const BACKOFF_CAP_SECS: u64 = 30;

/// What became of one request.
#[derive(Clone, Copy, Debug)]
pub struct Decided<'a> {
    /// The request. A retry is a request of its own.
    pub arrival: &'a Arrival,
    /// When it was decided.
    pub decided: Duration,
    /// The node that decided it.
    pub node: usize,
    /// Whether it was admitted. A request that its node took down with it was not.
    pub allowed: bool,
    /// Whether one ideal central limiter admitted it.
    pub central: bool,
}

impl Decided<'_> {
    /// How long it waited for the decision.
    pub fn waited(&self) -> Duration {
        self.decided - self.arrival.time
    }
}

impl Simulation {
    /// Runs the scenario.
    pub fn run(&self) -> Summary {
        self.run_with(|_| {})
    }

    /// Runs the scenario, and shows `observe` every decision in the order made.
    pub fn run_with(&self, observe: impl FnMut(&Decided<'_>)) -> Summary {
        self.run_on(&mut Cluster::new(self), observe)
    }

    /// The same on a new cluster of this simulation, which the caller can look into afterwards.
    pub fn run_on(&self, cluster: &mut Cluster<'_>, observe: impl FnMut(&Decided<'_>)) -> Summary {
        self.run_sampled(cluster, series::SAMPLES, observe)
    }

    pub(crate) fn run_sampled(
        &self,
        cluster: &mut Cluster<'_>,
        samples: u64,
        observe: impl FnMut(&Decided<'_>),
    ) -> Summary {
        let (checker, rules) = self.checker();
        let run = Run {
            simulation: self,
            recorder: Recorder::new(self, &rules, samples),
            cluster,
            checker,
            rules,
            waiting: HashMap::default(),
            retries: Queue::new(),
            rng: rng(self.seed, "clients", 0),
            observe,
        };
        run.run()
    }
}

/// A request, and how many times its client has tried, this time included.
struct Attempt(Arrival, u32);

struct Run<'a, 'c, F> {
    simulation: &'a Simulation,
    cluster: &'a mut Cluster<'c>,
    checker: Checker,
    rules: Vec<PolicyRules>,
    recorder: Recorder,
    waiting: HashMap<u64, (Attempt, Pending)>,
    retries: Queue<Attempt>,
    rng: Rng,
    observe: F,
}

impl<F: FnMut(&Decided<'_>)> Run<'_, '_, F> {
    fn run(mut self) -> Summary {
        let end = nanos(self.simulation.duration());
        let mut arrivals = self.simulation.arrivals().peekable();
        loop {
            let arrival = arrivals
                .peek()
                .map_or(Nanos::MAX, |arrival| nanos(arrival.time));
            let request = arrival.min(self.retries.next_time());
            let next = request.min(self.recorder.next_time()).min(end);
            if let Some((id, answer)) = self.cluster.next_answer(next) {
                self.conclude_waiting(id, answer);
            } else if next == self.recorder.next_time() && (next < end || request > end) {
                self.recorder.sample(self.cluster, &self.checker);
            } else if request > end {
                break;
            } else if request < arrival {
                let retry = self.retries.pop();
                retry.into_iter().for_each(|retry| self.send(retry));
            } else if let Some(arrival) = arrivals.next() {
                self.send(Attempt(arrival, 1));
            }
        }
        let sent = self.cluster.sent();

        // What is still waiting is decided as usual, unless its node stays paused.
        let deadline = end + self.cluster.patience();
        while !self.waiting.is_empty() {
            match self.cluster.next_answer(deadline) {
                Some((id, answer)) => self.conclude_waiting(id, answer),
                None => (0..self.simulation.nodes().len())
                    .for_each(|node| self.cluster.abandon_requests(node)),
            }
        }
        let dropped_keys = self.cluster.dropped_keys();
        Summary::new(
            self.simulation,
            self.checker,
            &self.rules,
            self.recorder,
            sent,
            dropped_keys,
        )
    }

    #[inline]
    fn send(&mut self, attempt: Attempt) {
        let arrival = &attempt.0;
        let mut asks = SmallVec::<[Ask<'_>; 4]>::new();
        let mut charges = SmallVec::<[Charge<'_>; 4]>::new();
        for (policy, key, cost) in self.simulation.charges(arrival) {
            asks.push((policy, key, cost));
            if let Some(rule) = self.rules[policy].for_key(key) {
                charges.push(Charge { rule, key, cost });
            }
        }
        let hold = self.simulation.hold(arrival);
        let pending = self.checker.arrive(&Request {
            time: arrival.time,
            charges: &charges,
            hold,
        });
        self.recorder
            .arrive(self.simulation, arrival, pending.central());
        let submitted = self.cluster.submit(arrival.node, &asks, hold);
        drop((asks, charges));
        match submitted {
            Ok(answer) => self.conclude(attempt, pending, answer),
            Err(id) => drop(self.waiting.insert(id, (attempt, pending))),
        }
    }

    fn conclude_waiting(&mut self, id: u64, answer: Answer) {
        if let Some((attempt, pending)) = self.waiting.remove(&id) {
            self.conclude(attempt, pending, answer);
        }
    }

    #[inline]
    fn conclude(&mut self, Attempt(arrival, tries): Attempt, pending: Pending, answer: Answer) {
        let now = self.cluster.now();
        let decided = Decided {
            arrival: &arrival,
            decided: now,
            node: answer.node,
            allowed: answer.allowed == Some(true),
            central: pending.central(),
        };
        let outcome = Outcome {
            allowed: answer.allowed,
            earliest: now,
            latest: now,
            waited: (now > arrival.time).then(|| decided.waited()),
            wall: answer.wall,
            released: answer.released,
        };
        self.checker.decide(pending, outcome);
        self.recorder.record(self.simulation, &decided);
        (self.observe)(&decided);

        let stream = &self.simulation.streams[arrival.traffic];
        if decided.allowed || tries >= stream.attempts {
            return;
        }
        let pause = match (stream.retry, answer.retry_after) {
            (Retry::Never, _) => return,
            (Retry::AtOnce, _) => Duration::ZERO,
            (Retry::AsTold, Some(after)) => {
                Duration::from_secs(nanos(after).div_ceil(1_000_000_000).max(1))
            }
            (Retry::AsTold, None) if answer.allowed.is_some() => return,
            (Retry::Backoff | Retry::AsTold, _) => {
                let most = BACKOFF_CAP_SECS.min(1 << (tries - 1).min(8));
                Duration::from_secs(most).mul_f64(self.rng.random())
            }
        };
        let time = now + CLIENT_ROUND_TRIP + pause;
        if time < self.simulation.duration() {
            self.retries
                .push(nanos(time), Attempt(Arrival { time, ..arrival }, tries + 1));
        }
    }
}
