//! chitchat, carried over the authenticated connections. It spreads members' addresses and hints
//! at failures; the engine's own heartbeats decide when a share changes hands.

use std::{
    collections::{HashMap, HashSet},
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use chitchat::{
    ChitchatConfig, ChitchatHandle, ChitchatId, ChitchatMessage, Deserializable,
    FailureDetectorConfig, Serializable,
    transport::{Socket, Transport},
};
use driftgate_crdt::NodeId;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{Net, peers::Route, session::Channel};

/// Joins do not wait for it: each new connection starts a round of its own.
const GOSSIP_INTERVAL: Duration = Duration::from_secs(1);

/// Every message lists every run of a node that is remembered, so a crash loop must age out fast.
const REMEMBER_DEAD: Duration = Duration::from_secs(60);

const INBOX_MESSAGES: usize = 256;

type Envelope = (SocketAddr, ChitchatMessage);

/// The running chitchat server, once it has started.
#[derive(Default)]
pub(super) struct Membership(OnceLock<(ChitchatHandle, mpsc::Sender<Envelope>)>);

impl Membership {
    /// Compares member lists with the node at `address` right away.
    pub(super) fn greet(&self, address: SocketAddr) {
        if let Some((server, _)) = self.0.get() {
            // A server that has stopped is reported by `has_stopped`.
            let _ = server.gossip(address);
        }
    }

    pub(super) fn deliver(&self, from: SocketAddr, mut payload: &[u8]) -> Result<(), String> {
        let message = ChitchatMessage::deserialize(&mut payload)
            .map_err(|error| format!("a membership message is malformed: {error}"))?;
        if let Some((_, inbox)) = self.0.get() {
            // The next round repairs a message that found the inbox full.
            let _ = inbox.try_send((from, message));
        }
        Ok(())
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.0.get().is_some_and(|(_, inbox)| inbox.is_closed())
    }
}

impl Net {
    pub(super) async fn start_membership(self: &Arc<Self>) {
        let own = &self.hello;
        let config = ChitchatConfig {
            chitchat_id: ChitchatId::new(own.name.as_str(), own.incarnation, own.address),
            cluster_id: "driftgate".to_owned(),
            gossip_interval: GOSSIP_INTERVAL,
            listen_addr: own.address,
            seed_nodes: Vec::new(),
            failure_detector_config: FailureDetectorConfig {
                initial_interval: GOSSIP_INTERVAL,
                dead_node_grace_period: REMEMBER_DEAD,
                ..FailureDetectorConfig::default()
            },
            marked_for_deletion_grace_period: REMEMBER_DEAD,
            catchup_callback: None,
            extra_liveness_predicate: None,
        };
        let (inbox, messages) = mpsc::channel(INBOX_MESSAGES);
        let transport = Opener(Mutex::new(Some(QuicSocket {
            net: self.clone(),
            messages,
        })));
        // A node's one key: its arrival is the earliest news of that node.
        let state = vec![("version".to_owned(), env!("CARGO_PKG_VERSION").to_owned())];
        let server = chitchat::spawn_chitchat(config, state, &transport)
            .await
            .expect("the socket is opened once, and that cannot fail");

        let net = Arc::downgrade(self);
        let chitchat = server.chitchat();
        let chitchat = chitchat.lock().await;
        let on_news = move |event: chitchat::KeyChangeEvent| {
            if let Some(net) = net.upgrade() {
                net.heard_of(event.node);
            }
        };
        chitchat.subscribe_event("", on_news).forever();
        let mut live = chitchat.live_nodes_watcher();
        self.membership.0.get_or_init(|| (server, inbox));

        let net = self.clone();
        tokio::spawn(async move {
            let mut before = HashSet::new();
            while live.changed().await.is_ok() {
                let runs: Vec<_> = live.borrow_and_update().keys().cloned().collect();
                before = net.compare_live(&runs, &before);
            }
        });
    }

    fn heard_of(self: &Arc<Self>, run: &ChitchatId) {
        if *run.node_id == *self.hello.name {
            return;
        }
        let id = NodeId::of(&run.node_id);
        let route = {
            let mut peers = self.peers.lock();
            peers.learn(id, run.generation_id, run.gossip_advertise_addr);
            peers.route_to_member(id)
        };
        if let Route::Dial(address) = route {
            self.dial(address);
        }
    }

    /// Tells the engine who has come back and who has gone quiet. A member is live while any of
    /// its runs is.
    fn compare_live(
        self: &Arc<Self>,
        runs: &[ChitchatId],
        before: &HashSet<NodeId>,
    ) -> HashSet<NodeId> {
        let others = runs.iter().filter(|run| *run.node_id != *self.hello.name);
        // Runs are sorted by name and then by age, so the newest is the one that stays.
        let live: HashMap<_, _> = others.map(|run| (NodeId::of(&run.node_id), run)).collect();
        live.values().for_each(|run| self.heard_of(run));
        let live: HashSet<_> = live.into_keys().collect();
        self.core.drive(|engine, _| {
            for &id in live.symmetric_difference(before) {
                engine.suspect(id, !live.contains(&id));
            }
        });
        live
    }
}

struct Opener(Mutex<Option<QuicSocket>>);

#[async_trait]
impl Transport for Opener {
    async fn open(&self, _: SocketAddr) -> anyhow::Result<Box<dyn Socket>> {
        let socket = self.0.lock().take();
        Ok(Box::new(socket.ok_or(anyhow::anyhow!("already open"))?))
    }
}

struct QuicSocket {
    net: Arc<Net>,
    messages: mpsc::Receiver<Envelope>,
}

#[async_trait]
impl Socket for QuicSocket {
    async fn send(&mut self, to: SocketAddr, message: ChitchatMessage) -> anyhow::Result<()> {
        let route = self.net.peers.lock().route_to_address(to);
        let payload = message.serialize_to_vec();
        self.net.send(route, Channel::Chitchat, &payload);
        Ok(())
    }

    async fn recv(&mut self) -> anyhow::Result<Envelope> {
        let message = self.messages.recv().await;
        message.ok_or_else(|| anyhow::anyhow!("the node has stopped"))
    }
}
