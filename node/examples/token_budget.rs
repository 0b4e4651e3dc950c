//! An LLM-style API with a limit on requests and a budget of tokens, and a client that obeys both.
//!
//! A completion's length is known only afterwards, so the layer reserves the most that a request
//! may use, and the handler settles what it did use.
//!
//! Run `cargo run -p driftgate --example token_budget --features client`.

use std::error::Error;
use std::net::SocketAddr;
use std::time::Instant;

use axum::Router;
use axum::routing::post;
use driftgate::client::Retry;
use driftgate::http::{RequestHead, Reservation, Rule};
use driftgate::{Config, Node};
use tokio::net::TcpListener;

const LIMITS: &str = r#"
[[policy]]
name = "requests"
limit = "60/min"

[[policy]]
name = "tokens"
limit = "12000/min"
burst = 1000
"#;

const MAX_COMPLETION_TOKENS: u64 = 500;
const BYTES_PER_TOKEN: u64 = 4;
const MAX_PROMPT_BYTES: u64 = 2000;

fn estimate(request: &RequestHead<'_>) -> u64 {
    request.body_size().unwrap_or(MAX_PROMPT_BYTES) / BYTES_PER_TOKEN + MAX_COMPLETION_TOKENS
}

/// Stands in for a model, whose answer here is ten times as long as the prompt.
async fn complete(reservation: Reservation, prompt: String) -> String {
    let prompt_tokens = prompt.len() as u64 / BYTES_PER_TOKEN;
    let used = prompt_tokens + (10 * prompt_tokens).min(MAX_COMPLETION_TOKENS);
    reservation.settle(used);
    format!("used {used} tokens")
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let node = Node::start(Config::parse(LIMITS)?).await?;
    let layer = node.layer().with_rules([
        Rule::new("requests").key("bearer"),
        Rule::new("tokens")
            .key("bearer")
            .cost_with(estimate)
            .reserve(),
    ])?;
    let app = Router::new()
        .route("/complete", post(complete))
        .layer(layer);
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/complete", listener.local_addr()?);
    let service = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, service).into_future());

    let client = reqwest::Client::builder().no_proxy().build()?;
    let client = reqwest_middleware::ClientBuilder::new(client)
        .with(Retry::default())
        .build();
    let (tokens, start) = (node.limiter("tokens")?, Instant::now());
    // The budget runs out, and the client waits for it. The last prompt can never fit.
    for (number, prompt_bytes) in [40, 40, 160, 160, 160, 4000].into_iter().enumerate() {
        let request = client
            .post(&url)
            .bearer_auth("alice")
            .header("Idempotency-Key", number);
        let response = request.body("x".repeat(prompt_bytes)).send().await?;
        println!(
            "{:4.1} s  {}  {:4} tokens left  {}",
            start.elapsed().as_secs_f64(),
            response.status().as_u16(),
            tokens.peek("alice").remaining(),
            response.text().await?,
        );
    }
    Ok(())
}
