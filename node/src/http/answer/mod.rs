//! The one renderer: from decisions to a status, headers and a body.

mod fields;
mod lists;
mod problem;
#[cfg(test)]
mod tests;
mod values;

use std::time::Duration;

use bytes::Bytes;
use driftgate_crdt::PolicySpec;
use http::{HeaderMap, Response, StatusCode};
use smallvec::SmallVec;

use self::fields::Fields;
pub(super) use self::lists::Label;
pub(super) use self::problem::Cause;
use self::problem::Problem;
use super::HttpConfig;
use crate::{Decision, Refusal};

/// What a client is told about one request. The status, every header and the body come from the
/// same decisions, so they cannot disagree.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Answer {
    fields: Option<Fields>,
    problem: Option<Box<Problem>>,
}

/// One policy's decision, as much of it as a client is told.
#[derive(Clone, Copy)]
pub(super) struct Reading<'a> {
    policy: &'a PolicySpec,
    /// The policy's fixed text, if it was rendered ahead.
    pub(super) label: Option<&'a Label>,
    /// What the key stands for, unless the policy says.
    pub(super) scope: &'a str,
    /// Whether the quota is in the headers.
    advertised: bool,
    limit: u64,
    window: Duration,
    remaining: u64,
    reset: Duration,
    refusal: Option<Refusal>,
    retry_after: Option<Duration>,
}

/// The readings of one request.
pub(super) type Readings<'a> = SmallVec<[Reading<'a>; 4]>;

impl<'a> Reading<'a> {
    #[inline(always)]
    pub(super) fn new(policy: &'a PolicySpec, decision: &Decision) -> Self {
        let verdict = &decision.verdict;
        let (limit, window) = advertised_quota(verdict.limit(), verdict.window(), verdict.burst());
        let refusal = decision.refusal();
        Self {
            policy,
            label: None,
            scope: "key",
            advertised: !(policy.secondary || decision.is_shadow() || decision.is_exempt()),
            limit,
            window,
            remaining: decision.remaining(),
            reset: decision.reset(),
            refusal,
            retry_after: match refusal {
                None => None,
                // A reload overtook the request. Its retry meets the new rules.
                Some(Refusal::PolicyRemoved) => Some(Duration::ZERO),
                Some(_) => decision.retry_after(),
            },
        }
    }

    /// For a quota that is shown though nothing was asked of it.
    pub(super) fn uncharged(self) -> Self {
        Self {
            refusal: None,
            retry_after: None,
            ..self
        }
    }

    /// How long this policy keeps the request out: `None` if it does not, `MAX` if for ever.
    #[inline]
    fn hold_up(&self) -> Option<Duration> {
        self.refusal
            .map(|_| self.retry_after.unwrap_or(Duration::MAX))
    }
}

impl Answer {
    /// Renders the decisions of one request, each with the policy that made it.
    pub fn new<'a>(
        config: &HttpConfig,
        checks: impl IntoIterator<Item = (&'a PolicySpec, &'a Decision)>,
    ) -> Self {
        let reading = |(policy, decision)| Reading::new(policy, decision);
        let readings: Readings<'_> = checks.into_iter().map(reading).collect();
        Self::render(config, &readings)
    }

    /// Renders readings of which none is a refusal.
    #[inline]
    pub(super) fn admitted(config: &HttpConfig, readings: &[Reading<'_>]) -> Self {
        Self {
            fields: Fields::new(config.headers, readings, None),
            problem: None,
        }
    }

    pub(super) fn render(config: &HttpConfig, readings: &[Reading<'_>]) -> Self {
        let longest = readings.iter().filter_map(Reading::hold_up).max();
        Self {
            fields: Fields::new(config.headers, readings, longest.map(retry_seconds)),
            problem: longest
                .and_then(|_| Problem::of_quota(config, readings))
                .map(Box::new),
        }
    }

    /// A 503 for a server that has too much to do, whatever the client's quota.
    pub fn overloaded() -> Self {
        Self::default().refused_for(Cause::Overloaded)
    }

    /// Keeps the quota headers, and refuses for a cause that is not a quota.
    pub(super) fn refused_for(mut self, cause: Cause) -> Self {
        self.problem = Some(Box::new(Problem::of_server(cause)));
        self
    }

    /// Whether the request may go ahead.
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.problem.is_none()
    }

    /// 200, 429, 503 for an overloaded server, or 500 if the client's address is unknown.
    pub fn status(&self) -> StatusCode {
        self.problem
            .as_ref()
            .map_or(StatusCode::OK, |problem| problem.cause.status())
    }

    /// The seconds in `Retry-After`, which a refusal has if a retry can succeed.
    pub fn retry_after(&self) -> Option<u64> {
        self.problem.as_ref()?.retry_after
    }

    /// Adds the quota headers, and for a refusal `Retry-After`, `Cache-Control` and `Content-Type`.
    ///
    /// Quota headers that are there already, from an inner tier, are merged with these.
    pub fn write_headers(&self, headers: &mut HeaderMap) {
        if let Some(problem) = &self.problem {
            problem.write_headers(headers);
        }
        if let Some(fields) = &self.fields {
            fields.clone().write(headers);
        }
    }

    /// The quota headers alone, without copying them.
    pub(super) fn take_quota_headers(&mut self, headers: &mut HeaderMap) {
        if let Some(fields) = &mut self.fields {
            fields.write(headers);
        }
        self.fields = None;
    }

    /// A refusal's `application/problem+json` body, as one line of ASCII; empty if the request is
    /// allowed. Without a `request_id` it gets a random one.
    pub fn body(&self, request_id: Option<&str>) -> Bytes {
        let body = |problem: &Problem| problem.body(request_id);
        self.problem.as_deref().map(body).unwrap_or_default()
    }

    /// The whole response.
    pub fn into_response(mut self, request_id: Option<&str>) -> Response<Bytes> {
        let mut response = Response::new(self.body(request_id));
        *response.status_mut() = self.status();
        response.headers_mut().reserve(8);
        self.take_quota_headers(response.headers_mut());
        self.write_headers(response.headers_mut());
        response
    }

    /// The response to a gRPC call, which has the status in its headers and no body.
    pub(super) fn into_grpc_response(mut self) -> Response<Bytes> {
        let mut response = Response::new(Bytes::new());
        self.take_quota_headers(response.headers_mut());
        if let Some(problem) = &self.problem {
            problem.write_grpc_headers(response.headers_mut());
        }
        response
    }
}

/// The quota that a client is told of. A burst above the count is told as the same rate over a
/// longer window, so that `Remaining` never exceeds `Limit`.
#[inline]
fn advertised_quota(count: u64, period: Duration, burst: u64) -> (u64, Duration) {
    if burst <= count {
        return (count, period);
    }
    let nanos = (period.as_nanos() * u128::from(burst)).div_ceil(count.max(1).into());
    (
        burst,
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX)),
    )
}

/// Rounded up, so that a client that waits this long is not early.
#[inline]
fn whole_seconds(span: Duration) -> u64 {
    span.as_secs()
        .saturating_add(u64::from(span.subsec_nanos() > 0))
}

/// The least `Retry-After` for a wait.
fn retry_seconds(wait: Duration) -> u64 {
    whole_seconds(wait).max(1)
}
