//! One process of a fleet: it embeds a node, and sends it its part of the traffic.

use std::net::SocketAddr;
use std::time::Duration;

use driftgate::Node;
use driftgate_tests::wait_until;
use serde::{Deserialize, Serialize};

use super::traffic::{self, LIMIT};
use crate::support::child::{self, Role};
use crate::support::cluster::{block_on, member_config, policy};
use crate::support::{host, keys};

pub const PLAYER: Role = Role {
    name: "player",
    run: be_player,
};

/// Requests a second over the whole fleet, on 10,000 keys.
pub const ZIPF_RATE: f64 = 10_000.0;

#[derive(Serialize, Deserialize)]
pub struct Seat {
    pub index: usize,
    pub nodes: usize,
    pub secret: String,
    pub seed: Option<SocketAddr>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Load {
    Idle,
    Patterns,
    Zipf,
}

/// What a node used under one load, each second.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Usage {
    /// In cores. It leaves out the thread that makes up the traffic.
    pub cpu: f64,
    pub frames: f64,
    pub bytes: f64,
    pub cross_region_bytes: f64,
    pub membership_bytes: f64,
}

fn be_player() {
    let seat: Seat = child::receive();
    let toml = policy("api", &format!("{LIMIT}/s"), "");
    let mut config = member_config(&toml, &seat.secret.parse().unwrap(), seat.seed);
    config.cluster.as_mut().unwrap().region = format!("region-{}", seat.index % 3);
    let node = block_on(Node::spawn(config)).unwrap();
    child::reply(node.cluster_addr());
    let api = node.limiter("api").unwrap();
    let zipf: Vec<_> = keys::zipf()
        .into_iter()
        .skip(seat.index)
        .step_by(seat.nodes)
        .collect();
    wait_until("the fleet has formed", || {
        node.is_ready() && node.status().members.len() == seat.nodes
    });
    child::reply(());

    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().build().unwrap();
    loop {
        let (load, seconds, start): (Load, f64, Duration) = child::receive();
        let check = |key: String| {
            let api = api.clone();
            async move { api.check(&key).await.is_allowed() }
        };
        let (records, usage) = runtime.block_on(async {
            traffic::sleep_until(start).await;
            let before = totals(&node);
            let mut records = Vec::new();
            match load {
                Load::Idle => {}
                Load::Patterns => {
                    let (run, is_ours) = ((seat.nodes, seconds, start), |node| node == seat.index);
                    records = traffic::play(run, is_ours, |_, key| check(key.to_owned())).await;
                }
                Load::Zipf => {
                    let ours = (seat.index..(seconds * ZIPF_RATE) as usize).step_by(seat.nodes);
                    for (nth, key) in ours.zip(zipf.iter().cycle()) {
                        let time = Duration::from_secs_f64(nth as f64 / ZIPF_RATE);
                        traffic::sleep_until(start + time).await;
                        tokio::spawn(check(key.clone()));
                    }
                }
            }
            traffic::sleep_until(start + Duration::from_secs_f64(seconds)).await;
            let after = totals(&node);
            let [cpu, frames, bytes, cross_region_bytes, membership_bytes] =
                std::array::from_fn(|nth| (after[nth] - before[nth]) / seconds);
            let usage = Usage {
                cpu,
                frames,
                bytes,
                cross_region_bytes,
                membership_bytes,
            };
            (records, usage)
        });
        child::reply((records, usage));
    }
}

/// The fields of [`Usage`], since the node started.
fn totals(node: &Node) -> [f64; 5] {
    let metrics = node.metrics();
    let sent = |what: &str, limiter: bool| -> f64 {
        let prefix = format!("driftgate_gossip_{what}_total{{direction=\"sent\"");
        let series = metrics.lines().filter(|line| line.starts_with(&prefix));
        let wanted = series.filter(|line| line.contains("kind=\"limiter\"") == limiter);
        wanted
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    };
    [
        (host::own_cpu() - host::thread_cpu()).as_secs_f64(),
        sent("frames", true),
        sent("bytes", true),
        node.status().cross_region_bytes as f64,
        sent("bytes", false),
    ]
}
