//! One rule, validated and parsed.

use std::borrow::Cow;

use compact_str::CompactString;
use driftgate_crdt::{Algorithm, Policies, Policy, Unit};
use http::{HeaderName, HeaderValue, Method};

use super::index::Guard;
use super::key::{Key, SEPARATOR, Source};
use super::pattern::Pattern;
use super::spec::Rule;
use crate::http::{HttpConfig, RequestHead, address};

/// The field that is wrong, and why.
pub(super) type Fault = (&'static str, String);

pub(crate) struct Checked {
    pub(super) spec: Rule,
    /// The rule's policy, in the rule's plan. Only an exemption can have none.
    pub(crate) policy: Option<Policy>,
    pub(super) pattern: Pattern,
    pub(super) sources: Vec<Source>,
    methods: Vec<Method>,
    host: Option<String>,
    /// `None` is any value.
    headers: Vec<(HeaderName, Option<HeaderValue>)>,
    bytes_per_token: Option<u64>,
}

impl Checked {
    pub(super) fn new(spec: &Rule, policies: &Policies) -> Result<Self, Fault> {
        let at = |field| move |why| (field, why);
        let policy = policy(spec, policies)?;
        let pattern = match &spec.path {
            Some(path) => path.parse().map_err(at("path"))?,
            None => Pattern::ANY,
        };
        let written = policy.as_ref().map(|policy| &**policy.spec());
        let sources = match &spec.key[..] {
            [] if written.is_some_and(|policy| {
                policy
                    .scope
                    .as_ref()
                    .is_some_and(|scope| scope.eq_ignore_ascii_case("global"))
            }) =>
            {
                vec![Source::Global]
            }
            [] => vec![Source::Address],
            parts => (parts.iter().map(|part| Source::parse(part, &pattern)))
                .collect::<Result<_, _>>()
                .map_err(at("key"))?,
        };
        // A policy that counts bytes would otherwise charge one byte a request.
        let counts_bytes = written.is_some_and(|policy| policy.unit == Some(Unit::ContentBytes))
            && spec.cost.is_none()
            && spec.cost_with.is_none();
        let rule = Self {
            methods: methods(&spec.method).map_err(at("method"))?,
            host: spec
                .host
                .as_deref()
                .map(host)
                .transpose()
                .map_err(at("host"))?,
            headers: (spec.headers.iter().map(header))
                .collect::<Result<_, _>>()
                .map_err(at("headers"))?,
            bytes_per_token: spec.bytes_per_token.or(counts_bytes.then_some(1)),
            spec: spec.clone(),
            policy,
            pattern,
            sources,
        };
        rule.check_combination()?;
        Ok(rule)
    }

    fn check_combination(&self) -> Result<(), Fault> {
        let spec = &self.spec;
        let concurrency = (self.policy.as_ref())
            .is_some_and(|policy| policy.quota().algorithm() == Algorithm::Concurrency);
        let charges = !spec.key.is_empty()
            || spec.plan.is_some()
            || spec.cost.or(spec.bytes_per_token).is_some()
            || spec.reserve;
        let (field, why) = if spec.exempt && charges {
            (
                "exempt",
                "an exemption charges nothing: leave out key, plan, cost and reserve",
            )
        } else if spec.key_with.is_some() && !spec.key.is_empty() {
            ("key", "give either `key` or `key_with`")
        } else if spec.bytes_per_token == Some(0) {
            ("bytes_per_token", "must be at least 1")
        } else if spec.unknown_size_cost.is_some() && self.bytes_per_token.is_none() {
            (
                "unknown_size_cost",
                "has no effect without `bytes_per_token`",
            )
        } else if spec.unknown_size_cost == Some(0) {
            (
                "unknown_size_cost",
                "must be at least 1, or a chunked body would be free",
            )
        } else if spec.reserve && concurrency {
            (
                "reserve",
                "a concurrency permit is returned by itself: leave this out",
            )
        } else if spec.free_retries > 0 && (spec.reserve || concurrency) {
            (
                "free_retries",
                "cannot go with a reservation or a permit, which the first try may have given back",
            )
        } else {
            return Ok(());
        };
        Err((field, why.to_owned()))
    }

    /// Greater for the rule that wins among those with one policy and key.
    pub(super) fn specificity(&self) -> impl Ord + use<> {
        let conditions = self.headers.len()
            + usize::from(!self.methods.is_empty())
            + usize::from(self.host.is_some())
            + usize::from(self.spec.when.is_some());
        let names_one_host = self
            .host
            .as_ref()
            .is_some_and(|host| !host.starts_with('*'));
        (self.pattern.specificity(), conditions, names_one_host)
    }

    pub(super) fn guard(&self) -> Guard<'_> {
        let mut headers = self.headers.iter();
        let by_header =
            headers.find_map(|(name, value)| Some(Guard::Header(name, value.as_ref()?)));
        let host = self.host.as_deref().filter(|host| !host.starts_with('*'));
        by_header.or(host.map(Guard::Host)).unwrap_or(Guard::None)
    }

    /// Whether the conditions other than the path hold.
    #[inline]
    pub(super) fn accepts(&self, request: &RequestHead<'_>) -> bool {
        let has_header = |(name, wanted): &(HeaderName, Option<HeaderValue>)| {
            let mut values = request.headers().get_all(name).iter();
            values.any(|value| wanted.as_ref().is_none_or(|wanted| wanted == value))
        };
        let has_host = |wanted: &String| {
            request
                .host()
                .is_some_and(|host| host_matches(wanted, host))
        };
        (self.methods.is_empty() || self.methods.contains(request.method()))
            && self.host.as_ref().is_none_or(has_host)
            && self.headers.iter().all(has_header)
            && self.spec.when.as_ref().is_none_or(|holds| holds(request))
    }

    /// The request's key and what it stands for. `None` if that needs an address that is unknown.
    #[inline(always)]
    pub(super) fn key<'a>(
        &self,
        request: &RequestHead<'a>,
        segments: &[Cow<'_, str>],
        config: &HttpConfig,
    ) -> Option<(Key<'a>, &'static str)> {
        let or_address = |key: Option<Key<'a>>, scope| match key {
            Some(key) => Some((key, scope)),
            None => Some((Key::Owned(address::key(request.client(config)?)), "ip")),
        };
        let read = |source: &Source| or_address(source.read(request, segments), source.scope());
        match (&self.spec.key_with, &self.sources[..]) {
            (Some(compute), _) => {
                or_address(compute(request).and_then(|key| Key::from_text(&key)), "key")
            }
            (None, [Source::Address]) => or_address(None, "ip"),
            (None, [source]) => read(source),
            (None, sources) => {
                let mut joined = CompactString::default();
                for source in sources {
                    joined.push_str(&read(source)?.0);
                    joined.push(SEPARATOR);
                }
                joined.pop();
                Some((Key::Owned(joined), "key"))
            }
        }
    }

    /// The request's cost. `burst` gives the key's.
    #[inline]
    pub(super) fn cost(&self, request: &RequestHead<'_>, burst: impl FnOnce() -> u64) -> u64 {
        let least = match &self.spec.cost_with {
            Some(compute) => compute(request),
            None => self.spec.cost.unwrap_or(1),
        };
        let Some(bytes_per_token) = self.bytes_per_token else {
            return least;
        };
        least.max(match request.body_size() {
            Some(bytes) => bytes.div_ceil(bytes_per_token),
            None => self.spec.unknown_size_cost.unwrap_or_else(burst),
        })
    }

    pub(crate) fn reserves(&self) -> bool {
        self.spec.reserve
    }

    pub(crate) fn free_retries(&self) -> u8 {
        self.spec.free_retries
    }

    pub(crate) fn computes_plan(&self) -> bool {
        self.spec.plan_with.is_some()
    }
}

