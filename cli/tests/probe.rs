//! `driftgate probe` passes a server that keeps the contract, and finds each way of breaking it.

use std::process::Output;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;
use serde_json::{Value, json};

/// Serves two requests, then none for `blocked`, and says `retry_after`. `fault` edits responses.
async fn serve(blocked: Duration, retry_after: u64, fault: fn(&mut Response)) -> String {
    let state = Arc::new(Mutex::new((0u64, Instant::now())));
    let handler = move || async move {
        let (count, emptied) = &mut *state.lock().unwrap();
        *count += 1;
        if *count == 3 {
            *emptied = Instant::now();
        }
        let remaining = 2u64.saturating_sub(*count);
        let response = Response::builder()
            .header("ratelimit-limit", 2)
            .header("ratelimit-remaining", remaining)
            .header("ratelimit-reset", 1)
            .header("ratelimit", format!(r#""api";r={remaining};t=1"#))
            .header("ratelimit-policy", r#""api";q=2;w=1"#);
        let mut response = if *count == 3 || (*count > 3 && emptied.elapsed() < blocked) {
            let problem = json!({
                "type": "about:blank", "title": "Quota exceeded", "status": 429,
                "code": "rate_limit_exceeded", "retryable": true, "retry_after": retry_after,
            });
            response
                .status(429)
                .header("retry-after", retry_after)
                .header("cache-control", "no-store")
                .header("content-type", "application/problem+json")
                .body(Body::from(problem.to_string()))
        } else {
            response.body(Body::empty())
        }
        .unwrap();
        fault(&mut response);
        response
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::routing::any(handler)).into_future());
    url
}

async fn probe(arguments: &[&str]) -> Output {
    let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_driftgate"));
    command.arg("probe").args(arguments).env("NO_PROXY", "*");
    command.output().await.unwrap()
}

/// Each failed check, as `name: detail`.
async fn failures(arguments: &[&str]) -> Vec<String> {
    let output = probe(&[arguments, &["--json"]].concat()).await;
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let checks = report["checks"].as_array().unwrap().iter();
    let text = |check: &Value, member| check[member].as_str().unwrap().to_owned();
    let failures: Vec<_> = checks
        .filter(|check| check["result"] == "fail")
        .map(|check| format!("{}: {}", text(check, "name"), text(check, "detail")))
        .collect();
    assert_eq!(output.status.code(), Some(i32::from(!failures.is_empty())));
    failures
}

fn set(response: &mut Response, name: &'static str, value: &'static str) {
    response
        .headers_mut()
        .insert(name, HeaderValue::from_static(value));
}

#[tokio::test]
async fn an_honest_server_passes_in_a_few_requests() {
    let url = serve(Duration::from_millis(900), 1, |_| {}).await;
    let output = probe(&[&url]).await;
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{text}");
    assert!(
        text.ends_with("10 passed, 0 failed, 0 skipped; sent 4 of at most 30 requests\n"),
        "{text}"
    );
}

#[tokio::test]
async fn each_fault_in_a_response_is_named() {
    type Fault = fn(&mut Response);
    let faults: [(&str, Fault); 12] = [
        ("three-field: RateLimit-Reset is missing", |r| {
            drop(r.headers_mut().remove("ratelimit-reset"))
        }),
        (
            "structured: RateLimit is stripped from allowed responses",
            |r| {
                if r.status() == 200 {
                    r.headers_mut().remove("ratelimit");
                }
            },
        ),
        ("structured: malformed", |r| {
            set(r, "ratelimit", "\"api;r=1")
        }),
        ("consistent: response 1: one dialect", |r| {
            set(r, "ratelimit-remaining", "2")
        }),
        (
            "consistent: response 1: RateLimit-Limit is sent twice",
            |r| {
                r.headers_mut().append("ratelimit-limit", 2.into());
            },
        ),
        ("date: Date is skewed", |r| {
            set(r, "date", "Sun, 06 Nov 1994 08:49:37 GMT")
        }),
        ("status: request 3 got 500", |r| {
            if r.status() == 429 {
                *r.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
            }
        }),
        ("retry-after: Retry-After is missing", |r| {
            drop(r.headers_mut().remove("retry-after"))
        }),
        ("retry-after: \"0.3\" is neither", |r| {
            set(r, "retry-after", "0.3")
        }),
        ("no-store:", |r| {
            drop(r.headers_mut().remove("cache-control"))
        }),
        ("problem-body: the body lacks", |r| {
            *r.body_mut() = Body::from("<html>")
        }),
        ("problem-body: the body says to retry after 1 s", |r| {
            set(r, "retry-after", "2")
        }),
    ];
    for (expected, fault) in faults {
        let url = serve(Duration::ZERO, 1, fault).await;
        let found = failures(&[&url, "--max-wait", "0s"]).await;
        assert!(
            found.iter().any(|failure| failure.starts_with(expected)),
            "{expected}: {found:?}"
        );
    }
}

#[tokio::test]
async fn a_retry_after_that_is_too_short_is_found() {
    let found = failures(&[&serve(Duration::from_secs(600), 1, |_| {}).await]).await;
    assert!(
        matches!(&found[..], [only] if only.contains("too short")),
        "{found:?}"
    );
}

#[tokio::test]
async fn a_retry_after_that_is_too_long_is_found() {
    let found = failures(&[&serve(Duration::ZERO, 12, |_| {}).await]).await;
    assert!(
        matches!(&found[..], [only] if only.contains("too long")),
        "{found:?}"
    );
}

#[tokio::test]
async fn it_keeps_to_its_number_of_requests() {
    let url = serve(Duration::ZERO, 1, |r| *r.status_mut() = StatusCode::OK).await;
    let output = probe(&[&url, "--max-requests", "7"]).await;
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains("none of 5 requests was refused"), "{text}");
}

#[tokio::test]
async fn an_endpoint_that_does_not_answer_is_bad_input() {
    let closed = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let output = probe(&[&format!("http://{closed}/?token=hunter2")]).await;
    let error = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(
        error.contains("request 1 got no answer") && !error.contains("hunter2"),
        "{error}"
    );
}
