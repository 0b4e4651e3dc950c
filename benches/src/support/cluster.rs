//! A node in this process that is a member of a running cluster.

use std::net::SocketAddr;
use std::sync::LazyLock;

use driftgate::{ClusterConfig, Config, Limiter, Node, Secret};
use driftgate_tests::wait_until;
use tokio::runtime::{Builder, Runtime};

use super::child::{self, Child, Role};

/// The other members would have machines of their own, so here they yield to the measured one.
const MEMBER_NICENESS: i32 = 10;

pub const MEMBER: Role = Role {
    name: "member",
    run: be_member,
};

/// Runs a future on the calling thread.
#[inline]
pub fn block_on<F: Future>(future: F) -> F::Output {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(1).enable_all().build().unwrap()
    });
    RUNTIME.block_on(future)
}

/// One `[[policy]]` table, with any more of its keys in `rest`.
pub fn policy(name: &str, limit: &str, rest: &str) -> String {
    format!("[[policy]]\nname = {name:?}\nlimit = {limit:?}\n{rest}\n")
}

/// The configuration of a member on a free loopback port.
pub fn member_config(toml: &str, secret: &Secret, seed: Option<SocketAddr>) -> Config {
    let listen = SocketAddr::from(([127, 0, 0, 1], 0));
    let mut config = Config::parse(toml).unwrap();
    config.cluster = Some(ClusterConfig::new(listen, seed, secret.clone()));
    config
}

/// Three members: this process, and two others.
pub struct Cluster {
    pub node: Node,
    others: Vec<Child>,
    secret: Secret,
}

impl Cluster {
    /// Starts the members on the same file, and waits until each has its share.
    pub fn start(toml: &str) -> Self {
        let secret = Secret::generate();
        let node = block_on(Node::spawn(member_config(toml, &secret, None))).unwrap();
        let mut cluster = Self {
            node,
            others: Vec::new(),
            secret,
        };
        cluster.others = (0..2).map(|_| cluster.spawn_member(toml)).collect();
        cluster
            .others
            .iter_mut()
            .for_each(|other| _ = other.receive::<u64>());
        wait_until("the cluster has formed", || {
            cluster.node.is_ready() && cluster.node.status().members.len() == 3
        });
        cluster
    }

    /// Starts one more member, which says how many keys it has once it is ready.
    pub fn spawn_member(&self, toml: &str) -> Child {
        let seed = self.node.cluster_addr().unwrap();
        Child::spawn(&MEMBER, (toml, self.secret.expose(), seed))
    }

    pub fn limiter(&self, name: &str) -> Limiter {
        self.node.limiter(name).unwrap()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        block_on(self.node.shutdown());
    }
}

fn be_member() {
    let (toml, secret, seed): (String, String, SocketAddr) = child::receive();
    rustix::process::nice(MEMBER_NICENESS).unwrap();
    let config = member_config(&toml, &secret.parse().unwrap(), Some(seed));
    block_on(async {
        let node = Node::start(config).await.unwrap();
        node.ready().await;
        child::reply(node.status().keys);
        std::future::pending().await
    })
}

pub const ALGORITHMS: [&str; 5] = [
    "token-bucket",
    "leaky-bucket",
    "fixed-window",
    "sliding-window",
    "concurrency",
];

/// A policy named after its algorithm, whose limit no benchmark reaches.
pub fn roomy_policy(algorithm: &str) -> String {
    let limit = match algorithm {
        "concurrency" => "1000000",
        "fixed-window" | "sliding-window" => "60000000000/min",
        _ => "1000000000/s",
    };
    policy(algorithm, limit, &format!("algorithm = {algorithm:?}"))
}

/// Rules that charge the policy `api`, each for a path of its own.
pub fn rules(count: usize) -> String {
    let rule = |nth| format!("[[rule]]\npolicy = \"api\"\npath = \"/v1/thing-{nth}/{{id}}\"\n");
    (0..count).map(rule).collect()
}
