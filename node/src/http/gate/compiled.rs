//! One configuration's rules, bound to the node's limiters.

use std::sync::{Arc, LazyLock};

use driftgate_crdt::{Policy, PolicySpec};

use crate::http::answer::Label;
use crate::http::rules::{Checked, Line, RuleSet};
use crate::http::stamp::Stamper;
use crate::http::{Rule, StampRole};
use crate::{Config, Limiter, Node, Secret};

const STAMP_PURPOSE: &str = "http stamp";

/// All that a request needs of the configuration in force.
pub(crate) struct Compiled {
    pub(super) version: u64,
    pub(crate) config: Arc<Config>,
    pub(super) rules: RuleSet,
    /// One for each rule that names a policy.
    targets: Vec<Option<Target>>,
    pub(super) stamper: Option<Stamper>,
}

/// What a rule charges.
pub(super) struct Target {
    pub(super) spec: Arc<PolicySpec>,
    pub(super) label: Label,
    usual: Limiter,
    /// In the order of the policy's plans, if the rule computes its plan.
    plans: Vec<Limiter>,
}

impl Compiled {
    pub(super) fn new(node: &Node, own_rules: &[Rule]) -> Self {
        std::iter::repeat_with(|| Self::attempt(node, own_rules))
            .find_map(|compiled| compiled)
            .expect("the attempts are endless")
    }

    /// `None` if a reload came in between, which could have mixed two configurations.
    fn attempt(node: &Node, own_rules: &[Rule]) -> Option<Self> {
        let version = node.config_version();
        let config = node.config();
        let names = config.policies.iter().map(|policy| policy.name.as_str());
        let rules = RuleSet::new(
            own_rules.iter().chain(&config.rules),
            names,
            node.policies(),
        );
        let targets = rules.rules().iter().map(|rule| match &rule.policy {
            Some(policy) => Target::new(node, rule, policy).map(Some),
            None => Some(None),
        });
        let compiled = Self {
            version,
            targets: targets.collect::<Option<_>>()?,
            stamper: stamper(node, &config),
            rules,
            config,
        };
        (node.config_version() == version).then_some(compiled)
    }

    #[inline]
    pub(super) fn rule(&self, line: &Line<'_>) -> &Checked {
        &self.rules.rules()[line.rule]
    }

    #[inline]
    pub(super) fn target(&self, line: &Line<'_>) -> &Target {
        self.targets[line.rule]
            .as_ref()
            .expect("a rule that charges names a policy")
    }
}

impl Target {
    fn new(node: &Node, rule: &Checked, policy: &Policy) -> Option<Self> {
        let limiter = node.limiter_until_reload(policy)?;
        let plans = policy.spec().plans.keys().filter(|_| rule.computes_plan());
        Some(Self {
            spec: Arc::clone(policy.spec()),
            label: Label::new(policy),
            plans: plans
                .map(|plan| limiter.plan(plan).ok())
                .collect::<Option<_>>()?,
            usual: match policy.plan() {
                Some(plan) => limiter.plan(plan).ok()?,
                None => limiter,
            },
        })
    }

    #[inline]
    pub(super) fn limiter(&self, line: &Line<'_>) -> &Limiter {
        line.plan.map_or(&self.usual, |plan| &self.plans[plan])
    }
}

fn stamper(node: &Node, config: &Config) -> Option<Stamper> {
    /// Without a cluster, only tiers in this process share buckets.
    static OF_THIS_PROCESS: LazyLock<Secret> = LazyLock::new(Secret::generate);

    if config.http.stamp == StampRole::Off {
        return None;
    }
    let keys = match config.http.stamp_secrets() {
        Ok(Some(secrets)) => secrets
            .iter()
            .map(|secret| secret.derive(STAMP_PURPOSE))
            .collect(),
        Ok(None) if config.cluster.is_some() => node.derive_keys(STAMP_PURPOSE),
        Ok(None) => vec![OF_THIS_PROCESS.derive(STAMP_PURPOSE)],
        Err(error) => {
            tracing::error!("stamps are off, so each tier charges: {error}");
            Vec::new()
        }
    };
    Stamper::new(&keys, config.http.stamp_ttl.0)
}
