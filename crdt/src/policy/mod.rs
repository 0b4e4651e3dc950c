//! Policies: what is limited, by how much, and for which keys.

mod limit;
mod quota;
mod spec;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use hashbrown::HashMap;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

pub use limit::{Algorithm, Limit, Overshoot, Unit};
use quota::Fault;
pub(crate) use quota::Scale;
pub use quota::{MAX_TOKENS, Quota};
pub use spec::{PolicySpec, QuotaSpec};

/// The most policies that a node takes, counting each plan as one more.
pub const MAX_POLICIES: usize = 10_000;
/// The longest policy or plan name, in bytes.
pub const MAX_NAME_LEN: usize = 256;
/// The longest key, in bytes.
pub const MAX_KEY_LEN: usize = 4096;

/// A policy that cannot be enforced as written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("policy {policy:?}, `{field}`: {reason}")]
pub struct PolicyError {
    /// Which of the policies, from 0.
    pub index: usize,
    /// Its name.
    pub policy: String,
    /// The key of its table that is wrong.
    pub field: &'static str,
    /// The entry that is wrong, if `field` is `plans` or `overrides`. It is not displayed,
    /// because an override's name is a key, and may be a secret.
    pub entry: Option<String>,
    /// What is wrong, and what would be right.
    pub reason: String,
}

/// What every node knows a policy (or one of its plans) by: a hash of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct PolicyTag(pub(crate) u32);

/// Which of a policy's quotas a key has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tier(u32);

impl Tier {
    pub(crate) const USUAL: Self = Self(0);
}

/// The keys that do not have their policy's usual quota. `None` is an exemption.
#[derive(Default)]
struct Exceptions {
    keys: HashMap<CompactString, Option<Tier>>,
    quotas: Vec<Quota>,
    digest: u64,
}

/// A validated policy, or one of its plans.
#[derive(Clone)]
pub struct Policy {
    quota: Quota,
    exceptions: Arc<Exceptions>,
    spec: Arc<PolicySpec>,
    plan: Option<Arc<str>>,
    pub(crate) tag: PolicyTag,
    /// Equal on two nodes if they give every key the same number of holders.
    pub(crate) digest: u32,
}

impl Policy {
    /// The policy as it was written.
    pub fn spec(&self) -> &Arc<PolicySpec> {
        &self.spec
    }

    /// The policy's name.
    pub fn name(&self) -> &str {
        &self.spec.name
    }

    /// The plan that this stands for, if any.
    pub fn plan(&self) -> Option<&str> {
        self.plan.as_deref()
    }

    /// The quota of a key that has no override.
    pub fn quota(&self) -> &Quota {
        &self.quota
    }

    /// The quota of `key`, or `None` if it is exempt.
    pub fn quota_for(&self, key: &str) -> Option<&Quota> {
        self.tier_of(key).map(|tier| self.tier(tier))
    }

    #[inline]
    pub(crate) fn tier_of(&self, key: &str) -> Option<Tier> {
        self.exceptions
            .keys
            .get(key)
            .map_or(Some(Tier::USUAL), |tier| *tier)
    }

    #[inline]
    pub(crate) fn tier(&self, tier: Tier) -> &Quota {
        match tier.0.checked_sub(1) {
            None => &self.quota,
            Some(index) => &self.exceptions.quotas[index as usize],
        }
    }

    fn new(
        spec: &Arc<PolicySpec>,
        plan: Option<&str>,
        quota: Quota,
        other: &Arc<Exceptions>,
    ) -> Self {
        let name = format!("{}\0{}", spec.name, plan.unwrap_or_default());
        Self {
            tag: PolicyTag(xxh3_64(name.as_bytes()) as u32),
            digest: (digest_of(&quota, "") ^ other.digest) as u32,
            quota,
            exceptions: Arc::clone(other),
            spec: Arc::clone(spec),
            plan: plan.map(Arc::from),
        }
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Policy")
            .field(&self.spec)
            .field(&self.plan)
            .finish()
    }
}

/// A validated set of policies. Cheap to clone.
#[derive(Clone, Debug, Default)]
pub struct Policies {
    /// Each policy, followed by its plans.
    all: Arc<[Policy]>,
    by_tag: Arc<HashMap<PolicyTag, usize>>,
}

impl Policies {
    /// Validates `specs`.
    pub fn new(specs: Vec<PolicySpec>) -> Result<Self, PolicyError> {
        let mut all: Vec<Policy> = Vec::new();
        let mut by_tag = HashMap::new();
        for (index, spec) in specs.into_iter().enumerate() {
            let spec = Arc::new(spec);
            let error = |((field, reason), entry): (Fault, Option<&String>)| PolicyError {
                index,
                policy: spec.name.chars().take(MAX_NAME_LEN).collect(),
                field,
                entry: entry.cloned(),
                reason,
            };
            for policy in compile(&spec).map_err(error)? {
                let clash = match by_tag
                    .insert(policy.tag, all.len())
                    .map(|at| all[at].name())
                {
                    Some(other) if other == spec.name => "another policy has this name".to_owned(),
                    Some(other) => format!("hashes like {other:?}: rename one of the two"),
                    None if all.len() == MAX_POLICIES => {
                        format!("a node takes at most {MAX_POLICIES} policies and plans")
                    }
                    None => {
                        all.push(policy);
                        continue;
                    }
                };
                return Err(error((("name", clash), None)));
            }
        }
        Ok(Self {
            all: all.into(),
            by_tag: Arc::new(by_tag),
        })
    }

