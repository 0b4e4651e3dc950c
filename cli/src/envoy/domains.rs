//! From a request's descriptor to a policy and a key.

use std::borrow::Cow;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use envoy_types::pb::envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::Entry;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_response::rate_limit::Unit;
use foldhash::HashMap;
use tracing::warn;

/// Every domain's tree of descriptors.
#[derive(Default)]
pub struct Domains {
    pub(super) by_name: HashMap<String, Level>,
    unknown_reported: OnceLock<()>,
}

/// The descriptors that can match one entry, by their key.
pub(super) type Level = HashMap<String, Choices>;

/// The descriptors of one key, in the order that they are tried.
#[derive(Default)]
pub(super) struct Choices {
    pub exact: HashMap<String, Branch>,
    pub wildcards: Vec<(String, Branch)>,
    pub any: Option<Branch>,
}

pub(super) struct Branch {
    pub limit: Option<RateLimit>,
    /// Each value that matches has a count of its own.
    pub counts_by_value: bool,
    pub below: Level,
}

pub(super) struct RateLimit {
    /// `None` is `unlimited`.
    pub policy: Option<String>,
    pub requests_per_unit: u32,
    pub unit: Unit,
    pub name: String,
    pub replaces: Vec<String>,
    /// Envoy has checked this limit with no hits, which it does when it reports costs afterwards.
    pub paid_afterwards: AtomicBool,
}

impl Domains {
    /// The limit at the end of `entries`, and the key to count under.
    ///
    /// A limit applies only at the descriptor's full depth, and a choice is never gone back on.
    pub(super) fn find<'a>(
        &self,
        domain: &str,
        entries: &'a [Entry],
    ) -> Option<(&RateLimit, Cow<'a, str>)> {
        let Some(mut level) = self.by_name.get(domain) else {
            self.unknown_reported.get_or_init(|| {
                let domain = format!("{domain:.256}");
                warn!(
                    domain,
                    "Envoy asks about a domain that no file has, so nothing in it is limited"
                );
            });
            return None;
        };
        let mut limit = None;
        let mut values = smallvec::SmallVec::<[&str; 4]>::new();
        for entry in entries {
            let branch = level.get(&entry.key)?.choose(&entry.value)?;
            if branch.counts_by_value {
                values.push(&entry.value);
            }
            (limit, level) = (branch.limit.as_ref(), &branch.below);
        }
        Some((limit?, key_of(&values)))
    }
}

impl Choices {
    fn choose(&self, value: &str) -> Option<&Branch> {
        let wildcard = || {
            let mut patterns = self.wildcards.iter();
            let (_, branch) = patterns.find(|(pattern, _)| matches(pattern, value))?;
            Some(branch)
        };
        self.exact
            .get(value)
            .or_else(wildcard)
            .or(self.any.as_ref())
    }
}

/// Whether `value` fits `pattern`, in which each `*` stands for any text.
fn matches(pattern: &str, value: &str) -> bool {
    let mut parts = pattern.split('*');
    let (first, last) = (parts.next(), parts.next_back());
    value
        .strip_prefix(first.unwrap_or_default())
        .and_then(|rest| rest.strip_suffix(last.unwrap_or_default()))
        .and_then(|rest| parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)))
        .is_some()
}

/// Joins values so that no two lists of one length give the same key.
pub(super) fn key_of<'a>(values: &[&'a str]) -> Cow<'a, str> {
    match values {
        [] => "*".into(),
        [value] => (*value).into(),
        values => {
            let escape = |value: &&str| value.replace('\\', r"\\").replace('|', r"\|");
            values
                .iter()
                .map(escape)
                .collect::<Vec<_>>()
                .join("|")
                .into()
        }
    }
}

/// A unit's window. Months and years have fixed lengths, as in envoyproxy/ratelimit.
pub(super) fn window(unit: Unit) -> Option<Duration> {
    const DAY: u64 = 86_400;
    Some(Duration::from_secs(match unit {
        Unit::Second => 1,
        Unit::Minute => 60,
        Unit::Hour => 3_600,
        Unit::Day => DAY,
        Unit::Week => 7 * DAY,
        Unit::Month => 30 * DAY,
        Unit::Year => 365 * DAY,
        _ => return None,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text_and_literal_parts_never_overlap() {
        for (pattern, value, fits) in [
            ("*", "", true),
            ("/files/*", "/files/", true),
            ("/files/*", "/files/a/b", true),
            ("/files/*", "/file", false),
            ("*.png", "é.png", true),
            ("a*b*c", "a-c-b-c", true),
            ("a*b*c", "a-c", false),
            ("ab*ba", "aba", false),
            ("a*b*b", "ab", false),
        ] {
            assert_eq!(matches(pattern, value), fits, "{pattern} {value}");
        }
    }

    #[test]
    fn different_values_never_share_a_key() {
        assert_ne!(key_of(&["a|b", "c"]), key_of(&["a", "b|c"]));
        assert_ne!(key_of(&[r"a\", "|b"]), key_of(&[r"a\|", "b"]));
        assert_eq!(key_of(&["alice", "/search"]), "alice|/search");
    }
}
