//! An axum API on three nodes, with limits for each API key, tenant and address.
//!
//! Run `cargo run -p driftgate --example layered_api`, and follow what it prints.

use std::error::Error;
use std::net::SocketAddr;

use axum::Router;
use axum::routing::get;
use driftgate::{ClusterConfig, Config, Node, Secret};
use tokio::net::TcpListener;

const LIMITS: &str = r#"
[[policy]]
name = "api-key"
limit = "10/min"
scope = "api_key"
overrides = { partner = { limit = "600/min" } }

[[policy]]
name = "tenant"
limit = "30/min"
scope = "tenant"

# Stops a client that invents keys. Its quota is not advertised.
[[policy]]
name = "flood"
limit = "100/10s"
secondary = true

[[rule]]
policy = "api-key"
key = "header:x-api-key"

[[rule]]
policy = "api-key"
key = "header:x-api-key"
path = "/tenants/{tenant}/search"
cost = 5

[[rule]]
policy = "tenant"
path = "/tenants/{tenant}/*"
key = "param:tenant"

[[rule]]
policy = "flood"
key = "ip"

[[rule]]
exempt = true
path = "/health"
"#;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    // In production each node is a process of its own, with `Config::load("driftgate.toml")`.
    let secret = Secret::generate();
    let mut nodes: Vec<Node> = Vec::new();
    for _ in 0..3 {
        let seeds = nodes.iter().filter_map(Node::cluster_addr);
        let mut config = Config::parse(LIMITS)?;
        config.cluster = Some(ClusterConfig::new(
            "127.0.0.1:0".parse()?,
            seeds,
            secret.clone(),
        ));
        nodes.push(Node::spawn(config).await?);
    }

    let mut ports = Vec::new();
    for node in &nodes {
        node.ready().await;
        let app = Router::new()
            .route("/health", get("ok\n"))
            .route("/tenants/{tenant}/items", get("items\n"))
            .route("/tenants/{tenant}/search", get("results\n"))
            .layer(node.layer());
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        ports.push(listener.local_addr()?.port().to_string());
        let service = app.into_make_service_with_connect_info::<SocketAddr>();
        tokio::spawn(axum::serve(listener, service).into_future());
    }

    println!(
        "Three nodes hold one limit. A search costs 5 of 10 tokens, so the third is refused:\n"
    );
    println!(
        "  curl -i -H 'X-Api-Key: alice' 'http://127.0.0.1:{{{}}}/tenants/acme/search'\n",
        ports.join(",")
    );
    println!("Ctrl-C stops them.");
    tokio::signal::ctrl_c().await?;
    for node in &nodes {
        node.shutdown().await;
    }
    Ok(())
}
