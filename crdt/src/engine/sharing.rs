//! Turning policies and rosters into terms, and moving the table to them shard by shard.

use std::sync::Arc;
use std::time::Duration;

use super::{Engine, WORK_PER_STEP};
use crate::amount::Part;
use crate::ids::PolicyId;
use crate::loans::lender_term;
use crate::policy::{Policies, PolicyTag};
use crate::table::{Registry, Rule, Terms};
use crate::time::Instant;

/// A node has run more differently named policies than it can number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this node has run 65,536 differently named policies and plans: restart it to add more")]
pub struct TooManyPolicies;

pub(super) struct Sharing {
    /// The table gets a copy once it has moved to the terms that follow from it.
    registry: Registry,
    terms: Arc<Terms>,
    pub(super) version: u64,
    /// The next shard to move to the terms, until all have them.
    next_shard: Option<usize>,
    /// When every loan that was too large for its share will have ended.
    fits_at: Instant,
}

impl Sharing {
    pub(super) fn new(clustered: bool, drift_window: Duration) -> Self {
        Self {
            registry: Registry::default(),
            terms: Arc::new(Terms {
                rules: Vec::new(),
                clustered,
                drift_window,
            }),
            version: 0,
            next_shard: None,
            fits_at: Instant::ZERO,
        }
    }

    pub(super) fn policies(&self) -> &Policies {
        &self.registry.policies
    }

    pub(super) fn terms(&self) -> &Arc<Terms> {
        &self.terms
    }

    pub(super) fn id(&self, tag: PolicyTag) -> Option<PolicyId> {
        self.registry.ids.get(&tag).copied()
    }

    pub(super) fn tag(&self, policy: PolicyId) -> Option<PolicyTag> {
        self.terms.rule(policy).map(|rule| rule.policy.tag)
    }

    pub(super) fn next_wake(&self) -> Instant {
        if self.next_shard.is_some() {
            Instant::ZERO
        } else {
            Instant::MAX
        }
    }

    /// From when the node's keys and loans fit its terms.
    pub(super) fn fits_at(&self) -> Instant {
        if self.next_shard.is_some() {
            Instant::MAX
        } else {
            self.fits_at
        }
    }
}

impl Engine {
    /// Changes the policies. What was spent stays spent, and they are in force on return.
    ///
    /// Each node takes its *fraction* of its own version, so while versions differ the cluster
    /// keeps the bound of the loosest.
    pub fn set_policies(
        &mut self,
        now: Instant,
        policies: Policies,
    ) -> Result<(), TooManyPolicies> {
        self.tick(now);
        let mut ids = self.sharing.registry.ids.clone();
        for policy in policies.with_plans() {
            if !ids.contains_key(&policy.tag) {
                ids.insert(
                    policy.tag,
                    PolicyId(u16::try_from(ids.len()).map_err(|_| TooManyPolicies)?),
                );
            }
        }
        let adds = policies
            .with_plans()
            .iter()
            .any(|policy| self.sharing.registry.policies.tagged(policy.tag).is_none());
        self.sharing.registry = Registry { policies, ids };
        self.renew_terms();
        while self.sharing.next_shard.is_some() {
            self.adopt_terms();
        }
        *self.table.registry.write() = self.sharing.registry.clone();
        if self.clustered {
            self.republish();
            // Peers may have been counting a policy that is new here.
            if adds && self.sync.has_view {
                self.fetch_whole_view();
            }
        }
        Ok(())
    }

    /// Works the terms out again, and starts moving the table to them.
    pub(super) fn renew_terms(&mut self) {
        let usable = if self.clustered {
            self.membership.usable()
        } else {
            Part::WHOLE
        };
        let sharing = &mut self.sharing;
        let mut rules = vec![None; sharing.registry.ids.len()];
        for policy in sharing.registry.policies.with_plans() {
            let deals = self
                .membership
                .agreement
                .rosters()
                .iter()
                .map(|roster| roster.deal(policy.tag).clone());
            rules[sharing.registry.ids[&policy.tag].index()] = Some(Rule {
                policy: policy.clone(),
                deals: deals.collect(),
                usable,
            });
        }
        sharing.terms = Arc::new(Terms {
            rules,
            ..*sharing.terms
        });
        sharing.version += 1;
        sharing.next_shard = Some(0);
    }

    pub(super) fn adopt_terms(&mut self) {
        let Some(mut shard) = self.sharing.next_shard else {
            return;
        };
        let mut done = 0;
        while done < 8 * WORK_PER_STEP && shard < self.table.shards() {
            let (keys, overlent) = self.table.adopt(self.now, shard, &self.sharing.terms);
            if overlent {
                self.sharing.fits_at = self.now + lender_term(self.settings.drift_window);
            }
            (shard, done) = (shard + 1, done + keys + 1);
        }
        self.sharing.next_shard = (shard < self.table.shards()).then_some(shard);
        if self.sharing.next_shard.is_none() {
            // A node that lost its seat must have no loan left here by the time of the vote.
            for id in self.desks.ids() {
                if self.with_desk(id, |_, _, _| {}).is_some() {
                    self.desks.wake(id, self.now);
                } else {
                    // Its key is gone, and its loans must not be booked to a later one of that name.
                    self.serve_waiters(id);
                    self.desks.close(id);
                }
            }
            self.membership.review_by(self.now);
        }
    }
}
