//! Clients that keep every node busy, and the record of what they were told.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use driftgate_sim::check::{Charge, Checker, Outcome, Report, Request, Rule};
use driftgate_tests::HttpClient;
use serde_json::json;

use crate::fleet::{Fleet, NODES};

const CLIENTS_PER_NODE: usize = 3;
const PAUSE: Duration = Duration::from_millis(15);
const POLICIES: [&str; 2] = ["fast", "slow"];

struct Decision {
    policy: usize,
    key: String,
    outcome: Outcome,
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    answered: AtomicU64,
}

pub struct Load {
    shared: Arc<Shared>,
    clients: Vec<JoinHandle<Vec<Decision>>>,
}

impl Load {
    pub fn start(fleet: &Fleet) -> Self {
        let shared = Arc::<Shared>::default();
        let client = |number: usize| {
            let node = number % NODES;
            let http = HttpClient::new(fleet.cluster.nodes[node].http, Duration::from_secs(10));
            let (shared, origin) = (shared.clone(), fleet.origin);
            thread::spawn(move || send(number as u64, node, &http, origin, &shared))
        };
        let clients = (0..NODES * CLIENTS_PER_NODE).map(client).collect();
        Self { shared, clients }
    }

    pub fn answered(&self) -> u64 {
        self.shared.answered.load(Relaxed)
    }

    pub fn stop(mut self) -> Decisions {
        self.shared.stop.store(true, Relaxed);
        let clients = self.clients.drain(..);
        let mut all: Vec<_> = clients.flat_map(|client| client.join().unwrap()).collect();
        all.sort_by_key(|decision| decision.outcome.earliest);
        Decisions(all)
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
    }
}

fn send(seed: u64, node: usize, http: &HttpClient, origin: Instant, to: &Shared) -> Vec<Decision> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut decisions = Vec::new();
    while !to.stop.load(Relaxed) {
        let sent = origin.elapsed();
        // One key is hammered everywhere, one moves from node to node, one comes in bursts on
        // all of them at once, and a few are never seen again.
        let (policy, key) = match random.u8(..100) {
            0 => (0, format!("once-{}", random.u64(..))),
            1..15 => (1, "everywhere".to_owned()),
            15..60 if sent.as_secs() as usize / 2 % NODES == node => (0, "moving".to_owned()),
            15..60 if sent.as_secs().is_multiple_of(3) => (0, "bursts".to_owned()),
            _ => (0, "everywhere".to_owned()),
        };
        let body = json!({ "policy": POLICIES[policy], "key": key });
        let outcome = match http.try_post("/v1/check", &body) {
            Ok(reply) => {
                assert!([200, 429].contains(&reply.status), "{reply:?}");
                to.answered.fetch_add(1, Relaxed);
                Outcome::between(sent, origin.elapsed(), reply.status == 200)
            }
            Err(_) => Outcome::unanswered(sent),
        };
        decisions.push(Decision {
            policy,
            key,
            outcome,
        });
        thread::sleep(PAUSE);
    }
    decisions
}

/// Every request of a run, in the order sent.
pub struct Decisions(Vec<Decision>);

impl Decisions {
    pub fn judge(&self, rules: &[Rule]) -> Report {
        let mut checker = Checker::new(Duration::ZERO);
        let ids: Vec<_> = rules.iter().map(|r| checker.add_rule(r.clone())).collect();
        for decision in &self.0 {
            let charges = [Charge {
                rule: ids[decision.policy],
                key: &decision.key,
                cost: 1,
            }];
            let request = Request::new(decision.outcome.earliest, &charges);
            checker.record(&request, decision.outcome);
        }
        checker.finish()
    }
}
