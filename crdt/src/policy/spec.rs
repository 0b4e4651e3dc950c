//! A policy as it is written in a file.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::limit::{Algorithm, Limit, Overshoot, Unit};
use crate::text::Span;

/// One `[[policy]]` table, not yet validated: [`Policies::new`](super::Policies::new) does that.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PolicySpec {
    /// What callers and clients know the policy by.
    pub name: String,
    /// The limit of each key.
    pub limit: Limit,
    /// When a spent token comes back.
    #[serde(default)]
    pub algorithm: Algorithm,
    /// The size of a bucket. The default is the limit's count.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub burst: Option<u64>,
    /// How much more than the burst the whole cluster may admit.
    #[serde(default)]
    pub overshoot: Overshoot,
    /// The longest that a check waits for a loan.
    #[serde(default = "PolicySpec::default_max_wait")]
    pub max_wait: Span,
    /// The longest that a concurrency permit or an unsettled reservation lasts.
    #[serde(default = "PolicySpec::default_lease")]
    pub lease: Span,
    /// Report what would be refused, but refuse nothing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shadow: bool,
    /// An abuse limit, whose quota is not advertised to clients.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub secondary: bool,
    /// What a key stands for (`user`, `tenant`, `ip`, ...), as told to refused clients.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scope: Option<String>,
    /// What a token stands for, as told to clients.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit: Option<Unit>,
    /// Keys that are never limited.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exempt: Vec<String>,
    /// Other limits that a caller or an override can choose by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub plans: BTreeMap<String, QuotaSpec>,
    /// Other limits for single keys.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub overrides: BTreeMap<String, QuotaSpec>,
}

impl PolicySpec {
    /// A token-bucket policy with every other setting at its default.
    pub fn new(name: impl Into<String>, limit: Limit) -> Self {
        Self {
            name: name.into(),
            limit,
            algorithm: Algorithm::default(),
            burst: None,
            overshoot: Overshoot::default(),
            max_wait: Self::default_max_wait(),
            lease: Self::default_lease(),
            shadow: false,
            secondary: false,
            scope: None,
            unit: None,
            exempt: Vec::new(),
            plans: BTreeMap::new(),
            overrides: BTreeMap::new(),
        }
    }

    fn default_max_wait() -> Span {
        Span(std::time::Duration::from_millis(300))
    }

    fn default_lease() -> Span {
        Span(std::time::Duration::from_secs(60))
    }
}

// Overrides and exemptions name keys, which can be secrets, so they stay out of debug output.
impl fmt::Debug for PolicySpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PolicySpec")
            .field("name", &self.name)
            .field("limit", &self.limit)
            .field("algorithm", &self.algorithm)
            .field("burst", &self.burst)
            .field("overshoot", &self.overshoot)
            .finish_non_exhaustive()
    }
}

/// The limit of a plan or of one key: `"100/s"`, `{ limit = "100/s", burst = 500 }`, or for a
/// key `{ plan = "pro" }`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct QuotaSpec {
    /// The limit. The default is the plan's or the policy's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<Limit>,
    /// The size of the bucket. The default is the count of `limit`, if that is given here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub burst: Option<u64>,
    /// The overshoot. The default is the plan's or the policy's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overshoot: Option<Overshoot>,
    /// The plan whose limit this key gets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan: Option<String>,
}

impl From<Limit> for QuotaSpec {
    fn from(limit: Limit) -> Self {
        Self {
            limit: Some(limit),
            ..Self::default()
        }
    }
}

impl Serialize for QuotaSpec {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, to)
    }
}

impl<'de> Deserialize<'de> for QuotaSpec {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(LimitOrTable)
    }
}

struct LimitOrTable;

impl<'de> de::Visitor<'de> for LimitOrTable {
    type Value = QuotaSpec;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a limit such as \"100/s\", or a table of limit, burst, overshoot and plan")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<QuotaSpec, E> {
        text.parse::<Limit>()
            .map(QuotaSpec::from)
            .map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, count: i64) -> Result<QuotaSpec, E> {
        self.visit_str(&count.to_string())
    }

    fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<QuotaSpec, A::Error> {
        QuotaSpec::deserialize(MapAccessDeserializer::new(table))
    }
}
