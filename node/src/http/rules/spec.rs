//! A rule as it is written, in a file or in code.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::Deserialize;

use crate::http::RequestHead;
use crate::http::config::one_or_many;

pub(super) type Hook<T> = Option<Arc<dyn Fn(&RequestHead<'_>) -> T + Send + Sync>>;

/// Which requests are charged to a policy, under which key, and how much: one `[[rule]]` table.
///
/// Every rule that matches a request applies, and the request is charged to all of them or to
/// none. Of rules with the same policy and the same `key`, only the most specific applies. Nothing
/// is checked until the rule is given to a config or a layer.
///
/// ```
/// use driftgate::http::Rule;
///
/// #[derive(Clone)]
/// struct Tenant(String);
///
/// let search = Rule::new("api").path("/search").key("header:x-api-key").cost(5);
/// let tenant = Rule::new("tenant").key_with(|request| Some(request.extension::<Tenant>()?.0.clone()));
/// ```
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Rule {
    pub(super) policy: Option<String>,
    pub(super) exempt: bool,
    #[serde(alias = "methods", deserialize_with = "one_or_many")]
    pub(super) method: Vec<String>,
    pub(super) path: Option<String>,
    pub(super) host: Option<String>,
    pub(super) headers: BTreeMap<String, String>,
    #[serde(deserialize_with = "one_or_many")]
    pub(super) key: Vec<String>,
    pub(super) plan: Option<String>,
    pub(super) cost: Option<u64>,
    pub(super) bytes_per_token: Option<u64>,
    pub(super) unknown_size_cost: Option<u64>,
    pub(super) reserve: bool,
    pub(super) free_retries: u8,
    #[serde(skip)]
    pub(super) when: Hook<bool>,
    #[serde(skip)]
    pub(super) key_with: Hook<Option<String>>,
    #[serde(skip)]
    pub(super) plan_with: Hook<Option<String>>,
    #[serde(skip)]
    pub(super) cost_with: Hook<u64>,
}

impl Rule {
    /// Charges one token of `policy` for every request, keyed by the client's address.
    pub fn new(policy: impl Into<String>) -> Self {
        Self {
            policy: Some(policy.into()),
            ..Self::default()
        }
    }

    /// Frees the requests that it matches from every policy, whatever other rules say.
    pub fn exempt() -> Self {
        Self {
            exempt: true,
            ..Self::default()
        }
    }

    /// Frees the requests that it matches from `policy`, whatever other rules say.
    pub fn exempt_from(policy: impl Into<String>) -> Self {
        Self {
            exempt: true,
            ..Self::new(policy)
        }
    }

    /// Matches only this method; call it again to add another. `GET` includes `HEAD`.
    pub fn method(mut self, method: impl AsRef<str>) -> Self {
        self.method.push(method.as_ref().to_owned());
        self
    }

    /// Matches only this path. `{name}` is any one segment, and a final `/*` is any rest.
    pub fn path(mut self, pattern: impl Into<String>) -> Self {
        self.path = Some(pattern.into());
        self
    }

    /// Matches only this host, or with `*.example.com` the hosts under it.
    pub fn host(mut self, host: impl Into<String>) -> Self {
        self.host = Some(host.into());
        self
    }

    /// Matches only requests whose header has this value; `*` is any value.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.insert(name.into(), value.into());
        self
    }

    /// Matches only requests for which `condition` holds.
    pub fn when(
        mut self,
        condition: impl Fn(&RequestHead<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.when = Some(Arc::new(condition));
        self
    }

    /// Takes the key from `ip`, `global`, `bearer`, `method`, `host`, `path`, `header:NAME`,
    /// `query:NAME` or `param:NAME`; call it again for a compound key. A request that lacks the
    /// text is keyed by its client's address.
    pub fn key(mut self, source: impl Into<String>) -> Self {
        self.key.push(source.into());
        self
    }

    /// Computes the key. `None` stands for the client's address.
    pub fn key_with(
        mut self,
        key: impl Fn(&RequestHead<'_>) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.key_with = Some(Arc::new(key));
        self
    }

    /// Charges this plan of the policy.
    pub fn plan(mut self, plan: impl Into<String>) -> Self {
        self.plan = Some(plan.into());
        self
    }

    /// Computes the plan. For `None`, or a name that the policy lacks, the rule's usual one holds.
    pub fn plan_with(
        mut self,
        plan: impl Fn(&RequestHead<'_>) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.plan_with = Some(Arc::new(plan));
        self
    }

    /// Charges this many tokens instead of one. With a cost by size, it is the least charge.
    pub fn cost(mut self, tokens: u64) -> Self {
        self.cost = Some(tokens);
        self
    }

    /// Computes the cost.
    pub fn cost_with(
        mut self,
        cost: impl Fn(&RequestHead<'_>) -> u64 + Send + Sync + 'static,
    ) -> Self {
        self.cost_with = Some(Arc::new(cost));
        self
    }

    /// Charges a token for each `bytes` of the request's body, rounded up.
    pub fn bytes_per_token(mut self, bytes: u64) -> Self {
        self.bytes_per_token = Some(bytes);
        self
    }

    /// Under [`bytes_per_token`](Self::bytes_per_token), the cost of a body whose length is not
    /// declared. The default is the key's whole burst, the most that any request can cost.
    pub fn unknown_size_cost(mut self, tokens: u64) -> Self {
        self.unknown_size_cost = Some(tokens);
        self
    }

    /// Makes the cost an estimate, which the handler settles through its
    /// [`Reservation`](crate::http::Reservation).
    pub fn reserve(mut self) -> Self {
        self.reserve = true;
        self
    }

    /// Lets an admitted request be repeated this often with the same `Idempotency-Key` without
    /// being charged again.
    pub fn free_retries(mut self, retries: u8) -> Self {
        self.free_retries = retries;
        self
    }
}

// Header values can be secrets, so they stay out of debug output.
impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rule")
            .field("policy", &self.policy)
            .field("exempt", &self.exempt)
            .field("method", &self.method)
            .field("path", &self.path)
            .field("key", &self.key)
            .finish_non_exhaustive()
    }
}
