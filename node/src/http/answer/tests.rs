//! The promise of `Retry-After`, kept by real engines in virtual time.

use std::collections::VecDeque;

use driftgate_crdt::{
    Algorithm, Charge, Engine, Instant, Limit, NodeId, Overshoot, Policies, Settings, Setup,
    Verdicts,
};
use proptest::prelude::*;

use super::*;
use crate::http::tests::seeded;

/// Engines joined by a network with one fixed delay.
struct Fleet {
    engines: Vec<Engine>,
    policies: Vec<PolicySpec>,
    now: Instant,
    delay: Duration,
    in_transit: VecDeque<(Instant, NodeId, Vec<u8>)>,
    /// One line for each request, to explain a failure with.
    log: Vec<String>,
}

fn name(node: usize) -> String {
    format!("node-{node}")
}

impl Fleet {
    fn new(size: usize, delay: Duration, policies: Vec<PolicySpec>) -> Self {
        let now = Instant::from_nanos(0);
        let engine = |node| {
            let setup = Setup {
                name: name(node),
                region: "here".into(),
                incarnation: 1,
                seed: node as u64,
                settings: Settings::default(),
                policies: Policies::new(policies.clone()).unwrap(),
                clustered: size > 1,
                sharded: false,
                unix_time: Duration::from_secs(1_800_000_000),
            };
            let mut engine = Engine::new(setup, now);
            engine.expect(now, size);
            for other in (0..size).filter(|&other| other != node) {
                engine.discover(now, NodeId::of(&name(other)));
            }
            engine
        };
        let mut fleet = Self {
            engines: (0..size).map(engine).collect(),
            policies,
            now,
            delay,
            in_transit: VecDeque::new(),
            log: Vec::new(),
        };
        fleet.wait(Duration::from_secs(5));
        assert!(fleet.engines.iter().all(Engine::is_ready));
        fleet
    }

    /// Moves to the next event, unless that is after `limit`.
    fn step(&mut self, limit: Instant) -> bool {
        let wakes = self.engines.iter().map(Engine::next_wake);
        let arrival = self.in_transit.front().map(|&(at, ..)| at);
        let Some(next) = wakes.chain(arrival).min().filter(|&next| next <= limit) else {
            return false;
        };
        self.now = self.now.max(next);
        let now = self.now;
        while let Some((_, to, frame)) = self.in_transit.pop_front_if(|(at, ..)| *at <= now) {
            let node = (0..).find(|&node| NodeId::of(&name(node)) == to).unwrap();
            self.engines[node].handle_frame(now, &frame).unwrap();
        }
        for engine in &mut self.engines {
            engine.advance(now);
            while let Some(transmit) = engine.poll_transmit() {
                self.in_transit
                    .push_back((now + self.delay, transmit.to, transmit.frame));
            }
        }
        true
    }

    fn wait(&mut self, span: Duration) {
        let end = self.now + span;
        while self.step(end) {}
        self.now = end;
    }

    fn decide(&mut self, node: usize, cost: u64) -> Verdicts {
        let table = self.engines[node].table().clone();
        let charge = |policy: &PolicySpec| Charge {
            policy: table.policy_id(&policy.name, None).unwrap(),
            key: "alice",
            cost,
            reserve: false,
        };
        let charges: Vec<_> = self.policies.iter().map(charge).collect();
        if let Some(verdicts) = table.try_check_all(&self.now, &charges) {
            return verdicts;
        }
        self.engines[node].enqueue(self.now, &charges, None);
        let latest = self.now + Duration::from_secs(5);
        loop {
            if let Some((_, verdicts)) = self.engines[node].poll_decided() {
                return verdicts;
            }
            assert!(self.step(latest), "the request was never decided");
        }
    }

    fn request(&mut self, node: usize, cost: u64) -> Answer {
        let decision = |verdict| Decision {
            verdict,
            shadow: false,
            held: None,
        };
        let decisions: Vec<_> = self.decide(node, cost).into_iter().map(decision).collect();
        let seconds = self.now.as_nanos() as f64 / 1e9;
        self.log.push(format!(
            "{seconds:.3} s, node {node}, cost {cost}: {decisions:?}"
        ));
        // Without jitter, which could only hide a wait that is too short.
        let config = HttpConfig {
            retry_jitter: Default::default(),
            ..HttpConfig::default()
        };
        Answer::new(&config, self.policies.iter().zip(&decisions))
    }
}

