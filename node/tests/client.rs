//! The client middleware against scripted servers, in virtual time.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use driftgate::client::{Pace, Retry};
use http::Extensions;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Middleware, Next};
use tokio::time::Instant;

const URL: &str = "http://127.0.0.1/items";
const ROUND_TRIP: Duration = Duration::from_millis(10);

type Reply = http::Response<&'static str>;
/// Given the number of earlier requests and the seconds since the start.
type Script = Box<dyn FnMut(usize, f64) -> Reply + Send>;

/// Stands at the end of the chain in place of the network.
struct Server {
    start: Instant,
    script: Mutex<Script>,
    arrivals: Mutex<Vec<f64>>,
}

#[async_trait::async_trait]
impl Middleware for Server {
    async fn handle(
        &self,
        _: reqwest::Request,
        _: &mut Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        let now = self.start.elapsed().as_secs_f64();
        let reply = (self.script.lock().unwrap())(self.arrivals().len(), now);
        self.arrivals.lock().unwrap().push(now);
        tokio::time::sleep(ROUND_TRIP).await;
        Ok(reply.into())
    }
}

impl Server {
    fn arrivals(&self) -> Vec<f64> {
        self.arrivals.lock().unwrap().clone()
    }
}

fn connect(
    middleware: impl Middleware,
    script: impl FnMut(usize, f64) -> Reply + Send + 'static,
) -> (ClientWithMiddleware, Arc<Server>) {
    let server = Arc::new(Server {
        start: Instant::now(),
        script: Mutex::new(Box::new(script)),
        arrivals: Mutex::default(),
    });
    let client = ClientBuilder::new(reqwest::Client::new()).with(middleware);
    (client.with_arc(server.clone()).build(), server)
}

fn reply(status: u16, headers: &[(&str, &str)], body: &'static str) -> Reply {
    let mut reply = http::Response::builder().status(status);
    for (name, value) in headers {
        reply = reply.header(*name, *value);
    }
    reply.body(body).unwrap()
}

fn refuse_once(headers: &'static [(&str, &str)]) -> impl FnMut(usize, f64) -> Reply {
    move |earlier, _| reply(if earlier == 0 { 429 } else { 200 }, headers, "")
}

