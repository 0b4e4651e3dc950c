//! A real node, and a peer that has the secret but speaks nonsense.

use std::{net::SocketAddr, time::Duration};

use quinn::{Connection, ConnectionError, Endpoint};

use super::{Channel, Hello, Tls, session::Session};
use crate::{ClusterConfig, Config, Node, PolicySpec, Secret, metrics::Dropped};

struct Pair {
    node: Node,
    endpoint: Endpoint,
    tls: Tls,
}

impl Pair {
    async fn start() -> Self {
        let listen = SocketAddr::from(([127, 0, 0, 1], 0));
        let mut cluster = ClusterConfig::new(listen, [""; 0], Secret::generate());
        cluster.drift_window = Duration::from_millis(500);
        let tls = Tls::load(&cluster).unwrap();
        let policy = PolicySpec::new("api", "10/h".parse().unwrap());
        let config = Config::builder()
            .name("real")
            .policy(policy)
            .cluster(cluster);
        let node = Node::start(config.build().unwrap()).await.unwrap();
        let socket = std::net::UdpSocket::bind(listen).unwrap();
        let runtime = quinn::default_runtime().unwrap();
        let endpoint = Endpoint::new(tls.endpoint("odd"), None, socket, runtime).unwrap();
        Self {
            node,
            endpoint,
            tls,
        }
    }

    fn hello(&self, name: &str) -> Hello {
        Hello::new(name.into(), 1, self.endpoint.local_addr().unwrap())
    }

    async fn connect(&self) -> Connection {
        let (client, node) = (self.tls.client.clone(), self.node.cluster_addr().unwrap());
        let connecting = self.endpoint.connect_with(client, node, "driftgate");
        connecting.unwrap().await.unwrap()
    }

    /// Says `hello`, and returns the reason with which the node hangs up.
    async fn refusal_of(&self, hello: &[u8]) -> String {
        let connection = self.connect().await;
        send_stream(&connection, hello).await;
        match connection.closed().await {
            ConnectionError::ApplicationClosed(close) => close.to_string(),
            other => panic!("{other}"),
        }
    }
}

async fn send_stream(connection: &Connection, bytes: &[u8]) {
    let mut stream = connection.open_uni().await.unwrap();
    stream.write_all(bytes).await.unwrap();
}

#[tokio::test]
async fn malformed_and_oversized_frames_are_refused_and_the_node_carries_on() {
    let pair = Pair::start().await;
    let api = pair.node.limiter("api").unwrap();
    assert!(api.check_n("alice", 4).await.is_allowed());

    let connection = pair.connect().await;
    pair.hello("odd").exchange(&connection).await.unwrap();
    let frames: [&[u8]; 6] = [
        &u32::MAX.to_be_bytes(),
        &[0, 0, 0, 9, 1],
        &[0, 0, 0, 0],
        &[0, 0, 0, 2, 77, 1],
        &[0, 0, 0, 4, Channel::Limiter as u8, 255, 255, 255],
        &[0, 0, 0, 4, Channel::Chitchat as u8, 255, 255, 255],
    ];
    for frame in frames {
        send_stream(&connection, frame).await;
    }
    let counted = format!("{{reason=\"malformed\"}} {}", frames.len());
    while !pair.node.metrics().contains(&counted) {
        assert_eq!(connection.close_reason(), None, "{}", pair.node.metrics());
        tokio::time::sleep(Duration::from_millis(10)).await;
    }

    assert_eq!(api.peek("alice").remaining(), 6);
    assert!(api.check("bob").await.is_allowed());
    assert!(pair.node.is_ready());
}

#[tokio::test]
async fn a_peer_that_cannot_be_a_member_is_told_why() {
    let pair = Pair::start().await;
    let twin = serde_json::to_vec(&pair.hello("real")).unwrap();
    for (hello, cause) in [
        (&br#"{"wire":99,"unheard_of":[]}"#[..], "wire version 99"),
        (b"GET / HTTP/1.1", "malformed"),
        (&[b' '; 5000], "longer than"),
        (&twin, "two running nodes are named real"),
    ] {
        let refusal = pair.refusal_of(hello).await;
        assert!(refusal.contains(cause), "{refusal}");
    }
    assert_eq!(pair.node.status().members.len(), 1);
}

#[tokio::test]
async fn the_queue_to_a_peer_is_bounded_and_does_not_hold_small_frames_back() {
    let pair = Pair::start().await;
    let own = pair.hello("odd");
    let session = Session::new(pair.connect().await, own.id(), pair.hello("real"));
    // Nothing is sent until this task yields, as if the peer had stopped reading.
    let large = vec![0; 32 << 10];
    let send = || session.send(Channel::Limiter, &large);
    let queued = (0..1000).take_while(|_| send().is_ok()).count();
    assert!((100..=128).contains(&queued), "{queued}");
    assert_eq!(send(), Err(Dropped::SlowPeer));
    assert_eq!(session.send(Channel::Limiter, &[0; 1000]), Ok(()));
}

#[tokio::test]
async fn a_backlog_of_large_frames_above_the_receive_window_all_arrives() {
    const FRAMES: usize = 600;
    let pair = Pair::start().await;
    let (own, connection) = (pair.hello("odd"), pair.connect().await);
    own.exchange(&connection).await.unwrap();
    let session = Session::new(connection, own.id(), pair.hello("real"));
    // The node counts each as malformed, once it has read all of it.
    let (large, counted) = (vec![0; 60 << 10], format!("\"malformed\"}} {FRAMES}\n"));
    let all_arrive = async {
        let mut sent = 0;
        while !pair.node.metrics().contains(&counted) {
            while sent < FRAMES && session.send(Channel::Limiter, &large).is_ok() {
                sent += 1;
            }
            tokio::task::yield_now().await;
        }
    };
    let outcome = tokio::time::timeout(Duration::from_secs(30), all_arrive).await;
    assert!(outcome.is_ok(), "{}", pair.node.metrics());
}

#[tokio::test]
async fn handshakes_that_are_never_finished_are_bounded_and_keep_no_peer_out() {
    const CALLS: usize = 150;
    let pair = Pair::start().await;
    // It passes the first packet of each call on to the node, and no answer back.
    let one_way = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let outward = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
    outward
        .connect(pair.node.cluster_addr().unwrap())
        .await
        .unwrap();
    let (mut calls, mut packet) = (Vec::new(), [0; 2048]);
    for _ in 0..CALLS {
        let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        let (own, runtime) = (
            socket.local_addr().unwrap(),
            quinn::default_runtime().unwrap(),
        );
        let caller = Endpoint::new(pair.tls.endpoint("caller"), None, socket, runtime).unwrap();
        let to = one_way.local_addr().unwrap();
        calls.push(caller.connect_with(pair.tls.client.clone(), to, "driftgate"));
        loop {
            let (length, from) = one_way.recv_from(&mut packet).await.unwrap();
            if from == own {
                outward.send(&packet[..length]).await.unwrap();
                break;
            }
        }
    }

    let connection = pair.connect().await;
    pair.hello("odd").exchange(&connection).await.unwrap();
    let net = pair.node.parts().net.upgrade().unwrap();
    let open = net.endpoint.open_connections();
    assert!(open < CALLS * 2 / 3, "{open}");
}
