//! Sends the probe's requests and records what comes back.

use std::time::{Duration, SystemTime};

use anyhow::Context;
use driftgate::client::Advice;
use reqwest::header::HeaderMap;
use reqwest::{Client, Method, RequestBuilder, StatusCode, redirect};
use tokio::time::Instant;

use super::Args;

const TIMEOUT: Duration = Duration::from_secs(15);

/// Only this much of a refusal's body is read.
const MAX_BODY_BYTES: usize = 64 * 1024;

/// The request that is probed with, and how often it has been sent.
pub struct Endpoint {
    request: RequestBuilder,
    is_head: bool,
    sent: u32,
}

/// One request's response.
pub struct Exchange {
    /// Counts from 1.
    pub number: u32,
    pub started: Instant,
    pub answered: Instant,
    /// This machine's wall clock at `answered`.
    pub local_time: SystemTime,
    /// Whether the request was a HEAD, whose response has no body.
    pub to_head: bool,
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub advice: Advice,
    /// Empty unless the response is a refusal.
    pub body: Vec<u8>,
}

impl Endpoint {
    pub fn new(args: &Args) -> anyhow::Result<Self> {
        anyhow::ensure!(
            matches!(args.url.scheme(), "http" | "https"),
            "the URL must start with http:// or https://"
        );
        // A redirect would be a request that is not counted, to an endpoint that was not named.
        let client = Client::builder()
            .redirect(redirect::Policy::none())
            .user_agent(concat!("driftgate-probe/", env!("CARGO_PKG_VERSION")))
            .timeout(TIMEOUT)
            .build()?;
        let usual = if args.data.is_some() {
            Method::POST
        } else {
            Method::GET
        };
        let mut request = client
            .request(args.method.clone().unwrap_or(usual), args.url.clone())
            .headers(args.headers.iter().cloned().collect());
        if let Some(data) = &args.data {
            request = request.body(data.clone());
        }
        Ok(Self {
            request,
            is_head: args.method == Some(Method::HEAD),
            sent: 0,
        })
    }

    pub fn sent(&self) -> u32 {
        self.sent
    }

    pub async fn call(&mut self) -> anyhow::Result<Exchange> {
        self.sent += 1;
        let number = self.sent;
        let request = self
            .request
            .try_clone()
            .context("the request is not valid")?;
        let started = Instant::now();
        let mut response = request
            .send()
            .await
            // The URL may hold a secret.
            .map_err(reqwest::Error::without_url)
            .with_context(|| format!("request {number} got no answer"))?;
        let mut exchange = Exchange {
            number,
            started,
            answered: Instant::now(),
            local_time: SystemTime::now(),
            to_head: self.is_head,
            status: response.status(),
            advice: Advice::read(response.headers()),
            headers: response.headers().clone(),
            body: Vec::new(),
        };
        while exchange.is_refusal()
            && exchange.body.len() < MAX_BODY_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            exchange.body.extend_from_slice(&chunk);
        }
        Ok(exchange)
    }
}

impl Exchange {
    /// Whether this is a refusal, or what a gateway makes of one by mistake.
    pub fn is_refusal(&self) -> bool {
        matches!(self.status.as_u16(), 403 | 429 | 500..)
    }

    /// The body, if it is JSON, and else `null`.
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// A header's first value, if it is text.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}
