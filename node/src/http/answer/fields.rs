//! The quota headers, in each dialect.

use std::cmp::Reverse;
use std::time::{Duration, SystemTime};

use driftgate_crdt::{Algorithm, Policy, PolicySpec, Unit};
use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;

use super::values::{interned, number};
use super::{Reading, advertised_quota, whole_seconds};
use crate::http::{Dialects, LegacyReset};

const THREE_FIELDS: [HeaderName; 3] = [
    HeaderName::from_static("ratelimit-limit"),
    HeaderName::from_static("ratelimit-remaining"),
    HeaderName::from_static("ratelimit-reset"),
];
const LEGACY_FIELDS: [HeaderName; 3] = [
    HeaderName::from_static("x-ratelimit-limit"),
    HeaderName::from_static("x-ratelimit-remaining"),
    HeaderName::from_static("x-ratelimit-reset"),
];
const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
const RATELIMIT_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");

/// The quota headers of one response.
#[derive(Clone, Debug)]
pub(super) struct Fields {
    dialects: Dialects,
    /// The most restrictive quota's limit, remaining tokens, and seconds to its reset.
    tightest: [u64; 3],
    /// The values of `RateLimit` and `RateLimit-Policy`.
    lists: Option<(HeaderValue, HeaderValue)>,
}

impl Fields {
    /// `None` if no quota is advertised. On a refusal, `retry` is the least `Retry-After`.
    #[inline]
    pub(super) fn new(
        dialects: Dialects,
        readings: &[Reading<'_>],
        retry: Option<u64>,
    ) -> Option<Self> {
        let advertised = || readings.iter().filter(|reading| reading.advertised);
        let tightest = advertised()
            .max_by_key(|reading| (reading.hold_up(), Reverse(reading.remaining), reading.reset))?;
        let lists = dialects.structured.then(|| {
            let mut list = List::default();
            for reading in advertised() {
                // The draft lets no `Retry-After` come before this time, and a bucket has room
                // for one request long before it is full.
                let time = whole_seconds(reading.reset).min(retry.unwrap_or(u64::MAX));
                list.quota(&reading.policy.name, reading.remaining, time);
            }
            let quotas = list.take();
            let policies = match tightest.label {
                Some(label) if label.describes(tightest) && advertised().count() == 1 => {
                    label.value.clone()
                }
                _ => {
                    advertised().for_each(|reading| {
                        list.policy(reading.policy, reading.limit, reading.window)
                    });
                    list.take()
                }
            };
            (quotas, policies)
        });
        Some(Self {
            dialects,
            tightest: [
                tightest.limit,
                tightest.remaining,
                whole_seconds(tightest.reset),
            ],
            lists,
        })
    }

    #[inline]
    pub(super) fn write(self, headers: &mut HeaderMap) {
        if self.dialects.three_field {
            write_tightest(headers, THREE_FIELDS, self.tightest);
        }
        if let Some((quotas, policies)) = self.lists {
            extend_list(headers, RATELIMIT, quotas);
            extend_list(headers, RATELIMIT_POLICY, policies);
        }
        if let Some(style) = self.dialects.legacy {
            let [limit, remaining, mut reset] = self.tightest;
            if style == LegacyReset::UnixTime {
                reset += SystemTime::UNIX_EPOCH.elapsed().map_or(0, whole_seconds);
            }
            write_tightest(headers, LEGACY_FIELDS, [limit, remaining, reset]);
        }
    }
}

/// Writes a limit, remaining and reset, unless an inner tier has reported less remaining.
#[inline]
fn write_tightest(headers: &mut HeaderMap, names: [HeaderName; 3], values: [u64; 3]) {
    let [limit_name, remaining_name, reset_name] = names;
    let [limit, remaining, reset] = values;
    match headers.entry(remaining_name) {
        http::header::Entry::Vacant(entry) => drop(entry.insert(number(remaining))),
        http::header::Entry::Occupied(mut entry) => {
            let inner = entry.get().to_str().ok().and_then(|text| text.parse().ok());
            if inner.is_some_and(|inner: u64| inner <= remaining) {
                return;
            }
            entry.insert(number(remaining));
        }
    }
    headers.insert(limit_name, number(limit));
    headers.insert(reset_name, number(reset));
}

/// Adds to a structured list, on one line, since some parsers read only the first.
#[inline]
fn extend_list(headers: &mut HeaderMap, name: HeaderName, members: HeaderValue) {
    match headers.entry(name) {
        http::header::Entry::Vacant(entry) => drop(entry.insert(members)),
        http::header::Entry::Occupied(mut entry) => {
            let lines: Vec<&[u8]> = entry
                .iter()
                .chain([&members])
                .map(HeaderValue::as_bytes)
                .collect();
            let joined = HeaderValue::from_bytes(&lines.join(&b", "[..]));
            entry.insert(joined.expect("joined header values are one"));
        }
    }
}

/// A policy's member of `RateLimit-Policy`, rendered ahead for the keys with its usual quota.
pub(crate) struct Label {
    limit: u64,
    window: Duration,
    value: HeaderValue,
}

impl Label {
    pub(crate) fn new(policy: &Policy) -> Self {
        let quota = policy.quota();
        let (limit, window) =
            advertised_quota(quota.limit().count, quota.limit().period, quota.burst());
        let mut list = List::default();
        list.policy(policy.spec(), limit, window);
        Self {
            limit,
            window,
            value: interned(list.take()),
        }
    }

