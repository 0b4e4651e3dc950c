//! A UDP relay between nodes, which delays, loses and cuts off their packets.
//!
//! Each node advertises an address of the relay. A packet from node A to B's relay address is
//! forwarded from A's relay address, so B's reply comes back through the relay too.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{net::UdpSocket, runtime::Runtime, task::JoinHandle};

use crate::{Cluster, Daemon, free_address};

/// What happens to packets in one direction between two nodes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Link {
    /// The one-way delay.
    pub delay: Duration,
    /// The fraction of packets that is lost.
    pub loss: f64,
}

impl Link {
    /// Nothing gets through.
    pub const CUT: Self = Self {
        delay: Duration::ZERO,
        loss: 1.0,
    };
}

/// The relay. It stops when dropped.
pub struct Relay {
    network: Arc<Mutex<Network>>,
    runtime: Runtime,
}

struct Network {
    ports: Vec<Port>,
    links: Box<dyn Fn(usize, usize) -> Link + Send>,
    random: fastrand::Rng,
}

struct Port {
    /// Where the node really listens.
    node: SocketAddr,
    socket: Arc<UdpSocket>,
    reader: JoinHandle<()>,
}

impl Relay {
    /// Puts a relay between the nodes of a cluster that has not been started.
    pub fn between(cluster: &mut Cluster) -> Self {
        let network = Network {
            ports: Vec::new(),
            links: Box::new(|_, _| Link::default()),
            random: fastrand::Rng::with_seed(1),
        };
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let relay = Self {
            network: Arc::new(Mutex::new(network)),
            runtime: runtime.worker_threads(1).enable_all().build().unwrap(),
        };
        for (index, node) in cluster.nodes.iter_mut().enumerate() {
            node.set_env("DRIFTGATE_NODE_NAME", format!("node-{index}"));
            relay.readdress(index, node);
        }
        let seeds = relay.seeds();
        for node in &mut cluster.nodes {
            node.set_env("DRIFTGATE_CLUSTER_SEEDS", &seeds);
        }
        relay
    }

    /// Every node's address, as a seed list.
    pub fn seeds(&self) -> String {
        let ports = &self.network.lock().unwrap().ports;
        let address = |port: &Port| port.socket.local_addr().unwrap().to_string();
        ports.iter().map(address).collect::<Vec<_>>().join(",")
    }

    /// Gives a node a new address from its next start on. The old one goes dead at once.
    pub fn readdress(&self, index: usize, node: &mut Daemon) {
        let address = free_address();
        node.set_env("DRIFTGATE_CLUSTER_ADVERTISE", address);
        let socket = Arc::new(self.runtime.block_on(UdpSocket::bind(address)).unwrap());
        let forward = forward(self.network.clone(), index, socket.clone());
        let ports = &mut self.network.lock().unwrap().ports;
        let port = Port {
            node: node.quic,
            socket,
            reader: self.runtime.spawn(forward),
        };
        match ports.get_mut(index) {
            Some(old) => std::mem::replace(old, port).reader.abort(),
            None => ports.push(port),
        }
    }

    /// Sets every link, as a function of the sending and the receiving node.
    pub fn set_links(&self, links: impl Fn(usize, usize) -> Link + Send + 'static) {
        self.network.lock().unwrap().links = Box::new(links);
    }
}

async fn forward(network: Arc<Mutex<Network>>, to: usize, socket: Arc<UdpSocket>) {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let Ok((length, source)) = socket.recv_from(&mut buffer).await else {
            continue;
        };
        let network = &mut *network.lock().unwrap();
        let Some(from) = network.ports.iter().position(|port| port.node == source) else {
            continue;
        };
        let link = (network.links)(from, to);
        if network.random.f64() < link.loss {
            continue;
        }
        let (socket, node) = (network.ports[from].socket.clone(), network.ports[to].node);
        let packet = buffer[..length].to_vec();
        tokio::spawn(async move {
            if !link.delay.is_zero() {
                tokio::time::sleep(link.delay).await;
            }
            // The node may be down.
            let _ = socket.send_to(&packet, node).await;
        });
    }
}
