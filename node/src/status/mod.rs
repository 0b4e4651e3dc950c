//! Puts a node's status together.

mod types;

use std::{collections::HashMap, time::Duration};

use driftgate_crdt::{Algorithm, MemberStatus, NodeId, OnPartition, Policy, Quota};

pub use self::types::{Degraded, KeyQuota, KeyStatus, Member, PolicyStatus, RefusedKey, Status};
use crate::{
    Error, Node,
    clock::{self, SystemClock},
};

const MOST_REFUSED: usize = 10;

/// The driver shows a sign of life twice a second.
const STALLED_AFTER: Duration = Duration::from_secs(5);

/// The kinds of trouble that arise outside the engine.
#[derive(Clone, Copy)]
pub(crate) enum Cause {
    PeerRefused,
    SeedUnresolved,
    CredentialsUnreadable,
    ReloadFailed,
    StateFile,
    Stalled,
}

/// Every [`Degraded::code`]: those of [`Cause`] in its order, then the engine's.
pub(crate) const CODES: [&str; 13] = [
    "peer_refused",
    "seed_unresolved",
    "credentials_unreadable",
    "reload_failed",
    "state_file",
    "stalled",
    "joining",
    "missing_members",
    "gossip_stalled",
    "minority",
    "unagreed",
    "policies_differ",
    "table_full",
];

impl Node {
    /// The node's status, with keys masked. The work follows the members, not the keys.
    pub fn status(&self) -> Status {
        let mut status = self.status_with_keys();
        for refused in &mut status.most_refused {
            refused.key = mask(&refused.key);
        }
        status
    }

