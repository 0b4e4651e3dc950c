//! What a node reports about itself. The serde form is that of `/v1/status`.

use driftgate_crdt::KeyReport;
use serde::{Deserialize, Serialize};

/// A node's account of itself and its cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// The node's name.
    pub name: String,
    /// Its region.
    pub region: String,
    /// Its release.
    pub version: String,
    /// Whether it has a `[cluster]`.
    pub clustered: bool,
    /// Whether it has joined, or given up waiting.
    pub ready: bool,
    /// How long it has run.
    pub uptime_seconds: u64,
    /// The `drift_window` setting.
    pub drift_window_ms: u64,
    /// The `on_partition` setting.
    pub on_partition: String,
    /// The keys in its table.
    pub keys: u64,
    /// The most keys that the table takes.
    pub max_keys: u64,
    /// The keys that it has dropped from a full table before they had refilled.
    pub evictions: u64,
    /// The checks that are waiting for a loan.
    pub waiters: u64,
    /// The loans that it has taken since it started.
    pub loans_borrowed: u64,
    /// The loans that it has made since it started.
    pub loans_lent: u64,
    /// The member that passes its gossip on, which may be itself. A small cluster has none.
    pub relay: Option<String>,
    /// The bytes of gossip and loans that it has sent to other regions since it started.
    pub cross_region_bytes: u64,
    /// The live members, this node included.
    pub members: Vec<Member>,
    /// The members that it no longer hears from.
    pub silent: Vec<Member>,
    /// The policies in force.
    pub policies: Vec<PolicyStatus>,
    /// The keys that it refuses most, most first.
    pub most_refused: Vec<RefusedKey>,
    /// What is wrong. Empty when all is well.
    pub degraded: Vec<Degraded>,
}

/// One member, as the reporting node sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Member {
    /// Its name.
    pub name: String,
    /// Its region.
    pub region: String,
    /// Where its peers reach it.
    pub address: Option<String>,
    /// Whether it is the reporting node.
    pub is_self: bool,
    /// The round trip to it.
    pub round_trip_ms: Option<f64>,
    /// The age of the latest news from it: the view may lack what it has admitted since.
    pub view_lag_ms: Option<f64>,
    /// Whether its policies differ from the reporting node's.
    pub policies_differ: bool,
}

/// One policy, and what it has decided on the reporting node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PolicyStatus {
    /// Its name.
    pub name: String,
    /// Its limit, as it is written in a file.
    pub limit: String,
    /// Its algorithm.
    pub algorithm: String,
    /// What a key can spend at once.
    pub burst: u64,
    /// The tokens that the cluster may admit beyond the burst.
    pub overshoot: f64,
    /// The bound in force, in words.
    pub bound: String,
    /// Whether it only reports.
    pub shadow: bool,
    /// How many members hold a share of each key.
    pub holders: usize,
    /// The charges that it has allowed, under any of its plans.
    pub allowed: u64,
    /// The charges that it has refused, or would have.
    pub refused: u64,
}

/// A key that is refused often.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RefusedKey {
    /// The policy that refuses it.
    pub policy: String,
    /// The key, masked unless it was asked for whole.
    pub key: String,
    /// How often it has been refused.
    pub refused: u64,
}

/// Something that is wrong.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Degraded {
    /// A stable name for the kind of trouble, as in the `driftgate_degraded` metric.
    pub code: String,
    /// The cause, in words.
    pub cause: String,
}

/// One key, as the reporting node sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyStatus {
    /// The policy.
    pub policy: String,
    /// Whether the key is exempt from it, and so has no quotas.
    pub exempt: bool,
    /// The key under the policy's own limit, then under each of its plans.
    pub quotas: Vec<KeyQuota>,
}

/// One key under one limit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyQuota {
    /// The plan, or `None` for the policy's own limit.
    pub plan: Option<String>,
    /// The key's limit, as it is written in a file.
    pub limit: String,
    /// The whole tokens left.
    pub remaining: u64,
    /// How long until the quota is whole again.
    pub reset_ms: u64,
    /// The view, the share and the loans behind those figures.
    #[serde(flatten)]
    pub tokens: KeyReport,
}
