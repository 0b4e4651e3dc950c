//! The list of members, which is gossiped and merges by version.
//!
//! It says who *belongs*, not who answers: a crashed node stays in it until it is forgotten, so
//! that a node that starts meanwhile does not take the silent share for its own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::ids::NodeId;
use crate::policy::{Policies, PolicyTag};
use crate::settings::MAX_MEMBERS;
use crate::time::Instant;

/// How many departed members are remembered, to outvote a stale record of them.
const MOST_DEPARTED: usize = 64;

/// The policies that a node runs, each with the digest of its version.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Catalog(Arc<BTreeMap<PolicyTag, u32>>);

impl Catalog {
    pub(crate) fn of(policies: &Policies) -> Self {
        Self(Arc::new(
            policies
                .with_plans()
                .iter()
                .map(|policy| (policy.tag, policy.digest))
                .collect(),
        ))
    }

    pub(crate) fn version(&self, policy: PolicyTag) -> Option<u32> {
        self.0.get(&policy).copied()
    }

    pub(crate) fn digest(&self) -> u64 {
        let mut hasher = Xxh3::new();
        for (tag, version) in self.0.iter() {
            hasher.update(&(u64::from(tag.0) << 32 | u64::from(*version)).to_le_bytes());
        }
        hasher.digest()
    }
}

/// What a member says of itself. Others only ever set `left`, when they forget it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) name: Arc<str>,
    pub(crate) region: Arc<str>,
    pub(crate) incarnation: u64,
    pub(crate) version: u64,
    pub(crate) left: bool,
    /// The digest of its [`Catalog`].
    pub(crate) catalog: u64,
}

impl Record {
    pub(crate) fn node(&self) -> NodeId {
        NodeId::of(&self.name)
    }

    fn rank(&self) -> (u64, bool, u64) {
        (self.version, self.left, self.incarnation)
    }
}

#[derive(Debug)]
pub(crate) struct Member {
    pub(crate) record: Record,
    /// When this node last heard the record's run itself, or else learnt of it or of its leaving.
    pub(crate) heard: Instant,
    pub(crate) silent: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Census {
    all: BTreeMap<NodeId, Member>,
    catalogs: BTreeMap<u64, Catalog>,
    digest: u64,
}

impl Census {
    /// Equal on two nodes that list the same members.
    pub(crate) fn digest(&self) -> u64 {
        self.digest
    }

    /// The record of `node`, even if it has left.
    pub(crate) fn record(&self, node: NodeId) -> Option<&Record> {
        self.all.get(&node).map(|member| &member.record)
    }

    pub(crate) fn member(&self, node: NodeId) -> Option<&Member> {
        self.all.get(&node).filter(|member| !member.record.left)
    }

    pub(crate) fn members(&self) -> impl Iterator<Item = (NodeId, &Member)> {
        self.all
            .iter()
            .filter(|(_, member)| !member.record.left)
            .map(|(&node, member)| (node, member))
    }

    pub(crate) fn members_mut(&mut self) -> impl Iterator<Item = (NodeId, &mut Member)> {
        self.all
            .iter_mut()
            .filter(|(_, member)| !member.record.left)
            .map(|(&node, member)| (node, member))
    }

    pub(crate) fn catalog(&self, record: &Record) -> &Catalog {
        &self.catalogs[&record.catalog]
    }

    pub(crate) fn records(&self) -> Vec<Record> {
        self.all
            .values()
            .map(|member| member.record.clone())
            .collect()
    }

    pub(crate) fn catalogs(&self) -> Vec<Catalog> {
        self.catalogs.values().cloned().collect()
    }

    /// Adds a catalog for records to refer to.
    pub(crate) fn learn(&mut self, catalog: Catalog) -> u64 {
        let digest = catalog.digest();
        self.catalogs.entry(digest).or_insert(catalog);
        digest
    }

    /// Takes `record` if it is news, and says whether it was.
    pub(crate) fn merge(&mut self, record: &Record, now: Instant) -> bool {
        let node = record.node();
        let known = self.all.get(&node);
        let news = match known {
            Some(known) => record.rank() > known.record.rank(),
            // Passing on the departure of a stranger would keep it alive for ever.
            None => !record.left && self.all.len() < MAX_MEMBERS + MOST_DEPARTED,
        };
        if !news || !(record.left || self.catalogs.contains_key(&record.catalog)) {
            return false;
        }
        let same_run = known.filter(|known| {
            known.record.incarnation == record.incarnation && known.record.left == record.left
        });
        let (heard, silent) = same_run.map_or((now, false), |known| (known.heard, known.silent));
        for old in known
            .map(|known| &known.record)
            .into_iter()
            .chain([record])
            .filter(|record| !record.left)
        {
            self.digest ^= xxhash_rust::xxh3::xxh3_64_with_seed(
                &old.version.to_le_bytes(),
                node.0 ^ old.incarnation,
            );
        }
        self.all.insert(
            node,
            Member {
                record: record.clone(),
                heard,
                silent,
            },
        );
        true
    }

    /// Drops departed members after `keep`, or sooner if they are many, and unused catalogs.
    pub(crate) fn tidy(&mut self, now: Instant, keep: Duration) {
        let departed = self.all.iter().filter(|(_, member)| member.record.left);
        let mut departed: Vec<_> = departed
            .map(|(&node, member)| (member.heard, node))
            .collect();
        departed.sort_unstable();
        let excess = departed.len().saturating_sub(MOST_DEPARTED);
        for (nth, (left_at, node)) in departed.into_iter().enumerate() {
            if nth < excess || left_at + keep <= now {
                self.all.remove(&node);
            }
        }
        let all = &self.all;
        self.catalogs.retain(|&digest, _| {
            all.values()
                .any(|member| !member.record.left && member.record.catalog == digest)
        });
    }
}