#[tokio::test(start_paused = true)]
async fn a_retry_waits_for_retry_after_in_seconds_or_as_a_date() {
    for headers in [
        &[("retry-after", "45")][..],
        &[
            ("date", "Sun, 06 Nov 1994 08:49:00 GMT"),
            ("retry-after", "Sun, 06 Nov 1994 08:49:45 GMT"),
        ],
    ] {
        let (client, server) = connect(Retry::default(), refuse_once(headers));
        assert_eq!(client.get(URL).send().await.unwrap().status(), 200);
        let arrivals = server.arrivals();
        assert!(matches!(arrivals[..], [_, 45.0..45.1]), "{arrivals:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn without_advice_it_backs_off_and_then_gives_up() {
    let (client, server) = connect(Retry::default(), |_, _| reply(503, &[], ""));
    assert_eq!(client.get(URL).send().await.unwrap().status(), 503);
    let arrivals = server.arrivals();
    assert_eq!(arrivals.len(), 6);
    for (pair, ceiling) in arrivals.windows(2).zip([1.0, 2.0, 4.0, 8.0, 16.0]) {
        assert!(pair[1] - pair[0] < ceiling + 0.1, "{arrivals:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_post_is_retried_only_with_an_idempotency_key() {
    let (client, _) = connect(Retry::default(), refuse_once(&[]));
    assert_eq!(
        client.post(URL).body("x").send().await.unwrap().status(),
        429
    );

    let (client, _) = connect(Retry::default(), refuse_once(&[]));
    let request = client.post(URL).header("idempotency-key", "1").body("x");
    assert_eq!(request.send().await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_is_final_comes_back_whole_at_once() {
    const BODY: &str = r#"{"retryable":false}"#;
    let json = &[("content-type", "application/problem+json")];
    let (client, server) = connect(Retry::default(), |_, _| reply(429, json, BODY));
    let response = client.get(URL).send().await.unwrap();
    assert_eq!(server.arrivals().len(), 1);
    assert_eq!(response.status(), 429);
    assert_eq!(response.headers()["content-type"], json[0].1);
    assert_eq!(response.text().await.unwrap(), BODY);
}

#[tokio::test(start_paused = true)]
async fn a_wait_past_the_deadline_is_not_begun() {
    let retry = Retry::default().deadline(Duration::from_secs(10));
    let (client, server) = connect(retry, |_, _| reply(429, &[("retry-after", "4")], "later"));
    let response = client.get(URL).send().await.unwrap();
    assert_eq!(server.arrivals().len(), 3);
    assert!(server.start.elapsed() < Duration::from_secs(9));
    assert_eq!(response.text().await.unwrap(), "later");
}

#[tokio::test(start_paused = true)]
async fn an_outage_adds_no_more_load_than_the_budget() {
    let (client, server) = connect(Retry::default().budget(0.25, 10), |_, _| {
        reply(503, &[], "")
    });
    for _ in 0..200 {
        assert_eq!(client.get(URL).send().await.unwrap().status(), 503);
    }
    let retries = server.arrivals().len() - 200;
    assert!((50..=60).contains(&retries), "{retries}");
}

#[tokio::test(start_paused = true)]
async fn a_refused_connection_is_retried() {
    let closed = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let inner = reqwest::Client::builder().no_proxy().build().unwrap();
    let retry = Retry::default().backoff(Duration::from_secs(10), Duration::from_secs(10));
    let client = ClientBuilder::new(inner).with(retry).build();
    let start = Instant::now();
    let error = client
        .get(format!("http://{closed}"))
        .send()
        .await
        .unwrap_err();
    assert!(error.is_connect());
    assert!(start.elapsed() > Duration::from_secs(1), "it backed off");
}

/// Five requests in each window of ten seconds.
fn fixed_window() -> impl FnMut(usize, f64) -> Reply {
    let (mut window, mut used) = (0, 0u64);
    move |_, now| {
        if now as u64 / 10 != window {
            (window, used) = (now as u64 / 10, 0);
        }
        used += 1;
        let (remaining, reset) = (5u64.saturating_sub(used), 10 - now as u64 % 10);
        let quota = format!(r#""api";r={remaining};t={reset}"#);
        reply(
            if used <= 5 { 200 } else { 429 },
            &[("ratelimit", &quota)],
            "",
        )
    }
}

async fn refusals_of_twenty_at_once(client: &ClientWithMiddleware) -> usize {
    let requests: tokio::task::JoinSet<_> = (0..20).map(|_| client.get(URL).send()).collect();
    let responses = requests.join_all().await.into_iter().map(Result::unwrap);
    responses
        .filter(|response| response.status() == 429)
        .count()
}

#[tokio::test(start_paused = true)]
async fn a_paced_client_uses_the_whole_quota_and_is_never_refused() {
    let (unpaced, _) = connect(Retry::default().max_retries(0), fixed_window());
    assert_eq!(refusals_of_twenty_at_once(&unpaced).await, 15);

    let (paced, server) = connect(Pace::default(), fixed_window());
    assert_eq!(refusals_of_twenty_at_once(&paced).await, 0);
    assert!(server.start.elapsed() < Duration::from_secs(32));
}

#[tokio::test(start_paused = true)]
async fn pacing_does_not_hold_up_a_server_without_quotas_or_wait_for_ever() {
    for headers in [&[][..], &[("ratelimit", r#""daily";r=0;t=80000"#)]] {
        let (client, server) = connect(Pace::default(), move |_, _| reply(200, headers, ""));
        assert_eq!(refusals_of_twenty_at_once(&client).await, 0);
        assert!(server.start.elapsed() < ROUND_TRIP * 3);
    }
}