    /// Like [`status`](Self::status), with whole keys, which may be secrets.
    pub fn status_with_keys(&self) -> Status {
        let (core, settings) = (self.core(), self.config().settings());
        let engine = core.with(|engine, now| engine.status(now));
        let (live, silent): (Vec<_>, Vec<_>) = engine.members.iter().partition(|one| one.live);
        let own = engine.members.iter().find(|member| member.is_self);

        let mut counts: HashMap<&str, (u64, u64)> = HashMap::new();
        for decided in &engine.table.decisions {
            let (allowed, refused) = counts.entry(&decided.policy).or_default();
            *allowed += decided.allowed;
            *refused += decided.refused;
        }
        let caveat = caveat(&engine.members, settings.on_partition);
        let describe = |policy: &Policy| {
            let (quota, counts) = (policy.quota(), counts.get(policy.name()));
            let (allowed, refused) = counts.copied().unwrap_or_default();
            let overshoot = if self.cluster_addr().is_some() {
                quota.overshoot()
            } else {
                0.0
            };
            PolicyStatus {
                name: policy.name().to_owned(),
                limit: quota.limit().to_string(),
                algorithm: quota.algorithm().to_string(),
                burst: quota.burst(),
                overshoot,
                bound: bound(quota, overshoot) + caveat,
                shadow: policy.spec().shadow,
                holders: quota.holders(engine.seats),
                allowed,
                refused,
            }
        };
        let refused = |key: driftgate_crdt::RefusedKey| RefusedKey {
            policy: key.policy,
            key: key.key,
            refused: key.refusals,
        };
        let most_refused = core.table.refused_most(MOST_REFUSED);

        Status {
            name: self.name().to_owned(),
            region: own.map(|own| own.region.clone()).unwrap_or_default(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            clustered: self.cluster_addr().is_some(),
            ready: self.is_ready(),
            uptime_seconds: clock::now().since(self.parts().started).as_secs(),
            drift_window_ms: settings.drift_window.as_millis() as u64,
            on_partition: settings.on_partition.to_string(),
            keys: engine.table.keys as u64,
            max_keys: engine.table.max_keys as u64,
            evictions: engine.table.evictions,
            waiters: engine.waiters as u64,
            loans_borrowed: engine.loan_totals.borrowed,
            loans_lent: engine.loan_totals.lent,
            relay: engine.relay.clone(),
            cross_region_bytes: engine.cross_region_bytes,
            members: live.into_iter().map(|one| self.member(one)).collect(),
            silent: silent.into_iter().map(|one| self.member(one)).collect(),
            policies: core.table.policies().iter().map(describe).collect(),
            most_refused: most_refused.into_iter().map(refused).collect(),
            degraded: self.degraded(&engine.degraded),
        }
    }

    /// What this node knows of `key` under `policy` and its plans.
    pub fn inspect_key(&self, policy: &str, key: &str) -> Result<KeyStatus, Error> {
        let (table, policies) = (&self.core().table, self.policies());
        let quota = |(plan, id): (Option<String>, _)| {
            let limit = policies
                .get(policy, plan.as_deref())?
                .quota_for(key)?
                .limit();
            let verdict = table.peek(&SystemClock, id, key, 0);
            Some(KeyQuota {
                plan,
                limit: limit.to_string(),
                remaining: verdict.remaining(),
                reset_ms: verdict.reset().as_millis() as u64,
                tokens: table.inspect(&SystemClock, id, key)?,
            })
        };
        Ok(KeyStatus {
            quotas: self
                .plans_of(policy)?
                .into_iter()
                .filter_map(quota)
                .collect(),
            exempt: self.limiter(policy)?.peek(key).is_exempt(),
            policy: policy.to_owned(),
        })
    }

    fn member(&self, member: &MemberStatus) -> Member {
        let net = self.parts().net.upgrade();
        let address = match member.is_self {
            true => self.cluster_addr(),
            false => net.and_then(|net| net.address_of(NodeId::of(&member.name))),
        };
        let millis = |span: Duration| span.as_micros() as f64 / 1e3;
        Member {
            name: member.name.clone(),
            region: member.region.clone(),
            address: address.map(|address| address.to_string()),
            is_self: member.is_self,
            round_trip_ms: member.round_trip.map(millis),
            view_lag_ms: (!member.is_self).then(|| millis(member.view_lag)),
            policies_differ: member.policies_differ,
        }
    }

    fn degraded(&self, in_engine: &[driftgate_crdt::Degraded]) -> Vec<Degraded> {
        let (core, parts) = (self.core(), self.parts());
        let mut troubles = Vec::new();
        let undriven = clock::now().since(core.meters.driven_at());
        if core.has_stopped() {
            troubles.push((Cause::Stalled, "the node has stopped".to_owned()));
        } else if undriven > STALLED_AFTER {
            let cause = format!("the node's thread has not run for {}s", undriven.as_secs());
            troubles.push((Cause::Stalled, cause));
        }
        troubles.extend(parts.net.upgrade().iter().flat_map(|net| net.troubles()));
        troubles.extend(
            parts
                .state_file
                .upgrade()
                .iter()
                .flat_map(|file| file.troubles()),
        );
        if let Some(error) = core.meters.reload_error() {
            let cause = format!("the last reload was rejected: {error}");
            troubles.push((Cause::ReloadFailed, cause));
        }

        let own = troubles
            .into_iter()
            .map(|(kind, cause)| (CODES[kind as usize], cause));
        let in_engine = in_engine.iter().map(|one| (one.code(), one.to_string()));
        let degraded = own.chain(in_engine).map(|(code, cause)| {
            debug_assert!(CODES.contains(&code), "{code} would have no metric");
            let code = code.to_owned();
            Degraded { code, cause }
        });
        degraded.collect()
    }
}

/// The most that the cluster admits of one key.
fn bound(quota: &Quota, overshoot: f64) -> String {
    let most = ((quota.burst() as f64 + overshoot) * 100.0).round() / 100.0;
    match quota.algorithm() {
        Algorithm::TokenBucket | Algorithm::LeakyBucket => {
            format!("at most {most} + {} over any interval", quota.limit())
        }
        Algorithm::FixedWindow => format!("at most {most} in each window"),
        Algorithm::SlidingWindow => format!("at most {most} in any window"),
        Algorithm::Concurrency => format!("at most {most} in flight"),
    }
}

/// What the state of the cluster adds to every bound.
fn caveat(members: &[MemberStatus], on_partition: OnPartition) -> &'static str {
    if on_partition != OnPartition::Hold && members.iter().any(|member| member.silent) {
        ", plus what silent members admit if they are only cut off"
    } else if members
        .iter()
        .any(|member| member.live && member.policies_differ)
    {
        ", unless a member with other policies has a looser one"
    } else {
        ""
    }
}

/// Keeps the last quarter of a key, and no more than four characters of it.
fn mask(key: &str) -> String {
    let length = key.chars().count();
    let tail = key.chars().skip(length - (length / 4).min(4));
    "****".chars().chain(tail).collect()
}
