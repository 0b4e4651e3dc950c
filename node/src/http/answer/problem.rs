//! Refusals: their causes, and the problem bodies (RFC 9457) that explain them.

use std::io;

use bytes::Bytes;
use compact_str::{CompactString, format_compact};
use driftgate_crdt::Algorithm;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::Serialize;
use smallvec::SmallVec;

use super::values::number;
use super::{Reading, retry_seconds};
use crate::Refusal;
use crate::http::HttpConfig;

/// However long the wait, jitter adds no more seconds than this.
const MAX_JITTER: u64 = 60;

/// An overloaded server asks for a wait in this range of seconds, so that clients come back apart.
const OVERLOAD_WAIT: std::ops::RangeInclusive<u64> = 1..=3;

/// Why a request is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    Quota,
    Secondary,
    Concurrency,
    Overloaded,
    /// The server is set up wrongly: a rule needs the client's address, and nothing supplies it.
    NoAddress,
}

impl Cause {
    pub(super) fn status(self) -> StatusCode {
        match self {
            Self::Quota | Self::Secondary | Self::Concurrency => StatusCode::TOO_MANY_REQUESTS,
            Self::Overloaded => StatusCode::SERVICE_UNAVAILABLE,
            Self::NoAddress => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    /// `RESOURCE_EXHAUSTED`, `UNAVAILABLE` or `INTERNAL`.
    fn grpc_status(self) -> u64 {
        match self {
            Self::Quota | Self::Secondary | Self::Concurrency => 8,
            Self::Overloaded => 14,
            Self::NoAddress => 13,
        }
    }

    fn code(self) -> &'static str {
        match self {
            Self::Quota => "rate_limit_exceeded",
            Self::Secondary => "secondary_rate_limit",
            Self::Concurrency => "concurrency_limit_exceeded",
            Self::Overloaded => "overloaded",
            Self::NoAddress => "client_address_unknown",
        }
    }

    fn type_and_title(self) -> (&'static str, &'static str) {
        match self {
            Self::Quota | Self::Concurrency => (
                "https://iana.org/assignments/http-problem-types#quota-exceeded",
                "Quota exceeded",
            ),
            Self::Secondary => (
                "https://iana.org/assignments/http-problem-types#abnormal-usage-detected",
                "Abnormal usage detected",
            ),
            Self::Overloaded => (
                "https://iana.org/assignments/http-problem-types#temporary-reduced-capacity",
                "Temporarily reduced capacity",
            ),
            Self::NoAddress => ("about:blank", "Internal Server Error"),
        }
    }

    pub(crate) fn detail(self) -> &'static str {
        match self {
            Self::Quota => "The rate limit is used up. Retry after the time given.",
            Self::Secondary => {
                "Requests are arriving too fast. Slow down, and retry after the time given."
            }
            Self::Concurrency => "Too many requests are in flight. Retry when one has finished.",
            Self::Overloaded => "This server is overloaded. No quota was used.",
            Self::NoAddress => {
                "The rate limiter cannot tell clients apart, because it was not given the client's \
                 address. With axum, serve `app.into_make_service_with_connect_info::<SocketAddr>()`; \
                 with tonic, enable Driftgate's `tonic` feature; with hyper, use \
                 `RateLimitLayer::with_peer`; from a gateway, send X-Forwarded-For."
            }
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Problem {
    pub(super) cause: Cause,
    pub(super) retry_after: Option<u64>,
    detail: &'static str,
    scope: CompactString,
    /// The one that keeps the request out the longest is first.
    violated: SmallVec<[CompactString; 2]>,
}

impl Problem {
    /// `None` if nothing refused.
    #[cold]
    pub(super) fn of_quota(config: &HttpConfig, readings: &[Reading<'_>]) -> Option<Self> {
        let mut violated: SmallVec<[&Reading<'_>; 4]> = readings
            .iter()
            .filter(|reading| reading.refusal.is_some())
            .collect();
        violated.sort_by_key(|reading| std::cmp::Reverse(reading.hold_up()));
        let binding = violated.first()?;
        let cause = if binding.refusal == Some(Refusal::PolicyRemoved) {
            Cause::Overloaded
        } else if binding.policy.secondary {
            Cause::Secondary
        } else if binding.policy.algorithm == Algorithm::Concurrency {
            Cause::Concurrency
        } else {
            Cause::Quota
        };
        let jittered = |seconds: u64| {
            let most = (seconds as f64 * config.retry_jitter.fraction()) as u64;
            seconds + fastrand::u64(..=most.min(MAX_JITTER))
        };
        Some(Self {
            cause,
            retry_after: binding.retry_after.map(retry_seconds).map(jittered),
            detail: match binding.refusal {
                Some(Refusal::NeverFits) => {
                    "The request costs more than the limit ever allows at once. A retry cannot succeed."
                }
                Some(Refusal::KeyTooLong) => {
                    "The request's key is too long. A retry cannot succeed."
                }
                _ => cause.detail(),
            },
            scope: binding
                .policy
                .scope
                .as_deref()
                .unwrap_or(binding.scope)
                .into(),
            violated: violated
                .iter()
                .map(|reading| reading.policy.name.as_str().into())
                .collect(),
        })
    }

    pub(super) fn of_server(cause: Cause) -> Self {
        Self {
            cause,
            retry_after: (cause == Cause::Overloaded).then(|| fastrand::u64(OVERLOAD_WAIT)),
            detail: cause.detail(),
            scope: CompactString::const_new("server"),
            violated: SmallVec::new(),
        }
    }

    pub(super) fn write_headers(&self, headers: &mut HeaderMap) {
        headers.insert(
            CONTENT_TYPE,
            HeaderValue::from_static("application/problem+json"),
        );
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        if let Some(seconds) = self.retry_after {
            headers.insert(RETRY_AFTER, number(seconds));
        }
    }

    pub(super) fn write_grpc_headers(&self, headers: &mut HeaderMap) {
        const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
        self.write_headers(headers);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        headers.insert("grpc-status", number(self.cause.grpc_status()));
        let policy = self.violated.first().map(|name| format!(" ({name})"));
        let message = format!(
            "{}{}: {}",
            self.cause.code(),
            policy.unwrap_or_default(),
            self.detail
        );
        let message = HeaderValue::try_from(utf8_percent_encode(&message, ESCAPED).to_string());
        headers.insert(
            "grpc-message",
            message.expect("percent-encoded text is printable"),
        );
        // gRPC clients with a retry policy obey this, and take a negative number for "do not".
        let pushback = match self.retry_after {
            Some(seconds) => number(seconds.saturating_mul(1000)),
            None => HeaderValue::from_static("-1"),
        };
        headers.insert("grpc-retry-pushback-ms", pushback);
    }

    pub(super) fn body(&self, request_id: Option<&str>) -> Bytes {
        #[derive(Serialize)]
        struct Body<'a> {
            r#type: &'a str,
            title: &'a str,
            status: u16,
            detail: &'a str,
            #[serde(rename = "violated-policies")]
            violated_policies: &'a [CompactString],
            code: &'a str,
            scope: &'a str,
            policy: Option<&'a CompactString>,
            retryable: bool,
            retry_after: Option<u64>,
            request_id: &'a str,
        }

        let random_id = || format_compact!("{:016x}", fastrand::u64(..));
        let request_id = request_id.map_or_else(random_id, CompactString::new);
        let (r#type, title) = self.cause.type_and_title();
        let body = Body {
            r#type,
            title,
            status: self.cause.status().as_u16(),
            detail: self.detail,
            violated_policies: &self.violated,
            code: self.cause.code(),
            scope: &self.scope,
            policy: self.violated.first(),
            retryable: self.retry_after.is_some(),
            retry_after: self.retry_after,
            request_id: &request_id,
        };
        let mut text = Vec::with_capacity(512);
        body.serialize(&mut serde_json::Serializer::with_formatter(
            &mut text, Inert,
        ))
        .expect("strings and numbers serialise");
        text.into()
    }
}

/// Writes JSON that is printable ASCII without markup, so that it stays text in a header or a page.
struct Inert;

impl serde_json::ser::Formatter for Inert {
    fn write_string_fragment<W: ?Sized + io::Write>(
        &mut self,
        to: &mut W,
        text: &str,
    ) -> io::Result<()> {
        let is_inert = |unit: u16| (unit < 0x7f) & (unit != 0x3c) & (unit != 0x3e) & (unit != 0x26);
        if text
            .bytes()
            .fold(true, |all, byte| all & is_inert(byte.into()))
        {
            return to.write_all(text.as_bytes());
        }
        text.encode_utf16()
            .try_for_each(|unit| match is_inert(unit) {
                true => to.write_all(&[unit as u8]),
                false => write!(to, "\\u{unit:04x}"),
            })
    }
}