    #[inline]
    fn describes(&self, reading: &Reading<'_>) -> bool {
        self.limit == reading.limit && self.window == reading.window
    }
}

/// Writes a structured-field list (RFC 9651) whose members are policy names with parameters.
#[derive(Default)]
struct List(SmallVec<[u8; 256]>);

impl List {
    /// Drafts 8 to 11 read `r` and `t`, and later ones `a` and `w`.
    #[inline]
    fn quota(&mut self, name: &str, remaining: u64, time: u64) {
        self.member(name);
        let (mut first, mut second) = (itoa::Buffer::new(), itoa::Buffer::new());
        let (remaining, time) = (first.format(remaining), second.format(time));
        for part in [";r=", remaining, ";t=", time, ";a=", remaining, ";w=", time] {
            self.push(part);
        }
    }

    fn policy(&mut self, policy: &PolicySpec, limit: u64, window: Duration) {
        self.member(&policy.name);
        self.push(";q=");
        self.push(itoa::Buffer::new().format(limit));
        let concurrency = policy.algorithm == Algorithm::Concurrency;
        if !concurrency {
            self.push(";w=");
            self.push(itoa::Buffer::new().format(whole_seconds(window)));
        }
        match policy
            .unit
            .or(concurrency.then_some(Unit::ConcurrentRequests))
        {
            None | Some(Unit::Requests) => {}
            Some(Unit::ContentBytes) => self.push(";qu=\"content-bytes\""),
            Some(Unit::ConcurrentRequests) => self.push(";qu=\"concurrent-requests\""),
        }
    }

    #[inline]
    fn member(&mut self, name: &str) {
        if !self.0.is_empty() {
            self.push(", ");
        }
        self.0.push(b'"');
        // A validated name is printable ASCII, but `Answer::new` takes any spec.
        for byte in name.bytes().filter(|byte| (b' '..=b'~').contains(byte)) {
            if matches!(byte, b'"' | b'\\') {
                self.0.push(b'\\');
            }
            self.0.push(byte);
        }
        self.0.push(b'"');
    }

    #[inline]
    fn push(&mut self, text: &str) {
        self.0.extend_from_slice(text.as_bytes());
    }

    #[inline]
    fn take(&mut self) -> HeaderValue {
        let value = HeaderValue::from_bytes(&self.0).expect("the list is printable ASCII");
        self.0.clear();
        value
    }
}