fn policy(spec: &Rule, policies: &Policies) -> Result<Option<Policy>, Fault> {
    let Some(name) = &spec.policy else {
        let why = "is missing: name the policy to charge, or write `exempt = true`";
        return spec
            .exempt
            .then_some(None)
            .ok_or(("policy", why.to_owned()));
    };
    if policies.get(name, None).is_none() {
        return Err(("policy", format!("there is no [[policy]] named {name:?}")));
    }
    let plan = spec.plan.as_deref();
    let policy = policies.get(name, plan).cloned().ok_or_else(|| {
        let plan = plan.unwrap_or_default();
        (
            "plan",
            format!("{plan:?} is not one of the `plans` of {name:?}"),
        )
    })?;
    Ok(Some(policy))
}

/// A rule with a misspelt method would limit nothing, so only these are taken.
const METHODS: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS CONNECT TRACE QUERY PURGE SEARCH \
                       PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK REPORT";

fn methods(names: &[String]) -> Result<Vec<Method>, String> {
    let mut methods = Vec::new();
    for name in names.iter().map(|name| name.trim().to_ascii_uppercase()) {
        if name == "*" || name == "ANY" {
            return Ok(Vec::new());
        }
        let method = METHODS.split(' ').find(|known| *known == name);
        let method = method.and_then(|known| known.parse().ok());
        methods.push(method.ok_or_else(|| {
            format!("{name:?} is not a method; for several, write [\"GET\", \"POST\"]")
        })?);
    }
    // Servers answer HEAD by running the GET handler.
    if methods.contains(&Method::GET) {
        methods.push(Method::HEAD);
    }
    Ok(methods)
}

fn host(text: &str) -> Result<String, String> {
    let host = text.trim().trim_end_matches('.').to_ascii_lowercase();
    let name = host.strip_prefix("*.").unwrap_or(&host);
    let has_port = name.contains(':') && !name.ends_with(']');
    if name.is_empty() || name.contains(['*', '/', ' ']) || has_port {
        return Err(format!(
            "{text:?} is not a host such as \"api.example.com\" or \"*.example.com\", without a scheme or port"
        ));
    }
    Ok(host)
}

fn host_matches(wanted: &str, host: &str) -> bool {
    let (wanted, start) = match wanted.strip_prefix('*') {
        Some(suffix) => (suffix, host.len().saturating_sub(suffix.len())),
        None => (wanted, 0),
    };
    host.as_bytes()[start..].eq_ignore_ascii_case(wanted.as_bytes())
}

fn header((name, value): (&String, &String)) -> Result<(HeaderName, Option<HeaderValue>), String> {
    let parsed = (name.trim().parse()).map_err(|_| format!("{name:?} is not a header name"))?;
    let value = (value != "*").then(|| value.trim().parse()).transpose();
    let value = value.map_err(|_| format!("the value of {name:?} has a control character"))?;
    Ok((parsed, value))
}
