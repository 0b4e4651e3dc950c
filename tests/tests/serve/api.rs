//! The HTTP API's decisions.

use std::io::Write;
use std::os::unix::net::{UnixListener, UnixStream};

use driftgate_tests::{Daemon, Reply, Signal, wait_until};
use serde_json::{Value, json};

use crate::support::*;

const POLICIES: &str = r#"
[[policy]]
name = "api"
limit = "5/day"
plans = { pro = "50/day" }

[[policy]]
name = "tokens"
limit = "1000/day"

[[policy]]
name = "jobs"
algorithm = "concurrency"
limit = "1"

[[policy]]
name = "brief-jobs"
algorithm = "concurrency"
limit = "1"
lease = "200ms"
"#;

fn ask(policy: &str, cost: u64) -> Value {
    json!({ "policy": policy, "key": "alice", "cost": cost })
}

fn remaining(node: &Daemon, policy: &str) -> Value {
    node.post("/v1/peek", &ask(policy, 0)).json()["remaining"].clone()
}

fn reservation(reply: Reply) -> Value {
    assert_eq!(reply.status, 200, "{reply:?}");
    json!({ "reservation": reply.json()["reservation"].as_str().unwrap() })
}

#[test]
fn a_check_is_allowed_until_the_quota_is_spent_and_then_says_when_to_retry() {
    let node = Lone::start(API);
    for left in (0..5).rev() {
        let reply = node.check("api", "alice");
        assert_eq!(reply.status, 200);
        assert_eq!(
            reply.header("ratelimit-remaining"),
            Some(&*left.to_string())
        );
        assert_eq!(reply.json()["remaining"], left);
    }
    let refused = node.check("api", "alice");
    assert_eq!(refused.status, 429);
    assert_eq!(
        refused.header("content-type"),
        Some("application/problem+json")
    );
    assert_eq!(
        refused.json()["retry_after"].to_string(),
        refused.header("retry-after").unwrap()
    );
    assert!(!refused.body.contains("alice"));
    assert_eq!(node.check("api", "bob").status, 200);
}

#[test]
fn an_array_is_charged_to_all_or_to_none() {
    let node = Lone::start(POLICIES);
    let both = json!([ask("tokens", 100), ask("api", 3)]);
    let allowed = node.post("/v1/check", &both).json();
    assert_eq!(
        (&allowed["policy"], &allowed["remaining"]),
        (&json!("api"), &json!(2))
    );
    assert_eq!(allowed["results"][0]["remaining"], 900);
    assert_eq!(
        node.post("/v1/check", &both).json()["violated-policies"],
        json!(["api"])
    );
    let with_unknown = json!([ask("tokens", 100), ask("nothing", 1)]);
    assert_eq!(node.post("/v1/check", &with_unknown).status, 404);
    assert_eq!(remaining(&node, "tokens"), 900);
}

#[test]
fn a_batch_decides_each_check_on_its_own_and_in_order() {
    let node = Lone::start(POLICIES);
    let checks = json!([
        ask("api", 4),
        ask("api", 4),
        ask("api", 6),
        ask("tokens", 1),
        ask("jobs", 1)
    ]);
    let results = node.post("/v1/batch", &checks).json()["results"].clone();
    let allowed: Vec<_> = results
        .as_array()
        .unwrap()
        .iter()
        .map(|one| one["allowed"] == true)
        .collect();
    assert_eq!(allowed, [true, false, false, true, true]);
    assert!(results[1]["retry_after"].is_u64() && results[2]["retry_after"].is_null());
    let permit = json!({ "reservation": results[4]["reservation"] });
    assert_eq!(node.post("/v1/release", &permit).status, 204);
}

#[test]
fn the_body_and_the_headers_agree_on_a_burst_above_the_count() {
    let node = Lone::start(&format!("{API}burst = 20\n"));
    let reply = node.check("api", "alice");
    for field in ["limit", "remaining", "reset"] {
        let header = reply.header(&format!("ratelimit-{field}"));
        assert_eq!(reply.json()[field].to_string(), header.unwrap());
    }
}

