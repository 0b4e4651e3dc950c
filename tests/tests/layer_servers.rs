//! The layer in real axum, hyper and tonic servers, with the client middleware in front of them.

use std::convert::Infallible;
use std::net::SocketAddr;

use driftgate::client::Retry;
use driftgate::{ClusterConfig, Config, Node, Secret};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tonic::transport::server::TcpIncoming;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::Layer;

const TWO_A_DAY: &str = "[[policy]]\nname = 'api'\nlimit = '2/day'\n";

async fn start(toml: &str) -> Node {
    Node::start(Config::parse(toml).unwrap()).await.unwrap()
}

/// One node for each configuration, as one cluster.
async fn cluster(configs: &[&str]) -> Vec<Node> {
    let secret = Secret::generate();
    let mut nodes: Vec<Node> = Vec::new();
    for toml in configs {
        let seeds = nodes.iter().filter_map(Node::cluster_addr);
        let mut config = Config::parse(toml).unwrap();
        config.cluster = Some(ClusterConfig::new(
            "127.0.0.1:0".parse().unwrap(),
            seeds,
            secret.clone(),
        ));
        nodes.push(Node::spawn(config).await.unwrap());
    }
    driftgate_tests::wait_until("the nodes are one cluster", || {
        let formed = |node: &Node| node.is_ready() && node.status().members.len() == configs.len();
        nodes.iter().all(formed)
    });
    nodes
}

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, url)
}

async fn serve(app: axum::Router) -> String {
    let (listener, url) = listen().await;
    let service = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, service).into_future());
    url
}

fn hello(node: &Node) -> axum::Router {
    axum::Router::new().fallback("hello").layer(node.layer())
}

/// Each request has a connection, and so a port, of its own.
fn client() -> reqwest::Client {
    reqwest::Client::builder()
        .no_proxy()
        .pool_max_idle_per_host(0)
        .build()
        .unwrap()
}

#[tokio::test]
async fn hyper_is_limited_by_the_peer_that_it_is_given() {
    let layer = start(TWO_A_DAY).await.layer();
    let (listener, url) = listen().await;
    tokio::spawn(async move {
        while let Ok((stream, peer)) = listener.accept().await {
            let hello = tower::service_fn(async |_| {
                Ok::<_, Infallible>(hyper::Response::new("hello".to_owned()))
            });
            let service = TowerToHyperService::new(layer.clone().with_peer(peer.ip()).layer(hello));
            tokio::spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), service),
            );
        }
    });
    for (status, body) in [(200, "hello"), (200, "hello"), (429, "rate_limit_exceeded")] {
        let response = client().get(&url).send().await.unwrap();
        assert_eq!(response.status(), status);
        assert!(response.text().await.unwrap().contains(body));
    }
}

#[tokio::test]
async fn a_grpc_call_over_its_limit_gets_resource_exhausted() {
    let node = start(&format!(
        "{TWO_A_DAY}[[rule]]\npolicy = 'api'\npath = '/grpc.health.v1.Health/*'"
    ))
    .await;
    let (listener, url) = listen().await;
    let (_reporter, health) = tonic_health::server::health_reporter();
    let server = tonic::transport::Server::builder()
        .layer(node.layer())
        .add_service(health);
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));

    let channel = tonic::transport::Endpoint::new(url)
        .unwrap()
        .connect()
        .await
        .unwrap();
    let mut client = HealthClient::new(channel);
    for remaining in ["1", "0"] {
        let response = client.check(HealthCheckRequest::default()).await.unwrap();
        assert_eq!(
            response.metadata().get("ratelimit-remaining").unwrap(),
            remaining
        );
    }
    let status = client
        .check(HealthCheckRequest::default())
        .await
        .unwrap_err();
    assert_eq!(status.code(), tonic::Code::ResourceExhausted);
    assert!(
        status.message().starts_with("rate_limit_exceeded (api): "),
        "{status}"
    );
    assert!(status.metadata().contains_key("retry-after"));
    assert!(status.metadata().contains_key("grpc-retry-pushback-ms"));
}

#[tokio::test]
async fn the_client_gets_through_on_its_first_retry_on_every_node() {
    let nodes = cluster(&["[[policy]]\nname = 'api'\nlimit = '1/2s'"; 3]).await;
    let client = reqwest_middleware::ClientBuilder::new(client())
        .with(Retry::default().max_retries(1))
        .build();
    let start = std::time::Instant::now();
    for node in &nodes {
        let response = client.get(serve(hello(node)).await).send().await.unwrap();
        assert_eq!(response.status(), 200);
    }
    assert!(
        start.elapsed().as_secs() >= 3,
        "the three nodes share one bucket"
    );
}

#[tokio::test]
async fn an_edge_and_an_application_on_two_nodes_charge_a_request_once() {
    let tier = |role| {
        format!(
            "[[policy]]\nname = 'api'\nlimit = '4/day'\n[http]\nstamp = '{role}'\nstamp_ttl = '1min'\ntrusted_proxies = ['127.0.0.1']"
        )
    };
    let nodes = cluster(&[&tier("issue"), &tier("accept")]).await;
    let application = serve(hello(&nodes[1])).await;
    let proxy = async move |headers: hyper::HeaderMap| {
        client()
            .get(application)
            .headers(headers)
            .send()
            .await
            .unwrap()
            .status()
    };
    let edge = serve(axum::Router::new().fallback(proxy).layer(nodes[0].layer())).await;

    let mut admitted = 0;
    loop {
        let response = client().get(&edge).send().await.unwrap();
        if response.status() == 200 {
            admitted += 1;
        } else if response.headers()["ratelimit-remaining"] == "0" {
            break;
        }
    }
    assert_eq!(admitted, 4);
}
