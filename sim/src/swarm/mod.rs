//! Random testing in which one seed draws the fleet, the policies, the traffic and the faults.
//!
//! While the faults last, a run checks safety: the bound, and that no check waits too long. Then
//! it lets the cluster settle, and checks that it has converged and gives full service.

mod calm;
mod draw;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use driftgate_crdt::Engine;
use serde::Serialize;

pub use self::draw::scenario;
use crate::{Cluster, Simulation};

/// A run has about a thousand requests, so this many messages are a storm.
const MESSAGE_BUDGET: u64 = 200_000;

/// A seed whose run went wrong.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("seed {seed}: {cause}\n  replay it with: driftgate sim --swarm 1 --seed {seed}")]
pub struct Failure {
    /// The seed.
    pub seed: u64,
    /// What went wrong.
    pub cause: String,
}

/// Runs one seed.
pub fn run(seed: u64) -> Result<(), Failure> {
    run_with_engines(seed, &|_| {})
}

/// The same, with something done to each engine as it starts.
pub fn run_with_engines(seed: u64, adjust: &(dyn Fn(&mut Engine) + Sync)) -> Result<(), Failure> {
    let outcome = catch_unwind(AssertUnwindSafe(|| check(seed, adjust))).unwrap_or_else(|panic| {
        let message = (panic.downcast_ref::<String>().map(String::as_str))
            .or(panic.downcast_ref::<&str>().copied());
        Err(format!("panic: {}", message.unwrap_or_default()))
    });
    outcome.map_err(|cause| Failure { seed, cause })
}

fn check(seed: u64, adjust: &(dyn Fn(&mut Engine) + Sync)) -> Result<(), String> {
    let simulation = Simulation::new(&scenario(seed)).map_err(|error| error.to_string())?;
    let mut cluster = Cluster::with_engines(&simulation, adjust);
    cluster.set_message_budget(MESSAGE_BUDGET);
    let outcome = check_faults(&simulation, &mut cluster)
        .and_then(|()| calm::check(&simulation, &mut cluster));
    if cluster.sent().limiter.messages >= MESSAGE_BUDGET {
        return Err(format!("a storm of messages: more than {MESSAGE_BUDGET}"));
    }
    outcome
}

fn check_faults(simulation: &Simulation, cluster: &mut Cluster<'_>) -> Result<(), String> {
    // A slow clock stretches a wait, and so does a timer's step.
    let slow: f64 = simulation
        .faults
        .skews
        .iter()
        .map(|skew| skew.rate.min(0.0))
        .sum();
    let mut overdue = None;
    let summary = simulation.run_sampled(cluster, 1, |decided| {
        let policies = simulation
            .charges(decided.arrival)
            .map(|charge| &simulation.policies()[charge.0]);
        let max_wait = policies
            .map(|policy| policy.spec().max_wait.0)
            .max()
            .unwrap_or_default();
        if decided.waited() > max_wait
            && decided.waited() > max_wait.div_f64(1.0 + slow) + Duration::from_millis(1)
            && simulation.faults.pauses[decided.node].is_empty()
        {
            overdue.get_or_insert((decided.arrival.time, decided.waited(), max_wait));
        }
    });

    for (rule, policy) in summary.measures.rules.iter().zip(simulation.policies()) {
        if let Some(peak) = &rule.breach {
            return Err(format!(
                "the bound broke: {:?} under {} ({}, {}) got {:.3} tokens too many from {}s to {}s",
                peak.key,
                rule.name,
                policy.spec().algorithm,
                simulation.settings.on_partition,
                peak.excess,
                peak.from,
                peak.until,
            ));
        }
    }
    if let Some((time, waited, max_wait)) = overdue {
        return Err(format!(
            "a check waited too long: {waited:?} from {time:?}, with a max_wait of {max_wait:?}"
        ));
    }
    Ok(())
}
