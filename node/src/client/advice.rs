//! Reads what a response's headers tell a client.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::HeaderMap;
use http::header::{DATE, RETRY_AFTER};

/// A legacy reset this large is a Unix time (2001 or later), not a number of seconds.
const SMALLEST_UNIX_RESET: u64 = 1_000_000_000;

/// What a response's headers say about the client's quota, in each dialect.
///
/// A field that is malformed is treated as absent, as the drafts require.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Advice {
    /// `Retry-After`. A date is read against the response's `Date`, so that the difference
    /// between the two machines' clocks drops out.
    pub retry_after: Option<Duration>,
    /// The response's `Date`.
    pub date: Option<SystemTime>,
    /// `RateLimit-Limit`, `RateLimit-Remaining` and `RateLimit-Reset`.
    pub three_field: Option<Allowance>,
    /// Each member of `RateLimit`, joined with its namesake in `RateLimit-Policy`.
    pub structured: Vec<Allowance>,
    /// `X-RateLimit-Limit`, `X-RateLimit-Remaining` and `X-RateLimit-Reset`.
    pub legacy: Option<Allowance>,
}

/// What is left of one quota.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allowance {
    /// The policy's name. Only the structured dialect has it.
    pub policy: Option<String>,
    /// What the quota counts, if not requests. Only the structured dialect has it.
    pub unit: Option<String>,
    /// The whole quota.
    pub limit: Option<u64>,
    /// What is left of it.
    pub remaining: u64,
    /// How long `remaining` has to last.
    pub reset: Option<Duration>,
}

impl Advice {
    /// Reads the headers of a response that has just arrived.
    pub fn read(headers: &HeaderMap) -> Self {
        let text = |name| headers.get(name)?.to_str().ok().map(str::trim);
        let date = text(DATE).and_then(|date| httpdate::parse_http_date(date).ok());
        let sent = date.unwrap_or_else(SystemTime::now);
        let until = |time: SystemTime| time.duration_since(sent).unwrap_or_default();

        let retry_after = text(RETRY_AFTER).and_then(|value| match value.parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            Err(_) => httpdate::parse_http_date(value).ok().map(until),
        });
        let legacy_reset = |reset| match reset {
            ..SMALLEST_UNIX_RESET => Some(Duration::from_secs(reset)),
            _ => UNIX_EPOCH
                .checked_add(Duration::from_secs(reset))
                .map(until),
        };
        Self {
            retry_after,
            date,
            three_field: three_fields(headers, "ratelimit", |s| Some(Duration::from_secs(s))),
            structured: structured(headers),
            legacy: three_fields(headers, "x-ratelimit", legacy_reset),
        }
    }

    /// The quotas of the most informative dialect that is present.
    pub fn allowances(&self) -> &[Allowance] {
        [
            &self.structured[..],
            self.three_field.as_slice(),
            self.legacy.as_slice(),
        ]
        .into_iter()
        .find(|allowances| !allowances.is_empty())
        .unwrap_or_default()
    }
}

fn three_fields(
    headers: &HeaderMap,
    prefix: &str,
    reset: impl Fn(u64) -> Option<Duration>,
) -> Option<Allowance> {
    let number = |suffix: &str| {
        let value = headers.get(format!("{prefix}-{suffix}"))?.to_str().ok()?;
        // Early drafts append the policies: `100, 100;w=60`.
        value.split([',', ';']).next()?.trim().parse().ok()
    };
    Some(Allowance {
        policy: None,
        unit: None,
        limit: number("limit"),
        remaining: number("remaining")?,
        reset: number("reset").and_then(reset),
    })
}

fn structured(headers: &HeaderMap) -> Vec<Allowance> {
    let policies = members(headers, "ratelimit-policy");
    members(headers, "ratelimit")
        .into_iter()
        .filter_map(|item| {
            let policy = policies
                .iter()
                .find(|policy| policy.bare_item == item.bare_item);
            Some(Allowance {
                policy: text(&item.bare_item),
                unit: policy.and_then(|policy| text(policy.params.get("qu")?)),
                limit: policy.and_then(|policy| count(policy, "q")),
                remaining: count(&item, "r").or_else(|| count(&item, "a"))?,
                reset: count(&item, "t")
                    .or_else(|| count(&item, "w"))
                    .map(Duration::from_secs),
            })
        })
        .collect()
}

/// The items of a structured list, which may be spread over several lines.
fn members(headers: &HeaderMap, name: &str) -> Vec<sfv::Item> {
    headers
        .get_all(name)
        .iter()
        .filter_map(|line| sfv::Parser::new(line.as_bytes()).parse::<sfv::List>().ok())
        .flatten()
        .filter_map(|entry| match entry {
            sfv::ListEntry::Item(item) => Some(item),
            sfv::ListEntry::InnerList(_) => None,
        })
        .collect()
}

fn count(item: &sfv::Item, parameter: &str) -> Option<u64> {
    u64::try_from(item.params.get(parameter)?.as_integer()?).ok()
}

fn text(item: &sfv::BareItem) -> Option<String> {
    let string = item.as_string().map(|string| string.as_str());
    let token = item.as_token().map(|token| token.as_str());
    string.or(token).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(fields: &[(&'static str, &str)]) -> Advice {
        let headers = fields
            .iter()
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        Advice::read(&headers.collect())
    }

    #[test]
    fn a_retry_date_is_read_against_the_servers_clock() {
        let advice = read(&[
            ("date", "Sun, 06 Nov 1994 08:49:37 GMT"),
            ("retry-after", "Sun, 06 Nov 1994 08:50:07 GMT"),
        ]);
        assert_eq!(advice.retry_after, Some(Duration::from_secs(30)));
    }

    #[test]
    fn a_retry_after_that_is_no_duration_is_ignored() {
        for value in ["-1", "NaN", "inf", "1e400", "soon", ""] {
            assert_eq!(read(&[("retry-after", value)]).retry_after, None, "{value}");
        }
    }

    #[test]
    fn a_legacy_reset_is_a_unix_time_or_seconds() {
        for reset in ["1445412540", "60"] {
            let advice = read(&[
                ("date", "Wed, 21 Oct 2015 07:28:00 GMT"),
                ("x-ratelimit-remaining", "3"),
                ("x-ratelimit-reset", reset),
            ]);
            assert_eq!(advice.allowances()[0].reset, Some(Duration::from_secs(60)));
        }
    }

    #[test]
    fn both_generations_of_the_structured_field_are_read() {
        let advice = read(&[
            ("ratelimit", r#""old";r=7;t=4"#),
            ("ratelimit", r#""new";a=1;w=9"#),
            ("ratelimit-policy", r#""new";q=5;qu="content-bytes""#),
        ]);
        let [old, new] = advice.allowances() else {
            panic!("{advice:?}");
        };
        assert_eq!((old.remaining, old.limit), (7, None));
        assert_eq!((new.remaining, new.limit), (1, Some(5)));
        assert_eq!(new.reset, Some(Duration::from_secs(9)));
        assert_eq!(new.unit.as_deref(), Some("content-bytes"));
    }
}
