//! The values of `RateLimit` and `RateLimit-Policy`: structured-field lists (RFC 9651) whose
//! members are policy names with parameters.

use std::borrow::Cow;
use std::time::Duration;

use bytes::Bytes;
use driftgate_crdt::{Algorithm, Policy, PolicySpec, Unit};
use http::HeaderValue;

use super::values::{digits, interned};
use super::{Reading, advertised_quota, whole_seconds};

const SEPARATOR: &str = ", ";

/// A policy's fixed text, rendered ahead for the keys with its usual quota.
pub(crate) struct Label {
    limit: u64,
    window: Duration,
    /// The policy's name, as it stands between quotes.
    name: String,
    /// The limit in digits.
    pub(super) digits: Option<&'static str>,
    /// Its member of `RateLimit-Policy`.
    value: HeaderValue,
}

impl Label {
    pub(crate) fn new(policy: &Policy) -> Self {
        let quota = policy.quota();
        let (limit, window) =
            advertised_quota(quota.limit().count, quota.limit().period, quota.burst());
        let mut member = Vec::new();
        push_policy(&mut member, policy.spec(), limit, window);
        let value = finish(member);
        let kept = value.to_str().ok().and_then(interned);
        Self {
            limit,
            window,
            name: escaped(policy.name()).into_owned(),
            digits: interned(&limit.to_string()),
            value: kept.map_or(value, HeaderValue::from_static),
        }
    }
}

/// The value of `RateLimit`. On a refusal, `retry` is the least `Retry-After`.
///
/// Drafts 8 to 11 read `r` and `t`, and later ones `a` and `w`.
#[inline]
pub(super) fn quotas<'a>(
    readings: impl Iterator<Item = &'a Reading<'a>> + Clone,
    retry: Option<u64>,
) -> HeaderValue {
    // The draft lets no `Retry-After` come before this time, and a bucket has room for one request
    // long before it is full.
    let time = |reading: &Reading<'_>| whole_seconds(reading.reset).min(retry.unwrap_or(u64::MAX));
    let length = |reading: &Reading<'_>| {
        let numbers = digits(reading.remaining) + digits(time(reading));
        reading.policy.name.len() + "\"\";r=;t=;a=;w=".len() + 2 * numbers
    };
    let mut list = list_for(readings.clone().map(length));
    for reading in readings {
        match reading.label {
            Some(label) => push_name(&mut list, &label.name),
            None => push_name(&mut list, &escaped(&reading.policy.name)),
        }
        let (mut first, mut second) = (itoa::Buffer::new(), itoa::Buffer::new());
        let remaining = first.format(reading.remaining).as_bytes();
        let time = second.format(time(reading)).as_bytes();
        for (key, value) in [
            (b";r=", remaining),
            (b";t=", time),
            (b";a=", remaining),
            (b";w=", time),
        ] {
            list.extend_from_slice(key);
            list.extend_from_slice(value);
        }
    }
    finish(list)
}

/// The value of `RateLimit-Policy`.
#[inline]
pub(super) fn policies<'a>(readings: impl Iterator<Item = &'a Reading<'a>> + Clone) -> HeaderValue {
    let mut ahead = readings.clone().map(rendered_ahead);
    if let (Some(Some(only)), None) = (ahead.next(), ahead.next()) {
        return only.clone();
    }
    let guess = |reading: &Reading<'_>| reading.policy.name.len() + 24;
    let length = |reading| rendered_ahead(reading).map_or(guess(reading), HeaderValue::len);
    let mut list = list_for(readings.clone().map(length));
    for reading in readings {
        match rendered_ahead(reading) {
            Some(member) => {
                separate(&mut list);
                list.extend_from_slice(member.as_bytes());
            }
            None => push_policy(&mut list, reading.policy, reading.limit, reading.window),
        }
    }
    finish(list)
}

#[inline]
fn rendered_ahead<'a>(reading: &Reading<'a>) -> Option<&'a HeaderValue> {
    label_of(reading).map(|label| &label.value)
}

/// The reading's label, unless its key has another quota.
#[inline]
pub(super) fn label_of<'a>(reading: &Reading<'a>) -> Option<&'a Label> {
    (reading.label).filter(|label| label.limit == reading.limit && label.window == reading.window)
}

fn push_policy(list: &mut Vec<u8>, policy: &PolicySpec, limit: u64, window: Duration) {
    push_name(list, &escaped(&policy.name));
    let mut push = |text: &str| list.extend_from_slice(text.as_bytes());
    push(";q=");
    push(itoa::Buffer::new().format(limit));
    let concurrency = policy.algorithm == Algorithm::Concurrency;
    if !concurrency {
        push(";w=");
        push(itoa::Buffer::new().format(whole_seconds(window)));
    }
    let implied = concurrency.then_some(Unit::ConcurrentRequests);
    match policy.unit.or(implied) {
        None | Some(Unit::Requests) => {}
        Some(Unit::ContentBytes) => push(";qu=\"content-bytes\""),
        Some(Unit::ConcurrentRequests) => push(";qu=\"concurrent-requests\""),
    }
}

/// Starts a member. `name` is escaped.
#[inline]
fn push_name(list: &mut Vec<u8>, name: &str) {
    separate(list);
    list.push(b'"');
    list.extend_from_slice(name.as_bytes());
    list.push(b'"');
}

/// A validated name is printable ASCII, but `Answer::new` takes any spec.
#[inline]
fn escaped(name: &str) -> Cow<'_, str> {
    let is_plain = |byte| matches!(byte, b' '..=b'~') && !matches!(byte, b'"' | b'\\');
    if name.bytes().all(is_plain) {
        return Cow::Borrowed(name);
    }
    let printable = name.replace(|letter| !matches!(letter, ' '..='~'), "");
    Cow::Owned(printable.replace('\\', "\\\\").replace('"', "\\\""))
}

#[inline]
fn separate(list: &mut Vec<u8>) {
    if !list.is_empty() {
        list.extend_from_slice(SEPARATOR.as_bytes());
    }
}

/// Room for members of these lengths. A list that fills it exactly becomes a header value without
/// a copy or a second allocation.
#[inline]
fn list_for(lengths: impl Iterator<Item = usize>) -> Vec<u8> {
    let total: usize = lengths.map(|length| length + SEPARATOR.len()).sum();
    Vec::with_capacity(total.saturating_sub(SEPARATOR.len()))
}

#[inline]
fn finish(list: Vec<u8>) -> HeaderValue {
    HeaderValue::from_maybe_shared(Bytes::from(list)).expect("the list is printable ASCII")
}
