//! A `[[traffic]]` table.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use driftgate_crdt::Limit;
use driftgate_crdt::text::{Percent, Span};
use serde::{Deserialize, Serialize};

use super::{is_default, keyword};
use crate::trace::{Columns, Trace};

/// One stream of requests: a `trace`, a `rate` or a `burst`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Traffic {
    /// The policy that they are charged to. A scenario with one policy may leave it out.
    pub policy: Option<String>,
    /// Further limits that they are charged to, all or none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub also: Vec<Also>,

    /// A file of requests.
    pub trace: Option<PathBuf>,
    /// Which of its columns to read.
    #[serde(skip_serializing_if = "is_default")]
    pub columns: Columns,
    /// The requests of `trace`, once read.
    #[serde(skip)]
    pub loaded: Option<Arc<Trace>>,

    /// How many requests arrive, over all keys.
    pub rate: Option<Load>,
    /// The rate at `until`, reached in a straight line.
    pub ramp_to: Option<Load>,
    /// How the requests of `rate` are spaced.
    #[serde(deserialize_with = "keyword", skip_serializing_if = "is_default")]
    pub arrivals: Arrivals,
    /// How many requests arrive at once.
    pub burst: Option<u64>,
    /// How often the burst repeats. The default is never.
    pub every: Option<Span>,
    /// When the stream begins.
    #[serde(skip_serializing_if = "is_default")]
    pub at: Span,
    /// When it ends. The default is the end of the scenario.
    pub until: Option<Span>,

    /// The key of every request; with `keys`, the start of each key.
    pub key: Option<String>,
    /// How many keys the requests are drawn from.
    pub keys: Option<u64>,
    /// The exponent of their Zipf popularity. The default is that all are equally popular.
    pub zipf: Option<f64>,
    /// The cost of each request; with `max_cost`, the least. The default is 1.
    pub cost: Option<u64>,
    /// Costs are drawn evenly from `cost` to this.
    pub max_cost: Option<u64>,
    /// How long each request holds its concurrency permit.
    pub hold: Option<Span>,

    /// The regions or nodes that the requests go to. The default is all.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
    /// How each request picks one of them.
    #[serde(deserialize_with = "keyword", skip_serializing_if = "is_default")]
    pub route: Route,
    /// How long a `moving` stream stays on a node.
    pub move_every: Option<Span>,

    /// What a client does when refused.
    #[serde(deserialize_with = "keyword", skip_serializing_if = "is_default")]
    pub retry: Retry,
    /// How often it tries in all. The default is 5.
    pub attempts: Option<u32>,
}

/// A further limit on each request of a stream.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Also {
    /// The policy.
    pub policy: String,
    /// The key. The default is the request's.
    pub key: Option<String>,
    /// The cost. The default is the request's.
    pub cost: Option<u64>,
}

/// A rate of requests.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Load {
    /// Such as `"80/s"`.
    Requests(Limit),
    /// Such as `"80%"`: the requests that spend this much of one key's limit.
    OfLimit(Percent),
}

impl Load {
    /// The load that spends this fraction of the limit.
    pub fn of_limit(fraction: f64) -> Self {
        Self::OfLimit(Percent::from_fraction(fraction))
    }
}

impl TryFrom<String> for Load {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match (text.parse::<Limit>(), text.parse::<Percent>()) {
            (Ok(limit), _) if !limit.period.is_zero() => Ok(Self::Requests(limit)),
            (_, Ok(percent)) if percent.fraction() >= 0.0 => Ok(Self::OfLimit(percent)),
            _ => Err(format!(
                "{text:?} is not a rate such as \"80/s\", or a share of the limit such as \"80%\""
            )),
        }
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Requests(limit) => limit.fmt(f),
            Self::OfLimit(percent) => percent.fmt(f),
        }
    }
}

impl From<Load> for String {
    fn from(load: Load) -> Self {
        load.to_string()
    }
}

/// How requests are spaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Arrivals {
    /// At equal intervals.
    #[default]
    #[serde(alias = "steady")]
    Even,
    /// Independently of each other.
    Poisson,
}

/// How a request picks its node, unless its trace names one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Route {
    /// Each node in turn.
    #[default]
    #[serde(alias = "spread")]
    Even,
    /// Any node.
    Random,
    /// Each key has its node.
    Sticky,
    /// Each key has its region, and any node there.
    Region,
    /// One node at a time, in the next region after each `move_every`.
    Moving,
}

/// What a refused client does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Retry {
    /// It gives up.
    #[default]
    Never,
    /// It tries again as soon as it has the answer, 10 ms later.
    AtOnce,
    /// It waits a random time of up to 1 s, then 2 s, 4 s and so on to 30 s.
    Backoff,
    /// It waits as long as `Retry-After` says, in whole seconds.
    #[serde(rename = "retry-after")]
    AsTold,
}