/// One to three policies of any algorithm that can know when a token comes back.
fn policies() -> impl Strategy<Value = Vec<PolicySpec>> {
    use Algorithm::*;
    let algorithm =
        prop::sample::select(&[TokenBucket, LeakyBucket, FixedWindow, SlidingWindow][..]);
    let period = prop::sample::select(&[300, 1_000, 2_500, 10_000, 60_000][..]);
    let policy = (algorithm, 3..40u64, period, 3..40u64, any::<bool>());
    prop::collection::vec(policy, 1..=3).prop_map(|drawn| {
        let specs = drawn.into_iter().enumerate();
        specs
            .map(|(index, (algorithm, count, period, burst, exact))| {
                let limit = Limit::new(count, Duration::from_millis(period));
                let mut spec = PolicySpec::new(format!("p{index}"), limit);
                spec.algorithm = algorithm;
                spec.burst = algorithm.is_bucket().then_some(burst);
                spec.overshoot = if exact {
                    Overshoot::Count(0)
                } else {
                    Overshoot::default()
                };
                spec
            })
            .collect()
    })
}

/// A lone client, which moves from node to node, sends until it has been refused a few times.
/// After each refusal it waits `patience` of the `Retry-After`. If a retry is refused too, gives
/// what led to it.
fn refused_retry(mut fleet: Fleet, seed: u64, patience: f64) -> Option<String> {
    let mut random = fastrand::Rng::with_seed(seed);
    let (size, mut refusals) = (fleet.engines.len(), 0);
    let longest_pause = [0, 2, 30][random.usize(..3)];
    let mut node = random.usize(..size);
    for _ in 0..300 {
        let cost = random.u64(1..=3);
        if random.u8(..16) == 0 {
            // A node cannot count a spend that it has yet to hear of.
            fleet.wait(Settings::default().drift_window);
            node = random.usize(..size);
        }
        let answer = fleet.request(node, cost);
        if !answer.is_allowed() {
            let seconds = answer.retry_after().expect("the cost fits every burst");
            fleet.wait(Duration::from_secs(seconds).mul_f64(patience));
            node = random.usize(..size);
            let retry = fleet.request(node, cost);
            if !retry.is_allowed() {
                return Some(fleet.log[fleet.log.len().saturating_sub(6)..].join("\n"));
            }
            refusals += 1;
            if refusals == 5 {
                break;
            }
        }
        fleet.wait(Duration::from_millis(random.u64(..=longest_pause)));
    }
    None
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_lone_client_that_waits_exactly_retry_after_is_admitted_on_any_node(
        policies in policies(),
        size in 1..=5usize,
        delay in prop::sample::select(&[1, 10, 40][..]),
        seed: u64,
    ) {
        let fleet = Fleet::new(size, Duration::from_millis(delay), policies);
        let refused = refused_retry(fleet, seed, 1.0);
        prop_assert!(refused.is_none(), "\n{}", refused.unwrap_or_default());
    }
}

#[test]
fn a_client_that_comes_back_in_half_the_time_is_refused() {
    for algorithm in [
        Algorithm::TokenBucket,
        Algorithm::FixedWindow,
        Algorithm::SlidingWindow,
    ] {
        let mut policy = PolicySpec::new("api", "3/min".parse().unwrap());
        policy.algorithm = algorithm;
        let fleet = Fleet::new(3, Duration::from_millis(1), vec![policy]);
        assert!(refused_retry(fleet, 1, 0.5).is_some(), "{algorithm}");
    }
}

#[test]
fn jitter_only_lengthens_a_wait_and_only_a_little() {
    let policy = PolicySpec::new("api", "1/100s".parse().unwrap());
    let mut fleet = Fleet::new(1, Duration::ZERO, vec![policy.clone()]);
    assert!(fleet.request(0, 1).is_allowed());
    let refused = Decision {
        verdict: fleet.decide(0, 1)[0],
        shadow: false,
        held: None,
    };
    fastrand::seed(1);
    let wait = |_| {
        Answer::new(&HttpConfig::default(), [(&policy, &refused)])
            .retry_after()
            .unwrap()
    };
    let waits: std::collections::BTreeSet<u64> = (0..500).map(wait).collect();
    assert_eq!(waits, (100..=110).collect());
}
