//! Pacing: holding requests back so that they are not refused in the first place.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use http::Extensions;
use parking_lot::Mutex;
use reqwest::{Request, Response};
use reqwest_middleware::{Middleware, Next, Result};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::Advice;

/// With this many origins known, the idle ones are forgotten.
const MAX_IDLE_ORIGINS: usize = 1024;

/// Longer times are cut to this, so that adding them to an instant cannot overflow.
const FOREVER: Duration = Duration::from_secs(366 * 24 * 3600);

/// How long the first request to an origin has it to itself. Past that it is taken for a slow
/// request, whose answer is not worth waiting for.
const SCOUT_TIME: Duration = Duration::from_secs(1);

/// Middleware that paces requests by the RateLimit headers of earlier responses.
///
/// For each origin it sends no more requests than remain, then waits for the reset. While it knows
/// nothing, one request goes ahead to find out. It assumes that a request costs one token, and
/// that all requests to an origin use one quota: give each API key a `Pace` of its own.
///
/// Clones share what they have learnt.
#[derive(Clone, Debug)]
pub struct Pace {
    max_delay: Duration,
    origins: Arc<Mutex<HashMap<String, Arc<Origin>>>>,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            max_delay: Duration::from_secs(60),
            origins: Arc::default(),
        }
    }
}

impl Pace {
    /// Holds a request back for at most this long. If the quota returns later than that, the
    /// request is sent at once for the server to answer. Default: 1 minute.
    #[must_use]
    pub fn max_delay(mut self, delay: Duration) -> Self {
        self.max_delay = delay.min(FOREVER);
        self
    }

    fn origin(&self, request: &Request) -> Arc<Origin> {
        let name = request.url().origin().ascii_serialization();
        let mut origins = self.origins.lock();
        if origins.len() >= MAX_IDLE_ORIGINS && !origins.contains_key(&name) {
            origins.retain(|_, origin| Arc::strong_count(origin) > 1);
        }
        Arc::clone(origins.entry(name).or_default())
    }
}

#[async_trait::async_trait]
impl Middleware for Pace {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let origin = self.origin(&request);
        let turn = origin.wait_turn(Instant::now() + self.max_delay).await;
        let response = next.run(request, extensions).await?;
        turn.learn(&Advice::read(response.headers()));
        Ok(response)
    }
}

#[derive(Debug, Default)]
struct Origin {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Debug, Default)]
struct State {
    knowledge: Knowledge,
    in_flight: u64,
}

#[derive(Clone, Copy, Debug, Default)]
enum Knowledge {
    #[default]
    Nothing,
    /// A request has gone ahead to find out.
    Scouting {
        until: Instant,
    },
    /// The origin advertises no quota.
    Unlimited,
    Quota {
        remaining: u64,
        until: Instant,
    },
}

impl Origin {
    async fn wait_turn(&self, latest: Instant) -> Turn<'_> {
        loop {
            let changed = self.changed.notified();
            let until = {
                let mut state = self.state.lock();
                match state.blocked_until(Instant::now()) {
                    Some(until) if until <= latest => until,
                    _ => {
                        state.in_flight += 1;
                        return Turn(self);
                    }
                }
            };
            // Either way the state is read again.
            let _ = timeout_at(until, changed).await;
        }
    }
}

impl State {
    /// Until when a request must wait. If it need not and nothing is known, it becomes the scout.
    fn blocked_until(&mut self, now: Instant) -> Option<Instant> {
        match self.knowledge {
            Knowledge::Unlimited => None,
            Knowledge::Quota { remaining, until } if now < until => {
                (self.in_flight >= remaining).then_some(until)
            }
            Knowledge::Scouting { until } if self.in_flight > 0 => (now < until).then_some(until),
            _ => {
                let until = now + SCOUT_TIME;
                self.knowledge = Knowledge::Scouting { until };
                None
            }
        }
    }

    fn learn(&mut self, advice: &Advice, now: Instant) {
        let tightest = advice
            .allowances()
            .iter()
            .filter(|allowance| allowance.unit.as_deref() != Some("concurrent-requests"))
            .filter_map(|allowance| Some((allowance.remaining, allowance.reset?)))
            .min_by_key(|&(remaining, reset)| (remaining, std::cmp::Reverse(reset)));
        let news = advice.retry_after.map(|wait| (0, wait)).or(tightest);
        // Responses overtake each other, so until it runs out a lower count stands.
        let standing = match self.knowledge {
            Knowledge::Quota { remaining, until } if now < until => Some(remaining),
            _ => None,
        };
        match (news, standing) {
            (Some((remaining, reset)), _) if standing.is_none_or(|known| remaining <= known) => {
                let until = now + reset.min(FOREVER);
                self.knowledge = Knowledge::Quota { remaining, until };
            }
            (None, None) => self.knowledge = Knowledge::Unlimited,
            _ => {}
        }
    }
}

/// A request in flight. Dropping it, with or without an answer, lets the next one go.
struct Turn<'a>(&'a Origin);

impl Turn<'_> {
    fn learn(self, advice: &Advice) {
        self.0.state.lock().learn(advice, Instant::now());
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.state.lock().in_flight -= 1;
        self.0.changed.notify_waiters();
    }
}