    /// The policy called `name`, or one of its plans.
    pub fn get(&self, name: &str, plan: Option<&str>) -> Option<&Policy> {
        let mut hasher = Xxh3::new();
        for part in [name, "\0", plan.unwrap_or_default()] {
            hasher.update(part.as_bytes());
        }
        self.tagged(PolicyTag(hasher.digest() as u32))
            .filter(|policy| policy.name() == name && policy.plan() == plan)
    }

    /// The policies in the order given, without their plans.
    pub fn iter(&self) -> impl Iterator<Item = &Policy> {
        self.all.iter().filter(|policy| policy.plan.is_none())
    }

    /// The policies in the order given, each followed by its plans.
    pub fn with_plans(&self) -> &[Policy] {
        &self.all
    }

    pub(crate) fn tagged(&self, tag: PolicyTag) -> Option<&Policy> {
        self.by_tag.get(&tag).map(|&index| &self.all[index])
    }
}

/// A fault, with the plan or override that it is in.
type Placed<'a> = (Fault, Option<&'a String>);

fn compile(spec: &Arc<PolicySpec>) -> Result<Vec<Policy>, Placed<'_>> {
    let unplaced = |fault| (fault, None);
    check_name(&spec.name).map_err(|why| unplaced(("name", why)))?;
    if spec.max_wait.0 > Duration::from_secs(60) {
        return Err(unplaced(("max_wait", "must be at most 60s".to_owned())));
    }
    if spec.lease.0 < Duration::from_millis(1) {
        return Err(unplaced(("lease", "must be at least 1ms".to_owned())));
    }
    let usual = resolve(spec, &QuotaSpec::default()).map_err(unplaced)?;

    let mut plans = Vec::new();
    for (name, plan) in &spec.plans {
        let placed = |why| (("plans", format!("plan {name:?}: {why}")), Some(name));
        check_name(name).map_err(placed)?;
        if plan.plan.is_some() {
            return Err(placed("a plan cannot name another plan".to_owned()));
        }
        let quota =
            resolve(spec, plan).map_err(|(field, why)| placed(format!("{field}: {why}")))?;
        plans.push((Some(name.as_str()), quota));
    }

    let exceptions = Arc::new(exceptions(spec)?);
    let quotas = std::iter::once((None, usual)).chain(plans);
    Ok(quotas
        .map(|(plan, quota)| Policy::new(spec, plan, quota, &exceptions))
        .collect())
}

fn exceptions(spec: &PolicySpec) -> Result<Exceptions, Placed<'_>> {
    let mut found = Exceptions::default();
    let mut tiers: HashMap<&QuotaSpec, Tier> = HashMap::new();
    found.keys.reserve(spec.overrides.len() + spec.exempt.len());
    for (key, written) in &spec.overrides {
        if !tiers.contains_key(written) {
            let placed = |(field, why)| (("overrides", format!("{field}: {why}")), Some(key));
            found.quotas.push(resolve(spec, written).map_err(placed)?);
            tiers.insert(written, Tier(found.quotas.len() as u32));
        }
        let tier = tiers[written];
        found.digest ^= digest_of(&found.quotas[tier.0 as usize - 1], key);
        found.keys.insert(key.into(), Some(tier));
    }
    for key in &spec.exempt {
        if let Some(Some(_)) = found.keys.insert(key.into(), None) {
            let why = "this key is also exempt: keep one of the two".to_owned();
            return Err((("overrides", why), Some(key)));
        }
    }
    Ok(found)
}

/// The quota that `written` stands for, with what it leaves out taken from its plan or policy.
fn resolve(spec: &PolicySpec, written: &QuotaSpec) -> Result<Quota, Fault> {
    let plan = match &written.plan {
        None => None,
        Some(name) => Some(spec.plans.get(name).ok_or_else(|| {
            (
                "plan",
                format!("{name:?} is not one of this policy's `plans`"),
            )
        })?),
    };
    let (mut limit, mut burst, mut overshoot) = (spec.limit, spec.burst, spec.overshoot);
    for layer in plan.into_iter().chain([written]) {
        if let Some(own) = layer.limit {
            (limit, burst) = (own, None);
        }
        burst = layer.burst.or(burst);
        overshoot = layer.overshoot.unwrap_or(overshoot);
    }
    Quota::new(spec, limit, burst, overshoot)
}

/// Names go into HTTP structured fields, whose strings are printable ASCII.
fn check_name(name: &str) -> Result<(), String> {
    let printable = name.bytes().all(|byte| (b' '..=b'~').contains(&byte));
    if printable && (1..=MAX_NAME_LEN).contains(&name.len()) {
        Ok(())
    } else {
        Err(format!(
            "a name is 1 to {MAX_NAME_LEN} printable ASCII characters"
        ))
    }
}

/// A digest of a quota that is the same on every platform.
fn digest_of(quota: &Quota, key: &str) -> u64 {
    let Scale {
        count,
        period,
        burst,
        algorithm,
    } = quota.scale;
    let slack = quota.amount(quota.slack()).0 as u64;
    let mut hasher = Xxh3::new();
    for number in [count, period, burst, slack, algorithm as u64] {
        hasher.update(&number.to_le_bytes());
    }
    hasher.update(key.as_bytes());
    hasher.digest()
}
