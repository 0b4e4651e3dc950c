//! The terms under which a shard decides: the policies, and this node's shares of them.

use std::time::Duration;

use crate::amount::Part;
use crate::ids::{NodeId, PolicyId};
use crate::members::Deal;
use crate::policy::Policy;

/// This node's part in one policy.
#[derive(Clone, Debug)]
pub(crate) struct Rule {
    pub(crate) policy: Policy,
    /// The last deal that was agreed, then each one proposed since. Other members may follow any
    /// of them, so this node keeps the smallest of its shares in them.
    pub(crate) deals: Vec<Deal>,
    /// How much of those shares the node may use: nothing before it has joined, and only a part
    /// while expected members are missing.
    pub(crate) usable: Part,
}

impl Rule {
    pub(crate) fn share(&self, key: &str) -> Part {
        match self.deals.iter().map(|deal| deal.share(key)).min() {
            None => self.usable,
            Some(dealt) if self.usable == Part::WHOLE => dealt,
            Some(dealt) => {
                let scaled = i64::from(dealt.0) * i64::from(self.usable.0);
                Part((scaled / i64::from(Part::WHOLE.0)) as i32)
            }
        }
    }

    /// The nodes that may have a share of `key` to lend, and how large each share is.
    pub(crate) fn holders(&self, key: &str) -> (Vec<NodeId>, Part) {
        let Some((newest, older)) = self.deals.split_last() else {
            return (Vec::new(), Part::WHOLE);
        };
        let mut holders = newest.holders(key);
        holders.extend(
            older
                .first()
                .into_iter()
                .flat_map(|agreed| agreed.holders(key)),
        );
        holders.sort_unstable();
        holders.dedup();
        (holders, newest.share_size(key))
    }
}

/// Each shard holds its own reference, and swaps it under its lock together with its keys.
#[derive(Debug)]
pub(crate) struct Terms {
    /// By [`PolicyId`]; `None` once a reload has removed the policy.
    pub(crate) rules: Vec<Option<Rule>>,
    pub(crate) clustered: bool,
    pub(crate) drift_window: Duration,
}

impl Terms {
    #[inline]
    pub(crate) fn rule(&self, policy: PolicyId) -> Option<&Rule> {
        self.rules.get(policy.index())?.as_ref()
    }
}