#[test]
fn a_peek_charges_nothing() {
    let node = Lone::start(POLICIES);
    assert_eq!(node.post("/v1/peek", &ask("api", 5)).status, 200);
    assert_eq!(node.post("/v1/check", &ask("api", 5)).status, 200);
    assert_eq!(node.post("/v1/peek", &ask("api", 1)).status, 429);
}

#[test]
fn a_plan_has_its_own_limit() {
    let node = Lone::start(POLICIES);
    let under = |plan| {
        node.post(
            "/v1/check",
            &json!({ "policy": "api", "key": "k", "plan": plan }),
        )
    };
    assert_eq!(under("pro").json()["remaining"], 49);
    assert_eq!(under("gold").json()["code"], "unknown_plan");
}

#[test]
fn a_reservation_is_settled_once_at_its_actual_cost() {
    let node = Lone::start(POLICIES);
    for (actual, left) in [(100, 900), (700, 200)] {
        let mut settlement = reservation(node.post("/v1/reserve", &ask("tokens", 500)));
        settlement["cost"] = actual.into();
        assert_eq!(node.post("/v1/settle", &settlement).status, 204);
        assert_eq!(node.post("/v1/settle", &settlement).status, 404);
        assert_eq!(remaining(&node, "tokens"), left);
    }
}

#[test]
fn a_settlement_with_the_wrong_number_of_costs_leaves_the_reservation_open() {
    let node = Lone::start(POLICIES);
    let mut settlement =
        reservation(node.post("/v1/reserve", &json!([ask("api", 1), ask("tokens", 500)])));
    settlement["cost"] = json!(40);
    assert_eq!(node.post("/v1/settle", &settlement).status, 400);
    settlement["cost"] = json!([1, 40]);
    assert_eq!(node.post("/v1/settle", &settlement).status, 204);
    assert_eq!(
        (remaining(&node, "api"), remaining(&node, "tokens")),
        (json!(4), json!(960))
    );
}

#[test]
fn a_refund_gives_tokens_back_but_never_more_than_the_burst() {
    let node = Lone::start(POLICIES);
    let reserved = reservation(node.post("/v1/reserve", &ask("tokens", 500)));
    assert_eq!(node.post("/v1/refund", &reserved).status, 204);
    assert_eq!(remaining(&node, "tokens"), 1000);

    node.post("/v1/check", &ask("tokens", 500));
    assert_eq!(node.post("/v1/refund", &ask("tokens", 200)).status, 204);
    assert!((699..=700).contains(&remaining(&node, "tokens").as_u64().unwrap()));
    node.post("/v1/refund", &ask("tokens", u64::MAX));
    assert!(remaining(&node, "tokens").as_u64().unwrap() <= 1000);
}

#[test]
fn a_permit_lasts_until_it_is_released_or_its_lease_ends() {
    let node = Lone::start(POLICIES);
    let permit = reservation(node.post("/v1/check", &json!([ask("jobs", 1), ask("api", 1)])));
    assert_eq!(
        node.check("jobs", "alice").json()["code"],
        "concurrency_limit_exceeded"
    );
    assert_eq!(node.post("/v1/release", &permit).status, 204);
    assert_eq!(remaining(&node, "jobs"), 1);
    assert_eq!(remaining(&node, "api"), 4);

    let lapsed = reservation(node.check("brief-jobs", "alice"));
    wait_until("the lease ends", || {
        metric(&node, "driftgate_reservations") == 0.0
    });
    assert_eq!(node.post("/v1/release", &lapsed).status, 404);
    assert_eq!(node.check("brief-jobs", "alice").status, 200);
}

