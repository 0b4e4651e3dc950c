//! The quota headers, in each dialect.

use std::cmp::Reverse;
use std::time::SystemTime;

use http::{HeaderMap, HeaderName, HeaderValue};

use super::values::number;
use super::{Reading, lists, whole_seconds};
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
    /// That limit in digits, if it was rendered ahead.
    limit: Option<&'static str>,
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
        let advertised = readings.iter().filter(|reading| reading.advertised);
        let tightest = advertised.clone().reduce(|tightest, next| {
            let tightness = |one: &Reading<'_>| (one.hold_up(), Reverse(one.remaining), one.reset);
            if tightness(next) < tightness(tightest) {
                tightest
            } else {
                next
            }
        })?;
        let lists = dialects.structured.then(|| {
            let quotas = lists::quotas(advertised.clone(), retry);
            (quotas, lists::policies(advertised))
        });
        Some(Self {
            dialects,
            tightest: [
                tightest.limit,
                tightest.remaining,
                whole_seconds(tightest.reset),
            ],
            limit: lists::label_of(tightest).and_then(|label| label.digits),
            lists,
        })
    }

    /// Moves the values into `headers`.
    #[inline]
    pub(super) fn write(&mut self, headers: &mut HeaderMap) {
        if self.dialects.three_field {
            self.write_tightest(headers, || THREE_FIELDS, self.tightest[2]);
        }
        if let Some((quotas, policies)) = self.lists.take() {
            extend_list(headers, || RATELIMIT, quotas);
            extend_list(headers, || RATELIMIT_POLICY, policies);
        }
        if let Some(style) = self.dialects.legacy {
            let [.., mut reset] = self.tightest;
            if style == LegacyReset::UnixTime {
                reset += SystemTime::UNIX_EPOCH.elapsed().map_or(0, whole_seconds);
            }
            self.write_tightest(headers, || LEGACY_FIELDS, reset);
        }
    }

    /// Writes a limit, remaining and reset, unless an inner tier has reported less remaining.
    ///
    /// Writing first and mending afterwards is faster than `HeaderMap::entry`. The names are made
    /// where they are used, because a clone of one is a dynamic call.
    #[inline(always)]
    fn write_tightest(&self, headers: &mut HeaderMap, names: fn() -> [HeaderName; 3], reset: u64) {
        let [limit_name, remaining_name, reset_name] = names();
        let [limit, remaining, _] = self.tightest;
        if let Some(inner) = headers.insert(remaining_name, number(remaining))
            && is_at_most(&inner, remaining)
        {
            headers.insert(&names()[1], inner);
            return;
        }
        headers.insert(
            limit_name,
            self.limit
                .map_or_else(|| number(limit), HeaderValue::from_static),
        );
        headers.insert(reset_name, number(reset));
    }
}

#[cold]
fn is_at_most(value: &HeaderValue, most: u64) -> bool {
    let number = value.to_str().ok().and_then(|text| text.parse().ok());
    number.is_some_and(|number: u64| number <= most)
}

/// Adds to a structured list, on one line, since some parsers read only the first.
#[inline(always)]
fn extend_list(headers: &mut HeaderMap, name: fn() -> HeaderName, members: HeaderValue) {
    if headers.append(name(), members) {
        join(headers, name());
    }
}

#[cold]
fn join(headers: &mut HeaderMap, name: HeaderName) {
    let lines = headers.get_all(&name).iter().map(HeaderValue::as_bytes);
    let joined = HeaderValue::from_bytes(&lines.collect::<Vec<_>>().join(&b", "[..]));
    headers.insert(name, joined.expect("joined header values are one"));
}
