//! The cluster under test, and the terms that its faults add to the bound.

use std::time::{Duration, Instant};

use driftgate::{Config, OnPartition};
use driftgate_crdt::Policies;
use driftgate_sim::check::{Rule, Term};
use driftgate_tests::{Cluster, Link, Relay, WallClock, wait_until};

pub const NODES: usize = 5;
pub const DRIFT_WINDOW: Duration = Duration::from_millis(500);
pub const FAILOVER_AFTER: Duration = Duration::from_secs(2);
const REGIONS: [&str; NODES] = ["us", "us", "eu", "eu", "ap"];

/// The policies under load, in the order of [`Fleet::rules`].
const POLICIES: &str = r#"
[[policy]]
name = "fast"
limit = "50/s"

[[policy]]
name = "slow"
limit = "300/min"
burst = 30
"#;

const PROBE: &str = r#"
[[policy]]
name = "probe"
limit = "50/day"
"#;

/// A time in which shares may have changed hands.
struct Episode {
    from: Duration,
    until: Duration,
    /// How many times one node's share did.
    handovers: usize,
    /// How many nodes went on using a share that the others had taken over.
    split_off: usize,
}

pub struct Fleet {
    pub cluster: Cluster,
    pub relay: Relay,
    pub clocks: Vec<WallClock>,
    pub origin: Instant,
    mode: OnPartition,
    episodes: Vec<Episode>,
}

/// The network without faults: near inside a region, further between two.
pub fn healthy(from: usize, to: usize) -> Link {
    let delay = Duration::from_millis(if REGIONS[from] == REGIONS[to] { 0 } else { 15 });
    Link { delay, loss: 0.0 }
}

impl Fleet {
    pub fn start(mode: OnPartition, with_clocks: bool) -> Self {
        let mut cluster = Cluster::builder(NODES, &format!("{POLICIES}{PROBE}"))
            .cluster_keys(&format!("on_partition = \"{mode}\""))
            .cluster_keys(&format!("drift_window = \"{DRIFT_WINDOW:?}\""))
            .cluster_keys(&format!("failover_after = \"{FAILOVER_AFTER:?}\""))
            .prepare();
        let relay = Relay::between(&mut cluster);
        relay.set_links(healthy);
        let mut clocks = Vec::new();
        for (node, region) in cluster.nodes.iter_mut().zip(REGIONS) {
            node.set_env("DRIFTGATE_CLUSTER_REGION", region);
            clocks.extend(with_clocks.then(|| WallClock::of(node)));
        }
        cluster.start_all();
        Self {
            cluster,
            relay,
            clocks,
            origin: Instant::now(),
            mode,
            episodes: Vec::new(),
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.origin.elapsed()
    }

    /// Runs `fault`, and the recovery from it. It starts or stops nodes `starts_and_leaves` times,
    /// and leaves `silenced` nodes silent for long enough to be failed over.
    pub fn episode(
        &mut self,
        starts_and_leaves: usize,
        silenced: usize,
        fault: impl FnOnce(&mut Self),
    ) {
        let from = self.elapsed();
        fault(self);
        self.relay.set_links(healthy);
        self.wait_until_well();
        // Under `hold` nothing is taken over, so silence adds nothing.
        let split_off = if self.mode == OnPartition::Hold {
            0
        } else {
            silenced
        };
        self.episodes.push(Episode {
            from,
            until: self.elapsed() + DRIFT_WINDOW * 4,
            handovers: starts_and_leaves + 2 * split_off,
            split_off,
        });
    }

    pub fn wait_until_well(&mut self) {
        self.cluster.wait_until_formed();
    }

    /// Waits until a new key gets its whole burst on each node.
    pub fn wait_for_full_service(&self) {
        let mut keys = (0..).map(|number| format!("key-{number}"));
        for node in &self.cluster.nodes {
            wait_until("a whole burst is admitted on one node", || {
                let key = keys.next().unwrap();
                (0..50).all(|_| node.check("probe", &key).status == 200)
            });
        }
    }

    /// The documented bound of each policy, given what has happened.
    pub fn rules(&self) -> Vec<Rule> {
        let policies = Policies::new(Config::parse(POLICIES).unwrap().policies).unwrap();
        let rule = |policy: &driftgate_crdt::Policy| {
            let quota = policy.quota();
            let mut rule = Rule::for_quota(policy.name(), policy, quota);
            let room = quota.burst() as f64 + quota.overshoot();
            let holders = quota.holders(NODES) as f64;
            let episodes = self.episodes.iter().map(|episode| Term {
                cause: "shares changed hands".to_owned(),
                from: episode.from,
                until: episode.until,
                tokens: episode.handovers as f64 * room / holders,
                rate: (episode.split_off as f64 / holders).min(1.0),
            });
            rule.terms.extend(episodes);
            rule.terms.push(Term {
                cause: "the clock ticks in steps".to_owned(),
                from: Duration::ZERO,
                until: Duration::MAX,
                tokens: quota.limit().per_second() * quota.clock_step().as_secs_f64(),
                rate: 0.0,
            });
            rule
        };
        policies.iter().map(rule).collect()
    }
}
