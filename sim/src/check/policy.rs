//! Reads rules off a policy. Only the numbers that the operator wrote cross over.

use driftgate_crdt::{Algorithm, Policy, Quota};
use foldhash::HashMap;

use super::{Checker, Kind, Rule, RuleId};

impl Rule {
    /// The promise that one of a policy's quotas makes while nothing goes wrong.
    pub fn for_quota(name: impl Into<String>, policy: &Policy, quota: &Quota) -> Self {
        let limit = quota.limit();
        let (kind, period) = match quota.algorithm() {
            Algorithm::TokenBucket | Algorithm::LeakyBucket => (Kind::Bucket, limit.period),
            Algorithm::FixedWindow => (Kind::FixedWindow, limit.period),
            Algorithm::SlidingWindow => (Kind::SlidingWindow, limit.period),
            Algorithm::Concurrency => (Kind::Concurrency, policy.spec().lease.0),
        };
        Self::new(
            name,
            kind,
            limit.count,
            period,
            quota.burst(),
            quota.overshoot(),
        )
    }
}

/// The rules of one policy: its usual quota, and one for each different override.
#[derive(Clone, Debug)]
pub struct PolicyRules {
    usual: RuleId,
    exceptions: HashMap<String, Option<RuleId>>,
}

impl PolicyRules {
    /// Adds the rules to a checker. `add_terms` may add to each what faults allow.
    pub fn new(
        checker: &mut Checker,
        policy: &Policy,
        mut add_terms: impl FnMut(&Quota, &mut Rule),
    ) -> Self {
        let mut add = |name: String, quota: &Quota| {
            let mut rule = Rule::for_quota(name, policy, quota);
            add_terms(quota, &mut rule);
            checker.add_rule(rule)
        };
        let usual = add(policy.name().to_owned(), policy.quota());
        let mut known: HashMap<&Quota, RuleId> = HashMap::default();
        known.insert(policy.quota(), usual);
        let spec = policy.spec();
        let exceptions = (spec.overrides.keys().chain(&spec.exempt))
            .map(|key| {
                let rule = policy.quota_for(key).map(|quota| {
                    let name = || format!("{} ({})", policy.name(), quota.limit());
                    *known.entry(quota).or_insert_with(|| add(name(), quota))
                });
                (key.clone(), rule)
            })
            .collect();
        Self { usual, exceptions }
    }

    /// The rule of a key that has no override.
    pub fn usual(&self) -> RuleId {
        self.usual
    }

    /// The rule of a key, or `None` if it is exempt.
    pub fn for_key(&self, key: &str) -> Option<RuleId> {
        (self.exceptions.get(key)).map_or(Some(self.usual), |rule| *rule)
    }
}
