//! Rules: from a request to what it owes.

mod checked;
mod index;
mod key;
mod pattern;
mod spec;

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::HashMap;

use driftgate_crdt::{Policies, Policy};
use smallvec::SmallVec;

pub(super) use self::checked::Checked;
use self::index::{Candidates, Index};
use self::key::Key;
pub use self::spec::Rule;
use super::digest::Digest;
use super::{HttpConfig, RequestHead, path};

/// The most rules that a node takes.
const MAX_RULES: usize = 100_000;

/// A rule that cannot be applied as written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("rule {}, `{field}`: {reason}", index + 1)]
#[non_exhaustive]
pub struct RuleError {
    /// Which of the rules, from 0.
    pub index: usize,
    /// The key of its table that is wrong.
    pub field: &'static str,
    /// What is wrong, and what would be right.
    pub reason: String,
}

/// What a request owes to one policy.
#[derive(Clone)]
pub(super) struct Line<'a> {
    /// The rule's position in [`RuleSet::rules`].
    pub(super) rule: usize,
    /// The computed plan's position among the policy's plans.
    pub(super) plan: Option<usize>,
    pub(super) key: Key<'a>,
    pub(super) scope: &'static str,
    pub(super) cost: u64,
    /// How much of `cost` an earlier tier or an earlier try has paid.
    pub(super) paid: u64,
    /// What the request's tries are counted under, if the rule has free retries.
    pub(super) retry: Option<Digest>,
}

impl Line<'_> {
    pub(super) fn into_owned(self) -> Line<'static> {
        Line {
            rule: self.rule,
            plan: self.plan,
            key: self.key.into_owned(),
            scope: self.scope,
            cost: self.cost,
            paid: self.paid,
            retry: self.retry,
        }
    }
}

/// All that a request owes.
pub(super) type Bill<'a> = SmallVec<[Line<'a>; 4]>;

/// A rule needs the client's address, and the request does not have it.
pub(super) struct NoAddress;

/// Validated rules, indexed for matching.
pub(super) struct RuleSet {
    /// Exemptions first, then the most specific first.
    rules: Vec<Checked>,
    groups: Vec<Group>,
    index: Index,
    reads_path: bool,
    policies: Policies,
}

/// Numbers that stand for a rule's policy, and for its policy and key source together.
#[derive(Clone, Copy)]
struct Group {
    policy: Option<usize>,
    rivals: usize,
}

impl RuleSet {
    /// The first of `rules` that cannot be applied.
    pub(super) fn validate(rules: &[Rule], policies: &Policies) -> Result<(), RuleError> {
        rules.iter().enumerate().try_for_each(|(index, rule)| {
            let checked = match index {
                MAX_RULES => Err(("policy", format!("a node takes at most {MAX_RULES} rules"))),
                _ => Checked::new(rule, policies).map(drop),
            };
            checked.map_err(|(field, reason)| RuleError {
                index,
                field,
                reason,
            })
        })
    }

