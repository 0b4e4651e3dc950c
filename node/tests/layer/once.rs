//! A request is charged once, through several tiers or in several tries.

use driftgate::http::{Rule, STAMP_HEADER};

use super::*;

const PROXY: &str = "10.0.0.1:1";
const RULE: &str = "[[rule]]\npolicy = 'api'\nkey = 'header:x-api-key'\n";

/// A tier that answers with the stamp that it would pass on.
fn tier(layer: RateLimitLayer) -> Router {
    let echo = async |headers: HeaderMap| {
        headers
            .get(STAMP_HEADER)
            .map(|stamp| stamp.as_bytes().to_vec())
            .unwrap_or_default()
    };
    Router::new().fallback(echo).layer(layer)
}

async fn stamping(role: &str) -> Node {
    start(&format!(
        "{API}{RULE}[http]\nstamp = '{role}'\ntrusted_proxies = ['10.0.0.1']"
    ))
    .await
}

fn alice(peer: &str, stamp: &str) -> request::Builder {
    from(peer)
        .uri("/orders?page=1")
        .header("x-api-key", "alice")
        .header(STAMP_HEADER, stamp)
}

#[tokio::test]
async fn three_tiers_charge_a_request_once() {
    let node = stamping("relay").await;
    let tier = tier(node.layer());
    let edge = send(&tier, alice(CLIENT, "")).await;
    let gateway = send(&tier, alice(PROXY, &edge.body)).await;
    let application = send(&tier, alice(PROXY, &gateway.body)).await;
    assert_eq!((application.status, spent(&node, "api", "alice")), (200, 1));
    // The tier that charges reports the quota, so a proxy never passes on two copies.
    assert_eq!((edge.remaining(), gateway.remaining()), (Some(9), None));
}

#[tokio::test]
async fn a_stamp_is_good_for_nothing_else() {
    type Misuse = fn(&str) -> request::Builder;
    let misuses: [(&str, Misuse); 6] = [
        ("from the client", |stamp| alice(CLIENT, stamp)),
        ("another path", |stamp| {
            alice(PROXY, stamp).uri("/admin?page=1")
        }),
        ("another query", |stamp| {
            alice(PROXY, stamp).uri("/orders?page=2")
        }),
        ("another method", |stamp| {
            alice(PROXY, stamp).method("DELETE")
        }),
        ("altered", |stamp| alice(PROXY, &stamp[1..])),
        ("another key", |stamp| {
            from(PROXY)
                .uri("/orders?page=1")
                .header("x-api-key", "bob")
                .header(STAMP_HEADER, stamp)
        }),
    ];
    for (name, misuse) in misuses {
        let node = stamping("relay").await;
        let tier = tier(node.layer());
        let stamp = send(&tier, alice(CLIENT, "")).await.body;
        send(&tier, misuse(&stamp)).await;
        assert_eq!(
            spent(&node, "api", "alice") + spent(&node, "api", "bob"),
            2,
            "{name}"
        );
    }
}

#[tokio::test]
async fn a_stamp_is_believed_once_and_never_by_the_first_tier() {
    let (edge, inner) = (stamping("issue").await, stamping("accept").await);
    let (edge_tier, inner_tier) = (tier(edge.layer()), tier(inner.layer()));
    let stamp = send(&edge_tier, alice(PROXY, "")).await.body;
    for _ in 0..3 {
        send(&edge_tier, alice(PROXY, &stamp)).await;
        send(&inner_tier, alice(PROXY, &stamp)).await;
    }
    assert_eq!(
        (spent(&edge, "api", "alice"), spent(&inner, "api", "alice")),
        (4, 2)
    );
}

#[tokio::test]
async fn a_later_tier_charges_what_the_request_costs_beyond_its_stamp() {
    let node = stamping("relay").await;
    let dearer = Rule::new("api")
        .path("/orders")
        .key("header:x-api-key")
        .cost(4);
    let stamp = send(&tier(node.layer()), alice(CLIENT, "")).await.body;
    send(
        &tier(node.layer().with_rules([dearer]).unwrap()),
        alice(PROXY, &stamp),
    )
    .await;
    assert_eq!(spent(&node, "api", "alice"), 4);
}

fn order(idempotency_key: &str) -> request::Builder {
    let request = get("/orders").method("POST").header("x-api-key", "alice");
    request.header("idempotency-key", idempotency_key)
}

#[tokio::test]
async fn an_idempotency_key_buys_a_bounded_number_of_retries() {
    let (_, app) = api(&format!("{RULE}free_retries = 2")).await;
    let mut remaining = Vec::new();
    for _ in 0..20 {
        let reply = send(&app, order("k1")).await;
        remaining.extend(reply.remaining().filter(|_| reply.status == 200));
    }
    assert_eq!(remaining, [9, 9, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]);
}

#[tokio::test]
async fn only_a_retry_of_the_same_admitted_request_is_free() {
    let (node, app) = api(&format!("{RULE}free_retries = 2\nbytes_per_token = 1")).await;
    send(&app, order("k1")).await;
    send(&app, order("k2")).await;
    send(&app, order("k1").uri("/refunds")).await;
    send_body(&app, order("k1"), "bigger!".into()).await;
    assert_eq!(spent(&node, "api", "alice"), 10);
    for _ in 0..2 {
        assert_eq!(send(&app, order("refused")).await.status, 429);
        assert_eq!(send(&app, order("k2")).await.status, 200);
    }
}

#[tokio::test]
async fn by_default_an_idempotency_key_changes_nothing() {
    let (_, app) = api(RULE).await;
    send(&app, order("k1")).await;
    assert_eq!(send(&app, order("k1")).await.remaining(), Some(8));
}
