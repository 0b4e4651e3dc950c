//! The tower layer on a lone node, as an application uses it.

mod allocations;
mod contract;
mod identity;
mod in_flight;
mod once;
mod rules;

use std::net::SocketAddr;

use axum::Router;
use axum::body::Body;
use axum::extract::ConnectInfo;
use driftgate::http::RateLimitLayer;
use driftgate::{Config, Node};
use http::{HeaderMap, Request, request};
use tower::ServiceExt;

/// Ten tokens that do not come back while a test runs.
const API: &str = "[[policy]]\nname = 'api'\nlimit = '10/day'\n";
const CLIENT: &str = "192.0.2.1:50000";

async fn start(toml: &str) -> Node {
    Node::start(Config::parse(toml).unwrap()).await.unwrap()
}

fn app(layer: RateLimitLayer) -> Router {
    Router::new().fallback("hello").layer(layer)
}

/// A node with the policy `api` and more configuration, and an application behind its layer.
async fn api(toml: &str) -> (Node, Router) {
    let node = start(&format!("{API}{toml}")).await;
    let app = app(node.layer());
    (node, app)
}

fn get(target: &str) -> request::Builder {
    from(CLIENT).uri(target)
}

fn from(peer: &str) -> request::Builder {
    Request::builder().extension(ConnectInfo(peer.parse::<SocketAddr>().unwrap()))
}

struct Reply {
    status: u16,
    headers: HeaderMap,
    body: String,
}

impl Reply {
    fn header(&self, name: &str) -> Option<&str> {
        Some(self.headers.get(name)?.to_str().unwrap())
    }

    fn remaining(&self) -> Option<u64> {
        Some(self.header("ratelimit-remaining")?.parse().unwrap())
    }

    fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

async fn send(app: &Router, request: request::Builder) -> Reply {
    send_body(app, request, Body::empty()).await
}

async fn send_body(app: &Router, request: request::Builder, body: Body) -> Reply {
    let response = app.clone().oneshot(request.body(body).unwrap()).await;
    let (head, body) = response.unwrap().into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
    Reply {
        status: head.status.as_u16(),
        headers: head.headers,
        body: String::from_utf8(body.into()).unwrap(),
    }
}

/// What `key` has spent of `policy`.
fn spent(node: &Node, policy: &str, key: &str) -> u64 {
    let decision = node.limiter(policy).unwrap().peek(key);
    decision.limit() - decision.remaining()
}
