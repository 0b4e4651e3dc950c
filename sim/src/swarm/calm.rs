//! What must be true once the faults are over.

use std::time::Duration;

use driftgate_crdt::{Algorithm, KeyReport, Policy};
use rand::RngExt;

use crate::bound::Bound;
use crate::check::nanos;
use crate::random::rng;
use crate::{Cluster, Simulation};

/// A limit that takes longer than this many drift windows to refill is tried on a new key.
const LONGEST_REST: u32 = 30;

/// The key that every stream of the swarm uses.
const USED_KEY: &str = "client-0";

pub(super) fn check(simulation: &Simulation, cluster: &mut Cluster<'_>) -> Result<(), String> {
    let window = simulation.settings.drift_window;
    let settled = Bound::new(simulation).settled(nanos(simulation.duration() + window));
    let rests = simulation.policies().iter().map(refill_time);
    let rest = rests
        .filter(|rest| *rest <= window * LONGEST_REST)
        .max()
        .unwrap_or_default();
    cluster.run_until(cluster.now().max(Duration::from_nanos(settled)) + rest + 2 * window);

    let mut rng = rng(simulation.seed, "calm", 0);
    for policy in simulation.policies() {
        let key = if refill_time(policy) <= rest {
            USED_KEY
        } else {
            "new"
        };
        let mut probe = Probe {
            simulation,
            cluster,
            policy,
            key,
        };
        let node = rng.random_range(0..simulation.nodes().len());
        let checked = probe
            .is_at_rest()
            .and_then(|()| probe.serves_burst(node))
            .and_then(|()| probe.converges());
        checked.map_err(|cause| {
            let (name, algorithm, mode) = (
                policy.name(),
                policy.spec().algorithm,
                simulation.settings.on_partition,
            );
            format!(
                "{cause} ({key:?} under {name}, {algorithm}, {mode}, at {:?}, after the faults)",
                cluster.now()
            )
        })?;
    }
    Ok(())
}

/// How long an exhausted key takes to have everything back, its debt included.
fn refill_time(policy: &Policy) -> Duration {
    let quota = policy.quota();
    match quota.algorithm() {
        Algorithm::Concurrency => policy.spec().lease.0,
        Algorithm::FixedWindow | Algorithm::SlidingWindow => quota.limit().period,
        _ => Duration::from_secs_f64(
            (quota.burst() as f64 + quota.overshoot()) / quota.limit().per_second(),
        ),
    }
}

struct Probe<'a, 'c> {
    simulation: &'a Simulation,
    cluster: &'a mut Cluster<'c>,
    policy: &'a Policy,
    key: &'a str,
}

impl Probe<'_, '_> {
    fn reports(&self) -> Result<Vec<KeyReport>, String> {
        let report = |(node, this): (usize, &crate::Node)| {
            let (engine, now) = (self.cluster.engine(node))
                .filter(|(engine, _)| engine.is_ready())
                .ok_or(format!("a node is not ready: {}", this.name))?;
            let table = engine.table();
            let report = table
                .policy_id(self.policy.name(), None)
                .and_then(|id| table.inspect(&now, id, self.key));
            report.ok_or(format!("a node has lost the policy: {}", this.name))
        };
        self.simulation
            .nodes()
            .iter()
            .enumerate()
            .map(report)
            .collect()
    }

    /// Every share has one holder, every loan has ended and every token is back.
    fn is_at_rest(&self) -> Result<(), String> {
        let reports = self.reports()?;
        let burst = self.policy.quota().burst() as f64;
        let whole = burst + self.policy.quota().overshoot();
        let expect = |what: &str, least: f64, most: f64, read: fn(&KeyReport) -> f64| {
            let each: Vec<_> = reports.iter().map(read).collect();
            let rounding = whole * 1e-4;
            let holds = (least - rounding..=most + rounding).contains(&each.iter().sum());
            holds
                .then_some(())
                .ok_or_else(|| format!("{what}: {each:.3?} should add up to {most}"))
        };
        // Windows and permits are dealt in whole tokens.
        let (dealt, views) = (whole.floor(), burst * reports.len() as f64);
        expect("the shares are wrong", dealt, whole, |report| report.share)?;
        expect("loans linger", 0.0, 0.0, |report| {
            report.lent + report.borrowed
        })?;
        expect("tokens are missing", dealt, whole, |report| report.on_hand)?;
        expect("views are not full", views, views, |report| report.view)
    }

    /// One node can spend the whole burst, given a few tries where `max_wait` is short.
    fn serves_burst(&mut self, node: usize) -> Result<(), String> {
        let window = self.simulation.settings.drift_window;
        // No loan fits in a wait, or in a fixed window, that is shorter than a round trip.
        let spec = self.policy.spec();
        let is_fixed = spec.algorithm == Algorithm::FixedWindow;
        let is_brief =
            spec.max_wait.0 < window * 3 / 10 || (is_fixed && spec.limit.period < window);
        if is_brief || (is_fixed && self.booted_skewed()) {
            return Ok(());
        }
        let burst = self.policy.quota().burst();
        let (mut left, mut refusals) = (burst, 0);
        while left > 0 {
            let cost = left.min(burst.div_ceil(4));
            if self
                .cluster
                .check(node, &[(self.policy.name(), self.key, cost)])
            {
                left -= cost;
            } else if refusals < 3 {
                refusals += 1;
                self.cluster.run_until(self.cluster.now() + window / 2);
            } else {
                let name = &self.simulation.nodes()[node].name;
                return Err(format!(
                    "service is short: {name} refuses {cost} with {left} of the burst of {burst} left"
                ));
            }
        }
        Ok(())
    }

    /// Whether a node anchored its fixed windows to a wrong wall clock. It then cannot borrow,
    /// since a loan is void in any window but its own.
    fn booted_skewed(&self) -> bool {
        let faults = &self.simulation.faults;
        faults
            .skews
            .iter()
            .filter(|skew| skew.offset != 0)
            .any(|skew| {
                let outages = skew.nodes.iter().flat_map(|&node| &faults.outages[node]);
                let mut boots = outages.map(|outage| outage.during.until).chain([0]);
                boots.any(|boot| skew.during.contains(boot))
            })
    }

    /// Every node has heard of that spend.
    fn converges(&mut self) -> Result<(), String> {
        let window = self.simulation.settings.drift_window;
        // A short limit has tokens coming back all the while, at a different moment on each node;
        // and nodes that booted with different wall clocks are in different fixed windows.
        let is_bucket = self.policy.quota().algorithm().is_bucket();
        if !is_bucket
            && (refill_time(self.policy) < window * LONGEST_REST
                || !self.simulation.faults.skews.is_empty())
        {
            return Ok(());
        }
        self.cluster.run_until(self.cluster.now() + window * 3 / 2);
        let views: Vec<_> = self.reports()?.iter().map(|report| report.view).collect();
        let spread = views.iter().copied().fold(f64::MIN, f64::max)
            - views.iter().copied().fold(f64::MAX, f64::min);
        // A view may credit a spend with the refill of the time that the news took.
        let tolerance = 0.5 + self.policy.quota().limit().per_second() * window.as_secs_f64();
        (spread <= tolerance)
            .then_some(())
            .ok_or_else(|| format!("views disagree: {views:.3?}"))
    }
}