#[test]
fn a_body_is_read_as_people_send_it() {
    let node = Lone::start(API);
    for (body, left) in [
        (
            "\u{feff}{\r\n  \"key\": \"é\",\r\n  \"policy\": \"api\"\r\n}\r\n",
            4,
        ),
        (r#" [{"policy": "api", "key": "\u00e9", "cost": null}]"#, 3),
        (r#"{"policy": "api", "key": "é", "cost": 2.0}"#, 1),
    ] {
        let reply = request("POST", &(node.url() + "/v1/check"), &[], body);
        assert_eq!(reply.json()["remaining"], left, "{body}");
    }
}

#[test]
fn a_check_token_guards_every_call_that_reads_or_changes_a_quota() {
    let mut node = Lone::prepare(&format!("[serve]\ncheck_token_file = \"token\"\n{API}"));
    node.write("token", &format!("{CHECK_TOKEN}\r\n"));
    node.start();
    let body = ask("api", 1).to_string();
    let post =
        |path: &str, headers: &[_]| request("POST", &(node.url() + path), headers, &body).status;
    for call in [
        "check",
        "peek",
        "reserve",
        "settle",
        "refund",
        "release",
        "batch",
        "forward-auth",
    ] {
        assert_eq!(post(&format!("/v1/{call}"), &[]), 401, "{call}");
    }
    let bearer = format!("bearer {CHECK_TOKEN}");
    assert_eq!(
        post(
            "/v1/check",
            &[("authorization", &bearer[..bearer.len() - 1])]
        ),
        401
    );
    assert_eq!(post("/v1/check", &[("authorization", &bearer)]), 200);
    assert_eq!(post("/v1/check", &[("driftgate-token", CHECK_TOKEN)]), 200);
    assert_eq!(
        post("/v1/operator/reset", &[("authorization", &bearer)]),
        403
    );
}

#[test]
fn forward_auth_needs_to_be_told_the_request_and_the_client() {
    let node = Lone::start(API);
    let told = [
        ("x-forwarded-method", "GET"),
        ("x-forwarded-uri", "/"),
        ("x-forwarded-for", "192.0.2.1"),
    ];
    let url = node.url() + "/v1/forward-auth?policy=other&cost=0";
    assert_eq!(
        request("GET", &url, &told, "").header("ratelimit-remaining"),
        Some("4")
    );
    for missing in 0..told.len() {
        let mut headers = told.to_vec();
        let (name, _) = headers.remove(missing);
        let reply = request("GET", &url, &headers, "");
        assert!(
            reply.status == 400 && reply.body.contains(name),
            "{reply:?}"
        );
    }
}

#[test]
fn a_unix_socket_serves_the_api_and_replaces_only_a_dead_socket() {
    let mut node = Lone::prepare(&format!("[serve]\nsocket = \"api.sock\"\n{API}"));
    let socket = node.directory.path().join("api.sock");
    let config = node.config_path().to_owned();
    let serve = || run(driftgate(&["serve", "--config"]).arg(&config));

    node.write("api.sock", "somebody's file");
    assert!(serve().stderr.contains("api.sock"));
    std::fs::remove_file(&socket).expect("the file is left alone");
    let live = UnixListener::bind(&socket).unwrap();
    assert_eq!(serve().code, 2);
    drop(live);

    node.start();
    let mut stream = UnixStream::connect(&socket).unwrap();
    let body = ask("api", 2).to_string();
    let head = format!(
        "POST /v1/check HTTP/1.0\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    stream.write_all((head + &body).as_bytes()).unwrap();
    assert!(until_closed(stream).contains(r#""remaining":3"#));
    assert!(succeed(driftgate(&["status", "--socket"]).arg(&socket)).contains("is ready"));
    assert!(node.terminate().success() && !socket.exists());
}

#[test]
fn sigterm_turns_readiness_off_first_and_lets_requests_under_way_finish() {
    let mut node = Lone::start(&format!("[serve]\ndrain = \"1h\"\n{API}"));
    node.signal(Signal::TERM);
    wait_until("the node is draining", || !node.is_ready());
    assert_eq!(node.check("api", "alice").status, 200);
    assert!(node.terminate().success(), "a second signal ends the wait");

    let mut node = Lone::start(API);
    let body = ask("api", 1).to_string();
    let head = format!(
        "POST /v1/check HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    let mut stream = send_raw(node.http, head.as_bytes());
    stream.peek(&mut [0]).expect("100 Continue");
    node.signal(Signal::TERM);
    wait_until("the port is closed", || {
        std::net::TcpStream::connect(node.http).is_err()
    });
    stream.write_all(body.as_bytes()).unwrap();
    assert!(until_closed(stream).contains("200 OK"));
    assert!(node.wait_for_exit().success());
}
