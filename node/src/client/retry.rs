//! Retries: whether, when, and how many.

use std::sync::Arc;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{Extensions, StatusCode};
use parking_lot::Mutex;
use reqwest::{Request, Response, ResponseBuilderExt};
use reqwest_middleware::{Error, Middleware, Next, Result};
use tokio::time::{Instant, sleep, timeout};

use super::Advice;

/// A body longer than this is not read to look for `retryable`.
const MAX_PROBLEM_BYTES: usize = 64 * 1024;

/// Middleware that retries refusals and passing failures.
///
/// It retries 408, 429, 502, 503 and 504, and failures to connect or to get an answer. It waits
/// for `Retry-After`, or else backs off with full jitter. It hands back the last response or error
/// as soon as one of these holds:
///
/// - the method is not idempotent and the request has no `Idempotency-Key`;
/// - the request's body is a stream, which cannot be sent twice;
/// - the response's JSON body says `"retryable": false`;
/// - the retries, the deadline or the budget would be exceeded.
///
/// Clones share one budget.
#[derive(Clone, Debug)]
pub struct Retry {
    max_retries: u32,
    deadline: Duration,
    base: Duration,
    cap: Duration,
    budget: Arc<Budget>,
}

impl Default for Retry {
    fn default() -> Self {
        Self {
            max_retries: 5,
            deadline: Duration::from_secs(120),
            base: Duration::from_secs(1),
            cap: Duration::from_secs(30),
            budget: Budget::new(0.2, 50),
        }
    }
}

impl Retry {
    /// Retries one request at most this often. Default: 5.
    #[must_use]
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.max_retries = retries;
        self
    }

    /// Starts no retry later than this after the first attempt. Default: 2 minutes.
    ///
    /// An attempt that is under way is bounded by reqwest's own timeout.
    #[must_use]
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// Without `Retry-After`, retry `n` (from 0) waits a random time of up to `base × 2ⁿ`, and
    /// never more than `cap`. Default: 1 s and 30 s.
    #[must_use]
    pub fn backoff(mut self, base: Duration, cap: Duration) -> Self {
        (self.base, self.cap) = (base, cap);
        self
    }

    /// Bounds the retries of all requests together, so that an outage does not multiply the load.
    /// Each request earns `per_request` retries, and at most `reserve` are saved up. Default: 0.2
    /// and 50.
    #[must_use]
    pub fn budget(mut self, per_request: f64, reserve: u32) -> Self {
        self.budget = Budget::new(per_request, reserve);
        self
    }

    fn full_jitter(&self, retry: u32) -> Duration {
        let ceiling = self.base.saturating_mul(2u32.saturating_pow(retry));
        ceiling.min(self.cap).mul_f64(fastrand::f64())
    }

    /// How long to wait before repeating the request, if `result` is of a kind that passes.
    fn wait_after(&self, result: &Result<Response>, retry: u32) -> Option<Duration> {
        let advised = match result {
            Ok(response) if is_passing(response.status()) => {
                Advice::read(response.headers()).retry_after
            }
            Err(Error::Reqwest(error)) if error.is_request() || error.is_timeout() => None,
            _ => return None,
        };
        Some(advised.unwrap_or_else(|| self.full_jitter(retry)))
    }
}

#[async_trait::async_trait]
impl Middleware for Retry {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let started = Instant::now();
        let time_left = || self.deadline.saturating_sub(started.elapsed());
        self.budget.earn();
        let repeatable =
            request.method().is_idempotent() || request.headers().contains_key("idempotency-key");

        for retry in 0..self.max_retries {
            let Some(attempt) = repeatable.then(|| request.try_clone()).flatten() else {
                break;
            };
            let mut result = next.clone().run(attempt, extensions).await;
            let wait = match self.wait_after(&result, retry) {
                Some(wait) if wait < time_left() && self.budget.spend() => wait,
                _ => return result,
            };
            let pause = sleep(wait);
            let time_to_read = time_left().saturating_sub(wait);
            if let Ok(response) = &mut result
                && let Ok(Some(last)) = timeout(time_to_read, final_refusal(response)).await
            {
                self.budget.refund();
                return Ok(last);
            }
            drop(result);
            pause.await;
        }
        next.run(request, extensions).await
    }
}

fn is_passing(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 502 | 503 | 504)
}

/// Reads a JSON body. If it says `"retryable": false`, gives a whole copy of the response.
async fn final_refusal(response: &mut Response) -> Option<Response> {
    let content_type = response.headers().get(CONTENT_TYPE)?.to_str().ok()?;
    if !content_type.to_ascii_lowercase().contains("json") {
        return None;
    }
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.ok()? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_PROBLEM_BYTES {
            return None;
        }
    }
    let problem: serde_json::Value = serde_json::from_slice(&body).ok()?;
    if problem["retryable"] != false {
        return None;
    }
    let mut copy = http::Response::builder()
        .status(response.status())
        .version(response.version())
        .url(response.url().clone())
        .body(body)
        .ok()?;
    *copy.headers_mut() = response.headers().clone();
    copy.extensions_mut().extend(response.extensions().clone());
    Some(copy.into())
}

/// The retries that all requests together may still make.
#[derive(Debug)]
struct Budget {
    per_request: f64,
    reserve: f64,
    balance: Mutex<f64>,
}

impl Budget {
    fn new(per_request: f64, reserve: u32) -> Arc<Self> {
        Arc::new(Self {
            per_request: per_request.max(0.0),
            reserve: reserve.into(),
            balance: Mutex::new(reserve.into()),
        })
    }

    fn earn(&self) {
        self.add(self.per_request);
    }

    fn refund(&self) {
        self.add(1.0);
    }

    fn add(&self, retries: f64) {
        let mut balance = self.balance.lock();
        *balance = self.reserve.min(*balance + retries);
    }

    fn spend(&self) -> bool {
        let mut balance = self.balance.lock();
        let enough = *balance >= 1.0;
        if enough {
            *balance -= 1.0;
        }
        enough
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_fills_a_range_that_doubles_up_to_the_cap() {
        fastrand::seed(1);
        let retry = Retry::default();
        for (n, ceiling) in [(0, 1.0), (1, 2.0), (4, 16.0), (5, 30.0), (500, 30.0)] {
            let waits: Vec<f64> = (0..500)
                .map(|_| retry.full_jitter(n).as_secs_f64() / ceiling)
                .collect();
            assert!(waits.iter().all(|&wait| wait <= 1.0));
            assert!(waits.iter().any(|&wait| wait < 0.05));
            assert!(waits.iter().any(|&wait| wait > 0.95));
        }
    }
}
