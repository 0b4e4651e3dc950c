//! Slow, oversized and malformed requests are refused, and good ones are still served.

use std::io::Write;

use driftgate_tests::wait_until;
use serde_json::json;

use crate::support::*;

#[test]
fn a_malformed_body_gets_a_4xx_that_names_the_cause_and_charges_nothing() {
    let node = Lone::start(API);
    let one = r#"{"policy":"api","key":"k"}"#;
    for (body, status, named) in [
        (String::new(), 400, "EOF"),
        ("policy=api&key=k".into(), 400, "line 1"),
        ("null".into(), 400, "policy"),
        ("[]".into(), 400, "no checks"),
        ("[".repeat(100_000), 400, "JSON"),
        (format!("{one}{one}"), 400, "trailing"),
        (r#"{"policy":"api"}"#.into(), 400, "key"),
        (r#"{"policy":"api","key":""}"#.into(), 400, "key"),
        (r#"{"policy":"api","key":"k","cots":2}"#.into(), 400, "cots"),
        (
            r#"{"policy":"api","key":"k","cost":-1}"#.into(),
            400,
            "cost",
        ),
        (
            r#"{"policy":"api","key":"k","cost":1.5}"#.into(),
            400,
            "cost",
        ),
        (
            r#"{"policy":"api","key":"k","cost":1,"cost":0}"#.into(),
            400,
            "cost",
        ),
        (
            json!({ "policy": "api", "key": "k".repeat(4097) }).to_string(),
            400,
            "4096",
        ),
        (r#"{"policy":"apj","key":"k"}"#.into(), 404, "apj"),
        (format!("[{}]", [one; 65].join(",")), 413, "64"),
    ] {
        let reply = request("POST", &(node.url() + "/v1/check"), &[], &body);
        assert!(
            reply.status == status && reply.body.contains(named),
            "{body:.80}: {reply:?}"
        );
    }
    assert_eq!(node.get("/v1/check").header("allow"), Some("POST"));
    assert_eq!(node.check("api", "k").json()["remaining"], 4);
}

#[test]
fn the_largest_cost_never_fits() {
    let node = Lone::start(API);
    let reply = node.post(
        "/v1/check",
        &json!({ "policy": "api", "key": "k", "cost": u64::MAX }),
    );
    assert_eq!((reply.status, reply.header("retry-after")), (429, None));
}

#[test]
fn an_oversized_request_is_refused_before_it_has_all_arrived() {
    let node = Lone::start(API);
    let post = "POST /v1/check HTTP/1.1\r\n";
    let mebibyte = "x".repeat(1 << 20);
    for (bytes, status) in [
        (format!("{post}content-length: 9000000000\r\n\r\n"), "413"),
        (
            format!("{post}transfer-encoding: chunked\r\n\r\nffffff\r\n{mebibyte}x"),
            "413",
        ),
        (format!("{post}cookie: {}", &mebibyte[..64 << 10]), "431"),
        ("\x16\x03\x01 not HTTP at all\r\n\r\n".into(), "400"),
    ] {
        let answer = until_closed(send_raw(node.http, bytes.as_bytes()));
        assert!(
            answer.starts_with(&format!("HTTP/1.1 {status}")),
            "{bytes:.80}: {answer}"
        );
    }
    assert_eq!(node.check("api", "k").status, 200);
}

#[test]
fn slow_callers_are_cut_off_while_an_idle_one_is_kept() {
    let node = Lone::start(API);
    let healthz = "GET /healthz HTTP/1.1\r\n\r\n";
    let mut idle = send_raw(node.http, healthz.as_bytes());
    let silent = send_raw(node.http, b"");
    let slow_body = send_raw(
        node.http,
        b"POST /v1/check HTTP/1.1\r\ncontent-length: 9\r\n\r\n{",
    );
    let mut dripping = send_raw(node.http, healthz.as_bytes());
    dripping.peek(&mut [0]).unwrap();
    dripping.write_all(b"GET /healthz HTTP/1.1\r\nx: ").unwrap();

    assert_eq!(node.check("api", "k").status, 200);
    wait_until("a head that never ends is cut off", || {
        dripping.write_all(b"x").is_err()
    });
    assert_eq!(until_closed(silent), "");
    assert!(until_closed(slow_body).starts_with("HTTP/1.1 408"));
    idle.write_all(b"GET /healthz HTTP/1.1\r\nconnection: close\r\n\r\n")
        .unwrap();
    assert_eq!(until_closed(idle).matches("200 OK").count(), 2);
    assert_eq!(
        metric(&node, r#"driftgate_requests_rejected_total{reason="slow"}"#),
        3.0
    );
}

#[test]
fn a_connection_over_the_limit_is_turned_away_until_another_closes() {
    let node = Lone::start(&format!("[serve]\nmax_connections = 2\n{API}"));
    let second = send_raw(node.http, b"GET /healthz HTTP/1.1\r\n\r\n");
    assert!(until_closed(send_raw(node.http, b"")).starts_with("HTTP/1.1 503"));
    assert_eq!(
        node.check("api", "k").status,
        200,
        "on the connection that it had"
    );
    drop(second);
    wait_until("there is room again", || {
        try_request("GET", &(node.url() + "/healthz"), &[], "")
            .is_ok_and(|reply| reply.status == 200)
    });
}

#[test]
fn a_reservation_over_the_limit_is_refused_and_not_charged() {
    let node = Lone::start(&format!("[serve]\nmax_reservations = 1\n{API}"));
    let ask = json!({ "policy": "api", "key": "k" });
    let first = node.post("/v1/reserve", &ask).json();
    let second = node.post("/v1/reserve", &ask);
    assert_eq!(
        (second.status, &second.json()["code"]),
        (503, &json!("overloaded"))
    );
    node.post(
        "/v1/release",
        &json!({ "reservation": first["reservation"] }),
    );
    assert_eq!(node.post("/v1/reserve", &ask).json()["remaining"], 3);
}
