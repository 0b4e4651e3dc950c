//! The library through its public API, with nodes in this process.

mod alone;
mod certificates;
mod cluster;
mod state_file;

use std::{
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use driftgate::{ClusterConfig, Config, Limiter, Node, Secret};

/// One `[[policy]]` table, with any more of its keys in `rest`.
fn policy(name: &str, limit: &str, rest: &str) -> String {
    format!("[[policy]]\nname = {name:?}\nlimit = {limit:?}\n{rest}\n")
}

async fn start(toml: &str) -> Node {
    Node::start(Config::parse(toml).unwrap()).await.unwrap()
}

/// The configuration of a member on a free port.
fn member(toml: &str, secret: &Secret, peers: &[Node]) -> Config {
    let listen = SocketAddr::from(([127, 0, 0, 1], 0));
    let seeds = peers.iter().filter_map(Node::cluster_addr);
    let mut config = Config::parse(toml).unwrap();
    config.cluster = Some(ClusterConfig::new(listen, seeds, secret.clone()));
    config
}

async fn start_cluster(size: usize, toml: &str) -> Vec<Node> {
    let (secret, mut nodes) = (Secret::generate(), Vec::new());
    for _ in 0..size {
        nodes.push(Node::spawn(member(toml, &secret, &nodes)).await.unwrap());
    }
    formed(&nodes).await;
    nodes
}

async fn formed(nodes: &[Node]) {
    let knows_all = |node: &Node| node.is_ready() && node.status().members.len() == nodes.len();
    eventually("the cluster has formed", || nodes.iter().all(knows_all)).await;
}

async fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "never: {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

async fn admitted(limiter: &Limiter, key: &str, checks: usize) -> usize {
    let mut admitted = 0;
    for _ in 0..checks {
        admitted += usize::from(limiter.check(key).await.is_allowed());
    }
    admitted
}

fn poll_once<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

fn is_degraded(node: &Node, code: &str) -> bool {
    node.status().degraded.iter().any(|one| one.code == code)
}
