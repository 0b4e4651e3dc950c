//! A real cluster inside this process: every node has its own QUIC port on loopback.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Context;
use driftgate::{Charge, ClusterConfig, Config, Decisions, Limiter, Node, Secret};
use futures_util::future::join_all;

use super::drive::{Answer, Check, Fleet};
use super::workload::Workload;

/// How long forming may take, besides the drift windows that a new node waits out.
const FORMING: Duration = Duration::from_secs(60);

/// A sped-up drift window stops here, where a loan still outlives a busy machine's stalls.
const SHORTEST_DRIFT_WINDOW: Duration = Duration::from_millis(100);

pub struct Loopback {
    members: Vec<Arc<Member>>,
}

struct Member {
    node: Node,
    /// One for each lane of the workload.
    limiters: Vec<Limiter>,
    stopped: AtomicBool,
}

impl Loopback {
    /// Returns once all nodes know each other and are ready. Of `like`, only the protocol's
    /// timing is used: these nodes never touch the user's own ports, peers, secret or state.
    pub async fn start(
        nodes: usize,
        workload: &Workload,
        like: Option<&ClusterConfig>,
        speed: f64,
    ) -> anyhow::Result<Self> {
        let mut cluster = ClusterConfig::new(
            SocketAddr::from((Ipv4Addr::LOCALHOST, 0)),
            Vec::<String>::new(),
            Secret::generate(),
        );
        cluster.expected_nodes = nodes;
        if let Some(like) = like {
            cluster.drift_window = like.drift_window;
            cluster.on_partition = like.on_partition;
            cluster.failover_after = like.failover_after;
            cluster.forget_after = like.forget_after;
        }
        let window = cluster.drift_window;
        cluster.drift_window = window.div_f64(speed).max(SHORTEST_DRIFT_WINDOW).min(window);
        let mut members = Vec::new();
        for _ in 0..nodes {
            let builder = workload
                .specs()
                .into_iter()
                .fold(Config::builder(), |builder, spec| builder.policy(spec));
            let node = Node::spawn(builder.cluster(cluster.clone()).build()?)
                .await
                .context("cannot start a node on loopback")?;
            cluster
                .seeds
                .extend(node.cluster_addr().map(|address| address.to_string()));
            let limiters = workload
                .lanes
                .iter()
                .map(|lane| node.limiter(lane.policy.name()))
                .collect::<Result<_, _>>()?;
            members.push(Arc::new(Member {
                node,
                limiters,
                stopped: AtomicBool::new(false),
            }));
        }
        let formed = async {
            for Member { node, .. } in members.iter().map(Arc::as_ref) {
                node.ready().await;
                while node.status().members.len() < nodes {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
            }
        };
        let patience = FORMING + 3 * cluster.drift_window;
        tokio::time::timeout(patience, formed).await.context(
            "the nodes on loopback did not find each other; does a firewall drop UDP there?",
        )?;
        Ok(Self { members })
    }

    /// From now on the node's requests go to the others, of which there must be one. The future shuts it down.
    pub fn stop(&self, node: usize) -> impl Future<Output = ()> + use<> {
        let member = Arc::clone(&self.members[node]);
        member.stopped.store(true, Relaxed);
        async move { member.node.shutdown().await }
    }

    pub async fn shutdown(self) {
        let running =
            (0..self.members.len()).filter(|&node| !self.members[node].stopped.load(Relaxed));
        join_all(running.map(|node| self.stop(node))).await;
    }

    fn member_for(&self, workload: &Workload, index: usize) -> &Arc<Member> {
        let wanted = &self.members[workload.node(index)];
        if !wanted.stopped.load(Relaxed) {
            return wanted;
        }
        let running: Vec<_> = self
            .members
            .iter()
            .filter(|member| !member.stopped.load(Relaxed))
            .collect();
        running[index % running.len()]
    }
}

impl Fleet for Loopback {
    fn check(&self, workload: &Workload, index: usize) -> Check {
        let member = self.member_for(workload, index);
        let wanted = || {
            workload
                .charges(index)
                .map(|charge| (charge.key, charge.cost))
        };
        if let Some(decisions) = member.node.try_check_all(&member.charges(wanted())) {
            return Check::Decided(answer(&decisions));
        }
        let wanted: Vec<_> = wanted().map(|(key, cost)| (key.to_owned(), cost)).collect();
        let member = Arc::clone(member);
        Check::Pending(Box::pin(async move {
            let charges = member.charges(wanted.iter().map(|(key, cost)| (key.as_str(), *cost)));
            Ok(answer(&member.node.check_all(&charges).await))
        }))
    }

    async fn metrics(&self) -> Option<Vec<String>> {
        Some(
            self.members
                .iter()
                .map(|member| member.node.metrics())
                .collect(),
        )
    }
}

impl Member {
    fn charges<'a>(&'a self, wanted: impl Iterator<Item = (&'a str, u64)>) -> Vec<Charge<'a>> {
        let charges = self.limiters.iter().zip(wanted);
        charges
            .map(|(limiter, (key, cost))| Charge::new(limiter, key).cost(cost))
            .collect()
    }
}

fn answer(decisions: &Decisions) -> Answer {
    Answer {
        allowed: decisions.is_allowed(),
        remaining: Some(decisions[0].remaining()),
    }
}
