//! Finds the few rules that can match a request without looking at the others.

use std::borrow::Cow;

use compact_str::CompactString;
use foldhash::HashMap;
use http::{HeaderName, HeaderValue};
use smallvec::SmallVec;

use super::pattern::{Pattern, Step};
use crate::http::RequestHead;

/// Positions in the rule set.
pub(super) type Candidates = SmallVec<[usize; 8]>;

/// A trie of path patterns. Rules that share a pattern are told apart by a host or header value.
#[derive(Default)]
pub(super) struct Index {
    /// In lower case: Express, Caddy and ASP.NET ignore letter case when they route.
    literals: HashMap<String, Index>,
    parameter: Option<Box<Index>>,
    /// The rules whose path ends here.
    exact: Bucket,
    /// The rules that match this path and all below it.
    open: Bucket,
}

/// One condition of a rule that a hash table can look up.
pub(super) enum Guard<'a> {
    None,
    Host(&'a str),
    Header(&'a HeaderName, &'a HeaderValue),
}

#[derive(Default)]
struct Bucket {
    unguarded: Vec<usize>,
    by_host: HashMap<String, Vec<usize>>,
    by_header: Vec<(HeaderName, HashMap<HeaderValue, Vec<usize>>)>,
}

impl Index {
    pub(super) fn insert(&mut self, pattern: &Pattern, guard: Guard<'_>, rule: usize) {
        let node = pattern.steps.iter().fold(self, |node, step| match step {
            Step::Parameter(_) => node.parameter.get_or_insert_default(),
            Step::Literal(name) => node.literals.entry(name.to_ascii_lowercase()).or_default(),
        });
        let bucket = if pattern.open {
            &mut node.open
        } else {
            &mut node.exact
        };
        bucket.list_for(guard).push(rule);
    }

    /// Adds the rules whose pattern and guard match, in no order.
    pub(super) fn find(
        &self,
        path: &[Cow<'_, str>],
        request: &RequestHead<'_>,
        found: &mut Candidates,
    ) {
        self.open.find(request, found);
        let Some((segment, rest)) = path.split_first() else {
            return self.exact.find(request, found);
        };
        if let Some(next) = get_in_any_case(&self.literals, segment) {
            next.find(rest, request, found);
        }
        if let Some(next) = &self.parameter {
            next.find(rest, request, found);
        }
    }
}

#[inline]
fn get_in_any_case<'a, T>(map: &'a HashMap<String, T>, name: &str) -> Option<&'a T> {
    if name.bytes().any(|byte| byte.is_ascii_uppercase()) {
        map.get(CompactString::new(name).to_ascii_lowercase().as_str())
    } else {
        map.get(name)
    }
}

impl Bucket {
    fn list_for(&mut self, guard: Guard<'_>) -> &mut Vec<usize> {
        match guard {
            Guard::None => &mut self.unguarded,
            Guard::Host(host) => self.by_host.entry(host.to_owned()).or_default(),
            Guard::Header(name, value) => {
                let known = self.by_header.iter().position(|(other, _)| other == name);
                let at = known.unwrap_or_else(|| {
                    self.by_header.push((name.clone(), HashMap::default()));
                    self.by_header.len() - 1
                });
                self.by_header[at].1.entry(value.clone()).or_default()
            }
        }
    }

    #[inline]
    fn find(&self, request: &RequestHead<'_>, found: &mut Candidates) {
        for &rule in &self.unguarded {
            found.push(rule);
        }
        if !self.by_host.is_empty()
            && let Some(host) = request.host()
        {
            found.extend(
                get_in_any_case(&self.by_host, host)
                    .into_iter()
                    .flatten()
                    .copied(),
            );
        }
        for (name, by_value) in &self.by_header {
            for value in request.headers().get_all(name) {
                found.extend(by_value.get(value).into_iter().flatten().copied());
            }
        }
    }
}