    /// Indexes rules that were valid once. A reload can take away the policy of a rule from code,
    /// which then lapses. If no rule names a policy to charge, each of `names` gets one.
    pub(super) fn new<'a>(
        written: impl Iterator<Item = &'a Rule> + Clone,
        names: impl Iterator<Item = &'a str>,
        policies: Policies,
    ) -> Self {
        let only_exemptions = written.clone().all(|rule| rule.exempt);
        let defaults = names.filter(|_| only_exemptions).map(Rule::new);
        let mut rules: Vec<Checked> = (written.map(Cow::Borrowed).chain(defaults.map(Cow::Owned)))
            .filter_map(|rule| {
                let lapse =
                    |(field, why)| tracing::error!(?rule, "a rule has lapsed: `{field}`: {why}");
                Checked::new(&rule, &policies).map_err(lapse).ok()
            })
            .collect();
        rules.sort_by_key(|rule| Reverse((rule.spec.exempt, rule.specificity())));

        let mut index = Index::default();
        let (mut by_policy, mut by_key) = (HashMap::new(), HashMap::new());
        let mut groups = Vec::new();
        for (at, rule) in rules.iter().enumerate() {
            index.insert(&rule.pattern, rule.guard(), at);
            let name = rule.spec.policy.as_deref();
            let policy = name.map(|name| *by_policy.entry(name).or_insert(at));
            // Closures cannot be compared, so computed keys count as one source.
            let sources = rule.spec.key_with.is_none().then_some(&rule.sources);
            let rivals = *by_key
                .entry((policy, sources, rule.spec.exempt))
                .or_insert(at);
            groups.push(Group { policy, rivals });
        }
        let reads_path = |rule: &Checked| !rule.pattern.open || !rule.pattern.steps.is_empty();
        Self {
            reads_path: rules.iter().any(reads_path),
            rules,
            groups,
            index,
            policies,
        }
    }

    pub(super) fn rules(&self) -> &[Checked] {
        &self.rules
    }

    /// Adds what `request` owes to `bill`.
    ///
    /// Some servers normalise a path before they route it and some do not, so where the two
    /// readings differ the request owes what either of them costs. Neither `/free/../search` nor
    /// `/files/../free` escapes.
    #[inline]
    pub(super) fn bill<'a>(
        &self,
        request: &RequestHead<'a>,
        config: &HttpConfig,
        bill: &mut Bill<'a>,
    ) -> Result<(), NoAddress> {
        if !self.reads_path {
            return self.bill_reading(request, &[], config, bill);
        }
        let mut segments = path::Segments::new();
        if request.plain_segments(&mut segments) {
            return self.bill_reading(request, &segments, config, bill);
        }
        let path = request.path();
        self.bill_reading(request, &path::normal(path), config, bill)?;
        self.bill_reading(request, &path::literal(path), config, bill)
    }

    fn bill_reading<'a>(
        &self,
        request: &RequestHead<'a>,
        segments: &[Cow<'_, str>],
        config: &HttpConfig,
        bill: &mut Bill<'a>,
    ) -> Result<(), NoAddress> {
        let mut candidates = Candidates::new();
        self.index.find(segments, request, &mut candidates);
        candidates.sort_unstable();

        let mut applied = Candidates::new();
        for &at in &candidates {
            let (rule, group) = (&self.rules[at], self.groups[at]);
            let overrules = |&earlier: &usize| {
                let other = self.groups[earlier];
                other.rivals == group.rivals
                    || (self.rules[earlier].spec.exempt && other.policy == group.policy)
            };
            if applied.iter().any(overrules) || !rule.accepts(request) {
                continue;
            }
            applied.push(at);
            match &rule.policy {
                None => break,
                Some(_) if rule.spec.exempt => {}
                Some(policy) => self.add(self.line(at, policy, request, segments, config)?, bill),
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn line<'a>(
        &self,
        at: usize,
        usual: &Policy,
        request: &RequestHead<'a>,
        segments: &[Cow<'_, str>],
        config: &HttpConfig,
    ) -> Result<Line<'a>, NoAddress> {
        let rule = &self.rules[at];
        let (key, scope) = rule.key(request, segments, config).ok_or(NoAddress)?;
        let name = rule.spec.plan_with.as_ref().and_then(|plan| plan(request));
        let plan = (name.as_ref())
            .and_then(|name| usual.spec().plans.keys().position(|plan| plan == name));
        let burst = || {
            let planned = plan.and_then(|_| self.policies.get(usual.name(), name.as_deref()));
            planned
                .unwrap_or(usual)
                .quota_for(&key)
                .map_or(1, |quota| quota.burst())
        };
        Ok(Line {
            rule: at,
            plan,
            cost: rule.cost(request, burst),
            paid: 0,
            retry: None,
            scope,
            key,
        })
    }

    /// A key of a policy is charged once, at the highest cost asked.
    #[inline(always)]
    fn add<'a>(&self, line: Line<'a>, bill: &mut Bill<'a>) {
        let policy = self.groups[line.rule].policy;
        let same = |other: &&mut Line<'a>| {
            self.groups[other.rule].policy == policy && *other.key == *line.key
        };
        match bill.iter_mut().find(same) {
            Some(other) if other.cost < line.cost => *other = line,
            Some(_) => {}
            None => bill.push(line),
        }
    }
}
