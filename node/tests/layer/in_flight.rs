//! Permits, shedding, and requests that wait.

use std::time::Duration;

use super::*;

const ONE_AT_A_TIME: &str = "[[policy]]\nname = 'slots'\nlimit = '1'\nalgorithm = 'concurrency'\n";

/// A response whose body has not been read.
async fn begin(app: &Router) -> Body {
    let response = app
        .clone()
        .oneshot(get("/").body(Body::empty()).unwrap())
        .await
        .unwrap();
    assert_eq!(response.status(), 200);
    response.into_body()
}

#[tokio::test]
async fn a_permit_lasts_until_the_body_ends_or_is_dropped() {
    let app = app(start(ONE_AT_A_TIME).await.layer());
    let mut streaming = begin(&app).await;
    let reply = send(&app, get("/")).await;
    assert_eq!(
        (reply.status, reply.json()["code"].as_str()),
        (429, Some("concurrency_limit_exceeded"))
    );
    assert_eq!(
        reply.header("ratelimit-policy"),
        Some(r#""slots";q=1;qu="concurrent-requests""#)
    );

    let frame = std::future::poll_fn(|cx| {
        http_body::Body::poll_frame(std::pin::Pin::new(&mut streaming), cx)
    });
    assert!(frame.await.is_some());
    let abandoned = begin(&app).await;
    assert_eq!(send(&app, get("/")).await.status, 429);
    drop(abandoned);
    assert_eq!(send(&app, get("/")).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_request_frees_its_permit() {
    let node = start(ONE_AT_A_TIME).await;
    let stuck = Router::new()
        .fallback(std::future::pending::<()>)
        .layer(node.layer());
    let request = tokio::time::timeout(Duration::from_secs(1), send(&stuck, get("/")));
    assert!(request.await.is_err());
    assert_eq!(send(&app(node.layer()), get("/")).await.status, 200);
}

#[tokio::test]
async fn an_overloaded_server_answers_503_and_charges_nothing() {
    let (_, app) = api("[http]\nmax_in_flight = 2").await;
    let in_flight = (begin(&app).await, begin(&app).await);
    let reply = send(&app, get("/")).await;
    assert_eq!((reply.status, reply.remaining()), (503, Some(8)));
    assert_eq!(
        (
            reply.json()["code"].as_str(),
            reply.json()["retryable"].as_bool()
        ),
        (Some("overloaded"), Some(true))
    );
    assert!(reply.header("retry-after").is_some());
    drop(in_flight);
    assert_eq!(send(&app, get("/")).await.remaining(), Some(7));
}

#[tokio::test]
async fn the_application_can_say_when_to_shed() {
    let app = app(start(API)
        .await
        .layer()
        .shed_when(|request| request.path() == "/report"));
    assert_eq!(send(&app, get("/report")).await.status, 503);
    assert_eq!(send(&app, get("/")).await.remaining(), Some(9));
}

#[tokio::test(start_paused = true)]
async fn a_leaky_bucket_holds_requests_back() {
    let (_, app) = api("algorithm = 'leaky-bucket'").await;
    let start = tokio::time::Instant::now();
    assert_eq!(send(&app, get("/")).await.remaining(), Some(9));
    assert_eq!(start.elapsed(), Duration::ZERO);
    assert_eq!(send(&app, get("/")).await.remaining(), Some(8));
    assert!(
        (8500..=8640).contains(&start.elapsed().as_secs()),
        "{:?}",
        start.elapsed()
    );
}
